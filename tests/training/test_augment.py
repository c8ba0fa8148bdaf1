import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import videos
from actline.encoders.sampling import ClipSampler
from actline.training.augment import mix_batch, sample_region, sample_view
from actline.training.config import AugmentConfig
from actline.video.inputs import open_video
from actline.video.render import Region
from actline.video.stream import ReadOptions

OPTIONS = AugmentConfig(flip=True, randaugment=4, mixup=0.8, cutmix=1.0, erasing=0.5)
SEEDS = st.integers(0, 2**32)


def augment_static_clip(seed):
    video = open_video(np.stack([videos.make_shot(0, 1, (48, 32))[0]] * 4), ReadOptions(fps=4))
    random = np.random.default_rng(seed)
    views = np.stack([sample_view(video, ClipSampler(3, 16), OPTIONS, random) for _ in range(2)])
    return mix_batch(views, np.eye(2, dtype=np.float32), OPTIONS, random)[0]


@given(SEEDS)
def test_augmentation_depends_only_on_its_generator(seed):
    state = torch.get_rng_state()
    clips = augment_static_clip(seed)
    assert torch.equal(torch.get_rng_state(), state)
    assert np.array_equal(augment_static_clip(seed), clips)
    assert not np.array_equal(augment_static_clip(seed + 1), clips)


@given(SEEDS)
def test_frames_of_clip_share_parameters(seed):
    clips = augment_static_clip(seed)
    assert clips.shape == (2, 3, 16, 16, 3) and clips.dtype == np.uint8
    assert np.abs(np.diff(clips.astype(int), axis=1)).max() <= 1


@given(SEEDS, st.integers(1, 400), st.integers(1, 400), st.floats(0.01, 1))
def test_random_region_lies_within_whole(seed, width, height, min_area):
    region = sample_region(Region(5, 7, width, height), min_area, np.random.default_rng(seed))
    assert 5 <= region.x < region.x + region.width <= 5 + width
    assert 7 <= region.y < region.y + region.height <= 7 + height


@pytest.mark.parametrize("method", ["mixup", "cutmix"])
@given(seed=SEEDS)
def test_mixed_targets_match_pixel_fractions(method, seed):
    brightness = np.uint8([0, 100, 200])
    pixels = np.broadcast_to(brightness.reshape(3, 1, 1, 1, 1), (3, 2, 16, 16, 3))
    options, random = AugmentConfig(**{method: 1.0}), np.random.default_rng(seed)
    clips, targets = mix_batch(pixels, np.eye(3, dtype=np.float32), options, random)
    assert clips.mean((1, 2, 3, 4)) == pytest.approx(targets @ brightness, abs=0.51)
