"""Invariants of every kind of model: it is relocatable, reads short clips, and exports."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import actline
from actline.runtime.devices import DeviceConfig
from actline.runtime.model_directory import BUILT_IN, ModelDirectory
from actline.runtime.sessions import open_session
from actline.tasks.matcher.config import MatcherConfig
from actline.tasks.scorer.predict import Scorer
from actline.tasks.splitter.predict import Splitter
from actline.video.inputs import open_video
from oracle import ROOT
from videos import draw_shape, make_fade_in, make_pan, make_shot, make_three_shots, write_video

FAST_MODELS = ["mapformer", "scorer", "perceiver-shot"]
SLOW_MODELS = ["mqtsformer", "taught", "probe", "stills", "resnet-matcher", "trx"]
STORED = ROOT / "tests/stored"
# Prediction rounds probabilities to six decimal places.
FLOAT32_TOLERANCE = {"rel": 2e-3, "abs": 1e-5}


def predict(model, clip, **options):
    """The numeric outputs of a model of any task."""
    task = json.loads((model / "model.json").read_text())["task"]
    if task == "scorer":
        return list(actline.score(clip, model=model, **options).parts.values())
    if task == "splitter":
        return [s.confidence for s in actline.split(clip, model=model, **options).segments]
    if task == "matcher":
        for label, step in (("dawn", 1), ("dusk", -1)):
            Path("two", label).mkdir(parents=True, exist_ok=True)
            write_video(f"two/{label}/example.mp4", make_fade_in(1)[::step])
        model = actline.teach("two", out="taught", model=model, overwrite=True, **options).model
    actions = actline.recognize(clip, model=model, **options).actions
    return [action.probability for action in sorted(actions, key=lambda action: action.label)]


@pytest.fixture(
    params=[*FAST_MODELS, *(pytest.param(n, marks=pytest.mark.slow) for n in SLOW_MODELS)]
)
def model(request, trained_model):
    return BUILT_IN.get(request.param) or trained_model(request.param)


def test_moved_model_predicts_two_frame_clip(model, tmp_path):
    moved, clip = (
        shutil.copytree(model, tmp_path / "moved"),
        write_video("short.mp4", make_fade_in(9)[::15]),
    )
    assert {file.name for file in moved.iterdir()} <= {
        "model.json",
        "weights.safetensors",
        "curves.png",
    }
    expected = predict(model, clip)
    assert np.isfinite(expected).all() and predict(moved, clip, cache=False) == expected
    float32 = {} if ModelDirectory.open(model).task == "splitter" else {"precision": "float32"}
    in_torch = predict(moved, clip, device="torch-cpu")
    assert in_torch == pytest.approx(predict(moved, clip, **float32), abs=2e-3)
    info = actline.info(moved)
    assert info.parameters > 1000 and info.gmacs > 0 and info.origin and info.licence


def test_info_rejects_corrupt_weights_and_newer_format(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    metadata = json.loads((copy / "model.json").read_text())
    (copy / "model.json").write_text(json.dumps(metadata | {"format_version": 2}))
    with pytest.raises(actline.InputError, match="newer format"):
        actline.info(copy)
    (copy / "model.json").write_text(json.dumps(metadata))
    with (copy / "weights.safetensors").open("r+b") as file:
        file.truncate(100)
    with pytest.raises(actline.InputError, match="damaged"):
        actline.info(copy)


def run_manual_example():
    """The variables of the example in docs/export.md, which reads model.onnx and clip.mp4."""
    manual = (ROOT / "docs/export.md").read_text()
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], variables := {})
    return variables


def check_recognizer_export(model, session):
    clip = write_video("clip.mp4", make_pan(7, 1))
    variables = run_manual_example()
    assert variables["labels"] == list(actline.info(model).labels)
    expected = predict(model, clip, device="torch-cpu")
    assert variables["probabilities"] == pytest.approx(expected, **FLOAT32_TOLERANCE)


def check_matcher_export(model, session):
    """Square clips of as many frames as the model samples, so that all its views are equal."""
    sampler = MatcherConfig.from_directory(ModelDirectory.open(model)).sampler

    def write_clip(path, seed):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        return sampler.read_centre_view(
            open_video(write_video(path, make_shot(seed, sampler.frames, (96, 96))))
        )

    support = [[write_clip(f"support/{c}/{k}.mp4", 2 * c + k) for k in (0, 1)] for c in (0, 1)]
    inputs = {"support": np.array(support), "queries": write_clip("query.mp4", 4)[None]}
    actline.teach("support", out="taught", model=model, device="torch-cpu")
    expected = predict(Path("taught"), "query.mp4", device="torch-cpu")
    assert session.run(None, inputs)[0][0] == pytest.approx(expected, **FLOAT32_TOLERANCE)


def check_splitter_export(model, session):
    samples = np.concatenate(
        [s for _, s in open_video(make_three_shots()).iter_low_res_batches(48, 36)]
    )
    scores, confidences, positions = session.run(None, {"samples": samples})
    splitter = Splitter.load(model, "shot", DeviceConfig.from_options("torch-cpu"))
    expected = splitter.propose_boundaries(splitter.score_samples([samples]))
    assert scores == pytest.approx(expected.scores, abs=5e-4)
    assert confidences.max() == pytest.approx(expected.confidences.max(), abs=5e-4)
    assert np.flatnonzero(scores[:, 0] > 0.5).tolist() == [50, 100]
    assert np.abs(positions[confidences.argmax()] - [50, 100]).min() < 3


def check_scorer_export(model, session):
    scorer = Scorer(ModelDirectory.open(model), DeviceConfig.from_options("torch-cpu"))
    pixels = np.random.default_rng(0).integers(0, 256, (16, 224, 224, 3), np.uint8)
    stages = scorer.extract_features(open_video(pixels), cache=False)
    inputs = {"cues": stages.cues, "alignment": stages.alignment}
    (actual,) = session.run(None, {"pixels": pixels.reshape(2, 8, 224, 224, 3), **inputs})
    expected = scorer.score(open_video(pixels), None, False).distributions
    assert actual == pytest.approx(expected, **FLOAT32_TOLERANCE)


def test_export_matches_float32_prediction(model):
    checks = {
        "recognizer": check_recognizer_export,
        "matcher": check_matcher_export,
        "splitter": check_splitter_export,
        "scorer": check_scorer_export,
    }
    exported = actline.export(model, out="model.onnx")
    session, task = open_session(Path("model.onnx"), 2), ModelDirectory.open(model).task
    assert exported.difference < 1e-3
    assert session.get_modelmeta().custom_metadata_map["task"] == task
    checks[task](model, session)
    with pytest.raises(actline.InputError, match="already exists"):
        actline.export(model, out="model.onnx")


@pytest.mark.slow
def test_export_averages_model_views():
    actline.export(model := STORED / "0.3/probe", out="model.onnx")
    session = open_session(Path("model.onnx"), 2)
    check_recognizer_export(model, session)
    assert session.get_inputs()[0].shape[0] == 2


@pytest.mark.slow
def test_export_writes_nothing_when_outputs_differ(trained_model, monkeypatch, tmp_path):
    def open_altered_session(path, threads):
        session = open_session(path, threads)
        run = session.run
        session.run = lambda _, inputs: run(None, {n: 255 - x[::-1] for n, x in inputs.items()})
        return session

    monkeypatch.setattr("actline.exporters.onnx_model.open_session", open_altered_session)
    with pytest.raises(actline.ActlineError, match="differs from PyTorch"):
        actline.export(trained_model("mapformer"), out="model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_export_zero_shot_encoder_with_custom_labels(cli):
    cli("export", "xclip-b32", "--labels", "dawn,dusk,noon", "--out", "model.onnx")
    pixels = np.random.default_rng(0).integers(0, 256, (8, 224, 224, 3), np.uint8)
    actual, _ = open_session(Path("model.onnx"), 2).run(None, {"pixels": pixels[None]})
    actions = actline.recognize(
        pixels, model="xclip", labels="dawn,dusk,noon", device="torch-cpu"
    ).actions
    assert sorted(actual, reverse=True) == pytest.approx([a.probability for a in actions], abs=1e-3)


@pytest.mark.parametrize("path", sorted(STORED.glob("*/model.json")), ids=lambda f: f.parent.name)
def test_version_0_2_model_predictions_are_unchanged(path):
    expected = json.loads((STORED / "answers.json").read_text())[path.parent.name]
    actual = predict(path.parent, make_three_shots(), device="torch-cpu")
    assert actual == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("name", ["probe", "taught"])
def test_version_0_3_model_predictions_are_unchanged(name):
    """The probe has an extra encoder, two views and a `min_lead`."""
    answers = json.loads((STORED / "0.3/answers.json").read_text())[name]
    clips = {"cross": np.stack([np.asarray(draw_shape("cross", 9))] * 8), "pan": make_shot(1, 8)}
    for clip_name, expected in answers.items():
        result = actline.recognize(
            clips[clip_name], model=STORED / "0.3" / name, device="torch-cpu"
        )
        probabilities = {action.label: action.probability for action in result.actions}
        assert probabilities == pytest.approx(expected["probabilities"], rel=0.01, abs=1e-5)
        assert result.known == expected["known"]
    assert set(actline.info(STORED / "0.3" / name).labels) == set(probabilities)
