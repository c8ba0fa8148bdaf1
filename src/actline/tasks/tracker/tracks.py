"""The tracker's outputs: boxes by frame and by person."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Boxes = NDArray[np.float32]  # [N, 4]: x, y, width and height in display pixels


class FrameBoxes(NamedTuple):
    """The people in one frame. An id that is missing from a frame never occurs again."""

    frame: int
    time: float
    ids: NDArray[np.int64]
    boxes: Boxes


@dataclass(frozen=True, eq=False)
class Track:
    """One person within one shot.

    Attributes:
        id: From 1, in order of first appearance.
        start_frame: The index of the first frame in the video.
        boxes: One for each frame.
        is_visible: For each frame, False if its box was interpolated across missed detections.
    """

    id: int
    start_frame: int
    boxes: Boxes
    is_visible: NDArray[np.bool_]

    @property
    def end_frame(self) -> int:
        return self.start_frame + len(self.boxes)


def to_corners(boxes: NDArray[Any]) -> NDArray[Any]:
    """x, y, width, height -> left, top, right, bottom."""
    starts, ends = boxes[..., :2], boxes[..., :2] + boxes[..., 2:]
    return np.concatenate([starts, ends], axis=-1)


def compute_intersections(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """[N, M]: the area that each box of `first` shares with each of `second`."""
    rows, columns = to_corners(first)[:, None], to_corners(second)
    minima, maxima = np.minimum(rows, columns), np.maximum(rows, columns)
    sizes = minima[..., 2:] - maxima[..., :2]
    return np.asarray(sizes.clip(0).prod(-1))


def compute_ious(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """[N, M]: the intersection over union of each pair of boxes."""
    intersections = compute_intersections(first, second)
    unions = first[:, 2:].prod(1)[:, None] + second[:, 2:].prod(1) - intersections
    return np.asarray(intersections / np.maximum(unions, 1e-12))


def resample_boxes(times: ArrayLike, known_times: ArrayLike, boxes: ArrayLike) -> Boxes:
    """The boxes at `times`: linear between `known_times`, and constant outside them."""
    x, known_x = np.asarray(times, float), np.asarray(known_times, float)
    columns = [np.interp(x, known_x, column) for column in np.asarray(boxes, float).T]
    return np.stack(columns, axis=-1).astype(np.float32)
