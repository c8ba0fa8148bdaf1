"""`recognize` beside X-CLIP in transformers.

python -m benchmarks.recognize speed|gpu|rounding|views DATA
"""

import sys
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np

import actline
from actline.encoders.text import normalize_label
from actline.parallel import get_core_count
from actline.tasks.labels import load_kinetics_labels
from actline.video.inputs import find_media
from benchmarks.common import (
    check_target,
    choose_target,
    exit_with_status,
    measure_medians,
    run_process,
)
from benchmarks.peers import TransformersXClip


def measure_speed(data: Path) -> None:
    clips, options = find_media(data / "kinetics")[::3], ("--json", "--no-cache")
    command = "actline", "recognize", *clips, *options
    single = "actline", "recognize", find_media(data / "ucf101/test")[0], *options
    single_run, help_run = measure_medians(single, ("actline", "--help"), repeats=9)
    peer, peer_seconds, round_count = TransformersXClip(), 0.0, 3
    totals = {"xclip-b32": 0.0, "the default": 0.0}
    run_process("actline", "analyze", clips[0], *options)  # It compiles both encoders.
    for index in range(round_count):  # A machine's speed drifts, so the peer runs in between.
        totals["xclip-b32"] += run_process(*command, "--model", "xclip-b32").seconds
        peer_seconds += sum(map(peer.time_video, clips[index::round_count]))
        totals["the default"] += run_process(*command).seconds
    targets = choose_target(6, 2.8), choose_target(5, 2.4)
    for (name, total), target in zip(totals.items(), targets, strict=True):
        seconds, peer_mean = total / round_count / len(clips), peer_seconds / len(clips)
        check_target(
            f"{name}, {seconds:.3f} s against {peer_mean:.3f} s for each of {len(clips)} clips",
            peer_mean / seconds,
            minimum=target,
        )
    check_target("seconds for one short clip", single_run.seconds, maximum=1)
    check_target("seconds for --help", help_run.seconds, maximum=0.3)


def measure_gpu_speed(data: Path) -> None:
    """Both have their models loaded and their worker processes started."""
    clips = list(islice(cycle(find_media(data / "kinetics")), 1000))
    targets, rates = [normalize_label(clip.parent.name) for clip in clips], {}
    for model in (None, "xclip-b32"):
        for _ in range(2):
            start = time.perf_counter()
            results = actline.recognize(clips, model=model, device="cuda", cache=False)
            print(f"{model or 'the default'}: {(seconds := time.perf_counter() - start):.1f} s")
        rates[model or "the default"] = len(clips) / seconds
        check_target("top-1", np.mean(np.array([r.actions[0].label for r in results]) == targets))
    peer_rate = len(clips) / TransformersXClip().time_on_gpu(clips, get_core_count())
    for name, rate in rates.items():
        check_target(
            f"{name}, {rate:.0f} clips a second against {peer_rate:.0f}",
            rate / peer_rate,
            minimum=2,
        )


def measure_rounding(data: Path) -> None:
    clips = find_media(data / "kinetics")
    targets = np.array([normalize_label(clip.parent.name) for clip in clips])
    cascade, rounded, exact = (
        np.array([r.actions[0].label for r in actline.recognize(clips, model="xclip-b32", **each)])
        for each in ({}, {"views": "1"}, {"precision": "float32"})
    )
    check_target("top-1 in float32", exact_top1 := np.mean(exact == targets))
    check_target(
        "top-1 in int8", rounded_top1 := np.mean(rounded == targets), minimum=exact_top1 - 0.01
    )
    check_target("same top label as float32", np.mean(rounded == exact), minimum=0.93)
    check_target("top-1 of the cascade", np.mean(cascade == targets), minimum=rounded_top1 - 0.01)


def measure_views(data: Path) -> None:
    options = {"model": "xclip-b32", "labels": load_kinetics_labels()}
    for views in ("1", "2", "4", "1x3"):
        result = actline.evaluate("recognizer", data / "kinetics", views=views, **options)
        print(f"| {views} | {result.top1:.3f} | {result.top5:.3f} |", flush=True)


if __name__ == "__main__":
    parts = {
        "speed": measure_speed,
        "gpu": measure_gpu_speed,
        "rounding": measure_rounding,
        "views": measure_views,
    }
    parts[sys.argv[1]](Path(sys.argv[2]))
    exit_with_status()
