"""Evaluation and cross-validation of a scorer."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from actline.errors import InputError, UsageError
from actline.exporters.figures import write_image
from actline.exporters.text import write_json_lines
from actline.files import PathLike
from actline.model_results import Evaluation
from actline.runtime.model_directory import ModelDirectory
from actline.tasks.scorer.data import Attempt, ScoreData, read_scores
from actline.tasks.scorer.features import trim_blank_frames
from actline.tasks.scorer.metrics import ScorePredictions, get_baseline_features
from actline.tasks.scorer.predict import Scorer
from actline.tasks.scorer.stage import AttemptFeatures
from actline.tasks.scorer.train import cross_validate_scorer, read_attempts
from actline.training.context import TrainingContext
from actline.training.plots import draw_scatter
from actline.training.splits import assign_folds

_DEFAULT_FOLDS = 5


def evaluate_scorer(
    context: TrainingContext,
    path: PathLike,
    out: Path | None,
    picture: Path | None,
    *,
    model: PathLike | None = None,
    folds: int | str | None = None,
    method: str | None = None,
    videos: PathLike | None = None,
    init: PathLike | None = None,
    **options: object,
) -> Evaluation:
    """Evaluate a scorer. See `actline.evaluate` for the parameters."""
    data = read_scores(path, videos)
    data = replace(data, attempts=context.prepare_examples(data.attempts))
    if model is None:
        predicted = _cross_validate(
            context, read_attempts(context, data, method or "saldl", init, options), folds
        )
    elif method or init or options:
        raise UsageError("`method`, `init` and training options cannot be used with `model`")
    else:
        predicted = _predict(context, data, Scorer(ModelDirectory.open(model), context.device))
    columns = predicted.scores, predicted.half_widths, predicted.folds
    rows = zip(predicted.data.attempts, *columns, strict=True)
    write_json_lines(
        out,
        (
            {"source": a.name, "score": s, "interval": [s - r, s + r], "truth": a.score, "fold": f}
            for a, s, r, f in rows
        ),
    )
    if picture:
        write_image(picture, draw_scatter(predicted.data.get_column("score"), *columns))
    metrics, baselines = predicted.compute_metrics("these videos")
    return Evaluation("scorer", len(predicted.scores), **metrics, baselines=baselines)


def _cross_validate(
    context: TrainingContext, attempts: AttemptFeatures, folds: int | str | None
) -> ScorePredictions:
    groups = attempts.get_groups()
    subsets = [attempt.subset or "" for attempt in attempts.data.attempts]
    if folds == "group" and groups == attempts.get_groups(False):
        raise UsageError("folds='group' requires a `group` column with at least two values")
    if folds is None and "test" in subsets:
        return cross_validate_scorer(context, attempts, np.array(subsets), ["test"])
    fold_ids = [attempt.fold for attempt in attempts.data.attempts]
    fold_count = len(set(fold_ids)) if any(fold_ids) else min(_DEFAULT_FOLDS, len(set(groups)))
    return cross_validate_scorer(
        context, attempts, assign_folds(groups, fold_ids, folds or fold_count, attempts.config.seed)
    )


def _predict(context: TrainingContext, data: ScoreData, scorer: Scorer) -> ScorePredictions:
    if scorer.needs_difficulty and np.isnan(data.get_column("difficulty")).any():
        raise InputError(data.path, "has no `difficulty` column, which this model requires")

    def predict_one(attempt: Attempt) -> tuple[Attempt, float, float, float]:
        video = trim_blank_frames(attempt.open()) if scorer.config.trim_blank else attempt.open()
        result = scorer.score(video, attempt.difficulty, context.cache)
        video.require_intact()
        return attempt, video.end - video.start, result.score, result.interval[1] - result.score

    test_set = [attempt for attempt in data.attempts if attempt.subset == "test"] or data.attempts
    attempts, seconds, scores, half_widths = zip(
        *context.read_all(data.path, test_set, predict_one), strict=True
    )
    data = replace(data, attempts=list(attempts))
    with scorer.directory.parse_metadata("scorer") as metadata:
        values = get_baseline_features(data, np.array(seconds))
        lines = metadata["baselines"].items()
        baselines = {name: np.polyval(line, values[name]) for name, line in lines if name in values}
    return ScorePredictions(
        data, np.full(len(scores), "all"), np.array(scores), np.array(half_widths), baselines
    )
