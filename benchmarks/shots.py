"""Shot accuracy compared with PySceneDetect and TransNetV2, and of each stage alone.

python -m benchmarks.shots DIRECTORY...

Each directory contains videos with NAME.json labels.
"""

import sys
from pathlib import Path

import actline
from actline.tasks.splitter.annotations import read_boundaries
from actline.tasks.splitter.metrics import count_hits, sum_counts
from benchmarks.common import check_target, exit_with_status
from benchmarks.peers import detect_with_scenedetect, detect_with_transnet


def print_metrics(name: str, metrics) -> float:
    print(
        f"  {name}: F1 {metrics.f1:.3f}, "
        f"precision {metrics.precision:.3f}, recall {metrics.recall:.3f}"
    )
    return metrics.f1


def main(directory: Path) -> None:
    items = read_boundaries(directory).items
    transition_count = sum(len(item.raters[0]) for item in items)
    print(f"{directory}: {len(items)} videos, {transition_count} transitions")
    peers = {}
    for name, detect in (
        ("PySceneDetect", detect_with_scenedetect),
        ("TransNetV2", detect_with_transnet),
    ):
        peers[name] = print_metrics(
            name, sum_counts(count_hits(i.raters, detect(i.media), 2) for i in items)
        )
    f1 = print_metrics("actline", actline.evaluate("splitter", directory))
    for stage, blend in (("scores", 0), ("proposals", 1)):
        print_metrics(f"  {stage} alone", actline.evaluate("splitter", directory, blend=blend))
    check_target("F1", f1, minimum=peers["TransNetV2"])


if __name__ == "__main__":
    for directory in sys.argv[1:]:
        main(Path(directory))
    exit_with_status()
