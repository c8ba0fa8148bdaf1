"""A three-way merge of timelines, for an edit that began on an older revision."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import groupby

from actline.errors import ActlineError
from actline.exporters.people import get_person_timeline
from actline.results import Person, Segment, Timeline
from actline.review_app.edits import add_action_fields, get_index_range, split_segment
from actline.review_app.people_edits import copy_segments, replace_people


class ConflictError(ActlineError):
    """An edit would overwrite another edit that its author has not seen."""


def rebase(base: Timeline, edited: Timeline, current: Timeline) -> Timeline:
    """Apply the difference between `base` and `edited` to `current`.

    The edit replaces predictions that were made since `base`. Raises `ConflictError` if a reviewed
    segment or a tag within its frame ranges has changed since `base`, or the track or the name that
    it changes.
    """
    if current == base:
        return edited
    current = _rebase_people(base, edited, _rebase_segments(base, edited, current))
    model = (edited.model if current.model == base.model else None) or current.model
    return (
        replace(add_action_fields(replace(current, model=None)), model=model) if model else current
    )


def _rebase_people(base: Timeline, edited: Timeline, current: Timeline) -> Timeline:
    versions = [{p.id: p for p in timeline.people or ()} for timeline in (base, edited, current)]
    removed_ids, added = [], []
    for person_id in versions[0] | versions[1]:
        old, new, latest = (people.get(person_id) for people in versions)
        if old != new and _get_person_key(old) != _get_person_key(new):
            removed_ids.append(person_id)
            if person := _rebase_person(current, old, new, latest):
                added.append(person)
    return replace_people(current, removed_ids, added) if removed_ids else current


def _rebase_person(
    timeline: Timeline, base: Person | None, edited: Person | None, current: Person | None
) -> Person | None:
    """Merge three versions of one id. None is a person who is deleted or not yet created."""
    conflict = ConflictError("that person was changed elsewhere")
    if not (base and edited and current):
        if _get_corrections(base) != _get_corrections(current):
            raise conflict
        return edited
    if len({base.name, edited.name, current.name}) == 3:
        raise conflict
    name = current.name if edited.name == base.name else edited.name
    if _get_track_key(edited) != _get_track_key(base):
        if _get_corrections(replace(current, name=base.name)) != _get_corrections(base):
            raise conflict
        return replace(edited, name=name)
    if edited.segments != base.segments or edited.sets != base.sets:
        if _get_track_key(current) != _get_track_key(base):
            raise conflict
        views = (get_person_timeline(timeline, person) for person in (base, edited, current))
        current = copy_segments(current, _rebase_segments(*views))
    return replace(current, name=name)


def _get_track_key(person: Person) -> Hashable:
    return person.frame_range, person.keyframes


def _get_person_key(person: Person | None) -> object:
    """The fields that an edit sets."""
    if not person:
        return None
    set_labels = [repetition_set.label for repetition_set in person.sets or ()]
    return person.name, person.keyframes, list(map(_get_key, person.segments)), set_labels


def _get_corrections(person: Person | None) -> object:
    """The fields that teaching never changes."""
    if not person:
        return None
    tags = {segment.tags for segment in person.segments}
    return person.name, _get_track_key(person), _get_reviewed_keys(person.segments), tags


def _rebase_segments(base: Timeline, edited: Timeline, current: Timeline) -> Timeline:
    base_keys = set(map(_get_key, base.segments))
    has_same_sets = len(current.sets or ()) == len(base.sets or ())
    for is_unchanged, group in groupby(edited.segments, lambda s: _get_key(s) in base_keys):
        if not is_unchanged:
            hunk = [s if has_same_sets else replace(s, set=None) for s in group]
            current = _apply_hunk(base, hunk, current)
    if [s.label for s in edited.sets or ()] != [s.label for s in base.sets or ()]:
        changed = set(edited.sets or ()) - set(base.sets or ())
        sets = (
            next((new for new in changed if new.start < old.end and old.start < new.end), old)
            for old in current.sets or ()
        )
        current = replace(current, sets=tuple(sets))
    return current


def _apply_hunk(base: Timeline, hunk: list[Segment], current: Timeline) -> Timeline:
    first, stop = hunk[0].start_frame, hunk[-1].end_frame
    indices = get_index_range(current, first, stop)
    actual, expected = current.segments[indices], base.segments[get_index_range(base, first, stop)]
    # Teaching can extend a neighbour's tags into the range, but it creates none.
    context = base.segments[get_index_range(base, actual[0].start_frame, actual[-1].end_frame)]
    has_new_tags = not {s.tags for s in actual} <= {s.tags for s in context}
    if has_new_tags or _get_reviewed_keys(actual) != _get_reviewed_keys(expected):
        raise ConflictError("that part of the timeline was changed elsewhere")
    before, _ = split_segment(actual[0], first, hunk[0].start)
    _, after = split_segment(actual[-1], stop, hunk[-1].end)
    segments = list(current.segments)
    segments[indices] = [s for s in (before, *hunk, after) if s.start_frame < s.end_frame]
    return replace(current, segments=tuple(segments))


def _get_reviewed_keys(segments: Sequence[Segment]) -> list[Hashable]:
    return [_get_key(segment) for segment in segments if segment.reviewed]


def _get_key(segment: Segment) -> Hashable:
    """The fields that an edit sets. Repetition and set numbers are derived, so they are omitted."""
    flags = bool(segment.known), bool(segment.reviewed), segment.repetition is None
    return segment.start_frame, segment.end_frame, segment.actions or (), segment.tags, flags
