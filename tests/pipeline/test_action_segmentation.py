from itertools import pairwise

import numpy as np
from hypothesis import given, strategies as st

from actline.encoders.sampling import split_evenly
from actline.pipeline.action_segmentation import (
    can_skip_windows,
    find_action_changes,
    segment_actions,
)
from actline.tasks.prediction import Prediction
from actline.video.inputs import open_video

LONG_VIDEO = open_video(np.zeros((40_000, 1, 1, 3), np.uint8))


def build_prediction(label, logit=4.0, presence=2.0):
    return Prediction(logit * np.eye(5, dtype=np.float32)[label], presence)


@given(st.lists(st.integers(2, 9), min_size=1, max_size=5))
def test_clear_changes_are_all_found(lengths):
    predictions = [
        build_prediction(label) for label, length in enumerate(lengths) for _ in range(length)
    ]
    assert find_action_changes(predictions) == np.cumsum(lengths)[:-1].tolist()


def test_action_changes_ignore_single_window_outlier_but_not_pause():
    assert (
        find_action_changes(
            [build_prediction(0)] * 4 + [build_prediction(1, logit=1)] + [build_prediction(0)] * 4
        )
        == []
    )
    assert find_action_changes(
        [build_prediction(0)] * 4 + [build_prediction(0, presence=-3)] * 4
    ) == [4]


def test_event_divides_shot_unless_known_action_continues():
    assert segment_actions([build_prediction(0)] * 8, {4}) == []
    assert segment_actions([build_prediction(0, presence=-3)] * 8, {4}) == [4]
    assert segment_actions(
        [build_prediction(0)] * 4 + [build_prediction(1, logit=1.5)] * 2, {4}
    ) == [4]


@given(st.sampled_from([1, 5, 50, 453]), st.integers(1, 6), st.floats(-6, 6))
def test_windows_are_skipped_only_if_they_could_not_form_segment(label_count, count, presence):
    logits = 20 * np.eye(label_count)[0]
    outside, certain = Prediction(logits, presence), Prediction(logits, 20)
    changes = segment_actions([outside] * 9 + [certain] * count + [outside] * 9, ())
    if can_skip_windows((outside, None), (outside, None), count):
        assert not outside.known and changes == []
    elif presence < -3:
        assert changes == [9, 9 + count]


@given(st.floats(0, 1000), st.floats(0.01, 500))
def test_windows_tile_the_shot(start, length):
    spans = split_evenly(LONG_VIDEO, start, start + length, round(length / 2))
    assert (spans[0][0], spans[-1][1]) == (start, start + length)
    assert all(a[1] == b[0] for a, b in pairwise(spans))
    assert max(b - a for a, b in spans) <= 3.001
