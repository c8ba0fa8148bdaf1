"""Deriving a timeline's repetition numbers, `count` and `sets` from its segments."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from operator import attrgetter

from actline.results import RepetitionSet, Segment, Timeline


def renumber_repetitions(timeline: Timeline) -> Timeline:
    """Recompute `repetition`, `set`, `count` and `sets`. Other levels are returned unchanged.

    A segment is a repetition if its `repetition` is not None. Numbers run through the whole
    timeline. A new set starts where `set` changes. A repetition whose `set` is None joins the set
    of an adjacent repetition, and otherwise starts a set. Each set keeps the `actions` and `known`
    of the previous set that it overlaps most.
    """
    if timeline.level != "repetition":
        return timeline
    segments: list[Segment] = []
    repetition_count = set_count = 0
    previous_key: object = None
    for is_repetition, group in groupby(timeline.segments, lambda s: s.repetition is not None):
        run = list(group)
        if not is_repetition:
            segments += [replace(segment, set=None) for segment in run]
            continue
        key = next((segment.set for segment in run if segment.set is not None), object())
        for segment in run:
            key = key if segment.set is None else segment.set
            repetition_count += 1
            set_count += key != previous_key
            previous_key = key
            segments.append(replace(segment, repetition=repetition_count, set=set_count))
    groups = groupby((segment for segment in segments if segment.set), attrgetter("set"))
    sets = tuple(_build_set(list(group), timeline.sets or ()) for _, group in groups)
    return replace(timeline, segments=tuple(segments), count=repetition_count, sets=sets)


def _build_set(repetitions: list[Segment], previous_sets: Sequence[RepetitionSet]) -> RepetitionSet:
    start, end = repetitions[0].start, repetitions[-1].end
    first = bisect_right(previous_sets, start, key=attrgetter("end"))
    stop = bisect_left(previous_sets, end, key=attrgetter("start"))
    template = max(
        previous_sets[first:stop],
        key=lambda previous: min(end, previous.end) - max(start, previous.start),
        default=RepetitionSet(start, end, 0),
    )
    return replace(template, start=start, end=end, count=len(repetitions))
