"""Edits as pure functions from one timeline to the next.

A segment is identified by any frame within it. `times` holds each frame's start in seconds, as
`VideoSource.edges` does; if it is None, frames are assumed to be evenly spaced within a segment.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from operator import attrgetter

from actline.errors import UsageError
from actline.exporters.text import sanitize_text
from actline.results import Action, RepetitionSet, Segment, Timeline
from actline.tasks.repetitions.numbering import renumber_repetitions

FrameTimes = Sequence[float] | None

NO_MODEL = "none"  # the `model` of a timeline whose labels all come from the user
_MAX_LABEL_LENGTH = 200
_MIN_FRAGMENT_DURATION = 0.25  # seconds


def rename(timeline: Timeline, frame: int, label: str | None) -> Timeline:
    """Set a segment's label. None or an empty `label` means that it shows no known action."""
    timeline, index = add_action_fields(timeline), _get_index(timeline, frame)
    segment = replace(_set_label(timeline.segments[index], label), reviewed=True)
    return _splice(timeline, index, 1, segment)


def rename_set(timeline: Timeline, frame: int, label: str | None) -> Timeline:
    """Set the label of the set that contains `frame`, and of each of its repetitions."""
    timeline = add_action_fields(renumber_repetitions(timeline))
    if (number := timeline.segments[_get_index(timeline, frame)].set) is None:
        raise UsageError(f"frame {frame} is not in a repetition")
    segments = (
        replace(_set_label(s, label), reviewed=True) if s.set == number else s
        for s in timeline.segments
    )
    sets = list(timeline.sets or ())
    sets[number - 1] = _set_label(sets[number - 1], label)
    return replace(timeline, segments=tuple(segments), sets=tuple(sets))


def reject(timeline: Timeline, frame: int) -> Timeline:
    """Remove what a segment is named by: its repetition number and label, or else its tags."""
    index = _get_index(timeline, frame)
    segment = timeline.segments[index]
    if segment.tags and not (segment.label or segment.repetition):
        segment = replace(segment, tags=())
    timeline = _splice(timeline, index, 1, replace(segment, repetition=None, reviewed=True))
    return timeline if _is_count_only(timeline) else rename(timeline, frame, None)


def set_tags(timeline: Timeline, frame: int, tags: Iterable[str]) -> Timeline:
    """Replace a segment's tags. `reviewed` is unchanged, since it vouches for the label."""
    index = _get_index(timeline, frame)
    unique_tags = tuple(dict.fromkeys(filter(None, map(normalize_text, tags))))
    return _splice(timeline, index, 1, replace(timeline.segments[index], tags=unique_tags))


def confirm(timeline: Timeline, frame: int) -> Timeline:
    """Mark a segment as reviewed without changing it."""
    index = _get_index(timeline, frame)
    return _splice(timeline, index, 1, replace(timeline.segments[index], reviewed=True))


def split(timeline: Timeline, frame: int, times: FrameTimes = None) -> Timeline:
    """Start a new segment at `frame`."""
    index = _get_index(timeline, frame)
    if (segment := timeline.segments[index]).start_frame == frame:
        raise UsageError(f"a segment already starts at frame {frame}")
    halves = split_segment(segment, frame, get_frame_time(segment, frame, times))
    return _splice(timeline, index, 1, *_mark_boundary_reviewed(*halves))


def merge(timeline: Timeline, frame: int, into_next: bool = False) -> Timeline:
    """Remove the boundary at `frame`, keeping the earlier label, or with `into_next` the later."""
    index = _get_boundary_index(timeline, frame)
    before, after = timeline.segments[index - 1 : index + 1]
    candidates = (after, before) if into_next else (before, after)
    content = max(candidates, key=lambda s: (s.repetition is not None, s.label is not None))
    return _splice(timeline, index - 1, 2, replace(_span(content, before, after), reviewed=True))


def move_boundary(timeline: Timeline, frame: int, to: int, times: FrameTimes = None) -> Timeline:
    """Move the boundary at `frame` to frame `to`, leaving at least one frame on each side."""
    index = _get_boundary_index(timeline, frame)
    before, after = timeline.segments[index - 1 : index + 1]
    if not before.start_frame < to < after.end_frame:
        raise UsageError("a boundary cannot pass the next one; merge the segments instead")
    time = get_frame_time(before if to < frame else after, to, times)
    before = resize(before, end=time, end_frame=to)
    after = replace(resize(after, start=time, start_frame=to), confidence=1.0)
    return _splice(timeline, index - 1, 2, *_mark_boundary_reviewed(before, after))


def mark(
    timeline: Timeline, first: int, stop: int, label: str | None, times: FrameTimes = None
) -> Timeline:
    """Make frames [`first`, `stop`) one labelled segment, and trim the segments that it overlaps.

    At the repetition level it is a repetition. One that it covers by half or more no longer counts.
    """
    if stop <= first:
        raise UsageError("a range must end after it starts")
    low, high = _get_index(timeline, first), _get_index(timeline, stop - 1)
    head, tail = timeline.segments[low], timeline.segments[high]
    before, inner_head = split_segment(head, first, get_frame_time(head, first, times))
    inner_tail, after = split_segment(tail, stop, get_frame_time(tail, stop, times))
    content = max(
        timeline.segments[low : high + 1],
        key=lambda s: min(s.end_frame, stop) - max(s.start_frame, first),
    )
    marked = _span(content, head if first == head.start_frame else inner_head, inner_tail)
    if timeline.level == "repetition":
        sets = enumerate(timeline.sets or (), 1)
        number = next((n for n, s in sets if s.start < marked.end and marked.start < s.end), None)
        marked = replace(marked, repetition=1, set=number, reviewed=True)
        before, after = (
            rest if 2 * rest.duration > whole.duration else replace(rest, repetition=None)
            for rest, whole in ((before, head), (after, tail))
        )
    segments = (s for s in (before, marked, after) if s.start_frame < s.end_frame)
    timeline = _splice(timeline, low, high - low + 1, *segments)
    return timeline if _is_count_only(timeline) and not label else rename(timeline, first, label)


def update_repetitions(timeline: Timeline) -> Timeline:
    """Renumber and recount. A set takes the label that all its repetitions have."""
    timeline = renumber_repetitions(timeline)
    if not timeline.sets:
        return timeline
    sets = list(timeline.sets)
    for index, (_, group) in enumerate(groupby(filter(_get_set, timeline.segments), _get_set)):
        first, *others = group
        if first.label != sets[index].label and all(s.label == first.label for s in others):
            sets[index] = _copy_label(sets[index], first)
    return replace(timeline, sets=tuple(sets))


def keep_reviewed(current: Timeline, predicted: Timeline) -> Timeline:
    """Merge a new prediction into a timeline, leaving its reviewed segments unchanged.

    Args:
        current: The partly reviewed timeline.
        predicted: A model's timeline of the same video. Time outside it stays unchanged.

    Returns:
        `current`, with the predicted boundaries and labels wherever it is not reviewed.
        At the repetition level all boundaries stay, since they carry the count.
    """
    current = replace(add_action_fields(current), model=predicted.model or NO_MODEL)
    segments: list[Segment] = []
    if current.level == "repetition":
        for old in current.segments:
            new = find_segment(predicted.segments, (old.start_frame + old.end_frame) // 2)
            if new and old.repetition and not old.reviewed:
                old = _copy_label(old, new)
            segments.append(old)
        return replace(current, segments=tuple(segments))
    times = get_boundary_times([*predicted.segments, *current.segments])
    previous_prediction = None  # the predicted segment that contains the last fragment
    for first, stop in pairwise(sorted(times)):
        original, prediction = (
            find_segment(current.segments, first),
            find_segment(predicted.segments, first),
        )
        if original and original.reviewed:
            segments += [original] * (original.start_frame == first)
            prediction = None
        elif original:
            bounds = {"start": times[first], "end": times[stop]}
            fragment = resize(original, start_frame=first, end_frame=stop, **bounds)
            if prediction and prediction is previous_prediction:
                longer = max(segments[-1], fragment, key=attrgetter("duration"))
                segments[-1] = _span(_relabel(longer, prediction), segments[-1], fragment)
            else:
                segments.append(_relabel(fragment, prediction) if prediction else fragment)
        previous_prediction = prediction if original else None
    return replace(current, segments=_merge_short_fragments(segments))


def add_action_fields(timeline: Timeline) -> Timeline:
    """Set `model` and every segment's `actions`, without which exports omit the labels."""
    if timeline.model is not None:
        return timeline

    def add_fields(segments: Iterable[Segment]) -> tuple[Segment, ...]:
        return tuple(
            s
            if s.actions is not None and s.known is not None
            else replace(s, actions=s.actions or (), known=bool(s.known))
            for s in segments
        )

    people = timeline.people and tuple(
        replace(person, segments=add_fields(person.segments)) for person in timeline.people
    )
    return replace(timeline, segments=add_fields(timeline.segments), people=people, model=NO_MODEL)


def split_segment(segment: Segment, frame: int, time: float) -> tuple[Segment, Segment]:
    """Return the parts of `segment` before and from `frame`, which starts at `time`."""
    before = resize(segment, end=time, end_frame=frame)
    after = resize(segment, start=time, start_frame=frame)
    return before, replace(after, transition=None, confidence=1.0)


def get_index_range(timeline: Timeline, first: int, stop: int) -> slice:
    """Return the indices of the segments that overlap frames [`first`, `stop`)."""
    return slice(_get_index(timeline, first), _get_index(timeline, stop - 1) + 1)


def get_boundary_times(segments: Iterable[Segment]) -> dict[int, float]:
    """Return the time of each frame at which one of `segments` starts or ends."""
    return {
        frame: time
        for s in segments
        for frame, time in ((s.start_frame, s.start), (s.end_frame, s.end))
    }


_get_set = attrgetter("set")


def _is_count_only(timeline: Timeline) -> bool:
    return timeline.level == "repetition" and timeline.model is None


def normalize_text(label: str | None) -> str:
    label = " ".join(sanitize_text(label or "").split())
    if len(label) > _MAX_LABEL_LENGTH:
        raise UsageError(f"a label, tag or name has at most {_MAX_LABEL_LENGTH} characters")
    return label


def _set_label[Item: (Segment, RepetitionSet)](item: Item, label: str | None) -> Item:
    label = normalize_text(label)
    actions = (Action(label, 1.0),) if label else ()
    return replace(item, actions=actions, known=bool(label), label_probability=None)


def _copy_label[Item: (Segment, RepetitionSet)](item: Item, source: Segment) -> Item:
    item = replace(item, actions=source.actions or (), known=bool(source.known))
    return replace(item, label_probability=source.label_probability)


def _relabel(fragment: Segment, prediction: Segment) -> Segment:
    fragment = _copy_label(fragment, prediction)
    if fragment.start_frame != prediction.start_frame:
        return fragment
    return replace(fragment, transition=prediction.transition, confidence=prediction.confidence)


def _merge_short_fragments(segments: list[Segment]) -> tuple[Segment, ...]:
    """Merge a short fragment next to a reviewed segment into its unreviewed neighbour."""
    merged: list[Segment] = []
    for segment, following in zip(segments, [*segments[1:], None], strict=True):
        if merged and not (merged[-1].reviewed or segment.reviewed or segment.transition):
            follows_reviewed = len(merged) > 1 and merged[-2].reviewed
            if following and following.reviewed and segment.duration < _MIN_FRAGMENT_DURATION:
                segment = _span(merged[-1], merged.pop(), segment)
            elif follows_reviewed and merged[-1].duration < _MIN_FRAGMENT_DURATION:
                segment = _span(segment, merged.pop(), segment)
        merged.append(segment)
    return tuple(merged)


def _mark_boundary_reviewed(before: Segment, after: Segment) -> list[Segment]:
    """Set `reviewed` on at least one side of an edited boundary, so that teaching keeps it.

    An unlabelled reviewed segment is a negative example, so one is marked only if necessary.
    """
    pair = [replace(s, reviewed=True) if s.label else s for s in (before, after)]
    if not any(segment.reviewed for segment in pair):
        shorter = after.duration < before.duration
        pair[shorter] = replace(pair[shorter], reviewed=True)
    return pair


def resize(segment: Segment, **bounds: float) -> Segment:
    """Change `bounds`, which invalidates the thumbnail and the score."""
    if all(getattr(segment, name) == value for name, value in bounds.items()):
        return segment
    invalidated = {"thumbnail": None, "score_known": segment.score_known and False}
    return replace(segment, **invalidated, **bounds)  # type: ignore[arg-type]


def _span(content: Segment, first: Segment, last: Segment) -> Segment:
    """Return `content`, resized to run from the start of `first` to the end of `last`."""
    frames = {"start_frame": first.start_frame, "end_frame": last.end_frame}
    resized = resize(content, start=first.start, end=last.end, **frames)
    return replace(resized, transition=first.transition, confidence=first.confidence)


def get_frame_time(segment: Segment, frame: int, times: FrameTimes) -> float:
    if frame in (segment.start_frame, segment.end_frame):
        return segment.start if frame == segment.start_frame else segment.end
    if times is not None and frame < len(times):
        return round(float(times[frame]), 6)
    fraction = (frame - segment.start_frame) / (segment.end_frame - segment.start_frame)
    return round(segment.start + fraction * segment.duration, 6)


def _bisect(segments: Sequence[Segment], frame: int) -> int:
    return bisect_right(segments, frame, key=attrgetter("start_frame")) - 1


def find_segment(segments: Sequence[Segment], frame: int) -> Segment | None:
    segment = segments[_bisect(segments, frame)]
    return segment if segment.start_frame <= frame < segment.end_frame else None


def _get_index(timeline: Timeline, frame: int) -> int:
    if not find_segment(timeline.segments, frame):
        raise UsageError(f"no segment contains frame {frame}")
    return _bisect(timeline.segments, frame)


def _get_boundary_index(timeline: Timeline, frame: int) -> int:
    index = _get_index(timeline, frame)
    if not index or timeline.segments[index].start_frame != frame:
        raise UsageError(f"there is no boundary between two segments at frame {frame}")
    return index


def _splice(timeline: Timeline, index: int, count: int, *inserted: Segment) -> Timeline:
    segments = timeline.segments
    return replace(timeline, segments=(*segments[:index], *inserted, *segments[index + count :]))
