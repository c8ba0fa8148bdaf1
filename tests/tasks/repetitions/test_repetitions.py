from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, strategies as st
from PIL import Image

import actline
from actline.models.repetition_config import PERIODS
from actline.results import Action, RepetitionSet, Segment, Timeline
from actline.tasks.repetitions.decode import Cycle, decode_cycles, group_sets
from actline.tasks.repetitions.numbering import renumber_repetitions
from videos import make_shot, make_three_shots, write_video


def lift(count, period, pause=0):
    """Heights from 0 to 1 for `count` repetitions, each followed by `pause` frames of rest."""
    cycle = (1 - np.cos(2 * np.pi * np.arange(period) / period)) / 2
    return np.tile(np.pad(cycle, (0, pause)), count)


def render(*heights, seed=0, is_plain=False):
    """A textured block at each of `heights`, before a fixed background."""
    random = np.random.default_rng(seed)
    background, block = (
        np.asarray(Image.fromarray(random.integers(0, 200, shape, np.uint8)).resize(size))
        for shape, size in (((12, 16, 3), (128, 96)), ((4, 4, 3), (24, 24)))
    )
    rows = np.round(60 - 40 * np.concatenate(heights)).astype(int)
    frames = np.tile(background * (not is_plain), (len(rows), 1, 1, 1))
    for frame, row in zip(frames, rows, strict=True):
        frame[row : row + 24, 50:74] = block + 50
    return frames


def add_flicker(frames):
    gain = 0.9 + 0.1 * np.sin(2 * np.pi * np.arange(len(frames)) / 5)
    return (frames * gain[:, None, None, None]).astype(np.uint8)


def add_sway(frames):
    angles = 2 * np.pi * np.arange(len(frames)) / 37
    corners = 6 + np.stack([5 * np.sin(angles), 3 * np.cos(angles)], 1)
    return np.stack(
        [
            Image.fromarray(frame).resize((116, 84), box=(x, y, x + 116, y + 84))
            for frame, (x, y) in zip(frames, corners, strict=True)
        ]
    )


def repeat_frames(frames):
    return frames.repeat(4, 0)


def count_sets(frames):
    return [entry.count for entry in actline.split(frames, level="repetition").sets]


REST = np.zeros(90)


def test_split_counts_each_set_and_leaves_rests_unnumbered(cli):
    write_video(
        "a.mp4", render(REST[:40], lift(5, 24), REST, lift(4, 40), REST, lift(7, 15), REST[:20])
    )
    (timeline,) = cli("split", "a.mp4", "--level", "repetition", "--json").lines
    assert (timeline["count"], [s["count"] for s in timeline["sets"]]) == (16, [5, 4, 7])
    assert [s.get("set") for s in timeline["segments"]] == [
        *(None, *[1] * 5, None, *[2] * 4, None, *[3] * 7, None)
    ]
    numbers = [s["repetition"] for s in timeline["segments"] if "repetition" in s]
    assert numbers == list(range(1, 17))
    assert "Set 2, 4 times" in cli("split", "a.mp4", "--level", "repetition").stdout


def test_boundaries_lie_at_rest_position():
    heights = np.concatenate([REST[:33], *(lift(1, n) for n in (30, 36, 28, 40, 33, 31)), REST])
    timeline = actline.split(render(heights), level="repetition")
    assert timeline.count == 6
    assert max(heights[segment.start_frame] for segment in timeline.segments) < 0.1


def test_pauses_within_set_are_not_numbered():
    heights = [lift(1, 30, pause) for pause in (20, 45, 0, 60, 30, 50, 10)]
    timeline = actline.split(render(*heights), level="repetition")
    assert [entry.count for entry in timeline.sets] == [7]
    assert max(s.end_frame - s.start_frame for s in timeline.segments if s.repetition) < 45


@pytest.mark.parametrize("disturb", [add_flicker, add_sway, repeat_frames])
def test_disturbances_are_not_movement(disturb):
    assert count_sets(disturb(render(REST[:20], lift(6, 26), REST[:20]))) == [6]
    assert count_sets(disturb(render(REST, REST))) == []


@pytest.mark.parametrize(
    "disturb",
    [
        add_flicker,
        repeat_frames,
        pytest.param(add_sway, marks=pytest.mark.xfail(strict=True, reason="The sway is counted.")),
    ],
)
def test_disturbed_pan_counts_zero(disturb):
    assert count_sets(disturb(make_shot(1, 150))) == []


def test_subject_before_plain_background_is_not_camera_motion():
    assert count_sets(render(lift(6, 22), is_plain=True)) == [6]


def test_cut_ends_set():
    frames = np.concatenate([render(lift(4, 25), seed=1), render(lift(5, 25), seed=2)])
    timeline = actline.split(frames, level="repetition")
    assert [entry.count for entry in timeline.sets] == [4, 5]
    assert [s.start_frame for s in timeline.segments if s.transition] == [100]


def test_long_set_is_counted_across_windows():
    assert count_sets(render(lift(100, 19))[:, ::2, ::2]) == [100]


@pytest.mark.parametrize("length", [1, 3, 150])
def test_video_without_repetitions_counts_zero(length):
    for frames in (make_three_shots()[:length], np.zeros((length, 8, 8, 3), np.uint8)):
        timeline = actline.split(frames, level="repetition")
        assert (timeline.count, timeline.sets) == (0, ())
        assert timeline.segments[-1].end_frame == length


def test_engines_and_cache_agree():
    video = write_video("a.mp4", render(REST[:25], lift(5, 20), REST[:25]))
    expected = actline.split(video, level="repetition", cache=False)
    assert expected.count == 5
    for options in ({}, {}, {"device": "torch-cpu"}):
        assert actline.split(video, level="repetition", **options).sets == expected.sets
    part = actline.split(video, level="repetition", start=1.8)
    assert (part.count, part.segments[0].start_frame) == (4, 45)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("three_sets_of_five", [5, 5, 5]),
        ("six_then_eight", [6, 8]),
        ("ten_with_pauses", [10]),
        ("eight_under_flicker", [8]),
        ("still_flicker", []),
    ],
)
def test_encoded_samples(data_directory, name, expected):
    assert count_sets(data_directory / f"faults/{name}.mp4") == expected


@given(st.integers(1, 200), st.integers(0, 999))
def test_decode_cycles_returns_disjoint_ranges(length, seed):
    random = np.random.default_rng(seed)
    active, boundary = random.normal(2, 3, (2, length))
    cycles = decode_cycles(active, boundary, random.normal(0, 3, (length, len(PERIODS))))
    assert all(0 <= cycle.start < cycle.stop <= length for cycle in cycles)
    assert all(before.stop <= after.start for before, after in pairwise(cycles))


@pytest.mark.parametrize(
    ("gaps", "expected"),
    [
        ([0, 0, 3, 0, 0], [3, 3]),
        ([0, 0, 1, 0, 0], [6]),
        ([3, 4, 3, 5], [5]),
        ([0, 0, 20, 0], [3]),
        ([0, 0, 0, 3, 0], [6]),
    ],
)
def test_group_sets_splits_at_rests(gaps, expected):
    starts = np.cumsum([0, *gaps]) + np.arange(len(gaps) + 1)
    sets = group_sets([Cycle(start, start + 1, 1) for start in starts], np.arange(99))
    assert list(map(len, sets)) == expected


def test_renumber_repetitions_follows_segments_and_keeps_set_names():
    values = [(4, 2), (None, 2), (4, 2), (9, None), (1, 7), (None, None), (3, None)]
    segments = tuple(
        Segment(index, index + 1, index, index + 1, None, 1, repetition=repetition, set=number)
        for index, (repetition, number) in enumerate(values)
    )
    named = RepetitionSet(0, 3, 3, (Action("squat", 1),), True)
    timeline = renumber_repetitions(
        Timeline("a", 7, 7, 8, 8, 1, "repetition", segments, sets=(named,))
    )
    assert [(s.repetition, s.set) for s in timeline.segments] == [
        *((1, 1), (None, None), (2, 1), (3, 1), (4, 2), (None, None), (5, 3))
    ]
    assert timeline.count == 5
    assert timeline.sets == (replace(named, end=4), RepetitionSet(4, 5, 1), RepetitionSet(6, 7, 1))
    assert renumber_repetitions(timeline) == timeline
