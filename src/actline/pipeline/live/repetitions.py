"""Repetitions in a live shot, decoded again from its recent motion features."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from actline.models.repetition_config import FEATURE_WIDTHS
from actline.pipeline.live.stage import SegmentBuilder, ShotStage, add_thumbnail
from actline.results import Segment
from actline.tasks.recognizer.predict import MAX_CLIP_SECONDS, Recognizer
from actline.tasks.repetitions.decode import MIN_SET_COUNT
from actline.tasks.repetitions.features import compute_motion_features
from actline.tasks.repetitions.predict import CHUNK_SIZE, Repetition, RepetitionCounter
from actline.tasks.splitter.sampling import FrameSampler
from actline.video.live.recent import Position, RecentClip
from actline.video.source import VideoSource

_HOP_SECONDS = 0.9  # between two runs of the network
_LOOK_AHEAD_SECONDS = 1.5
_SAMPLING_MARGIN = 0.6  # seconds of later frames that decide whether a frame is a duplicate
_MIN_PAUSE_FRACTION = 0.25  # of a repetition; a shorter gap before it is closed


@dataclass
class RepetitionTotals:
    """The numbers given so far, which run through all the shots of a source."""

    repetition_count: int = 0
    set_count: int = 0


class RepetitionStage(ShotStage):
    """A set is recognised once, when its first repetitions are final."""

    def __init__(
        self,
        builder: SegmentBuilder,
        counter: RepetitionCounter,
        totals: RepetitionTotals,
        recognizer: Recognizer,
        top: int,
    ) -> None:
        super().__init__(builder)
        self._counter, self._totals, self._recognizer, self._top = counter, totals, recognizer, top
        self._shot_start = self._decoded_time = builder.start.time
        self._times = np.zeros(0)
        self._features = np.zeros((0, sum(FEATURE_WIDTHS)), np.float16)
        self._answer: dict[str, Any] | None = None  # of the latest set

    def advance(
        self, clip: RecentClip, video: VideoSource, end: Position, is_final: bool
    ) -> list[Segment]:
        segments: list[Segment] = []
        if is_final or end.time - self._decoded_time > _HOP_SECONDS:
            self._decoded_time = end.time
            sampled_end = self._read_features(video, end.time, is_final)
            if len(self._times):
                times = np.append(self._times, sampled_end)
                repetitions = self._counter.find_repetitions(times, self._features, ())
                latest_end = end.time - _LOOK_AHEAD_SECONDS * (not is_final)
                final = [each for each in repetitions if each.end <= latest_end + 1e-3]
                segments = self._commit(clip, video, final, end)
        self.open_segment = None
        if end.frame > self.builder.start.frame:
            self.open_segment = self.builder.build(end, actions=(), known=False)
            segments += [self.open_segment] * is_final
        return [add_thumbnail(clip, video, segment) for segment in segments]

    def _commit(
        self, clip: RecentClip, video: VideoSource, repetitions: list[Repetition], end: Position
    ) -> list[Segment]:
        """Close a segment for each of `repetitions` that is mostly after the last closed one."""
        builder, totals, segments = self.builder, self._totals, []
        open_set = None  # the `set` of the repetition that was closed last
        for repetition in repetitions:
            start, stop = float(repetition.start), float(repetition.end)
            if (start + stop) / 2 <= builder.start.time:
                open_set = repetition.set if self._answer else None
                continue
            if repetition.set != open_set:
                pending = [r for r in repetitions if r.set == repetition.set and r.start >= start]
                if len(pending) < MIN_SET_COUNT:
                    continue
                totals.set_count, open_set = totals.set_count + 1, repetition.set
                self._answer = self._recognize_set(video, start, float(pending[-1].end))
            first, last = clip.get_position(start), min(clip.get_position(stop), end)
            if first.time - builder.start.time > _MIN_PAUSE_FRACTION * (stop - start):
                segments.append(
                    builder.close(first, repetition.confidence, actions=(), known=False)
                )
            if last.frame > builder.start.frame:
                totals.repetition_count += 1
                numbers = {"repetition": totals.repetition_count, "set": totals.set_count}
                fields = numbers | (self._answer or {})
                segments.append(builder.close(last, repetition.confidence, **fields))
        return segments

    def _recognize_set(self, video: VideoSource, start: float, end: float) -> dict[str, Any]:
        frames = video.get_frame_range(max(start, video.start, end - MAX_CLIP_SECONDS), end)
        result = self._recognizer.recognize(video.get_subclip(frames), self._top, cache=False)
        return {name: getattr(result, name) for name in ("actions", "known", "label_probability")}

    def _read_features(self, video: VideoSource, end: float, is_final: bool) -> float:
        """Append the features of new samples, and return the time up to which they reach."""
        last_time = self._times[-1] if len(self._times) else -np.inf
        start = max(self._shot_start, video.start, last_time - _SAMPLING_MARGIN)
        subclip = video.get_subclip(video.get_frame_range(start, end))
        sampler = FrameSampler(subclip, self._counter.shot_splitter.config)
        grey = np.concatenate([batch[..., 1] for batch in sampler], dtype=np.float32)
        times, end = np.array(sampler.times), end - _SAMPLING_MARGIN * (not is_final)
        if len(rows := np.flatnonzero((times > last_time) & (times < end))):
            features = compute_motion_features(grey[np.append(max(int(rows[0]) - 1, 0), rows)])
            self._times = np.append(self._times, times[rows])[-CHUNK_SIZE:]
            self._features = np.vstack([self._features, features], dtype=np.float16)[-CHUNK_SIZE:]
        return end
