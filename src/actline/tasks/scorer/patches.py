"""Local colour, texture and motion features, from filters sampled from the training videos.

A filter is a whitened image patch. On UNLV-Dive these features predict the score better than
filters drawn from noise, and at least as well as the feature maps of ResNet-50's first 3 stages.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from actline.models.feature_groups import Floats, l2_normalize
from actline.runtime.cache import ArrayCache, Arrays
from actline.video.source import VideoSource

FILTER_COUNT = 96
CHANNEL_COUNT = 2 * FILTER_COUNT  # positive and negative responses
GRID_SIZE = 3
_IMAGE_SIZE = 156, 120  # width and height; gives multiples of `GRID_SIZE` patches
_PATCH_SIZE, _STRIDE = 4, 3
PATCH_WIDTH = 4 * _PATCH_SIZE**2  # RGB, and the change of green to the next frame
_MIN_LAG_SECONDS = 1 / 30  # to the next frame, so that high frame rates give the same features
_WHITENING_EPS = 1000  # squared pixel levels; at 30, compression noise is amplified
_THRESHOLD = 0.5  # of a whitened response
_CACHE = ArrayCache("motion")


def _read_patches(video: VideoSource, sample_count: int) -> Floats:
    """Return a view [sample_count, rows, columns, 4, size, size], for uniformly spaced frames."""
    first = video.span.start + (2 * np.arange(sample_count) + 1) * len(video.span) // (
        2 * sample_count
    )
    lag = max(1, round(_MIN_LAG_SECONDS * video.rate))
    pairs = np.stack([first, np.minimum(first + lag, video.span.stop - 1)])
    indices, inverse = np.unique(pairs, return_inverse=True)
    batches = video.iter_low_res_batches(*_IMAGE_SIZE, video.edges[indices])
    current, following = np.concatenate([frames for _, frames in batches])[inverse]
    current = current.astype(np.float32)
    images = np.concatenate([current, following[..., 1:2] - current[..., 1:2]], -1)
    windows = sliding_window_view(images, (_PATCH_SIZE, _PATCH_SIZE), axis=(1, 2))
    return windows[:, ::_STRIDE, ::_STRIDE]


def sample_patches(video: VideoSource) -> Floats:
    """Return patches [N, `PATCH_WIDTH`] from a few frames."""
    return _read_patches(video, 7).reshape(-1, PATCH_WIDTH)[::23].copy()


def fit_patch_filters(samples: Iterable[Floats]) -> Floats:
    """Return filters [`PATCH_WIDTH` + 1, `FILTER_COUNT`], whose last row is the bias."""
    patches = np.concatenate(list(samples), dtype=float)
    mean = patches.mean(0)
    variances, axes = np.linalg.eigh(np.cov(patches.T))
    whitening = axes / np.sqrt(variances + _WHITENING_EPS) @ axes.T
    selected = np.random.default_rng(0).choice(patches, FILTER_COUNT)
    filters = whitening @ l2_normalize((selected - mean) @ whitening).T
    return np.vstack([filters, -mean @ filters]).astype(np.float32)


def extract_patch_features(
    video: VideoSource, filters: Floats, sample_count: int, cache: bool
) -> Floats:
    """Return mean rectified responses [sample_count, `GRID_SIZE`², `CHANNEL_COUNT`]."""

    def pool_responses(patches: Floats) -> Floats:
        responses = patches.reshape(-1, PATCH_WIDTH) @ filters[:-1] + filters[-1]
        rows, columns = (size // GRID_SIZE for size in patches.shape[:2])
        sums = [
            np.maximum(sign * responses - _THRESHOLD, 0)
            .reshape(GRID_SIZE, rows, -1)
            .sum(1)
            .reshape(GRID_SIZE**2, columns, -1)
            .sum(1)
            for sign in (1, -1)
        ]
        return np.asarray(np.hstack(sums) / (rows * columns))

    def compute_features() -> Arrays:
        pooled = map(pool_responses, _read_patches(video, sample_count))
        return {"features": np.array(list(pooled), np.float16)}

    checksum = hashlib.sha256(filters.tobytes()).hexdigest()
    key = "patches", video.identity, video.region, video.span, sample_count, checksum
    return _CACHE.get_or_compute(key, compute_features, video, cache)["features"]
