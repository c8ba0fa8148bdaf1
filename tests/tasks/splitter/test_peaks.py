import numpy as np
import pytest
from hypothesis import example, given, strategies as st

import actline
from actline.models.config import LevelConfig
from actline.tasks.splitter.peaks import BoundaryEvidence
from actline.tasks.splitter.predict import Splitter, iter_padded_chunks
from actline.tasks.splitter.scenes import similarity_rows
from videos import make_shot


class OracleEngine:
    """Fake engine that reads boundaries from its input, with at most 10 proposals per window."""

    def __init__(self, score):
        self.score = score

    def preload(self):
        pass

    def run(self, graph, features, valid=None):
        if graph.endswith("scores"):
            return [np.repeat(features[:, None], 64, 1), features[:, None] * [self.score, 0]]
        order = np.argsort(-features[..., 0] * valid, axis=1, kind="stable")[:, :10]
        return [np.take_along_axis(features[..., 0] * valid, order, 1), (order + 0.5) / 100]


def detect_cuts(sample_count, cuts, score, blend):
    splitter = Splitter(
        OracleEngine(score), "shot", LevelConfig(window=100, proposals=10, blend=blend)
    )
    samples = np.isin(np.arange(sample_count), cuts).astype(np.float32)
    evidence = splitter.compute_evidence(np.array_split(samples, 7))
    return evidence, [
        b.time for b in splitter.decode_boundaries(evidence, np.arange(sample_count), None)
    ]


@given(st.integers(2, 1500))
@example(100)
@example(101)
@example(200)
@example(250)
def test_windows_return_every_boundary_once(sample_count):
    cuts = sorted({*range(1, sample_count, 33), sample_count - 1} - {sample_count - 2}) or [1]
    evidence, predicted = detect_cuts(sample_count, cuts, score=0.6, blend=1.0)
    assert sorted(evidence.positions[evidence.confidences > 0]) == pytest.approx(cuts)
    assert predicted == cuts


@pytest.mark.parametrize("blend", [0.5, 1.0])
def test_dense_cuts_exceed_proposal_count_without_loss(blend):
    cuts = list(range(3, 400, 3))
    assert detect_cuts(400, cuts, score=0.7, blend=blend)[1] == cuts


@given(st.lists(st.integers(1, 40), min_size=1, max_size=9), st.integers(1, 30), st.integers(0, 40))
def test_padded_chunks_cover_stream_once_with_context(sizes, size, margin):
    stream = np.arange(sum(sizes))
    chunks = list(iter_padded_chunks(np.split(stream, np.cumsum(sizes)[:-1]), size, margin))
    assert np.array_equal(np.concatenate([chunk[interior] for chunk, interior in chunks]), stream)
    for chunk, interior in chunks:
        assert chunk[0] == max(chunk[interior][0] - margin, 0)
        assert chunk[-1] == min(chunk[interior][-1] + margin, stream[-1])


def decode_scores(scores, proposals=(), contrast=None, blend=0.0):
    evidence = BoundaryEvidence(scores, *np.reshape(proposals, (-1, 2)).T)
    splitter = Splitter(None, "shot", LevelConfig(blend=blend))
    predicted = splitter.decode_boundaries(evidence, np.arange(len(scores)) / 25, contrast)
    return [(round(boundary.time * 25), boundary.transition) for boundary in predicted]


def make_gradual_scores(*centers):
    scores = np.zeros((200, 2))
    scores[:, 1] = np.max([1 - ((np.arange(200) - m) / 10) ** 2 for m in centers], axis=0).clip(0)
    return scores


def test_proposal_snaps_to_peak_and_overrides_low_score():
    scores = np.zeros((200, 2))
    scores[[40, 120], 0] = 0.35, 0.7
    assert decode_scores(scores, [(42.6, 0.95)], blend=0.5) == [(40, "cut")]


def test_adjacent_dissolves_are_not_merged():
    assert decode_scores(make_gradual_scores(50, 69)) == [(50, "gradual"), (69, "gradual")]


def test_merge_fades_joins_only_across_blank_frames():
    through_black = np.interp(range(200), [40, 60, 80, 100], [50, 0, 0, 50])
    assert decode_scores(make_gradual_scores(50, 90), contrast=through_black) == [(70, "gradual")]
    assert len(decode_scores(make_gradual_scores(50, 90), contrast=50 - through_black)) == 2


def test_merge_fades_absorbs_cut_within_blank_frames():
    scores = make_gradual_scores(50, 90)
    scores[70, 0] = 1
    contrast = np.interp(range(200), [40, 60, 80, 100], [50, 0, 0, 50])
    assert decode_scores(scores, contrast=contrast) == [(70, "gradual")]


def test_merge_fades_places_boundary_on_blank_frame_of_asymmetric_fade():
    scores = make_gradual_scores(50)
    scores[64, 0] = 1
    contrast = np.interp(range(200), [40, 60, 63, 64], [50, 0, 0, 50])
    ((position, _),) = decode_scores(scores, contrast=contrast)
    assert contrast[position] == 0


def test_merge_fades_keeps_dim_shot_between_two_fades():
    contrast = np.interp(range(200), [40, 60, 80, 100], [50, 8, 8, 50])
    assert len(decode_scores(make_gradual_scores(50, 90), contrast=contrast)) == 2


@pytest.mark.parametrize("overlay", [np.s_[:, 6:16, -24:-6], np.s_[:, :14]], ids=["logo", "bar"])
def test_split_merges_fade_under_static_overlay(overlay):
    gains = np.interp(range(160), [55, 70, 90, 105], [1, 0, 0, 1])[:, None, None, None]
    frames = (np.concatenate([make_shot(1, 80), make_shot(2, 80)]) * gains).astype(np.uint8)
    frames[overlay] = 220
    assert [segment.start_frame for segment in actline.split(frames).segments] == pytest.approx(
        [0, 80], abs=2
    )


def test_scene_features_are_rotation_and_scale_invariant():
    rng = np.random.default_rng(0)
    embeddings, lengths = rng.normal(size=(30, 16)), rng.random(30)
    rotated = 7 * embeddings @ np.linalg.qr(rng.normal(size=(16, 16)))[0]
    expected = similarity_rows(embeddings, lengths)
    assert similarity_rows(rotated, 25 * lengths) == pytest.approx(expected, abs=0.01)
    assert expected[5, 12] == expected[6, 11] != 0
