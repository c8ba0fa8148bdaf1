"""Users' transformers checkpoints as `model` and as `encoder`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import actline
from actline.encoders.registry import get_encoder
from actline.runtime.hub import is_hub_id
from actline.runtime.model_directory import BUILT_IN, ModelDirectory
from checkpoints import FRAME_COUNT, IMAGE_SIZE, LABELS, build_tokenizer, save_checkpoint, serve_hub
from videos import make_shot

TORCH = {"device": "torch-cpu"}
CLIP = make_shot(0, 5 * FRAME_COUNT, (IMAGE_SIZE, IMAGE_SIZE))[::5]
TEXTS = ["run", "sit down", "swim"]


def get_probabilities(recognition, labels):
    by_label = {action.label: action.probability for action in recognition.actions}
    return [by_label[label] for label in labels]


def preprocess_clip(processor, frames=CLIP):
    is_video = "Video" in type(processor).__name__.removeprefix("VideoMAE")
    outputs = processor([frames] if is_video else list(frames), return_tensors="pt")
    return next(iter(outputs.values()))


def edit_config(directory, **values):
    path = Path(directory, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The paths requested from a mock hub, which serves the directory `hub`."""
    with serve_hub(tmp_path / "hub") as (url, requests):
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield requests


@pytest.mark.parametrize("kind", ["videomae", "timesformer", "vivit", "vjepa2", "videoprism"])
def test_video_classifier_matches_transformers(kind):
    model, processor = save_checkpoint(kind, "m")
    # Resizing does not change a uniform frame, and V-JEPA 2's processor always resizes.
    frames = np.broadcast_to(CLIP[:, :1, :1], CLIP.shape).copy() if kind == "vjepa2" else CLIP
    expected = model(preprocess_clip(processor, frames)).logits.flatten().softmax(0)
    assert expected.std() > 0.02
    actual = get_probabilities(actline.recognize(frames, model="m", **TORCH), LABELS)
    assert actual == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", ["xclip", "clip", "siglip"])
def test_text_model_matches_transformers(kind):
    model, processor = save_checkpoint(kind, "m")
    is_video = kind == "xclip"
    prompts = TEXTS if is_video else [f"a photo of a person {text}." for text in TEXTS]
    tokens = build_tokenizer()(prompts, padding="max_length", max_length=48, return_tensors="pt")
    pixels = preprocess_clip(processor, CLIP if is_video else CLIP[2:3])
    outputs = model(tokens.input_ids, pixels)
    expected = outputs["logits_per_video" if is_video else "logits_per_image"][0].softmax(0)
    assert expected.std() > 0.002
    actual = get_probabilities(actline.recognize(CLIP, model="m", labels=TEXTS, **TORCH), TEXTS)
    assert actual == pytest.approx(expected.tolist(), abs=1e-4)
    vector = actline.embed(text="run", model="m", **TORCH).embedding
    assert vector.shape == actline.embed(CLIP, model="m", **TORCH).embedding.shape
    with pytest.raises(actline.UsageError, match=r"too long.* reads 48"):
        actline.recognize(CLIP, model="m", labels=["a" * 47], **TORCH)


@pytest.mark.slow
def test_compiled_checkpoint_matches_transformers_and_warm_run_imports_no_torch(clean_video):
    model, processor = save_checkpoint("videomae", "my model (v2)")
    expected = model(preprocess_clip(processor)).logits[0].softmax(0).tolist()
    recognition = actline.recognize(CLIP, model="my model (v2)", device="cpu")
    assert get_probabilities(recognition, LABELS) == pytest.approx(expected, abs=1e-4)
    script = (
        f"import sys, actline; actline.recognize({str(clean_video)!r}, model='my model (v2)',"
        " device='cpu'); assert not {'torch', 'transformers', 'huggingface_hub'} & {*sys.modules}"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_crop_comes_from_processor():
    _, processor = save_checkpoint("videomae", "m")
    assert get_encoder("m").sampler.crop == 1
    processor.size = {"shortest_edge": 40}
    processor.save_pretrained("m")
    assert get_encoder("m").sampler.crop == 0.8
    save_checkpoint("siglip", "resized")
    assert get_encoder("resized").sampler.crop is None


def test_classifier_labels_reach_analyze_embed_and_info(clean_video):
    save_checkpoint("videomae", "m")
    timeline = actline.analyze(clean_video, model="m", threshold=0, **TORCH)
    assert len(timeline.segments) == 3 and {s.label for s in timeline.segments} <= {*LABELS}
    subset = actline.recognize(CLIP, model="m", labels="archery,yo yo", **TORCH)
    assert {action.label for action in subset.actions} == {"archery", "yo yo"}
    with pytest.raises(actline.UsageError, match="not trained on the label 'golf'"):
        actline.recognize(CLIP, model="m", labels="golf", **TORCH)
    shots = actline.embed(clean_video, model="m", level="shot", **TORCH).shots
    assert [shot.embedding.shape for shot in shots] == [(16,)] * 3
    assert ((info := actline.info("m")).method, info.labels) == ("videomae", LABELS)


def test_replaced_weights_invalidate_cached_results(clean_video):
    results = []
    for seed in (0, 1):
        save_checkpoint("videomae", "m", seed, max_shard_size="20KB")
        results.append(actline.recognize(clean_video, model="m", **TORCH).actions)
    assert results[0] != results[1] and not Path("m/model.safetensors").exists()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("videomae-base", {}),
        ("siglip", {"method": "probe"}),
        ("xclip", {"method": "mqtsformer", "epochs": 1, "stored_views": 1}),
        ("clip", {"method": "mqtsformer", "epochs": 1, "stored_views": 1}),
    ],
)
def test_trained_model_finds_its_encoder_from_any_directory(kind, options, actions, monkeypatch):
    save_checkpoint(kind, "my encoder, v2")
    actline.train("recognizer", actions, out="m", encoder="my encoder, v2", **options, **TORCH)
    monkeypatch.chdir("m")
    assert actline.recognize(CLIP, model=".", threshold=0, **TORCH).label in ("dawn", "dusk")
    save_checkpoint(kind, "../my encoder, v2", seed=1)
    with pytest.raises(actline.InputError, match="not trained on the current files"):
        actline.load_model(".", **TORCH)
    shutil.rmtree("../my encoder, v2")
    with pytest.raises(actline.InputError, match=r"needs the encoder.*v2 does not exist"):
        actline.load_model(".", **TORCH)


def test_matcher_trains_and_teaches_on_checkpoint(stills, actions):
    save_checkpoint("timesformer", "encoder")
    episodes = {"epochs": 1, "episodes": 2, "validation_episodes": 2, "shot": 1, "queries": 1}
    actline.train(
        "matcher", stills, out="matcher", encoder="encoder", method="trx", **episodes, **TORCH
    )
    actline.teach(actions, out="taught", model="matcher", **TORCH)
    assert (
        actline.recognize(actions / "dusk/a.mp4", model="taught", threshold=0, **TORCH).label
        == "dusk"
    )


@pytest.mark.slow
def test_teach_adds_checkpoint_as_second_encoder(actions):
    save_checkpoint("videomae", "encoder")
    actline.teach(actions, out="m", encoder="encoder", **TORCH)
    assert ModelDirectory.open("m").metadata["extra_encoder"] == str(Path("encoder").resolve())
    assert (
        actline.recognize(actions / "dawn/a.mp4", model="m", threshold=0, **TORCH).label == "dawn"
    )


def remove_classifier(directory):
    tensors = load_file(directory / "model.safetensors")
    del tensors["classifier.weight"]
    save_file(tensors, directory / "model.safetensors")


def pickle_weights(directory):
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()


def index_pickled_weights(directory):
    pickle_weights(directory)
    index = {"weight_map": {"classifier.weight": "pytorch_model.bin"}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (pickle_weights, "has no model.safetensors"),
        (index_pickled_weights, "must list .safetensors"),
        (remove_classifier, "lacks 1 of its tensors, such as classifier.weight"),
        (lambda d: (d / "model.safetensors").write_bytes(b"x"), "cannot be loaded"),
        (lambda d: (d / "config.json").write_text("{"), "not valid JSON"),
        (lambda d: (d / "preprocessor_config.json").unlink(), "has no preprocessor_config"),
        (lambda d: edit_config(d, model_type="bert"), "model_type 'bert'"),
        (lambda d: edit_config(d, model_type="own", auto_map={}), "remote code is never run"),
        (lambda d: edit_config(d, hidden_size=8), "cannot be loaded"),
        (lambda d: edit_config(d, num_frames="many"), "cannot be read"),
        (lambda d: edit_config(d, architectures=["VideoMAEModel"]), "reads no labels"),
    ],
)
def test_invalid_checkpoint_gives_clear_error(damage, message):
    save_checkpoint("videomae", "m")
    damage(Path("m"))
    with pytest.raises(actline.ActlineError, match=message):
        actline.recognize(CLIP, model="m", **TORCH)


def test_configuration_cannot_select_code(hub):
    save_checkpoint("videomae", "m")
    Path("m/custom.py").write_text("raise SystemExit")
    classes = ["AutoConfig", "AutoModelForVideoClassification"]
    edit_config(
        "m", auto_map=dict.fromkeys(classes, "custom.Model"), attn_implementation="a/kernel"
    )
    assert actline.recognize(CLIP, model="m", threshold=0, **TORCH).label in LABELS
    assert hub == []


def test_hub_checkpoint_downloads_once_and_is_pinned(hub, actions):
    save_checkpoint("videomae", "hub/lab/tiny")
    Path("hub/lab/tiny/README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    expected = actline.recognize(CLIP, model="hub/lab/tiny", **TORCH).actions
    assert actline.recognize(CLIP, model="lab/tiny", **TORCH).actions == expected
    hub.clear()
    actline.train("recognizer", actions, out="m", encoder="lab/tiny", **TORCH)
    metadata = ModelDirectory.open("m").metadata
    assert metadata["options"]["host"].startswith("lab/tiny@c0ffee")
    assert "lab/tiny is cc-by-nc-4.0" in metadata["licence"]
    assert hub == []


def test_model_directory_opens_by_hub_id(hub, clean_video):
    shutil.copytree(BUILT_IN["perceiver-shot"], "hub/lab/splitter")
    timeline = actline.split(clean_video, model="lab/splitter", **TORCH)
    assert [segment.start_frame for segment in timeline.segments] == [0, 50, 100]
    with pytest.raises(actline.UsageError, match=r"lab/absent is not a local directory.*401"):
        actline.recognize(CLIP, model="lab/absent")


@pytest.mark.parametrize(
    "name",
    [
        "typo",
        "./lab/typo",
        "runs/typo",
        "a/b/c",
        "/typo",
        "~/typo",
        "lab/typo/",
        "lab/m.pt",
        r"C:\m",
        Path("lab/typo"),
    ],
)
def test_mistyped_path_is_not_sent_to_hub(name, hub, actions):
    Path("runs").mkdir()
    assert not is_hub_id(name)
    with pytest.raises(actline.UsageError, match="there is no recogniser"):
        actline.recognize(CLIP, model=name)
    with pytest.raises(actline.UsageError, match=r"there is no encoder|does not exist"):
        actline.train("recognizer", actions, out="m", encoder=name)
    assert hub == []
