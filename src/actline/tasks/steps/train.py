"""Fitting a step model to marked recordings."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import scipy  # Its modules load on first use, so other commands do not wait for them.
from numpy.typing import NDArray

from actline.encoders.dense_motion import FLOW, SAMPLE_RATE
from actline.models.feature_groups import Floats
from actline.runtime.cache import Arrays
from actline.tasks.steps.features import Samples, Vectorizer
from actline.tasks.steps.metrics import flatten_marks
from actline.tasks.steps.novelty import NoveltyDetector
from actline.tasks.steps.predict import PHASE_COUNT, StepModel, compute_kernel
from actline.tasks.viterbi import compute_duration_scores
from actline.training.marks.mark import NONE, Mark

DEFAULT_SLOPE = 6.0  # of the calibration, before any held-out step is seen
_RIDGE_PENALTY = 0.5
_REFERENCE_DURATION = 4.0  # seconds; the median step for which the context has a time scale of 1
_MIN_TIME_SCALE, _MAX_TIME_SCALE = 0.4, 2
# Training sees each shot at these time scales, and with this much flow removed, as noise does.
_AUGMENTATIONS = (1, 0.0), (0.7, 0.16), (1.4, 0.08)
_TRANSITION_PSEUDOCOUNT = 0.02
_MIN_STATE_LANDMARKS = 7


@dataclass(frozen=True)
class MarkedSamples:
    """A recording's samples, and its marks in seconds from the first sample."""

    samples: Samples
    marks: list[Mark]
    cuts: Sequence[int] = ()  # the index of the first sample of each shot but the first
    group: str = ""
    video_id: str = ""  # identifies the video when more of its marks are added
    start: float = 0.0  # the time of the first sample in that video

    def get_shot_slices(self) -> list[slice]:
        edges = sorted({0, *self.cuts, len(self.samples)})
        return [slice(start, stop) for start, stop in pairwise(edges)]


@dataclass(frozen=True)
class FitOptions:
    feature_set: str = "grid"
    encoder_weight: float = 2.0
    max_landmarks: int = 4000


def fit_step_model(
    recordings: Sequence[MarkedSamples],
    labels: Sequence[str],
    encoder: str | None,
    options: FitOptions,
) -> StepModel:
    durations = [m.end - m.start for r in recordings for m in r.marks if m.label in labels]
    median_duration = float(np.median(durations))
    time_scale = min(max(median_duration / _REFERENCE_DURATION, _MIN_TIME_SCALE), _MAX_TIME_SCALE)
    stride = min(max(round(median_duration * SAMPLE_RATE / 25), 1), 100)
    state_count = PHASE_COUNT * len(labels) + 1
    transition_counts, log_durations = np.zeros((state_count, state_count)), defaultdict(list)
    shots, shot_states = [], []
    for recording in recordings:
        states = np.full(len(recording.samples), -1)
        for start, stop, state, previous in _list_state_runs(recording, labels):
            states[start:stop] = state
            log_durations[state].append(math.log(max(stop - start, 1) / stride))
            if previous is not None:
                transition_counts[previous, state] += 1
        for rows in recording.get_shot_slices():
            if states[rows].max() >= 0:
                shots.append(recording.samples[rows])
                shot_states.append(states[rows])
    vectorizer = Vectorizer.fit(shots, options.feature_set, options.encoder_weight)
    landmarks, targets = _select_landmarks(shots, shot_states, vectorizer, time_scale, options)
    arrays = {
        **_fit_regression(landmarks, np.eye(state_count, dtype=np.float32)[targets]),
        "transitions": _fit_transitions(transition_counts),
        "durations": _fit_durations(log_durations, state_count),
    }
    novelty = NoveltyDetector.fit(shots, [(s >= 0) & (s < state_count - 1) for s in shot_states])
    return StepModel(
        labels, encoder, time_scale, stride, DEFAULT_SLOPE, vectorizer, novelty, arrays
    )


def _list_state_runs(
    recording: MarkedSamples, labels: Sequence[str]
) -> list[tuple[int, int, int, int | None]]:
    """Each run's start, stop and state, and the previous state unless a gap or a cut intervenes."""
    runs: list[tuple[int, int, int, int | None]] = []
    cuts = {index: cut for cut in recording.cuts for index in (cut - 1, cut + 1)}
    cuts |= {cut: cut for cut in recording.cuts}
    for mark, start, stop, is_adjacent in flatten_marks(recording.marks, len(recording.samples)):
        if stop - start > 2:  # Rounding must not leave a sample of the mark in another shot.
            start, stop = cuts.get(start, start), cuts.get(stop, stop)
        first_state = PHASE_COUNT * (
            len(labels) if mark.label == NONE else labels.index(mark.label)
        )
        edges = np.linspace(start, stop, 2 if mark.label == NONE else PHASE_COUNT + 1).round()
        previous = runs[-1][2] if runs and is_adjacent and start not in cuts else None
        for state, (run_start, run_stop) in enumerate(pairwise(map(int, edges)), first_state):
            runs.append((run_start, run_stop, state, previous))
            previous = state
    return runs


def _select_landmarks(
    shots: Sequence[Samples],
    shot_states: Sequence[NDArray[np.int64]],
    vectorizer: Vectorizer,
    time_scale: float,
    options: FitOptions,
) -> tuple[NDArray[np.float16], NDArray[np.int64]]:
    """The vectors and states of evenly spaced samples of each state, in each augmented copy."""
    states = np.concatenate(shot_states)
    sizes = np.bincount(states[states >= 0])
    budget = options.max_landmarks // len(_AUGMENTATIONS)
    fraction = min(0.5 if time_scale > 0.5 else 1, budget / sizes.sum())
    min_count = min(_MIN_STATE_LANDMARKS, budget // len(sizes) + 1)
    vectors, targets = [], []
    for copy_index, (scale, flow_loss) in enumerate(_AUGMENTATIONS):
        is_selected, offset = np.zeros(len(states), bool), 0
        phase = (copy_index + 0.5) / len(_AUGMENTATIONS)  # Each copy takes other samples.
        for state, size in enumerate(sizes.tolist()):
            count = max(round(fraction * size), min(size, min_count))
            positions = (np.arange(count) + phase) * size // max(count, 1)
            is_selected[np.flatnonzero(states == state)[positions.astype(int)]] = True
        # Centered features depend on the small motions that `flow_loss` would remove.
        copies = (_reduce_flow(s, flow_loss * (options.feature_set == "grid")) for s in shots)
        for block in (b for shot in copies for b in vectorizer.transform(shot, scale * time_scale)):
            vectors.append(block[is_selected[offset : offset + len(block)]].astype(np.float16))
            offset += len(block)
        targets.append(states[is_selected])
    return np.concatenate(vectors), np.concatenate(targets)


def _reduce_flow(shot: Samples, amount: float) -> Samples:
    reduced = shot.copy()
    reduced[:, FLOW] = (shot[:, FLOW] - amount).clip(0)
    return reduced


def _fit_regression(landmarks: NDArray[np.float16], targets: Floats) -> Arrays:
    vectors, priors = landmarks.astype(np.float32), targets.mean(0)
    gram = compute_kernel(vectors @ vectors.T)
    gram.flat[:: len(gram) + 1] += _RIDGE_PENALTY
    factor = scipy.linalg.cho_factor(gram.T, overwrite_a=True, check_finite=False)
    weights = scipy.linalg.cho_solve(factor, targets - priors, check_finite=False)
    return {"landmarks": landmarks, "weights": weights, "priors": priors}


def _fit_transitions(counts: Floats) -> Floats:
    """Log probabilities. Any step may follow any other, but its phases keep their order."""
    phases = np.arange(len(counts)) % PHASE_COUNT
    is_final = np.append(phases[:-1] == PHASE_COUNT - 1, True)
    is_allowed = np.outer(is_final, phases == 0) + np.eye(len(counts), k=1) * ~is_final[:, None]
    counts = counts + _TRANSITION_PSEUDOCOUNT * is_allowed
    np.fill_diagonal(counts, 1e-4 * counts.sum(1))  # for runs above the decoder's maximum duration
    log_probabilities = np.log(counts / counts.sum(1, keepdims=True) + 1e-30)
    log_probabilities[-1, -1] = 0
    return np.asarray(log_probabilities, np.float32)


def _fit_durations(log_durations: Mapping[int, list[float]], state_count: int) -> Floats:
    by_state = [log_durations.get(state) or [0.0] for state in range(state_count)]
    # The prior lets a duration vary by a factor of about 1.6.
    stds = [((np.var(logs) * len(logs) + 0.5) / (len(logs) + 2)) ** 0.5 for logs in by_state]
    scores = compute_duration_scores(np.array(list(map(np.mean, by_state))), np.array(stds))
    scores[:, -1] = np.minimum(np.arange(len(scores)) - 3, 0)  # Background has no typical duration.
    return np.asarray(scores, np.float32)
