import numpy as np
import pytest

from actline.tasks.splitter import metrics
from oracle import load_oracle

GEBD = load_oracle("gebd_f1")
POOLED = GEBD["pooled"] | {
    "name": "pooled",
    "videos": [v for c in GEBD["cases"] for v in c["videos"]],
}


def parametrize_cases(all_cases):
    return pytest.mark.parametrize("case", all_cases, ids=lambda case: case["name"])


@parametrize_cases([*GEBD["cases"], POOLED])
def test_count_relative_hits_matches_gebd_evaluator(case):
    assert list(metrics.RELATIVE_DISTANCES) == GEBD["thresholds"]
    for column, fraction in enumerate(metrics.RELATIVE_DISTANCES):
        counts = metrics.sum_counts(
            metrics.count_relative_hits(
                [[(t, t) for t in rater] for rater in video["raters"]],
                video["predictions"] or [],
                video["duration"],
                fraction,
            )
            for video in case["videos"]
            if video["consistency"] >= 0.3
        )
        assert counts == tuple(case[key][column] for key in ("tp", "num_pos", "num_det"))
        for key in ("precision", "recall", "f1"):
            assert getattr(counts, key) == pytest.approx(case[key][column], abs=1e-6)


@parametrize_cases(load_oracle("movienet_scene")["cases"])
def test_scene_ap_and_iou_match_movienet_evaluator(case):
    labels, scores = (
        np.concatenate([m[key] for m in case["movies"]]) for key in ("labels", "scores")
    )
    assert metrics.compute_ap(labels, scores) == pytest.approx(case["ap"], abs=1e-6)
    ious = [
        metrics.compute_scene_iou(m["shots"], m["labels"], np.array(m["scores"]) > 0.5)
        for m in case["movies"]
    ]
    assert np.mean(ious) == pytest.approx(case["miou"], abs=1e-6)


@parametrize_cases(load_oracle("soccernet_camera_map")["cases"])
def test_camera_map_matches_soccernet_evaluator(case):
    halves = [(half["truths"], half["detections"]) for half in case["halves"]]
    for suppress, key in ((True, "map_nms"), (False, "map_no_nms")):
        assert metrics.compute_camera_map(halves, case["fps"], suppress) == pytest.approx(
            case[key], abs=1e-6
        )


def test_gradual_transition_matches_once_within_interval():
    assert metrics.count_hits([[(10, 30), (50, 50)]], [12, 25, 53], 2) == (1, 2, 3)
    assert metrics.match_by_rank([(10, 30), (50, 50)], [25, 12, 52], 2).tolist() == [1, 0, 1]
