"""`analyze` end to end, compared with PySceneDetect followed by X-CLIP in transformers.

python -m benchmarks.analyze_speed DATA WORK
"""

import sys
from pathlib import Path
from statistics import median

import actline
from benchmarks.common import (
    check_target,
    choose_target,
    exit_with_status,
    make_test_video,
    run_process,
)
from benchmarks.peers import TransformersXClip

ROUND_COUNT = 5  # after one to warm up


def main(data: Path, work_dir: Path) -> None:
    video = make_test_video(data, work_dir, 720)
    shots, peer, rounds = actline.split(video).segments, TransformersXClip(), []
    for _ in range(1 + ROUND_COUNT):  # A machine's speed drifts, so all three take turns.
        stats = run_process("actline", "analyze", video, "--json", "--no-cache")
        detect_run = run_process("scenedetect", "--quiet", "--input", video, "detect-adaptive")
        rounds.append((stats.seconds, detect_run.seconds, peer.time_video(video, shots)))
    seconds, detect_seconds, xclip_seconds = map(median, zip(*rounds[1:], strict=True))
    print(
        f"{len(shots)} shots: actline {seconds:.2f} s ({stats.megabytes:.0f} MB), "
        f"scenedetect {detect_seconds:.2f} s, transformers {xclip_seconds:.2f} s"
    )
    check_target(
        "against both peers",
        (detect_seconds + xclip_seconds) / seconds,
        minimum=choose_target(3.5, 2.6),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
    exit_with_status()
