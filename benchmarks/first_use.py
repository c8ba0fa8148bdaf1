"""First-run latency: compiling the default models, and loading a newly trained model.

python -m benchmarks.first_use DATA WORK

The pretrained weights must have been downloaded.
"""

import os
import shutil
import sys
from pathlib import Path

from benchmarks.common import check_target, exit_with_status, run_process


def main(data: Path, work_dir: Path) -> None:
    shutil.rmtree(cache := work_dir / "first-use", ignore_errors=True)
    os.environ["ACTLINE_CACHE"] = str(cache)
    clip = data / "shots/bikes.mp4"
    check_target(
        "seconds for the first analyze",
        run_process("actline", "analyze", clip, "--json").seconds,
        maximum=20,
    )
    size = sum(file.stat().st_size for file in cache.glob("graphs/*/*"))
    check_target("MB of compiled graphs", size / 1e6, maximum=400)
    model, options = cache / "model", ("--method", "mapformer", "--epochs", "0")
    run_process("actline", "train", "recognizer", data / "kth/train", "--out", model, *options)
    seconds = run_process("actline", "recognize", clip, "--model", model, "--json").seconds
    check_target("seconds for a trained network's first answer", seconds, maximum=2)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
    exit_with_status()
