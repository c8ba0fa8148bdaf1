"""Counting repetitions on QUVA, and on synthetic scenes made from held-out clips.

python -m benchmarks.repetitions quva|sets|disturbed|loops|speed DATA
"""

import csv
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import actline
from actline.video.inputs import find_media, open_video
from benchmarks.common import check_target, exit_with_status, measure_medians

_SCENE_COUNT = 200
# Each clip is followed by its last frame for 3 s, and plays three times.
_THREE_SETS = "tpad=stop_mode=clone:stop_duration=3,loop=2:32767"
_DISTURBANCES = {
    "flicker": "eq=brightness=0.02*sin(t*2*PI*5):eval=frame",
    "sway": "crop=iw-16:ih-16:8+7*sin(t*2*PI*0.7):8+5*cos(t*2*PI*0.7)",
    "repeated frames": "setpts=4*PTS,fps=30",
}


def read_quva_counts(data: Path) -> Counter[Path]:
    rows = csv.DictReader((data / "quva/cycle_ends.csv").read_text().splitlines())
    return Counter(data / "quva" / row["path"] for row in rows)


def filter_video(source: Path, filters: str, directory: str) -> Path:
    output = Path(directory, source.name)
    options = "-vf", f"scale=-2:240,{filters}", "-preset", "ultrafast", "-an", "-y"
    subprocess.run(["ffmpeg", "-v", "error", "-i", source, *options, output], check=True)
    return output


def count_repetitions(video: Path | np.ndarray) -> int:
    return actline.split(video, level="repetition").count


def compare_counts(counts: Sequence[int], targets: Sequence[int]) -> tuple[int, float]:
    """Return how many `counts` are within one of `targets`, and the mean relative error."""
    errors = np.abs(np.subtract(counts, targets))
    return int((errors <= 1).sum()), float(np.mean(errors / targets))


def measure_quva(data: Path) -> None:
    targets = read_quva_counts(data)
    near_count, error = compare_counts([*map(count_repetitions, targets)], [*targets.values()])
    check_target(f"of {len(targets)}, within one", near_count, minimum=22)
    check_target("mean relative error", error, maximum=0.13)


def measure_sets(data: Path) -> None:
    """Compare three sets of each clip with the clip's own count, and with its label."""
    targets, consistent_count, correct_count = read_quva_counts(data), 0, 0
    with tempfile.TemporaryDirectory() as directory:
        for clip, target in targets.items():
            sets = actline.split(
                filter_video(clip, _THREE_SETS, directory), level="repetition"
            ).sets
            counts = np.array([entry.count for entry in sets])
            consistent_count += len(sets) == 3 and max(abs(counts - count_repetitions(clip))) <= 1
            correct_count += len(sets) == 3 and max(abs(counts - target)) <= 1
    check_target("three sets, each within one of the clip's count", consistent_count, minimum=22)
    print(f"three sets, each within one of the label: {correct_count} of {len(targets)}")


def measure_disturbed(data: Path) -> None:
    targets = read_quva_counts(data)
    with tempfile.TemporaryDirectory() as directory:
        for name, filters in _DISTURBANCES.items():
            counts = [count_repetitions(filter_video(clip, filters, directory)) for clip in targets]
            near_count, error = compare_counts(counts, [*targets.values()])
            print(f"{name}: {near_count} of {len(targets)} within one, relative error {error:.3f}")


def measure_loops(data: Path) -> None:
    from recipes.repetition_scenes import read_clips, render_scene

    clips = [clip for clip in read_clips(data) if clip.is_validation]
    counts, targets = np.zeros((2, _SCENE_COUNT), int)
    for index in range(_SCENE_COUNT):
        frames, cycles = render_scene(np.random.default_rng((1, index)), clips, index % 5 > 0)
        counts[index], targets[index] = (
            count_repetitions(frames[..., None].repeat(3, 3)),
            len(cycles),
        )
    has_set = targets > 0
    near_count, error = compare_counts(counts[has_set], targets[has_set])
    print(f"of {has_set.sum()} sets, {near_count} within one; mean relative error {error:.3f}")
    print(f"of {(~has_set).sum()} scenes without one, {(counts[~has_set] == 0).sum()} count 0")
    videos = [video for name in ("falls", "shots", "films") for video in find_media(data / name)]
    zero_count = [*map(count_repetitions, videos)].count(0)
    print(f"of {len(videos)} falls, films and news clips, {zero_count} count 0")


def measure_speed(data: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        video = filter_video(data / "quva/064_front.mp4", "loop=32:32767", directory)
        (run,) = measure_medians(("actline", "split", video, "--level", "repetition", "--no-cache"))
        check_target("times real time", open_video(video).duration / run.seconds, minimum=100)
        print(f"peak memory: {run.megabytes:.0f} MB")


if __name__ == "__main__":
    benchmarks = measure_quva, measure_sets, measure_disturbed, measure_loops, measure_speed
    {f.__name__.removeprefix("measure_"): f for f in benchmarks}[sys.argv[1]](Path(sys.argv[2]))
    exit_with_status()
