import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from moves import render_moves, write_marks, write_moves
from PIL import Image

import actline
from actline.pipeline.steps import detect_step_segments
from actline.runtime.devices import DeviceConfig
from actline.runtime.model_directory import ModelDirectory
from actline.tasks.steps.storage import load_step_model
from actline.training.marks.mark import MarkOptions
from actline.training.marks.read import read_marks
from actline.video.inputs import open_video
from actline.video.stream import ReadOptions
from oracle import ROOT
from videos import make_shot, make_three_shots


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory, script = (
        tmp_path_factory.mktemp("steps"),
        ["right", "down", None, "left", "left"] * 2,
    )
    marks = [m for n in range(2) for m in write_moves(directory / f"{n}.mp4", script, n)]
    result = actline.teach(write_marks(directory / "marks.csv", marks), out=directory / "m")
    assert (result.examples, result.held_out) == ({"down": 4, "left": 8, "right": 4}, "recordings")
    assert result.frame_accuracy > 0.85
    return directory / "m"


def test_analyze_finds_steps_in_any_order_with_idle_time_and_repeats(model, cli):
    script = [None, "left", "left", "left", None, None, "down", "right"]
    marks = write_moves("new.mp4", script, 9)
    (line,) = cli(
        "analyze", "new.mp4", "--model", model, "--json", "--out", "o", "--export", "eaf"
    ).lines
    timeline = actline.Timeline.load("o/new")
    assert [s.label for s in timeline.segments] == [
        None,
        "left",
        "left",
        "left",
        None,
        "down",
        "right",
    ]
    spans = [(s.start, s.end) for s in timeline.segments if s.known]
    assert np.abs(np.subtract(spans, [mark[1:3] for mark in marks])).max() <= 0.6
    assert (
        line["summary"]["left"]["count"] == 3 and "left,3," in Path("o/new/labels.csv").read_text()
    )
    matches = actline.find("new.mp4", model=model, text="Left").matches
    assert sorted((match.start, match.end) for match in matches) == spans[:3]
    (read,) = read_marks(Path("o/new/timeline.eaf"), MarkOptions()).recordings
    assert [(mark.start, mark.end) for mark in read.steps] == pytest.approx(np.array(spans))
    (metrics,) = cli(
        "evaluate",
        "timeline",
        write_marks("t.csv", marks),
        "--model",
        model,
        "--json",
        "--picture",
        "p.png",
    ).lines
    assert metrics["f1"] == metrics["edit"] == 1 and metrics["frame_accuracy"] > 0.85
    assert Image.open("p.png").width > 500
    assert list(metrics["labels"]) == ["down", "left", "right"]
    assert metrics["labels"]["left"]["recall"] == 1
    printed = cli("evaluate", "timeline", "t.csv", "--model", model).stdout
    assert re.search(r"recall +precision.*\ndown +100% +100% +0.0 +[+-]0.\d+ s", printed)


def test_foreign_footage_and_untaught_steps_are_unknown(model):
    assert not actline.analyze(make_three_shots(), model=model).summary
    write_moves("new.mp4", ["up"] * 3, 9)
    assert not actline.analyze("new.mp4", model=model).summary


def get_labels(frames, model):
    return [segment.label for segment in actline.analyze(frames, model=model, fps=10).segments]


def perturb_frames(frames, kind):
    random = np.random.default_rng(0)
    if kind == "shake":
        padded = np.pad(frames, ((0, 0), (1, 1), (1, 1), (0, 0)), "edge")
        offsets = random.integers(0, 3, (len(frames), 2))
        return np.stack(
            [f[y : y + 60, x : x + 80] for f, (y, x) in zip(padded, offsets, strict=True)]
        )
    if kind == "flicker":
        return (frames * random.uniform(0.7, 1, (len(frames), 1, 1, 1))).astype(np.uint8)
    return (0.35 * frames + 20 + random.normal(0, 2, frames.shape)).astype(np.uint8)


@pytest.mark.parametrize("kind", ["shake", "flicker", "dark noise"])
def test_perturbed_recording_keeps_its_steps_and_idle_time(model, kind):
    frames, _ = render_moves(["right", "down", None, None, "left", "left"], 9)
    assert get_labels(perturb_frames(frames, kind), model) == [
        "right",
        "down",
        None,
        "left",
        "left",
    ]
    assert get_labels(perturb_frames(frames[:1].repeat(80, 0), kind), model) == [None]


def test_segments_do_not_cross_cuts(model):
    takes = render_moves(["right", "left"], 1)[0][:-12], render_moves(["down", "left"], 2)[0]
    foreign = make_shot(5, 30, (80, 60))
    frames = np.concatenate([takes[0], foreign, takes[1]])
    segments = actline.analyze(frames, model=model, fps=10).segments
    cuts = [len(takes[0]), len(takes[0]) + len(foreign)]
    assert [s.start_frame for s in segments if s.transition == "cut"] == cuts
    assert [s.label for s in segments if cuts[0] <= s.start_frame < cuts[1]] == [None]
    separate = actline.analyze(takes[1], model=model, fps=10).segments
    assert [(s.start_frame - cuts[1], s.label) for s in segments if s.start_frame >= cuts[1]] == [
        (s.start_frame, s.label) for s in separate
    ]


def test_threshold_decides_which_labels_are_shown(model):
    frames, _ = render_moves(["right", None, None, "down"], 9)
    segments = actline.analyze(frames, model=model, fps=10).segments
    assert [s.label_probability > 0.5 for s in segments] == [True, False, True]
    video, step_model = (
        open_video(frames, ReadOptions(fps=10)),
        load_step_model(ModelDirectory.open(model)),
    )
    for threshold, expected in ((0, {True}), (1, {False})):
        segments = detect_step_segments(
            video, step_model, DeviceConfig.from_options("cpu"), False, 1, threshold
        )
        assert {segment.known for segment in segments} == expected


@pytest.mark.parametrize("frame_count", [1, 2, 5])
def test_very_short_video_gives_one_segment(model, frame_count):
    assert len(get_labels(render_moves(["right"], 0)[0][:frame_count], model)) == 1


def test_teach_adds_marks_without_earlier_videos(model):
    shutil.copytree(model, "m")
    marks = write_marks("more.csv", write_moves("more.mp4", ["up", "right", "up", "up"], 5))
    for _ in range(2):  # The same marks count once.
        assert actline.teach(marks, out="m", add=True).examples == {
            "down": 4,
            "left": 8,
            "right": 5,
            "up": 3,
        }
    write_moves("new.mp4", ["down", "up", "left"], 9)
    assert [s.label for s in actline.analyze("new.mp4", model="m").segments] == [
        "down",
        "up",
        "left",
    ]


def test_step_model_is_its_own_task_and_serves_clip_commands(model):
    info = actline.info(model)
    assert (info.task, info.labels) == ("steps", ("down", "left", "right"))
    assert info.method == "kernel-ridge" and info.parameters > 1000 and info.gmacs > 0
    write_moves("new.mp4", ["down"], 9)
    assert len(actline.recognize("new.mp4", model=model).actions) == 3
    assert actline.analyze("new.mp4", model=model, level="shot").level == "shot"
    assert actline.find("new.mp4", model=model, like="new.mp4").matches


@pytest.mark.slow
def test_export_writes_clip_classifier(model):
    assert actline.export(model, out="m.onnx").outputs["probabilities"] == "float [3]"


def test_released_step_model_opens_and_accepts_more_marks():
    stored = ROOT / "tests/stored"
    expected = json.loads((stored / "answers.json").read_text())["steps-1-segments"]
    shutil.copytree(stored / "steps-1", "m")
    assert actline.info("m").task == "steps"
    write_moves("b.mp4", [None, "left", "left", "down", None, "right"], 7)
    more_marks = write_marks("more.csv", write_moves("more.mp4", ["up", "right", "up", "up"], 5))
    for _ in range(2):  # As stored, and as `add` rewrites it.
        segments = actline.analyze("b.mp4", model="m").segments
        assert [s.label for s in segments] == [label for *_, label in expected]
        assert [s.end for s in segments] == pytest.approx([end for _, end, _ in expected], abs=0.5)
        result = actline.teach(more_marks, out="m", add=True)
        assert result.examples == {"down": 2, "left": 2, "right": 3, "up": 3}
    assert json.loads(Path("m/model.json").read_text())["task"] == "steps"


def test_teach_ignores_time_outside_marks(caplog):
    marks = write_moves("a.mp4", ["right", "down"] * 5, 0)
    result = actline.teach(write_marks("m.csv", marks[4:8]), out="m")
    assert result.accuracy is None and "too few marks" in caplog.text
    assert [s.label for s in actline.analyze("a.mp4", model="m").segments] == ["right", "down"] * 5


def test_teach_uses_only_reviewed_segments(model):
    write_moves("a.mp4", ["right", "down", "left"] * 2, 0)
    timeline = actline.analyze("a.mp4", model=model)
    Path("results/a").mkdir(parents=True)
    segments = tuple(replace(s, reviewed=s.label != "left" or None) for s in timeline.segments)
    replace(timeline, segments=segments).save("results/a/timeline.json")
    assert actline.teach("results", out="m").examples == {"down": 2, "right": 2}


def test_analyze_scores_each_step(model):
    marks = write_moves("a.mp4", ["right", "down"] * 10, 3)
    rows = [
        f"a.mp4,{a},{b},{label},{round(b - a, 1) if label == 'right' else ''}"
        for _, a, b, label in marks
    ]
    Path("s.csv").write_text("\n".join(["path,start,end,label,score", *rows]))
    actline.train("scorer", "s.csv", out="s", clips=2, epochs=2)
    marks = write_moves("b.mp4", [None, "right", None, "right"], 4)
    timeline = actline.analyze("b.mp4", model=model, scorer="s", out="o", device="torch-cpu")
    assert [s.score is not None for s in timeline.segments] == [False, True, False, True]
    assert [s.score for s in timeline.segments[1::2]] == pytest.approx(
        [b - a for _, a, b, _ in marks], abs=0.6
    )


def test_repetitions_are_counted_and_a_pan_has_none(cli):
    write_moves("a.mp4", [None, None, *["right"] * 7, None, None], 0)
    (line,) = cli("split", "a.mp4", "--level", "repetition", "--json").lines
    numbers = [segment.get("repetition") for segment in line["segments"]]
    assert line["count"] == pytest.approx(7, abs=1) and numbers == [
        None,
        *range(1, line["count"] + 1),
        None,
    ]
    for frames in (make_shot(1, 150), make_three_shots()[:1], np.zeros((99, 8, 8, 3), np.uint8)):
        timeline = actline.split(frames, level="repetition")
        assert (timeline.count, len(timeline.segments)) == (0, 1)


def test_two_jigsaws_trials_teach_third(data_directory):
    trials = read_marks(data_directory / "jigsaws/Suturing", MarkOptions()).recordings[:3]
    rows = [[(r.example.media, *mark[1:4]) for mark in r.steps] for r in trials]
    actline.teach(write_marks("two.csv", rows[0] + rows[1]), out="m")
    assert (
        actline.evaluate("timeline", write_marks("third.csv", rows[2]), model="m").frame_accuracy
        > 0.8
    )


@pytest.mark.slow
def test_encoder_features_join_motion_features():
    marks = write_moves("a.mp4", ["right", "down"] * 3, 0)
    actline.teach(write_marks("m.csv", marks), out="m", encoder="xclip")
    assert "encoder_axes" in load_step_model(ModelDirectory.open("m")).vectorizer.arrays
    assert get_labels(render_moves(["down", "right"], 1)[0], "m") == ["down", "right"]
