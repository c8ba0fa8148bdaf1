"""The scorer on JIGSAWS.

python -m benchmarks.scoring targets|speed|cues DATA WORK
"""

import json
import sys
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import actline
from actline.model_results import Evaluation
from actline.tasks.scorer.data import read_scores
from actline.tasks.scorer.linear_start import LinearModel
from actline.tasks.scorer.stage import AttemptFeatures
from actline.tasks.scorer.train import read_attempts
from actline.training.context import TrainingContext
from benchmarks.common import check_target, exit_with_status, run_process

_TASKS = "Knot_Tying", "Suturing"
_CUES = {
    "without either": {"flow": False},
    "with flow": {"flow": True},
    "with V-JEPA 2": {"flow": False, "encoder": "vjepa2"},
    "with both": {"flow": True, "encoder": "vjepa2"},
}


def evaluate_intervals(
    task: Path, work_dir: Path, **options: object
) -> tuple[Evaluation, np.ndarray]:
    """Return the evaluation, and each attempt's interval half-width and absolute error."""
    work_dir.mkdir(parents=True, exist_ok=True)
    result = actline.evaluate(
        "scorer", task, out=work_dir / "each.jsonl", overwrite=True, **options
    )
    records = map(json.loads, (work_dir / "each.jsonl").read_text().splitlines())
    pairs = [
        (record["interval"][1] - record["score"], abs(record["truth"] - record["score"]))
        for record in records
    ]
    return result, np.array(pairs)


def check_accuracy(data: Path, work_dir: Path) -> None:
    tasks = [data / "jigsaws" / name for name in _TASKS]
    for folds, metric, minimum in ((None, "spearman", 0.8), ("group", "spearman_pooled", 0.6)):
        results = []
        for task in tasks:
            result, pairs = evaluate_intervals(task, work_dir, folds=folds)
            print(task.name, folds, result.to_dict())
            widths = pairs[:, 0]
            print(f"  half widths {widths.min():.1f} to {widths.max():.1f}", spearmanr(pairs))
            results.append(result)
        check_target(
            f"folds {folds}, {metric}",
            np.mean([getattr(r, metric) for r in results]),
            minimum=minimum,
        )
        coverage = np.average([r.coverage for r in results], weights=[r.count for r in results])
        check_target("coverage", coverage, minimum=0.85, maximum=0.95)


def measure_speed(data: Path, work_dir: Path) -> None:
    tasks = [data / "jigsaws" / name for name in _TASKS]
    training = "actline", "train", "scorer", tasks[1], "--out", work_dir / "scorer", "--overwrite"
    check_target(
        "minutes from files", run_process(*training, "--no-cache").seconds / 60, maximum=10
    )
    check_target("minutes from cached features", run_process(*training).seconds / 60, maximum=1)


def compare_cues(data: Path, work_dir: Path) -> None:
    """Evaluate the linear model alone on random folds and unseen surgeons, not on MUSDL's folds."""
    for name, options in _CUES.items():
        correlations = []
        for task in _TASKS:
            with TrainingContext.open("cpu", True) as context:
                attempts = read_attempts(
                    context, read_scores(data / "jigsaws" / task, None), "saldl", None, options
                )
            correlations.append(_repeat_cross_validation(attempts))
        *repeats, unseen = np.mean(correlations, 0)
        print(f"| {name} | {np.mean(repeats):.3f} ± {np.std(repeats):.3f} | {unseen:.3f} |")
        print("  unseen surgeons by task:", [round(f[-1], 3) for f in correlations], flush=True)


def _repeat_cross_validation(attempts: AttemptFeatures) -> list[float]:
    """Return the mean Spearman of 20 random 4-fold splits, then that of unseen surgeons."""
    scores = attempts.data.get_column("score")
    model = LinearModel(attempts.features, attempts.config)

    def predict_held_out(folds: np.ndarray) -> np.ndarray:
        predicted = np.zeros(len(scores))
        for mask in (folds == fold for fold in np.unique(folds)):
            predicted[mask] = model.fit(scores[:, None], ~mask).predictions[mask, 0]
        return predicted

    correlations = []
    for seed in range(20):
        folds = np.random.default_rng(seed).permutation(len(scores)) % 4
        predicted = predict_held_out(folds)
        correlations.append(
            np.mean([spearmanr(predicted[folds == k], scores[folds == k])[0] for k in range(4)])
        )
    return [*correlations, spearmanr(predict_held_out(np.array(attempts.get_groups())), scores)[0]]


if __name__ == "__main__":
    commands = {"targets": check_accuracy, "speed": measure_speed}
    commands |= {"cues": compare_cues}
    commands[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
    exit_with_status()
