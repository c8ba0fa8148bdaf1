import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image

import actline
from actline import InputError, UsageError
from actline.runtime.model_directory import BUILT_IN
from actline.tasks.splitter.config import DEFAULT_METHOD
from actline.tasks.splitter.train import open_initial_model, resolve_config
from actline.training.config import LoopConfig
from actline.training.context import TrainingContext
from actline.training.loop import Stage, _Loop, fit
from actline.training.plots import Curves
from videos import make_shot, write_video

FAST_OPTIONS = {
    "epochs": 1,
    "perceiver_epochs": 1,
    "min_steps": 10,
    "perceiver_min_steps": 5,
    "clip_length": 32,
    "batch_size": 2,
}


def make_pan(seed):
    """Return 20 s of an intermittent pan and the times at which it starts or stops."""
    rng = np.random.default_rng(seed)
    changes = np.cumsum(rng.integers(12, 24, 4))
    moving = np.searchsorted(changes, np.arange(100), side="right") % 2
    return make_shot(seed, 301, (80, 60))[np.cumsum(3 * moving)], changes / 5


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    directory, rows = tmp_path_factory.mktemp("events"), ["path,time,group"]
    for seed in range(6):
        frames, times = make_pan(seed)
        write_video(directory / f"{seed}.mp4", frames, rate=5)
        rows += [f"{seed}.mp4,{time},person {seed // 2}" for time in times]
    (directory / "labels.csv").write_text("\n".join(rows))
    return directory / "labels.csv"


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("scenes"), np.random.default_rng(0)
    for index in range(4):
        lengths = rng.integers(4, 12, 12)
        scene = np.repeat(np.arange(12), lengths)
        arrays = {
            "features": rng.normal(size=(12, 24))[scene] + rng.normal(size=(len(scene), 24)),
            "shots": 50 * np.arange(len(scene))[:, None] + [0, 49],
            "scene_ends": np.append(np.diff(scene), 0).astype(np.uint8),
        }
        safetensors.numpy.save_file(arrays, directory / f"{index}.safetensors")
    return directory


def test_trained_splitter_detects_events_in_new_video(cli, events, tmp_path):
    shutil.copytree(events.parent, "data")
    Path("data/bad.mp4").write_text("not a video")
    Path("data/labels.csv").write_text(events.read_text() + "\nbad.mp4,1,x\ngone.mp4,1,y")
    options = "--epochs 5 --set clip_length=48 --set batch_size=4 --set perceiver_epochs=1".split()
    process = cli(*"train splitter data/labels.csv --level event --out m --json".split(), *options)
    (record,) = process.lines
    assert ["bad.mp4" in record["skipped"][0], "gone.mp4" in record["skipped"][1]] == [True, True]
    assert process.stderr.index("bad.mp4") < process.stderr.index("epoch 1")
    assert record["validation"]["event"]["count"] == 2  # the videos of one group
    assert Image.open("m/curves.png").format == "PNG"

    moved = Path("m").rename("elsewhere")
    shutil.rmtree("data")
    frames, times = make_pan(99)
    (result,) = cli(
        "split", write_video(tmp_path / "new.mp4", frames, rate=5), "--model", moved, "--json"
    ).lines
    assert [s["start"] for s in result["segments"][1:]] == pytest.approx(times, abs=0.5)
    (metrics,) = cli(
        "evaluate", "splitter", events, "--model", moved, "--json", "--out", "p.jsonl"
    ).lines
    assert (metrics["count"], metrics["level"]) == (6, "event")
    assert min(metrics["f1"], metrics["ap"]) > 0.9
    assert len(Path("p.jsonl").read_text().splitlines()) == 6
    assert len(actline.analyze(frames, fps=5, splitter=moved).segments) >= 5


@pytest.mark.parametrize(
    ("init", "options", "epochs"),
    [
        (None, {}, 20),
        (None, {"epochs": 3}, 3),
        ("none", {}, 100),
        (None, {"encoder": "change"}, 100),
    ],
)
def test_event_schedule_is_short_only_with_pretrained_encoder(init, options, epochs):
    initial = open_initial_model(["event"], DEFAULT_METHOD, init, options)
    assert resolve_config("event", DEFAULT_METHOD, initial, options).epochs == epochs
    assert (initial is None) == (epochs == 100)


def test_queries_only_adds_level_without_changing_shared_weights(events, scenes):
    joint = actline.train(
        "splitter", events, level="event", also={"shot": events}, out="joint", **FAST_OPTIONS
    )
    assert set(joint.validation) == {"event", "shot"}
    actline.train("splitter", scenes, init="joint", queries_only=True, out="more", **FAST_OPTIONS)
    before, after = (
        safetensors.numpy.load_file(f"{m}/weights.safetensors") for m in ("joint", "more")
    )
    assert all(np.array_equal(after[name], tensor) for name, tensor in before.items())
    assert actline.info("more").labels == ("event", "shot", "scene")
    assert (
        actline.split(make_pan(1)[0], model="more", level="shot", device="torch-cpu").level
        == "shot"
    )


@pytest.mark.slow
def test_paper_preset_trains_and_predicts(events):
    options = FAST_OPTIONS | {
        "width": 16,
        "ffn": 16,
        "rate": 0.15,
        "clip_length": 2,
        "batch_size": 1,
        "perceiver_batch_size": 2,
    }
    actline.train(
        "splitter", events, level="event", method="temporal-perceiver-paper", out="m", **options
    )
    assert actline.info("m").parameters > 23_000_000
    assert (
        actline.split(make_pan(1)[0], model="m", device="torch-cpu").segments[-1].end_frame == 100
    )


def test_training_is_deterministic_given_seed(scenes):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        actline.train("splitter", scenes, out=name, seed=seed, **FAST_OPTIONS)
    a, b, c = (Path(name, "weights.safetensors").read_bytes() for name in "abc")
    assert a == b != c


def test_cross_validation_scores_each_film_once(scenes):
    result = actline.evaluate("splitter", scenes, folds=2, **FAST_OPTIONS | {"epochs": 8})
    assert result.count == 4
    assert result.ap > 0.7


@pytest.mark.slow
def test_evaluate_reads_scenes_from_key_frames_and_video(tmp_path):
    for name in ("label318", "shot_movie318", "240P/tt1"):
        (tmp_path / "movies" / name).mkdir(parents=True)
    Path("movies/label318/tt1.txt").write_text("0000 0\n0001 -1\n")
    Path("movies/shot_movie318/tt1.txt").write_text("0 9 1 2 3\n10 19 1 2 3\n20 29 1 2 3\n")
    for index, frame in enumerate(np.concatenate([make_shot(seed, 3) for seed in range(3)])):
        Image.fromarray(frame).save(f"movies/240P/tt1/shot_{index // 3:04}_img_{index % 3}.jpg")
    write_video("a.mp4", np.concatenate([make_shot(seed, 25) for seed in range(3)]))
    Path("a.csv").write_text("path,time\na.mp4,1.9\n")
    for source in ("movies", "a.csv"):
        actline.evaluate("splitter", source, level="scene", out="p.jsonl", overwrite=True)
        assert json.loads(Path("p.jsonl").read_text())["truth"] == [[2, 2]]


class ToyStage(Stage):
    """A stage whose validation metric peaks after the second epoch."""

    def __init__(self):
        sizes = {"epochs": 4, "steps_per_epoch": 3, "learning_rate": 0.1}
        super().__init__(name="toy", model=torch.nn.Linear(1, 1), data=0, measure="x", **sizes)
        self.biases = []

    def sample_batch(self, rng):
        return torch.ones(1)

    def compute_loss(self, batch):
        return self.model(batch).sum()

    def validate(self):
        self.biases.append(self.model.bias.item())
        return [-abs(len(self.biases) - 3)]


def test_fit_restores_best_epoch():
    stage = ToyStage()
    with TrainingContext.open("cpu", False) as context:
        assert fit(stage, LoopConfig(), context).selected_epoch == 2
    assert stage.model.bias.item() == stage.biases[2] != stage.biases[-1]


def test_interrupted_training_resumes_only_on_same_data(scenes, caplog, monkeypatch):
    def save_and_stop(self, original=_Loop._validate):
        original(self)
        if self.curves.losses:
            self._save()
            raise KeyboardInterrupt

    caplog.set_level("INFO", "actline")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_Loop, "_validate", save_and_stop)
        actline.train("splitter", scenes, out="m", **FAST_OPTIONS)
    actline.evaluate("splitter", scenes, folds=2, **FAST_OPTIONS)
    assert "resuming" not in caplog.text
    actline.train("splitter", scenes, out="m", **FAST_OPTIONS)
    assert "resuming" in caplog.text


def test_training_never_overwrites_unrelated_files(scenes):
    Path("m").mkdir()
    Path("m/notes.txt").write_text("mine")
    for overwrite, cause in ((False, "already exists"), (True, "more than a model")):
        with pytest.raises(InputError, match=cause):
            actline.train("splitter", scenes, out="m", overwrite=overwrite)


def test_training_rejects_single_group(scenes):
    with pytest.raises(InputError, match="two groups"):
        actline.train("splitter", scenes / "0.safetensors", out="m")


@pytest.mark.parametrize(
    "options",
    [
        {"epoch": 1},
        {"epochs": "many"},
        {"dropout": 2},
        {"heads": 5},
        {"alignment": "x"},
        {"encoder": "motion"},
        {"queries_only": True},
        {"level": "shot"},
        {"method": "x"},
    ],
)
def test_training_rejects_invalid_options(scenes, options):
    with pytest.raises(UsageError):
        actline.train("splitter", scenes, out="m", **options)


@pytest.mark.parametrize(
    ("file", "corrupt", "cause"),
    [
        ("weights.safetensors", lambda content: content[:-9], "damaged"),
        ("model.json", lambda content: content[:50], "damaged"),
        ("model.json", lambda content: content.replace(b'_version": 1', b'_version": 2'), "newer"),
        (
            "model.json",
            lambda content: content.replace(b'"width": 64', b'"width": 32'),
            "do not fit",
        ),
        ("model.json", lambda content: content.replace(b'"similarity"', b'"other"'), "damaged"),
    ],
)
def test_load_splitter_reports_corrupt_model_directory(file, corrupt, cause):
    shutil.copytree(BUILT_IN["perceiver-scene"], "m")
    Path("m", file).write_bytes(corrupt(Path("m", file).read_bytes()))
    with pytest.raises(InputError, match=rf"\bm\b.*{cause}"):
        actline.load_splitter("m", device="torch-cpu")


def test_built_in_models_are_small_and_record_origin(cli):
    assert (
        sum(f.stat().st_size for directory in BUILT_IN.values() for f in directory.iterdir()) < 15e6
    )
    (record,) = cli("info", "perceiver-shot", "--json").lines
    assert "UCF101" in record["origin"]
    assert 0 < record["gmacs"] < 1


def test_curves_select_best_or_last_epoch():
    metrics = [[0.5], [0.7], [0.7], [0.6]]
    assert [Curves("", "", last, [], metrics).selected_epoch for last in (False, True)] == [2, 3]


def test_unbiased_measure_has_no_selection_bias():
    rng, half = np.random.default_rng(0), np.arange(40) % 2 == 0
    runs = [
        Curves("", "", False, [1] * 9, rng.integers(2, size=(10, 40)).tolist()) for _ in range(200)
    ]
    assert np.mean([max(run.mean_scores) for run in runs]) > 0.6
    assert np.mean([run.compute_unbiased_score(half) for run in runs]) == pytest.approx(
        0.5, abs=0.02
    )


def test_evaluate_events_matches_split(tmp_path):
    write_video("a.mp4", np.concatenate([make_pan(1)[0], make_pan(2)[0]]), rate=5)
    Path("a.csv").write_text("path,time\na.mp4,20\n")
    actline.evaluate("splitter", "a.csv", level="event", out="p.jsonl")
    evaluated = [b["time"] for b in json.loads(Path("p.jsonl").read_text())["boundaries"]]
    starts = [s.start for s in actline.split("a.mp4", level="event").segments[1:]]
    assert 20 in starts and evaluated == pytest.approx(starts)
