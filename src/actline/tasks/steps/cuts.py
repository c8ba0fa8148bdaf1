"""Finding the cuts in a recording, with the shot splitter run only where the frames change."""

import numpy as np
import scipy  # Its modules load on first use, so other commands do not wait for them.
from numpy.typing import NDArray

from actline.encoders.dense_motion import (
    APPEARANCE,
    CAMERA,
    RESIDUAL,
    SAMPLE_RATE,
    get_sample_times,
)
from actline.runtime.devices import DeviceConfig
from actline.tasks.splitter.detector import detect_boundaries
from actline.tasks.splitter.predict import Boundary, Splitter
from actline.video.source import VideoSource
from actline.video.stream import TIME_TOLERANCE

# In levels of the contrast-normalised frames.
_SPIKE_RATIO, _MIN_SPIKE, _MIN_APPEARANCE_CHANGE = 1.5, 1.5, 15
_CONTEXT_SAMPLES = 2 * SAMPLE_RATE  # that the splitter reads on each side of a candidate
_MIN_PAN_SPEED = 1  # pixels a sample


def find_candidates(samples: NDArray[np.float16]) -> NDArray[np.bool_]:
    """The samples with a spike in the alignment residual, or with a new image within a second."""
    residuals = samples[:, RESIDUAL].astype(np.float32)
    baseline = scipy.ndimage.median_filter(residuals, 5, mode="mirror")
    indices = np.arange(0, len(samples), SAMPLE_RATE // 2)
    before, after = (
        samples[(indices + offset).clip(0, len(samples) - 1), APPEARANCE]
        for offset in (-SAMPLE_RATE // 2, SAMPLE_RATE // 2)
    )
    changes = (
        np.abs(after - before).mean(1, dtype=np.float32).repeat(SAMPLE_RATE // 2)[: len(samples)]
    )
    is_spike = residuals > _SPIKE_RATIO * baseline + _MIN_SPIKE
    return np.asarray(is_spike | (changes > _MIN_APPEARANCE_CHANGE))


def detect_cuts(
    video: VideoSource, samples: NDArray[np.float16], device: DeviceConfig, cache: bool
) -> list[Boundary]:
    """The shot boundaries of `video`, whose stabilised dense features are `samples`."""
    is_near = scipy.ndimage.maximum_filter1d(find_candidates(samples), 2 * _CONTEXT_SAMPLES + 1)
    edges = np.flatnonzero(np.diff(is_near, prepend=False, append=False))
    if not len(edges):
        return []
    splitter, cuts = Splitter.load(None, "shot", device), []
    for start, end in np.append(get_sample_times(video), video.end)[edges].reshape(-1, 2).tolist():
        cuts += detect_boundaries(
            video.get_subclip(video.get_frame_range(start, end)), splitter, cache
        )

    def is_pan(index: int) -> bool:
        """The splitter can take a fast pan for a dissolve."""
        shifts = samples[max(index - 3, 0) : index + 3, CAMERA]
        return bool(np.abs(np.median(shifts, axis=0)).sum() >= _MIN_PAN_SPEED)

    return [
        cut
        for cut in cuts
        if cut.transition == "cut" or not is_pan(get_sample_index(video, cut.time))
    ]


def get_sample_index(video: VideoSource, time: float) -> int:
    """The index of the first sample at or after `time`."""
    return int(np.ceil((time - video.start - TIME_TOLERANCE) * SAMPLE_RATE))
