"""A nearest-class-mean classifier on a second encoder, whose logits are added to a matcher's."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from actline.models.feature_groups import Floats, l2_normalize, log_softmax
from actline.tasks.prediction import sum_by_class

# (the matcher's scale, the prototypes' scale): their union, which wins ties, and each alone.
_CANDIDATES = (0.5, 8.0), (1.0, 0.0), (0.0, 8.0)
_LABEL_NOISE = 0.01  # bounds the influence of a mislabelled example


class Prototypes(NamedTuple):
    """A linear layer on the second encoder's clip features."""

    weight: Floats  # [C, E]
    bias: Floats  # [C]

    def compute_logits(self, clips: Floats) -> Floats:
        return np.asarray(clips @ self.weight.T + self.bias)


def fit_prototypes(clips: Floats, classes: NDArray[np.int64], scale: float = 1) -> Prototypes:
    """Logits are `scale` times the cosine to each class's mean, about the mean of all `clips`."""
    centre = clips.mean(0)
    radius = max(float(np.linalg.norm(clips - centre, axis=1).mean()), 1e-3)
    weight = l2_normalize(sum_by_class(clips - centre, classes), 1e-3) * np.float32(scale / radius)
    return Prototypes(weight, -weight @ centre)


def compute_held_out_logits(
    clips: Floats, classes: NDArray[np.int64], rows: NDArray[np.int64]
) -> Floats:
    """The unscaled logits [len(rows), C] of each of `rows`, from prototypes fitted without it."""
    logits = np.zeros((len(rows), classes.max() + 1), np.float32)
    for index, row in enumerate(rows):
        prototypes = fit_prototypes(np.delete(clips, row, 0), np.delete(classes, row))
        logits[index] = prototypes.compute_logits(clips[row])
    return logits


def select_scales(
    matcher_logits: Floats, prototype_logits: Floats, targets: NDArray[np.int64]
) -> tuple[float, float]:
    """The most likely candidate, given leave-one-out logits [S, C] and the true classes [S]."""

    def compute_log_likelihood(scales: tuple[float, float]) -> float:
        logits = scales[0] * matcher_logits + scales[1] * prototype_logits
        likelihoods = np.exp(log_softmax(logits))[np.arange(len(targets)), targets]
        return float(np.log(likelihoods + _LABEL_NOISE).sum())

    return max(_CANDIDATES, key=compute_log_likelihood)
