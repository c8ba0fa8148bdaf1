"""Broad states from a track's boxes."""

import numpy as np
import pytest

from actline.tasks.people.pixel_motion import PixelMotion
from actline.tasks.people.states import (
    STATES,
    apply_states,
    compute_state_probabilities,
    match_states,
    measure_box_cues,
)
from actline.tasks.prediction import Prediction
from actline.tasks.tracker.tracks import Track, resample_boxes
from actline.video.inputs import open_video
from actline.video.stream import ReadOptions

UPRIGHT, CROUCHED = (100, 100, 36, 100), (95, 150, 50, 50)


def list_states(boxes_by_time, camera_velocity=(0, 0), leg_change=0.6):
    """The states of a six-second track in a 640x360 picture, without consecutive duplicates."""
    video = open_video(np.broadcast_to(np.uint8(0), (60, 360, 640, 3)), ReadOptions(fps=10))
    boxes = resample_boxes(video.edges[:-1], [*boxes_by_time], [*boxes_by_time.values()])
    track = Track(1, 0, boxes, np.ones(60, bool))
    motion = PixelMotion(np.array(camera_velocity), np.zeros(1), np.array([leg_change]))
    cues = (measure_box_cues(video, track, time, motion) for time in np.arange(0.25, 6, 0.5))
    rows = (compute_state_probabilities(each, np.zeros(len(STATES))).argmax() for each in cues)
    return [list(STATES)[row] for row in dict.fromkeys(rows)]


@pytest.mark.parametrize(
    ("boxes_by_time", "options", "expected"),
    [
        ({0: UPRIGHT, 6: (500, 100, 36, 100)}, {}, "walking"),
        ({0: (0, 100, 20, 40), 6: (600, 100, 20, 40)}, {}, "running"),
        ({0: (300, 100, 30, 80), 6: (285, 105, 60, 160)}, {}, "walking"),  # towards the camera
        ({0: UPRIGHT, 6: (500, 100, 36, 100)}, {"camera_velocity": (67, 0)}, "standing"),
        ({0: UPRIGHT}, {"camera_velocity": (-80, 0)}, "walking"),  # The camera follows.
        ({0: UPRIGHT, 6: (170, 100, 36, 100)}, {"leg_change": 0.05}, "standing"),  # a drifting box
        ({0: (100, 160, 100, 40)}, {}, "lying down"),
    ],
)
def test_steady_motion_gives_one_state(boxes_by_time, options, expected):
    assert list_states(boxes_by_time, **options) == [expected]


@pytest.mark.parametrize(
    ("boxes_by_time", "is_fall"),
    [
        ({2: UPRIGHT, 2.8: (70, 165, 100, 35)}, True),
        ({5.2: UPRIGHT, 5.9: CROUCHED}, True),  # The detector loses them on the floor.
        ({2: UPRIGHT, 2.6: CROUCHED, 3.2: UPRIGHT}, False),  # a squat
        ({2: UPRIGHT, 3: (95, 127, 48, 73)}, False),  # sitting down
        ({0: (100, 160, 70, 200), 6: (100, 340, 70, 20)}, False),  # out of the lower border
    ],
)
def test_only_sudden_lasting_drop_is_a_fall(boxes_by_time, is_fall):
    assert ("falling" in list_states(boxes_by_time)) == is_fall


def test_match_states_ignores_labels_that_only_contain_a_state():
    labels = ["Someone is walking", "fell_over", "walking the dog", "standing up", "sitting down"]
    assert match_states(labels).sum(axis=1).tolist() == [1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("state", "is_open_set", "expected"),
    [
        ("walking", True, "making bed"),
        ("falling", True, "falling"),
        ("falling", False, "making bed"),
    ],
)
def test_specific_action_outranks_state_except_a_fall_in_open_set(state, is_open_set, expected):
    labels = ["making bed", "cooking", "walking", "falling"]
    prediction = Prediction(np.log([0.65, 0.25, 0.05, 0.05]), presence=9)
    states = 0.85 * (np.array(list(STATES)) == state)
    result = apply_states(prediction, match_states(labels), states, is_open_set)
    assert labels[result.logits.argmax()] == expected and result.known
