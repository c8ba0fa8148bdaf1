"""Trained recognisers against their targets, and the two papers' ablations.

python -m benchmarks.recognizers probes|known|vjepa2|stills|mapformer DATA WORK
python -m benchmarks.recognizers mqtsformer|gestures|modules|mixers DATA WORK SEED...
"""

import csv
import json
import sys
import time
import timeit
from pathlib import Path

import numpy as np

import actline
from actline.encoders.siglip2 import SIGLIP2
from actline.parallel import get_core_count
from actline.runtime.sessions import open_session
from actline.training.marks.mark import MarkOptions
from actline.training.marks.read import read_marks
from actline.video.inputs import find_media
from benchmarks.common import (
    check_target,
    exit_with_status,
    measure_medians,
    print_seed_table,
    run_process,
)

_NO_MODULES = {"lfam": 0, "hspm": False, "tammqts": False}
_MODULES = {
    "host alone": _NO_MODULES,
    "LFAM": _NO_MODULES | {"lfam": 3},
    "HSPM": _NO_MODULES | {"hspm": True},
    "TAMMQTS": _NO_MODULES | {"tammqts": True},
    "all three": {"lfam": 3},
}
# With few updates, half the paper's depth and little regularization give the best accuracy.
_FROM_SCRATCH = {
    **{"method": "mapformer", "distilled_start": False, "side": 64, "depths": (1, 1, 3, 1)},
    **{"epochs": 10, "learning_rate": 5e-4, "min_area": 0.7, "drop_path": 0.0, "layer_scale": 1.0},
}
_MIXERS = {
    **{mixer: {"mixer": mixer} for mixer in ("parallel", "average", "max", "serial", "none")},
    "parallel, ordinary embeddings": {"embedding": "ordinary"},
    "ViT": {"mixer": "attention"},
}


def _train_model(source: Path, model: Path, *options: object) -> float:
    """Run `actline train recognizer`, and return its wall time in minutes."""
    run = run_process(
        "actline", "train", "recognizer", source, "--out", model, "--overwrite", "--json", *options
    )
    print(f"{model.name}: {run.seconds / 60:.1f} min, {run.lines[0]['validation']}", flush=True)
    return run.seconds / 60


def _evaluate_model(source: Path, model: Path) -> float:
    predictions_path = model.with_suffix(".jsonl")
    top1 = actline.evaluate(
        "recognizer", source, model=model, out=predictions_path, overwrite=True
    ).top1
    records = map(json.loads, predictions_path.read_text().splitlines())
    unknown = np.mean([not record["known"] for record in records])
    print(f"{model.name}: top-1 {top1:.3f}, unknown {unknown:.3f}", flush=True)
    return top1


def measure_probes(data: Path, work_dir: Path) -> None:
    for name, minimum in (("ucf101", 0.96), ("arid", 0.45), ("kth", 0.97), ("jhmdb", 0.78)):
        _train_model(
            data / name / "train", work_dir / name, "--method", "probe", "--encoder", "xclip"
        )
        check_target(
            f"{name}, top-1",
            _evaluate_model(data / name / "test", work_dir / name),
            minimum=minimum,
        )


def measure_known(data: Path, work_dir: Path) -> None:
    """Count the out-of-distribution segments that probes with one temporal view label."""
    foreign = data / "films/sintel_trailer.mp4", data / "shots/climate.mp4"
    for name in ("ucf101", "kth", "arid", "jhmdb"):
        model, options = work_dir / f"{name}-known", {"method": "probe", "temporal_views": 1}
        actline.train("recognizer", data / name / "train", out=model, overwrite=True, **options)
        _evaluate_model(data / name / "test", model)
        is_known = [
            s.known for timeline in actline.analyze(foreign, model=model) for s in timeline.segments
        ]
        print(
            f"{model.name}: names {sum(is_known)} of {len(is_known)} foreign segments", flush=True
        )


def measure_vjepa2(data: Path, work_dir: Path) -> None:
    for name, minimum in (("arid", 0.8), ("jhmdb", 0.85)):
        _train_model(
            data / name / "train", model := work_dir / f"{name}-vjepa2", "--encoder", "vjepa2"
        )
        check_target(
            f"{name}, top-1", _evaluate_model(data / name / "test", model), minimum=minimum
        )
    clips = find_media(data / "jhmdb/test")[::5]
    run = run_process("actline", "recognize", *clips, "--model", model, "--json", "--no-cache")
    check_target("seconds a clip", run.seconds / len(clips), maximum=0.3)


def measure_stills(data: Path, work_dir: Path) -> None:
    import torch
    from PIL import Image
    from transformers import SiglipImageProcessorPil, SiglipModel

    test = data / "stanford40/test"
    check_target("top-1 with text labels", actline.evaluate("recognizer", test).top1, minimum=0.865)
    actline.train("recognizer", data / "stanford40/train", out=work_dir / "stills", overwrite=True)
    print(
        "top-1 when trained:", actline.evaluate("recognizer", test, model=work_dir / "stills").top1
    )
    files, labels = find_media(test)[::3], ",".join(directory.name for directory in test.iterdir())
    (run,) = measure_medians(
        ("actline", "recognize", *files, "--labels", labels, "--json", "--no-cache"), repeats=1
    )
    model, processor = (
        SiglipModel.from_pretrained(SIGLIP2.weights.fetch()),
        SiglipImageProcessorPil(),
    )
    start = time.perf_counter()
    with torch.inference_mode():  # loaded already, in batches, and with no text to encode
        for offset in range(0, len(files), 8):
            images = [Image.open(file).convert("RGB") for file in files[offset : offset + 8]]
            model.get_image_features(**processor(images, return_tensors="pt"))
    peer_seconds = time.perf_counter() - start
    per_still = (seconds / len(files) for seconds in (run.seconds, peer_seconds))
    print("seconds a still: actline {:.3f}, transformers {:.3f}".format(*per_still))
    check_target("speed against transformers", peer_seconds / run.seconds, minimum=2)


def _compare_with_probe(training: Path, test: Path, work_dir: Path, seeds: tuple[int, ...]) -> None:
    """Compare MQTSformer with a probe, both on one temporal view and X-CLIP alone."""

    def measure_top1(options: dict, seed: int) -> float:
        model, start = work_dir / f"{options['method']}-{seed}", time.perf_counter()
        result = actline.train(
            "recognizer",
            training,
            out=model,
            overwrite=True,
            seed=seed,
            temporal_views=1,
            **options,
        )
        print(f"{model.name}: {(time.perf_counter() - start) / 60:.1f} min, {result.validation}")
        return _evaluate_model(test, model)

    rows = {
        "probe": {"method": "probe", "encoder": "xclip"},
        "MQTSformer": {"method": "mqtsformer"},
    }
    means = print_seed_table(rows, seeds, measure_top1)
    check_target("gain over the probe", means["MQTSformer"] - means["probe"], minimum=0.04)


def measure_mqtsformer(data: Path, work_dir: Path, *seeds: int) -> None:
    _compare_with_probe(data / "jhmdb/train", data / "jhmdb/test", work_dir / "jhmdb-gain", seeds)


def measure_gestures(data: Path, work_dir: Path, *seeds: int) -> None:
    """Suturing gestures as clips, with surgeons H and I unseen."""
    tables = {name: [("path", "start", "end", "label", "group")] for name in ("train", "test")}
    for recording in read_marks(data / "jigsaws/Suturing", MarkOptions()).recordings:
        path, surgeon = recording.example.media, recording.example.group
        rows = [(path, m.start, m.end, m.label, surgeon) for m in recording.steps]
        tables["test" if surgeon in "HI" else "train"] += rows
    work_dir.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        with (work_dir / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    _compare_with_probe(work_dir / "train.csv", work_dir / "test.csv", work_dir / "gestures", seeds)


def measure_modules(data: Path, work_dir: Path, *seeds: int) -> None:
    """Ablate MQTSformer. Keep the last epoch, since epoch 0 is the same in every row."""

    def measure_top1(options: dict, seed: int) -> float:
        model = work_dir / "modules"
        common = {"method": "mqtsformer", "epochs": 3, "keep_epoch": "last", "temporal_views": 1}
        actline.train(
            "recognizer",
            data / "jhmdb/train",
            out=model,
            overwrite=True,
            seed=seed,
            **common | options,
        )
        return _evaluate_model(data / "jhmdb/test", model)

    print_seed_table(_MODULES, seeds, measure_top1)


def measure_mapformer(data: Path, work_dir: Path) -> None:
    stanford, model = data / "stanford40", work_dir / "mapformer"
    check_target(
        "minutes", _train_model(stanford / "train", model, "--method", "mapformer"), maximum=15
    )
    check_target("top-1", _evaluate_model(stanford / "test", model), minimum=0.4)
    actline.export(model, out=work_dir / "mapformer.onnx", overwrite=True)
    session = open_session(work_dir / "mapformer.onnx", get_core_count())
    pixels = np.zeros((1, *session.get_inputs()[0].shape[1:]), np.uint8)
    seconds = timeit.timeit(lambda: session.run(None, {"pixels": pixels}), number=300)
    check_target("images a second, exported", 300 / seconds, minimum=100)


def measure_mixers(data: Path, work_dir: Path, *seeds: int) -> None:
    """MAPFormer's comparison, from random weights."""
    stanford = data / "stanford40"
    files = [file for split in ("train", "train_rest") for file in find_media(stanford / split)]
    work_dir.mkdir(parents=True, exist_ok=True)
    with (table := work_dir / "stills.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *((f, f.parent.name) for f in files)])

    def measure_top1(options: dict, seed: int) -> float:
        model = work_dir / "mixers"
        actline.train(
            "recognizer", table, out=model, overwrite=True, seed=seed, **_FROM_SCRATCH | options
        )
        return actline.evaluate("recognizer", stanford / "test", model=model).top1

    check_target(
        "the worst row", min(print_seed_table(_MIXERS, seeds, measure_top1).values()), minimum=0.125
    )


if __name__ == "__main__":
    globals()[f"measure_{sys.argv[1]}"](
        Path(sys.argv[2]).resolve(), Path(sys.argv[3]), *map(int, sys.argv[4:])
    )
    exit_with_status()
