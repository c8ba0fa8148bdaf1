import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st

import actline
from actline import InputError, UsageError
from actline.pipeline.search_index import find_best_ranges
from actline.video.file import VideoFile
from actline.video.inputs import open_video
from videos import draw_shape, make_fade_in, make_shot, write_video


def test_teach_distinguishes_classes_by_frame_order(trained_model):
    assert actline.info(trained_model("taught")).validation["leave_one_out"]["accuracy"] == 1
    for label, clip in (("dawn", make_fade_in(30)), ("dusk", make_fade_in(30)[::-1])):
        assert actline.recognize(clip, model=trained_model("taught")).label == label


def test_atypical_example_is_recognized_by_its_model():
    for label in ("circle", "cross"):
        Path("examples", label).mkdir(parents=True)
        for seed in range(8):
            write_video(f"examples/{label}/{seed}.mp4", [np.asarray(draw_shape(label, seed))] * 2)
    outlier = write_video("examples/circle/outlier.mp4", make_shot(1, 2))
    actline.teach("examples", out="m")
    assert actline.recognize(outlier, model="m").label == "circle"


def test_teach_add_needs_no_previous_files(actions, cli):
    shutil.copytree(actions / "dawn", "dawn", ignore=shutil.ignore_patterns("[b-e].mp4"))
    (first,) = cli("teach", "dawn", "--out", "m", "--json").lines
    assert (first["examples"], first["accuracy"]) == ({"dawn": 1}, None)
    assert actline.recognize("dawn/a.mp4", model="m").label == "dawn"
    assert not actline.recognize(np.asarray(draw_shape("cross", 1)), model="m").known
    shutil.rmtree("dawn")
    Path("m/.DS_Store").touch()
    assert "--add" in cli("teach", actions / "dusk", "--out", "m", status=1).stderr
    assert actline.teach(actions / "dusk", out="m", add=True).examples == {"dawn": 1, "dusk": 5}
    again = actline.teach(actions, out="more", model="m")
    assert (again.examples, again.count) == ({"dawn": 5, "dusk": 5}, 10)
    assert actline.info("m").labels == ("dawn", "dusk")


def test_teach_reports_mislabelled_example_as_confusion(actions):
    shutil.copytree(actions, "data")
    write_video("data/dusk/really-dawn.mp4", make_fade_in(40))
    Path("data/dusk/broken.mp4").write_text("no video")
    result = actline.teach("data", out="m")
    assert result.confusions == [{"truth": "dusk", "label": "dawn", "count": 1}]
    assert len(result.skipped) == 1


def test_teach_accepts_stills(stills):
    assert actline.teach(stills, out="m").accuracy > 0.8
    assert actline.recognize(np.asarray(draw_shape("circle", 77)), model="m").label == "circle"


def test_evaluate_matcher_runs_episodes(actions, cli):
    options = "--way", 2, "--shot", 3, "--episodes", 20, "--out", "each.jsonl", "--json"
    (line,) = cli("evaluate", "matcher", actions, *options).lines
    each = [json.loads(text) for text in Path("each.jsonl").read_text().splitlines()]
    assert (line["count"], len(each)) == (20, 40)
    assert (
        line["accuracy"] == np.mean([result["truth"] == result["label"] for result in each]) > 0.9
    )
    assert line["baselines"]["class_mean"]["accuracy"] < line["accuracy"]
    with pytest.raises(InputError, match="lower --way or --shot"):
        actline.evaluate("matcher", actions, shot=5)


def test_train_matcher_on_frozen_features(stills):
    options = {"shot": 2, "queries": 1, "epochs": 1, "episodes": 5, "validation_episodes": 5}
    actline.train("matcher", stills, out="m", **options)
    assert actline.evaluate("matcher", stills, model="m", shot=2, episodes=20).accuracy > 0.7
    with pytest.raises(InputError, match="2 classes to train"):
        actline.train("matcher", stills, out="other")


@pytest.fixture
def recording():
    """A circle from 4 to 8 s and stripes from 12 to 14 s, among textures."""
    shapes = [np.asarray(draw_shape(name, 3)) for name in ("circle", "stripes")]
    parts = [
        make_shot(1, 20, (96, 96)),
        [shapes[0]] * 20,
        make_shot(2, 20, (96, 96)),
        [shapes[1]] * 10,
    ]
    return write_video("long.mp4", np.concatenate([*parts, make_shot(3, 10, (96, 96))]), rate=5)


def test_find_by_text_and_by_example(recording, cli, monkeypatch):
    (line,) = cli("find", recording, "--text", "a circle", "--top", 2, "--clips", "--json").lines
    best = line["matches"][0]
    assert (best["start"], best["end"], open_video(best["clip"]).frame_count) == (4, 8, 20)
    draw_shape("stripes", 9).save("example.png")
    best = actline.find(recording, like="example.png").matches[0]
    assert (best.start, best.end) == (12, 14)
    draw_shape("circle", 9).save("other.png")
    monkeypatch.setattr(VideoFile, "__init__", None)  # Later queries of both kinds open no video.
    assert actline.find(recording, like="other.png").matches[0].start == 4
    assert actline.find(recording, text="stripes").matches[0].start == 12
    write_video(recording, make_shot(1, 20))
    with pytest.raises(TypeError):
        actline.find(recording, text="a circle")


def test_find_taught_class_and_reject_invalid_queries(trained_model, actions):
    actual = actline.find(
        [actions / "dawn/a.mp4", actions / "dusk/a.mp4"], text="Dusk", model=trained_model("taught")
    )
    assert [bool(result.matches) for result in actual] == [False, True]  # Only the order differs.
    for query in (
        {},
        {"text": " "},
        {"text": "a", "like": "b.mp4"},
        {"text": "noon", "model": trained_model("taught")},
    ):
        with pytest.raises(UsageError):
            actline.find(actions / "dawn/a.mp4", **query)


@given(
    st.lists(st.sampled_from([-0.1, 0, 0.1, 0.2, 0.5, 0.9]), min_size=1, max_size=40),
    st.sets(st.integers(1, 40)),
)
def test_find_best_ranges_are_sorted_disjoint_and_within_shots(values, cuts):
    ranges = list(find_best_ranges(np.array(values), np.isin(range(len(values)), [*cuts]), 0.1, -1))
    assert not [cut for cut in cuts for first, stop, _ in ranges if first < cut < stop]
    covered = [window for first, stop, _ in ranges for window in range(first, stop)]
    assert len(covered) == len(set(covered))
    peaks = [peak for _, _, peak in ranges]
    assert peaks == sorted(peaks, reverse=True) and peaks[0] == max(values)
    assert peaks == [max(values[first:stop]) for first, stop, _ in ranges]


def test_cache_reports_size_and_clears_only_own_files(tmp_path, cli, cache_directory, clean_video):
    env = {"ACTLINE_CACHE": str(tmp_path / "mixed")}
    actline.embed(clean_video)
    entry = next((cache_directory / "features").rglob("*.npz"))
    ours = tmp_path / "mixed" / entry.relative_to(cache_directory)
    theirs = tmp_path / "mixed/features/ab/mine.npz"
    for path in (ours, theirs):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(10**6))
    assert cli("cache", "--json", env=env).lines[0]["megabytes"] == 1
    assert cli("cache", "--clear", "--json", env=env).lines[0]["freed"] == 1
    assert (ours.exists(), theirs.exists()) == (False, True)


def test_teach_recognizes_real_actions_and_rejects_others(data_directory):
    classes = [
        sorted(directory.iterdir()) for directory in sorted((data_directory / "kinetics").iterdir())
    ]
    rows = [f"{file},{file.parent.name}" for files in classes[:4] for file in files[:5]]
    Path("examples.csv").write_text("\n".join(["path,label", *rows]))
    actline.teach("examples.csv", out="m")
    clips = [file for files in classes[:8] for file in files[5:8]]
    expected = [clip.parent.name for clip in clips[:12]] + [None] * 12
    result = [result.label for result in actline.recognize(clips, model="m")]
    assert np.mean([a == b for a, b in zip(result, expected, strict=True)]) > 0.75
