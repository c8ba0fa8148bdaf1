"""TRX (Perrett et al., 2021): few-shot action recognition, from pixels or from frame features.

The paper has one CrossTransformer. With cues there are two, for appearance and for order, and the
support set determines their weights. A video's features are a clip [V, D] and its frames
[V, F, D]. There are U cues.
"""

from itertools import product

import torch
from torch import Tensor, nn

from actline.models.config import RESNET_WIDTH, TrxConfig
from actline.models.cross_transformer import CrossTransformer, group_by_class
from actline.models.feature_groups import l2_normalize
from actline.models.layers import Standardize, build_resnet50, check_shape
from actline.models.normalization import IDENTITY, IMAGENET
from actline.models.preprocessing import Preprocessing

# A cue's candidate gains, with their prior probabilities.
_GAINS = {
    "look": {0.5: 0.08, 4.0: 0.12, 16.0: 0.8},
    "order": {0.1: 0.55, 0.5: 0.3, 2.0: 0.1, 8.0: 0.05},
    "frames": {1.0: 1.0},
}
_MIN_TREND_NORM = 0.005  # A trend with a smaller norm is noise, and is not normalized.


class TRX(nn.Module):
    """Classifies queries among the classes of a support set.

    Args:
        config: The architecture. The default is the paper's.
        features: The width of the frame features that it takes. None adds a ResNet-50 as `tower`.

    Attributes:
        tower: The encoder. It maps pixels [V, F, H, W, 3] to clip and frame features.
        preprocessing: The transform that makes a clip, if it has a `tower`.
        labels: The class names of a taught model, whose examples are `support_features` and
            `support_labels`.
    """

    def __init__(self, config: TrxConfig | None = None, features: int | None = None) -> None:
        super().__init__()
        self.config = config = config or TrxConfig()
        self.labels: tuple[str, ...] = ()
        self.tower: nn.Module | None = None
        self.preprocessing: Preprocessing | None = None
        if features is None:
            self.tower, features = ResNetEncoder(config.normalize), RESNET_WIDTH
            mean, std = IMAGENET if config.normalize else IDENTITY
            self.preprocessing = Preprocessing(config.side, config.frames, mean, std, config.crop)
        self.centre = nn.Buffer(torch.zeros(features))
        if config.cues:
            self.reduce = nn.Linear(features, config.width, bias=False)
            self.variation = nn.Parameter(torch.tensor(0.1))
            features = config.width
        self.cues = nn.ModuleList(
            CrossTransformer(config.frames, features, config) for _ in config.cue_names
        )
        choices = [_GAINS[name] for name in config.cue_names]
        self.gains = nn.Buffer(torch.tensor(list(product(*choices))))  # [G, U]
        priors = torch.tensor(list(product(*(gains.values() for gains in choices))))
        self.log_prior = nn.Parameter(priors.log().sum(1))

    @property
    def heads(self) -> list[CrossTransformer]:
        return [head for head in self.cues if isinstance(head, CrossTransformer)]

    def forward_features(self, clips: Tensor) -> Tensor:
        """Map normalized `clips` [V, 3, F, H, W] to [V, F, D]. Features pass through.

        With cues the result is [V, 1 + F, D], and its first row is the feature of the whole clip.
        """
        config = self.config
        if self.tower is None or self.preprocessing is None or clips.dim() == 3:
            check_shape(clips, "features", ("N", config.cues + config.frames, len(self.centre)))
            return clips
        check_shape(clips, "clips", ("N", 3, config.frames, "H", "W"))
        clip, frames, *_ = self.tower(self.preprocessing.restore_pixels(clips))
        return torch.cat([clip[:, None], frames], 1)[:, 1 - config.cues :]

    def forward(self, support: Tensor, support_labels: Tensor, queries: Tensor) -> Tensor:
        """Return logits [Q, C]. `support` and `queries` are each clips or features.

        `support_labels` [S] are class indices, and must include each from 0 to C - 1.
        """
        if support_labels.shape != support.shape[:1]:
            raise ValueError(f"`support_labels` must have the shape [{len(support)}]")
        rows, valid = group_by_class(support_labels)
        if not valid[:, 0].all() or support_labels.min() < 0:
            raise ValueError("`support_labels` must include every class index from 0 to the last")
        features = torch.cat([self.forward_features(clips) for clips in (support, queries)])
        tuples = self.embed(features[:, 0], features[:, -self.config.frames :])
        return self.classify(tuples[rows], tuples[len(support) :], valid)

    def compute_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the mean cross-entropy with the queries' class indices [Q]."""
        return nn.functional.cross_entropy(logits.float(), targets)

    @torch.no_grad()
    def initialize(self, centre: Tensor, texts: Tensor) -> None:
        """Initialize the projection with the principal components of the action `texts`.

        A tuple's map starts as its frames' mean for `look`, and as late minus early for `order`.
        """
        _, singular_values, axes = torch.linalg.svd(texts - texts.mean(0))
        width = self.config.width
        scale = nn.functional.pad(singular_values / singular_values[0], (0, width))[:width].sqrt()
        self.reduce.weight.copy_(axes[:width] * scale[:, None])
        self.centre.copy_(centre)
        for name, head in zip(self.config.cue_names, self.heads, strict=True):
            for tuples in head.sizes:
                size = tuples.members.shape[1]
                coefficients = torch.linspace(-1, 1, size)
                if name == "look" or size == 1:
                    coefficients = torch.full((size,), 1 / size)
                weight = torch.kron(coefficients[None], torch.eye(width))
                offset = -(weight @ head.positions[tuples.members].flatten(1).mean(0))
                for layer in (tuples.key, tuples.value):
                    layer.weight.copy_(weight)
                    layer.bias.copy_(offset)
                tuples.key_norm.weight.fill_(0.25)  # Soft attention averages the examples' noise.

    def describe(self, clips: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Each video's appearance and linear trend over time, as unit vectors [V, d]."""
        if not self.config.cues:
            appearance = l2_normalize(frames.mean(1) - self.centre)
            return appearance, torch.zeros_like(appearance)
        appearance = l2_normalize(self.reduce(clips - self.centre))
        trend = _fit_trend(self._compute_residuals(frames))
        return appearance, l2_normalize(trend, _MIN_TREND_NORM)

    def embed(self, clips: Tensor, frames: Tensor) -> Tensor:
        """Every cue's tuples, [V, U, N, 2d]."""
        inputs = [frames]
        if self.config.cues:
            appearance, residuals = self.describe(clips, frames)[0], self._compute_residuals(frames)
            speed = (_fit_trend(residuals).square().sum(1) + _MIN_TREND_NORM**2).sqrt()
            look = appearance[:, None] + self.variation * residuals
            inputs = [look, residuals / speed[:, None, None]]
        return torch.stack([head.embed(x) for head, x in zip(self.heads, inputs, strict=False)], 1)

    def _compute_residuals(self, frames: Tensor) -> Tensor:
        reduced: Tensor = self.reduce(l2_normalize(frames))
        return reduced - reduced.mean(1, keepdim=True)

    def compare(self, queries: Tensor, support: Tensor, allowed: Tensor) -> Tensor:
        """As `CrossTransformer.compare`, for each cue: [Q, C, U]."""
        cue_logits = (
            head.compare(queries[:, cue], support[:, :, cue], allowed)
            for cue, head in enumerate(self.heads)
        )
        return torch.stack(list(cue_logits), 2)

    def weigh(self, held_out: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        """The cues' expected gains [U], given each example's leave-one-out logits.

        `held_out` is [S, C, U] and `targets` [S, C]. `mask` [S] is 0 for a class's only example.
        """
        log_probabilities = (held_out @ self.gains.T).log_softmax(1)  # [S, C, G]
        # The offset bounds the influence of a mislabelled example.
        likelihood = ((log_probabilities * targets[..., None]).sum(1).exp() + 0.01).log()
        return (self.log_prior + (mask[:, None] * likelihood).sum(0)).softmax(0) @ self.gains

    def classify(self, support: Tensor, queries: Tensor, valid: Tensor | None = None) -> Tensor:
        """Embedded videos [C, K, ...] and [Q, ...] -> logits [Q, C]. `valid` masks padding."""
        ones = torch.ones_like(support[:, :, 0, 0, 0], dtype=torch.int64)
        indices = ones.flatten().cumsum(0).view(support.shape[:2])
        valid = indices > 0 if valid is None else valid
        logits = self.compare(queries, support, valid.expand(queries.shape[0], -1, -1))
        if len(self.gains) == 1:
            return logits[..., 0]
        is_self = indices.reshape(-1, 1, 1) == indices  # [C x K, C, K]
        others, targets = valid & ~is_self, is_self.float().sum(2)
        with torch.no_grad():
            held_out = self.compare(support.flatten(0, 1), support, others)
        mask = (others.float().amax(2) * targets).sum(1) * valid.flatten()
        return logits @ self.weigh(held_out, targets, mask)


def _fit_trend(residuals: Tensor) -> Tensor:
    times = torch.linspace(-1, 1, residuals.shape[1], device=residuals.device)
    return (residuals * times[:, None]).sum(1) / times.square().sum()


class ResNetEncoder(nn.Module):
    """The paper's backbone."""

    def __init__(self, normalize: bool) -> None:
        super().__init__()
        self.standardize = Standardize(*(IMAGENET if normalize else IDENTITY))
        self.resnet = build_resnet50()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 [V, F, H, W, 3] -> the mean over frames [V, D], and frames [V, F, D]."""
        pooled = self.resnet(self.standardize(pixels.flatten(0, 1))).pooler_output
        frames = pooled.flatten(1).unflatten(0, pixels.shape[:2])
        return frames.mean(1), frames
