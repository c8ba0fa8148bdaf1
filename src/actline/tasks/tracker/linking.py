"""Correcting the links between a shot's detections, with evidence from both directions in time.

A track is a chain of links. Between each two samples, every chain is cut, and the parts are paired
again by motion, size and appearance. This block coordinate ascent both joins broken tracks and
repairs identity switches.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from actline.tasks.tracker.association import MAX_STEP_SECONDS
from actline.tasks.tracker.sampling import TICK_RATE, Detections
from actline.tasks.tracker.tracks import compute_intersections

Indices = NDArray[np.intp]
Floats = NDArray[Any]

MAX_GAP_SECONDS = 5.0
_SWEEP_COUNT = 3
# Standard deviations of the centre's x, the top's y (feet are often hidden) and the log of the
# size. A size is a box's diagonal, lengths are in sizes, and times are in seconds.
_MEASUREMENT_NOISE = np.array([0.05, 0.05, 0.1])
_ACCELERATION_NOISE = np.array([0.3, 0.1, 0.05])
_INITIAL_SPEED = np.array([0.8, 0.3, 0.15])
_DEGREES_OF_FREEDOM = 8  # of Student's t, which tolerates truncated boxes
# Terms of a link's log odds.
_LINK_BIAS, _ONLINE_BONUS = 4.0, 0.5
_APPEARANCE_GAIN, _APPEARANCE_THRESHOLD = 15.0, 0.5
_APPEARANCE_DECAY = 0.9  # for each detection
# Conditions for a link across a sudden movement.
_MAX_SUDDEN_SECONDS, _MIN_OVERLAP, _MIN_AREA_RATIO = 1.05, 0.1, 0.25
_ISOLATION_MARGIN, _NEIGHBOUR_SCORE = 0.1, 0.7


class _Nodes:
    """The concatenated detections of a shot."""

    def __init__(self, samples: Sequence[Detections]) -> None:
        counts = [len(sample.boxes) for sample in samples]
        steps = np.diff([sample.time for sample in samples], prepend=samples[0].time)
        self.times = np.repeat(steps.clip(max=MAX_STEP_SECONDS).cumsum(), counts)
        self.groups = [np.arange(a, b) for a, b in pairwise(np.cumsum([0, *counts])) if a < b]
        self.boxes = np.concatenate([sample.boxes for sample in samples])
        x, y, width, height = np.concatenate([sample.stabilized_boxes for sample in samples]).T
        self.sizes = np.hypot(width, height)
        self.measurements = np.stack([x + width / 2, y, np.log(self.sizes)], 1)
        self.descriptors = np.concatenate([sample.descriptors for sample in samples])
        self.visibility = np.concatenate([_estimate_visibility(sample) for sample in samples])
        self.is_isolated = np.concatenate([_find_isolated_boxes(sample) for sample in samples])


class _Filter:
    """The state at each node, given its chain up to there in one `direction` of time.

    Each coordinate has a constant-velocity Kalman filter. `parents` is -1 where a chain begins.
    """

    def __init__(self, nodes: _Nodes, direction: int, parents: Indices) -> None:
        self.nodes, self.parents = nodes, parents
        self.times, self.groups = direction * nodes.times, nodes.groups[::direction]
        self.positions, self.velocities = np.zeros((2, len(parents), 3), np.float32)
        self.covariances = np.zeros((3, len(parents), 3), np.float32)  # position, cross, velocity
        self.appearances = np.zeros_like(nodes.descriptors)  # running means
        self.weights = np.zeros(len(parents), np.float32)  # of those means

    def update(self, indices: Indices) -> None:
        parents = self.parents[indices]
        is_linked = (parents >= 0)[:, None]
        measured, visibility = self.nodes.measurements[indices], self.nodes.visibility[indices]
        noise = (_MEASUREMENT_NOISE * (2 - visibility[:, None])) ** 2
        elapsed = is_linked * (self.times[indices] - self.times[parents])[:, None]
        pp, pv, vv = _predict_covariances(self.covariances[:, parents], elapsed)
        predicted = self.positions[parents] + self.velocities[parents] * elapsed
        gain, velocity_gain, residual = pp / (pp + noise), pv / (pp + noise), measured - predicted
        self.positions[indices] = np.where(is_linked, predicted + gain * residual, measured)
        self.velocities[indices] = is_linked * (self.velocities[parents] + velocity_gain * residual)
        self.covariances[:, indices] = np.where(
            is_linked,
            [pp * (1 - gain), pv * (1 - gain), vv - velocity_gain * pv],
            np.broadcast_arrays(noise, 0, _INITIAL_SPEED**2),
        )
        weight = visibility**2 + 0.02
        self.weights[indices] = (parents >= 0) * self.weights[parents] * _APPEARANCE_DECAY + weight
        rate = (weight / self.weights[indices])[:, None]
        mean = (1 - rate) * self.appearances[parents] + rate * self.nodes.descriptors[indices]
        self.appearances[indices] = mean.round()


def _estimate_visibility(sample: Detections) -> Floats:
    """From 0 to 1: each score, times the part of the box that no nearer box covers."""
    boxes = sample.boxes
    bottoms = boxes[:, 1] + boxes[:, 3]
    is_nearer = bottoms > bottoms[:, None] - 0.05 * boxes[:, 3:]
    np.fill_diagonal(is_nearer, False)
    covered = (compute_intersections(boxes, boxes) * is_nearer * sample.scores).max(1, initial=0)
    return np.asarray(sample.scores * (1 - covered / boxes[:, 2:].prod(1)).clip(0))


def _find_isolated_boxes(sample: Detections) -> NDArray[np.bool_]:
    """Whether each box has no confident neighbour that could be mistaken for it."""
    margins = _ISOLATION_MARGIN * sample.boxes[:, 2:].max(1, keepdims=True)
    is_near = compute_intersections(sample.boxes + margins * (-1, -1, 2, 2), sample.boxes) > 0
    np.fill_diagonal(is_near, False)
    return np.asarray(~(is_near & (sample.scores > _NEIGHBOUR_SCORE)).any(1))


def _predict_covariances(covariances: Floats, elapsed: Floats) -> tuple[Floats, Floats, Floats]:
    (pp, pv, vv), noise = covariances, _ACCELERATION_NOISE**2 * elapsed
    return (
        pp + elapsed * (2 * pv + elapsed * (vv + noise / 3)),
        pv + elapsed * (vv + noise / 2),
        vv + noise,
    )


def _score_motion(
    past: _Filter, ends: Indices, future: _Filter, starts: Indices, gaps: Floats
) -> Floats:
    """[ends, starts]: the log-likelihood that the positions and velocities of two chains agree."""
    sizes = np.sqrt(past.nodes.sizes[ends, None] * past.nodes.sizes[starts])
    elapsed, units = gaps[..., None], np.stack([sizes, sizes, np.ones_like(sizes)], -1)
    pp, pv, vv = _predict_covariances(past.covariances[:, ends, None], elapsed)
    # The other filter's time is reversed, and so is the sign of its velocity.
    future_pp, future_pv, future_vv = future.covariances[:, starts]
    pp, pv, vv = pp + future_pp, pv - future_pv, vv + future_vv
    velocities = past.velocities[ends, None]
    dp = (past.positions[ends, None] + velocities * elapsed - future.positions[starts]) / units
    dv = (velocities + future.velocities[starts]) / units
    determinant = pp * vv - pv**2
    distance = (vv * dp**2 - 2 * pv * dp * dv + pp * dv**2) / determinant
    log_density = -(_DEGREES_OF_FREEDOM / 2 + 1) * np.log1p(distance / _DEGREES_OF_FREEDOM)
    log_scale = 0.5 * np.log(determinant / (2 * _MEASUREMENT_NOISE * _INITIAL_SPEED) ** 2)
    return np.asarray((log_density - log_scale).sum(-1))


def _score_appearance(past: _Filter, ends: Indices, future: _Filter, starts: Indices) -> Floats:
    """[ends, starts]: log odds from the Hellinger distance, shrunk for short or hidden chains."""
    first, second = past.appearances[ends].astype("f"), future.appearances[starts].astype("f")
    norms = np.linalg.norm(first, axis=1)[:, None] * np.linalg.norm(second, axis=1)
    distances = np.sqrt((2 - 2 * first @ second.T / norms).clip(0))
    reliability = 1 / (1 + 1 / past.weights[ends, None] + 1 / future.weights[starts])
    return np.asarray(_APPEARANCE_GAIN * reliability * (_APPEARANCE_THRESHOLD - distances))


def _score_overlap(nodes: _Nodes, ends: Indices, starts: Indices, gaps: Floats) -> Floats:
    """[ends, starts], from 0 to 1: a lower bound for the score of a link.

    A fall defeats the other terms, but someone who is alone does not vanish where another appears.
    """
    first, second = nodes.boxes[ends], nodes.boxes[starts]
    areas = first[:, 2:].prod(1)[:, None], second[:, 2:].prod(1)
    overlaps = compute_intersections(first, second) / np.minimum(*areas)
    is_plausible = (
        (gaps <= _MAX_SUDDEN_SECONDS)
        & (overlaps > _MIN_OVERLAP)
        & (np.minimum(*areas) > _MIN_AREA_RATIO * np.maximum(*areas))
        & nodes.is_isolated[ends, None]
        & nodes.is_isolated[starts]
    )
    return np.asarray(is_plausible * overlaps / np.maximum(gaps * TICK_RATE / 2, 1))


def _sweep_links(past: _Filter, future: _Filter, online_ids: NDArray[np.int64]) -> None:
    """Pair the chains again after each sample, in the direction of `past`, and update `past`."""
    order = np.concatenate(past.groups)
    times, position = past.times[order], 0
    for group in past.groups:
        past.update(group)
        position += len(group)
        now = times[position - 1]
        low, high = np.searchsorted(times, [now - MAX_GAP_SECONDS, now + MAX_GAP_SECONDS], "right")
        ends, starts = order[low:position], order[position:high]
        ends = ends[(future.parents[ends] < 0) | (past.times[future.parents[ends]] > now)]
        starts = starts[(past.parents[starts] < 0) | (past.times[past.parents[starts]] <= now)]
        gaps = past.times[starts] - past.times[ends, None]
        scores = (
            _LINK_BIAS
            - np.log(gaps * TICK_RATE)
            + _ONLINE_BONUS * (online_ids[ends, None] == online_ids[starts])
            + _score_motion(past, ends, future, starts, gaps)
            + _score_appearance(past, ends, future, starts)
        )
        scores = np.maximum(scores, _score_overlap(past.nodes, ends, starts, gaps))
        scores *= gaps < MAX_GAP_SECONDS - 1e-6
        rows, columns = linear_sum_assignment(scores, maximize=True)
        is_link = scores[rows, columns] > 0
        sources, targets = ends[rows[is_link]], starts[columns[is_link]]
        future.parents[ends] = past.parents[starts] = -1
        future.parents[sources], past.parents[targets] = targets, sources


def link_detections(samples: Sequence[Detections], online_ids: NDArray[np.int64]) -> list[Indices]:
    """Return chains of indices into the concatenated detections, by their first detection.

    Detections with the same positive value in `online_ids` form the initial chains.
    """
    if not len(online_ids):
        return []
    nodes = _Nodes(samples)
    online_ids = np.where(online_ids > 0, online_ids, -np.arange(len(online_ids)))
    predecessors, successors = np.full((2, len(online_ids)), -1)
    order = np.argsort(online_ids, kind="stable")
    is_link = (np.diff(online_ids[order]) == 0) & (
        np.diff(nodes.times[order]) < MAX_GAP_SECONDS - 1e-6
    )
    sources, targets = order[:-1][is_link], order[1:][is_link]
    successors[sources], predecessors[targets] = targets, sources
    past, future = _Filter(nodes, 1, predecessors), _Filter(nodes, -1, successors)
    for group in future.groups:
        future.update(group)
    for _ in range(_SWEEP_COUNT):
        _sweep_links(past, future, online_ids)
        past, future = future, past
    chains = [[index] for index in np.flatnonzero(predecessors < 0)]
    for chain in chains:
        while (index := successors[chain[-1]]) >= 0:
            chain.append(index)
    return [np.array(chain) for chain in chains]
