"""The Temporal-Relational CrossTransformer of TRX, which matches time-ordered tuples of frames.

Videos have F frames, each D wide. A cardinality w has N = F choose w tuples, projected to d.
An episode has Q queries, and C classes of up to K support videos.
"""

from itertools import combinations

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention

from actline.models.config import TrxConfig
from actline.models.layers import build_sine_table


class TupleProjection(nn.Module):
    """The keys and values of one cardinality's tuples."""

    def __init__(self, size: int, frames: int, features: int, config: TrxConfig) -> None:
        super().__init__()
        all_tuples = list(combinations(range(frames), size))
        count = min(len(all_tuples), config.max_tuples or len(all_tuples))
        selected = [all_tuples[i * len(all_tuples) // count] for i in range(count)]
        self.members = nn.Buffer(torch.tensor(selected), persistent=False)  # [N, w]
        # Tuple position i can only hold the R frames from index i. Row n of `sums` selects the
        # members of tuple n.
        self.span = span = frames - size + 1
        one_hot = nn.functional.one_hot(self.members + (span - 1) * torch.arange(size), size * span)
        self.sums = nn.Buffer(one_hot.sum(1).float(), persistent=False)  # [N, w x R]
        self.key = nn.Linear(size * features, config.width)
        self.value = nn.Linear(size * features, config.width)
        self.key_norm = nn.LayerNorm(config.width)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Map frames [V, F, D] to keys and values, each [V, N, d]."""
        return self.key_norm(self._project(self.key, frames)), self._project(self.value, frames)

    def _project(self, layer: nn.Linear, frames: Tensor) -> Tensor:
        """Project each frame once per tuple position, then sum the projections of each tuple."""
        parts = [  # [V, R, d] each
            linear(frames[:, index : index + self.span].contiguous(), weight)
            for index, weight in enumerate(layer.weight.split(frames.shape[2], 1))
        ]
        return (self.sums @ torch.cat(parts, 1)).add_(layer.bias)

    def forward_reference(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Reference version of `forward` that concatenates frames, as in the paper."""
        tuples = frames[:, self.members].flatten(2)
        return self.key_norm(self.key(tuples)), self.value(tuples)


class CrossTransformer(nn.Module):
    def __init__(self, frames: int, features: int, config: TrxConfig) -> None:
        super().__init__()
        self.config = config
        table = 0.1 * build_sine_table(frames, features) * config.positions
        self.positions = nn.Buffer(table, persistent=False)
        self.dropout = nn.Dropout(config.dropout)
        self.tuples = nn.ModuleDict(
            {str(w): TupleProjection(w, frames, features, config) for w in config.cardinalities}
        )

    @property
    def sizes(self) -> list[TupleProjection]:
        return [module for module in self.tuples.values() if isinstance(module, TupleProjection)]

    def embed(self, frames: Tensor) -> Tensor:
        """Map frames [V, F, D] to each tuple's concatenated key and value, [V, sum of N, 2d]."""
        embedded = frames + self.positions
        pairs = (
            (tuples if self.config.shortcut else tuples.forward_reference)(self.dropout(embedded))
            for tuples in self.sizes
        )
        return torch.cat([torch.cat(pair, 2) for pair in pairs], 1)

    def compare(self, queries: Tensor, support: Tensor, allowed: Tensor) -> Tensor:
        """Map embedded `queries` [Q, ...] and `support` [C, K, ...] to logits [Q, C].

        `allowed` [Q, C, K] masks padding and self-matches. It must keep one video per class.
        """
        counts = [len(tuples.members) for tuples in self.sizes]
        pairs = zip(queries.split(counts, 1), support.split(counts, 2), strict=True)
        distance = _compute_distance if self.config.attend == "class" else _compute_video_distance
        return -torch.stack([distance(tuples, others, allowed) for tuples, others in pairs]).mean(0)

    def forward(self, support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
        """Frames [S, F, D], their classes [S] and frames [Q, F, D] -> logits [Q, C]."""
        rows, valid = group_by_class(labels)
        embedded = self.embed(torch.cat([support, queries]))
        allowed = valid.expand(len(queries), -1, -1)
        return self.compare(embedded[len(support) :], embedded[rows], allowed)


def group_by_class(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row indices of each class, padded to [C, K], and the validity mask."""
    members = labels == torch.arange(int(labels.max()) + 1, device=labels.device)[:, None]
    valid, rows = members.int().sort(dim=1, descending=True, stable=True)
    shots = int(members.sum(1).max())
    return rows[:, :shots], valid[:, :shots].bool()


def _compute_distance(queries: Tensor, support: Tensor, allowed: Tensor) -> Tensor:
    """[Q, N, 2d] and [C, K, N, 2d] -> the mean squared distance to the prototypes, [Q, C]."""
    count, classes = queries.shape[1], support.shape[0]
    query_keys, query_values = queries.flatten(0, 1).chunk(2, 1)  # [Q x N, d]
    keys, values = support.flatten(1, 2)[None].chunk(2, 3)  # [1, C, K x N, d]
    bias = torch.where(allowed, 0.0, -1e9).to(keys.dtype).transpose(0, 1)  # [C, Q, K]
    mask = bias[:, :, None, :, None].expand(-1, -1, count, -1, count).flatten(3).flatten(1, 2)
    prototypes = scaled_dot_product_attention(
        query_keys.expand(1, classes, -1, -1), keys, values, mask[None]
    )[0]
    # The prototypes are the largest tensor, so subtract in place unless autograd needs them.
    residuals = (prototypes.clone() if prototypes.requires_grad else prototypes).sub_(query_values)
    dtype = torch.promote_types(keys.dtype, torch.float32)
    squares = torch.linalg.vector_norm(residuals, dim=2, dtype=dtype).square()
    return torch.unflatten(squares, 1, (-1, count)).mean(2).T


def _compute_video_distance(queries: Tensor, support: Tensor, allowed: Tensor) -> Tensor:
    """Ablation: build one prototype per support video and average the distances."""
    videos = support.flatten(0, 1)[:, None]
    distances = _compute_distance(queries, videos, torch.ones_like(allowed).flatten(1)[..., None])
    return (distances.view_as(allowed) * allowed).sum(2) / allowed.sum(2)
