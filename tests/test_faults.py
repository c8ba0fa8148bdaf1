"""Fault injection: every error names its cause, and no existing result is lost."""

import errno
import json
import os
import resource
import shutil
import signal
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import actline
from actline import ActlineError, InputError
from actline.runtime.devices import DeviceConfig
from actline.runtime.onnx_engine import OnnxEngine
from actline.runtime.spec import Graph
from actline.tasks.scorer.data import read_scores
from actline.tasks.splitter.annotations import read_boundaries
from actline.training.class_labels import read_classes
from actline.video.file import VideoFile
from videos import make_fade_in, make_three_shots, write_video

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def build_command(*arguments):
    return [sys.executable, "-m", "actline", *map(str, arguments)]


def read_files(directory):
    files = (f for f in Path(directory).rglob("*") if f.is_file() and ".partial" not in str(f))
    return {file: file.read_bytes() for file in files}


def build_sitecustomize_env(source):
    """An environment in which every Python process, workers too, first runs `source`."""
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(source)
    return {"PYTHONPATH": os.path.abspath("site")}


def test_full_disk_preserves_existing_result_and_model(clean_video, actions, monkeypatch):
    def write_half(path, content, original=Path.write_bytes):
        original(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    actline.split(clean_video, out="out")
    actline.teach(actions / "dawn", out="out/model")
    before = read_files("out")
    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(InputError, match="cannot be written to out: No space left"):
        actline.split(clean_video, out="out", cache=False)
    with pytest.raises(InputError, match="model: cannot be written: No space left"):
        actline.teach(actions / "dusk", out="out/model", add=True)
    assert actline.recognize(
        write_video("new.mp4", make_fade_in(3))
    ).actions  # Cache writes may fail.
    assert read_files("out") == before and not list(Path("out").glob(".*"))


def test_read_only_output_directory_fails_before_processing(clean_video, actions, monkeypatch):
    Path("locked").mkdir(0o555)
    if os.access("locked", os.W_OK):  # as root
        monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "locked")
    for request in (
        lambda: actline.analyze(clean_video, out="locked/results"),
        lambda: actline.embed(clean_video, out="locked/all.npz"),
        lambda: actline.teach(actions, out="locked/model"),
        lambda: actline.train("recognizer", actions, out="locked/model"),
        lambda: actline.export("perceiver-shot", out="locked/model.onnx"),
    ):
        with pytest.raises(InputError, match="not a writable directory"):
            request()
    assert not os.listdir("locked")


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_run_leaves_complete_results_and_resumes(clean_video, cli, stop_signal):
    Path("in").mkdir()
    for index in range(12):
        shutil.copy(clean_video, f"in/{index}.mp4")
    arguments = "split", "in", "--out", "out", "--clips", "--json"
    with subprocess.Popen(build_command(*arguments), start_new_session=True, **PIPES) as process:
        process.stdout.readline()
        while not any(Path("out").glob(".*.partial*")):  # Stop it during a write.
            assert process.poll() is None
        os.killpg(process.pid, stop_signal)
        stderr = process.communicate(timeout=10)[1]
    assert "Traceback" not in stderr
    assert process.returncode == (130 if stop_signal == signal.SIGINT else -stop_signal), stderr
    finished = list(Path("out").glob("[!.]*"))
    assert 0 < len(finished) < 12
    assert all(len(list(directory.glob("clips/*"))) == 3 for directory in finished)
    assert cli(*arguments).stderr.count("Already done") == len(finished)
    assert len(list(Path("out").glob("[!.]*/timeline.json"))) == 12


def test_split_rejects_file_replaced_during_run(clean_video, monkeypatch):
    def replace_then_read(self, *arguments, original=VideoFile.iter_low_res_batches):
        os.replace(write_video("new.mp4", make_three_shots()[::-1]), "a.mp4")
        return original(self, *arguments)

    shutil.copy(clean_video, "a.mp4")
    monkeypatch.setattr(VideoFile, "iter_low_res_batches", replace_then_read)
    with pytest.raises(InputError, match="changed while it was being read"):
        actline.split("a.mp4")


def test_onnx_engine_keeps_intact_graphs_after_load_error(
    clean_video, cache_directory, monkeypatch
):
    def raise_memory_error(*_):
        raise MemoryError

    device = DeviceConfig(None, "float32")
    engine = actline.load_splitter().splitter.engine
    directory = shutil.copytree(engine._directory, Path("graphs"))
    monkeypatch.setattr("actline.runtime.onnx_engine.open_session", raise_memory_error)
    with pytest.raises(ActlineError, match="could not be loaded: MemoryError"):
        OnnxEngine(engine._spec, device, directory, 1).run(Graph.SCORES)
    assert (directory / "scores.onnx").exists()


def test_concurrent_runs_share_cache(actions):
    shutil.copytree(actions, "fresh")
    runs = [subprocess.Popen(build_command("embed", "fresh", "--json"), **PIPES) for _ in range(2)]
    first, second = (run.communicate()[0] for run in runs)
    cached = [result.to_dict() for result in actline.embed("fresh")]
    assert first == second and list(map(json.loads, first.splitlines())) == cached


def test_corrupt_cache_entries_are_rebuilt(clean_video, cache_directory, trained_model):
    def compute_results():
        video = (
            shutil.copy(clean_video, "copy.mp4") if not Path("copy.mp4").exists() else "copy.mp4"
        )
        return (
            actline.split(video),
            actline.find(video, text="a"),
            actline.score(video, model=model),
        )

    model = trained_model("scorer")
    initial_entries, expected = set(cache_directory.rglob("*.npz")), compute_results()
    entries = set(cache_directory.rglob("*.npz")) - initial_entries
    assert {entry.parts[-3] for entry in entries} == {"boundaries", "features", "search", "motion"}
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-200])
    assert compute_results() == expected
    assert all(dict(np.load(entry)) for entry in entries)


def test_split_rejects_huge_dimensions_within_memory_limit(tmp_path):
    Path("huge.y4m").write_bytes(b"YUV4MPEG2 W16000 H16000 F25:1 C420\nFRAME\n" + bytes(999))
    content = write_video(
        tmp_path / "huge.avi", make_three_shots()[:2], codec="mjpeg", pixel_format="yuvj420p"
    ).read_bytes()
    for layout in ("<II", ">HH"):
        for size in ((160, 120), (120, 160)):
            content = content.replace(
                struct.pack(layout, *size), struct.pack(layout, 60_000, 60_000)
            )
    Path("huge.avi").write_bytes(content)
    process = subprocess.run(
        build_command("split", "huge.y4m", "huge.avi", "--json"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29)),
        timeout=30,
        **PIPES,
    )
    errors = [json.loads(line)["error"] for line in process.stdout.splitlines()]
    assert len(errors) == 2 and not any("memory" in e.lower() or "crashed" in e for e in errors)


def test_warm_run_opens_no_socket(clean_video, cli, trained_model):
    runs = [
        (
            "analyze",
            clean_video,
            clean_video,
            "--labels",
            "one,two",
            "--scorer",
            trained_model("scorer"),
            "--end",
            1,
        ),
        ("find", clean_video, "--text", "a pan"),
        ("recognize", clean_video, "--model", trained_model("taught")),
    ]
    for arguments in runs:
        cli(*arguments)
    log = Path("sockets").absolute()
    hook = f"lambda event, _: event.startswith('socket.') and open({str(log)!r}, 'a').write(event)"
    env = build_sitecustomize_env(f"import sys; sys.addaudithook({hook})")
    for arguments in runs:
        cli(*arguments, "--no-cache", env=env)
    assert not log.exists()
    subprocess.run([sys.executable, "-c", "import socket; socket.socket()"], env=os.environ | env)
    assert log.exists()


def mutate_bytes(content, rng):
    content, offset = bytearray(content), int(rng.integers(len(content)))
    match rng.integers(4):
        case 0:
            for position in rng.integers(len(content), size=3):
                content[position] = rng.integers(128)
        case 1:
            del content[offset:]
        case 2:
            del content[offset : offset + rng.integers(1, len(content) // 8)]
        case 3:
            content[offset:offset] = content[rng.integers(len(content)) :][: len(content) // 10]
    return bytes(content)


def test_split_returns_complete_result_or_error_for_mutated_videos(cli):
    Path("in").mkdir()
    rng = np.random.default_rng(0)
    for suffix, options in (("mp4", {"movflags": "faststart"}), ("mkv", {}), ("avi", {})):
        original = Path(
            write_video(f"sound.{suffix}", make_three_shots(), muxer_options=options)
        ).read_bytes()
        for index in range(25):
            Path(f"in/{index}.{suffix}").write_bytes(mutate_bytes(original, rng))
    lines = cli("split", "in", "--json", status=1).lines
    assert len(lines) == 75 and not [line for line in lines if "failed with" in str(line)]
    successes = [line for line in lines if "error" not in line]
    assert successes and all(line["frames"] == 150 for line in successes)


@pytest.mark.parametrize(
    ("read", "text"),
    [
        (
            read_scores,
            "path,score,judge_1,difficulty,fold\n" + "a.mp4,7.5,2,1.5,1\nb.mp4,3,1,2,2\n" * 3,
        ),
        (read_classes, "path,label,split\n" + 'a.mp4,"jump, high",train\nb.mp4,sit,val\n' * 3),
        (read_boundaries, "path,time,group\n" + "a.mp4,1:02.5,ann\nb.mp4,3,bob\n" * 3),
    ],
)
def test_table_readers_parse_or_reject_mutated_input(read, text):
    rng, error_count = np.random.default_rng(0), 0
    for _ in range(300):
        Path("table.csv").write_bytes(mutate_bytes(text.encode(), rng))
        try:
            read("table.csv")
        except InputError as error:
            error_count += error.source == "table.csv"
    assert 50 < error_count < 300


@pytest.mark.parametrize("name", ["probe", "taught", "scorer"])
def test_mutated_model_metadata_predicts_or_raises_actline_error(trained_model, name):
    directory, rng = shutil.copytree(trained_model(name), Path("m")), np.random.default_rng(0)
    text, clip = (directory / "model.json").read_text(), write_video("clip.mp4", make_fade_in(1))
    predict, success_count = actline.score if name == "scorer" else actline.recognize, 0
    for _ in range(40):
        node = metadata = json.loads(text)
        while isinstance(node, dict | list) and node and (node is metadata or rng.random() < 0.8):
            parent = node
            key = list(node if isinstance(node, dict) else range(len(node)))[
                rng.integers(len(node))
            ]
            node = parent[key]
        parent[key] = [None, -1, 10**12, "x", [], {}, 0.5, [[1]]][rng.integers(8)]
        (directory / "model.json").write_text(json.dumps(metadata))
        with suppress(ActlineError):
            json.dumps(
                predict(
                    clip, model=directory, device="torch-cpu" if name == "scorer" else "cpu"
                ).to_dict(),
                allow_nan=False,
            )
            success_count += 1
    assert 0 < success_count < 40
