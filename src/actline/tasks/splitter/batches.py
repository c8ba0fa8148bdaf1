"""Random batch samplers for the splitter's two training stages."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from actline.models.config import NEIGHBOURS
from actline.models.feature_groups import Floats
from actline.results import Level
from actline.tasks.splitter.config import SplitterTrainConfig
from actline.tasks.splitter.data import LabelledSequence
from actline.training.disk_array import DiskArray

_CONTEXT_MARGIN = 6  # samples excluded from the loss at each cropped end, for lack of context


class ClipBatch(NamedTuple):
    samples: Tensor  # [B, T, ...]
    targets: Tensor  # [B, T, 2]
    mask: Tensor  # [B, T]


class WindowBatch(NamedTuple):
    level: Level
    features: Tensor  # [B, N, C]
    scores: Tensor  # [B, N]
    valid: Tensor  # [B, N]
    targets: list[Tensor]


class _CropSampler:
    """Draws (sequence index, start) crops that cover all samples about uniformly."""

    def __init__(self, sequences: Sequence[LabelledSequence]) -> None:
        self._lengths = np.array([len(sequence) for sequence in sequences])
        self._ends = np.cumsum(self._lengths)
        self.boundaries = [sequence.get_boundaries() for sequence in sequences]

    def __call__(self, length: int, rng: np.random.Generator) -> tuple[int, int]:
        sequence = int(np.searchsorted(self._ends, rng.integers(self._ends[-1]), side="right"))
        max_start = max(int(self._lengths[sequence]) - length, 0)
        return sequence, int(
            np.clip(rng.integers(-length // 4, max_start + length // 4 + 1), 0, max_start)
        )


def build_dense_targets(boundaries: Floats, indices: Floats, sigma: float) -> Floats:
    """Return [T, 2] targets: an impulse or Gaussian per cut, a parabola per gradual transition.

    A cut through a blended frame has an impulse on each side of that frame.
    """
    targets = np.zeros((len(indices), 2), np.float32)
    radius = 4 * sigma + 1
    low, high = indices.min() - radius, indices.max() + radius
    for first, last in boundaries[(boundaries[:, 1] >= low) & (boundaries[:, 0] <= high)]:
        offset = indices - (first + last) / 2
        if last - first > 1.5:
            channel, profile = 1, 1 - (offset / ((last - first) / 2 + 1)) ** 2
        elif sigma:
            channel, profile = 0, np.exp(-0.5 * (offset / sigma) ** 2)
        else:
            channel, profile = 0, (round(first) <= indices) & (indices <= round(last))
        targets[:, channel] = np.maximum(targets[:, channel], profile)
    return targets


class ClipBatchSampler:
    def __init__(
        self, sequences: Sequence[LabelledSequence], level: Level, config: SplitterTrainConfig
    ) -> None:
        self._sequences, self._level, self._config = sequences, level, config
        self._crops = _CropSampler(sequences)
        self._length = min(config.clip_length, max(map(len, sequences)))

    def __call__(self, rng: np.random.Generator) -> ClipBatch:
        clips = [self._sample_clip(rng) for _ in range(self._config.batch_size)]
        return ClipBatch(*(torch.from_numpy(np.stack(part)) for part in zip(*clips, strict=True)))

    def _sample_clip(
        self, rng: np.random.Generator
    ) -> tuple[NDArray[Any], Floats, NDArray[np.bool_]]:
        events, augment = self._level == "event", self._config.augment
        speed = np.exp(rng.uniform(-0.25, 0.25)) if events and augment else 1
        offsets = np.rint(np.arange(self._length) * speed).astype(int)
        index, start = self._crops(int(offsets[-1]) + 1, rng)
        sequence = self._sequences[index]
        stop = min(start + int(offsets[-1]) + 1, len(sequence))
        indices = np.minimum(start + offsets, stop - 1)  # pads with the last sample
        samples = sequence.samples.read(start, stop)[indices - start]
        mask = start + offsets < stop
        margin = min(_CONTEXT_MARGIN, self._length // 4)
        mask[:margin] &= start == 0
        mask[self._length - margin :] &= stop == len(sequence)
        sigma = 0.6 * self._config.tolerance * len(sequence) / sequence.duration if events else 0.0
        targets = build_dense_targets(self._crops.boundaries[index], indices.astype(float), sigma)
        if not augment:
            return samples, targets, mask
        if events:
            return _augment_events(samples, rng), targets, mask
        reverse = rng.random() < 0.5
        if reverse:  # Reversal moves each boundary by one sample.
            samples, mask = samples[::-1], mask[::-1]
            targets = np.pad(targets[:0:-1], ((1, 0), (0, 0)))
        if self._level == "shot":
            return _augment_shots(samples, rng), targets, mask
        return _augment_scenes(samples, reverse, rng), targets, mask


def _augment_shots(frames: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    """Apply random flips and a random channel permutation."""
    rows, columns = rng.choice([1, -1], 2, p=[0.7, 0.3])
    channels = rng.permutation(3) if rng.random() < 0.3 else slice(None)
    return frames[:, ::rows, ::columns, channels]


def _augment_events(frames: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    """Apply a random crop and colour jitter. No flips: an event may depend on direction."""
    images = torch.from_numpy(frames).permute(0, 3, 1, 2)
    size = np.array(images.shape[2:])
    height, width = extent = np.rint(size * rng.uniform(0.8, 1, 2)).astype(int)
    top, left = rng.integers(size - extent + 1)
    crop = images[..., top : top + height, left : left + width]
    resized = torch.nn.functional.interpolate(crop, images.shape[2:], mode="bilinear")
    gains = torch.tensor(rng.uniform(0.75, 1.25) * rng.uniform(0.9, 1.1, 3), dtype=torch.float32)
    return (resized.permute(0, 2, 3, 1) * gains + rng.uniform(-15, 15)).clamp(0, 255).byte().numpy()


def _augment_scenes(rows: NDArray[Any], reverse: bool, rng: np.random.Generator) -> NDArray[Any]:
    """Add noise to similarity ranks, to simulate a different encoder."""
    if reverse:
        rows = np.hstack([rows[:, 2 * NEIGHBOURS - 1 :: -1], rows[:, 2 * NEIGHBOURS :]])
    return np.asarray(rows + rng.normal(0, 0.2, rows.shape) * (rows != 0), np.float32)


class WindowBatchSampler:
    """Samples windows of `encoded`: per sequence, first-stage features and then two scores."""

    def __init__(
        self,
        sequences: Sequence[LabelledSequence],
        encoded: Sequence[DiskArray],
        level: Level,
        config: SplitterTrainConfig,
    ) -> None:
        self._encoded, self._level, self._config = encoded, level, config
        self._crops = _CropSampler(sequences)
        self._centers = [ends.mean(1) for ends in self._crops.boundaries]

    def __call__(self, rng: np.random.Generator) -> WindowBatch:
        batch_size, window = self._config.perceiver_batch_size, self._config.window
        rows = torch.zeros(batch_size, window, self._encoded[0].shape[1])
        valid, targets = torch.zeros(batch_size, window, dtype=torch.bool), []
        for row in range(batch_size):
            index, start = self._crops(window, rng)
            crop = self._encoded[index].read(start, start + window)
            rows[row, : len(crop)] = torch.from_numpy(crop)
            valid[row, : len(crop)] = True
            positions = (self._centers[index] + 0.5 - start) / window
            targets.append(torch.from_numpy(positions[(positions >= 0) & (positions < 1)]).float())
        return WindowBatch(self._level, rows[..., :-2], rows[..., -2:].amax(-1), valid, targets)
