"""Boundary metrics, each as its benchmark's evaluator defines it."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Interval = tuple[float, float]

RELATIVE_DISTANCES = tuple(round(0.05 * step, 2) for step in range(1, 11))


class HitCounts(NamedTuple):
    hits: int = 0
    targets: int = 0
    predictions: int = 0

    @property
    def precision(self) -> float:
        return self.hits / self.predictions if self.predictions else 0.0

    @property
    def recall(self) -> float:
        return self.hits / self.targets if self.targets else 1.0

    @property
    def f1(self) -> float:
        total = self.precision + self.recall
        return 2 * self.precision * self.recall / total if total else 0.0


def sum_counts(counts: Iterable[HitCounts]) -> HitCounts:
    return HitCounts(*map(sum, zip(*counts, strict=True)))


def match_nearest(
    targets: Sequence[Interval], predictions: ArrayLike, tolerance: float
) -> list[int]:
    """Greedily match each target to the nearest unused prediction. Return the matched indices."""
    unused = np.array(predictions, float)
    hits = []
    for first, last in targets if len(unused) else ():
        distances = np.maximum(first - unused, unused - last)
        nearest = int(distances.argmin())
        if distances[nearest] <= tolerance:
            hits.append(nearest)
            unused[nearest] = np.inf
    return hits


def match_by_rank(
    targets: Sequence[Interval], ranked: Sequence[float], tolerance: float
) -> NDArray[np.float64]:
    """Flag each prediction in `ranked` (best first) that matches a still unmatched target."""
    firsts, lasts = np.array(targets, float).reshape(-1, 2).T
    hits = np.zeros(len(ranked))
    for rank, time in enumerate(ranked if len(firsts) else ()):
        distances = np.maximum(firsts - time, time - lasts)
        if distances[nearest := distances.argmin()] <= tolerance:
            hits[rank], firsts[nearest] = 1, np.inf
    return hits


def count_hits(
    raters: Sequence[Sequence[Interval]], predictions: Sequence[float], tolerance: float
) -> HitCounts:
    """Return the counts for the rater with the highest F1, or for the first rater on a tie."""
    counts = [
        HitCounts(len(match_nearest(rater, predictions, tolerance)), len(rater), len(predictions))
        for rater in raters
    ]
    return max(counts, key=lambda hits: hits.f1)


def count_relative_hits(
    raters: Sequence[Sequence[Interval]],
    predictions: Sequence[float],
    duration: float,
    fraction: float,
) -> HitCounts:
    """Count hits for F1@rel.dis (Kinetics-GEBD, TAPOS) with tolerance `fraction * duration`."""
    return count_hits(raters, [t for t in predictions if 0 <= t <= duration], fraction * duration)


def compute_ap(labels: ArrayLike, scores: ArrayLike, target_count: int | None = None) -> float:
    """Return uninterpolated AP. `target_count` includes targets that were never proposed."""
    from sklearn.metrics import average_precision_score

    if not (hits := float(np.asarray(labels).sum())):
        return 0.0
    return float(average_precision_score(labels, scores)) * hits / (target_count or hits)


def compute_scene_iou(shots: ArrayLike, true_ends: ArrayLike, predicted_ends: ArrayLike) -> float:
    """Return MovieNet's Miou for one film. As in its evaluator, trailing shots are ignored."""
    frames = np.asarray(shots, float)
    ends = [np.flatnonzero(np.asarray(flags)) for flags in (true_ends, predicted_ends)]
    if not all(map(len, ends)):
        return 0.0
    (a0, a1), (b0, b1) = ((frames[np.append(0, e[:-1] + 1), 0], frames[e, 1]) for e in ends)
    intersection = (np.minimum.outer(a1, b1) - np.maximum.outer(a0, b0)).clip(0)
    iou = intersection / np.maximum(np.add.outer(a1 - a0, b1 - b0) - intersection, 1e-12)
    return float(iou.max(0).mean() + iou.max(1).mean()) / 2


def compute_camera_map(
    halves: Iterable[tuple[Sequence[int], Sequence[tuple[int, float]]]],
    fps: float = 2,
    suppress: bool = True,
) -> float:
    """Return SoccerNet-v2's mAP at 1 s. A half is (target frames, (frame, score) detections)."""
    radius, target_count = fps / 2, 0
    scored: list[tuple[float, bool]] = []
    for targets, detections in halves:
        kept: list[tuple[int, float]] = []
        for frame, score in sorted(detections, key=lambda d: (-d[1], d[0])):
            if not (suppress and any(best - radius <= frame < best + radius for best, _ in kept)):
                kept.append((frame, score))
        matched: set[int] = set()
        for target in sorted(targets):
            nearby = (i for i, (frame, _) in enumerate(kept) if abs(frame - target) <= radius)
            matched |= set(islice((i for i in nearby if i not in matched), 1))
        target_count += len(targets)
        scored += [(score, i in matched) for i, (_, score) in enumerate(kept)]
    scores, hits = np.array(scored).reshape(-1, 2).T
    above = scores >= np.linspace(0, 1, 200)[:, None]
    hit_counts = above @ hits
    precision, recall = hit_counts / np.maximum(above.sum(1), 1), hit_counts / max(target_count, 1)
    return float(np.mean([precision[recall >= r].max(initial=0) for r in np.arange(11) / 10]))
