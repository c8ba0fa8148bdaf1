"""Unsupervised division of attempts into corresponding stages, by dynamic time warping.

A template has one mean feature vector for each of S stages, which every attempt passes in order.
"""

import numpy as np

from actline.models.feature_groups import Floats

_ITERATION_COUNT = 5
_UPSAMPLING = 2  # The shortest stage is half a sample.


def compute_overlap_weights(edges: Floats, count: int) -> Floats:
    """Return weights [S, count] that average `count` equal intervals of [0, 1] between `edges`."""
    grid = np.linspace(0, 1, count + 1)
    overlaps = np.diff(edges[:, None].clip(grid[:-1], grid[1:]), axis=0)
    return np.asarray(overlaps / np.diff(edges)[:, None], np.float32)


def find_stage_edges(sequence: Floats, template: Floats) -> Floats:
    """Return the S + 1 edges in [0, 1] that best match `sequence` [T, D] to `template` [S, D]."""
    distances = (template**2).sum(1)[:, None] - 2 * template @ (sequence - sequence.mean(0)).T
    costs = np.pad(distances.repeat(_UPSAMPLING, 1).cumsum(1, dtype=float), ((0, 0), (1, 0)))
    # totals[t] is the least cost of the stages so far, if the last of them ends at t.
    totals: Floats = np.where(np.arange(costs.shape[1]) == 0, 0.0, np.inf)
    start_costs = []
    for cumulative in costs:
        start_costs.append(totals - cumulative)
        best_starts = np.minimum.accumulate(start_costs[-1])
        totals = cumulative + np.append(np.inf, best_starts[:-1])
    edges = [len(totals) - 1]
    for candidates in reversed(start_costs):
        edges.append(int(candidates[: edges[-1]].argmin()))
    return np.array(edges[::-1]) / edges[0]


def fit_stage_template(sequences: Floats, stage_count: int) -> Floats:
    """Alternate between aligning `sequences` [N, T, D] and averaging them, from equal stages."""
    centred = sequences - sequences.mean(1, keepdims=True)
    edges: list[Floats] = [np.linspace(0, 1, stage_count + 1)] * len(centred)
    for _ in range(_ITERATION_COUNT):
        stages = [
            compute_overlap_weights(each, len(sequence)) @ sequence
            for each, sequence in zip(edges, centred, strict=True)
        ]
        template = np.mean(stages, 0)
        edges = [find_stage_edges(sequence, template) for sequence in sequences]
    return np.asarray(template)
