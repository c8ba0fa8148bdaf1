"""Boxes stored as keyframes."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, strategies as st

from actline import InputError, Person, Timeline
from actline.keyframes import build_keyframes, interpolate_boxes
from timelines import build_timeline


@given(st.integers(0, 2**32 - 1), st.integers(1, 200))
def test_build_keyframes_restores_every_box_within_tolerance(seed, frame_count):
    generator = np.random.default_rng(seed)
    frames = np.cumsum(generator.integers(1, 4, frame_count))
    boxes = np.abs(50 + np.cumsum(generator.normal(0, 2, (frame_count, 4)), axis=0)) + 1
    restored = interpolate_boxes(build_keyframes(frames, boxes), frames)
    assert np.abs(restored - boxes).max() <= max(1, boxes.max() / 100)


def test_build_keyframes_keeps_two_for_constant_velocity():
    boxes = np.linspace([0, 0, 20, 50], [900, 300, 40, 100], 9000)
    assert build_keyframes(range(9000), boxes) == ((0, 0, 0, 20, 50), (8999, 900, 300, 40, 100))


def test_interpolate_boxes_returns_nan_outside_track_and_around_empty_keyframe():
    keyframes = (1, 0, 0, 4, 4), (3, 2, 0, 4, 4), (4, 0, 0, 0, 0), (7, 9, 0, 4, 4)
    nan = np.nan
    expected = [nan, 0, 1, 2, nan, nan, nan, 9, nan]
    np.testing.assert_array_equal(interpolate_boxes(keyframes, range(9))[:, 0], expected)


def build_people_timeline(keyframes, ids=(1,)):
    timeline = build_timeline()
    people = (Person(id, 0, 6, timeline.segments, "Zoë", keyframes=keyframes) for id in ids)
    return replace(timeline, people=tuple(people), max_people=8)


def test_timeline_stores_one_keyframe_per_line(tmp_path):
    timeline = build_people_timeline(((0, -3, 4, 20, 50), (9, 7, 4, 20, 50)))
    timeline.save(tmp_path / "timeline.json")
    text = (tmp_path / "timeline.json").read_text()
    assert "[0,-3,4,20,50]," in text
    assert json.loads(text)["people"][0]["summary"] == json.loads(text)["summary"]
    assert Timeline.load(tmp_path) == timeline
    assert Timeline.load(tmp_path).people[0].extra == {}


@pytest.mark.parametrize(
    ("keyframes", "ids", "message"),
    [
        (((5, 0, 0, 1, 1), (5, 0, 0, 1, 1)), (1,), "person 1: keyframe at frame 5 follows"),
        ((), (2, 2), "person 2: is listed twice"),
    ],
)
def test_load_rejects_invalid_people(tmp_path, keyframes, ids, message):
    build_people_timeline(keyframes, ids).save(tmp_path / "timeline.json")
    with pytest.raises(InputError, match=message):
        Timeline.load(tmp_path)
