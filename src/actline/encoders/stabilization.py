"""Removing camera translation and brightness changes between consecutive small frames."""

from typing import NamedTuple

import numpy as np
import scipy  # Its modules load on first use, so other commands do not wait for them.
from numpy.typing import NDArray

from actline.models.feature_groups import Floats

_TARGET_STD, _MIN_VARIANCE = 50, 16  # grey levels, and their square; a blank frame stays blank
_BLUR_SIGMA = 0.6  # pixels; suppresses the aliasing that a fractional shift cannot reproduce
_STATIC_PREFERENCE = 1.1  # A shift must reduce the matching cost by this factor.
_RIDGE = np.diag([500, 500, 1, 1]).astype(np.float32)  # for y shift, x shift, gain and offset


class AlignedFrames(NamedTuple):
    """Pairs of frames [T, H, W] with zero mean and a standard deviation near `_TARGET_STD`."""

    previous: Floats  # shifted onto `current`, at its brightness; equal to it in uncovered borders
    current: Floats
    shifts: Floats  # [T, 2]: the image's translation, down and right, in pixels


def align_frames(frames: Floats) -> AlignedFrames:
    """Align each of the grey `frames` [T + 1, H, W] with its successor."""
    frames = frames - frames.mean((1, 2), keepdims=True)
    frames *= _TARGET_STD / np.sqrt((frames**2).mean((1, 2), keepdims=True) + _MIN_VARIANCE)
    y_frequencies, x_frequencies = _get_frequencies(frames.shape[1], frames.shape[2])
    blur = np.exp(-2 * (np.pi * _BLUR_SIGMA) ** 2 * (y_frequencies**2 + x_frequencies**2))
    spectra = scipy.fft.rfft2(frames) * blur
    blurred = scipy.fft.irfft2(spectra)
    current, spectra = blurred[1:], spectra[:-1]

    dy, dx = np.gradient(current, axis=(1, 2))
    columns = -dy, -dx, current / _TARGET_STD, np.ones_like(current)
    design = np.stack([_subsample(column) for column in columns], 1)

    # Phase correlation finds large shifts, but can follow the subject instead of the background.
    # So the fit starts both from its peak and from no shift, and the lower cost decides.
    peaks = _correlate_phases(frames)
    mask = _get_valid_mask(peaks, *frames.shape[1:])
    fit, costs = _fit_robustly(design, current - blurred[:-1], mask, 1)
    shifts = fit[:, :2]
    if len(rows := np.flatnonzero(peaks.any(1))):
        differences = current[rows] - _translate(spectra[rows], peaks[rows])
        fit, peak_costs = _fit_robustly(design[rows], differences, mask[rows], 1)
        is_better = _STATIC_PREFERENCE * peak_costs < costs[rows]
        shifts[rows[is_better]] = (peaks[rows] + fit[:, :2])[is_better]

    mask = _get_valid_mask(shifts, *frames.shape[1:])
    fit, _ = _fit_robustly(design, current - _translate(spectra, shifts), mask, 2)
    shifts = shifts + fit[:, :2]
    previous, mask = _translate(spectra, shifts), _get_valid_mask(shifts, *frames.shape[1:])
    previous += fit[:, 2, None, None] * columns[2] + fit[:, 3, None, None]
    return AlignedFrames(np.where(mask, previous, current), current, shifts)


def _subsample[Scalar: np.generic](images: NDArray[Scalar]) -> NDArray[Scalar]:
    return images[:, 1::2, 1::2].reshape(len(images), -1)


def _get_frequencies(height: int, width: int) -> tuple[Floats, Floats]:
    y_frequencies, x_frequencies = np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)
    return y_frequencies.astype(np.float32), x_frequencies.astype(np.float32)


def _correlate_phases(frames: Floats) -> Floats:
    """[T, 2]: the translation between consecutive frames, in whole pixels."""
    size = np.array(frames.shape[1:])
    window = np.sqrt(np.outer(*map(np.hanning, size)), dtype=np.float32)
    spectra = scipy.fft.rfft2(frames * window)
    spectra *= 1 / (np.abs(spectra) ** 0.75 + 1e-3)
    correlations = scipy.fft.irfft2(spectra[1:] * spectra[:-1].conj())
    peaks = np.unravel_index(correlations.reshape(len(correlations), -1).argmax(1), size)
    return np.asarray((np.transpose(peaks) + size // 2) % size - size // 2, np.float32)


def _translate(spectra: NDArray[np.complex64], shifts: Floats) -> Floats:
    y_frequencies, x_frequencies = _get_frequencies(spectra.shape[1], 2 * spectra.shape[2] - 2)
    y_phases = -2j * np.pi * y_frequencies * shifts[:, 0, None, None]
    x_phases = -2j * np.pi * x_frequencies * shifts[:, 1, None, None]
    spectra = spectra * np.exp(y_phases)
    spectra *= np.exp(x_phases)
    return np.asarray(scipy.fft.irfft2(spectra, overwrite_x=True))


def _get_valid_mask(shifts: Floats, height: int, width: int) -> NDArray[np.bool_]:
    """The pixels that `_translate` does not wrap around, without the outermost ones."""
    rows, columns = np.arange(height) - shifts[:, :1], np.arange(width) - shifts[:, 1:]
    rows, columns = (rows > 0.5) & (rows < height - 1.5), (columns > 0.5) & (columns < width - 1.5)
    rows[:, [0, -1]] = columns[:, [0, -1]] = False
    return np.asarray(rows[:, :, None] & columns[:, None])


def _fit_robustly(
    design: Floats, differences: Floats, mask: NDArray[np.bool_], power: int
) -> tuple[Floats, Floats]:
    """Iteratively reweighted least squares, in which the subject's pixels are outliers.

    Args:
        design: [T, P, N], the derivatives of the N subsampled pixels by P parameters.
        differences: [T, H, W], the target.
        mask: [T, H, W], the pixels to use.
        power: The exponent of the Cauchy weights. A higher one rejects more pixels.

    Returns:
        The parameters [T, P], and the robust cost of the residuals [T].
    """
    residuals = targets = _subsample(differences)
    mask = _subsample(mask)
    for _ in range(3):
        scales = np.abs(residuals * mask).mean(1, keepdims=True) + 0.1
        weighted = design * (mask / (1 + (residuals / scales) ** 2) ** power)[:, None]
        fit = np.linalg.solve(weighted @ design.mT + _RIDGE, weighted @ targets[..., None])
        residuals = targets - (fit.mT @ design)[:, 0]
    return fit[..., 0], np.log(np.abs(residuals * mask) + 1).sum(1)
