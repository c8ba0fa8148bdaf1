"""Detection checkpoints, and their graphs."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from matplotlib.cbook import get_sample_data

from actline.errors import InputError, UsageError
from actline.runtime.devices import DeviceConfig
from actline.runtime.graphs import to_onnx
from actline.runtime.quantize_resnet import observe_activations, quantize_resnet
from actline.runtime.sessions import open_session
from actline.runtime.spec import Graph, GraphSpec
from actline.tasks.tracker.checkpoint import load_checkpoint
from actline.tasks.tracker.detector import PersonDetector
from actline.tasks.tracker.predict import PersonTracker
from videos import make_shot


def write_checkpoint(processor=None, **config):
    (directory := Path("checkpoint")).mkdir()
    (directory / "model.safetensors").touch()
    (directory / "config.json").write_text(json.dumps({"model_type": "d_fine", **config}))
    if processor:
        (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return directory


def test_checkpoint_has_its_own_classes_and_preprocessing():
    labels = {"0": "car", "1": "Pedestrian", "2": "people"}
    processor = {"size": {"height": 320, "width": 480}, "image_mean": [0.5] * 3}
    checkpoint = load_checkpoint(write_checkpoint(processor, id2label=labels))
    assert (checkpoint.class_indices, checkpoint.input_size) == ((1, 2), (480, 320))
    assert (checkpoint.mean, checkpoint.has_softmax) == ((0, 0, 0), False)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"id2label": {"0": "cat", "1": "dog"}}, "no class named 'person'.*'cat'"),
        ({"id2label": ["person"]}, "invalid configuration"),
        ({"model_type": "bert"}, "model_type 'bert'"),
    ],
)
def test_unusable_checkpoint_is_rejected(config, message):
    with pytest.raises(InputError, match=message):
        load_checkpoint(write_checkpoint(**config))


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "trackers", None)
    with pytest.raises(UsageError, match=r"\[people\]"):
        PersonTracker(None, DeviceConfig.from_options("cpu"))


def build_small_config(model_type):
    stages = {"depths": [1] * 4, "hidden_sizes": [8, 16, 24, 32], "out_indices": [2, 3, 4]}
    if model_type == "rt_detr_v2":
        backbone = transformers.RTDetrResNetConfig(embedding_size=8, layer_type="basic", **stages)
    else:
        backbone = transformers.HGNetV2Config(
            stem_channels=[3, 8, 8],
            stage_in_channels=[8, 8, 16, 24],
            stage_mid_channels=[8] * 4,
            stage_out_channels=stages["hidden_sizes"],
            stage_num_blocks=[1] * 4,
            stage_numb_of_layers=[1] * 4,
            **stages,
        )
    return transformers.AutoConfig.for_model(
        model_type,
        backbone_config=backbone,
        encoder_in_channels=[16, 24, 32],
        encoder_hidden_dim=32,
        encoder_ffn_dim=32,
        d_model=32,
        decoder_in_channels=[32] * 3,
        decoder_ffn_dim=32,
        decoder_layers=2,
        num_queries=10,
        id2label={0: "car", 1: "person"},
    )


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["d_fine", "rt_detr_v2"])
def test_exported_checkpoint_matches_transformers(model_type):
    torch.manual_seed(0)
    model = transformers.AutoModelForObjectDetection.from_config(build_small_config(model_type))
    # The initial weights give nearly constant features, among which top-k would break ties.
    for name, parameter in model.requires_grad_(False).named_parameters():
        if parameter.ndim > 1:
            torch.nn.init.kaiming_normal_(parameter, nonlinearity="linear")
        elif name.endswith("weight"):
            parameter.fill_(1)
    model.eval().save_pretrained("checkpoint")
    processor = transformers.RTDetrImageProcessor(size={"height": 64, "width": 96})
    processor.save_pretrained("checkpoint")
    image = np.ascontiguousarray(make_shot(0, 1, (96, 64))[0])
    expected = model(**processor(image, return_tensors="pt"))
    detector = PersonDetector(load_checkpoint("checkpoint"), DeviceConfig.from_options("cpu"))
    scores, boxes = detector.get_engine(detector.get_input_size(1280, 720)).run(Graph.DETECT, image)
    assert scores == pytest.approx(expected.logits[0, :, 1].sigmoid().numpy(), abs=1e-3)
    assert boxes == pytest.approx(expected.pred_boxes[0].numpy(), abs=1e-3)


@pytest.mark.slow
def test_int8_resnet_matches_float32_without_saturation():
    """Weights of 7 bits are what a processor without VNNI gets."""
    import timm

    torch.manual_seed(0)
    resnet = timm.create_model(
        "resnet26", features_only=True, out_indices=[4], zero_init_last=False
    )
    pixels = torch.from_numpy(make_shot(0, 1, (96, 64))).permute(0, 3, 1, 2) / 64 - 2
    statistics = observe_activations(resnet.eval().requires_grad_(False))
    (expected,) = resnet(pixels)
    quantize_resnet(resnet, statistics, 63)
    weights = [each for each in resnet.state_dict().values() if each.dtype == torch.int8]
    assert 2 * 255 * max(int(each.abs().max()) for each in weights) < 2**15
    to_onnx(GraphSpec(resnet, (pixels,)), ["pixels"]).save("resnet.onnx")
    (actual,) = open_session(Path("resnet.onnx"), 1).run(None, {"pixels": pixels.numpy()})
    assert np.linalg.norm(actual - expected.numpy()) < 0.1 * np.linalg.norm(expected)


@pytest.mark.slow
def test_default_detector_finds_person_without_torch():
    script = """
import sys
from actline.runtime.devices import DeviceConfig
from actline.tasks.tracker.predict import PersonTracker
from actline.video.inputs import open_video

tracks = PersonTracker(None, DeviceConfig.from_options("cpu")).track(open_video(sys.argv[1]))
assert not {"torch", "transformers"} & set(sys.modules)
print([track.boxes[0].tolist() for track in tracks])
"""
    portrait = get_sample_data("grace_hopper.jpg", asfileobj=False)
    (box,) = json.loads(subprocess.check_output([sys.executable, "-c", script, portrait]))
    assert box == pytest.approx([0, 20, 512, 575], abs=40)
