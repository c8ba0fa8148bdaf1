"""The interface of a stage that divides one shot of a live stream into segments."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from actline.results import Segment, Transition
from actline.video.live.recent import Position, RecentClip
from actline.video.preview import encode_thumbnail
from actline.video.source import VideoSource


class SegmentBuilder:
    """Builds consecutive segments. The open one begins at `start`."""

    def __init__(
        self, start: Position, transition: Transition | None = None, confidence: float = 1.0
    ) -> None:
        self.start, self._transition, self._confidence = start, transition, confidence

    def build(self, end: Position, **fields: Any) -> Segment:
        """Return the open segment up to `end`, with further `fields` of `Segment`."""
        (start_time, start_frame), confidence = self.start, round(float(self._confidence), 4)
        return Segment(
            start_time, end.time, start_frame, end.frame, self._transition, confidence, **fields
        )

    def close(self, end: Position, confidence: float, **fields: Any) -> Segment:
        """As `build`, and open a segment at `end`, whose boundary has `confidence`."""
        segment = self.build(end, **fields)
        self.start, self._transition, self._confidence = end, None, confidence
        return segment


class ShotStage(ABC):
    """`open_segment` is the provisional result after the last final segment.

    Its label is shown to the user, so a stage changes it only on clear evidence.
    """

    open_segment: Segment | None = None

    def __init__(self, builder: SegmentBuilder) -> None:
        self.builder = builder

    @abstractmethod
    def advance(
        self, clip: RecentClip, video: VideoSource, end: Position, is_final: bool
    ) -> list[Segment]:
        """Analyse up to `end`, and return the segments that have become final.

        Args:
            clip: The stream's recent frames.
            video: What to analyse: `clip`, or a crop of it with the same frames.
            end: A position after the start of the open segment.
            is_final: Whether the shot ends at `end`, as the last returned segment then does.
        """


class UnlabelledStage(ShotStage):
    """Makes each shot one segment, for a model that knows only people's crops."""

    def advance(
        self, clip: RecentClip, video: VideoSource, end: Position, is_final: bool
    ) -> list[Segment]:
        segment = self.builder.build(end, actions=(), known=False)
        self.open_segment = add_thumbnail(clip, video, segment)
        return [self.open_segment] if is_final else []


StageFactory = Callable[[SegmentBuilder], ShotStage]


def add_thumbnail(clip: RecentClip, video: VideoSource, segment: Segment) -> Segment:
    """Use the middle one of the segment's frames that `video` still holds."""
    start, stop = (frame - clip.first_index for frame in (segment.start_frame, segment.end_frame))
    index = max((max(start, video.span.start) + stop) // 2, video.span.start)
    (frame,) = video.get_frames_at([index])
    return replace(segment, thumbnail=encode_thumbnail(video, frame))
