"""Sampling of the low-resolution frames that a shot or event model reads.

Stored frames do not map one-to-one to distinct images: frame rate conversion duplicates frames, a
screen recorder stores one per change, and high-speed video has many near-duplicates.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from actline.errors import InputError
from actline.models.config import COHERENCE_ENCODERS, LevelConfig
from actline.progress import report_progress
from actline.video.render import Pixels
from actline.video.source import VideoSource
from actline.video.stream import FRAME_BATCH_SIZE, FrameBatch, FrameStream, Span

MAX_SAMPLE_RATE = 45  # samples per second
_STILL_SECONDS = 0.55  # A frame that is displayed for longer is a still image.
_MIN_HOLD_SECONDS = 0.075  # Shorter duplicates are kept, such as those of 25 fps stored at 30 fps.
_STILL_RATE, _MAX_STILL_SECONDS = 8, 2.0
# A duplicate frame differs only by compression noise. These are the limits on that difference: in
# pixel levels, and as a fraction of the adjacent differences.
_MAX_NOISE, _MAX_NOISE_FRACTION = 1.5, 0.2


class Sample(NamedTuple):
    """A frame and `delta`, its mean absolute pixel difference from the previous frame."""

    time: float
    delta: float
    pixels: Pixels


class FrameSampler:
    """Single-use iterable over batches of samples of one video, for training and prediction.

    It records each sample's time in `times`, and the standard deviation of its central pixels in
    `contrast`. That is near 0 for a blank frame, even with letterboxing or a logo in a corner.

    Args:
        video: The video to sample.
        config: Samples are uniformly spaced if `config.rate` is set, else the distinct frames.
        spans: The time ranges to read; requires `config.rate`. By default the whole video.
    """

    def __init__(self, video: FrameStream, config: LevelConfig, spans: Sequence[Span] = ()) -> None:
        self._video, self._config = video, config
        self._progress_label = f"{'Dividing' if spans else 'Reading'} {video.name}"
        self._spans = spans or [(video.start, video.end)]
        self.times, self.contrast = array("d"), array("f")

    def __iter__(self) -> Iterator[Pixels]:
        video, rate = self._video, self._config.rate
        height, width, _ = COHERENCE_ENCODERS[self._config.encoder].sample_shape
        if rate:
            assert isinstance(video, VideoSource)
            timestamps = np.concatenate([_sample_times(video, span, rate) for span in self._spans])
            batches = video.iter_low_res_batches(width, height, timestamps)
        else:
            batches = sample_distinct_frames(
                video.iter_low_res_batches(width, height), lambda: video.end
            )
        start, end = self._spans[0][0], self._spans[-1][1]
        try:
            for times, frames in batches:
                if times[0] < end:  # The end of a pipe is not known.
                    report_progress(self._progress_label, (times[0] - start) / (end - start))
                self.times.extend(times)
                center = frames[:, height // 5 : -height // 5, width // 7 : -width // 7 : 2, 1]
                self.contrast.extend(center.std(axis=(1, 2), dtype=np.float32))
                yield frames
        finally:
            report_progress(self._progress_label, 1)
        if not self.times:
            raise InputError(video.name, "is damaged: 0 frames could be decoded")


def _sample_times(video: VideoSource, span: Span, rate: float) -> NDArray[np.float64]:
    """Return times in `span` at `rate`, skipping those beyond `_MAX_STILL_SECONDS` into a frame."""
    times = span[0] + np.arange(max(1, round((span[1] - span[0]) * rate))) / rate
    frame_starts = np.maximum(video.edges[video.get_frame_indices_at(times)], span[0])
    return np.asarray(times[times - frame_starts <= _MAX_STILL_SECONDS])


def sample_distinct_frames(
    batches: Iterable[FrameBatch], get_end: Callable[[], float]
) -> Iterator[FrameBatch]:
    """Resample frames so that the samples do not depend on the stored frame rate.

    Args:
        batches: The times and pixels of every stored frame.
        get_end: Gives the end time of the last frame, once `batches` is exhausted.

    Returns:
        Batches with one sample per distinct frame, and several per still image.
    """
    samples = _repeat_stills(_limit_rate(_drop_duplicates(_compute_differences(batches))), get_end)
    while batch := list(islice(samples, FRAME_BATCH_SIZE)):
        times, _, frames = zip(*batch, strict=True)
        yield np.array(times), np.stack(frames)


def _compute_differences(batches: Iterable[FrameBatch]) -> Iterator[Sample]:
    previous = np.array([[[2**14]]], np.int16)  # maximizes the first frame's difference
    for times, frames in batches:
        green = frames[:, ::2, ::2, 1].astype(np.int16)
        differences = np.diff(green, axis=0, prepend=np.broadcast_to(previous, green[:1].shape))
        previous = green[-1:]
        yield from map(
            Sample, times.tolist(), np.abs(differences).mean((1, 2)).tolist(), frames, strict=True
        )


def _drop_duplicates(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Drop duplicate frames between two distinct frames at most `_STILL_SECONDS` apart."""
    reference: Sample | None = None
    duplicates: list[Sample] = []
    for sample in samples:
        if reference and sample.time - reference.time <= _STILL_SECONDS:
            if sample.delta < min(_MAX_NOISE, _MAX_NOISE_FRACTION * reference.delta):
                duplicates.append(sample)
                continue
            is_held = sample.time - reference.time > _MIN_HOLD_SECONDS
            if is_held and all(d.delta < _MAX_NOISE_FRACTION * sample.delta for d in duplicates):
                duplicates.clear()
        yield from duplicates
        duplicates.clear()
        yield (reference := sample)
    yield from duplicates


def _limit_rate(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Merge samples down to `MAX_SAMPLE_RATE`, keeping the time of the largest difference."""
    group_start, merged = -np.inf, None
    for sample in samples:
        if merged and sample.time - group_start < 1 / MAX_SAMPLE_RATE:
            merged = sample if sample.delta > merged.delta else Sample(*merged[:2], sample.pixels)
            continue
        if merged:
            yield merged
        group_start, merged = sample.time, sample
    if merged:
        yield merged


def _repeat_stills(samples: Iterable[Sample], get_end: Callable[[], float]) -> Iterator[Sample]:
    for sample, next_sample in pairwise(chain(samples, [None])):
        assert sample
        yield sample
        if (
            seconds := (next_sample.time if next_sample else get_end()) - sample.time
        ) > _STILL_SECONDS:
            for step in range(1, round(min(seconds, _MAX_STILL_SECONDS) * _STILL_RATE)):
                yield Sample(sample.time + step / _STILL_RATE, 0, sample.pixels)
