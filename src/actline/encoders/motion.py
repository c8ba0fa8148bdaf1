"""Hand-crafted features that sparse frames lack: duration, and motion statistics and maps."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from actline.errors import InputError
from actline.models.feature_groups import Floats
from actline.runtime.cache import ArrayCache, Arrays
from actline.video.source import VideoSource

MAX_SAMPLES = 72_000  # two hours at the default rate
MOTION_WIDTHS = {"duration": 1, "motion": 12, "activity": 48, "presence": 48}
_SIZE, _GRID_SHAPE = (80, 60), (6, 10, 8, 10)
_MOTION_THRESHOLD = 8  # pixel difference from an earlier frame
_FOREGROUND_THRESHOLD = 20  # pixel difference from the background
_MIN_SAMPLES = 12
_MOTION_CACHE = ArrayCache("motion")


def motion_features(video: VideoSource, clip_count: int, rate: float, cache: bool) -> Floats:
    """Return [clip_count, sum of MOTION_WIDTHS]. Only the two spatial maps vary by clip."""
    key = video.identity, video.region, video.span, clip_count, rate
    compute = partial(_compute_features, video, clip_count, rate)
    return _MOTION_CACHE.get_or_compute(key, compute, video, cache)["cues"]


def _compute_features(video: VideoSource, clip_count: int, rate: float) -> Arrays:
    seconds = video.end - video.start
    if seconds * rate > MAX_SAMPLES:
        max_minutes = MAX_SAMPLES / rate / 60
        raise InputError(
            video.name, f"is over the limit of {max_minutes:.0f} minutes for one attempt"
        )
    sample_count = max(round(seconds * rate), clip_count + 1, _MIN_SAMPLES)
    times = video.start + np.arange(sample_count) * min(1 / rate, seconds / sample_count)
    grey = np.concatenate(
        [
            (batch.sum(3, np.uint16) // 3).astype(np.uint8)
            for _, batch in video.iter_low_res_batches(*_SIZE, times)
        ]
    )
    background = np.median(grey[:: len(grey) // 200 + 1], 0).astype(np.int16)
    series, maps = [], []
    for rows in np.array_split(np.arange(1, len(grey)), clip_count):
        current, lag_1, lag_2, lag_10 = (
            grey[np.maximum(rows - lag, 0)].astype(np.int16) for lag in (0, 1, 2, 10)
        )
        moved = np.abs(current - lag_1) > _MOTION_THRESHOLD
        series.append(
            [
                moved.mean((1, 2)),
                (np.abs(current - lag_10) > _MOTION_THRESHOLD).mean((1, 2)),
                np.abs(current - lag_1).mean((1, 2)),
                np.abs(current - 2 * lag_1 + lag_2).mean((1, 2)),
                *(_compute_centroid(moved.sum(axis)) for axis in (1, 2)),
            ]
        )
        masks = moved, np.abs(current - background) > _FOREGROUND_THRESHOLD
        maps.append(
            np.sqrt([mask.mean(0).reshape(_GRID_SHAPE).mean((1, 3)) for mask in masks]).ravel()
        )
    global_features = [np.log(seconds), *_summarize_motion(*np.concatenate(series, axis=1))]
    return {"cues": np.hstack([np.tile(global_features, (clip_count, 1)), maps]).astype(np.float32)}


def _compute_centroid(counts: NDArray[np.int64]) -> Floats:
    return np.asarray((counts @ np.linspace(0, 1, counts.shape[1]) + 0.5) / (counts.sum(1) + 1))


def _summarize_motion(
    moved: Floats, moved_slowly: Floats, speed: Floats, jerk: Floats, x: Floats, y: Floats
) -> list[np.floating]:
    amount = moved + 1e-3
    log_amount = np.log(amount)
    return [
        *np.log([amount.sum(), amount.mean(), *np.percentile(amount, [90, 25])]),  # magnitude
        log_amount.std(),  # variability
        *(np.abs(log_amount[lag:] - log_amount[:-lag]).mean() for lag in (1, 5)),
        np.log((jerk.mean() + 1e-3) / (speed.mean() + 1e-3)),  # smoothness
        np.log((moved_slowly.mean() + 1e-3) / amount.mean()),
        x.std(),  # spatial extent
        y.std(),
        np.log(np.hypot(np.diff(x), np.diff(y)).sum() + 1e-2),
    ]
