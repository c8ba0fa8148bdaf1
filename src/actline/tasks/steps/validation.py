"""Choosing a step model's features and calibration by cross-validation."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from actline.encoders.dense_motion import SAMPLE_RATE
from actline.tasks.steps.features import FEATURE_SETS
from actline.tasks.steps.metrics import TimelineCounts, compare_timelines, flatten_marks
from actline.tasks.steps.predict import Step, StepModel, calibrate_margins
from actline.tasks.steps.train import DEFAULT_SLOPE, FitOptions, MarkedSamples, fit_step_model
from actline.training.marks.mark import IGNORED, NONE, Mark

_FOLD_COUNT, _MIN_MARKS = 3, 6
_FOLD_LANDMARKS = 1500
_ENCODER_WEIGHTS = 2.0, 6.0
# Centered features are relative to their moving average, which erases the steps of a short shot.
_MIN_CENTERED_SAMPLES = 30 * SAMPLE_RATE
# Within one recording the subject's positions repeat, so validation overestimates the grid.
_SINGLE_RECORDING_BIAS = 0.04

Split = tuple[list[MarkedSamples], list[MarkedSamples]]  # for training, and held out


class Validation(NamedTuple):
    options: FitOptions
    counts: TimelineCounts
    calibration_slope: float


def train_step_model(
    recordings: Sequence[MarkedSamples], labels: Sequence[str], encoder: str | None
) -> tuple[StepModel, TimelineCounts | None]:
    """The model that validates best, and its held-out counts if there are enough marks."""
    if not (splits := _split_recordings(recordings)):
        return fit_step_model(recordings, labels, encoder, FitOptions()), None
    validations = [
        _validate_options(splits, labels, FitOptions(feature_set, weight))
        for feature_set in _list_feature_sets(recordings, labels)
        for weight in _ENCODER_WEIGHTS[: 2 if encoder else 1]
    ]
    penalties = {"grid": _SINGLE_RECORDING_BIAS if len(recordings) == 1 else 0}
    options, counts, slope = max(
        validations, key=lambda v: v.counts.frame_accuracy - penalties.get(v.options.feature_set, 0)
    )
    model = fit_step_model(recordings, labels, encoder, options)
    return replace(model, calibration_slope=slope), counts


def _list_feature_sets(recordings: Sequence[MarkedSamples], labels: Sequence[str]) -> list[str]:
    """Only the grid, unless the shots are long and the marks suffice for a comparison."""
    lengths = [rows.stop - rows.start for r in recordings for rows in r.get_shot_slices()]
    has_long_shots = np.average(lengths, weights=lengths) >= _MIN_CENTERED_SAMPLES
    has_enough_marks = _count_steps(recordings) >= _MIN_MARKS * len(labels)
    return list(FEATURE_SETS) if has_long_shots and has_enough_marks else ["grid"]


def _count_steps(recordings: Sequence[MarkedSamples]) -> int:
    return sum(mark.label not in (NONE, IGNORED) for r in recordings for mark in r.marks)


def _segment_recording(model: StepModel, recording: MarkedSamples) -> list[tuple[Mark, Step]]:
    """The known steps in every shot of `recording`, each also as a mark."""
    return [
        (Mark("", start / SAMPLE_RATE, stop / SAMPLE_RATE, model.labels[step.label_index]), step)
        for rows in recording.get_shot_slices()
        for step in model.segment_shot(recording.samples[rows])
        for start, stop in [(rows.start + step.start, rows.start + step.stop)]
        if step.known
    ]


def _split_recordings(recordings: Sequence[MarkedSamples]) -> list[Split]:
    """Hold out whole groups, or whole recordings, or thirds of a single recording."""
    if _count_steps(recordings) < _MIN_MARKS:
        return []
    splits: list[Split] = []
    if len(recordings) > 1:
        _, groups = np.unique([recording.group for recording in recordings], return_inverse=True)
        folds = (groups if groups.any() else np.arange(len(groups))) % _FOLD_COUNT
        for fold in np.unique(folds):
            training, held_out = (
                compress(recordings, mask) for mask in (folds != fold, folds == fold)
            )
            splits.append((list(training), list(held_out)))
    else:
        (recording,) = recordings
        for rows in np.array_split(range(len(recording.marks)), _FOLD_COUNT):
            marks = recording.marks[rows[0] : rows[-1] + 1]
            mask = Mark("", marks[0].start, max(mark.end for mark in marks), IGNORED)
            others = [*(mark for mark in recording.marks if mark not in marks), mask]
            splits.append(([replace(recording, marks=others)], [replace(recording, marks=marks)]))
    return [split for split in splits if any(map(has_steps, split[0]))]


def has_steps(recording: MarkedSamples) -> bool:
    """Whether any sample of `recording` lies within a step."""
    runs = flatten_marks(recording.marks, len(recording.samples))
    return any(mark.label != NONE for mark, *_ in runs)


def _validate_options(
    splits: Sequence[Split], labels: Sequence[str], options: FitOptions
) -> Validation:
    counts, outcomes = [], []
    for training, held_out in splits:
        model = fit_step_model(
            training, labels, None, replace(options, max_landmarks=_FOLD_LANDMARKS)
        )
        seen_labels = {mark.label for recording in training for mark in recording.marks} | {NONE}
        for recording in held_out:
            predictions = _segment_recording(model, recording)
            counts.append(compare_timelines([mark for mark, _ in predictions], recording.marks))
            for mark, step in predictions:
                middle = (mark.start + mark.end) / 2
                expected = {m.label for m in recording.marks if m.start <= middle < m.end}
                if expected and expected <= seen_labels - {IGNORED}:
                    outcomes.append((step.margin, mark.label in expected))
    return Validation(options, TimelineCounts.sum_counts(counts), _fit_slope(outcomes))


def _fit_slope(outcomes: Sequence[tuple[float, bool]]) -> float:
    """The most probable slope, given pairs of a margin and whether its label is correct."""
    margins, is_correct = np.reshape(outcomes, (-1, 2)).T
    log_ratios = np.linspace(-1, 1, 41)
    slopes = DEFAULT_SLOPE * np.exp(log_ratios)
    probabilities = calibrate_margins(margins, slopes[:, None])
    log_likelihoods = np.log(np.where(is_correct, probabilities, 1 - probabilities) + 1e-3).sum(1)
    return float(slopes[np.argmax(log_likelihoods - 4 * log_ratios**2)])
