"""Runs over many inputs: resuming, the summary, and decoders that crash or hang."""

import csv
import os
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest

import actline
from actline.execution import supervisor
from actline.runtime.model_directory import BUILT_IN
from videos import make_shot, write_video

_FAULT_INJECTION = """
import ctypes, av

def open(name, *args, original=av.open, **options):
    if "crash" in str(name).rpartition("/")[2]:
        ctypes.string_at(0)
    if "hang" in str(name).rpartition("/")[2]:
        ctypes.PyDLL(None).sleep(600)  # with the interpreter lock held
    return original(name, *args, **options)

av.open = open
"""


@pytest.fixture
def archive(clean_video):
    for name in ("a/clip.mp4", "b/clip.mp4", "b/=other.mp4"):
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(clean_video, Path("in", name))
    return "in"


def read_rows(path="out/summary.csv"):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_batch_resumes_and_reprocesses_only_changed_inputs(archive, cli):
    def run_split(*options):
        process = cli("split", archive, "--out", "out", "--json", *options)
        return process.lines, process.stderr.count("Already done")

    cli("split", "in/b/clip.mp4", "--out", "out")  # like an interrupted run
    first, skipped = run_split()
    assert skipped == 1 and run_split() == (first, 3)
    write_video("in/a/clip.mp4", make_shot(1, 20))
    changed, skipped = run_split()
    assert (skipped, len(changed[0]["segments"]), changed[1:]) == (2, 1, first[1:])
    assert sorted(os.listdir("out")) == [
        ".index.html.json",
        ".summary.csv.json",
        "=other",
        "clip",
        "clip-2",
        "index.html",
        "summary.csv",
    ]
    for row in read_rows():
        timeline = actline.Timeline.load(Path("out", row["results"].lstrip("'")))
        assert timeline.path == str(Path(row["source"]).resolve())
    assert [row["start_frame"] for row in read_rows()] == ["0", *["0", "50", "100"] * 2]
    for option in (
        ("--crop", "0,0,99,99"),
        ("--export", "csv"),
        ("--model", BUILT_IN["perceiver-event"]),
    ):
        assert run_split(*option)[1] == 0
    assert run_split("--no-cache")[1] == 0


def test_different_labels_get_separate_result(archive, caplog):
    caplog.set_level("INFO", "actline")
    for labels in ("one,two", "one,two", "one,three"):
        timeline = actline.analyze("in/a/clip.mp4", labels=labels, out="out")
        assert {action.label for action in timeline.segments[0].actions} == set(labels.split(","))
    assert caplog.text.count("Already done") == 1
    rankings = [
        actline.Timeline.load(directory).segments[0].actions
        for directory in ("out/clip", "out/clip-2")
    ]
    assert [{action.label for action in actions} - {"one"} for actions in rankings] == [
        {"two"},
        {"three"},
    ]


def test_summary_lists_failures_and_keeps_modified_file(archive):
    import pyarrow.parquet

    Path("in/broken.mp4").write_text("no video")
    actline.split(archive, out="out")
    assert [row["source"] for row in read_rows() if row["error"]] == ["in/broken.mp4"]
    assert "'=other" in {row["results"] for row in read_rows()}
    Path("out/summary.csv").write_text("my notes")
    actline.split(archive, out="out")
    actline.split("in/b", out="out")
    assert Path("out/summary.csv").read_text() == "my notes"
    assert (len(read_rows("out/summary-2.csv")), len(read_rows("out/summary-3.csv"))) == (10, 6)
    actline.split(archive, out="out", export="parquet")
    table = pyarrow.parquet.read_table("out/summary.parquet")
    assert table["end_frame"].to_pylist() == [50, 100, 150] * 3 + [None]


def test_index_lists_results_and_failures_and_keeps_modified_page(archive):
    Path("in/<b>.mp4").write_text("no video")
    actline.split(archive, out="out", export="html")
    page = Path("out/index.html").read_text(encoding="utf-8")
    assert re.findall(r'class="video" href="(.*?)"', page) == [
        f"{name}/report.html" for name in ("%3Dother", "clip", "clip-2")
    ]
    assert page.count("<rect") == 9 and page.count("data:image/jpeg") == 3
    assert "in/&lt;b&gt;.mp4: is not a video" in page and "<b>" not in page
    write_video("in/<b>.mp4", make_shot(1, 20))
    actline.split("in/<b>.mp4", out="out")
    page = Path("out/index.html").read_text(encoding="utf-8")
    assert "4 videos" in page and "is not a video" not in page
    Path("out/index.html").write_text("my page")
    actline.split(archive, out="out", export="html")
    assert Path("out/index.html").read_text() == "my page" and Path("out/index-2.html").exists()


def test_decoder_crash_or_hang_fails_only_that_input(archive, clean_video, cli):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(_FAULT_INJECTION)
    for name in ("in/a/crash.mp4", "in/b/hang.mp4", "in/c.mp4"):
        shutil.copy(clean_video, name)
    env = {"PYTHONPATH": os.path.abspath("site")}
    lines = cli("split", archive, "--json", "--timeout", 2, status=1, env=env).lines
    errors = {line["source"]: line["error"] for line in lines if "error" in line}
    assert errors == {
        "in/a/crash.mp4": "in/a/crash.mp4: crashed the decoder (Segmentation fault)",
        "in/b/hang.mp4": "in/b/hang.mp4: made the decoder hang",
    }
    assert [len(line["segments"]) for line in lines if "error" not in line] == [3] * 4


def test_split_rejects_inapplicable_options(clean_video):
    for options in (
        {"fps": 10},
        {"ray": "local", "model": actline.load_splitter()},
        {"timeout": 0},
    ):
        with pytest.raises(actline.UsageError):
            actline.split(clean_video, **options)


def test_large_batch_is_shared_among_processes(clean_video, monkeypatch):
    monkeypatch.setenv("ACTLINE_CORES", "8")
    monkeypatch.setattr(supervisor, "_INPUTS_PER_PROCESS", 3)
    paths = [shutil.copy(clean_video, f"{index}.mp4") for index in range(6)]
    with patch.object(supervisor, "WorkerProcess", wraps=supervisor.WorkerProcess) as worker_class:
        timelines = actline.split(paths, device="cpu")
    assert [call.args[1]["ACTLINE_CORES"] for call in worker_class.call_args_list] == ["4", "4"]
    assert [(t.source, len(t.segments)) for t in timelines] == [(path, 3) for path in paths]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([5] * 8, True), ([5] * 7, False), ([5] * 20 + [99], False), ([0], False)],
)
def test_inputs_get_one_core_each_only_if_none_would_finish_alone(sizes, expected):
    paths = [Path(f"{index}.mp4") for index in range(len(sizes))]
    for path, size in zip(paths, sizes, strict=True):
        path.write_bytes(bytes(size))
    assert supervisor.can_occupy_threads(paths, 2) == expected
