"""Taught steps in a live shot, decoded again from its recent samples at each call."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from actline.encoders.dense_motion import FRAME_SIZE, SAMPLE_RATE, compute_stabilized_features
from actline.encoders.extractor import encode_spans
from actline.encoders.registry import get_encoder
from actline.pipeline.live.stage import SegmentBuilder, ShotStage, add_thumbnail
from actline.pipeline.steps import label_segment, restrict_labels
from actline.results import Segment
from actline.tasks.recognizer.predict import Recognizer
from actline.tasks.steps.features import Samples, get_clip_seconds
from actline.tasks.steps.predict import Step, StepModel
from actline.video.live.recent import Position, RecentClip
from actline.video.source import VideoSource
from actline.video.stream import TIME_TOLERANCE

# In samples. The look-ahead is the age at which a boundary is final.
_CONTEXT, _LOOK_AHEAD, _MIN_DURATION = 400, 10, 5
_REPLACEMENT_CALLS = 3  # consecutive ones that must agree on another label for the open segment


def _get_label_index(step: Step) -> int | None:
    return step.label_index if step.known else None


class StepTracker:
    """Turns successive decodings of overlapping samples into steps that are final."""

    def __init__(self) -> None:
        self.open_step: Step | None = None
        self._start = self._disagreement_count = 0

    def update(self, steps: Sequence[Step], is_final: bool) -> list[Step]:
        """Return the steps that have become final. `steps` tile the latest samples."""
        stop, closed = steps[-1].stop, []
        latest_start = stop - (1 if is_final else _LOOK_AHEAD)
        for previous, step in pairwise(steps):
            if self._start + _MIN_DURATION <= step.start <= latest_start and not self._has_moved(
                previous, step
            ):
                closed.append(self._select_step(steps, step.start))
                self._start, self.open_step = step.start, None
        current = self._select_step(steps, stop if is_final else max(latest_start, self._start) + 1)
        if is_final:
            return [*closed, current._replace(stop=stop)]
        shown = self.open_step
        disagrees = shown and shown.known and _get_label_index(current) != shown.label_index
        self._disagreement_count = self._disagreement_count + 1 if disagrees else 0
        is_ready = stop - self._start >= _LOOK_AHEAD
        if is_ready and not 0 < self._disagreement_count < _REPLACEMENT_CALLS:
            self.open_step = current
        return closed

    def _has_moved(self, previous: Step, step: Step) -> bool:
        """Whether the boundary between two steps is the final one that began the open step."""
        if not self.open_step or _get_label_index(step) != _get_label_index(self.open_step):
            return False
        is_repeat = _get_label_index(previous) == _get_label_index(step)
        return not is_repeat or previous.start + previous.stop < 2 * self._start

    def _select_step(self, steps: Sequence[Step], stop: int) -> Step:
        """Return the step that overlaps the open one most, with the open one's range."""
        best = max(steps, key=lambda step: min(step.stop, stop) - max(step.start, self._start))
        return best._replace(start=self._start, stop=stop)


class StepStage(ShotStage):
    def __init__(
        self, builder: SegmentBuilder, model: StepModel, recognizer: Recognizer, top: int
    ) -> None:
        super().__init__(builder)
        self._model, self._recognizer, self._top = model, recognizer, top
        self._origin, self._tracker = builder.start.time, StepTracker()
        self._samples: Samples | None = None
        self._sample_count = self._encoded_count = 0  # since `_origin`

    def advance(
        self, clip: RecentClip, video: VideoSource, end: Position, is_final: bool
    ) -> list[Segment]:
        samples = self._read_samples(video, end.time)
        offset = self._sample_count - len(samples)
        threshold = self._recognizer.custom_threshold
        steps = [
            step._replace(start=step.start + offset, stop=step.stop + offset)
            for step in self._model.segment_shot(samples, threshold, is_ongoing=not is_final)
        ]
        segments, closed = [], self._tracker.update(steps, is_final)
        for step in closed:
            is_last = is_final and step is closed[-1]
            position = end if is_last else clip.get_position(self._get_time(step.stop))
            # At a low frame rate, several steps can begin in one frame.
            if is_last or self.builder.start.frame < position.frame < end.frame:
                following = next(each for each in reversed(steps) if each.start <= step.stop)
                segment = self.builder.close(position, following.confidence)
                segments.append(self._describe(clip, video, segment, step))
        if (open_step := self._tracker.open_step) and not is_final:
            self.open_segment = self._describe(clip, video, self.builder.build(end), open_step)
        else:
            self.open_segment = None
        return segments

    def _get_time(self, sample_index: int) -> float:
        return self._origin + sample_index / SAMPLE_RATE

    def _describe(
        self, clip: RecentClip, video: VideoSource, segment: Segment, step: Step
    ) -> Segment:
        segment = label_segment(segment, self._model, step, len(self._model.labels))
        return add_thumbnail(
            clip, video, restrict_labels(segment, self._recognizer.labels, self._top)
        )

    def _read_samples(self, video: VideoSource, end: float) -> Samples:
        """Append the samples before `end`, as `read_samples` computes them, and drop the oldest."""
        count = max(1, math.ceil((end - self._origin - TIME_TOLERANCE) * SAMPLE_RATE))
        if self._samples is not None and count <= self._sample_count:
            return self._samples
        indices = np.arange(self._sample_count - 1, count).clip(0)
        batches = video.iter_low_res_batches(*FRAME_SIZE, self._origin + indices / SAMPLE_RATE)
        grey = np.concatenate([images[..., 1] for _, images in batches], dtype=np.float32)
        features = compute_stabilized_features(grey)
        encoder = get_encoder(self._model.encoder) if self._model.encoder else None
        if encoder:
            seconds = get_clip_seconds(encoder)
            if self._samples is None or count - self._encoded_count >= seconds * SAMPLE_RATE / 2:
                span = max(self._origin, video.start, end - seconds), end
                (encoded,) = encode_spans(encoder, self._recognizer.device, video, [span], False)
                self._embedding, self._encoded_count = encoded.clip, count
            features = np.hstack([features, np.tile(self._embedding, (len(features), 1))])
        parts = [features] if self._samples is None else [self._samples, features]
        samples, stride = np.concatenate(parts, dtype=np.float16), self._model.stride
        drop_count = max(len(samples) - _CONTEXT, 0) // stride * stride
        self._samples, self._sample_count = samples[drop_count:], count
        return self._samples
