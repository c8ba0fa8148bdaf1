"""Counting one person's repetitions, without the sets that a bystander's fidgeting produces."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from operator import attrgetter

import numpy as np

from actline.pipeline.repetitions import build_repetition_timeline
from actline.pipeline.segments import build_segment
from actline.results import Segment, Timeline
from actline.runtime.devices import DeviceConfig
from actline.tasks.repetitions.numbering import renumber_repetitions
from actline.video.source import VideoSource

_PHASE_COUNT, _IMAGE_SIZE = 8, 24  # samples of each repetition, and their size in pixels
_MAX_REPETITIONS = 12  # that are read of each set
_MIN_PERIODICITY = 0.025


def count_repetitions(crop: VideoSource, device: DeviceConfig, cache: bool) -> Timeline:
    """As `build_repetition_timeline`, but only sets in which the pixels recur are kept."""
    timeline = build_repetition_timeline(crop, device, cache)
    repetitions = (segment for segment in timeline.segments if segment.set)
    kept = {
        number
        for number, members in groupby(repetitions, attrgetter("set"))
        if measure_periodicity(crop, list(members)) >= _MIN_PERIODICITY
    }
    segments: list[Segment] = []
    for is_kept, group in groupby(timeline.segments, lambda segment: segment.set in kept):
        run = list(group)
        if not is_kept:
            run = [build_segment(crop, run[0].start_frame, run[-1].end_frame, None, 1.0)]
        segments += run
    return renumber_repetitions(replace(timeline, segments=tuple(segments)))


def measure_periodicity(crop: VideoSource, repetitions: Sequence[Segment]) -> float:
    """The fraction of the pixels' change over half a repetition that the other half undoes."""
    first = max(0, len(repetitions) - _MAX_REPETITIONS) // 2
    phases = np.arange(_PHASE_COUNT) / _PHASE_COUNT
    sample = repetitions[first : first + _MAX_REPETITIONS]
    times = np.append([s.start + phases * s.duration for s in sample], sample[-1].end)
    batches = crop.iter_low_res_batches(_IMAGE_SIZE, _IMAGE_SIZE, times)
    grey = np.concatenate([images[..., 1] for _, images in batches]).astype(np.float32)
    half, whole = (
        ((grey[lag:] - grey[:-lag]) ** 2).mean(axis=0) for lag in (_PHASE_COUNT // 2, _PHASE_COUNT)
    )
    return float((half - whole).clip(0).sum() / (half.sum() + 1e-6))
