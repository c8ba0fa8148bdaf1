from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given, strategies as st

from actline.tasks.scorer.alignment import (
    compute_overlap_weights,
    find_stage_edges,
    fit_stage_template,
)
from actline.tasks.scorer.config import SCORER_PRESETS, ScorerTrainConfig, get_feature_widths
from actline.tasks.scorer.features import trim_blank_frames
from actline.tasks.scorer.linear_start import LinearModel
from actline.tasks.scorer.patches import extract_patch_features, fit_patch_filters, sample_patches
from actline.training.config import choose_config
from actline.video.inputs import open_video
from videos import make_pan


@given(st.lists(st.booleans(), min_size=1, max_size=30))
def test_trim_blank_frames_keeps_first_to_last_visible_frame(is_visible):
    frames = make_pan(0, 1)[:1, :48, :64] * np.array(is_visible, np.uint8)[:, None, None, None]
    visible = np.flatnonzero(is_visible) if any(is_visible) else [0, len(frames) - 1]
    assert trim_blank_frames(open_video(frames)).span == range(visible[0], visible[-1] + 1)


@given(st.integers(0, 1000))
def test_find_stage_edges_matches_exhaustive_search(seed):
    sequence, template = np.split(np.random.default_rng(seed).normal(size=(8, 2)), [5])
    steps = (sequence - sequence.mean(0)).repeat(2, 0)

    def compute_cost(edges):
        stages = zip(pairwise(edges), template, strict=True)
        return sum(np.square(steps[start:stop] - mean).sum() for (start, stop), mean in stages)

    expected = min(compute_cost([0, *inner, 10]) for inner in combinations(range(1, 10), 2))
    edges = find_stage_edges(sequence, template)
    assert compute_cost((10 * edges).round().astype(int)) == pytest.approx(expected)
    assert compute_overlap_weights(edges, 5).sum(1) == pytest.approx([1, 1, 1])


def test_fit_stage_template_recovers_stages_of_varying_length():
    rng = np.random.default_rng(0)
    inner_edges = rng.integers([6, 16], [14, 25], (20, 2))
    stages = (np.arange(30)[:, None] >= inner_edges[:, None]).sum(2)
    offsets = 5 * rng.normal(size=(20, 1, 3))  # such as each video's lighting
    sequences = np.eye(3)[stages] + offsets + rng.normal(0, 0.05, (20, 30, 3))
    template = fit_stage_template(sequences, 3)
    actual = np.array([find_stage_edges(sequence, template)[1:-1] for sequence in sequences])
    assert 30 * actual == pytest.approx(inner_edges)


def test_patch_features_localize_change():
    frames = make_pan(0, 1)
    filters, changed = fit_patch_filters([sample_patches(open_video(frames))]), frames.copy()
    changed[8:, : frames.shape[1] // 4, -frames.shape[2] // 4 :] = 255
    before, after = (
        extract_patch_features(open_video(clip), filters, 2, cache=False)
        for clip in (frames, changed)
    )
    assert np.argwhere((before != after).any(2)).tolist() == [[1, 2]]  # late, at the top right


def test_linear_model_weights_informative_stage_without_leakage():
    config = choose_config(ScorerTrainConfig, SCORER_PRESETS, "saldl", {"clips": 3, "stages": True})
    rng, width = np.random.default_rng(0), sum(get_feature_widths(config).values())
    clips = (rng.normal(size=(60, 3, 4)) @ rng.normal(size=(4, width))).astype(np.float32)
    targets, mask = clips[:, 1, -1:] + rng.normal(0, 0.2, (60, 1)), np.arange(60) < 45
    model = LinearModel(clips, config)
    fit = model.fit(targets, mask)
    assert max(["stage 1", "stage 2", "stage 3"], key=fit.group_weights.get) == "stage 2"
    errors = (fit.predictions - targets)[:, 0]
    assert errors[~mask].std() < 0.3 * targets.std()
    in_sample = np.tensordot(clips - model.centre, fit.weight, 2) + fit.bias - targets
    assert (abs(errors) > abs(in_sample[:, 0]))[mask].all()
    assert np.array_equal(
        model.fit(targets + 9 * ~mask[:, None], mask).predictions, fit.predictions
    )
