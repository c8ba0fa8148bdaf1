"""Linear initialization of the scorer: ridge regression with a weight per feature group and stage.

The weights maximize a Gaussian process's marginal likelihood, which needs no validation set; data
sets of a few dozen scores are too small for one.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize
from sklearn.utils.extmath import randomized_svd

from actline.models.feature_groups import Floats
from actline.tasks.scorer.config import (
    STAGE_GROUPS,
    FeatureGroup,
    ScorerTrainConfig,
    get_feature_widths,
)
from actline.tasks.scorer.scale import FloatArray

_MIXED_UNIT_GROUPS = ("duration", "motion")
# The median and the log standard deviation of each kernel weight's log-normal prior
_NARROW_PRIOR = 0.2, 0.6  # of the noise, and of the groups if there are no stages
_GROUP_PRIOR, _STAGE_PRIOR = (0.1, 1.5), (0.02, 1.5)
_BIAS_VARIANCE = 1e3  # leaves the intercept nearly unregularized
_MAX_KERNEL_ROWS = 400


class LinearStart(NamedTuple):
    """A regression on features minus `LinearModel.centre`."""

    weight: Floats  # [S, C, J]
    bias: FloatArray  # [J]
    predictions: FloatArray  # [N, J]; leave-one-out for the rows that were fitted
    group_weights: dict[str, float]  # normalized weight of each feature group and stage


class LinearModel:
    """Standardizes features [N, S, C] once, for regressions on several subsets of their rows."""

    def __init__(self, clips: Floats, config: ScorerTrainConfig) -> None:
        widths = get_feature_widths(config)
        self.centre = clips.mean(0, float).astype(np.float32)  # [S, C]
        if not config.stages:
            self.centre[:] = self.centre.mean(0)
        self._clips, self._means = clips - self.centre, (clips - self.centre).mean(1)
        group_ids = np.repeat(list(widths), list(widths.values()))
        columns = {
            name: group_ids == name
            for name in widths
            if name in config.cues or name not in get_args(FeatureGroup)
        }
        # Each kernel's squared feature scales: of the mean over stages, or of one stage.
        variances = self._means.var(0)
        self._group_scales = {
            name: mask / ((variances + 1e-5) * mask.sum())
            if name in _MIXED_UNIT_GROUPS
            else mask / (variances[mask].sum() + 1e-6)
            for name, mask in columns.items()
            if name not in STAGE_GROUPS
        }
        masks = [mask for name, mask in columns.items() if name in STAGE_GROUPS]
        self._stage_scales = np.zeros((len(self.centre) if masks else 0, len(group_ids)))
        for scales, variances in zip(self._stage_scales, self._clips.var(0), strict=False):
            for mask in masks:
                scales[mask] = 1 / (len(masks) * (variances[mask].sum() + 1e-6))

    def fit_projection(self, width: int) -> Floats:
        """Return [C, width]: the principal axes of all clips, with the groups weighted equally."""
        scales = np.sqrt(
            sum(self._group_scales.values()) + self._stage_scales.sum(0) / len(self.centre)
        ).astype(np.float32)
        rows = self._clips[:_MAX_KERNEL_ROWS].reshape(-1, len(scales)) * scales
        axes = randomized_svd(rows, width, n_iter=2, random_state=0)[2]
        return np.pad(scales[:, None] * axes.T, ((0, 0), (0, width - len(axes))))

    def fit(self, targets: FloatArray, mask: NDArray[np.bool_]) -> LinearStart:
        """Fit the regression to the rows of `targets` [N, J] in `mask`."""
        rows, group_count = np.flatnonzero(mask), len(self._group_scales)
        bias = targets[rows].mean(0)
        centred = targets - bias
        sample = np.random.default_rng(0).permutation(rows)[:_MAX_KERNEL_ROWS]
        kernels = self._compute_kernels(sample)
        priors = [_STAGE_PRIOR] * len(self._stage_scales)
        priors = [_GROUP_PRIOR if priors else _NARROW_PRIOR] * group_count + priors
        total = centred[sample].sum(1)
        *weights, noise = _fit_kernel_weights(
            np.stack([*kernels, np.eye(len(sample))]),
            total / (total.std() + 1e-9),
            np.array([*priors, _NARROW_PRIOR]),
        )
        kernel = sum(w * k for w, k in zip(weights, self._compute_kernels(rows), strict=True))
        inverse = np.linalg.inv(kernel + _BIAS_VARIANCE + noise * np.eye(len(rows)))
        duals = np.zeros_like(centred)
        duals[rows] = inverse @ centred[rows]

        # Convert the dual solution to weights on the features.
        stage_count = len(self.centre)
        scales = sum(w * s for w, s in zip(weights, self._group_scales.values(), strict=False))
        weight = np.zeros((*self.centre.shape, len(bias)), np.float32)
        weight += (scales * self._means).T @ duals / stage_count
        for stage, stage_weight in enumerate(weights[group_count:]):
            moments = self._clips[:, stage].T @ duals.astype(np.float32)
            weight[stage] += stage_weight * self._stage_scales[stage, :, None] * moments
        bias = bias + _BIAS_VARIANCE * duals.sum(0)
        predictions = np.tensordot(self._clips, weight, 2) + bias
        predictions[rows] = targets[rows] - duals[rows] / inverse.diagonal()[:, None]
        names = [*self._group_scales, *(f"stage {n + 1}" for n in range(stage_count))]
        fractions = {
            n: round(float(w / sum(weights)), 3) for n, w in zip(names, weights, strict=False)
        }
        return LinearStart(weight, bias, predictions, fractions)

    def _compute_kernels(self, rows: NDArray[np.int64]) -> Iterator[FloatArray]:
        groups = ((self._means[rows], scales) for scales in self._group_scales.values())
        stages = ((self._clips[rows, n], scales) for n, scales in enumerate(self._stage_scales))
        for features, scales in chain(groups, stages):
            is_used, gains = scales > 0, np.sqrt(scales, dtype=np.float32)
            scaled = features[:, is_used] * gains[is_used]
            yield (scaled @ scaled.T).astype(float)


def _fit_kernel_weights(kernels: FloatArray, scores: FloatArray, priors: FloatArray) -> FloatArray:
    log_medians, stds = np.log(priors[:, 0]), priors[:, 1]

    def compute_loss(log_weights: FloatArray) -> tuple[float, FloatArray]:
        factor = cho_factor(np.tensordot(np.exp(log_weights), kernels, 1) + 1)
        alpha, inverse = cho_solve(factor, scores), cho_solve(factor, np.eye(len(scores)))
        z_scores = (log_weights - log_medians) / stds
        value = scores @ alpha / 2 + np.log(factor[0].diagonal()).sum() + z_scores @ z_scores / 2
        gradient = np.exp(log_weights) * np.tensordot(kernels, inverse - np.outer(alpha, alpha)) / 2
        return value, gradient + z_scores / stds

    result = minimize(compute_loss, log_medians, jac=True, bounds=[(-7, 3)] * len(stds), tol=1e-5)
    return np.asarray(np.exp(result.x))
