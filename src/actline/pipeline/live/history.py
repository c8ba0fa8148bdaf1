"""Collecting the segments of a live source into one timeline for each hour."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from numpy.typing import ArrayLike

from actline.errors import InputError
from actline.exporters.live_result import LiveResultWriter
from actline.keyframes import build_keyframes
from actline.pipeline.segments import build_timeline
from actline.results import Keyframe, Person, RepetitionSet, Segment, SplitLevel, Timeline
from actline.tasks.repetitions.numbering import renumber_repetitions
from actline.video.live.recent import Position, RecentClip

log = logging.getLogger("actline.results")

ROLLOVER_SECONDS = 3600  # of stream time


class History:
    """Holds what the current result directory shows, including each open segment.

    Args:
        writer: Saves the timelines.
        level: Their `level`.
        fields: Further fields of each `Timeline`.
    """

    def __init__(
        self, writer: LiveResultWriter, level: SplitLevel, fields: dict[str, object]
    ) -> None:
        self._writer, self._level, self.fields = writer, level, fields
        self._start = self._saved_end = Position(0.0, 0)  # of the current timeline
        # By person, or None for the scene
        self._final: dict[int | None, list[Segment]] = {}
        self._open: dict[int | None, Segment] = {}
        self._keyframes: dict[int, list[Keyframe]] = {}
        self._clip: RecentClip | None = None
        self._error: str | None = None

    def add_segments(
        self, person: int | None, segments: Sequence[Segment], open_segment: Segment | None
    ) -> None:
        self._final.setdefault(person, []).extend(segments)
        self._open.pop(person, None)
        if open_segment:
            self._open[person] = open_segment

    def add_boxes(self, person: int, frames: ArrayLike, boxes: ArrayLike) -> None:
        self._keyframes.setdefault(person, []).extend(build_keyframes(frames, boxes))

    def update(self, clip: RecentClip) -> None:
        """Save if it is time to. A failure is logged, and the next call tries again."""
        self._clip = clip
        is_hour_over = clip.end // ROLLOVER_SECONDS > self._start.time // ROLLOVER_SECONDS
        if not (self._writer.is_due or (is_hour_over and not self._error)):
            return
        try:
            self._save(clip, is_final=False)
            self._error = None
        except (InputError, OSError) as error:
            if self._error != str(error):
                log.warning(f"{error}. Saving is retried every few seconds.")
            self._error = str(error)

    def close(self) -> None:
        if self._clip:
            self._save(self._clip, is_final=True)

    def _save(self, clip: RecentClip, is_final: bool) -> None:
        if not (segments := self._get_segments(None)):
            return
        end = Position(segments[-1].end, segments[-1].end_frame)
        is_final |= end.time // ROLLOVER_SECONDS > self._start.time // ROLLOVER_SECONDS
        if not self._writer.save(self._build_timeline(clip, segments), is_final):
            self._discard_until(self._saved_end)  # The edited timeline keeps that range.
            self._save(clip, is_final)
        elif is_final:
            self._discard_until(end)
        self._saved_end = end

    def _discard_until(self, start: Position) -> None:
        self._start = start
        self._final = {
            person: kept
            for person, segments in self._final.items()
            if (kept := [segment for segment in segments if segment.end_frame > start.frame])
        }
        self._keyframes = {
            person: [each for each in keyframes if each[0] >= start.frame]
            for person, keyframes in self._keyframes.items()
            if keyframes and keyframes[-1][0] >= start.frame
        }

    def _get_segments(self, person: int | None) -> list[Segment]:
        """Return those of the current timeline. The first may be the rest of an earlier one."""
        (time, frame), open_segment = self._start, self._open.get(person)
        segments = [*self._final.get(person, ()), *([open_segment] if open_segment else [])]
        return [
            replace(segment, start=time, start_frame=frame, transition=None)
            if segment.start_frame < frame
            else segment
            for segment in segments
            if segment.end_frame > frame
        ]

    def _build_timeline(self, clip: RecentClip, segments: Sequence[Segment]) -> Timeline:
        end = segments[-1]
        timeline = self._count_repetitions(build_timeline(clip, self._level, segments))
        people = []
        for person, keyframes in sorted(self._keyframes.items()):
            if own := list(_clip_segments(self._get_segments(person), end)):
                counted = self._count_repetitions(replace(timeline, segments=tuple(own)))
                inside = (k for k in keyframes if own[0].start_frame <= k[0] < own[-1].end_frame)
                people.append(
                    Person(
                        person,
                        own[0].start,
                        own[-1].end,
                        counted.segments,
                        count=counted.count,
                        sets=counted.sets,
                        keyframes=tuple(inside),
                    )
                )
        timeline = replace(timeline, duration=end.end, frames=end.end_frame, **self.fields)  # type: ignore[arg-type]
        return replace(timeline, people=tuple(people)) if timeline.detector else timeline

    def _count_repetitions(self, timeline: Timeline) -> Timeline:
        """Number them from 1, and give each set the label of its repetitions."""
        sets = []
        for _, group in groupby((s for s in timeline.segments if s.set), lambda s: s.set):
            first, *_ = members = list(group)
            answer = first.actions, first.known, first.label_probability
            sets.append(RepetitionSet(first.start, members[-1].end, len(members), *answer))
        if self._level != "repetition":
            return timeline
        return renumber_repetitions(replace(timeline, sets=tuple(sets)))


def _clip_segments(segments: Iterable[Segment], last: Segment) -> Iterable[Segment]:
    """Cut `segments` off at the end of `last`."""
    return (
        replace(s, end=last.end, end_frame=last.end_frame) if s.end_frame > last.end_frame else s
        for s in segments
        if s.start_frame < last.end_frame
    )
