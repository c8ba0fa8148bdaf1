"""Inference of the score scale from the data: its bins, and the rule that combines the parts."""

from dataclasses import replace
from itertools import product

import numpy as np

from actline.errors import InputError
from actline.tasks.scorer.data import ScoreData
from actline.tasks.scorer.scale import TOTAL, DifficultyMode, FloatArray, ScoreRule, ScoreScale

MIN_ATTEMPTS = 8
_MAX_BINS, _PART_BINS = 101, 21
_MAX_RULE_ERROR = 0.2  # maximum error of a rule, in standard deviations of the scores


def check_scores(data: ScoreData) -> None:
    if (count := len(data.attempts)) < MIN_ATTEMPTS:
        raise InputError(
            data.path, f"has too few scored videos: {count}; the minimum is {MIN_ATTEMPTS}"
        )
    if np.ptp(scores := data.get_column("score")) == 0:
        raise InputError(data.path, f"has a constant score, {scores[0]:g}; scores must vary")


def fit_scale(data: ScoreData, bins: int | None) -> tuple[ScoreScale, FloatArray]:
    """Return the scale and the training targets [N, J]."""
    scores, difficulty, parts = (data.get_column(name) for name in ("score", "difficulty", "parts"))
    modes: list[DifficultyMode] = ["unused"]
    if not np.isnan(difficulty).any() and np.ptp(difficulty):
        modes += ["adds", "multiplies"] if difficulty.min() > 0 else ["adds"]

    def get_error(rule: ScoreRule, values: FloatArray) -> float:
        return float(np.abs(rule(values, difficulty) - scores).mean() / scores.std())

    rules = [
        _fit_rule(
            ScoreRule(trim, mode), parts, ScoreRule(0, mode).remove_difficulty(scores, difficulty)
        )
        for trim, mode in product(range(min(3, (parts.shape[1] + 1) // 2)), modes)
    ]
    names, limits = data.part_names, data.part_range
    rule = min(rules, key=lambda r: (round(get_error(r, parts), 3), r.gain != 1), default=None)
    if rule is None or get_error(rule, parts) > _MAX_RULE_ERROR:
        totals = {
            ScoreRule(0, mode): ScoreRule(0, mode).remove_difficulty(scores, difficulty)
            for mode in modes
        }
        rule = min(totals, key=lambda r: get_error(r, np.array([totals[r].mean()])))
        names, parts, limits = [*names, TOTAL], np.column_stack([parts, totals[rule]]), None
    low, high = limits or (parts.min(), parts.max())
    step = np.diff(np.unique(np.append(parts, (low, high)).round(6))).min(initial=high - low) or 1
    indices = (np.append(parts, high) - low) / step
    is_discrete = 0 < indices[-1] < _MAX_BINS and np.allclose(indices, indices.round(), atol=1e-3)
    if is_discrete and not bins:
        lows, highs, bins = [low] * len(names), [high] * len(names), round(indices[-1]) + 1
    else:
        lows, highs = list(parts.min(0)), list(parts.max(0) + (np.ptp(parts, 0) == 0))
        bins = bins or (_MAX_BINS if names[-1] == TOTAL else _PART_BINS)
    return ScoreScale(names, list(map(float, lows)), list(map(float, highs)), bins, rule), parts


def _fit_rule(rule: ScoreRule, parts: FloatArray, targets: FloatArray) -> ScoreRule:
    """Return `rule` if its sum matches most `targets` (allowing typos), else a linear fit."""
    sums = replace(rule, difficulty="unused")(parts, 1)
    if np.median(np.abs(sums - targets)) < 1e-6:
        return rule
    gain, offset = np.linalg.lstsq(np.column_stack([sums, np.ones(len(sums))]), targets)[0]
    return replace(rule, gain=float(gain), offset=float(offset))
