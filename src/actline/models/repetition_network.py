"""A network that finds repetitions in temporal self-similarity, after RepNet (Dwibedi et al. 2020).

It reads a band of the similarity matrix at each level of a temporal pyramid, with the same weights
at every level, so cost is linear in time.
B is the batch, T the time, D the features, G their groups and C the width.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad

from actline.models.repetition_config import (
    BINS_PER_OCTAVE,
    FEATURE_WIDTHS,
    LEVEL_BIN_COUNT,
    LEVEL_COUNT,
    MAX_LAG,
)

_NOISE_FLOOR = 0.05  # the norm of a feature group
_GROUP_WIDTHS = [FEATURE_WIDTHS[0], *FEATURE_WIDTHS]  # The first is the pose: cumulative change.
_GROUP_COUNT = len(_GROUP_WIDTHS)


class RepetitionLogits(NamedTuple):
    active: Tensor  # [B, T]: the sample lies within a repetition
    boundary: Tensor  # [B, T]: a repetition starts or ends at the sample
    period: Tensor  # [B, T, bins]: the duration of that repetition


def _upsample(x: Tensor, factor: int = 2) -> Tensor:
    """Interpolate [B, T, D] linearly to [B, factor * T, D]."""
    offsets = [(index + 0.5) / factor - 0.5 for index in range(factor)]
    weights = torch.tensor([[max(-d, 0), 1 - abs(d), max(d, 0)] for d in offsets], device=x.device)
    padded = torch.cat([x[:, :1], x, x[:, -1:]], 1)
    return (weights @ torch.stack([padded[:, :-2], x, padded[:, 2:]], 2)).flatten(1, 2)


def _compute_trend(x: Tensor) -> Tensor:
    """A moving average of [B, T, D] over about `MAX_LAG` steps."""
    means = x.unflatten(1, (-1, MAX_LAG // 4)).mean(2)
    padded = torch.cat([means[:, :1], means, means[:, -1:]], 1)
    return _upsample((padded[:, :-2] + means + padded[:, 2:]) / 3, MAX_LAG // 4)


def _compute_bands(x: Tensor) -> Tensor:
    """Each group's dot products with its past and future: [B, T, D] -> [B, T, MAX_LAG, 2G]."""
    blocks = x.unflatten(1, (-1, MAX_LAG))
    queries, keys = blocks.split(_GROUP_WIDTHS, 3), blocks.mT.split(_GROUP_WIDTHS, 2)
    next_keys = blocks.roll(-1, 1).mT.split(_GROUP_WIDTHS, 2)
    within, across = (
        torch.stack([query @ key for query, key in zip(queries, others, strict=True)], 1)
        for others in (keys, next_keys)
    )  # [B, G, blocks, MAX_LAG, MAX_LAG]
    across = pad(across[:, :, :-1], (0, 0, 0, 0, 1, 1))
    products = torch.cat([across[:, :, :-1].mT, within, across[:, :, 1:]], -1).flatten(3)
    # Rows that are one element longer shift row n left by n, which aligns the diagonals.
    band = pad(products, (0, MAX_LAG)).unflatten(3, (MAX_LAG, -1)).flatten(2, 3)
    sides = band[..., :MAX_LAG].flip(-1), band[..., MAX_LAG + 1 : 2 * MAX_LAG + 1]
    return torch.stack(sides, 2).flatten(1, 2).permute(0, 2, 3, 1)


def _describe_level(motion: Tensor, membership: Tensor) -> tuple[Tensor, Tensor]:
    """Return similarities and log magnitudes [B, T, 3G]. `membership` [D, G] is one-hot."""
    pose = motion[..., : FEATURE_WIDTHS[0]].cumsum(1) / 4
    compressed = motion * (motion.abs() + 0.1).rsqrt()
    x = torch.cat([pose, compressed], 2)
    varying = x - _compute_trend(x)
    energy, total = ((part * part) @ membership + _NOISE_FLOOR**2 for part in (varying, x))
    total = torch.cat([energy[..., :1], total[..., 1:]], 2)  # The pose has no origin.
    mean_energy, mean_total = _compute_trend(torch.cat([energy, total], 2)).chunk(2, 2)
    bands = _compute_bands(varying * (((energy + mean_energy) / 2).rsqrt() @ membership.T))
    magnitudes = torch.stack([mean_energy.sqrt(), energy / mean_energy, total / mean_total], 3)
    return bands, (magnitudes.flatten(2) + 0.02).log() / 2


class TemporalBlock(nn.Module):
    """A residual, dilated convolution of [B, T, C]."""

    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.dilation, self.norm = dilation, nn.LayerNorm(width)
        self.mix, self.output = nn.Linear(3 * width, width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        normalized, step = self.norm(x), self.dilation
        padded = pad(normalized, (0, 0, step, step))
        taps = torch.cat([padded[:, : -2 * step], normalized, padded[:, 2 * step :]], -1)
        output: Tensor = x + self.output(gelu(self.mix(taps)))
        return output


class RepetitionNetwork(nn.Module):
    def __init__(self, width: int = 64, channels: int = 16) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv2d(2 * _GROUP_COUNT, channels, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.ReLU(),
        )
        membership = np.eye(_GROUP_COUNT, dtype=np.float32).repeat(_GROUP_WIDTHS, 0)
        self.membership = nn.Buffer(torch.from_numpy(membership), persistent=False)
        self.read_lags = nn.Linear(channels * MAX_LAG, width)
        self.read_magnitudes = nn.Linear(3 * _GROUP_COUNT, width)
        self.read_finer, self.read_coarser = nn.Linear(2 * width, width), nn.Linear(width, width)
        self.level_embeddings = nn.Parameter(torch.zeros(LEVEL_COUNT, width))
        self.encoder = nn.Sequential(*(TemporalBlock(width, step) for step in (1, 3, 9)))
        self.decoder = nn.Sequential(*(TemporalBlock(width, step) for step in (6, 2)))
        self.encoder_norm, self.decoder_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.period_head, self.sample_head = nn.Linear(width, LEVEL_BIN_COUNT), nn.Linear(width, 2)

    def forward(self, features: Tensor) -> RepetitionLogits:
        """`features` [B, T, D] are those of `compute_motion_features`, in whole `BLOCK_SIZE`s."""
        motion, states = features, list[Tensor]()
        for level in range(LEVEL_COUNT):
            with torch.autocast(features.device.type, enabled=False):
                bands, magnitudes = _describe_level(motion, self.membership)
                motion = motion[:, ::2] + motion[:, 1::2]
            lags = self.convolutions(bands.permute(0, 3, 1, 2))
            x = self.read_lags(lags.permute(0, 2, 3, 1).flatten(2))
            x = x + self.read_magnitudes(magnitudes) + self.level_embeddings[level]
            if states:
                x = x + self.read_finer(states[-1].unflatten(1, (-1, 2)).flatten(2))
            states.append(self.encoder_norm(self.encoder(x)))
        x, period = self._decode_level(states[-1], LEVEL_COUNT - 1)
        for level in reversed(range(LEVEL_COUNT - 1)):
            x, votes = self._decode_level(states[level] + _upsample(self.read_coarser(x)), level)
            period = votes + _upsample(period)
        active, boundary = self.sample_head(x).unbind(-1)
        return RepetitionLogits(active, boundary, period)

    def _decode_level(self, x: Tensor, level: int) -> tuple[Tensor, Tensor]:
        """Return the state, and logits for this level's periods, an octave above the last's."""
        x = self.decoder_norm(self.decoder(x))
        padding = level * BINS_PER_OCTAVE, (LEVEL_COUNT - 1 - level) * BINS_PER_OCTAVE
        return x, pad(self.period_head(x), padding)
