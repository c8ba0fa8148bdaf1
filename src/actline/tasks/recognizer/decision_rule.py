"""From encoders' logits to a ranking of labels, and the probability that one of them applies.

The labels compete with a background of built-in actions and scenes. A background entry that is a
near-synonym of a label counts for that label instead. `xp` is NumPy for prediction, and PyTorch in
`recipes/default_model.py`, which fits the weights.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from actline.models.feature_groups import Array

_ASSIGNMENT_SHARPNESS = 20  # with which a synonym of several labels goes to the closest


class RuleWeights(NamedTuple):
    """The defaults are where the fit starts. A novel text is not a class of Kinetics-400."""

    video: float = 1.0  # of the video encoder's log-probability
    video_novel: float = 0.0  # added to that for a novel text
    image: float = 0.3
    image_novel: float = 0.4
    novel_bias: float = 2.0
    scene_bias: float = 3.0
    synonym_cosine: float = 0.65  # at which half of a background entry's probability moves
    synonym_sharpness: float = 25.0
    synonym_weight: float = 0.7  # of the probability that moves
    floor: float = -6.0  # the score of "something that no text describes"
    slope: float = 1.0  # of the log-odds of the labels against the background
    intercept: float = 7.0
    length_penalty: float = 0.7  # for each unit of the log of the number of labels


class Vocabulary(NamedTuple):
    """V texts: the B of the background, and then any labels that are not among those."""

    label_rows: Array  # [N]
    is_novel: Array  # [V], 0 or 1
    is_scene: Array  # [V]
    is_competitor: Array  # [B]: 0 for a text that is itself a label
    similarities: Array  # [N, B]


def _log_softmax(xp: Any, logits: Array, count: int) -> Array:
    """Normalised over the first `count` of the last axis."""
    shifted = logits - xp.amax(logits[..., :count], -1)[..., None]
    return shifted - xp.log(xp.exp(shifted[..., :count]).sum(-1))[..., None]


def assign_synonyms(xp: Any, weights: RuleWeights, vocabulary: Vocabulary) -> Array:
    """[N, B]: the fraction of each background entry's probability that belongs to each label."""
    similarities = vocabulary.similarities
    excess = (similarities - weights.synonym_cosine) * weights.synonym_sharpness
    closeness = xp.exp(_ASSIGNMENT_SHARPNESS * similarities)
    return (1 + xp.tanh(excess / 2)) / 2 * closeness / closeness.sum(0) * vocabulary.is_competitor


def apply_rule(
    xp: Any,
    weights: RuleWeights,
    vocabulary: Vocabulary,
    synonyms: Array,
    logits_by_role: Mapping[str, Array],
) -> tuple[Array, Array]:
    """Logits [..., V] by the role of their encoder -> label logits [..., N] and presence."""
    count, is_novel = len(vocabulary.is_competitor), vocabulary.is_novel
    scores = weights.novel_bias * is_novel + weights.scene_bias * vocabulary.is_scene
    for role, logits in logits_by_role.items():
        gain = getattr(weights, role) + getattr(weights, f"{role}_novel") * is_novel
        scores = scores + gain * _log_softmax(xp, logits, count)
    odds = xp.exp(scores.clip(-60, 60))
    background = odds[..., :count]
    labels = odds[..., vocabulary.label_rows] + weights.synonym_weight * background @ synonyms.T
    rest = background @ (vocabulary.is_competitor - synonyms.sum(0)).clip(0) + math.e**weights.floor
    offset = weights.intercept - weights.length_penalty * math.log(len(synonyms))
    return xp.log(labels), weights.slope * (xp.log(labels.sum(-1)) - xp.log(rest)) + offset
