"""Batches for a recogniser: augmented pixels, or precomputed tokens of the frozen layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from actline.encoders.sampling import ClipSampler, View
from actline.models.feature_groups import Floats
from actline.tasks.recognizer.config import RecognizerTrainConfig
from actline.training.augment import mix_batch, sample_view
from actline.training.disk_array import DiskArray
from actline.training.examples import Example


@dataclass(frozen=True)
class DecodedClips:
    """Decodes each example each time it is sampled."""

    examples: Sequence[Example]
    sampler: ClipSampler
    config: RecognizerTrainConfig
    views: Sequence[View]  # for validation

    def read_random_view(self, row: int, rng: Generator) -> NDArray[Any]:
        return sample_view(self.examples[row].open(), self.sampler, self.config, rng)

    def read_fixed_views(self, row: int) -> NDArray[Any]:
        video, sampler = self.examples[row].open(), self.sampler
        frame_indices = [
            sampler.get_frame_indices(video, (video.start, video.end), v.phase) for v in self.views
        ]
        return sampler.read_pixels(video, frame_indices, sampler.get_region(video))


@dataclass(frozen=True)
class StoredTokens:
    """For each example, its fixed views and then its random ones."""

    stored: Sequence[DiskArray]
    views: int
    depth: int  # the number of layers already applied

    def read_random_view(self, row: int, rng: Generator) -> NDArray[Any]:
        view = int(rng.integers(len(self.stored[row])))
        return np.asarray(self.stored[row].read(view, view + 1)[0])

    def read_fixed_views(self, row: int) -> NDArray[Any]:
        return self.stored[row].read(0, self.views)


@dataclass(frozen=True)
class RecognizerBatchSampler:
    source: DecodedClips | StoredTokens
    rows: NDArray[np.int64]
    class_ids: NDArray[np.int64]  # of all rows
    class_count: int
    teacher: Floats | None  # probabilities [N, classes]
    config: RecognizerTrainConfig

    def __call__(self, rng: Generator) -> tuple[Tensor, Tensor]:
        config, class_ids = self.config, self.class_ids[self.rows]
        weights = (
            1 / np.bincount(class_ids)[class_ids] if config.balance else np.ones(len(class_ids))
        )
        batch_rows = rng.choice(self.rows, config.batch_size, p=weights / weights.sum())
        batch_rows = batch_rows.repeat(config.copies)
        inputs = np.stack([self.source.read_random_view(row, rng) for row in batch_rows.tolist()])
        is_target = self.class_ids[batch_rows, None] == np.arange(self.class_count)
        targets = is_target.astype(np.float32)
        if self.teacher is not None:
            targets += config.distill * (self.teacher[batch_rows] - targets)
        inputs, targets = mix_batch(inputs, targets, config, rng)
        return torch.from_numpy(inputs), torch.from_numpy(targets)
