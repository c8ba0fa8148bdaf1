"""`split` end to end, compared with PySceneDetect, TransNetV2 and decoding alone.

python -m benchmarks.split_speed DATA WORK
"""

import sys
import time
from pathlib import Path

import actline
from actline.video.inputs import open_video
from benchmarks.common import (
    check_target,
    exit_with_status,
    make_test_video,
    measure_medians,
    run_process,
)


def main(data: Path, work_dir: Path) -> None:
    videos = {
        "720p": make_test_video(data, work_dir, 720),
        "1080p": make_test_video(data, work_dir, 1080),
        "10 s": data / "shots/bikes.mp4",
    }
    for name, video in videos.items():
        actline_run, peer_run = measure_medians(
            ("actline", "split", video, "--json", "--no-cache"),
            ("scenedetect", "--quiet", "--input", video, "detect-adaptive"),
        )
        actline.split(video, end=1, cache=False)
        start = time.perf_counter()
        actline.split(video, cache=False)
        api_seconds = time.perf_counter() - start
        sum(1 for _ in open_video(video).iter_low_res_batches(48, 36))
        decode_seconds = time.perf_counter() - start - api_seconds
        print(
            f"{name}: actline {actline_run.seconds:.2f} s ({actline_run.megabytes:.0f} MB), "
            f"from Python {api_seconds:.2f} s, "
            f"reading alone {decode_seconds:.2f} s, scenedetect {peer_run.seconds:.2f} s"
        )
        target = 1.1 if name == "10 s" else 2.6
        check_target(
            f"{name}, against scenedetect", peer_run.seconds / actline_run.seconds, minimum=target
        )
        if name == "720p":
            transnet = run_process("python", "-m", "benchmarks.peers", video).seconds
            check_target(
                f"{name}, against TransNetV2's {transnet:.1f} s",
                transnet / actline_run.seconds,
                minimum=8,
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
    exit_with_status()
