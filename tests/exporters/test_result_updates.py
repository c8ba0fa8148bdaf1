"""Updating stored results despite locked files, a full disk, a killed server and older formats."""

import base64
import csv
import errno
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest

import actline
from actline import Action, InputError, RepetitionSet, Timeline, files
from actline.exporters import result_directory
from actline.exporters.result_directory import ResultWriter
from actline.files import compute_fingerprint
from actline.review_app import workspace as workspace_module
from actline.review_app.workspace import Workspace
from actline.video.stream import ReadOptions
from oracle import ROOT
from timelines import build_timeline, save_timeline
from videos import make_three_shots, write_video

EXPORTS = "a/timeline.csv", "a/labels.csv", "a/timeline.vtt", "a/report.html"
BATCH_FILES = "index.html", "summary.csv"


@pytest.fixture(autouse=True)
def shorten_delays(monkeypatch):
    monkeypatch.setattr(files, "_RETRY_DELAYS", (0,))
    monkeypatch.setattr(workspace_module, "_RETRY_DELAY", 0.05)


@contextmanager
def lock_file(path, is_readable=True):
    """Hold `path` open as Excel does on Windows, without FILE_SHARE_WRITE or FILE_SHARE_DELETE."""
    locked = Path(path).resolve()

    def deny_on_locked(function):
        def call(*paths, **options):  # A directory with an open file cannot be renamed either.
            if any(locked.is_relative_to(Path(p).resolve()) for p in paths):
                raise PermissionError(errno.EACCES, "Access is denied", str(paths[0]))
            return function(*paths, **options)

        return call

    def open_unless_locked(file, mode="r", *args, original=io.open, **options):
        is_locked = not isinstance(file, int) and Path(file).resolve() == locked
        if is_locked and not (is_readable and set(mode) <= set("rbt")):
            raise PermissionError(errno.EACCES, "Permission denied", str(file))
        return original(file, mode, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, deny_on_locked(getattr(os, name)))
        patch.setattr(io, "open", open_unless_locked)
        yield


@contextmanager
def fill_disk(successful_count):
    """Fail every write and rename after the first `successful_count`. Yields the failures."""
    counter, failures = count(), []

    def fail_when_full(function, is_write):
        def call(path, argument):
            if next(counter) < successful_count:
                return function(path, argument)
            if is_write:
                function(path, argument[: len(argument) // 2])
            failures.append(path)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "write_bytes", fail_when_full(Path.write_bytes, True))
        patch.setattr(os, "replace", fail_when_full(os.replace, False))
        yield failures


def run_batch(*timelines, resume=True, formats=("csv", "vtt", "html")):
    """Do what a job does with the inputs a.mp4 and b.mp4, without opening them."""
    writer = ResultWriter("out", formats, False, ReadOptions(), None, resume)
    for name, result in zip(("a.mp4", "b.mp4"), timelines or [build_timeline()] * 2, strict=False):
        if not Path(name).exists():
            Path(name).touch()
        writer.save(writer.lookup(name) or replace(result, source=name, path=os.path.abspath(name)))
    writer.finish([])


def rename_first(result, label):
    first = replace(result.segments[0], actions=(Action(label, 1.0),), known=True, reviewed=True)
    return replace(result, segments=(first, *result.segments[1:]), model=result.model or "none")


def edit_label(workspace, label, index=0):
    workspace.documents[index].apply_edit(lambda result: rename_first(result, label))


def read(name):
    return Path("out", name).read_text(encoding="utf-8")


def read_jpegs(name):
    return list(map(base64.b64decode, re.findall(r"data:image/jpeg;base64,([\w+/=]+)", read(name))))


def list_duplicates():
    """Files and directories that were renamed or numbered because they counted as modified."""
    return sorted(
        str(p) for p in Path("out").rglob("[!.]*") if re.search(r"\.kept|-\d(\.|$)", p.name)
    )


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("is_readable", [True, False])
@pytest.mark.parametrize("name", [*EXPORTS, "summary.csv"])
def test_locked_file_blocks_no_other_export_and_is_updated_once_closed(name, is_readable):
    run_batch()
    workspace = Workspace(Path("out"))
    with lock_file(f"out/{name}", is_readable):
        for label in ("sprint", "hurdle"):
            edit_label(workspace, label)
            workspace.export()
            assert all(label in read(other) for other in {*EXPORTS, *BATCH_FILES} - {name})
        assert re.search(f"{Path(name).name}: cannot be written.*close it", workspace.export_error)
    wait_until(lambda: workspace.export_error is None)
    assert "hurdle" in read(name) and not list_duplicates()
    workspace.close()


def test_changes_saved_while_file_was_locked_are_kept():
    run_batch()
    workspace = Workspace(Path("out"))
    with lock_file("out/a/timeline.csv"):
        edit_label(workspace, "sprint")
        workspace.close()
    Path("out/a/timeline.csv").write_text("my notes")
    run_batch()
    assert read("a/timeline.kept.csv") == "my notes" and "sprint" in read("a/timeline.csv")


@pytest.mark.parametrize("is_readable", [True, False])
@pytest.mark.parametrize("name", ["a/timeline.csv", "summary.csv"])
def test_rerun_succeeds_with_locked_file(name, is_readable):
    run_batch()
    Path("out/a/.~lock.timeline.csv#").touch()
    with lock_file(f"out/{name}", is_readable):
        run_batch()
        assert not list_duplicates()
        run_batch(*[build_timeline(("x", "y", "z"))] * 2, resume=False)
    directory = "a-2" if name == "a/timeline.csv" else "a"
    assert Timeline.load(f"out/{directory}").segments[0].label == "x"
    assert f"a.mp4,{directory},1," in read("summary-2.csv") and ",x," in read("summary-2.csv")
    assert not list(Path("out").rglob("*.partial*"))


def test_convert_continues_after_locked_file():
    run_batch()
    for name in "ab":
        file = Path(f"out/{name}/timeline.json")
        rename_first(Timeline.load(file), "sprint").save(file, overwrite=True)
    with lock_file("out/a/timeline.csv"), pytest.raises(InputError, match=r"timeline\.csv"):
        actline.convert("out")
    assert "sprint" in read("a/timeline.vtt") and "sprint" in read("b/timeline.csv")
    actline.convert("out")
    assert "sprint" in read("a/timeline.csv") and not list_duplicates()


def test_full_disk_at_any_write_of_export_marks_no_file_as_modified():
    run_batch()
    for successful_count in count():
        workspace = Workspace(Path("out"))
        workspace.close()
        edit_label(workspace, f"interrupted {successful_count}")
        with fill_disk(successful_count) as failures:
            workspace.close()
        assert not failures or "No space" in workspace.export_error
        edit_label(workspace, label := f"final {successful_count}")
        run_batch()
        assert all(label in read(name) for name in (*EXPORTS, *BATCH_FILES))
        assert not list_duplicates() and not list(Path("out").rglob("*.partial*"))
        if not failures:
            break
    assert successful_count > 20


def test_full_disk_at_any_write_of_run_marks_no_file_as_modified():
    run_batch()
    for successful_count in count():
        result = build_timeline((label := f"label {successful_count}", None, "jump"))
        with fill_disk(successful_count) as failures, suppress(InputError):
            run_batch(*[build_timeline(("interrupted", None, "jump"))] * 2, resume=False)
        run_batch(result, result, resume=False)
        assert all(label in read(name) for name in (*EXPORTS, *BATCH_FILES))
        assert not list_duplicates() and not list(Path("out").rglob("*.partial*"))
        if not failures:
            break
    assert successful_count > 20


@pytest.mark.parametrize(
    "recover",
    [lambda: Workspace(Path("out")).close(), lambda: run_batch(build_timeline())],
    ids=["review", "analyze"],
)
def test_stale_exports_are_rebuilt_by_next_command(recover):
    run_batch()
    Path("out/b/timeline.csv").write_text("my notes")
    workspace = Workspace(Path("out"))
    workspace.close()
    edit_label(workspace, "sprint")
    assert "sprint" not in read("a/timeline.csv")
    recover()
    assert all("sprint" in read(name) for name in (*EXPORTS, *BATCH_FILES))
    assert read("b/timeline.csv") == "my notes" and not list_duplicates()


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_review_command_writes_pending_exports_on_sighup():
    save_timeline(build_timeline(), "csv")
    command = [sys.executable, "-m", "actline", "review", "out", "--no-browser"]
    handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            with urlopen(f"{url}0/data") as response:
                body = {"revision": json.load(response)["revision"], "frame": 0, "label": "sprint"}
            urlopen(Request(f"{url}0/edit", json.dumps(body | {"kind": "rename"}).encode())).close()
        finally:
            process.send_signal(signal.SIGHUP)
            signal.signal(signal.SIGHUP, handler)
    assert process.returncode == 0 and "sprint" in read("match/timeline.csv")


def test_copied_results_count_as_unmodified_but_same_size_edit_does_not():
    run_batch()
    shutil.move("out", "original")
    shutil.copytree("original", "out", copy_function=shutil.copy)
    Path("out/b/timeline.vtt").write_bytes(read("b/timeline.vtt").replace("run", "hop").encode())
    run_batch()
    assert list_duplicates() == [str(Path("out/b-2")), str(Path("out/summary-2.csv"))]


@pytest.mark.parametrize("content", ["", "[1]", '{"signatures": {"timeline.csv": [1]}}'])
def test_corrupt_manifest_overwrites_nothing(content):
    save_timeline(build_timeline(), "csv")
    Path("out/match/.actline.json").write_text(content)
    Path("out/match/timeline.csv").write_text("my notes")
    save_timeline(build_timeline(), "csv")
    actline.convert("out/match")
    assert read("match/timeline.kept.csv") == "my notes" and Path("out/match-2").is_dir()


def extract_sample(version, is_copy):
    """Results of a released version for in/a.mp4, in/b.mp4 and a failure.

    Those of 0.3.2 are from `split` with `get_source_identity` returning the file's name, and
    b's first segment was renamed in `review`.
    """
    with zipfile.ZipFile(ROOT / f"tests/stored/results-{version}.zip") as archive:
        archive.extractall()
    for manifest in () if is_copy else Path("out").rglob(".*.json"):
        stored = json.loads(manifest.read_text())
        for name, (size, mtime) in (stored.get("files") or {"summary.csv": stored["file"]}).items():
            if manifest.with_name(name).stat().st_size == size:
                os.utime(manifest.with_name(name), ns=(mtime, mtime))


@pytest.mark.parametrize("is_copy", [False, True])
@pytest.mark.parametrize("version", ["0.2.0", "0.3.2"])
def test_released_results_keep_thumbnails_and_manual_changes_without_video(version, is_copy):
    extract_sample(version, is_copy)
    shutil.rmtree("in")
    jpegs = read_jpegs("a/report.html")
    Path("out/a/timeline.vtt").write_text("my subtitles")
    for label in ("sprint", "hurdle"):
        workspace = Workspace(Path("out"))
        edit_label(workspace, label)
        workspace.close()
    assert len(jpegs) == 3 and read_jpegs("a/report.html") == jpegs
    assert all("hurdle" in read(name) for name in EXPORTS)
    assert list_duplicates() == [str(Path("out/a/timeline.kept.vtt"))]
    assert read("a/timeline.kept.vtt") == "my subtitles"
    # A copied summary had no checksum by which to identify it.
    assert "broken.mp4" in read("summary.csv") and ("hurdle" in read("summary.csv")) != is_copy
    if version == "0.3.2":
        assert "broken.mp4" in read("index.html") and "hurdle" in read("index.html")


@pytest.mark.parametrize("version", ["0.2.0", "0.3.2"])
def test_released_results_find_video_that_moved_with_them(version):
    extract_sample(version, is_copy=True)
    for _ in range(2):  # The first run replaces the report that held the relative link.
        actline.convert("out/a", export="otio")
        assert json.dumps(str(Path("in/a.mp4").resolve())) in read("a/timeline.otio")


@pytest.mark.parametrize("version", ["0.3.2", "99.0"])
def test_released_corrected_result_resumes_in_any_version(version, monkeypatch):
    extract_sample("0.3.2", is_copy=False)
    monkeypatch.setattr(result_directory, "get_source_identity", lambda source: Path(source).name)
    monkeypatch.setattr(result_directory, "__version__", version)
    Path("out/b/timeline.vtt").write_text("my subtitles")
    result = actline.split("in/b.mp4", out="out", export="csv,vtt,html")
    assert result.segments[0].label == "wave" and not list_duplicates()
    assert read("b/timeline.vtt") == "my subtitles"
    unmodified = actline.split("in/a.mp4", out="out", export="csv,vtt,html")
    assert (unmodified.fingerprint is None) == (version == "0.3.2")


def test_thumbnails_survive_without_report_and_video():
    save_timeline(build_timeline(), "html")
    Path("out/match/report.html").unlink()
    actline.convert("out")
    assert read_jpegs("match/report.html") == [s.thumbnail for s in build_timeline().segments]


def test_replaced_video_is_not_opened_or_exported(clean_video):
    video = Path(shutil.copy(clean_video, "match.mp4")).resolve()
    save_timeline(build_timeline(path=str(video), fingerprint=compute_fingerprint(video)), "html")
    video.rename("original.mp4")
    write_video(video, make_three_shots()[::-1])
    with actline.review("out", browser=False, wait=False) as server:
        for route in ("video", "frame/0"):
            with pytest.raises(HTTPError) as error:
                urlopen(f"{server.url}0/{route}")
            assert "match.mp4: has changed" in json.load(error.value)["error"]
    with pytest.raises(InputError, match=r"match\.mp4: has changed"):
        actline.convert("out", export="otio")
    assert "../../match.mp4" in read("match/report.html")
    actline.convert("out")
    assert "../../match.mp4" not in read("match/report.html")
    Path("backup").mkdir()
    Path("original.mp4").rename("backup/match.mp4")
    actline.convert("out/match", export="otio", videos="backup")
    assert json.dumps(str(Path("backup/match.mp4").resolve())) in read("match/timeline.otio")
    actline.review(video, out="out", empty=True, browser=False, wait=False).close()
    assert Timeline.load("out/match-2").fingerprint == compute_fingerprint(video)


def test_report_links_to_index_once_there_is_one():
    run_batch(build_timeline())
    assert "index.html" not in read("a/report.html")
    run_batch()
    for name in "ab":
        assert 'href="../index.html"' in read(f"{name}/report.html")
        assert f'href="{name}/report.html"' in read("index.html")
    assert read_jpegs("a/report.html") == [s.thumbnail for s in build_timeline().segments]
    run_batch(resume=False)
    assert 'href="../index.html"' in read("a/report.html") and not list_duplicates()


def test_index_without_reports_links_only_to_files():
    run_batch(formats=["csv"])
    links = re.findall(r'<a [^>]*href="(.*?)"', read("index.html"))
    assert "a/timeline.csv" in links and all(Path("out", link).is_file() for link in links)


def test_labels_csv_has_header_when_no_label_is_known():
    save_timeline(build_timeline((None, None, None)), "csv")
    assert read("match/labels.csv") == "label,count,total,mean,spread\n"


def test_summary_lists_repetition_sets():
    import pyarrow.parquet

    result = build_timeline([None] * 4, (0, 25, 100, 125, 150), level="repetition", count=3)
    numbers = (1, 1), (2, 1), (None, None), (3, 2)
    segments = [
        replace(s, repetition=r, set=n) for s, (r, n) in zip(result.segments, numbers, strict=True)
    ]
    sets = RepetitionSet(0, 4, 2, (Action("crunch", 0.9),), True), RepetitionSet(5, 6, 1)
    result = replace(result, segments=tuple(segments), sets=sets)
    columns = "repetition", "set", "set_action", "set_count", "set_mean_duration"
    run_batch(result, formats=["parquet"])
    rows = pyarrow.parquet.read_table("out/summary.parquet", columns=list(columns)).to_pylist()
    assert [tuple(row.values()) for row in rows] == [
        (1, 1, "crunch", 2, 2.0),
        (2, 1, "crunch", 2, 2.0),
        (None,) * 5,
        (3, 2, None, 1, 1.0),
    ]
    run_batch(result, build_timeline())
    first_row = next(csv.DictReader(read("summary.csv").splitlines()))
    assert [first_row[name] for name in columns] == ["1", "1", "crunch", "2", "2.0"]
