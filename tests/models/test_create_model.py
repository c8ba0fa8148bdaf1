"""The public networks: `create_model`, their shared interface, and docs/models.md."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st

import actline
from actline.models import Preprocessing, create_model, list_models
from checkpoints import save_checkpoint
from oracle import ROOT
from videos import make_shot

VIT = {"image_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
# Small options, and the shape of one input.
SMALL = {
    "mapformer": ({"depths": (1, 1, 1, 1)}, (3, 32, 32)),
    "mqtsformer": ({"vit": VIT | {"num_hidden_layers": 1}, "frames": 2}, (3, 2, 32, 32)),
    "saldl": ({"features": 4, "clips": 3}, (3, 4)),
    "temporal_perceiver": ({"features": 4, "window": 8}, (8, 4)),
    "trx": ({"features": 4, "frames": 3, "width": 8}, (3, 4)),
}


def call_model(name, model, inputs):
    return model(inputs, torch.arange(2), inputs) if name == "trx" else model(inputs)


def test_documented_training_loops_lower_their_losses(trained_model):
    Path("my-recognizer").symlink_to(trained_model("mapformer"))
    namespace, loop_count = {}, 0
    torch.manual_seed(0)
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.S):
        losses = namespace["losses"] = []
        exec(
            block.replace("loss.backward()", "loss.backward(); losses.append(loss.item())"),
            namespace,
        )
        if losses:
            loop_count += 1
            assert np.mean(losses[-3:]) < 0.7 * losses[0], block
    assert loop_count == len(list_models())


@pytest.mark.parametrize("name", SMALL)
def test_model_is_plain_module(name):
    options, shape = SMALL[name]
    model, copy = (create_model(name, num_classes=3, **options).double().eval() for _ in range(2))
    assert isinstance(model, getattr(actline.models, type(model).__name__))
    copy.load_state_dict(model.state_dict())
    inputs = torch.randn(2, *shape, dtype=torch.float64)
    assert torch.equal(call_model(name, model, inputs)[0], call_model(name, copy, inputs)[0])
    assert len(model.forward_features(inputs)) == 2
    for invalid in (inputs.movedim(1, -1), inputs.to(torch.uint8), inputs[0]):
        with pytest.raises(ValueError, match="must be a float tensor of shape"):
            model.forward_features(invalid)


def test_zero_classes_give_pooled_features():
    model, images = create_model("mapformer", num_classes=0), torch.randn(2, 3, 64, 32)
    assert model.forward_features(images).shape == (2, 512, 2, 1)
    assert torch.equal(model(images), model.forward_features(images).mean((2, 3)))
    model.reset_classifier(4)
    assert model(images).shape == (2, 4)


def test_mqtsformer_starts_as_its_pretrained_checkpoint():
    clip_model, _ = save_checkpoint("clip", "encoder")
    model = create_model("mqtsformer", True, 0, encoder="encoder").eval()
    assert model.preprocessing.mean == pytest.approx((0.3, 0.5, 0.6))
    image = torch.randn(1, 3, 32, 32)
    expected = clip_model.get_image_features(image).pooler_output
    actual = model(image[:, :, None].expand(-1, -1, 2, -1, -1))
    assert torch.allclose(actual, torch.nn.functional.normalize(expected), atol=1e-5)


@pytest.mark.parametrize("cues", [False, True])
def test_trx_logits_do_not_depend_on_support_order_with_unequal_classes(cues):
    model = create_model("trx", features=8, frames=3, width=8, cues=cues).eval()
    support, queries = torch.randn(2, 6, 3 + cues, 8)
    labels, order = torch.tensor([0, 0, 0, 1, 2, 2]), torch.tensor([5, 2, 3, 0, 4, 1])
    expected = model(support, labels, queries)
    assert torch.allclose(model(support[order], labels[order], queries), expected, atol=1e-4)
    with pytest.raises(ValueError, match="every class index"):
        model(support, labels + 1, queries)


def assert_module_matches_recognize(directory, source, pixels, compute_logits):
    model = create_model(directory)
    recognition = actline.recognize(source, model=directory, views="1", device="torch-cpu")
    expected = {action.label: action.probability for action in recognition.actions}
    with torch.no_grad():
        logits = compute_logits(
            model, model.preprocessing(torch.from_numpy(pixels).movedim(-1, -3))[None]
        )
    actual = dict(zip(model.labels, logits[0].softmax(0).tolist(), strict=True))
    assert max(expected.values()) < 0.999 and actual == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("videomae", {}), ("xclip", {"method": "mqtsformer", "epochs": 1, "stored_views": 1})],
)
def test_trained_recognizer_loads_as_module(kind, options, actions):
    save_checkpoint(kind, "encoder")
    actline.train("recognizer", actions, out="m", encoder="encoder", device="torch-cpu", **options)
    clip = make_shot(0, 4, (32, 32))
    assert_module_matches_recognize("m", clip, clip, lambda model, inputs: model(inputs))


def test_taught_model_loads_as_trx(stills, actions):
    save_checkpoint("timesformer", "encoder")
    options = {"epochs": 0, "validation_episodes": 2, "shot": 1, "queries": 1, "method": "trx"}
    actline.train(
        "matcher", stills, out="matcher", encoder="encoder", device="torch-cpu", **options
    )
    actline.teach(actions, out="m", model="matcher", device="torch-cpu")
    clip = make_shot(0, 4, (32, 32))
    assert_module_matches_recognize(
        "m",
        clip,
        clip,
        lambda model, inputs: model(model.support_features, model.support_labels, inputs),
    )


def test_trained_scorer_loads_as_saldl(trained_model):
    model = create_model("saldl", pretrained=trained_model("scorer"))
    scores = model.decode_scores(model(torch.randn(3, model.config.clips, model.config.features)))
    assert scores.shape == (3, 2) and 0 <= scores.min() <= scores.max() <= 1


def test_trained_classifier_keeps_encoder_for_new_classes(trained_model):
    directory, images = trained_model("mapformer"), torch.randn(1, 3, 32, 32)
    model, renewed = create_model(directory), create_model("mapformer", directory, 7)
    assert model.labels == ("circle", "cross", "square", "stripes") and not model.training
    assert torch.equal(model.forward_features(images), renewed.forward_features(images))
    assert renewed(images).shape == (1, 7) and renewed.labels == ()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["mapformr"], {}, "there is no model 'mapformr'; give mapformer"),
        (["mapformer"], {"depth": 1}, "try depths"),
        (["mapformer", False, -1], {}, "num_classes"),
        (["mapformer", True], {"mixer": "max"}, "pretrained weights need"),
        (["saldl", True], {}, "no pretrained weights"),
        (["trx", "perceiver-shot"], {}, "holds a TemporalPerceiver"),
        (["perceiver-shot"], {"width": 8}, "for a trained model"),
        (["mqtsformer", True], {"encoder": "vjepa2"}, "cannot be the backbone"),
    ],
)
def test_create_model_rejects_invalid_arguments(arguments, options, message):
    with pytest.raises(actline.UsageError, match=message):
        create_model(*arguments, **options)


def test_list_models_filters_names():
    assert list_models("m*") == ["mapformer", "mqtsformer"]
    assert {*list_models()} - {*list_models(pretrained=True)} == {"saldl"}


@given(st.integers(1, 9), st.integers(1, 40), st.integers(1, 40), st.integers(0, 255))
def test_restore_pixels_inverts_preprocessing(length, height, width, level):
    transform = Preprocessing(8, 3, crop=0.8, clips=2)
    clips = transform(torch.full((length, 3, height, width), level, dtype=torch.uint8))
    assert clips.shape == (2, 3, 3, 8, 8)
    assert torch.allclose(transform.restore_pixels(clips), torch.tensor(float(level)), atol=1e-2)


def test_importing_package_loads_no_torch():
    script = (
        "import sys, actline; assert 'TRX' in dir(actline.models) and 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
