"""Event boundaries: training on JIGSAWS, and the built-in model on real takes.

python -m benchmarks.events train DATA TASK SURGEONS    such as Suturing HI
python -m benchmarks.events built-in LABELS...          such as DATA/shopping/marks.csv
"""

import math
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import actline
from actline.tasks.splitter.annotations import read_boundaries
from actline.tasks.splitter.metrics import count_hits, sum_counts
from benchmarks.common import check_target, exit_with_status

_GRID_SECONDS = 4


def train_on_jigsaws(data: Path, task: str, test_surgeons: str) -> None:
    items = read_boundaries(data / "jigsaws" / task).items
    with tempfile.TemporaryDirectory() as work_dir:
        for name, is_test in (("train", False), ("test", True)):
            rows = [
                f"{item.media.resolve()},{time},{item.group}"
                for item in items
                if (item.group in test_surgeons) == is_test
                for time, _ in item.raters[0]
            ]
            Path(work_dir, f"{name}.csv").write_text("\n".join(["path,time,group", *rows]))
        start = time.process_time()
        trained = actline.train(
            "splitter", f"{work_dir}/train.csv", level="event", out=f"{work_dir}/model"
        )
        check_target("CPU minutes of training", (time.process_time() - start) / 60, maximum=5)
        print(f"validation: {trained.validation['event']}")
        result = actline.evaluate("splitter", f"{work_dir}/test.csv", model=f"{work_dir}/model")
    check_target(f"{task}, F1 within 0.5 s on surgeons {test_surgeons}", result.f1, minimum=0.45)


def compare_with_grid(labels: Path) -> None:
    """Compare the built-in model with evenly spaced boundaries, on at most four videos."""
    items = read_boundaries(labels).items
    counts = {"event model": [], "grid": []}
    for item in items[:: math.ceil(len(items) / 4)]:
        start, end = item.span or (0, None)
        segments = actline.split(item.media, level="event", start=start, end=end).segments
        predictions = {
            "event model": [segment.start - start for segment in segments[1:]],
            "grid": np.arange(_GRID_SECONDS, segments[-1].end - start, _GRID_SECONDS),
        }
        for name, times in predictions.items():
            counts[name].append(count_hits(item.raters, times, 1.0))
    for name, each in counts.items():
        total = sum_counts(each)
        print(f"{labels}, {name}: F1 within 1 s {total.f1:.3f}, precision {total.precision:.3f}")


if __name__ == "__main__":
    if sys.argv[1] == "train":
        train_on_jigsaws(Path(sys.argv[2]), *sys.argv[3:])
    else:
        for labels in sys.argv[2:]:
            compare_with_grid(Path(labels))
    exit_with_status()
