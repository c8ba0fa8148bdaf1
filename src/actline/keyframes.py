"""Boxes that move, stored as keyframes with linear interpolation between them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

_TOLERANCE_PIXELS = 1.0
_TOLERANCE_FRACTION = 0.01  # of a box's longer side, if that is more


def interpolate_boxes(keyframes: Sequence[Sequence[int]], frames: ArrayLike) -> NDArray[np.float64]:
    """Return x, y, width and height at each of `frames` as [N, 4], with NaN where there is no box.

    There is none outside the keyframes, at an empty keyframe, or between one and its neighbours.
    """
    indices = np.asarray(frames, np.float64).reshape(-1)
    if not len(keyframes):
        return np.full((len(indices), 4), np.nan)
    table = np.asarray(keyframes, np.float64)
    is_empty = (table[:, 3:] <= 0).any(axis=1)
    boxes = np.stack([np.interp(indices, table[:, 0], column) for column in table.T[1:]], axis=1)
    boxes[np.interp(indices, table[:, 0], is_empty, left=1, right=1) > 0] = np.nan
    return boxes


def build_keyframes(
    frames: ArrayLike, boxes: ArrayLike
) -> tuple[tuple[int, int, int, int, int], ...]:
    """Keep only the `boxes` that interpolation cannot restore (Ramer-Douglas-Peucker).

    Args:
        frames: Ascending frame indices, [N]. They need not be consecutive.
        boxes: x, y, width and height in pixels, [N, 4].
    """
    indices = np.asarray(frames, np.int64).reshape(-1)
    values = np.asarray(boxes, np.float64).reshape(-1, 4)
    if not len(indices):
        return ()
    rounded = values.round()
    rounded[:, 2:] = rounded[:, 2:].clip(min=1)
    tolerances = (values[:, 2:].max(axis=1) * _TOLERANCE_FRACTION).clip(min=_TOLERANCE_PIXELS)
    is_kept = np.zeros(len(indices), bool)
    is_kept[[0, -1]] = True
    pending = [(0, len(indices) - 1)]
    while pending:
        first, last = pending.pop()
        if last - first < 2:
            continue
        inner = slice(first + 1, last)
        weights = (indices[inner] - indices[first]) / (indices[last] - indices[first])
        line = rounded[first] + weights[:, None] * (rounded[last] - rounded[first])
        errors = np.abs(values[inner] - line).max(axis=1) / tolerances[inner]
        if errors.max() > 1:
            worst = first + 1 + int(errors.argmax())
            is_kept[worst] = True
            pending += [(first, worst), (worst, last)]
    table = np.column_stack([indices, rounded.astype(np.int64)])[is_kept]
    return tuple(map(tuple, table.tolist()))
