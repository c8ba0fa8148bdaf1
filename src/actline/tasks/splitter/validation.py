"""Splitter metrics on labelled sequences, and tuning of `blend` and `threshold`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress

import numpy as np

from actline.models.config import LevelConfig
from actline.models.feature_groups import Floats
from actline.results import Level
from actline.tasks.splitter import metrics
from actline.tasks.splitter.data import LabelledSequence
from actline.tasks.splitter.detector import get_shot_spans, group_events_by_shot
from actline.tasks.splitter.metrics import HitCounts
from actline.tasks.splitter.peaks import BoundaryEvidence, Peak, find_candidate_peaks
from actline.tasks.splitter.predict import Boundary, select_boundaries
from actline.training.splits import mask_half_of_groups

SHOT_TOLERANCE = 2  # frames
_THRESHOLDS = np.arange(0.1, 0.91, 0.05).round(2).tolist()


@dataclass(frozen=True)
class SplitterOutput:
    """A splitter's evidence and candidate peaks for one sequence."""

    sequence: LabelledSequence
    level: Level
    config: LevelConfig
    evidence: BoundaryEvidence
    peaks: list[Peak]

    @classmethod
    def from_evidence(
        cls,
        sequence: LabelledSequence,
        level: Level,
        config: LevelConfig,
        evidence: BoundaryEvidence,
    ) -> SplitterOutput:
        return cls(sequence, level, config, evidence, find_candidate_peaks(evidence, config))

    def with_config(self, **changes: float) -> SplitterOutput:
        return replace(self, config=replace(self.config, **changes))  # type: ignore[arg-type]

    def get_boundaries(self) -> list[Boundary]:
        """Return the boundaries that `Detector.detect` would."""
        sequence = self.sequence
        predicted = select_boundaries(
            self.peaks, self.level, self.config, sequence.times, sequence.contrast
        )
        if sequence.cuts is None:
            return predicted
        shots = get_shot_spans(sequence.cuts, 0, sequence.duration)
        return sorted(chain(sequence.cuts, *group_events_by_shot(predicted, shots)))

    def get_times(self) -> list[float]:
        return [boundary.time for boundary in self.get_boundaries()]

    def get_shot_scores(self) -> Floats:
        """Return the scene-start confidence of each shot after the first."""
        scores = (1 - self.config.blend) * self.evidence.scores.max(1)
        for peak in self.peaks:
            confidence = peak.get_confidence(self.config.blend)
            scores[peak.position] = max(scores[peak.position], confidence)
        return np.asarray(scores[1:])


@dataclass(frozen=True)
class BoundaryMetric:
    """A data set's rules for matching predicted and target boundaries."""

    level: Level
    tolerance: float  # seconds, for events
    benchmark: str | None = None

    def _get_tolerance(self, sequence: LabelledSequence) -> float:
        if self.level == "shot":
            return (SHOT_TOLERANCE + 0.4) * sequence.frame_seconds  # Labels are often rounded.
        if self.benchmark == "gebd":
            return metrics.RELATIVE_DISTANCES[0] * sequence.duration
        return 0.0 if self.level == "scene" else self.tolerance + 1e-6

    def count_hits(self, outputs: Sequence[SplitterOutput]) -> HitCounts:
        return metrics.sum_counts(
            metrics.count_hits(o.sequence.raters, o.get_times(), self._get_tolerance(o.sequence))
            for o in outputs
        )

    def compute_ap(self, outputs: Sequence[SplitterOutput]) -> float:
        labels: list[Floats] = []
        scores, target_count = [], 0
        for output in outputs:
            targets = output.sequence.raters[output.sequence.item.trusted_rater]
            target_count += len(targets)
            if self.level == "scene":
                labels.append(_get_end_flags(output.sequence, [first for first, _ in targets])[:-1])
                scores.append(output.get_shot_scores())
                continue
            predicted = output.with_config(threshold=0.0).get_boundaries()
            tolerance = self._get_tolerance(output.sequence)
            predicted.sort(key=lambda boundary: -boundary.confidence)
            labels.append(metrics.match_by_rank(targets, [b.time for b in predicted], tolerance))
            scores.append(np.array([boundary.confidence for boundary in predicted]))
        return metrics.compute_ap(np.concatenate(labels), np.concatenate(scores), target_count)

    def tune(
        self, outputs: Sequence[SplitterOutput], blends: Sequence[float]
    ) -> tuple[float, float]:
        """Return the (blend, threshold) that maximizes F1."""
        candidates = []
        for blend in blends:
            grid = ([o.with_config(blend=blend, threshold=t) for o in outputs] for t in _THRESHOLDS)
            f1 = np.pad([self.count_hits(outputs).f1 for outputs in grid], 1, mode="edge")
            # Smooth over adjacent thresholds, to avoid overfitting a small validation set.
            smoothed = np.convolve(f1, [0.25, 0.5, 0.25], "valid")
            best = np.flatnonzero(smoothed >= smoothed.max() - 1e-9)
            candidates.append((smoothed.max(), blend, _THRESHOLDS[best[len(best) // 2]]))
        return max(candidates, key=lambda candidate: candidate[0])[1:]

    def cross_tune(
        self, outputs: Sequence[SplitterOutput], blends: Sequence[float]
    ) -> list[SplitterOutput]:
        """Apply to each half of `outputs` (at least 2) the parameters tuned on the other half."""
        groups = [output.sequence.item.group for output in outputs]
        half = mask_half_of_groups(
            groups if len(set(groups)) > 1 else list(map(str, range(len(groups))))
        )
        tuned = []
        for mask in (half, ~half):
            blend, threshold = self.tune(list(compress(outputs, ~mask)), blends)
            held_out = compress(outputs, mask)
            tuned += [output.with_config(blend=blend, threshold=threshold) for output in held_out]
        return tuned

    def compute_metrics(self, outputs: Sequence[SplitterOutput]) -> dict[str, float]:
        counts = self.count_hits(outputs)
        scores = {"f1": counts.f1, "precision": counts.precision, "recall": counts.recall}
        scores["ap"] = self.compute_ap(outputs)
        pairs = [(output.sequence, output.get_times()) for output in outputs]
        if self.level == "scene":
            scores["miou"] = float(np.mean([_compute_scene_iou(*pair) for pair in pairs]))
        if self.benchmark == "gebd":
            by_distance = (
                metrics.sum_counts(
                    metrics.count_relative_hits(sequence.raters, times, sequence.duration, fraction)
                    for sequence, times in pairs
                )
                for fraction in metrics.RELATIVE_DISTANCES
            )
            scores["mean_f1"] = float(np.mean([counts.f1 for counts in by_distance]))
        if self.benchmark == "soccernet":
            targets = ([int(2 * time) for time, _ in o.sequence.raters[0]] for o in outputs)
            unfiltered = (o.with_config(threshold=0.0).get_boundaries() for o in outputs)
            detections = ([(int(2 * b.time), b.confidence) for b in half] for half in unfiltered)
            scores["map"] = metrics.compute_camera_map(zip(targets, detections, strict=True))
        return {name: round(value, 4) for name, value in scores.items()}


def _get_end_flags(sequence: LabelledSequence, starts: Sequence[float]) -> Floats:
    ends = np.zeros(len(sequence))
    ends[np.array(starts, int) - 1] = 1
    return ends


def _compute_scene_iou(sequence: LabelledSequence, predicted: Sequence[float]) -> float:
    assert sequence.item.shots is not None
    target = _get_end_flags(sequence, [first for first, _ in sequence.raters[0]])
    return metrics.compute_scene_iou(
        sequence.item.shots, target, _get_end_flags(sequence, predicted)
    )
