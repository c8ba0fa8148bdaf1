"""Frame accuracy, edit score and segmental F1, and detection metrics for each label."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from actline.encoders.dense_motion import SAMPLE_RATE
from actline.training.marks.mark import IGNORED, NONE, Mark

_MIN_IOU = 0.5


def flatten_marks(
    marks: Sequence[Mark], sample_count: int
) -> Iterator[tuple[Mark, int, int, bool]]:
    """Runs of samples: their mark, start, stop and whether they are adjacent to the previous run.

    Where marks overlap the shorter one wins, and one that is `IGNORED` masks all.
    """
    mark_indices, previous_stop = np.full(sample_count, -1), -SAMPLE_RATE
    order = sorted(
        range(len(marks)), key=lambda n: (marks[n].label == IGNORED, marks[n].start - marks[n].end)
    )
    for index in order:
        mark_indices[_get_slice(marks[index])] = -1 if marks[index].label == IGNORED else index
    changes = (np.flatnonzero(np.diff(mark_indices)) + 1).tolist()
    for start, stop in pairwise([0, *changes, sample_count]):
        if mark_indices[start] >= 0:
            yield marks[mark_indices[start]], start, stop, start - previous_stop <= SAMPLE_RATE / 2
            previous_stop = stop


def _get_slice(mark: Mark) -> slice:
    start = round(mark.start * SAMPLE_RATE)
    return slice(start, max(round(mark.end * SAMPLE_RATE), start + 1))


class TimelineCounts(NamedTuple):
    correct_samples: int
    samples: int
    true_positives: int
    targets: int
    predictions: int
    edit_sum: float
    recordings: int

    @classmethod
    def sum_counts(cls, counts: Iterable[Self]) -> Self:
        return cls._make(map(sum, zip(*counts, strict=True)))

    @property
    def frame_accuracy(self) -> float:
        return self.correct_samples / max(self.samples, 1)

    def get_metrics(self) -> dict[str, Any]:
        return {
            "frame_accuracy": round(self.frame_accuracy, 4),
            "edit": round(self.edit_sum / self.recordings, 4),
            "f1": round(2 * self.true_positives / max(self.targets + self.predictions, 1), 4),
        }


class _Runs(NamedTuple):
    """The steps that lie in evaluated time. `starts` and `stops` count only evaluated samples."""

    starts: NDArray[np.int64]
    stops: NDArray[np.int64]
    labels: NDArray[Any]
    onsets: NDArray[np.float64]  # seconds in the video


def _get_evaluated_mask(targets: Sequence[Mark]) -> NDArray[np.bool_]:
    mask = np.zeros(max(_get_slice(mark).stop for mark in targets), bool)
    for mark in sorted(targets, key=lambda mark: mark.label == IGNORED):
        mask[_get_slice(mark)] = mark.label != IGNORED
    return mask


def _build_runs(marks: Sequence[Mark], mask: NDArray[np.bool_]) -> _Runs:
    positions = np.cumulative_sum(mask, include_initial=True)
    edges = np.array([(s.start, s.stop) for s in map(_get_slice, marks)], int).reshape(-1, 2)
    starts, stops = positions[edges.clip(0, len(mask)).T]
    labels = np.array([mark.label for mark in marks], object)
    keep = (starts < stops) & (labels != NONE)
    return _Runs(starts[keep], stops[keep], labels[keep], np.array([m.start for m in marks])[keep])


def _measure_overlaps(runs: _Runs, index: int, others: _Runs) -> NDArray[np.float64]:
    """The IoU of one run with each of `others`, or 0 where their labels differ."""
    start, stop = runs.starts[index], runs.stops[index]
    intersections = (np.minimum(stop, others.stops) - np.maximum(start, others.starts)).clip(0)
    unions = np.maximum(stop, others.stops) - np.minimum(start, others.starts)
    return np.asarray((others.labels == runs.labels[index]) * intersections / unions)


def compare_timelines(predictions: Sequence[Mark], targets: Sequence[Mark]) -> TimelineCounts:
    """Only the time that `targets` cover counts. Where they overlap, each of them is correct."""
    mask = _get_evaluated_mask(targets)
    predicted_labels, is_correct = np.full(len(mask), NONE, object), np.zeros(len(mask), bool)
    for mark in predictions:
        predicted_labels[_get_slice(mark)] = mark.label
    for mark in targets:
        is_correct[_get_slice(mark)] |= predicted_labels[_get_slice(mark)] == mark.label
    actual, expected = _build_runs(predictions, mask), _build_runs(targets, mask)
    sizes = len(expected.labels), len(actual.labels)
    overlaps = (_measure_overlaps(actual, index, expected) for index in range(sizes[1]))
    matches = {int(ious.argmax()) for ious in overlaps if ious.max(initial=0) >= _MIN_IOU}
    edit = 1 - _compute_edit_distance(actual.labels, expected.labels) / max(*sizes, 1)
    return TimelineCounts(
        int((is_correct & mask).sum()), int(mask.sum()), len(matches), *sizes, edit, 1
    )


def _compute_edit_distance(first: NDArray[Any], second: NDArray[Any]) -> int:
    row = offsets = np.arange(len(second) + 1)
    for label in first:
        row = np.append(row[0] + 1, np.minimum(row[1:] + 1, row[:-1] + (second != label)))
        row = np.minimum.accumulate(row - offsets) + offsets
    return int(row[-1])


def compute_label_metrics(
    timelines: Iterable[tuple[Sequence[Mark], Sequence[Mark]]],
) -> dict[str, dict[str, float | None]]:
    """Detection metrics over pairs of predictions and targets. Undefined ones are None.

    A target is detected, and a prediction is correct, if they overlap and have the same label.
    """
    delays: dict[str, list[float]] = {}  # for each target; NaN if it is not detected
    hits: dict[str, list[bool]] = {}  # for each prediction
    hours = 0.0
    for predictions, targets in timelines:
        mask = _get_evaluated_mask(targets)
        actual, expected = _build_runs(predictions, mask), _build_runs(targets, mask)
        hours += int(mask.sum()) / SAMPLE_RATE / 3600
        for index, label in enumerate(actual.labels):
            hits.setdefault(label, []).append(any(_measure_overlaps(actual, index, expected)))
        for index, label in enumerate(expected.labels):
            ious = _measure_overlaps(expected, index, actual)
            # The end of the previous occurrence's segment must not count as an early onset.
            rows = np.flatnonzero((ious > 0) & (ious >= ious.max(initial=0) / 2))
            onset = actual.onsets[rows[0]] if len(rows) else np.nan
            delays.setdefault(label, []).append(onset - expected.onsets[index])

    def summarize(delays: NDArray[np.float64], hits: NDArray[np.bool_]) -> dict[str, float | None]:
        detected = delays[~np.isnan(delays)]
        return {
            "recall": round(len(detected) / len(delays), 4) if len(delays) else None,
            "precision": round(float(hits.mean()), 4) if len(hits) else None,
            "false_alarms_per_hour": round(int((~hits).sum()) / hours, 2),
            "onset_delay": round(float(np.median(detected)), 3) if len(detected) else None,
        }

    return {
        label: summarize(np.array(delays.get(label, [])), np.array(hits.get(label, []), bool))
        for label in sorted(delays | hits)
    }
