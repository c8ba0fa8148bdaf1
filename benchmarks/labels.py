"""Which labels the default model shows, on clips that its fit did not use, and on `kinetics`.

python -m benchmarks.labels long|short|falls DATA
"""

import sys
from pathlib import Path

import numpy as np

import actline
from actline.encoders.text import normalize_label
from actline.video.inputs import find_media
from benchmarks.common import check_target, exit_with_status

UNRELATED_LABELS = "playing piano,swimming,cooking,knitting"
FALL_LABELS = "falling,walking,standing,sitting,exercising"


def classify_clips(paths: list[Path], model: actline.Recognizer) -> tuple[np.ndarray, np.ndarray]:
    """Whether each clip's best label is its directory's name, and whether it is shown."""
    results = actline.recognize(paths, model=model)
    predictions = np.array([normalize_label(result.actions[0].label) for result in results])
    targets = np.array([normalize_label(path.parent.name) for path in paths])
    return predictions == targets, np.array([result.known for result in results])


def list_classes(directory: Path) -> list[str]:
    return sorted(path.name for path in directory.iterdir())


def measure_long_lists(data: Path) -> None:
    ucf_labels = (data / "formats/ucf101/classInd.txt").read_text().split()[1::2]
    for name, labels, min_top1, max_wrong in (
        ("jhmdb/test", list_classes(data / "jhmdb/test"), 0.642, None),
        ("ucf101/test", ucf_labels, 0.759, 0.12),
        ("kinetics", None, 0.763, 0.10),
    ):
        correct, shown = classify_clips(find_media(data / name), actline.load_model(labels=labels))
        check_target(f"{name}, top-1", correct.mean(), minimum=min_top1)
        check_target(
            f"{name}, correct and shown", np.mean(correct & shown), minimum=max_wrong and 0.68
        )
        check_target(f"{name}, wrong and shown", np.mean(~correct & shown), maximum=max_wrong)


def measure_short_lists(data: Path) -> None:
    random, unrelated = np.random.default_rng(0), actline.load_model(labels=UNRELATED_LABELS)
    for name, list_count in (("jhmdb/test", 14), ("ucf101/test", 7), ("kth/test", 1)):
        paths, classes, hits = find_media(data / name), list_classes(data / name), []
        for index in range(list_count):
            labels = random.choice(classes, min(2 + index % 7, len(classes)), False).tolist()
            members = [path for path in paths if path.parent.name in labels]
            correct, shown = classify_clips(members, actline.load_model(labels=labels))
            hits += shown[correct].tolist()
        check_target(f"{name}, of {len(hits)} correct answers, shown", np.mean(hits), minimum=0.85)
        shown = classify_clips(paths, unrelated)[1]
        check_target(f"{name}, with a label from an unrelated list", shown.mean(), maximum=0.1)


def measure_falls(data: Path) -> None:
    paths = find_media(data / "falls")
    timelines = actline.analyze(paths, model=actline.load_model(labels=FALL_LABELS))
    has_alarm = np.array(["falling" in timeline.summary for timeline in timelines])
    has_fall = np.array(["_fall_" in path.name for path in paths])
    check_target(f"of {has_fall.sum()} falls, shown", (has_alarm & has_fall).sum(), minimum=12)
    check_target(
        f"of {(~has_fall).sum()} other takes, with an alarm", has_alarm[~has_fall].sum(), maximum=1
    )


if __name__ == "__main__":
    parts = {"long": measure_long_lists, "short": measure_short_lists, "falls": measure_falls}
    parts[sys.argv[1]](Path(sys.argv[2]))
    exit_with_status()
