"""Training a scorer, and cross-validating that training."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from actline.encoders.registry import VIDEO_ENCODER, get_encoder, get_encoder_for_device
from actline.errors import InputError, UsageError
from actline.files import PathLike
from actline.models.config import ScorerConfig
from actline.models.feature_groups import Floats
from actline.runtime.state_dicts import get_trainable_state
from actline.tasks.scorer.alignment import fit_stage_template
from actline.tasks.scorer.config import (
    SCORER_PRESETS,
    ScorerTrainConfig,
    get_extra_encoders,
    get_scorer_sampler,
)
from actline.tasks.scorer.data import Attempt, ScoreData, read_scores
from actline.tasks.scorer.features import (
    ClipFeatures,
    build_alignment_sequences,
    extract_clip_features,
    pool_stages,
    trim_blank_frames,
)
from actline.tasks.scorer.fit_scale import MIN_ATTEMPTS, check_scores
from actline.tasks.scorer.metrics import (
    SUMMARY_METRICS,
    ScorePredictions,
    fit_line,
    get_baseline_features,
)
from actline.tasks.scorer.patches import fit_patch_filters, sample_patches
from actline.tasks.scorer.stage import AttemptFeatures, ScorerStage
from actline.training.config import choose_config
from actline.training.context import TrainingContext
from actline.training.examples import read_thumbnail_features
from actline.training.splits import assign_folds, iter_fold_splits
from actline.training.train_result import TrainResult, build_provenance
from actline.video.source import VideoSource

log = logging.getLogger("actline")

_MAX_FRAME_RATE = 15  # Above it, the backbone reads every second frame of each clip.
# Longer attempts are sampled too sparsely to align: on JIGSAWS, stages lower Spearman's rho.
_MAX_STAGED_SECONDS = 20
_MAX_PATCH_ATTEMPTS, _MAX_TEMPLATE_ATTEMPTS = 32, 400


def read_attempts(
    context: TrainingContext,
    data: ScoreData,
    method: str,
    init: PathLike | None,
    options: Mapping[str, object],
) -> AttemptFeatures:
    """Validate the options, and read the features of each usable attempt."""
    options = dict(options)
    if name := options.pop("encoder", None):
        encoder = get_encoder_for_device(str(name), context.device)
        options["extra_encoders"] = () if encoder == VIDEO_ENCODER else (encoder.name,)
    config = choose_config(ScorerTrainConfig, SCORER_PRESETS, method, options)
    if init and config.backbone != "i3d":
        raise UsageError(
            "init takes I3D's weights, for the methods saldl-jigsaws and saldl-mtl-aqa"
        )
    if config.backbone == "i3d" and not init:
        log.warning("I3D starts from random weights; --init FILE names its Kinetics weights.")
    check_scores(data)

    def open_attempt(attempt: Attempt) -> VideoSource:
        return trim_blank_frames(attempt.open()) if config.trim_blank else attempt.open()

    filters = None
    if config.backbone != "i3d":
        seconds, patches = _sample_attempts(context, data, open_attempt)
        config = config.override(_choose_sampling(config, float(np.median(seconds))) | options)
        filters = fit_patch_filters(patches) if config.stages else None

    def read(attempt: Attempt) -> tuple[Attempt, float, ClipFeatures]:
        video = open_attempt(attempt)
        if config.backbone == "i3d":
            thumbnails = read_thumbnail_features(video)
            features = ClipFeatures(thumbnails, thumbnails[:, :0], None)
        else:
            features = extract_clip_features(video, config, filters, context.device, context.cache)
        video.require_intact()
        parts = tuple(sorted(attempt.parts)) if config.sort_judges else attempt.parts
        return (
            replace(attempt, parts=parts if config.use_parts else ()),
            video.end - video.start,
            features,
        )

    attempts, seconds, clips = zip(*context.read_all(data.path, data.attempts, read), strict=True)
    data = replace(data, attempts=list(attempts), part_names=data.part_names * config.use_parts)
    arrays = {} if filters is None else {"filters": filters}
    if config.stages and config.align:
        rows = _select_sample_rows(data.attempts, _MAX_TEMPLATE_ATTEMPTS)
        sequences = build_alignment_sequences([clips[row].patches for row in rows])
        arrays["template"] = fit_stage_template(sequences, config.clips)
    features = np.stack([pool_stages(each, arrays.get("template")).joined for each in clips])
    return AttemptFeatures(
        data, np.array(seconds), features, config, Path(init) if init else None, arrays
    )


def _choose_sampling(config: ScorerConfig, seconds: float) -> dict[str, object]:
    """Return the defaults that suit attempts with a median duration of `seconds`."""
    frame_rate = config.clips * get_scorer_sampler(config).frames / seconds
    is_dense = frame_rate > _MAX_FRAME_RATE and not config.extra_encoders
    return {"stages": seconds <= _MAX_STAGED_SECONDS, "frame_stride": 2 if is_dense else 1}


def _select_sample_rows(attempts: Sequence[Attempt], max_count: int) -> list[int]:
    """Return evenly spaced rows outside the `test` subset, to fit unsupervised features on."""
    rows = [row for row, attempt in enumerate(attempts) if attempt.subset != "test"]
    rows = rows or list(range(len(attempts)))
    return rows[:: math.ceil(len(rows) / max_count)]


def _sample_attempts(
    context: TrainingContext, data: ScoreData, open_attempt: Callable[[Attempt], VideoSource]
) -> tuple[Sequence[float], Sequence[Floats]]:
    """Return the durations and some image patches of a few readable attempts."""

    def read(attempt: Attempt) -> tuple[float, Floats] | None:
        with suppress(InputError, av.FFmpegError):  # Reading the features reports the error.
            video = open_attempt(attempt)
            return video.end - video.start, sample_patches(video)
        return None

    rows = _select_sample_rows(data.attempts, _MAX_PATCH_ATTEMPTS)
    samples = [sample for row in rows if (sample := read(data.attempts[row]))]
    samples = samples or list(islice(filter(None, map(read, data.attempts)), _MAX_PATCH_ATTEMPTS))
    if not samples:
        context.read_all(data.path, data.attempts, lambda a: sample_patches(open_attempt(a)))
    return [seconds for seconds, _ in samples], [patches for _, patches in samples]


def train_scorer(
    context: TrainingContext,
    path: PathLike,
    *,
    method: str = "saldl",
    videos: PathLike | None = None,
    init: PathLike | None = None,
    **options: object,
) -> TrainResult:
    """The scorer's part of `actline.train`, which describes the parameters."""
    data = read_scores(path, videos)
    training_set = [attempt for attempt in data.attempts if attempt.subset != "test"]
    data = replace(data, attempts=context.prepare_examples(training_set))
    attempts = read_attempts(context, data, method, init, options)
    validation = _validate(context, attempts)
    stage = ScorerStage(attempts, attempts.get_groups(), context)
    calibration, scores = stage.train(), attempts.data.get_column("score")
    predictors = get_baseline_features(attempts.data, attempts.seconds)
    metadata = {
        "method": method,
        "labels": stage.scale.names,
        **attempts.config.build_metadata_entries(ScorerConfig),
        "options": asdict(stage.network.config),
        "scale": asdict(stage.scale),
        "calibration": asdict(calibration),
        "baselines": {name: fit_line(values, scores) for name, values in predictors.items()},
        "validation": validation | {"chosen": stage.metrics},
        **build_provenance(
            data.path,
            pretrained=None
            if stage.network.tower
            else get_encoder(attempts.config.backbone).weights,
            extras=[extra.weights for extra in get_extra_encoders(attempts.config)],
        ),
    }
    # The prefix separates the arrays that are not the network's.
    arrays = {f"known.{name}": array for name, array in attempts.arrays.items()}
    return TrainResult(
        metadata, arrays | stage.fit_known_range() | get_trainable_state(stage.network)
    )


def _validate(context: TrainingContext, attempts: AttemptFeatures) -> dict[str, Any]:
    """Nested cross-validation, since a model's held-out predictions select its settings."""
    groups, scores, config = (
        attempts.get_groups(),
        attempts.data.get_column("score"),
        attempts.config,
    )
    count = min(config.validation_folds, len(set(groups)))
    folds = assign_folds(groups, [], count, config.seed) if count > 2 else np.full(len(groups), "")
    training_scores = [scores[folds != fold] for fold in np.unique(folds)]
    if config.backbone == "i3d" or not all(
        len(part) >= MIN_ATTEMPTS and np.ptp(part) for part in training_scores
    ):
        reason = (
            "I3D is too slow to cross-validate"
            if config.backbone == "i3d"
            else "there are too few videos or groups"
        )
        log.warning(
            f"No figures are reported, as {reason}; `evaluate scorer --model` measures on others."
        )
        return {}
    held_out = "unseen videos" if groups == attempts.get_groups(False) else "unseen groups"
    metrics, baselines = cross_validate_scorer(context, attempts, folds).compute_metrics(held_out)
    context.curves.clear()
    summary = {name: metrics[name] for name in (*SUMMARY_METRICS, "coverage")} | {
        "count": len(scores)
    }
    return {held_out: summary} | {f"{name} alone": baseline for name, baseline in baselines.items()}


def cross_validate_scorer(
    context: TrainingContext,
    attempts: AttemptFeatures,
    folds: NDArray[np.str_],
    test_folds: Sequence[str] | None = None,
) -> ScorePredictions:
    """Train a model for each of `test_folds`, selecting its settings without that fold."""
    groups, targets = attempts.get_groups(), attempts.data.get_column("score")
    # Intervals must come from a validation like the test: of unseen groups only if that is.
    whole_groups = len(set(zip(groups, folds, strict=True))) == len(set(groups))
    predictors = get_baseline_features(attempts.data, attempts.seconds)
    scores, half_widths, *lines = np.zeros((2 + len(predictors), len(folds)))
    for training, held_out in iter_fold_splits(folds, test_folds):
        training_set = attempts.select_rows(training)
        stage = ScorerStage(training_set, training_set.get_groups(whole_groups), context)
        calibration = stage.train()
        features = stage.extract_features(attempts, held_out)
        distributions = stage.predict_distributions(features).mean(0)
        difficulty = attempts.data.get_column("difficulty")[held_out]
        scores[held_out] = stage.scale.compute_score(
            calibration.decode_positions(distributions), difficulty
        )
        half_widths[held_out] = calibration.compute_half_widths(
            stage.scale.compute_spread(distributions, difficulty)
        )
        for line, values in zip(lines, predictors.values(), strict=True):
            line[held_out] = np.polyval(
                fit_line(values[training], targets[training]), values[held_out]
            )
    rows = np.flatnonzero(np.isin(folds, test_folds or folds))
    baselines = {name: line[rows] for name, line in zip(predictors, lines, strict=True)}
    return ScorePredictions(
        attempts.data.select_rows(rows), folds[rows], scores[rows], half_widths[rows], baselines
    )
