"""Edits of people, their three-way merge, and what is saved."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from actline import Timeline
from actline.errors import UsageError
from actline.exporters.people import get_person_timeline
from actline.review_app import edits
from actline.review_app.people_edits import (
    copy_segments,
    delete_person,
    edit_segments,
    get_person,
    merge_tracks,
    rename_person,
    split_track,
)
from actline.review_app.rebase import ConflictError, rebase
from timelines import build_person, build_timeline

BASE = build_timeline(
    people=(
        build_person(1),
        build_person(2, ("sit", None), (110, 130, 150), name="Ann"),
        build_person(3, ("wave",), (0, 150), y=70),
        build_person(4, ("trip",), (90, 120), y=14),
    )
)


def list_rows(timeline, person_id):
    return [(s.start_frame, s.end_frame, s.label) for s in get_person(timeline, person_id).segments]


def rename(timeline, person_id, frame, label):
    return edit_segments(timeline, person_id, partial(edits.rename, frame=frame, label=label))


def list_boxes(timeline):
    """Return every box as (frame, x, y, width, height), whoever's it is."""
    rows = (
        (frame, *box)
        for person in timeline.people
        for frame, box in zip(person.frame_range, person.get_boxes().round().tolist(), strict=True)
    )
    return sorted(row for row in rows if not np.isnan(row[1]))


def test_merge_leaves_gap_without_boxes_and_split_restores_tracks():
    merged = merge_tracks(BASE, 1, 2)
    assert [(person.id, person.name) for person in merged.people] == [
        (1, "Ann"),
        (3, None),
        (4, None),
    ]
    assert list_rows(merged, 1)[1:4] == [(60, 100, "fall"), (100, 110, None), (110, 130, "sit")]
    assert list_boxes(merged) == list_boxes(BASE)
    restored = split_track(merged, 1, 104)
    assert (list_rows(restored, 1), list_rows(restored, 5)) == (
        list_rows(BASE, 1),
        list_rows(BASE, 2),
    )
    assert get_person(restored, 5).name is None


def test_merge_of_overlapping_tracks_prefers_reviewed_segments():
    assert list_rows(merge_tracks(BASE, 1, 4), 1)[1:] == [(60, 100, "fall"), (100, 120, "trip")]
    merged = merge_tracks(rename(BASE, 4, 90, "jump"), 1, 4)
    assert list_rows(merged, 1)[1:] == [(60, 90, "fall"), (90, 120, "jump")]
    assert get_person(merged, 1).get_boxes([99, 100])[:, 1].tolist() == [10, 14]


@pytest.mark.parametrize(
    ("edit", "arguments", "message"),
    [
        (merge_tracks, (1, 3), "different positions in frames 20 to 99"),
        (merge_tracks, (1, 1), "itself"),
        (merge_tracks, (1, 9), "no person 9"),
        (split_track, (1, 20), "no box on one side"),
        (split_track, (1, 100), "no box on one side"),
        (rename_person, (1, "x" * 201), "at most 200"),
        (rename, (1, 5, "x"), "no segment contains frame 5"),
    ],
)
def test_impossible_edits_raise(edit, arguments, message):
    with pytest.raises(UsageError, match=message):
        edit(BASE, *arguments)


def test_track_edits_recount_repetitions():
    timeline, people = replace(BASE, level="repetition"), []
    for person in BASE.people[:2]:
        segments = tuple(replace(s, repetition=1, set=1) for s in person.segments)
        view = replace(get_person_timeline(timeline, person), segments=segments)
        people.append(copy_segments(person, view))
    merged = merge_tracks(replace(timeline, people=tuple(people)), 1, 2)
    assert (merged.people[0].count, [s.count for s in merged.people[0].sets]) == (4, [2, 2])
    assert [person.count for person in split_track(merged, 1, 60).people] == [1, 3]


def test_rebase_combines_name_with_concurrent_track_and_segment_edits():
    current = split_track(rename(BASE, 3, 0, "hop"), 1, 50)
    rebased = rebase(BASE, rename_person(rename_person(BASE, 1, "Bo"), 3, "Cy"), current)
    assert rebased == rename_person(rename_person(current, 1, "Bo"), 3, "Cy")


@pytest.mark.parametrize(
    ("edited", "current"),
    [
        (rename_person(BASE, 1, "Bo"), rename_person(BASE, 1, "Cy")),
        (delete_person(BASE, 1), rename(BASE, 1, 20, "hop")),
        (delete_person(BASE, 1), rename_person(BASE, 1, "Bo")),
        (rename(BASE, 2, 110, "hop"), merge_tracks(BASE, 1, 2)),
        (rename(BASE, 1, 70, "hop"), split_track(BASE, 1, 50)),
        (split_track(BASE, 3, 50), split_track(BASE, 1, 50)),
    ],
)
def test_rebase_refuses_conflicting_edits(edited, current):
    with pytest.raises(ConflictError):
        rebase(BASE, edited, current)


STEPS = st.tuples(st.integers(0, 5), st.integers(0, 7), st.integers(0, 150))


def apply_steps(timeline, steps):
    for kind, index, frame in steps:
        ids = [person.id for person in timeline.people] or [0]
        edit, *arguments = [
            *((split_track, frame), (merge_tracks, ids[frame % len(ids)]), (delete_person,)),
            *((rename, frame, f"x{frame}"), (rename_person, f"n{frame}")),
            (edit_segments, partial(edits.split, frame=frame)),
        ][kind]
        with suppress(UsageError):
            timeline = edit(timeline, ids[index % len(ids)], *arguments)
    return timeline


def assert_valid(timeline):
    for person in timeline.people:
        segments = person.segments
        assert (person.start, person.end) == (segments[0].start, segments[-1].end)
        assert all((a.end, a.end_frame) == (b.start, b.start_frame) for a, b in pairwise(segments))
        assert all(s.start == pytest.approx(s.start_frame / 25) for s in segments)
        assert not np.isnan(person.get_boxes()[[0, -1]]).any()
    Path("edited.json").write_text(timeline.to_json())
    assert Timeline.load("edited.json") == timeline


@given(st.lists(STEPS, max_size=10))
def test_edits_keep_tracks_valid_and_invent_no_box(steps):
    edited = apply_steps(BASE, steps)
    assert_valid(edited)
    assert set(list_boxes(edited)) <= set(list_boxes(BASE))
    assert edited.segments == BASE.segments


def list_corrections(timeline):
    people = timeline.people
    segments = {
        (s.start_frame, s.end_frame, s.label) for p in people for s in p.segments if s.reviewed
    }
    return segments | {person.name for person in people if person.name}


@settings(max_examples=200)
@given(st.lists(STEPS, max_size=4), STEPS, STEPS)
def test_rebase_keeps_both_corrections_or_raises(steps, first_step, second_step):
    base = apply_steps(BASE, steps)
    current, edited = apply_steps(base, [first_step]), apply_steps(base, [second_step])
    with suppress(ConflictError):
        rebased = rebase(base, edited, current)
        assert_valid(rebased)
        added = (list_corrections(current) | list_corrections(edited)) - list_corrections(base)
        assert added <= list_corrections(rebased)
