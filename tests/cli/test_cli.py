import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import actline
from actline.cli.app import app
from actline.encoders.names import ZERO_SHOT_MODEL_NAMES
from actline.encoders.registry import ENCODERS, find_encoder


def test_analyze_prints_table_and_writes_files(cli, clean_video, tmp_path):
    process = cli("analyze", clean_video)
    assert "50-100" in process.stdout
    directory = tmp_path / "actline-results/clean"
    assert str(directory.relative_to(tmp_path) / "report.html") in process.stderr
    names = {"timeline.json", "timeline.csv", "timeline.vtt", "labels.csv", "report.html"}
    assert {path.name for path in directory.glob("[!.]*")} == names
    assert actline.Timeline.load(directory) == actline.analyze(clean_video)


def test_analyze_continues_after_invalid_input(cli, clean_video, truncated_video, tmp_path):
    (tmp_path / "nothing").mkdir()
    inputs = ["missing.mp4", str(truncated_video), "nothing", str(clean_video)]
    lines = cli("analyze", *inputs, "--json", "--out", "out", status=1).lines
    assert [line["source"] for line in lines] == inputs
    assert ["error" in line for line in lines] == [True, True, True, False]
    saved = actline.Timeline.load(tmp_path / "out/truncated")
    assert f"truncated: read {saved.frames} frames" in saved.error
    assert saved.error == lines[1]["error"]
    assert saved.segments[1].start_frame == 50


@pytest.mark.parametrize("task", ["analyze", "split", "recognize", "embed"])
def test_api_raises_for_truncated_file_on_every_call(truncated_video, task):
    for _ in range(2):
        with pytest.raises(actline.DamagedInputError, match="truncated") as raised:
            getattr(actline, task)(truncated_video)
        assert raised.value.partial.source == str(truncated_video)


@pytest.mark.parametrize(
    "options",
    [
        *("--top 0", "--crop 1,2", "--start 5 --end 2", "--start soon", "--frames 0"),
        *("--device tpu", "--device cuda:99", "--precision int4", "--model nothing"),
        *("--labels ,", "--export pdf", "--threshold 2", "--unheard-of"),
    ],
)
def test_usage_error_exits_with_status_2(cli, clean_video, options):
    assert cli("analyze", clean_video, "--json", *options.split(), status=2).lines == []


def test_embed_saves_file_and_requires_overwrite(cli, clean_video, tmp_path):
    (line,) = cli("embed", clean_video, "--out", "e.npz", "--json").lines
    with np.load(tmp_path / "e.npz") as saved:
        assert saved["embeddings"].tolist() == [line["embedding"]]
        assert saved["sources"].tolist() == [str(clean_video)]
    assert "already exists" in cli("embed", clean_video, "--out", "e.npz", status=1).stderr
    stdout = cli("embed", clean_video, clean_video, "--out", "e.npz", "--overwrite").stdout
    assert stdout == "Wrote e.npz\n"
    assert len(np.load(tmp_path / "e.npz")["sources"]) == 2


@pytest.mark.parametrize("suffix", ["npy", "safetensors", "json", "jsonl", "csv"])
def test_embed_round_trips_every_format(clean_video, tmp_path, suffix):
    from safetensors.numpy import load_file

    path = tmp_path / f"e.{suffix}"
    expected = actline.embed(clean_video, out=path).embedding
    readers = {
        "npy": lambda: np.load(path)[0],
        "safetensors": lambda: load_file(path)["embeddings"][0],
        "json": lambda: json.loads(path.read_text())[0]["embedding"],
        "jsonl": lambda: json.loads(path.read_text())["embedding"],
        "csv": lambda: np.loadtxt(path, delimiter=",", skiprows=1, usecols=range(1, 513)),
    }
    assert readers[suffix]() == pytest.approx(expected)


def test_cli_import_excludes_slow_dependencies():
    script = (
        "import sys, actline.cli.app; assert not {'numpy', 'av', 'starlette'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(("threshold", "is_known"), [(0, True), (1, False)])
def test_threshold_option_decides_known(cli, clean_video, threshold, is_known):
    (record,) = cli("recognize", clean_video, "--threshold", threshold, "--json").lines
    assert record["known"] == is_known


def test_train_help_lists_only_valid_tasks_and_every_encoder(cli):
    help_text = cli("train", "--help", env={"COLUMNS": "200"}).stdout
    assert "timeline" not in help_text
    assert ", ".join(encoder.name for encoder in ENCODERS) in help_text
    assert all(find_encoder(name).text for name in ZERO_SHOT_MODEL_NAMES)


@pytest.mark.parametrize(
    ("command", "option"),
    [("recognize", "--model"), ("teach", "--encoder"), ("train", "--encoder")],
)
def test_help_and_error_list_same_choices(command, option, actions):
    arguments = {
        "recognize": [actions / "dawn/a.mp4"],
        "teach": [actions, "--out", "m"],
        "train": ["recognizer", actions, "--out", "m"],
    }[command]
    error = CliRunner().invoke(app, [command, *map(str, arguments), option, "typo"]).exception
    help_text = CliRunner().invoke(app, [command, "--help"], env={"COLUMNS": "300"}).stdout
    choices = str(error).partition("; give ")[2]
    assert "siglip2" in choices and choices in " ".join(help_text.replace("│", "").split())


def test_analyze_reads_unusual_real_files(cli, data_directory):
    expected = json.loads((data_directory / "awkward/expected.json").read_text())
    for fps in (None, 10):
        names = [n for n, e in expected.items() if ((e != "error" and e.get("fps")) or None) == fps]
        options = ["--frames", fps] if fps else []
        paths = [data_directory / "awkward" / name for name in names]
        lines = cli("analyze", *paths, "--json", *options, status=int(not fps)).lines
        for name, line in zip(names, lines, strict=True):
            if (record := expected[name]) == "error":
                assert name in line["error"]
                continue
            for key in ("frames", "duration", "width", "height"):
                assert line[key] == pytest.approx(record[key]), name
            assert [s["start_frame"] for s in line["segments"][1:]] == record["cut_frames"], name
            assert [s["start"] for s in line["segments"][1:]] == pytest.approx(record["cuts"]), name
