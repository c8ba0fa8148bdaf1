"""From the network's logits to cycles, and from cycles to sets."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy  # Its modules load on first use, so other commands do not wait for them.

from actline.models.feature_groups import Floats
from actline.models.repetition_config import PERIODS
from actline.tasks.viterbi import decode_states

MIN_SET_COUNT = 3
_MIN_REST_SECONDS, _MAX_PAUSE_SECONDS = 2.0, 10.0
_MIN_PAUSE_FRACTION = 0.25  # of the preceding cycle; a shorter gap is closed
_TRACKING_STRIDE = 4  # samples
# Chosen on the validation scenes of benchmarks/repetitions.py.
_PERIOD_CHANGE_COST, _DURATION_WEIGHT, _BOUNDARY_WEIGHT = 0.3, 20.0, 3.0
_MAX_ACTIVE_LOGIT = 2.0  # limits the reward for covering a partial cycle at the end of a set
_MAX_PEAK_GAIN = 4.0


class Cycle(NamedTuple):
    """One repetition, as a half-open range of samples."""

    start: int
    stop: int
    confidence: float


def _track_rate(active: Floats, period_logits: Floats) -> Floats:
    """Return cycles per sample. Viterbi decoding keeps a set from switching between harmonics."""
    log_probabilities, bins = scipy.special.log_softmax(period_logits, 1), np.arange(len(PERIODS))
    evidence = (scipy.special.expit(active)[:, None] * log_probabilities)[::_TRACKING_STRIDE]
    transitions = -_PERIOD_CHANGE_COST * np.abs(bins[:, None] - bins)
    runs = decode_states(evidence, transitions, np.zeros((1, len(bins))))
    track = np.repeat([state for *_, state in runs], _TRACKING_STRIDE)[: len(active), None]
    weights = scipy.special.softmax(np.where(np.abs(bins - track) <= 2, period_logits, -np.inf), 1)
    return np.asarray(weights @ (1 / PERIODS))


def _equalize_peaks(probabilities: Floats, phase: Floats) -> Floats:
    """Give similar peaks within a cycle of each other the same height.

    Far from the ends of a set, the network cannot tell the two turning points of a movement
    apart. With equal peaks, boundaries stay at the one from which the set started.
    """
    grid = np.arange(0, phase[-1] + 1, 1 / 64)
    values = np.interp(grid, phase, probabilities) + 1e-6
    peak, highest = (scipy.ndimage.maximum_filter1d(values, size) for size in (33, 129))
    return np.asarray(
        probabilities * np.interp(phase, grid, np.minimum(highest / peak, _MAX_PEAK_GAIN))
    )


def decode_cycles(active: Floats, boundary: Floats, period_logits: Floats) -> list[Cycle]:
    """Choose the best non-overlapping cycles of one shot by dynamic programming.

    A cycle scores for covering `active` samples, for lasting one period, and for starting and
    ending at a `boundary`. The arguments are the fields of `RepetitionLogits`.
    """
    rate = _track_rate(active, period_logits)
    phase, coverage = (
        np.cumulative_sum(values, include_initial=True)
        for values in (rate, rate * np.minimum(active, _MAX_ACTIVE_LOGIT))
    )
    peaks = _equalize_peaks(scipy.special.expit(np.append(boundary, boundary[-1])), phase)
    boundary_scores = _BOUNDARY_WEIGHT / 2 * (peaks - 0.25)
    # The candidates for the start of a cycle that stops at each sample
    lows, highs = np.searchsorted(phase, phase - 1.7), np.searchsorted(phase, phase - 0.55)
    best, starts = np.zeros(len(phase)), np.full(len(phase), -1)
    start_scores = boundary_scores - coverage
    for stop, low, high in zip(range(1, len(phase)), lows[1:], highs[1:], strict=True):
        best[stop] = best[stop - 1]
        if low < high:
            scores = (
                start_scores[low:high]
                - _DURATION_WEIGHT * np.log(phase[stop] - phase[low:high]) ** 2
            )
            index = scores.argmax()
            if (score := scores[index] + coverage[stop] + boundary_scores[stop]) > best[stop]:
                best[stop], starts[stop] = score, low + index
        start_scores[stop] += best[stop]
    cycles, stop, probabilities = list[Cycle](), len(active), scipy.special.expit(active)
    while stop:
        if (start := int(starts[stop])) < 0:
            stop -= 1
        else:
            cycles.append(Cycle(start, stop, float(probabilities[start:stop].mean())))
            stop = start
    return cycles[::-1]


def group_sets(cycles: list[Cycle], times: Floats) -> list[list[Cycle]]:
    """Group one shot's cycles into sets of at least `MIN_SET_COUNT`, and drop the others.

    A gap is a rest if it exceeds twice the median of the nearby gaps by `_MIN_REST_SECONDS`, so
    repetitions that all have pauses between them form one set. A rest ends a set only if there
    are enough cycles on both sides. `times` holds the start of each sample in seconds.
    """
    gaps = [times[after.start] - times[before.stop] for before, after in pairwise(cycles)]
    rests = [
        index + 1
        for index, gap in enumerate(gaps)
        if gap > _MAX_PAUSE_SECONDS
        or gap > _MIN_REST_SECONDS + 2 * np.median(gaps[max(index - 4, 0) : index + 5])
    ]
    sets = list[list[Cycle]]()
    for first, stop in pairwise([0, *rests, len(cycles)]):
        is_near = first > 0 and gaps[first - 1] <= _MAX_PAUSE_SECONDS
        if not is_near or min(len(sets[-1]), stop - first) >= MIN_SET_COUNT:
            sets.append([])
        sets[-1] += cycles[first:stop]
    return [_close_gaps(members) for members in sets if len(members) >= MIN_SET_COUNT]


def _close_gaps(cycles: list[Cycle]) -> list[Cycle]:
    closed = cycles[:1]
    for cycle in cycles[1:]:
        previous = closed[-1]
        if cycle.start - previous.stop < _MIN_PAUSE_FRACTION * (previous.stop - previous.start):
            middle = (previous.stop + cycle.start) // 2
            closed[-1], cycle = previous._replace(stop=middle), cycle._replace(start=middle)
        closed.append(cycle)
    return closed
