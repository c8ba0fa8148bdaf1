import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

import actline
import videos
from actline.pipeline import train

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Two test processes share the cores.
# In a background job, child processes would inherit an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """A directory shared by all test processes, and with ACTLINE_TEST_CACHE by later runs."""
    if directory := os.environ.get("ACTLINE_TEST_CACHE"):
        return Path(directory)
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def cache_directory(tmp_path_factory, shared_directory):
    """A private cache directory, so that the graphs are compiled from the code under test."""
    directory = tmp_path_factory.mktemp("cache")
    for kind in ("graphs", "labels"):
        shared_cache = shared_directory / kind
        shared_cache.mkdir(parents=True, exist_ok=True)
        (directory / kind).symlink_to(shared_cache)
    os.environ["ACTLINE_CACHE"] = str(directory)
    return directory


@pytest.fixture(scope="session", autouse=True)
def compile_model():
    """Disables compilation after training, which few tests need, and yields the real function."""
    original = train.compile_model
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "compile_model", lambda *_: None)
        yield original


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def data_directory():
    if not os.environ.get("ACTLINE_TEST_DATA"):
        pytest.skip("set ACTLINE_TEST_DATA to run the tests on real data")
    return Path(os.environ["ACTLINE_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def clean_video(tmp_path_factory):
    path = tmp_path_factory.mktemp("videos") / "clean.mp4"
    return videos.write_video(
        path, videos.make_three_shots(), muxer_options={"movflags": "faststart"}
    )


@pytest.fixture
def truncated_video(clean_video, tmp_path):
    path = tmp_path / "truncated.mp4"
    path.write_bytes(clean_video.read_bytes()[: clean_video.stat().st_size * 6 // 10])
    return path


@pytest.fixture(scope="session")
def cli():
    def run_cli(*arguments, status=0, env=None):
        command = [sys.executable, "-m", "actline", *map(str, arguments)]
        process = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | (env or {})
        )
        assert "Traceback" not in process.stderr, process.stderr
        assert process.returncode == status, process.stderr
        if "--json" in arguments:
            process.lines = [json.loads(line) for line in process.stdout.splitlines()]
        return process

    return run_cli


@pytest.fixture(scope="session")
def actions(tmp_path_factory):
    """Two classes of five clips: an image that fades in, and the same image fading out."""
    directory = tmp_path_factory.mktemp("actions")
    for seed in range(5):
        for label, step in (("dawn", 1), ("dusk", -1)):
            (directory / label).mkdir(exist_ok=True)
            videos.write_video(
                directory / label / f"{'abcde'[seed]}.mp4", videos.make_fade_in(seed)[::step]
            )
    return directory


@pytest.fixture(scope="session")
def stills(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stills")
    for label in ("circle", "cross", "square", "stripes"):
        (directory / label).mkdir()
        for seed in range(4):
            videos.draw_shape(label, seed).save(directory / label / f"{'abcd'[seed]}.png")
    return directory


@pytest.fixture(scope="session")
def attempts(tmp_path_factory):
    """A score table for twelve pans in four groups. Slower pans have higher scores."""
    directory, rows = tmp_path_factory.mktemp("attempts"), ["path,score,item_pace,item_calm,group"]
    for index in range(12):
        speed = 1 + index % 5
        videos.write_video(directory / f"{index}.mp4", videos.make_pan(index, speed), rate=10)
        pace, calm = 6 - speed, 5 - speed // 2
        rows.append(f"{index}.mp4,{pace + calm},{pace},{calm},person {index % 4}")
    (directory / "scores.csv").write_text("\n".join(rows))
    return directory / "scores.csv"


@pytest.fixture(scope="session")
def trained_model(shared_directory, actions, stills, attempts):
    """A function that returns a small model by name, training it on first use."""
    short_run = {"epochs": 1, "batch_size": 2}
    episodes = {"epochs": 1, "episodes": 2, "validation_episodes": 2, "shot": 1, "queries": 1}
    recipes = {
        "probe": ("recognizer", actions, {}),
        "stills": ("recognizer", stills, {}),
        "mqtsformer": (
            "recognizer",
            actions,
            short_run
            | {"method": "mqtsformer", "added_layers": 1, "stored_views": 1, "temporal_views": 1},
        ),
        "mapformer": (
            "recognizer",
            stills,
            {"method": "mapformer", "side": 32, "depths": "1,1,1,1", "epochs": 4, "batch_size": 8},
        ),
        "resnet-matcher": (
            "matcher",
            stills,
            episodes
            | {"method": "trx-paper", "side": 32, "frames": 3, "width": 8, "accumulate": 1},
        ),
        "scorer": ("scorer", attempts, {"clips": 2, "epochs": 2}),
    }

    def get_model(name):
        with FileLock(shared_directory / f"{name}.lock"):
            if (path := shared_directory / name).exists():
                return path
            if name == "taught":
                actline.teach(actions, out=path)
            else:
                task, source, options = recipes[name]
                actline.train(task, source, out=path, **options)
        return path

    return get_model
