"""A recogniser's prediction for a clip, and the interface of the heads that make it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from actline.encoders.extractor import Clip, ClipFeatures, FeatureExtractor, average_views
from actline.encoders.sampling import CENTRE, View
from actline.models.feature_groups import Floats, log_softmax

DEFAULT_THRESHOLD = 0.45


def compute_log_odds(probability: float) -> float:
    probability = min(max(probability, 1e-9), 1 - 1e-9)
    return float(np.log(probability / (1 - probability)))


@dataclass(frozen=True)
class Prediction:
    """A logit for each label, and `presence`, the log-odds that any of the labels applies."""

    logits: Floats
    presence: float
    threshold: float = DEFAULT_THRESHOLD
    calibration_scale: float = 1.0  # of the logits, if they are not calibrated themselves

    @property
    def probabilities(self) -> Floats:
        """Given that one of the labels applies."""
        return np.asarray(np.exp(log_softmax(self.logits)))

    @property
    def presence_probability(self) -> float:
        return float(np.exp(-np.logaddexp(0, -self.presence)))

    @property
    def label_probability(self) -> float:
        """That the best label is correct."""
        best = np.exp(log_softmax(self.calibration_scale * self.logits).max())
        return round(self.presence_probability * float(best), 6)

    @property
    def known(self) -> bool:
        return self.label_probability >= self.threshold

    @property
    def label_index(self) -> int | None:
        """The index of the best label, or None unless it is `known`."""
        return int(self.logits.argmax()) if self.known else None

    @property
    def margin(self) -> float:
        """The log-odds by which `label_probability` exceeds the threshold."""
        return compute_log_odds(self.label_probability + 1e-7) - compute_log_odds(self.threshold)

    @classmethod
    def average_logits(cls, predictions: Sequence[Self]) -> Self:
        """The mean logits, with the median presence."""
        logits = np.mean([each.logits for each in predictions], axis=0)
        presence = median(each.presence for each in predictions)  # `np.median` imports slowly.
        return replace(predictions[0], logits=logits, presence=presence)

    @classmethod
    def average_probabilities(cls, predictions: Sequence[Self]) -> Self:
        """As `mean`, but of the probabilities, as in multi-view testing."""
        each = log_softmax(np.stack([prediction.logits for prediction in predictions]))
        return replace(
            cls.average_logits(predictions), logits=np.logaddexp.reduce(each) - np.log(len(each))
        )


class KeyFrame(NamedTuple):
    """The frame that represents a window."""

    thumbnail: bytes  # JPEG
    embedding: Floats
    is_blank: bool


class ClassifierHead(ABC):
    """Predicts from the features of its `extractor`."""

    extractor: FeatureExtractor
    views: Sequence[View] = (CENTRE,)  # those that it was fitted with
    averages_features = False  # predict from the mean features of a span's views, not from each

    @abstractmethod
    def predict(self, features: ClipFeatures) -> Prediction: ...

    def predict_clips(self, clips: Sequence[Clip], view_count: int = 1) -> list[Prediction]:
        """Encode the clips, and predict for each group of `view_count` views."""
        features = self.extractor.encode_all(clips)
        spans = (features[row : row + view_count] for row in range(0, len(clips), view_count))
        if self.averages_features:
            return [self.predict(average_views(views)) for views in spans]
        return [Prediction.average_probabilities(list(map(self.predict, views))) for views in spans]


def sum_by_class(vectors: Floats, classes: NDArray[np.int64]) -> Floats:
    sums = np.zeros((classes.max() + 1, vectors.shape[1]), np.float32)
    np.add.at(sums, classes, vectors)
    return sums
