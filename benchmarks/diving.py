"""SALDL and Temporal Perceiver on UNLV-Dive, with default options and the 300/70 split.

python -m benchmarks.diving scores|ablations|speed|stages DATA WORK
"""

import csv
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import actline
from actline.tasks.scorer.data import read_scores
from actline.tasks.scorer.stage import ScorerStage
from actline.tasks.scorer.train import read_attempts
from actline.tasks.splitter.annotations import read_boundaries
from actline.tasks.splitter.metrics import RELATIVE_DISTANCES, count_hits, sum_counts
from actline.training.context import TrainingContext
from benchmarks.common import (
    check_target,
    exit_with_status,
    measure_medians,
    print_seed_table,
    run_process,
)
from benchmarks.scoring import evaluate_intervals

_TOLERANCE_SECONDS = 2.4 / 30  # two frames; the labels are rounded to milliseconds
_ABLATIONS = {
    "PNTA, Gaussian targets": {},
    "with Attention-Inc": {"branch_attention": True},
    "regression": {"regression": True},
    "no PNTA": {"attention": "none"},
    "one head": {"attention": "one"},
    "eight heads": {"attention": "many"},
    "t targets": {"shapes": "t"},
    "chi-squared targets": {"shapes": "chi2"},
}
# The network alone, since the linear start would mask the differences. Nothing is selected.
_ABLATION_OPTIONS = {
    **{"linear_start": False, "attention": "pnta", "shapes": "gaussian", "sigmas": 8, "members": 1},
    **{"epochs": 1, "min_steps": 100, "learning_rate": 0.01, "positions": True},
    **{"keep_epoch": "last", "decoding": "expectation"},
}


def write_score_table(data: Path, work_dir: Path, has_difficulty: bool) -> Path:
    """Write the scores without `start`, so that the clips keep their black padding."""
    columns = ["path", "score", "split", *["difficulty"] * has_difficulty]
    path = work_dir / f"{'with' if has_difficulty else 'without'}-difficulty.csv"
    with (data / "scores.csv").open() as source, path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(row | {"path": data / row["path"]} for row in csv.DictReader(source))
    return path


def check_scores(data: Path, work_dir: Path) -> None:
    for has_difficulty, min_validation, min_test in ((True, None, 0.9), (False, 0.82, 0.87)):
        table = write_score_table(data, work_dir, has_difficulty)
        model = work_dir / table.stem
        validation = actline.train("scorer", table, out=model, overwrite=True).validation
        print(table.stem, validation)
        spearman = validation["unseen videos"]["spearman_pooled"]
        check_target("Spearman, cross-validated", spearman, minimum=min_validation)
        result, pairs = evaluate_intervals(table, work_dir, model=model)
        print(result.to_dict())
        check_target("Spearman on the test dives", result.spearman, minimum=min_test)
        print(f"half widths {pairs[:, 0].min():.1f} to {pairs[:, 0].max():.1f}", spearmanr(pairs))


def run_ablations(data: Path, work_dir: Path) -> None:
    """Cross-validate on the training dives, without the difficulty."""
    scores = read_scores(write_score_table(data, work_dir, has_difficulty=False))
    scores = replace(scores, attempts=[a for a in scores.attempts if a.subset == "train"])
    with TrainingContext.open("cpu", True) as context:
        attempts = read_attempts(context, scores, "saldl", None, _ABLATION_OPTIONS)

        def measure_spearman(options: dict, seed: int) -> float:
            config = attempts.config.override(options | {"seed": seed})
            stage = ScorerStage(replace(attempts, config=config), attempts.get_groups(), context)
            stage.train()
            return spearmanr(stage.held_out_scores, scores.get_column("score")).statistic

        print_seed_table(_ABLATIONS, range(5), measure_spearman)


def measure_speed(data: Path, work_dir: Path) -> None:
    table, model = write_score_table(data, work_dir, has_difficulty=False), work_dir / "timed"
    options = "--out", model, "--overwrite", "--no-cache"
    seconds = run_process("actline", "train", "scorer", table, *options).seconds
    check_target("minutes of training", seconds / 60, maximum=12)
    (stats,) = measure_medians(
        ("actline", "score", data / "001.mp4", "--model", model, "--json", "--no-cache")
    )
    check_target("seconds to score a dive", stats.seconds, maximum=2)


def check_stages(data: Path, work_dir: Path) -> None:
    """Measure the four boundaries within each dive. An existing model in `work_dir` is reused."""
    table, model, out = data / "stages.csv", work_dir / "stages", work_dir / "each.jsonl"
    if not model.exists():
        print(actline.train("splitter", table, level="event", out=model).validation)
    items = read_boundaries(table).items
    test_items = [item for item in items if item.subset == "test"]

    def report_f1(name: str, predictions: list[list[float]], minimum: float | None = None) -> None:
        def compute_f1(seconds: float, fraction: float) -> float:
            return sum_counts(
                count_hits(item.raters, times, seconds + fraction * np.ptp(item.span))
                for item, times in zip(test_items, predictions, strict=True)
            ).f1

        check_target(f"{name}, F1 in 2 frames", compute_f1(_TOLERANCE_SECONDS, 0), minimum=minimum)
        relative = [compute_f1(0, fraction) for fraction in RELATIVE_DISTANCES]
        print(f"  at 5% of the duration {relative[0]:.3f}; from 5% to 50% {np.mean(relative):.3f}")

    # Each padded clip ends shortly after the entry, so times from its end vary least.
    offsets = [np.array(i.raters[0])[:, 0] - np.ptp(i.span) for i in items if i.subset == "train"]
    report_f1("mean stage times", [np.mean(offsets, 0) + np.ptp(i.span) for i in test_items])
    variants = {"default": {}, "coherence scores alone": {"blend": 0}, "proposals": {"blend": 1}}
    for name, options in variants.items():
        actline.evaluate("splitter", table, model=model, out=out, overwrite=True, **options)
        records = map(json.loads, out.read_text().splitlines())
        predictions = [[boundary["time"] for boundary in r["boundaries"]] for r in records]
        report_f1(name, predictions, None if options else 0.9)


if __name__ == "__main__":
    commands = {"scores": check_scores, "ablations": run_ablations}
    commands |= {"speed": measure_speed, "stages": check_stages}
    Path(sys.argv[3]).mkdir(parents=True, exist_ok=True)
    commands[sys.argv[1]](Path(sys.argv[2], "diving").resolve(), Path(sys.argv[3]))
    exit_with_status()
