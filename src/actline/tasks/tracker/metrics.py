"""HOTA, IDF1 and MOTA as MOTChallenge defines them, and the accuracy of people's labels."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from actline.tasks.tracker.tracks import compute_ious

_MIN_IOU = 0.5


class BoxTable(NamedTuple):
    """One video's boxes, with a row for each person in each frame. "" is an unknown label."""

    frames: NDArray[np.int64]
    ids: NDArray[np.int64]
    boxes: NDArray[np.float64]
    labels: NDArray[np.object_]

    @classmethod
    def from_rows(cls, rows: Sequence[tuple[int, int, Sequence[float], str]]) -> Self:
        frames, ids, boxes, labels = zip(*rows, strict=True) if rows else [()] * 4
        return cls(
            np.array(frames, np.int64),
            np.array(ids, np.int64),
            np.array(boxes, np.float64).reshape(-1, 4),
            np.array(labels, object),
        )

    def select_rows(self, rows: NDArray[Any]) -> BoxTable:
        return BoxTable._make(column[rows] for column in self)

    def iter_frames(self, frames: NDArray[np.int64]) -> Iterator[BoxTable]:
        """Yield the rows of each of `frames`."""
        order = np.argsort(self.frames, kind="stable")
        starts, stops = np.searchsorted(self.frames[order], [frames, frames + 1])
        for start, stop in zip(starts, stops, strict=True):
            yield self.select_rows(order[start:stop])


class TrackingCounts(NamedTuple):
    """One video's results, in the form in which videos are pooled."""

    hota: dict[str, Any]
    identity: dict[str, Any]
    clear: dict[str, Any]
    correct_label_count: int
    label_count: int


def _match_boxes(ious: NDArray[np.float64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    rows, columns = linear_sum_assignment(np.where(ious >= _MIN_IOU, ious, 0), maximize=True)
    is_match = ious[rows, columns] >= _MIN_IOU
    return rows[is_match], columns[is_match]


def compare_tracks(
    targets: BoxTable, predictions: BoxTable, ignored: BoxTable | None = None
) -> TrackingCounts:
    """Compare every frame. A prediction that matches an `ignored` box is neither true nor false."""
    from trackers.eval import compute_clear_metrics, compute_hota_metrics, compute_identity_metrics

    frames = np.union1d(targets.frames, predictions.frames)
    tables = targets, predictions, ignored or BoxTable.from_rows([])
    target_ids, predicted_ids, similarities, correct_count = [], [], [], 0
    for target, prediction, distractors in zip(
        *(table.iter_frames(frames) for table in tables), strict=True
    ):
        ious = compute_ious(np.concatenate([target.boxes, distractors.boxes]), prediction.boxes)
        rows, columns = _match_boxes(ious)
        is_target = rows < len(target.ids)
        labels = target.labels[rows[is_target]]
        is_correct = (labels != "") & (labels == prediction.labels[columns[is_target]])
        correct_count += int(is_correct.sum())
        target_ids.append(target.ids)
        predicted_ids.append(np.delete(prediction.ids, columns[~is_target]))
        similarities.append(np.delete(ious[: len(target.ids)], columns[~is_target], axis=1))
    return TrackingCounts(
        compute_hota_metrics(target_ids, predicted_ids, similarities),
        compute_identity_metrics(target_ids, predicted_ids, similarities),
        compute_clear_metrics(target_ids, predicted_ids, similarities),
        correct_count,
        int((targets.labels != "").sum()),
    )


def pool_metrics(counts: Sequence[TrackingCounts]) -> dict[str, Any]:
    """The metrics over all videos' boxes. `frame_accuracy` is None if no box has a label."""
    from trackers.eval import (
        aggregate_clear_metrics,
        aggregate_hota_metrics,
        aggregate_identity_metrics,
    )

    hota, identity, clear, correct_counts, label_counts = map(list, zip(*counts, strict=True))
    label_count = sum(label_counts)
    return {
        "hota": round(float(aggregate_hota_metrics(hota)["HOTA"]), 4),
        "idf1": round(float(aggregate_identity_metrics(identity)["IDF1"]), 4),
        "mota": round(float(aggregate_clear_metrics(clear)["MOTA"]), 4),
        "frame_accuracy": round(sum(correct_counts) / label_count, 4) if label_count else None,
    }
