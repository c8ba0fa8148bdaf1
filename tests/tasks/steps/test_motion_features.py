import numpy as np
import pytest
from hypothesis import given, strategies as st
from moves import render_moves

from actline.encoders.dense_motion import CAMERA, FLOW, compute_stabilized_features
from actline.tasks.steps import features
from videos import make_shot

SCENE = make_shot(0, 1, (120, 100))[0, ..., 1].astype(np.float32)
SUBJECT = 255 * (np.indices((16, 16)).sum(0) // 6 % 2)


def render_frame(camera_y=0, camera_x=0, subject_x=50):
    scene = SCENE.copy()
    scene[42:58, subject_x : subject_x + 16] = SUBJECT
    return scene[20 + camera_y :, 20 + camera_x :][:60, :80]


@given(st.integers(-6, 6), st.integers(-6, 6), st.floats(0.4, 1), st.floats(-20, 20))
def test_camera_shift_and_brightness_change_give_no_flow(y, x, gain, offset):
    frames = np.stack([render_frame(), gain * render_frame(y, x) + offset])
    (row,) = compute_stabilized_features(frames)
    assert row[CAMERA] == pytest.approx([-y, -x], abs=0.15)
    assert row[FLOW].max() < 0.15


@pytest.mark.parametrize("camera", [(0, 0), (1, -1)])
def test_subject_motion_survives_stabilization(camera):
    frames = np.stack([render_frame(), render_frame(*camera, subject_x=52)])
    (row,) = compute_stabilized_features(frames)
    right, left, _, _ = row[FLOW].reshape(4, -1).max(1)
    assert row[CAMERA] == pytest.approx(np.negative(camera), abs=0.15)
    assert right > 0.7 > 2 * left


def test_blank_frames_give_zeros():
    assert not compute_stabilized_features(np.full((3, 60, 80), 9, np.float32)).any()


@pytest.mark.parametrize("feature_set", features.FEATURE_SETS)
def test_vectors_do_not_depend_on_block_size(feature_set, monkeypatch):
    frames, _ = render_moves(["right", "down", None], 0)
    samples = compute_stabilized_features(frames[..., 1].astype(np.float32)).astype(np.float16)
    samples = samples[np.random.default_rng(0).integers(len(samples), size=2000)]
    vectorizer = features.Vectorizer.fit([samples], feature_set, 1)
    (expected,) = vectorizer.transform(samples, 2)
    monkeypatch.setattr(features, "_BLOCK_SIZE", 1000)
    first, second = vectorizer.transform(samples, 2)
    assert np.abs(np.concatenate([first, second]) - expected).max() < 1e-3
