"""Optical flow and coarse appearance on small frames, by default ten times a second."""

import math
from collections.abc import Callable, Iterator
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from actline.encoders.stabilization import align_frames
from actline.models.feature_groups import Floats
from actline.parallel import get_input_worker_count, map_concurrently
from actline.progress import track_progress
from actline.runtime.cache import ArrayCache
from actline.video.source import VideoSource
from actline.video.stream import FRAME_BATCH_SIZE

SAMPLE_RATE = 10
FRAME_SIZE = 80, 60  # width and height
GRIDS = {"flow": (6, 8), "appearance": (12, 16)}  # rows and columns
FLOW_WIDTH, APPEARANCE_WIDTH = 4 * math.prod(GRIDS["flow"]), math.prod(GRIDS["appearance"])
# The columns of `compute_stabilized_features`.
FLOW = slice(FLOW_WIDTH)
APPEARANCE = slice(FLOW.stop, FLOW.stop + APPEARANCE_WIDTH)
CAMERA = slice(APPEARANCE.stop, APPEARANCE.stop + 2)
RESIDUAL = CAMERA.stop
STABILIZED_WIDTH = RESIDUAL + 1

_MIN_TEXTURE = 10  # squared levels a pixel; flatter patches would give noise for flow
_NOISE_QUANTILE, _MIN_NOISE = 0.3, 1  # of a frame's squared differences, and in squared levels
_CACHE = ArrayCache("motion")


def _pool(images: Floats, size: int) -> Floats:
    """[T, H, W] -> the means of squares of `size`."""
    rows = reduce(np.add, (images[:, n::size] for n in range(size)))
    return reduce(np.add, (rows[:, :, n::size] for n in range(size))) / size**2


def _average_patches(images: Floats) -> Floats:
    """The means of patches of 6 x 6 pixels, with a stride of 2."""
    padded = np.pad(_pool(images, 2), ((0, 0), (1, 1), (1, 1)))
    rows = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
    return np.asarray((rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:]) / 9)


def compute_flow(previous: Floats, current: Floats, denoise: bool) -> tuple[Floats, Floats]:
    """Lucas-Kanade flow to the right and down, for grey frames [T, H, W], at half their size.

    With `denoise`, a vector shrinks to 0 as the change that it explains falls to the noise level.
    """
    (dy, dx), dt = np.gradient((previous + current) / 2, axis=(1, 2)), current - previous
    xx, yy, xy, xt, yt = map(_average_patches, (dx * dx, dy * dy, dx * dy, dx * dt, dy * dt))
    xx, yy = xx + _MIN_TEXTURE, yy + _MIN_TEXTURE
    determinant = xx * yy - xy * xy
    right, down = (xy * yt - yy * xt) / determinant, (xy * xt - xx * yt) / determinant
    if not denoise:
        return right, down
    changes = np.sort(_average_patches(dt * dt).reshape(len(dt), -1))
    noise = changes[:, round(_NOISE_QUANTILE * changes.shape[1]), None, None] + _MIN_NOISE
    weights = 1 - noise / np.maximum(-(right * xt + down * yt), noise)
    return weights * right, weights * down


def _pool_features(previous: Floats, current: Floats, denoise: bool) -> Floats:
    flow = compute_flow(previous, current, denoise)
    parts = [np.sqrt(_pool(np.maximum(sign * axis, 0), 5)) for axis in flow for sign in (1, -1)]
    return np.hstack([part.reshape(len(current), -1) for part in (*parts, _pool(current, 5))])


def compute_stabilized_features(frames: Floats) -> Floats:
    """Describe each grey frame [T + 1, 60, 80] but the first, without shake, flicker or noise.

    Returns:
        [T, `STABILIZED_WIDTH`]. `FLOW` holds the square root of the flow to the right, left, down
        and up on its grid; `APPEARANCE` the contrast-normalised frame on its grid; `CAMERA` the
        translation that was removed, down and right; `RESIDUAL` the mean absolute difference from
        the aligned previous frame.
    """
    previous, current, shifts = align_frames(frames)
    residuals = np.abs(current - previous).mean((1, 2))
    return np.column_stack([_pool_features(previous, current, True), shifts, residuals])


def _compute_raw_features(frames: Floats) -> Floats:
    return _pool_features(frames[:-1], frames[1:], False)


def get_sample_times(video: VideoSource, rate: float = SAMPLE_RATE) -> NDArray[np.float64]:
    sample_count = max(1, math.ceil((video.end - video.start) * rate - 0.01))
    return video.start + np.arange(sample_count) / rate


def _iter_grey_batches(video: VideoSource, times: NDArray[np.float64]) -> Iterator[Floats]:
    """Each batch begins with the previous one's last frame, and the first with a copy."""
    last_frame = None
    for _, batch in video.iter_low_res_batches(*FRAME_SIZE, times):
        grey = batch[..., 1].astype(np.float32)
        yield np.concatenate([grey[:1] if last_frame is None else last_frame, grey])
        last_frame = grey[-1:]


def extract_dense_features(
    video: VideoSource, cache: bool, rate: float = SAMPLE_RATE, *, stabilize: bool = False
) -> NDArray[np.float16]:
    """A row for each sample: `compute_stabilized_features`, or raw `FLOW` and `APPEARANCE`."""
    identity = video.identity if cache else None
    key = "stabilized" if stabilize else "dense", identity, video.region, video.span, rate
    if identity is not None and (entry := _CACHE.get(key)):
        return entry["features"]
    compute: Callable[[Floats], Floats] = (
        compute_stabilized_features if stabilize else _compute_raw_features
    )
    times, row_count = get_sample_times(video, rate), 0
    features = np.zeros((len(times), STABILIZED_WIDTH if stabilize else CAMERA.start), np.float16)
    batches = map_concurrently(compute, _iter_grey_batches(video, times), get_input_worker_count())
    batch_count = math.ceil(len(times) / FRAME_BATCH_SIZE)
    for rows in track_progress(batches, batch_count, f"Reading {video.name}"):
        features[row_count : row_count + len(rows)] = rows
        row_count += len(rows)
    if identity is not None and not video.damage:
        _CACHE.put(key, {"features": features})
    return features
