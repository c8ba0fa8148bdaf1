"""Selecting a clip's key frame."""

import numpy as np

from actline.video.framing import select_key_position

PICTURE = np.random.default_rng(0).integers(0, 160, (64, 64, 3), np.uint8)


def test_key_frame_of_title_is_not_previous_shot_fading_out():
    title = np.zeros_like(PICTURE)
    title[32, 24:36] = 120
    frames = np.stack([PICTURE // 2, PICTURE // 8, *[title] * 4])
    assert select_key_position(frames, 8, 1.5) == 4


def test_key_frame_of_shot_that_fades_out_is_bright():
    frames = np.stack([PICTURE // 2**n for n in range(6)])
    assert select_key_position(frames, 8, 1.5) == 0
