"""Motion between consecutive small frames, without camera motion and changes in brightness."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from actline.models.feature_groups import Floats
from actline.models.repetition_config import FEATURE_WIDTHS

HEIGHT, WIDTH = 36, 48  # The shot splitter's frame size, so that one decoding pass serves both.
_MIN_CONTRAST = 3.0  # in 8-bit levels; lower local contrast is not amplified
_MAX_SHIFT = 5  # pixels a frame
_MIN_TEXTURE, _MIN_CAMERA_SUPPORT = 0.08, 0.3  # a cell's mean square, and a fraction of cells
_FLOW_DAMPING = 0.04
_DIRECTION_COUNT = 8
_MAX_DUPLICATE_COUNT = 8
_BORDER_TAPER = np.pad(np.ones((HEIGHT - 8, WIDTH - 8), np.float32), 4, "linear_ramp")


@cache
def _get_blur_matrix(size: int, sigma: float) -> Floats:
    weights = np.exp(-0.5 * (np.subtract.outer(np.arange(size), np.arange(size)) / sigma) ** 2)
    weights[weights < 1e-6] = 0  # Denormal products are slow.
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)


@cache
def _get_derivative_matrix(size: int) -> Floats:
    """A 7-tap filter. A central difference underestimates the gradient of fine texture."""
    taps = np.array([-0.06, 0.28, -0.87, 0, 0.87, -0.28, 0.06], np.float32)
    padded = np.pad(np.eye(size, dtype=np.float32), ((3, 3), (0, 0)), "edge")
    return np.asarray(np.lib.stride_tricks.sliding_window_view(padded, len(taps), 0) @ taps)


@cache
def _get_pool_matrix(size: int, factor: int) -> Floats:
    return np.eye(size // factor, dtype=np.float32).repeat(factor, 1) / factor


def _filter(images: Floats, get_matrix: Callable[[int], Floats]) -> Floats:
    """Apply a separable filter as two matrix products, which is faster than convolving."""
    height, width = images.shape[-2:]
    rows = get_matrix(height) @ images
    filtered: Floats = rows.reshape(-1, width) @ get_matrix(width).T
    return filtered.reshape((*rows.shape[:-1], -1))


def _blur(images: Floats, sigma: float) -> Floats:
    return _filter(images, partial(_get_blur_matrix, sigma=sigma))


def _pool(images: Floats, factor: int) -> Floats:
    return _filter(images, partial(_get_pool_matrix, factor=factor))


def _get_coordinates(images: Floats) -> tuple[Floats, Floats]:
    """Return y [H, 1] and x [W], each from -1 to 1."""
    y, x = (np.linspace(-1, 1, size, dtype=np.float32) for size in images.shape[-2:])
    return y[:, None], x


def _normalize_contrast(frames: Floats) -> Floats:
    """Band-pass and divide by local contrast, which removes flicker, even an uneven one."""
    detail = _blur(frames, 0.9) - _blur(frames, 3)
    return np.asarray(detail / np.sqrt(_blur(detail * detail, 3) + _MIN_CONTRAST**2))


def _align(previous: Floats, current: Floats) -> tuple[Floats, NDArray[np.int64]]:
    """Return `previous` shifted by whole pixels onto `current`, and the shifts [T, 2] as y, x."""
    padding = (0, 0), (_MAX_SHIFT, _MAX_SHIFT), (_MAX_SHIFT, _MAX_SHIFT)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(previous, padding), (HEIGHT, WIDTH), (1, 2)
    )
    scores = np.einsum("tijyx,tyx->tij", windows[..., ::3, :], current[:, ::3])
    scores[:, _MAX_SHIFT, _MAX_SHIFT] += 1  # A tie means no shift.
    rows, columns = np.unravel_index(scores.reshape(len(scores), -1).argmax(1), scores.shape[1:])
    aligned = windows[np.arange(len(windows)), rows, columns]
    return np.where(aligned == 0, current, aligned), _MAX_SHIFT - np.stack([rows, columns], 1)


def _fit_robustly(basis: Floats, target: Floats) -> Floats:
    """Reweighted least squares of `target` [T, N] on `basis` [T, K, N]. Return [T, K]."""
    residual, damping = target, 0.01 * np.eye(basis.shape[1], dtype=np.float32)
    for _ in range(4):
        scale = np.abs(residual).mean(1, keepdims=True) + 0.005
        weighted = basis / np.square(1 + np.square(residual / scale))[:, None]
        solution = np.linalg.solve(weighted @ basis.mT + damping, weighted @ target[..., None])
        residual = target - (solution.mT @ basis)[:, 0]
    return np.asarray(solution[..., 0])


def _remove_camera_motion(previous: Floats, current: Floats) -> tuple[Floats, ...]:
    """Return the residual change and the y and x gradients [T, H, W], and the camera's shift."""
    aligned, shifts = _align(previous, current)
    mean, change = (aligned + current) / 2, current - aligned
    dy, dx = _get_derivative_matrix(HEIGHT) @ mean, mean @ _get_derivative_matrix(WIDTH).T.copy()
    y, x = _get_coordinates(mean)
    # An affine flow to first order, and a change in contrast.
    basis = np.stack([dy, dx, dy * y, dy * x, dx * y, dx * x, mean], 1).reshape(len(mean), 7, -1)
    target = change.reshape(len(mean), -1)
    solution = _fit_robustly(basis[..., ::5].copy(), target[:, ::5])
    residual = (target - (solution[:, None] @ basis)[:, 0]).reshape(mean.shape)
    # Motion that explains few textured cells is a subject's, in front of a plain background.
    unaligned = current - previous - solution[:, -1, None, None] * mean
    is_explained = _pool(residual**2, 6) <= _pool(unaligned**2, 6) + 1e-4
    support = (is_explained & (_pool(mean**2, 6) > _MIN_TEXTURE)).mean((1, 2))
    is_camera = support >= _MIN_CAMERA_SUPPORT
    # Near the edges, the filters see other pixels after a shift.
    residual *= _BORDER_TAPER
    residual[~is_camera] = unaligned[~is_camera] * _BORDER_TAPER
    return residual, dy, dx, (shifts - solution[:, :2]) * is_camera[:, None]


def _estimate_flow(change: Floats, dy: Floats, dx: Floats) -> tuple[Floats, Floats]:
    """Lucas-Kanade flow downwards and to the right, at a third of the frame size."""
    products: Any = dx * dx, dy * dy, dx * dy, dx * change, dy * change
    xx, yy, xy, xt, yt = (_blur(_pool(product, 3), 0.5) for product in products)
    xx, yy = xx + _FLOW_DAMPING, yy + _FLOW_DAMPING
    determinant = xx * yy - xy * xy
    return (xy * xt - xx * yt) / determinant, (xy * yt - yy * xt) / determinant


def _summarize_flow(down: Floats, right: Floats) -> Floats:
    """Direction histograms that do not depend on the subject's position: [T, 3, directions].

    The second and third are weighted by the vertical and horizontal offset from the centroid.
    """
    angles = np.arange(_DIRECTION_COUNT, dtype=np.float32)[:, None] * (2 * np.pi / _DIRECTION_COUNT)
    energy = down * down + right * right
    offsets = []
    for coordinate in _get_coordinates(energy):
        centroid = (energy * coordinate).sum((1, 2)) / (energy.sum((1, 2)) + 1e-6)
        offsets.append(np.tanh(4 * (coordinate - centroid[:, None, None])))
    weights = np.stack(np.broadcast_arrays(np.ones_like(energy), *offsets), 1)
    flow = np.stack([down, right], 1).reshape(len(down), 2, -1)
    projections = (np.hstack([np.sin(angles), np.cos(angles)]) @ flow).clip(0)
    return np.asarray(weights.reshape(len(down), 3, -1) @ projections.mT / 16)


def compute_motion_features(frames: Floats) -> Floats:
    """Describe the motion from each frame to the next.

    Args:
        frames: Grey frames [T + 1, HEIGHT, WIDTH], with levels from 0 to 255.

    Returns:
        [T, sum(FEATURE_WIDTHS)]: the change in appearance on a 16 x 12 grid, the flow
        and the magnitude of the change on an 8 x 6 grid, flow histograms, and the camera's shift.
    """
    images = _normalize_contrast(frames)
    change, dy, dx, camera = _remove_camera_motion(images[:-1], images[1:])
    down, right = _estimate_flow(change, dy, dx)
    groups = (
        _pool(change, 3),
        _pool(np.stack([down, right], 1), 2),
        _pool(np.abs(change), 6),
        _summarize_flow(down, right),
        camera,
    )
    return np.hstack([group.reshape(len(change), -1) for group in groups], dtype=np.float32)


def find_duplicates(features: NDArray[np.float16]) -> NDArray[np.bool_]:
    """Mark duplicate frames that encoder noise has hidden from the frame sampler.

    They are short runs in which the change drops more abruptly than at a turning point.
    """
    first = sum(FEATURE_WIDTHS[:2])
    change = np.linalg.norm(
        features[:, first : first + FEATURE_WIDTHS[2]].astype(np.float32), axis=1
    )
    is_duplicate = np.zeros(len(change), bool)
    for length in range(2, min(_MAX_DUPLICATE_COUNT + 1, len(change) - 1)):
        windows = np.lib.stride_tricks.sliding_window_view(change, length + 2)
        turning_ratio = min((length - 1) / (length + 1), 0.5)
        is_run = windows[:, 1:-1].max(1) < 0.8 * turning_ratio * windows[:, [0, -1]].min(1)
        is_duplicate[np.flatnonzero(is_run)[:, None] + np.arange(1, length + 1)] = True
    return is_duplicate
