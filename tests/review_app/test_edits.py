from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings, strategies as st

from actline import UsageError
from actline.exporters.text import to_csv, to_vtt
from actline.review_app import edits
from actline.review_app.rebase import ConflictError, rebase
from timelines import build_timeline


def get_rows(result):
    return [(s.start_frame, s.end_frame, s.label, bool(s.reviewed)) for s in result.segments]


def test_edits_produce_expected_segments():
    original, last = build_timeline(), (100, 150, "jump", False)
    assert get_rows(edits.rename(original, 70, " high\n five "))[1] == (50, 100, "high five", True)
    assert get_rows(edits.rename(original, 0, ""))[0] == (0, 50, None, True)
    assert get_rows(edits.confirm(original, 149))[2] == (100, 150, "jump", True)
    assert get_rows(edits.split(original, 20))[:2] == [(0, 20, "run", True), (20, 50, "run", True)]
    assert get_rows(edits.merge(original, 50)) == [(0, 100, "run", True), last]
    assert get_rows(edits.merge(original, 100))[1] == (50, 150, "jump", True)
    assert get_rows(edits.mark(original, 40, 110, "fall")) == [
        (0, 40, "run", False),
        (40, 110, "fall", True),
        (110, 150, "jump", False),
    ]


def test_boundary_edit_leaves_unlabelled_neighbour_unreviewed():
    moved = edits.move_boundary(build_timeline(), 50, 60)
    assert get_rows(moved)[:2] == [(0, 60, "run", True), (60, 100, None, False)]
    assert get_rows(edits.split(build_timeline(), 90))[1:3] == [
        (50, 90, None, False),
        (90, 100, None, True),
    ]


def test_split_uses_frame_times():
    times = [0.0, 1.5, *(1.5 + n / 100 for n in range(1, 150))]
    assert edits.split(build_timeline(), 1, times).segments[1].start == 1.5
    assert edits.split(build_timeline(), 1).segments[1].start == 0.04


def test_rename_adds_label_to_csv_of_unlabelled_timeline():
    unlabelled = tuple(replace(s, actions=None, known=None) for s in build_timeline().segments)
    renamed = edits.rename(replace(build_timeline(), segments=unlabelled, model=None), 60, "wave")
    assert to_csv(renamed).splitlines()[2].endswith("wave,1.0") and "summary" in renamed.to_dict()


def test_merge_invalidates_score():
    scored = {"score": 5.0, "interval": (4.0, 6.0), "score_known": True}
    original = replace(
        build_timeline(), segments=tuple(replace(s, **scored) for s in build_timeline().segments)
    )
    assert [s.score_known for s in edits.merge(original, 50).segments] == [False, True]


@pytest.mark.parametrize(
    ("edit", "arguments"),
    [
        *((edits.split, (50,)), (edits.merge, (0,)), (edits.merge, (60,)), (edits.confirm, (150,))),
        *((edits.move_boundary, (50, 100)), (edits.mark, (9, 9, "a")), (edits.mark, (9, 151, "a"))),
    ],
)
def test_invalid_edits_raise(edit, arguments):
    with pytest.raises(UsageError):
        edit(build_timeline(), *arguments)


def test_keep_reviewed_applies_prediction_outside_reviewed_segments():
    predicted = build_timeline(("a", "b", "c", "d"), (0, 30, 47, 120, 150))
    assert get_rows(edits.keep_reviewed(edits.rename(build_timeline(), 50, "mine"), predicted)) == [
        (0, 30, "a", False),
        (30, 47, "b", False),
        (47, 50, "c", False),
        (50, 100, "mine", True),
        (100, 120, "c", False),
        (120, 150, "d", False),
    ]
    steps = tuple(replace(s, transition=None) for s in predicted.segments)
    merged = edits.keep_reviewed(
        edits.confirm(build_timeline(), 50), replace(predicted, segments=steps)
    )
    assert get_rows(merged)[1] == (30, 50, "b", False)  # Without a cut, the fragment merges.


def test_reject_removes_tag_from_exports():
    tagged = edits.set_tags(
        edits.set_tags(build_timeline(), 0, ["sky"]), 50, [" robot ", "", "robot"]
    )
    assert tagged.segments[1].tags == ("robot",) and "robot" in to_vtt(tagged)
    assert "robot" not in to_vtt(edits.reject(tagged, 50))
    assert "robot" not in to_vtt(edits.rename(tagged, 50, "dragon"))
    assert edits.reject(tagged, 0).segments[0].tags == ("sky",)  # It rejects the label.


def build_repetitions():
    """Return two sets of four repetitions of 15 frames, with a pause between them."""
    result = build_timeline(
        [None] * 9, (0, 15, 30, 45, 60, 90, 105, 120, 135, 150), level="repetition"
    )
    segments = tuple(
        replace(segment, repetition=number, set=number, actions=None, known=None)
        for segment, number in zip(result.segments, [1] * 4 + [None] + [2] * 4, strict=True)
    )
    return edits.update_repetitions(replace(result, segments=segments, model=None))


@pytest.mark.parametrize(
    ("edit", "arguments", "counts"),
    [
        (edits.split, (20,), [5, 4]),
        (edits.split, (70,), [4, 4]),
        (edits.merge, (15,), [3, 4]),
        (edits.merge, (90,), [4, 4]),
        (edits.reject, (100,), [4, 3]),
        (edits.mark, (60, 75, ""), [5, 4]),
        (edits.mark, (16, 28, ""), [4, 4]),
        (edits.mark, (13, 47, ""), [3, 4]),
        (edits.keep_reviewed, (build_timeline(),), [4, 4]),
    ],
)
def test_edits_update_repetition_counts(edit, arguments, counts):
    edited = edits.update_repetitions(edit(build_repetitions(), *arguments))
    assert [s.count for s in edited.sets] == counts and edited.count == sum(counts)
    numbers = [s.repetition for s in edited.segments if s.repetition]
    assert numbers == list(range(1, sum(counts) + 1))


def test_set_takes_label_of_all_its_repetitions():
    edited = edits.rename_set(build_repetitions(), 100, "squat")
    for frame in (0, 15, 30, 45):
        assert [s.label for s in edited.sets] == [None, "squat"]
        edited = edits.update_repetitions(edits.rename(edited, frame, "crunch"))
    assert [s.label for s in edited.sets] == ["crunch", "squat"]
    relabelled = edits.keep_reviewed(build_repetitions(), build_timeline(["dip"], (0, 150)))
    assert [s.label for s in edits.update_repetitions(relabelled).sets] == ["dip", "dip"]


def test_rebase_refuses_to_overwrite_tags():
    base = build_timeline()
    with pytest.raises(ConflictError):
        rebase(base, edits.confirm(base, 0), edits.set_tags(base, 0, ["sky"]))


FRAMES = st.integers(0, 150)
STEPS = st.tuples(st.integers(0, 5), FRAMES, FRAMES)


def apply_steps(result, steps):
    for kind, a, b in steps:
        boundary = result.segments[a % len(result.segments)].start_frame
        edit, *arguments = [
            *((edits.split, a), (edits.merge, boundary), (edits.move_boundary, boundary, b)),
            *((edits.mark, a, b, f"x{a}"), (edits.rename, a, f"y{b}"), (edits.reject, a)),
        ][kind]
        with suppress(UsageError):
            result = edit(result, *arguments)
    return result


def assert_contiguous(result):
    assert (result.segments[0].start_frame, result.segments[-1].end_frame) == (0, 150)
    pairs = pairwise(result.segments)
    assert all((a.end, a.end_frame) == (b.start, b.start_frame) for a, b in pairs)
    assert all(s.start == pytest.approx(s.start_frame / 25) for s in result.segments)
    assert all(s.start_frame < s.end_frame for s in result.segments)


def get_reviewed(result):
    return {row for row in get_rows(result) if row[-1]}


@given(st.lists(STEPS, max_size=12), st.sets(FRAMES), STEPS)
def test_edits_stay_contiguous_and_survive_any_prediction(steps, cuts, late_step):
    edited, frames = apply_steps(build_timeline(), steps), sorted({0, 150, *cuts})
    merged = edits.keep_reviewed(edited, build_timeline(["new"] * (len(frames) - 1), frames))
    assert [s for s in merged.segments if s.reviewed] == [s for s in edited.segments if s.reviewed]
    assert all(s.reviewed or s.label == "new" for s in merged.segments)
    late = apply_steps(edited, [late_step])
    rebased = rebase(edited, late, merged)
    assert get_reviewed(rebased) == get_reviewed(late)
    for result in (edited, merged, rebased):
        assert_contiguous(result)


@settings(max_examples=200)
@given(st.lists(STEPS, max_size=6), STEPS, STEPS)
def test_rebase_keeps_both_edits_or_raises(steps, first_step, second_step):
    base = apply_steps(build_timeline(), steps)
    current, edited = apply_steps(base, [first_step]), apply_steps(base, [second_step])
    with suppress(ConflictError):
        rebased = rebase(base, edited, current)
        assert_contiguous(rebased)
        added = (get_reviewed(current) | get_reviewed(edited)) - get_reviewed(base)
        assert added <= get_reviewed(rebased)
