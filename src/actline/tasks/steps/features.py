"""The step model's input vectors: groups of features, each with its temporal context.

Every function here takes the samples of one shot, so that no feature crosses a cut.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy  # Its modules load on first use, so other commands do not wait for them.
from numpy.typing import NDArray

from actline.encoders.dense_motion import (
    APPEARANCE,
    CAMERA,
    FLOW,
    GRIDS,
    SAMPLE_RATE,
    STABILIZED_WIDTH,
    extract_dense_features,
    get_sample_times,
)
from actline.encoders.extractor import encode_spans
from actline.encoders.sampling import split_evenly
from actline.encoders.spec import EncoderSpec
from actline.models.feature_groups import Floats, l2_normalize
from actline.runtime.cache import Arrays
from actline.runtime.devices import DeviceConfig
from actline.video.source import VideoSource

Samples = NDArray[np.float16]

# Each group's weight. "grid" suits steps that have a fixed position in the frame, and "centered"
# those that happen anywhere.
FEATURE_SETS = {
    "grid": {"flow": 1, "appearance": 0.7, "flow_rows": 0.7, "foreground_rows": 0.7, "camera": 1},
    "centered": {
        "centered_flow": 1,
        "flow_rows": 1.3,
        "direction": 0.7,
        "foreground_rows": 0.7,
        "camera": 1,
    },
}
_COMPONENT_COUNTS = {"flow": 48, "flow_rows": 24}  # 32 for the other groups
# A group is read before and after each sample: (offset, Gaussian sigma, weight), in samples.
_MOTION_CONTEXT = [(0, 1.5, 1.25), (5, 2, 1.05), (12, 4, 1.05), (25, 7, 0.85), (45, 12, 0.9)]
_STATIC_CONTEXTS: dict[str, list[tuple[int, float, float]]] = {
    "appearance": [(0, 2, 0.7), (15, 4, 0.5)],
    "foreground_rows": [(0, 2, 0.7), (15, 4, 0.5)],
    "encoder": [(0, 2, 1.0)],
}
_BACKGROUND_SAMPLES, _BASELINE_SAMPLES = (
    30 * SAMPLE_RATE,
    60 * SAMPLE_RATE,
)  # the lengths of two moving averages
_WHITENING = 0.15  # the power of each component's variance that is divided out
_BLUR_SIGMA, _CROP_SIGMA, _CROP_SIZE = 0.15, 0.06, 0.4  # fractions of the frame's width
_MIN_CAMERA_SPEED = 0.5  # pixels a sample; slower motion is shake
_BLOCK_SIZE, _BLOCK_MARGIN = 8192, 750  # samples; the margin covers every filter's radius
_MAX_PCA_SAMPLES = 10_000


def read_samples(
    video: VideoSource, encoder: EncoderSpec | None, device: DeviceConfig, cache: bool
) -> Samples:
    """[T, F]: the stabilised dense features, and then any `encoder`'s embedding at that time."""
    features = extract_dense_features(video, cache, stabilize=True)
    if encoder is None:
        return features
    seconds = get_clip_seconds(encoder)
    spans = split_evenly(video, video.start, video.end, round((video.end - video.start) / seconds))
    clips = np.array(
        [w.clip for w in encode_spans(encoder, device, video, spans, cache)], np.float16
    )
    nearest = np.searchsorted([end for _, end in spans[:-1]], get_sample_times(video), side="right")
    return np.hstack([features, clips[nearest]])


def get_clip_seconds(encoder: EncoderSpec) -> int:
    """The duration that one embedding of `encoder` describes."""
    return 2 if encoder.sampler.frames > 1 else 1


def get_flow(shot: Samples) -> Floats:
    """[T, 4, rows, columns]. The first sample's flow crosses a cut, so it is replaced."""
    flow = shot[:, FLOW].astype(np.float32)
    flow[0] = flow[1] if len(flow) > 1 else 0
    return flow.reshape(len(shot), -1, *GRIDS["flow"])


def get_camera_velocity(shot: Samples, sigma: float) -> Floats:
    """[T, 2]: the camera's shifts, smoothed over `sigma` samples."""
    shifts = shot[:, CAMERA].astype(np.float32)
    shifts[0] = 0
    return np.asarray(scipy.ndimage.gaussian_filter1d(shifts, sigma, 0))


def blur_grids(grids: Floats, sigma: float) -> Floats:
    """Blur the last two axes, with `sigma` in cells."""
    vertical, horizontal = (
        scipy.ndimage.gaussian_filter1d(np.eye(size, dtype=np.float32), sigma, 0)
        for size in grids.shape[-2:]
    )
    return np.asarray(vertical @ grids @ horizontal.T)


def _crop_around_motion(values: Floats, energy: Floats) -> Floats:
    """Sample 5 x 5 points of `values` [T, C, H, W] around the centroid of `energy` [T, H, W]."""
    height, width = energy.shape[1:]
    rows, columns = np.arange(height, dtype=np.float32), np.arange(width, dtype=np.float32)
    moments = np.column_stack([energy.sum((1, 2)), energy.sum(2) @ rows, energy.sum(1) @ columns])
    moments /= np.sqrt(moments[:, :1]) + 1e-6
    # The wider filter keeps the centroid in place while the subject pauses.
    narrow, wide = (scipy.ndimage.gaussian_filter1d(moments, sigma, 0) for sigma in (3, 25))
    moments = narrow + 0.02 * wide
    centroids = moments[:, 1:] / (moments[:, :1] + 1e-9)
    points = centroids[..., None] + _CROP_SIZE * width * np.linspace(-0.5, 0.5, 5, dtype=np.float32)
    vertical, horizontal = (
        np.exp(-0.5 * ((cells - points[:, None, axis, :, None]) / (_CROP_SIGMA * width)) ** 2)
        for axis, cells in enumerate((rows, columns))
    )
    return np.asarray(vertical @ values @ horizontal.mT)


def _compute_groups(shot: Samples, feature_set: str) -> dict[str, Floats]:
    """[T, F] for each group of `feature_set`, and for the encoder if `shot` has its columns."""
    speeds = get_flow(shot) ** 2
    image = shot[:, APPEARANCE].astype(np.float32).reshape(-1, *GRIDS["appearance"])
    foreground = image - scipy.ndimage.uniform_filter1d(image, _BACKGROUND_SAMPLES, 0)
    velocity = get_camera_velocity(shot, 1)
    groups = {
        "foreground_rows": np.abs(foreground).mean(2),
        "camera": np.log1p((np.hstack([velocity, -velocity]) - _MIN_CAMERA_SPEED).clip(0)),
    }
    if feature_set == "grid":
        groups["flow"] = blur_grids(np.sqrt(speeds), _BLUR_SIGMA * speeds.shape[-1])
        groups["appearance"] = blur_grids(foreground, _BLUR_SIGMA * image.shape[-1])
        groups["flow_rows"] = np.sqrt(speeds.mean(3))
    else:  # The lower power gives more weight to a limb's small motions.
        groups["centered_flow"] = _crop_around_motion(speeds**0.3, speeds.sum(1) ** 2)
        groups["flow_rows"] = speeds.mean(3) ** 0.3
        totals = speeds.mean((2, 3))
        groups["direction"] = (totals - totals[:, [1, 0, 3, 2]]).clip(0) ** 0.3  # less the opposite
    if shot.shape[1] > STABILIZED_WIDTH:
        groups["encoder"] = shot[:, STABILIZED_WIDTH:].astype(np.float32)
    return {name: values.reshape(len(shot), -1) for name, values in groups.items()}


def _iter_blocks(shot: Samples) -> Iterator[tuple[Samples, slice]]:
    """Blocks with a margin on both sides, each with the slice that excludes its margins."""
    for start in range(0, len(shot), _BLOCK_SIZE):
        margin = min(start, _BLOCK_MARGIN)
        block = shot[start - margin : start + _BLOCK_SIZE + _BLOCK_MARGIN]
        yield block, slice(margin, margin + _BLOCK_SIZE)


@dataclass(frozen=True)
class Vectorizer:
    """A feature set with a fitted PCA: `GROUP_mean` and `GROUP_axes` in `arrays`."""

    feature_set: str
    arrays: Arrays

    @classmethod
    def fit(cls, shots: Sequence[Samples], feature_set: str, encoder_weight: float) -> Self:
        """After its projection, each group's total variance is its weight squared."""
        stride = max(2, sum(map(len, shots)) // _MAX_PCA_SAMPLES)
        parts = [
            {
                name: scipy.ndimage.uniform_filter1d(values, 3, 0)[rows][::stride].copy()
                for name, values in _compute_groups(block, feature_set).items()
            }
            for shot in shots
            for block, rows in _iter_blocks(shot)
        ]
        arrays, weights = {}, FEATURE_SETS[feature_set] | {"encoder": encoder_weight}
        for name in parts[0]:
            values = np.concatenate([part[name] for part in parts])
            values -= (mean := values.mean(0))
            variances, axes = np.linalg.eigh(values.T @ values / len(values))
            count = _COMPONENT_COUNTS.get(name, 32)
            # A static camera's tiny shifts must not be scaled up to unit variance.
            variances = np.maximum(variances[-count:], 1e-4 * variances[-1])
            variances += 0.01 if name == "camera" else 1e-8
            scales = variances**-_WHITENING / (variances ** (1 - 2 * _WHITENING)).sum() ** 0.5
            arrays[f"{name}_mean"] = mean
            arrays[f"{name}_axes"] = weights[name] * axes[:, -count:] * scales
        return cls(feature_set, arrays)

    def transform(
        self, shot: Samples, time_scale: float, is_ongoing: bool = False
    ) -> Iterator[Floats]:
        """Blocks of unit vectors, one for each sample. `time_scale` stretches the context."""
        for block, rows in _iter_blocks(shot):
            groups = _compute_groups(block, self.feature_set)
            parts = (
                self._add_context(name, groups[name], time_scale, is_ongoing)
                for name in sorted(groups)
            )
            yield l2_normalize(np.hstack([array[rows] for part in parts for array in part]))

    def _add_context(
        self, name: str, values: Floats, time_scale: float, is_ongoing: bool
    ) -> Iterator[Floats]:
        mean, axes = self.arrays[f"{name}_mean"], self.arrays[f"{name}_axes"]
        context = _STATIC_CONTEXTS.get(name, _MOTION_CONTEXT)
        padding = round(context[-1][0] * time_scale) + 3
        values = (values - mean) @ axes
        if self.feature_set == "centered":  # People differ in how much they move.
            values -= scipy.ndimage.uniform_filter1d(values, _BASELINE_SAMPLES, 0)
        padded = np.pad(values, ((padding, padding), (0, 0)), "edge")
        if name not in _STATIC_CONTEXTS:  # Nothing moves outside the shot.
            padded[:padding] = padded[-padding:] = -mean @ axes
            if is_ongoing:  # The unknown future is taken to be the training mean.
                padded[-padding:] = 0
        for offset, sigma, weight in context:
            smoothed = scipy.ndimage.gaussian_filter1d(padded, sigma * time_scale, 0, truncate=3)
            for sign in (-1, 1) if offset else (0,):
                yield (
                    weight * smoothed[padding + sign * round(offset * time_scale) :][: len(values)]
                )
