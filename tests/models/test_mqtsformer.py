from itertools import product

import pytest
import torch
from torch.nn.functional import conv3d, cross_entropy

import actline
from actline.encoders.xclip import XCLIP
from actline.models.backbone import build_random_backbone
from actline.models.config import MqtsConfig
from actline.models.mqtsformer import Depthwise3d, MqtsEncoder, Tammqts, select_tokens
from actline.runtime.graphs import build_batched_encoder

NO_MODULES = {"lfam": 0, "hspm": False, "tammqts": False}


def build_tiny_model(**config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    backbone = build_random_backbone(image_size=24, patch_size=8, num_hidden_layers=2, **sizes)
    return MqtsEncoder(backbone, MqtsConfig(side_dropout=0, **config))


def build_tammqts(**config):
    """Build a `Tammqts` with a non-zero output projection."""
    torch.manual_seed(0)
    module = Tammqts(16, 2, MqtsConfig(side_dropout=0, **config))
    torch.nn.init.normal_(module.out.weight, std=0.3)
    return module


def make_clips(count=2):
    return torch.randint(256, (count, 4, 24, 24, 3), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("options", "published"),
    [
        (NO_MODULES, 140),
        (NO_MODULES | {"lfam": 3}, 143),
        (NO_MODULES | {"hspm": True}, 151),
        (NO_MODULES | {"tammqts": True}, 152),
        ({"hspm": False}, 155),
        ({}, 166),
        ({"frames": 16, "lfam": 4}, 334),
    ],
)
def test_gmacs_match_paper(options, published):
    assert actline.info("mqtsformer-b16", **options).gmacs == pytest.approx(published, abs=1)


def test_untrained_model_equals_backbone_for_all_options():
    pixels = make_clips()
    expected = build_tiny_model(**NO_MODULES).eval()(pixels)[0]
    for lfam, hspm, tammqts, fuse_into in product((0, 2), (0, 1), (0, 1), ("all", "class")):
        model = build_tiny_model(lfam=lfam, hspm=hspm, tammqts=tammqts, fuse_into=fuse_into).eval()
        assert torch.allclose(model(pixels)[0], expected, atol=1e-6)


def test_untrained_model_equals_xclip():
    pixels = torch.randint(256, (1, 8, 224, 224, 3), dtype=torch.uint8)
    model = MqtsEncoder(XCLIP.load_backbone(), MqtsConfig(lfam=1, added_layers=2)).eval()
    with torch.no_grad():
        assert torch.allclose(
            model(pixels)[0], build_batched_encoder(XCLIP.model)(pixels)[0], atol=1e-5
        )


def test_depthwise3d_equals_conv3d():
    layer, patches = Depthwise3d(5), torch.randn(2, 4, 9, 5)
    maps = patches.unflatten(2, (3, 3)).permute(0, 4, 1, 2, 3)
    expected = conv3d(maps, layer.weight, layer.bias, padding=1, groups=5)
    assert torch.allclose(layer(patches), expected.permute(0, 2, 3, 4, 1).flatten(2, 3), atol=1e-6)


def test_select_tokens_returns_top_indices():
    assert select_tokens(torch.tensor([[[-5.0, -1.0]]]), 0.5, True).tolist() == [[1]]
    assert select_tokens(torch.zeros(1, 1, 4), 0.5, True).tolist() == [[0, 1]]
    scores = torch.tensor([[[9.0, 8, 7, 6], [0, 1, 2, 3]]])
    assert select_tokens(scores, 0.5, True).tolist() == [[0, 1, 7, 6]]
    assert select_tokens(scores, 0.5, False).tolist() == [[0, 1, 2, 3]]
    assert select_tokens(scores, 0.01, True).tolist() == [[0, 7]]


def test_history_changes_selection_only_with_two_tokens():
    tokens = torch.randn(3, 4, 9, 16)
    for count in (1, 2):
        module = build_tammqts(history=count)
        linear = module.score(tokens)[..., 0]
        assert linear.std() > 0.1
        same = torch.equal(
            select_tokens(module.score_tokens(tokens), 0.5, True), select_tokens(linear, 0.5, True)
        )
        assert same == (count == 1)


def test_gate_and_shortcut_preserve_output():
    state = torch.randn(2, 4, 10, 16)
    expected = build_tammqts(gate=False, shortcut=False)(state)[0]
    assert expected.abs().mean() > 0.01
    assert torch.allclose(build_tammqts()(state)[0], expected, atol=1e-5)


def test_unselected_tokens_do_not_affect_output():
    module, query, tokens = build_tammqts(), torch.randn(1, 16), torch.randn(1, 2, 4, 16)
    scores, selected, changed = torch.zeros(1, 2, 4), torch.tensor([[0, 5]]), tokens.clone()
    changed[0, 0, 1] += 9
    assert torch.equal(
        *(module.attend_selected(query, x, scores, selected) for x in (tokens, changed))
    )
    state, unpruned = torch.randn(1, 2, 5, 16), build_tammqts(keep=1.0)
    tokens = unpruned.token_norm(state[:, :, 1:] + unpruned.position(state[:, :, 1:]))
    unselected = unpruned.attend_selected(
        state[:, :, 0].mean(1), tokens, scores, torch.arange(8)[None]
    )
    assert torch.allclose(unpruned(state)[0], unselected, atol=1e-5)


@pytest.mark.parametrize("gate", [True, False])
def test_token_scorer_trains_only_with_gate(gate):
    module = build_tammqts(keep=0.25, gate=gate)
    module.position.requires_grad_(False).weight.zero_()  # prevents leakage into adjacent tokens
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for _ in range(400):
        state, targets = torch.randn(32, 2, 17, 16), torch.randint(2, (32,))
        index = int(torch.randint(16, ()))
        state[:, :, 1 + index, 0] += 5
        state[:, :, 1 + index, 1] += 2 * targets[:, None] - 1
        update, selected = module(state)
        optimizer.zero_grad()
        cross_entropy(update[:, :2], targets).backward()
        optimizer.step()
    assert (module.score.weight.grad is not None) == gate
    if gate:
        assert (selected % 16 == index).sum() / 64 > 0.9


@pytest.mark.parametrize("module", [{}, {"lfam": 1}, {"hspm": True}, {"tammqts": True}])
def test_each_module_learns_temporal_direction(module):
    model, head = build_tiny_model(**NO_MODULES | module), torch.nn.Linear(32, 2)
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], 3e-3)
    targets = torch.arange(2).repeat_interleave(8)

    def predict_batch():
        rising = make_clips(8) // 4 + torch.tensor([0, 60, 120, 180], dtype=torch.uint8).view(
            4, 1, 1, 1
        )
        return head(model(torch.cat([rising, rising.flip(1)]))[0])

    for _ in range(120):
        optimizer.zero_grad()
        cross_entropy(predict_batch(), targets).backward()
        optimizer.step()
    model.eval()
    assert (predict_batch().argmax(1) == targets).float().mean() == (1 if module else 0.5)
