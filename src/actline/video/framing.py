"""Choosing a clip's crop and key frame: inside any black bars, and on what moves."""

import numpy as np
from numpy.typing import NDArray

from actline.video.render import Pixels

_BLACK_LEVEL, _MOTION_THRESHOLD = 20, 12  # pixel levels
_MIN_MOTION_RATIO = 1.5  # of an off-centre square's motion to the central one's
_MIN_MOTION_FRACTION = 0.002  # of the pixels
_MIN_CORRELATION = 0.5  # of two frames that show the same picture
_MAX_BRIGHTNESS_SHIFT = 3  # in standard deviations of the middle frame


def measure_bars(frames: Pixels) -> tuple[int, int]:
    """The widths of the pillarbox and the letterbox of [T, H, W, 3], or 0."""
    is_lit = frames[..., 1].max(0) > _BLACK_LEVEL
    return _measure_bar(is_lit.mean(0)), _measure_bar(is_lit.mean(1))


def _measure_bar(lit_fractions: NDArray[np.float64]) -> int:
    """From each line's fraction of lit pixels. A bar may hold subtitles or a logo."""
    if lit_fractions.max() < 0.2:
        return 0
    lines, count = np.flatnonzero(lit_fractions > 0.7 * lit_fractions.max()), len(lit_fractions)
    before, after = int(lines[0]), count - 1 - int(lines[-1])
    width = min(before, after)
    if not (2 < width < 0.4 * count and abs(before - after) < 0.04 * count):
        return 0
    is_dark = np.median(lit_fractions[:width]) + np.median(lit_fractions[-width:]) < 0.2
    return width if is_dark else 0


def find_subject_offset(frames: Pixels) -> float:
    """From 0 to 1 along the longer side: the centre, unless another square has far more motion."""
    green = frames[:, ::4, ::4, 1].astype(np.int16)
    green = green.swapaxes(1, 2) if green.shape[1] > green.shape[2] else green
    side, slack = green.shape[1], green.shape[2] - green.shape[1]
    if len(green) < 2 or not slack:
        return 0.5
    columns = (np.abs(np.diff(green, axis=0)) > _MOTION_THRESHOLD).mean((0, 1))
    # A subject at a square's edge is half cropped, so the middle has more weight.
    motion = np.convolve(columns, np.minimum(1, 2 * np.hanning(side + 2)[1:-1]) / side, "valid")
    if motion.max() < _MIN_MOTION_RATIO * motion[slack // 2] + _MIN_MOTION_FRACTION:
        return 0.5
    return float(np.flatnonzero(motion >= 0.98 * motion.max()).mean() / slack)


def select_key_position(frames: Pixels, count: int, min_contrast: float) -> int:
    """The frame that represents a clip best: by contrast, and near the middle.

    `frames` [T, H, W, 3] are the first of the clip's `count`. One that shows another, far brighter
    or darker picture than the middle frame is skipped: it is a neighbouring shot that fades.
    """
    green = frames[:, ::4, ::4, 1].reshape(len(frames), -1).astype(np.float64)
    brightness, contrast, middle = green.mean(1), green.std(1), min(count // 2, len(frames) - 1)
    saliency = (contrast + 1) * (1 - abs(np.arange(len(frames)) - count // 2) / (1.5 * count))
    if contrast[middle] >= min_contrast:
        covariance = green @ (green[middle] - brightness[middle]) / green.shape[1]
        is_unrelated = covariance < _MIN_CORRELATION * contrast * contrast[middle]
        is_outlier = abs(brightness - brightness[middle]) > _MAX_BRIGHTNESS_SHIFT * contrast[middle]
        saliency[is_unrelated & is_outlier] = 0
    return int(saliency.argmax())
