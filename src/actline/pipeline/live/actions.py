"""Labelling a live shot from overlapping windows, with hysteresis against flicker."""

from typing import Any, NamedTuple

from actline.pipeline.action_segmentation import measure_change, segment_actions, select_typical
from actline.pipeline.live.stage import SegmentBuilder, ShotStage
from actline.pipeline.windows import compute_signatures, has_changed
from actline.results import Segment
from actline.tasks.prediction import KeyFrame, Prediction
from actline.tasks.recognizer.predict import MAX_CLIP_SECONDS, Recognizer
from actline.video.live.recent import Position, RecentClip
from actline.video.render import Pixels
from actline.video.source import VideoSource
from actline.video.stream import TIME_TOLERANCE, Span

WINDOW_SECONDS, _FIRST_WINDOW_SECONDS = 1.5, 1.2
_CONFIRMING_WINDOWS, _DECISIVE_SECONDS = 2, 2.5  # A change needs two windows, or one this long.
_MAX_DISAGREEING_WINDOWS = 16  # in a row; they begin a segment however weak their evidence is
_MAX_WINDOWS = 64  # of the open segment; older ones are subsampled
# A label replaces the shown one if it has this ratio to its probability, and this `margin`.
_REPLACEMENT_RATIO, _REPLACEMENT_MARGIN = 2.0, 0.5


class LiveWindow(NamedTuple):
    start: Position  # where a segment that begins with this window begins
    prediction: Prediction
    key_frame: KeyFrame | None = None
    is_event: bool = False  # whether other evidence makes a change at `start` more likely
    is_decisive: bool = False  # whether a change to its label needs no confirmation


def _average(windows: list[LiveWindow]) -> Prediction:
    return Prediction.average_logits([window.prediction for window in windows])


class ActionSegmenter:
    """Runs `segment_actions` on the windows of the open segment, and commits confirmed changes."""

    def __init__(self, builder: SegmentBuilder, recognizer: Recognizer, top: int) -> None:
        self._builder, self._recognizer, self._top = builder, recognizer, top
        self._windows: list[LiveWindow] = []
        self._shown: Prediction | None = None
        self._shown_fields: dict[str, Any] = {}
        self._disagreement_count = 0  # of the latest windows, with another label than `_shown`

    def add_window(self, window: LiveWindow) -> list[Segment]:
        """Return the segment that ends before `window` or an earlier one, if that is now final."""
        windows, segments = self._windows, []
        windows.append(window)
        if len(windows) > _MAX_WINDOWS:
            del windows[1 : _MAX_WINDOWS // 2 : 2]
        shown = self._shown.label_index if self._shown else None
        if self._shown and window.prediction.label_index == shown:
            self._disagreement_count = 0
            return []
        self._disagreement_count += bool(self._shown)
        if self._disagreement_count >= _MAX_DISAGREEING_WINDOWS:
            rows, self._disagreement_count = [len(windows) - self._disagreement_count], 0
        else:
            events = {row for row, each in enumerate(windows) if each.is_event}
            rows = segment_actions([each.prediction for each in windows], events)
        for row in rows[-1:]:
            before, after = windows[:row], windows[row:]
            is_new = _average(after).label_index != shown
            if len(after) < _CONFIRMING_WINDOWS and not window.is_decisive:
                windows = before
            elif is_new and after[0].start.frame > self._builder.start.frame:
                fields = self._get_fields(_average(before), before)
                change = measure_change(_average(before), _average(after))
                segments.append(self._builder.close(after[0].start, change, **fields))
                self._windows, self._shown, windows = after, None, after
                self._disagreement_count = 0
        self._update_shown(_average(windows))
        return segments

    def build_open_segment(self, end: Position) -> Segment | None:
        if self._shown is None or end.frame <= self._builder.start.frame:
            return None
        return self._builder.build(end, **self._shown_fields)

    def close(self, end: Position, summary: LiveWindow | None = None) -> Segment:
        """Return the open segment as a final one.

        `summary` is one window over all of it, and decides unless it would only withdraw the label
        of the other windows. Without it there must be another window.
        """
        windows = self._windows
        if summary and (summary.prediction.known or not windows or not _average(windows).known):
            windows = [summary]
        return self._builder.close(end, 1.0, **self._get_fields(_average(windows), windows))

    def _update_shown(self, mean: Prediction) -> None:
        shown = self._shown.label_index if self._shown else None
        if shown is None or (
            mean.margin > _REPLACEMENT_MARGIN
            and mean.probabilities.max() > _REPLACEMENT_RATIO * mean.probabilities[shown]
        ):
            if mean.label_index != shown:
                self._disagreement_count = 0
            self._shown, self._shown_fields = mean, self._get_fields(mean, self._windows[:1])

    def _get_fields(self, prediction: Prediction, windows: list[LiveWindow]) -> dict[str, Any]:
        fields = self._recognizer.get_result_fields(prediction, self._top)
        if key_frames := [window.key_frame for window in windows if window.key_frame]:
            key_frame = select_typical(key_frames)
            fields |= {
                "thumbnail": key_frame.thumbnail,
                "tags": self._recognizer.get_tags(key_frame),
            }
        return fields


class ActionStage(ShotStage):
    """Classifies the latest window at each call, unless nothing has changed.

    Each window reaches back to the previous one, so that fewer calls leave no time unread.
    """

    def __init__(
        self, builder: SegmentBuilder, recognizer: Recognizer, top: int, min_hop: float
    ) -> None:
        super().__init__(builder)
        self._min_hop = min_hop  # seconds
        self._recognizer, self._shot_start = recognizer, builder.start
        self._segmenter = ActionSegmenter(builder, recognizer, top)
        self._span: Span | None = None  # of the previous window
        self._reference: Pixels | None = None  # the signature of the last classified window

    def advance(
        self, clip: RecentClip, video: VideoSource, end: Position, is_final: bool
    ) -> list[Segment]:
        start, segments = self._shot_start.time, []
        is_short = start >= clip.start - TIME_TOLERANCE and end.time - start <= MAX_CLIP_SECONDS
        if is_final and is_short and self.builder.start == self._shot_start:
            # `analyze` reads such a shot as one window.
            return [self._segmenter.close(end, self._classify(clip, video, (start, end.time)))]
        if self._span is None:
            is_due, window_start = is_final or end.time - start >= _FIRST_WINDOW_SECONDS, start
        else:
            is_due = end.time - self._span[1] > self._min_hop
            window_start = max(start, min(self._span[1], end.time - WINDOW_SECONDS))
        if is_due:
            window = self._classify(clip, video, (max(window_start, clip.start), end.time))
            segments = self._segmenter.add_window(window)
        if is_final:
            return [*segments, self._segmenter.close(end)]
        self.open_segment = self._segmenter.build_open_segment(end)
        return segments

    def _classify(self, clip: RecentClip, video: VideoSource, span: Span) -> LiveWindow:
        (signature,) = compute_signatures(video, [span], cache=False)
        if has_changed(self._reference, signature):
            head = self._recognizer.heads["shot"]
            (self._result,) = self._recognizer.describe_spans(head, video, [span], cache=False)
            self._reference = signature
        # Two labels meet between the centres of their windows.
        start = (sum(self._span) + sum(span)) / 4 if self._span else self._shot_start.time
        self._span = span
        is_decisive = span[1] - span[0] >= _DECISIVE_SECONDS
        return LiveWindow(clip.get_position(start), *self._result, is_decisive=is_decisive)
