"""Following people whom the detector has lost, by background subtraction.

Detectors often miss someone who has fallen or lain down. Before a fixed camera, that person is
still a region that differs from the background, next to where they were last detected.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from actline.tasks.tracker.detector import CONFIDENT_SCORE
from actline.tasks.tracker.tracks import Boxes, compute_ious, to_corners

Blocks = NDArray[np.float32]  # [H, W, 3]: a downscaled frame
Mask = NDArray[np.bool_]

MAX_FOLLOW_SECONDS = 30.0  # without a detection
_SEARCH_SECONDS = 2.0  # without a detection or a region
_SEARCH_MARGIN = 0.15  # of a box's longer side
_NOISE_LEVEL = 20  # pixel levels, added so that the ratios of dark pixels are stable
_LUMA_THRESHOLD, _CHROMA_THRESHOLD = 0.4, 0.2  # of log ratios
_MAX_FOREGROUND_FRACTION = 0.25  # outside the boxes; more means that the camera has moved
_LEARNING_RATE = 0.2  # for each sample
_ABSORPTION_SECONDS = 1.5  # after which a change outside the boxes becomes background
_MIN_HIT_COUNT = 2  # of confident detections
_MIN_IOU = 0.2
_AREA_RANGE = 0.15, 3.0  # of a region, relative to the person's last detected box
_MIN_FILL = 0.25  # of a box, by foreground
# A box stays as it is if less than this fraction of it changes by more than so many pixel levels.
_MAX_MOVING, _MOTION_THRESHOLD = 0.2, 20


@dataclass(frozen=True)
class _Person:
    box: Boxes  # [4], in blocks
    time: float  # of `box`
    hit_count: int
    detected_time: float
    detected_area: float


class ForegroundFollower:
    """Keeps a model of the background, and the people who were seen lately, for one shot."""

    def __init__(self) -> None:
        self._background: Blocks = np.full((1, 1, 3), np.nan, np.float32)  # NaN: never seen
        self._previous = self._background
        self._seen_times = np.zeros((1, 1))  # when each block was last background or covered
        self._people: list[_Person] = []

    def forget_background(self) -> None:
        """Call this when the camera has moved."""
        self._background = np.full_like(self._background, np.nan)

    def update(
        self, time: float, blocks: Blocks, fractions: Boxes, scores: NDArray[np.float32]
    ) -> Boxes:
        """Return the boxes of people who are missing from the detections, as fractions."""
        shape, scale = blocks.shape[:2], np.tile(blocks.shape[1::-1], 2)
        lost = self._match_people(time, fractions * scale, scores)
        is_covered = _draw_boxes(fractions * scale, shape)
        is_foreground = self._find_foreground(blocks, is_covered)
        is_unexplained = is_foreground & ~is_covered
        is_unexplained |= ndimage.binary_closing(is_unexplained, iterations=3) & ~is_covered
        is_moving = np.abs(blocks - self._previous)[..., 1] > _MOTION_THRESHOLD
        regions, followed = ndimage.label(is_unexplained)[0], []
        for person in lost:
            search_mask = _draw_boxes(person.box[None], shape, _SEARCH_MARGIN)
            is_covered |= search_mask
            mask = _draw_boxes(person.box[None], shape)
            box: Boxes | None = person.box
            if is_unexplained[mask].mean() >= _MIN_FILL and is_moving[mask].mean() < _MAX_MOVING:
                regions[mask] = 0
            else:
                box = _take_region(regions, search_mask, person.detected_area)
            if box is not None:
                followed.append(box)
                self._people.append(replace(person, box=box, time=time))
            elif time - person.time <= _SEARCH_SECONDS:
                self._people.append(person)
        is_covered |= _draw_boxes(boxes := np.reshape(followed, (-1, 4)), shape)
        self._previous = blocks
        self._update_background(time, blocks, is_foreground, is_covered)
        return np.asarray(boxes / scale, np.float32)

    def _match_people(
        self, time: float, boxes: Boxes, scores: NDArray[np.float32]
    ) -> list[_Person]:
        """Replace the people with the detections. Return those who are worth a search."""
        previous, self._people = self._people, []
        previous_boxes = np.reshape([person.box for person in previous], (-1, 4))
        is_match = compute_ious(boxes, previous_boxes) > _MIN_IOU
        hit_counts = (is_match * [person.hit_count for person in previous]).max(1, initial=0)
        for box, score, hit_count in zip(boxes, scores, hit_counts, strict=True):
            hit_count = int(hit_count + (score >= CONFIDENT_SCORE))
            self._people.append(_Person(box, time, hit_count, time, float(box[2:].prod())))
        return [
            person
            for person, is_detected in zip(previous, is_match.any(0), strict=True)
            if not is_detected
            and person.hit_count >= _MIN_HIT_COUNT
            and time - person.detected_time <= MAX_FOLLOW_SECONDS
        ]

    def _find_foreground(self, blocks: Blocks, is_covered: Mask) -> Mask:
        """Shadows and changes of exposure scale all channels alike, and by a modest factor."""
        log_ratios = np.log((blocks + _NOISE_LEVEL) / (self._background + _NOISE_LEVEL))
        red, green, blue = np.moveaxis(log_ratios, -1, 0)
        chroma = np.maximum(np.abs(red - green), np.abs(blue - green))
        is_foreground: Mask = ndimage.binary_opening(
            (np.abs(green) > _LUMA_THRESHOLD) | (chroma > _CHROMA_THRESHOLD)
        )
        if is_foreground[~is_covered].sum() > _MAX_FOREGROUND_FRACTION * (~is_covered).sum():
            self.forget_background()
            is_foreground[:] = False
        return is_foreground

    def _update_background(
        self, time: float, blocks: Blocks, is_foreground: Mask, is_covered: Mask
    ) -> None:
        is_absorbed = is_foreground & (time - self._seen_times > _ABSORPTION_SECONDS)
        is_replaced = (is_absorbed | np.isnan(self._background[..., 0])) & ~is_covered
        is_background = ~(is_foreground | is_covered)
        rates = np.float32(_LEARNING_RATE) * is_background[..., None]
        blended = self._background + rates * (blocks - self._background)
        self._background = np.where(is_replaced[..., None], blocks, blended)
        self._seen_times = np.where(is_foreground & ~is_covered, self._seen_times, time)


def _draw_boxes(boxes: Boxes, shape: tuple[int, ...], margin: float = 0.0) -> Mask:
    """`margin` is a fraction of each box's longer side."""
    mask = np.zeros(shape, bool)
    corners = to_corners(boxes) + margin * boxes[:, 2:].max(1, keepdims=True) * (-1, -1, 1, 1)
    for left, top, right, bottom in corners.clip(0).round().astype(int).tolist():
        mask[top : bottom + 1, left : right + 1] = True
    return mask


def _take_region(regions: NDArray[np.int32], search_mask: Mask, area: float) -> Boxes | None:
    """Erase the large regions that reach into `search_mask`, and return their bounding box.

    The result is None unless they could be a person whose box had `area`.
    """
    labels = np.unique(regions[search_mask & (regions > 0)])
    if not len(labels):
        return None
    areas = np.bincount(regions.ravel())[labels]
    is_region = np.isin(regions, labels[areas >= 0.3 * areas.max()])
    rows, columns = np.nonzero(is_region)
    box = np.array([columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1], np.float32)
    if not _AREA_RANGE[0] <= len(rows) / area <= _AREA_RANGE[1]:
        return None
    if len(rows) < _MIN_FILL * box[2:].prod():
        return None
    regions[is_region] = 0
    return box
