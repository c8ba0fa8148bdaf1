"""Memory use on a large batch and a long video, and the overhead of Ray.

python -m benchmarks.archive clips|ray|hour DATA WORK
"""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from actline.video.inputs import find_media
from benchmarks.common import (
    BIN_DIRECTORY,
    ProcessStats,
    check_target,
    exit_with_status,
    make_test_video,
    run_process,
)


def _get_rss(pid: int) -> float:
    """Return the resident memory of process `pid` and its descendants, in MB."""
    with suppress(OSError):
        tasks = Path(f"/proc/{pid}/task").iterdir()
        children = [
            int(child) for task in tasks for child in (task / "children").read_text().split()
        ]
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / 2**20 + sum(map(_get_rss, children))
    return 0


def _sample_process(*arguments: object) -> list[tuple[float, float]]:
    """Run actline and return the time and memory use at each output line."""
    command = [BIN_DIRECTORY / "actline", *map(str, arguments), "--json", "--no-cache"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        samples = [(time.perf_counter(), _get_rss(process.pid)) for _ in process.stdout]
    assert not process.returncode
    return samples


def _link_clips(data: Path, directory: Path, count: int) -> Path:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    files = find_media(data / "arid")
    for index in range(count):
        (directory / f"{index}.mp4").symlink_to(files[index % len(files)].resolve())
    return directory


def measure_batch(data: Path, work_dir: Path) -> None:
    shutil.rmtree(work_dir / "archive", ignore_errors=True)
    samples = _sample_process(
        "analyze", _link_clips(data, work_dir / "clips", 2000), "--out", work_dir / "archive"
    )
    early, late = (max(mb for _, mb in part) for part in (samples[:300], samples[-300:]))
    print(f"{len(samples)} clips in {samples[-1][0] - samples[0][0]:.0f} s")
    check_target(
        f"peak memory of the last 300, {late:.0f} MB, over the first's", late / early, maximum=1.1
    )


def measure_ray(data: Path, work_dir: Path) -> None:
    directory, rates = _link_clips(data, work_dir / "clips", 220), []
    for options in ((), ("--ray", "local")):
        samples = _sample_process("recognize", directory, *options)[20:]
        rates.append((len(samples) - 1) / (samples[-1][0] - samples[0][0]))
    check_target(
        f"Ray's {rates[1]:.1f} clips a second over {rates[0]:.1f}", rates[1] / rates[0], minimum=0.8
    )


def measure_long_video(data: Path, work_dir: Path) -> None:
    def measure(command: str, minutes: int) -> ProcessStats:
        video = make_test_video(data, work_dir, 720, minutes)
        stats = run_process(
            "actline", command, video, "--json", "--no-cache", "--out", work_dir / "hour"
        )
        print(f"{command}, {minutes} min of 720p: {stats.seconds:.1f} s, {stats.megabytes:.0f} MB")
        return stats

    _, short, long = (measure("analyze", minutes) for minutes in (1, 6, 60))
    check_target("time for ten times the video", long.seconds / short.seconds, maximum=11)
    check_target("memory for ten times the video", long.megabytes / short.megabytes, maximum=1.2)
    check_target("MB for an hour", long.megabytes, maximum=1000)
    check_target("MB for splitting an hour", measure("split", 60).megabytes, maximum=300)


if __name__ == "__main__":
    commands = {"clips": measure_batch, "ray": measure_ray, "hour": measure_long_video}
    commands[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
    exit_with_status()
