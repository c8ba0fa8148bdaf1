"""Ray on loopback only, with usage statistics and cloud metadata requests disabled."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE
from tempfile import TemporaryDirectory

import pytest

from actline.execution.ray_executor import build_private_environment
from videos import make_shot, write_video

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")


def find_processes(marker):
    """The command line of each process that has `marker` in its environment."""
    command_lines = {}
    for directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if marker.encode() in (directory / "environ").read_bytes():
                command_lines[int(directory.name)] = (directory / "cmdline").read_text()
    return command_lines


def get_parent_pid(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


@pytest.fixture
def two_nodes():
    # `ray start` refuses a second node while Ray is kept to loopback.
    script = (
        "import sys; from ray.cluster_utils import Cluster; cluster = Cluster()\n"
        "for _ in range(2):\n"
        "    cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=2**27)\n"
        "print(cluster.address, flush=True); sys.stdin.read(); cluster.shutdown()"
    )
    with TemporaryDirectory() as home:
        env, pipes = (
            build_private_environment(Path(home)),
            {"stdin": PIPE, "stdout": PIPE, "text": True},
        )
        with subprocess.Popen(
            [sys.executable, "-c", script], env=os.environ | env, **pipes
        ) as nodes:
            address = nodes.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address, env


@pytest.fixture
def clips():
    Path("clips").mkdir()
    for number in range(6):
        write_video(
            f"clips/{number}.mp4", [*make_shot(number, 100 + number), *make_shot(number + 9, 100)]
        )
    for number in range(6, 60):
        shutil.copy(f"clips/{number % 6}.mp4", f"clips/{number}.mp4")
    Path("clips/broken.mp4").write_text("no video")
    return ["split", "clips", "--json", "--no-cache"]


@pytest.mark.slow
def test_cluster_returns_each_result_once_after_worker_is_killed(clips, two_nodes, cli):
    (address, env), expected = two_nodes, cli(*clips, status=1).lines
    command = [sys.executable, "-m", "actline", *clips, "--ray", address]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | env, **pipes) as process:
        lines = [process.stdout.readline() for _ in range(8)]
        workers = [
            pid for pid, line in find_processes(env["HOME"]).items() if "execution.worker" in line
        ]
        actors = [get_parent_pid(pid) for pid in workers]
        assert len({get_parent_pid(pid) for pid in actors}) == 2  # one on each node
        os.kill(actors[0], signal.SIGKILL)
        lines += process.stdout.readlines()
        assert "A Ray worker was lost" in process.stderr.read()
    assert list(map(json.loads, lines)) == expected


def test_local_ray_matches_serial_results_and_leaves_no_process(clean_video, cli, tmp_path):
    arguments = "recognize", clean_video, clean_video, "--labels", "one,two", "--json", "--no-cache"
    marker = f"{tmp_path}-marker"
    assert cli(*arguments, "--ray", "local", env={"MARKER": marker}).lines == cli(*arguments).lines
    time.sleep(2)
    assert not find_processes(marker)
