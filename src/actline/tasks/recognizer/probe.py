"""The linear probe: ridge regression on each group of features, weighted on held-out recordings.

With few recordings, the background predicts the class only on the training clips. Held-out
recordings reveal that, and the appearance group, `look`, then gets no weight.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from sklearn.linear_model import ridge_regression

from actline.models.feature_groups import Floats, log_softmax
from actline.training.splits import Rows, Split

Linear = tuple[Floats, Floats]  # weight [classes, width] and bias [classes]

_PENALTIES = (10.0, 1.0, 0.1)  # Ties resolve to the first, which regularizes most.
_LABEL_GROUP = "names"
# A group that varies less, as motion does in still clips, holds only rounding errors.
_MIN_VARIANCE, _MIN_DEVIATION = 1e-8, 1e-6  # of its features, and of its scores


@dataclass(frozen=True)
class ProbeData:
    features: Mapping[str, Floats]  # [N, width] for each group
    class_ids: Rows
    label_embeddings: Floats | None  # [classes, D], applied to the first D of `look`

    def fit(self, group: str, rows: Rows, penalty: float) -> Linear:
        values = self.features["look" if group == _LABEL_GROUP else group][rows]
        class_ids = self.class_ids[rows]
        weights = _compute_balanced_weights(class_ids)
        centre = weights @ values
        variance = float(weights @ ((values - centre) ** 2).sum(1))
        if group == _LABEL_GROUP and self.label_embeddings is not None:
            weight = np.pad(
                self.label_embeddings,
                ((0, 0), (0, values.shape[1] - self.label_embeddings.shape[1])),
            )
        elif variance < _MIN_VARIANCE * (1 + centre @ centre):
            weight = np.zeros((self.class_ids.max() + 1, values.shape[1]), np.float32)
        else:
            alpha = penalty * variance / len(rows)
            targets = np.eye(self.class_ids.max() + 1)[class_ids]
            weight = ridge_regression(
                values - centre.astype(float),
                targets,
                alpha,
                sample_weight=weights,
                solver="cholesky",
            ).astype(np.float32)
        return weight, -weight @ centre

    def compute_held_out_scores(
        self, group: str, splits: Sequence[Split], penalty: float
    ) -> Floats:
        values, scores = self.features["look" if group == _LABEL_GROUP else group], []
        for training, validation in splits:
            weight, bias = self.fit(group, training, penalty)
            scores.append(values[validation] @ weight.T + bias)
        return np.concatenate(scores)


@dataclass(frozen=True)
class Probe:
    """The settings of a probe, by group of features."""

    penalties: dict[str, float]
    gains: dict[str, float]
    contributions: dict[str, float]  # fractions of the logits' standard deviation

    @classmethod
    def select(
        cls, data: ProbeData, splits: Sequence[Split], fold_mask: NDArray[np.bool_]
    ) -> tuple[Self, float]:
        """The best settings, and their top-1 cross-validated over the two sides of `fold_mask`."""
        rows = np.concatenate([validation for _, validation in splits])
        scores = {
            g: {p: data.compute_held_out_scores(g, splits, p) for p in _PENALTIES}
            for g in data.features
        }
        if data.label_embeddings is not None:
            scores[_LABEL_GROUP] = {0.0: data.compute_held_out_scores(_LABEL_GROUP, splits, 0.0)}
        class_ids, correct_count, all_rows = data.class_ids[rows], 0, np.ones(len(rows), bool)
        for test_mask in (fold_mask[rows], ~fold_mask[rows]):
            probe = cls._tune(scores, class_ids, all_rows if test_mask.all() else ~test_mask)
            logits = sum(gain * scores[g][probe.penalties[g]] for g, gain in probe.gains.items())
            correct_count += int(np.sum(np.argmax(logits, 1)[test_mask] == class_ids[test_mask]))
        return cls._tune(scores, class_ids, all_rows), float(correct_count / len(rows))

    @classmethod
    def _tune(
        cls, scores: Mapping[str, Mapping[float, Floats]], class_ids: Rows, rows: NDArray[np.bool_]
    ) -> Self:
        penalties = {}
        for group, candidates in scores.items():
            losses = {
                p: _fit_gains([values[rows]], class_ids[rows])[1]
                for p, values in candidates.items()
            }
            penalties[group] = min(losses, key=losses.__getitem__)
        selected = [scores[group][penalty][rows] for group, penalty in penalties.items()]
        gains, _ = _fit_gains(selected, class_ids[rows])
        deviations = gains * [values.std(1).mean() for values in selected] + 1e-12
        by_group = (
            dict(zip(scores, v.tolist(), strict=True))
            for v in (gains, (deviations / deviations.sum()).round(3))
        )
        return cls(penalties, *by_group)

    def fit_head(self, data: ProbeData, rows: Rows) -> Linear:
        """One linear layer over all groups of features, fitted on `rows`."""
        blocks, bias = {}, np.zeros(data.class_ids.max() + 1, np.float32)
        for group, gain in self.gains.items():
            weight, offset = data.fit(group, rows, self.penalties[group])
            blocks[group] = np.float32(gain) * weight
            bias += gain * offset
        blocks["look"] += blocks.pop(_LABEL_GROUP, 0)
        return np.concatenate(list(blocks.values()), axis=1), bias


def _compute_balanced_weights(class_ids: Rows) -> Floats:
    """Weights that sum to 1, with the same total for each class."""
    weights = 1 / np.bincount(class_ids)[class_ids]
    return np.asarray(weights / weights.sum(), np.float32)


def _fit_gains(scores: Sequence[Floats], class_ids: Rows) -> tuple[NDArray[np.float64], float]:
    """Positive gains that minimize the cross-entropy of the summed `scores`, and that loss."""
    deviations = np.array([values.std(1).mean() + 1e-9 for values in scores])
    stacked, weights = np.stack(scores, axis=2) / deviations, _compute_balanced_weights(class_ids)
    target_scores = stacked[np.arange(len(class_ids)), class_ids]

    def compute_loss(gains: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        log_probs = log_softmax(stacked @ gains)
        gradients = np.einsum("nc,nck->nk", np.exp(log_probs), stacked) - target_scores
        prior = 0.1 / min(len(class_ids), 300)  # Separable data would make the gains diverge.
        value = -weights @ log_probs[np.arange(len(class_ids)), class_ids] + prior * gains @ gains
        return float(value), weights @ gradients + 2 * prior * gains

    fitted = minimize(
        compute_loss, np.ones(len(scores)), jac=True, bounds=[(1e-3, None)] * len(scores)
    )
    return fitted.x / deviations * (deviations > _MIN_DEVIATION), float(fitted.fun)
