from itertools import combinations

import pytest
import timm
import torch

import actline
from actline.models.config import MapConfig
from actline.models.mapformer import MapEncoder, build_separable_conv, mix_tokens


def test_mix_tokens_matches_expected_values():
    maps = torch.arange(1.0, 10).view(1, 1, 3, 3)
    expected = torch.tensor([[3, 2.75, 2], [2.25, 2, 1.25], [0, -0.25, -1]])
    assert torch.allclose(mix_tokens(maps, "parallel")[0, 0], expected)
    assert torch.allclose(mix_tokens(maps, "parallel", subtract=False), expected + maps)
    for mixer in ("parallel", "average", "max", "serial"):
        assert not mix_tokens(torch.full((1, 2, 4, 4), -3.0), mixer).any()
    impulse = torch.zeros(1, 1, 7, 7)
    impulse[..., 3, 3] = 1
    assert (
        mix_tokens(impulse, "parallel")[..., 2:5, 2:5].all()
        and mix_tokens(impulse, "parallel").count_nonzero() == 9
    )


def test_parameter_count_and_gmacs_match_expected():
    default = actline.info("mapformer-s12")
    ordinary = actline.info("mapformer-s12", embedding="ordinary")
    assert (default.parameters, ordinary.parameters) == (9_754_148, 11_453_476)
    assert (default.gmacs, ordinary.gmacs) == pytest.approx((1.63, 1.81), abs=0.006)
    assert sum(p.numel() for p in build_separable_conv(3, 4).parameters() if p.dim() > 1) == 39


def test_every_option_changes_output():
    pixels, outputs = torch.randint(256, (1, 1, 64, 64, 3), dtype=torch.uint8), []
    mixers = [{"mixer": m} for m in ("parallel", "average", "max", "serial", "none")]
    for option in [*mixers, {"subtract": False}, {"embedding": "ordinary"}]:
        torch.manual_seed(0)
        outputs.append(
            MapEncoder(MapConfig(depths=(1, 1, 1, 1), layer_scale=1.0, **option))(pixels)[0]
        )
    assert not any(torch.allclose(a, b, atol=1e-3) for a, b in combinations(outputs, 2))


@pytest.fixture
def poolformer():
    model = timm.create_model("poolformer_s12")
    for name, scale in model.named_parameters():
        if "layer_scale" in name:
            torch.nn.init.uniform_(scale, 0.1, 0.5)
    return model.eval()


def test_poolformer_options_and_weights_reproduce_timm(poolformer):
    model = MapEncoder(MapConfig(mixer="average", embedding="ordinary")).eval()
    assert model.load_poolformer_weights(poolformer.state_dict()) == [
        "head.fc.weight",
        "head.fc.bias",
    ]
    pixels = torch.randint(256, (2, 1, 64, 64, 3), dtype=torch.uint8)
    maps = poolformer.forward_features(model.standardize(pixels[:, 0]))
    assert torch.allclose(model.stages(model.standardize(pixels[:, 0])), maps, atol=1e-4)
    skipped = MapEncoder(MapConfig()).load_poolformer_weights(poolformer.state_dict())
    assert {name.split(".")[2] for name in skipped if "stages" in name} == {"downsample"}
