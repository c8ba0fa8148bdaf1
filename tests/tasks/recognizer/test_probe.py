"""The linear probe's weighting of feature groups."""

import numpy as np
import pytest

from actline.tasks.recognizer.probe import Probe, ProbeData


@pytest.mark.parametrize("noise", [0, 1e-7, 1e-5, 1e-3])
def test_constant_group_does_not_swamp_logits(noise):
    generator, class_ids = np.random.default_rng(0), np.arange(12) % 2
    look = np.eye(2)[class_ids] + generator.normal(0, 0.05, (12, 2))
    rhythm = generator.normal(-7, noise, (12, 64))
    groups = {"look": look.astype(np.float32), "rhythm": rhythm.astype(np.float32)}
    data, rows = ProbeData(groups, class_ids, None), np.arange(12)
    splits = [(rows[rows // 4 != fold], rows[rows // 4 == fold]) for fold in range(3)]
    weight, bias = Probe.select(data, splits, rows < 6)[0].fit_head(data, rows)
    logits = np.hstack(list(groups.values())) @ weight.T + bias
    assert logits.argmax(1).tolist() == class_ids.tolist()
    assert np.abs(bias).max() < 1e4
