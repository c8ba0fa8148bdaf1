"""Edits of people, as pure functions from one timeline to the next."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby, pairwise
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from actline.errors import UsageError
from actline.exporters.people import get_person_timeline
from actline.keyframes import interpolate_boxes
from actline.results import Keyframe, Person, Segment, Timeline
from actline.review_app import edits

# Two tracks of one person may overlap this long with disjoint boxes, where a tracker drifts.
_MAX_DISJOINT_SECONDS = 1.0


def get_person(timeline: Timeline, person_id: int) -> Person:
    for person in timeline.people or ():
        if person.id == person_id:
            return person
    raise UsageError(f"there is no person {person_id}")


def edit_segments(
    timeline: Timeline, person_id: int, edit: Callable[[Timeline], Timeline]
) -> Timeline:
    """Apply one of the scene's `edits` to the segments of a person."""
    person = get_person(timeline, person_id)
    view = edit(get_person_timeline(timeline, person))
    timeline = replace_people(timeline, [person_id], [copy_segments(person, view)])
    return edits.add_action_fields(timeline) if view.model else timeline


def rename_person(timeline: Timeline, person_id: int, name: str) -> Timeline:
    """Set a person's name. An empty `name` removes it."""
    person = replace(get_person(timeline, person_id), name=edits.normalize_text(name) or None)
    return replace_people(timeline, [person_id], [person])


def delete_person(timeline: Timeline, person_id: int) -> Timeline:
    return replace_people(timeline, [get_person(timeline, person_id).id], [])


def split_track(
    timeline: Timeline, person_id: int, frame: int, times: edits.FrameTimes = None
) -> Timeline:
    """Move a person's boxes and segments from `frame` on to a new person, who has no name."""
    person = get_person(timeline, person_id)
    frames = np.asarray(person.frame_range)[_get_presence(person, person.frame_range)]
    before, after = frames[frames < frame].tolist(), frames[frames >= frame].tolist()
    if not (before and after):
        raise UsageError(f"{person.display_name} has no box on one side of frame {frame}")
    new_id = max(other.id for other in timeline.people or ()) + 1
    halves = (
        _trim_track(timeline, person, before[0], before[-1] + 1, times),
        _trim_track(
            timeline, replace(person, id=new_id, name=None), after[0], after[-1] + 1, times
        ),
    )
    return replace_people(timeline, [person_id], halves)


def merge_tracks(timeline: Timeline, person_id: int, other_id: int) -> Timeline:
    """Add the track of `other_id` to that of `person_id`, whose boxes stay where both have one.

    The frames between the tracks get a segment without a label, and no boxes.
    """
    if person_id == other_id:
        raise UsageError("a track cannot be merged with itself")
    person, other = get_person(timeline, person_id), get_person(timeline, other_id)
    ranges = person.frame_range, other.frame_range
    frames = range(min(r.start for r in ranges), max(r.stop for r in ranges))
    _require_same_position(person, other, frames, float(timeline.frame_rate))
    # Each frame's box comes from `person` (0), from `other` (1) or from neither (2).
    sources = np.argmax(
        [_get_presence(person, frames), _get_presence(other, frames), np.ones(len(frames))], axis=0
    )
    keyframes: list[Keyframe] = []
    for first, stop in pairwise([0, *(np.flatnonzero(np.diff(sources)) + 1).tolist(), len(frames)]):
        if (source := int(sources[first])) == 2:
            keyframes.append((frames[first], 0, 0, 0, 0))
        else:
            keyframes += _slice_keyframes((person, other)[source], frames[first:stop])
    offset = len(person.sets or ())  # It keeps the sets of the two tracks apart.
    other_segments = [replace(s, set=s.set + offset) if s.set else s for s in other.segments]
    segments = _merge_segments(person.segments, other_segments, sources, frames.start)
    sets = sorted([*(person.sets or ()), *(other.sets or ())], key=attrgetter("start"))
    merged = replace(person, name=person.name or other.name, keyframes=tuple(keyframes))
    view = replace(get_person_timeline(timeline, person), segments=tuple(segments))
    view = replace(view, sets=tuple(sets) or view.sets)
    return replace_people(timeline, [person_id, other_id], [copy_segments(merged, view)])


def copy_segments(person: Person, view: Timeline) -> Person:
    """Return `person` with the segments and the recounted repetitions of `view`."""
    view = edits.update_repetitions(view)
    start, end = view.segments[0].start, view.segments[-1].end
    return replace(
        person, start=start, end=end, segments=view.segments, sets=view.sets, count=view.count
    )


def replace_people(
    timeline: Timeline, removed_ids: Iterable[int], added: Iterable[Person]
) -> Timeline:
    """The result's people are in the order of their ids."""
    removed_ids = set(removed_ids)
    people = [person for person in timeline.people or () if person.id not in removed_ids]
    return replace(timeline, people=tuple(sorted([*people, *added], key=attrgetter("id"))))


def _get_presence(person: Person, frames: range) -> NDArray[np.bool_]:
    """Whether the person has a box in each of `frames`."""
    indices, track = np.asarray(frames), person.frame_range
    return (person.get_boxes(indices)[:, 2] > 0) & (track.start <= indices) & (indices < track.stop)


def _require_same_position(person: Person, other: Person, frames: range, rate: float) -> None:
    first, second = person.get_boxes(frames), other.get_boxes(frames)
    gaps = np.maximum(
        first[:, :2] - second[:, :2] - second[:, 2:], second[:, :2] - first[:, :2] - first[:, 2:]
    )
    disjoint = np.flatnonzero((gaps > 0).any(axis=1))  # A comparison with NaN is false.
    if len(disjoint) > _MAX_DISJOINT_SECONDS * rate:
        raise UsageError(
            f"{person.display_name} and {other.display_name} are at different positions in frames "
            f"{frames[disjoint[0]]} to {frames[disjoint[-1]]}; split one of the tracks first"
        )


def _slice_keyframes(person: Person, frames: range) -> list[Keyframe]:
    """The keyframes for `frames`, in the first and last of which the person must have a box."""
    ends = sorted({frames[0], frames[-1]})
    boxes = interpolate_boxes(person.keyframes, ends).round().astype(int).tolist()
    first, *last = [(frame, x, y, w, h) for frame, (x, y, w, h) in zip(ends, boxes, strict=True)]
    return [first, *(k for k in person.keyframes if frames[0] < k[0] < frames[-1]), *last]


def _trim_track(
    timeline: Timeline, person: Person, first: int, stop: int, times: edits.FrameTimes
) -> Person:
    """Keep frames [`first`, `stop`) of a person. No label is marked as reviewed by this."""
    view = get_person_timeline(timeline, person)
    segments = list(view.segments[edits.get_index_range(view, first, stop)])
    head = segments[0]
    if head.start_frame < first:
        segments[0] = edits.split_segment(head, first, edits.get_frame_time(head, first, times))[1]
    tail = segments[-1]
    segments[-1] = edits.split_segment(tail, stop, edits.get_frame_time(tail, stop, times))[0]
    person = replace(person, keyframes=tuple(_slice_keyframes(person, range(first, stop))))
    return copy_segments(person, replace(view, segments=tuple(segments)))


def _merge_segments(
    segments: Iterable[Segment],
    other_segments: Iterable[Segment],
    sources: NDArray[np.intp],
    first_frame: int,
) -> Iterator[Segment]:
    """Tile both tracks. Where they overlap, a reviewed segment wins, and else the box's source."""
    tracks = tuple(segments), tuple(other_segments)
    times = edits.get_boundary_times([*tracks[1], *tracks[0]])

    def select_segment(bounds: tuple[int, int]) -> Segment | None:
        candidates = [edits.find_segment(track, bounds[0]) for track in tracks]
        if sources[sum(bounds) // 2 - first_frame] == 1:
            candidates.reverse()
        return max(filter(None, candidates), key=lambda s: bool(s.reviewed), default=None)

    has_actions = tracks[0][0].actions is not None
    for segment, group in groupby(pairwise(sorted(times)), select_segment):
        intervals = list(group)
        first, stop = intervals[0][0], intervals[-1][1]
        start, end = times[first], times[stop]
        if segment:
            yield edits.resize(segment, start=start, end=end, start_frame=first, end_frame=stop)
        else:
            gap = Segment(start, end, first, stop, None, 1.0)
            yield replace(gap, actions=(), known=False) if has_actions else gap
