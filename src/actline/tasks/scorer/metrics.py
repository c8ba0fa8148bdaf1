"""Correlation and error metrics for predicted scores."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import spearmanr

from actline.tasks.scorer.data import ScoreData
from actline.tasks.scorer.scale import FloatArray

log = logging.getLogger("actline")

SUMMARY_METRICS = ("spearman", "spearman_pooled", "mae")


def compute_spearman(predicted: ArrayLike, target: ArrayLike) -> float | None:
    """Return Spearman's rank correlation, or None if either input is constant."""
    if min(len(np.unique(predicted)), len(np.unique(target))) < 2:
        return None
    return float(spearmanr(predicted, target).statistic)


def average_correlations(correlations: Sequence[float]) -> float:
    return float(np.tanh(np.arctanh(np.clip(correlations, -0.9999, 0.9999)).mean()))


def compute_metrics(predicted: FloatArray, target: FloatArray, folds: ArrayLike) -> dict[str, Any]:
    by_fold = {
        str(fold): compute_spearman(predicted[folds == fold], target[folds == fold])
        for fold in np.unique(folds)
    }
    defined = [rho for rho in by_fold.values() if rho is not None]
    return {
        "spearman": _round_metric(np.mean(defined) if defined else None),
        "spearman_fisher_z": _round_metric(average_correlations(defined) if defined else None),
        "spearman_pooled": _round_metric(compute_spearman(predicted, target)),
        "spearman_by_fold": {fold: _round_metric(rho) for fold, rho in by_fold.items()},
        "mae": _round_metric(np.abs(predicted - target).mean()),
    }


def fit_line(values: FloatArray, scores: FloatArray) -> list[float]:
    """Fit the single-feature baseline and return [slope, intercept]."""
    slope = np.cov(values, scores, bias=True)[0, 1] / values.var() if np.ptp(values) > 1e-9 else 0.0
    return [float(slope), float(scores.mean() - slope * values.mean())]


def _round_metric(value: Any) -> float | None:
    return None if value is None else round(float(value), 4)


@dataclass(frozen=True)
class ScorePredictions:
    """Held-out predictions of a scorer and of the single-feature baselines."""

    data: ScoreData
    folds: NDArray[np.str_]
    scores: FloatArray
    half_widths: FloatArray
    baselines: dict[str, FloatArray]

    def compute_metrics(self, subset: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the model's and the baselines' metrics. Warn if a baseline is at least as good."""
        target = self.data.get_column("score")
        metrics = compute_metrics(self.scores, target, self.folds)
        metrics["coverage"] = _round_metric(np.mean(abs(self.scores - target) <= self.half_widths))
        baselines = {
            name: compute_metrics(scores, target, self.folds)
            for name, scores in self.baselines.items()
        }
        candidates = [
            (values["spearman_pooled"] or 0, f"{name} alone") for name, values in baselines.items()
        ]
        (best, name), rho = max([*candidates, (0.2, "chance")]), metrics["spearman_pooled"] or 0
        if rho <= best:
            suffix = "" if name == "chance" else f", against {best:.2f}"
            log.warning(
                f"On {subset} this model is no better than {name}: Spearman {rho:.2f}{suffix}."
            )
        return metrics, {
            name: {key: values[key] for key in SUMMARY_METRICS}
            for name, values in baselines.items()
        }


def get_baseline_features(data: ScoreData, seconds: FloatArray) -> dict[str, FloatArray]:
    columns = {"duration": np.log(seconds), "difficulty": data.get_column("difficulty")}
    return {name: values for name, values in columns.items() if not np.isnan(values).any()}
