"""SALDL (Zhang, Xu and Mi, 2023): attention across clips, then a distribution over scores.

B videos have S clips, each C wide. J parts (judges or criteria) have m bins each. Every layer holds
E independent members, so that an ensemble and its cross-validation train as one batch.
"""

import math
from itertools import combinations, pairwise
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, layer_norm

from actline.models.config import ScorerConfig
from actline.models.i3d import I3D
from actline.models.layers import build_sine_table, check_shape
from actline.models.preprocessing import Preprocessing

Shape = Literal["gaussian", "t", "chi2"]
_T_DOF = 10


def build_soft_labels(positions: Tensor, bins: int, shape: Shape, width: float) -> Tensor:
    """Map fractional bin `positions` [...] to soft labels [..., m]. `width` is in bins."""
    offsets = torch.arange(bins, device=positions.device) - positions[..., None]
    if shape == "gaussian":
        logits = -((offsets / width) ** 2) / 2
    elif shape == "t":
        logits = -(_T_DOF + 1) / 2 * ((offsets / width) ** 2 / _T_DOF).log1p()
    else:  # chi-squared with two degrees of freedom, shifted to the label
        logits = (-offsets / width / 2).masked_fill(offsets < -1e-4, -torch.inf)
    return logits.softmax(-1)


def distribution_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the KL divergence [...] of two [..., J, m], summed over parts and divided by m."""
    return nn.functional.kl_div(logits.log_softmax(-1), targets, reduction="none").mean(-1).sum(-1)


def pnta_loss(outputs: Tensor) -> Tensor:
    """Return the similarity [...] of head outputs [..., h, S, d]: 1 if equal, 0 if opposite."""
    pairs = [cosine_similarity(a, b, -1).mean(-1) for a, b in combinations(outputs.unbind(-3), 2)]
    return (1 + torch.stack(pairs).mean(0)) / 2 if pairs else outputs.new_zeros(outputs.shape[:-3])


def compute_attention_overlap(attention: Tensor) -> Tensor:
    """Return the fraction of `attention` [..., h, S, S] that is common to all heads."""
    return attention.amin(-3).sum(-1).mean()


class BatchedLinear(nn.Module):
    """Independent linear layers, batched: [*copies, N, in_dim] -> [*copies, N, out_dim]."""

    def __init__(self, copies: tuple[int, ...], in_dim: int, out_dim: int, gain: float = 1) -> None:
        super().__init__()
        bound = gain / in_dim**0.5
        self.weight = nn.Parameter(torch.empty(*copies, in_dim, out_dim).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(*copies, 1, out_dim))

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs @ self.weight + self.bias


class Pnta(nn.Module):
    """Self-attention across clips. `pnta_loss` encourages its heads to differ."""

    def __init__(self, members: int, width: int, heads: int, head_width: int) -> None:
        super().__init__()
        self.heads = heads
        self.scale = nn.Parameter(torch.ones(members, 1, width))
        self.shift = nn.Parameter(torch.zeros(members, 1, width))
        self.read = BatchedLinear((members,), width, 3 * heads * head_width)
        self.write = BatchedLinear((members,), heads * head_width, width, gain=0)
        # A member whose gate is 0 stays the identity, so it trains as if it had no attention.
        self.gates = nn.Buffer(torch.ones(members, 1, 1), persistent=False)

    def forward(self, clips: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[E, B, S, C] -> the same, the heads' outputs [E, B, h, S, d] and their attention."""
        normed = layer_norm(clips, clips.shape[3:]).flatten(1, 2) * self.scale + self.shift
        qkv = self.read(normed).reshape(*clips.shape[:3], 3, self.heads, -1)
        queries, keys, values = qkv.permute(3, 0, 1, 4, 2, 5)
        attention = (queries @ keys.mT / keys.shape[4] ** 0.5).softmax(4)
        outputs = attention @ values
        update = self.gates * self.write(outputs.transpose(2, 3).flatten(3).flatten(1, 2))
        return clips + update.reshape(clips.shape), outputs, attention


class HeadOutput(NamedTuple):
    logits: Tensor  # [E, B, J, m]; for regression m is 1, and holds the score from 0 to 1
    head_outputs: Tensor | None
    attention: Tensor | None


class ScoreHead(nn.Module):
    """PNTA and the distribution heads, which on frozen features correct a linear regression."""

    def __init__(self, config: ScorerConfig, members: int) -> None:
        super().__init__()
        self.config, self.bins = config, config.bins or 2
        self.members, parts, width = members, config.parts, config.features
        self._is_projected = config.backbone not in ("i3d", "features")
        self.is_residual = self._is_projected and config.linear_start
        if self._is_projected:
            # The scorer's training fits these buffers in closed form. They start as a random
            # projection and a flat prior. With `stages`, all members share them.
            copies, clip_axis = (1, (config.clips,)) if config.stages else (members, ())
            self.centre = nn.Buffer(torch.zeros(*clip_axis, width))
            self.projection = nn.Buffer(torch.randn(copies, width, config.width) / width**0.5)
            self.start_weight = nn.Buffer(torch.zeros(copies, *clip_axis, width, parts))
            self.start_bias = nn.Buffer(torch.full((copies, 1, parts), (self.bins - 1) / 2))
            self.start_spread = nn.Buffer(torch.full((copies, 1, parts, 1), float(self.bins)))
            width = config.width
        table = 0.1 * build_sine_table(config.clips, width) * config.positions
        self.positions = nn.Buffer(table, persistent=False)
        heads = config.attention_heads
        self.branch_attention = (
            Pnta(members, width, 2, config.head_width) if config.branch_attention else None
        )
        self.pnta = Pnta(members, width, heads, config.head_width) if heads else None
        self._reads_start = self.is_residual and config.stages
        widths = [width + self._reads_start, *config.hidden, 1 if config.regression else self.bins]
        *inner, last = pairwise(widths)
        self.layers = nn.Sequential(
            *(m for dims in inner for m in (BatchedLinear((members, parts), *dims), nn.ReLU())),
            BatchedLinear((members, parts), *last, gain=0 if self.is_residual else 1),
        )

    def forward(
        self, features: Tensor, weights: Tensor | None = None, start: Tensor | None = None
    ) -> HeadOutput:
        """Score `features` [B, S, C] with each row of clip `weights` [R, S], giving B x R rows.

        `start` [E, B, J] replaces the linear regression's bin positions, in training.
        """
        if weights is None:
            weights = features.new_full((1, features.shape[1]), 1 / features.shape[1])
        if self._is_projected:
            features = features - self.centre
        encoded = self._project(features) if self._is_projected else features[None]
        if self.config.positions:
            encoded = encoded + self.positions
        encoded = encoded.expand(self.members, -1, -1, -1)
        encoded, *attended = self.pnta(encoded) if self.pnta else (encoded, None, None)
        pooled = (weights @ encoded).flatten(1, 2)[:, None]  # [E, 1, B x R, width]
        if not self.is_residual:
            return HeadOutput(self.layers(pooled).transpose(1, 2), *attended)
        start = self._predict_start(features, weights) if start is None else start
        start = start.clamp(0, self.bins - 1).expand(self.members, -1, -1)[..., None]
        fractions = start / (self.bins - 1)
        if self._reads_start:
            pooled = pooled.expand(-1, self.config.parts, -1, -1)
            pooled = torch.cat([pooled, 8 * fractions.transpose(1, 2) - 4], 3)
        offsets = (torch.arange(self.bins, device=start.device) - start) / self.start_spread
        prior = fractions if self.config.regression else -(offsets**2) / 2
        return HeadOutput(self.layers(pooled).transpose(1, 2) + prior, *attended)

    def _project(self, features: Tensor) -> Tensor:
        """Map [B, S, C] to [1 or E, B, S, width]. Attention-Inc makes a token of each branch."""
        rows = features.flatten(0, 1)
        if self.branch_attention is None:
            return torch.unflatten(rows @ self.projection, 1, features.shape[:2])
        widths = list(self.config.branches or [self.config.features])
        branches = zip(rows.split(widths, 1), self.projection.split(widths, 1), strict=True)
        tokens = torch.stack([branch @ projection for branch, projection in branches], 2)
        tokens = self.branch_attention(tokens.expand(self.members, -1, -1, -1))[0]
        return torch.unflatten(tokens.sum(2), 1, features.shape[:2])

    def _predict_start(self, features: Tensor, weights: Tensor) -> Tensor:
        if not self.config.stages:
            return (weights @ features).flatten(0, 1) @ self.start_weight + self.start_bias
        terms = (features[:, :, None] @ self.start_weight[0])[:, :, 0]  # [B, S, J]
        # Omitting a clip's term replaces the clip with the mean of its stage.
        return ((weights > 0).to(terms.dtype) @ terms).flatten(0, 1) + self.start_bias

    def to_distributions(self, logits: Tensor) -> Tensor:
        """Return [..., m]. A regression output is interpolated between its two nearest bins."""
        if not self.config.regression:
            return logits.softmax(-1)
        position = logits.clamp(0, 1) * (self.bins - 1)
        return (1 - (torch.arange(self.bins, device=logits.device) - position).abs()).relu()

    def predict_without_each_clip(self, features: Tensor) -> Tensor:
        """Map one video [S, C] to its full and leave-one-clip-out distributions [1 + S, J, m]."""
        mask = 1 - nn.functional.pad(torch.eye(len(features), device=features.device), (0, 0, 1, 0))
        weights = mask / mask.sum(1, keepdim=True).clamp_min(1)
        return self.to_distributions(self.forward(features[None], weights).logits).mean(0)


class ScoreOutput(NamedTuple):
    logits: Tensor  # [B, J, m]; for regression m is 1, and holds the score from 0 to 1
    head_outputs: Tensor | None  # [E, B, h, S, d], for the PNTA loss


class SALDL(nn.Module):
    """The whole network: I3D with Attention-Inc, PNTA, and a distribution for each part.

    Args:
        config: If `backbone` is not "i3d", there is no I3D and the input is frozen features.
        members: The ensemble size, if not `config.members`. `forward` averages the members.

    Attributes:
        preprocessing: Maps a video to the input of I3D. None for frozen features.
    """

    def __init__(self, config: ScorerConfig | None = None, members: int | None = None) -> None:
        super().__init__()
        self.config = config = config or ScorerConfig()
        self.tower = I3D(config.attention_inc) if config.backbone == "i3d" else None
        self.head = ScoreHead(config, members or config.members)
        self.preprocessing = (
            Preprocessing(config.side, config.clip_frames, crop=config.crop, clips=config.clips)
            if self.tower
            else None
        )

    def forward_features(self, inputs: Tensor) -> Tensor:
        """Map normalized clips [B, S, 3, T, H, W] to [B, S, C]. Frozen features pass through."""
        if self.tower is None:
            clip_count = self.config.clips if self.config.stages else "S"
            check_shape(inputs, "features", ("B", clip_count, self.config.features))
            return inputs
        check_shape(inputs, "clips", ("B", "S", 3, "T", "H", "W"))
        features = self.tower.forward_features(inputs.flatten(0, 1)).mean(1)
        return torch.unflatten(features, 0, inputs.shape[:2])

    def forward_head(self, features: Tensor) -> ScoreOutput:
        check_shape(features, "features", ("B", "S", self.config.features))
        logits, head_outputs, _ = self.head(features)
        if self.config.regression:
            return ScoreOutput(logits.mean(0), head_outputs)
        mixture = logits.log_softmax(-1).logsumexp(0) - math.log(len(logits))
        return ScoreOutput(mixture, head_outputs)

    def forward(self, inputs: Tensor) -> ScoreOutput:
        return self.forward_head(self.forward_features(inputs))

    def compute_loss(
        self, output: ScoreOutput, scores: Tensor, sigma: float = 0.1, pnta_weight: float = 1e-4
    ) -> Tensor:
        """Return the mean loss for `scores` [B] or [B, J] in [0, 1].

        `sigma` is the standard deviation of the Gaussian soft labels, on the scale of `scores`.
        """
        logits, last_bin = output.logits.float(), self.head.bins - 1
        scores = scores[:, None] if scores.dim() == 1 else scores
        check_shape(scores, "scores", logits.shape[:2])
        if scores.min() < 0 or scores.max() > 1:
            raise ValueError(
                f"`scores` must be in [0, 1], not {scores.min():g} to {scores.max():g}"
            )
        if self.config.regression:
            loss = (logits[..., 0] - scores).square().sum(1).mean()
        else:
            labels = build_soft_labels(
                scores * last_bin, last_bin + 1, "gaussian", sigma * last_bin
            )
            loss = distribution_loss(logits, labels).mean()
        if self.config.has_pnta_loss and output.head_outputs is not None:
            loss = loss + pnta_weight * pnta_loss(output.head_outputs.float()).mean()
        return loss

    def decode_scores(self, output: ScoreOutput) -> Tensor:
        """Return [B, J] in [0, 1]: the expected bin, or the most probable if `decoding` says so."""
        distributions = self.head.to_distributions(output.logits)
        values = torch.linspace(0, 1, self.head.bins).to(distributions)
        if self.config.decoding == "argmax":
            return values[distributions.argmax(-1)]
        return distributions @ values
