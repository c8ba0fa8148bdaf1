"""A step model: kernel ridge regression on each sample, and a semi-Markov decoder over time.

Each step has three states, for its beginning, middle and end, so that it can follow itself. The
last state is the background, in which no step happens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import scipy  # Its modules load on first use, so other commands do not wait for them.

from actline.models.feature_groups import Floats
from actline.parallel import get_input_worker_count, map_concurrently
from actline.runtime.cache import Arrays
from actline.tasks.steps.features import Samples, Vectorizer
from actline.tasks.steps.novelty import NoveltyDetector
from actline.tasks.viterbi import decode_states

PHASE_COUNT = 3
DEFAULT_THRESHOLD = 0.2  # It is low because a wrong label scores no worse than a withheld one.
_KERNEL_GAMMA = 2.0
_CLASS_WEIGHT = 0.6  # of the whole step's score, in the score of each of its states
_SCORE_OFFSET, _PRIOR_EXPONENT = 0.05, 0.6
_CALIBRATION_INTERCEPT = -1.7  # the logit of a label that scores no more than its prior
_CHUNK_SIZE = 512  # rows of the kernel matrix in memory


class Step(NamedTuple):
    """A range of samples, with its best label as an index into the model's labels."""

    start: int
    stop: int
    label_index: int
    known: bool
    probability: float  # that the label is correct
    margin: float  # of the label's mean score over its prior; at most 0 for background
    scores: Floats  # each label's mean

    @property
    def confidence(self) -> float:
        """That of the boundary at its start."""
        return self.probability if self.known else 1 - self.probability


def compute_kernel(cosines: Floats) -> Floats:
    """The Gaussian kernel of unit vectors with these `cosines`."""
    return np.asarray(np.exp(_KERNEL_GAMMA * (cosines - 1)))


def calibrate_margins(margins: Floats | float, slope: Floats | float) -> Floats:
    """The probability that a label with each of the `margins` is correct."""
    return np.asarray(scipy.special.expit(_CALIBRATION_INTERCEPT + slope * margins))


def _sum_phases(values: Floats) -> Floats:
    """[..., states] -> [..., labels + 1]."""
    return np.add.reduceat(values, np.arange(0, values.shape[-1], PHASE_COUNT), axis=-1)


@dataclass(frozen=True)
class StepModel:
    labels: Sequence[str]
    encoder: str | None
    time_scale: float  # of the context, which follows the steps' median duration
    stride: int  # samples in each time step of the decoder
    calibration_slope: float
    vectorizer: Vectorizer
    novelty: NoveltyDetector
    arrays: Arrays  # landmarks, weights, priors, transitions and durations

    def segment_shot(
        self, shot: Samples, threshold: float | None = None, is_ongoing: bool = False
    ) -> list[Step]:
        """Steps that tile `shot`. Neighbours with a probability below `threshold` are merged.

        `is_ongoing` means that the shot continues after its last sample, as in a live stream.
        """
        threshold = DEFAULT_THRESHOLD if threshold is None else threshold
        state_scores, cosines = self._score_states(shot, is_ongoing)
        class_scores, priors = _sum_phases(state_scores), _sum_phases(self.arrays["priors"])
        inlier_probabilities = self.novelty.predict_inlier_probabilities(shot, cosines)
        steps = []
        for start, stop, index in self._decode_classes(state_scores, is_ongoing):
            scores = class_scores[start:stop].mean(0)
            margins = scores - priors
            if index == len(self.labels):
                index = int(scores[:-1].argmax())
                margins = np.minimum(margins - margins[-1], 0)
            probability = round(
                float(
                    calibrate_margins(margins[index], self.calibration_slope)
                    * np.median(inlier_probabilities[start:stop])
                ),
                6,
            )
            known, margin = probability >= threshold, float(margins[index])
            steps.append(Step(start, stop, index, known, probability, margin, scores[:-1]))
        merged: list[Step] = []
        for known, group in groupby(steps, lambda step: step.known):
            run = list(group)
            longest = max(run, key=lambda step: step.stop - step.start)
            merged += run if known else [longest._replace(start=run[0].start, stop=run[-1].stop)]
        return merged

    def _score_states(self, shot: Samples, is_ongoing: bool) -> tuple[Floats, Floats]:
        """Each sample's state scores, and its cosine to the nearest landmark."""
        landmarks, weights = self.arrays["landmarks"].astype(np.float32), self.arrays["weights"]

        def score_chunk(vectors: Floats) -> tuple[Floats, Floats]:
            cosines = vectors @ landmarks.T
            return compute_kernel(cosines) @ weights, cosines.max(1)

        chunks = (
            block[start : start + _CHUNK_SIZE]
            for block in self.vectorizer.transform(shot, self.time_scale, is_ongoing)
            for start in range(0, len(block), _CHUNK_SIZE)
        )
        scored = map_concurrently(score_chunk, chunks, get_input_worker_count())
        score_chunks, cosine_chunks = zip(*scored, strict=True)
        scores = np.concatenate(score_chunks) + self.arrays["priors"]
        scores[self.novelty.find_idle_samples(shot)] = np.eye(weights.shape[1])[-1]
        return scores, np.concatenate(cosine_chunks)

    def _decode_classes(self, state_scores: Floats, is_ongoing: bool) -> list[tuple[int, int, int]]:
        """The start, stop and class index of each step and of each stretch of background."""
        (sample_count, state_count), arrays = state_scores.shape, self.arrays
        class_scores = _sum_phases(state_scores).repeat(PHASE_COUNT, 1)[:, :state_count]
        log_scores = np.log((state_scores + _CLASS_WEIGHT * class_scores).clip(0) + _SCORE_OFFSET)
        log_scores -= _PRIOR_EXPONENT * np.log(arrays["priors"] + _SCORE_OFFSET)
        pooled = np.add.reduceat(log_scores, np.arange(0, sample_count, self.stride)) / self.stride
        runs = decode_states(pooled, arrays["transitions"], arrays["durations"], is_ongoing)
        # A run continues a step if it is the same phase of that step, or a later one.
        first_runs = runs[:1] + [
            run
            for (*_, previous), run in pairwise(runs)
            if previous // PHASE_COUNT != run[2] // PHASE_COUNT or run[2] < previous
        ]
        edges = [*(self.stride * run[0] for run in first_runs), sample_count]
        return [
            (start, stop, run[2] // PHASE_COUNT)
            for (start, stop), run in zip(pairwise(edges), first_runs, strict=True)
        ]
