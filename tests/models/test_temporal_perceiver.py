import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given, strategies as st

from actline.models.coherence import compare_over_time, make_coherence_encoder
from actline.models.config import COHERENCE_ENCODERS, LevelConfig, PerceiverConfig
from actline.models.temporal_perceiver import Proposals, TemporalPerceiver
from actline.models.temporal_perceiver_loss import (
    alignment_loss,
    compute_perceiver_losses,
    match_proposals,
    sort_boundaries_first,
)
from actline.tasks.splitter.train import resolve_config
from oracle import load_oracle

SMALL = PerceiverConfig(width=16, heads=2, ffn=32)
LEVEL = LevelConfig(window=12, latent_ratio=0.5, proposals=3)


def to_tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, to_tensor(expected), atol=2e-6, rtol=0)


def build_model(config=SMALL, level=LEVEL):
    torch.manual_seed(0)
    return TemporalPerceiver(config, {"shot": (level, 5)})


def test_forward_matches_reference():
    case = load_oracle("temporal_perceiver_forward")
    config = PerceiverConfig(width=8, heads=2, ffn=16, positions_in_values=False, pre_norm=False)
    level = LevelConfig(window=10, latent_ratio=0.6, proposals=4)
    model = TemporalPerceiver(config, {"event": (level, 6)}).double().eval()
    renames = {
        r"^(encoder|decoder)\.(\d)": r"\1.layers.\2",
        r"^input": "queries.event.input",
        r"^(latent|proposal)_queries(\.weight)?": r"queries.event.\1",
        r"^position_head\.(\d)": lambda m: f"position_head.{2 * int(m[1])}",
    }
    weights = {}
    for name, values in case["weights"].items():
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = to_tensor(values)
    model.load_state_dict(weights)
    valid, scores = torch.ones(2, 10, dtype=torch.bool), to_tensor(case["coherence"])
    output = model(to_tensor(case["features"]), valid)
    order = sort_boundaries_first(scores, valid, level.boundary_queries)
    assert order.tolist() == case["order"]
    assert_close(model.queries["event"].positions, case["positional_encoding"])
    assert_close(output.attention.gather(2, order[:, None].expand(-1, 6, -1)), case["attention"])
    assert_close(output.logits, case["logits"])
    assert_close(output.positions, case["positions"])
    losses = compute_perceiver_losses(
        output, list(map(to_tensor, case["targets"])), scores, valid, 4
    )
    assert_close(losses.total, case["total"])


@pytest.mark.parametrize(
    "case", load_oracle("temporal_perceiver_losses")["cases"], ids=lambda c: c["name"]
)
def test_losses_match_reference(case):
    output = Proposals(*(to_tensor(case[key]) for key in ("logits", "positions", "attention")))
    targets, shape = list(map(to_tensor, case["targets"])), output.attention[:, 0].shape
    valid = torch.ones(shape, dtype=torch.bool)
    losses = compute_perceiver_losses(
        output, targets, torch.zeros(shape), valid, case["num_boundary_queries"]
    )
    for value, key in zip(losses, ("total", "loss_cls", "loss_loc", "loss_align"), strict=True):
        assert_close(value, case[key])
    windows, proposals, _ = match_proposals(output.logits[-1], output.positions[-1], targets)
    expected = {(w, pair[0]) for w, pairs in enumerate(case["matches"][-1]) for pair in pairs}
    assert set(zip(windows.tolist(), proposals.tolist(), strict=True)) == expected


def test_paper_preset_matches_published_size():
    options = resolve_config("event", "temporal-perceiver-paper", None, {})
    with torch.device("meta"):
        model = TemporalPerceiver(
            options, {"event": (options, COHERENCE_ENCODERS[options.encoder].features)}
        )
    assert sum(p.numel() for p in model.parameters()) == 52_062_211
    assert (options.latents, options.boundary_queries) == (60, 48)


def test_padding_is_ignored_and_empty_windows_have_a_finite_loss():
    model = build_model().eval()
    features = torch.randn(2, 12, 5)
    valid = torch.arange(12) < torch.tensor([[2], [7]])
    output = model(features, valid)
    other = model(features + 9 * ~valid[..., None], valid)
    torch.testing.assert_close(output, other)
    scores = 1 - valid.float()
    assert sort_boundaries_first(scores, valid, 4)[1, :4].max() < 7
    for form in ("coded", "direct", "none"):
        assert compute_perceiver_losses(
            output, [torch.zeros(0)] * 2, scores, valid, 4, form
        ).total.isfinite()


@pytest.mark.parametrize("form", ["coded", "direct"])
def test_alignment_loss_increases_attention_diagonal(form):
    model, features, valid = (
        build_model(),
        torch.randn(4, 12, 5),
        torch.ones(4, 12, dtype=torch.bool),
    )
    optimizer, diagonals = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(30):
        attention = model(features, valid).attention
        diagonals.append(attention.diagonal(dim1=1, dim2=2)[:, :4].mean().item())
        optimizer.zero_grad()
        alignment_loss(attention, valid, 4, form).backward()
        optimizer.step()
    assert diagonals[-1] > 3 * diagonals[0]


@pytest.mark.parametrize(
    "options",
    [
        {"pre_norm": False},
        {"positions_in_values": False},
        {"encoder_layers": 1},
        {"decoder_layers": 1},
    ],
)
def test_options_change_output(options):
    inputs = torch.randn(1, 12, 5), torch.ones(1, 12, dtype=torch.bool)
    changed = build_model(replace(SMALL, **options))(*inputs).positions[-1]
    assert not torch.allclose(changed, build_model()(*inputs).positions[-1])


def test_last_layer_loss_trains_learned_positions():
    model, valid = (
        build_model(replace(SMALL, positions="learned")),
        torch.ones(1, 12, dtype=torch.bool),
    )
    output = model(torch.randn(1, 12, 5), valid)
    arguments = output, [torch.tensor([0.3])], torch.rand(1, 12), valid, 4
    last = compute_perceiver_losses(*arguments, every_layer=False)
    assert last.classes.tolist() == compute_perceiver_losses(*arguments).classes[-1:].tolist()
    last.total.backward()
    assert model.queries["shot"].positions.grad.abs().sum() > 0


@given(st.integers(1, 100))
def test_banded_comparison_equals_dense(length):
    x = torch.randn(1, length, 2, 7, generator=torch.Generator().manual_seed(length)).double()
    compared = compare_over_time(x, eps=1e-12)
    for column, lag in enumerate((1, 2, 4, 8, 16)):
        past, future = (
            x[:, (torch.arange(length) + step).clamp(0, length - 1)] for step in (-lag, lag)
        )
        for offset, (a, b) in ((11, (past, x)), (16, (x, future)), (21, (past, future))):
            torch.testing.assert_close(
                compared[..., offset + column], torch.cosine_similarity(a, b, dim=-1)
            )


@pytest.mark.parametrize("name", COHERENCE_ENCODERS)
def test_receptive_field_is_within_margin(name):
    torch.manual_seed(0)
    encoder, spec = make_coherence_encoder(name).eval(), COHERENCE_ENCODERS[name]
    shape = spec.sample_shape if name != "resnet50" else (32, 32, 3)
    samples = torch.rand(1, 2 * spec.margin + 7, *shape) * (255 if len(shape) == 3 else 1)
    with torch.no_grad():
        full, cropped = encoder(samples)[0], encoder(samples[:, 3:-3])[0]
    assert full.shape[2] == spec.features
    torch.testing.assert_close(
        full[0, spec.margin + 3], cropped[0, spec.margin], atol=1e-4, rtol=1e-4
    )
