import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

from actline.models import saldl
from actline.models.config import ScorerConfig
from actline.models.i3d import I3D, INCEPTION_WIDTHS, AttentionInc
from actline.tasks.scorer.config import SCORER_PRESETS, ScorerTrainConfig
from actline.tasks.scorer.metrics import average_correlations, compute_spearman
from actline.tasks.scorer.predict import get_i3d_frame_indices
from actline.tasks.scorer.scale import ScoreRule, ScoreScale, decode_bins
from actline.training.config import choose_config
from actline.video.inputs import open_video
from oracle import load_oracle

ORACLE = load_oracle("aqa_scores")
DIVING = ScoreScale(list("abcdefg"), [0] * 7, [10] * 7, 21, ScoreRule(2, "multiplies"))
TOTAL = ScoreScale(["score"], [0], [104.5], 101, ScoreRule())
SURGERY = ScoreScale(list("abcdef"), [1] * 6, [5] * 6, 5, ScoreRule())


def make_targets(scale, parts, sigma):
    positions = torch.tensor(scale.to_bins(np.array(parts, float)))
    return saldl.build_soft_labels(positions, scale.bins, "gaussian", sigma).numpy()


def build_head(**config):
    torch.manual_seed(0)
    return saldl.ScoreHead(ScorerConfig(backbone="i3d", features=16, bins=5, **config), 1)


@pytest.mark.parametrize("case", ORACLE["diving_labels"])
def test_diving_soft_labels_match_reference(case):
    actual = make_targets(DIVING, case["judges"], case["sigma"])
    assert np.allclose(actual, case["judge_distributions"], atol=1e-6)
    score = DIVING.compute_score(decode_bins(actual, "argmax"), case["difficulty"])
    assert score == pytest.approx(case["final_score"])
    assert np.allclose(
        make_targets(TOTAL, [score], case["sigma"]), case["total_distribution"], atol=1e-6
    )


@pytest.mark.parametrize("case", ORACLE["surgery_labels"])
def test_surgery_soft_labels_match_reference(case):
    assert np.allclose(
        make_targets(SURGERY, case["items"], 1), case["item_distributions"], atol=1e-6
    )
    total = ScoreScale(["score"], [6], [30], 25, ScoreRule())
    assert np.allclose(
        make_targets(total, [sum(case["items"])], 1), case["total_distribution"], atol=1e-6
    )


@pytest.mark.parametrize("kind", ["judge", "total", "item"])
def test_losses_and_predictions_match_reference(kind):
    case = ORACLE["surgery_batch" if kind == "item" else "diving_batch"]
    scale = {"judge": DIVING, "total": TOTAL, "item": SURGERY}[kind]
    parts, difficulty = np.array(case.get("items") or case["judges"]), case.get("difficulty", 1)
    logits = np.array(case[f"{kind}_logits"]).reshape(len(parts), -1, scale.bins)
    if kind == "total":
        parts = DIVING.rule(parts, difficulty)[:, None]
    loss = saldl.distribution_loss(
        *map(torch.tensor, (logits, make_targets(scale, parts, case["sigma"])))
    )
    assert loss.mean().item() == pytest.approx(case[f"{kind}_loss"], abs=1e-6)
    predicted = scale.compute_score(decode_bins(logits, "argmax"), difficulty)
    assert predicted == pytest.approx(case[f"{kind}_prediction"], abs=1e-4)


def test_correlations_match_reference():
    for case in ORACLE["spearman"]:
        assert compute_spearman(case["prediction"], case["truth"]) == pytest.approx(case["rho"])
    for case in ORACLE["fisher_z"]:
        assert average_correlations(case["rhos"]) == pytest.approx(case["mean"], abs=1e-6)


@given(st.sampled_from(["gaussian", "t", "chi2"]), st.integers(0, 20), st.floats(0.3, 6))
def test_soft_labels_sum_to_one_and_peak_at_label(shape, index, width):
    target = saldl.build_soft_labels(torch.tensor([float(index)]), 21, shape, width)
    assert (target.sum().item(), target.argmax()) == (pytest.approx(1, abs=1e-5), index)
    assert saldl.distribution_loss(torch.linspace(-9, 9, 21)[None], target).isfinite()


def test_pnta_loss_measures_and_reduces_head_similarity():
    x, y = torch.eye(4)[:2, None].expand(-1, 10, -1)
    for other, expected in ((x, 1), (7 * x, 1), (y, 0.5), (-x, 0), (0 * x, 0.5)):
        assert saldl.pnta_loss(torch.stack([x, other])).item() == pytest.approx(expected)
    assert saldl.pnta_loss(x[None]) == 0

    def train_head(weight):
        model, clips = build_head(), torch.randn(8, 10, 16)
        optimizer, target = torch.optim.Adam(model.parameters(), 0.01), torch.eye(5)[:1]
        for _ in range(30):
            logits, outputs, _ = model(clips)
            optimizer.zero_grad()
            similarity = saldl.pnta_loss(outputs).mean()
            (saldl.distribution_loss(logits, target).mean() + weight * similarity).backward()
            optimizer.step()
        return similarity

    assert train_head(10) < 0.1 < train_head(0)


@pytest.mark.parametrize("attention", ["pnta", "none", "one", "many"])
@pytest.mark.parametrize("positions", [False, True])
def test_clip_order_matters_only_with_positions(attention, positions):
    model, clips = build_head(attention=attention, positions=positions), torch.randn(2, 10, 16)
    if model.pnta:
        torch.nn.init.normal_(model.pnta.write.weight)
    same = torch.allclose(model(clips).logits, model(clips.flip(1)).logits, atol=1e-5)
    assert same != (positions and attention != "none")


def test_ensemble_members_have_independent_gradients():
    model = saldl.ScoreHead(ScorerConfig(backbone="i3d", features=16, bins=5, parts=2), 3)
    model(torch.randn(2, 10, 16)).logits[1].sum().backward()
    assert all(not p.grad[0].any() and not p.grad[2].any() for p in model.parameters())
    assert model.layers[0].weight.grad[1].any()


def test_i3d_matches_published_size_and_attention_inc_starts_as_identity():
    torch.manual_seed(0)
    plain, attending = I3D().eval(), I3D(INCEPTION_WIDTHS).eval()
    assert sum(p.numel() for p in plain.parameters()) == 12_287_264
    assert attending.load_state_dict(plain.state_dict(), strict=False).missing_keys
    pixels = torch.randint(256, (1, 9, 45, 45, 3), dtype=torch.uint8)
    assert torch.equal(plain(pixels)[0], attending(pixels)[0])


def test_trained_attention_inc_mixes_branches():
    torch.manual_seed(0)
    module = AttentionInc((3, 4, 5, 6))
    branches = [torch.randn(2, n, 2, 2, 2) for n in (3, 4, 5, 6)]
    changed = [branches[0] + 1, *branches[1:]]
    assert torch.equal(module(changed)[1], module(branches)[1])
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(3):
        torch.cat(module(branches), 1).square().mean().backward()
        optimizer.step()
    assert not torch.allclose(module(changed)[1], module(branches)[1])


def test_i3d_frame_indices_match_paper():
    def get_indices(frame_count, method, rng=None, **options):
        video = open_video(np.zeros((frame_count, 2, 2, 3), np.uint8))
        return get_i3d_frame_indices(
            video, choose_config(ScorerTrainConfig, SCORER_PRESETS, method, options), rng
        )

    assert get_indices(103, "saldl-mtl-aqa")[:, 0].tolist() == [*range(0, 81, 10), 87]
    seven_clips = get_indices(103, "saldl-mtl-aqa", clips=7, starts=tuple(range(0, 97, 16)))
    assert seven_clips[-1].tolist() == [*range(96, 103), *[102] * 9]
    uniform = get_indices(1000, "saldl-jigsaws").ravel()
    assert uniform.tolist() == np.linspace(0, 999, 160).astype(int).tolist()
    sampled = get_indices(1600, "saldl-jigsaws", np.random.default_rng(0)).ravel()
    assert (sampled // 10).tolist() == list(range(160))


@pytest.mark.parametrize(
    "options", [{"backbone": "features"}, {"stages": True}, {"regression": True}, {"members": 2}]
)
def test_new_model_learns_from_frozen_features_with_adam(options):
    torch.manual_seed(0)
    model = saldl.SALDL(
        ScorerConfig(backbone="xclip", features=8, clips=2, bins=11).override(options)
    )
    features = torch.randn(32, 2, 8)
    scores, optimizer = features[..., 0].mean(1).sigmoid(), torch.optim.Adam(model.parameters())
    for _ in range(60):
        optimizer.zero_grad()
        model.compute_loss(model(features), scores).backward()
        optimizer.step()
    predicted = model.decode_scores(model(features)).detach()[:, 0]
    assert (predicted - scores).abs().mean() < 0.5 * (scores - scores.mean()).abs().mean()
    with pytest.raises(ValueError, match=r"\[0, 1\]"):
        model.compute_loss(model(features), 10 * scores)


def test_model_takes_preprocessed_clips_in_channels_first_layout():
    model = saldl.SALDL(ScorerConfig(clips=2, clip_frames=4, side=32, crop=1, bins=5)).eval()
    pixels = torch.randint(256, (8, 32, 32, 3), dtype=torch.uint8)
    clips = model.preprocessing(pixels.permute(0, 3, 1, 2))[None]
    assert torch.allclose(
        clips[0], model.tower.normalize_pixels(pixels.unflatten(0, (2, 4))), atol=1e-5
    )
    assert model(clips).logits.shape == (1, 1, 5)
    with pytest.raises(ValueError, match=r"\[B, S, 3, T, H, W\]"):
        model(pixels[None])


def test_member_with_closed_gate_does_not_train_attention():
    model = saldl.ScoreHead(ScorerConfig(backbone="i3d", features=16, bins=5), 2)
    model.pnta.gates[0] = 0
    model(torch.randn(2, 10, 16)).logits.sum().backward()
    assert [bool(each.any()) for each in model.pnta.write.weight.grad] == [False, True]
