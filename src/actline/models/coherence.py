"""The splitter's first stage: samples [B, T, ...] to features [B, T, C] and logits [B, T, 2].

The two logits are for a sharp boundary at a sample and for the middle of a gradual one. Their
probabilities are the paper's "coherence scores", in which high means boundary.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool1d, pad

from actline.models.config import COHERENCE_ENCODERS, NEIGHBOURS, CoherenceEncoderName
from actline.models.layers import IMAGENET, Standardize, build_resnet50

_LAGS = (1, 2, 4, 8, 16)
_BAND = 2 * _LAGS[-1]
_COMPARISON_DIM = 6 * len(_LAGS) + 1


def compare_over_time(x: Tensor, eps: float) -> Tensor:
    """Compare each of P vectors with its temporal neighbours: [B, T, P, C] -> [B, T, P, 31].

    The features at each lag are the distances and cosines to the past and future vectors, the
    cosine between those two, and the collinearity of all three, which is high in a dissolve. `eps`
    is the mean square below which a difference is noise.
    """
    length, half = x.shape[1], _BAND // 2
    # Compute only the band of the Gram matrix, in blocks, with replicate padding.
    blocks = (length + _BAND - 1) // _BAND + 2
    times = (torch.arange(blocks * _BAND, device=x.device) - half).clamp(0, length - 1)
    x = x.transpose(1, 2).index_select(2, times).unflatten(2, (blocks, _BAND))  # [B, P, N, R, C]
    products = (
        torch.cat([(x @ x.mT)[:, :, :-1], x[:, :, :-1] @ x[:, :, 1:].mT], dim=-1) / x.shape[-1]
    )
    products = products.flatten(2)

    def gather_dot(first: list[int], second: list[int]) -> Tensor:
        """Gather the dot products of the samples at offsets `first` <= `second`."""
        a, b = (torch.tensor(offsets, device=x.device) for offsets in (first, second))
        row = torch.arange(length, device=x.device)[:, None] + half + a
        index = row * 2 * _BAND + row % _BAND + b - a
        return products.index_select(2, index.flatten()).reshape(*products.shape[:2], *index.shape)

    past, now, future = [-lag for lag in _LAGS], [0] * len(_LAGS), list(_LAGS)
    pp, nn_, ff = gather_dot(past, past), gather_dot([0], [0]), gather_dot(future, future)
    pn, nf, pf = gather_dot(past, now), gather_dot(now, future), gather_dot(past, future)
    past_dist, next_dist = (pp + nn_ - 2 * pn).relu() + eps, (nn_ + ff - 2 * nf).relu() + eps
    linearity = (pn + nf - pf - nn_) * (past_dist * next_dist).rsqrt()
    p, n, f = ((energy + eps).rsqrt() for energy in (pp, nn_, ff))
    log_norms = (torch.cat([past_dist, next_dist, nn_ + eps], dim=-1) / eps).log() / 4 - 1
    return torch.cat([log_norms, pn * p * n, nf * n * f, pf * p * f, linearity], -1).transpose(1, 2)


def _build_conv_stack(*widths: int, first_stride: int = 2) -> nn.Sequential:
    layers: list[nn.Module] = []
    for depth, (in_dim, out_dim) in enumerate(pairwise(widths)):
        stride = 2 if depth else first_stride
        convolution = nn.Conv2d(in_dim, out_dim, 3, stride, padding=int(stride == 2), bias=False)
        layers += [convolution, nn.BatchNorm2d(out_dim), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class TemporalHead(nn.Module):
    """Dilated temporal convolutions followed by a two-logit classifier."""

    def __init__(self, in_dim: int, width: int, dilations: tuple[int, ...], dropout: float) -> None:
        super().__init__()
        self.input = nn.Linear(in_dim, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(width, width, 3, padding=dilation, dilation=dilation, bias=False),
                nn.BatchNorm1d(width),
                nn.ReLU(),
                nn.Dropout(dropout),
                nn.Conv1d(width, width, 1),
            )
            for dilation in dilations
        )
        self.norm = nn.LayerNorm(width)
        self.classify = nn.Linear(width, 2)
        nn.init.constant_(self.classify.bias, -3)  # low prior probability of a boundary

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.input(x).mT
        for block in self.blocks:
            x = x + block(x)
        features = self.norm(x.mT)
        return features, self.classify(features)


class ChangeEncoder(nn.Module):
    """Shot encoder. Its features are the temporal changes in 12 grid cells, not their content."""

    _CELL = 12

    def __init__(self) -> None:
        super().__init__()
        means = torch.eye(3).repeat(self._CELL**2, 1) / self._CELL**2
        self.channel_means = nn.Buffer(means, persistent=False)
        self.appearance = _build_conv_stack(3, 16, 32, 32, first_stride=3)
        self.cell = nn.Sequential(
            nn.Linear(3 * _COMPARISON_DIM, 48), nn.ReLU(), nn.Linear(48, 32), nn.ReLU()
        )
        self.head = TemporalHead(3 * 32 + _COMPARISON_DIM, 64, (1, 2, 4, 8, 16, 8, 1), dropout=0.0)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        batch, _, height, width, _ = frames.shape
        size, rows, columns = self._CELL, height // self._CELL, width // self._CELL
        images = frames.flatten(0, 1).float().permute(0, 3, 1, 2) / 128 - 1  # [B·T, 3, H, W]
        learned = self.appearance(images).flatten(2).mT.unflatten(0, (batch, -1))  # [B, T, 12, 32]
        cells = frames.reshape(batch, -1, rows, size, columns, size * 3).transpose(3, 4)
        cells = cells.reshape(batch, -1, rows * columns, size * size * 3).float()
        colours = cells @ self.channel_means / 128  # [B, T, 12, 3]
        textures = cells - cells.mean(-1, keepdim=True)
        views = (
            compare_over_time(textures, eps=0.5),
            compare_over_time(colours, eps=2e-5),
            compare_over_time(learned, eps=1e-3),
        )
        local = self.cell(torch.cat(views, dim=-1))  # [B, T, 12, 32]
        # Spatially averaged features are nearly invariant to camera motion.
        pooled = compare_over_time(learned.mean(2, keepdim=True), eps=1e-4)[:, :, 0]
        mean = local.mean(2)
        deviation = (local - mean[:, :, None]).abs().mean(2)
        output: tuple[Tensor, Tensor] = self.head(
            torch.cat([mean, deviation, local.amax(2), pooled], -1)
        )
        return output


class MotionEncoder(nn.Module):
    """Event encoder. Its input is each frame and its differences from the adjacent frames."""

    def __init__(self) -> None:
        super().__init__()
        self.convolutions = _build_conv_stack(5, 16, 32, 48, 64)
        self.drop = nn.Dropout(0.3)
        self.head = TemporalHead(2 * 64 + _COMPARISON_DIM, 64, (1, 2, 4, 8, 16, 8, 1), dropout=0.3)

    @property
    def stem(self) -> nn.Module:
        """The first convolution, with its normalization and activation."""
        return self.convolutions[:3]

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        images = frames.float()
        grey = images.mean(-1, keepdim=True)  # [B, T, H, W, 1]
        padded = torch.cat([grey[:, :1], grey, grey[:, -1:]], dim=1)
        deltas = ((padded[:, 1:] - padded[:, :-1]) / 24).tanh() * 4
        stacked = torch.cat([images / 64 - 2, deltas[:, :-1], deltas[:, 1:]], dim=-1)
        maps = self.convolutions(stacked.flatten(0, 1).permute(0, 3, 1, 2)).flatten(2)
        pooled = torch.cat([maps.mean(2), maps.amax(2)], dim=1).unflatten(0, (frames.shape[0], -1))
        changes = compare_over_time(pooled[:, :, None], eps=1e-3)[:, :, 0]
        output: tuple[Tensor, Tensor] = self.head(torch.cat([self.drop(pooled), changes], dim=-1))
        return output


class SimilarityEncoder(nn.Module):
    """Scene encoder. A sample is a shot's similarities to its neighbours, then its length."""

    _SPANS = (1, 2, 3, 4, 6)

    def __init__(self) -> None:
        super().__init__()
        # Fixed averages over the pairs of shots within and across the two sides of a boundary.
        rows = torch.arange(-6, 6)[:, None]
        others = rows + torch.tensor([*range(-NEIGHBOURS, 0), *range(1, NEIGHBOURS + 1)])
        blocks = []
        for span in self._SPANS:
            left, left_others = ((-span <= t) & (t < 0) for t in (rows, others))
            right, right_others = ((t >= 0) & (t < span) for t in (rows, others))
            blocks += [left & right_others, left & left_others, right & right_others]
        weights = torch.stack(blocks).float().mT.contiguous()  # [15, 2 · NEIGHBOURS, 12]
        weights /= weights.sum((1, 2), keepdim=True).clamp_min(1)
        self.blocks = nn.Buffer(weights, persistent=False)
        # An ensemble of four small heads, since there is little labelled data.
        heads = (TemporalHead(2 * len(blocks) + 7, 32, (1, 2, 4), dropout=0.4) for _ in range(4))
        self.heads = nn.ModuleList(heads)

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        similarity, lengths = rows[..., :-2], rows[..., -2:]
        padded = pad(similarity.mT, (6, 5))
        # The fourth power emphasizes the most similar pairs, as in shot/reverse-shot editing.
        means = [
            nn.functional.conv1d(x, self.blocks).mT for x in (padded, padded * padded.abs() ** 3)
        ]
        past, future = similarity[..., :NEIGHBOURS], similarity[..., NEIGHBOURS:]
        maxima = [x.amax(-1, keepdim=True) for x in (past, future, past[..., -3:], future[..., :3])]
        inputs = torch.cat([*means, *maxima, past[..., -1:], lengths], dim=-1)
        if self.training:  # Each head trains on its own chunk of the batch.
            chunks = zip(self.heads, inputs.chunk(len(self.heads)), strict=False)
            features, logits = zip(*(head(chunk) for head, chunk in chunks), strict=True)
            return torch.cat(features), torch.cat(logits)
        features, logits = zip(*(head(inputs) for head in self.heads), strict=True)
        return torch.cat(features, dim=-1), torch.stack(logits).mean(0)


class SnippetEncoder(nn.Module):
    """The paper's encoder: per-frame ResNet-50, a convolution and max pooling over 11 frames."""

    def __init__(self) -> None:
        super().__init__()
        width = COHERENCE_ENCODERS["resnet50"].features
        self.resnet = build_resnet50()
        self.mix = nn.Conv1d(width, width, 3, padding=1, padding_mode="replicate")
        self.classify = nn.Linear(width, 2)
        self.standardize = Standardize(*IMAGENET)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        images = self.standardize(frames.flatten(0, 1))
        pooled = self.resnet(images).pooler_output.reshape(frames.shape[0], frames.shape[1], -1)
        features = max_pool1d(self.mix(pooled.mT), 9, stride=1, padding=4).mT
        return features, self.classify(features)


def make_coherence_encoder(name: CoherenceEncoderName) -> nn.Module:
    encoder_classes = {
        "change": ChangeEncoder,
        "motion": MotionEncoder,
        "similarity": SimilarityEncoder,
        "resnet50": SnippetEncoder,
    }
    return encoder_classes[name]()
