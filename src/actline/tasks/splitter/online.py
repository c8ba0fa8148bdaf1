"""Finding the cuts of a live stream, with a look-ahead of one to two seconds."""

import math

import numpy as np

from actline.tasks.splitter.peaks import MAX_BLANK_SECONDS
from actline.tasks.splitter.predict import Boundary, Splitter
from actline.tasks.splitter.sampling import FrameSampler
from actline.video.source import VideoSource

_LOOK_AHEAD_SECONDS = {"cut": 1.0, "gradual": 2.0}
_SETTLED_SECONDS = 2.5  # No further boundary is accepted this long before the latest frame.
_CONTEXT_SECONDS = 5.0  # that the splitter reads before the first unsettled frame
_MIN_GRADUAL_DISTANCE = 0.5  # seconds; further frames can move the centre of a transition
_FADE_SECONDS = 1.0  # after a dark frame, in which a fade may still be in progress
_MAX_STATIC_RANGE = 2.0  # pixel levels, averaged over the picture; below it the model is not run
_FADE_CONTRAST = 6.0  # pixel standard deviation of a frame that is nearly blank


class OnlineCutDetector:
    """Runs `splitter` on the latest frames at each call, and returns each boundary once."""

    def __init__(self, splitter: Splitter) -> None:
        self._splitter, self._settled_time = splitter, 0.0
        self._previous = Boundary(-math.inf, None, 1.0)

    def detect(self, video: VideoSource, is_final: bool) -> tuple[list[Boundary], float]:
        """Return the new final boundaries, and the time up to which no other is expected.

        Args:
            video: The stream's recent frames.
            is_final: Whether no frame will follow.
        """
        splitter, end = self._splitter, video.end
        if self._is_static(_get_tail(video, self._settled_time - _SETTLED_SECONDS)):
            self._settled_time = max(self._settled_time, end - _SETTLED_SECONDS)
            return [], end
        tail = _get_tail(video, self._settled_time - _CONTEXT_SECONDS)
        sampler = FrameSampler(tail, splitter.config)
        evidence = splitter.compute_evidence(sampler)
        times, contrast = np.array(sampler.times), np.array(sampler.contrast)
        is_fading = (contrast[times > end - _FADE_SECONDS] < _FADE_CONTRAST).any()
        boundaries, horizon, previous = [], end, self._previous
        for boundary in splitter.decode_boundaries(evidence, times, contrast):
            is_gradual = "gradual" in (boundary.transition, previous.transition)
            if boundary.time <= max(
                self._settled_time, previous.time + _MIN_GRADUAL_DISTANCE * is_gradual
            ):
                continue
            look_ahead = _LOOK_AHEAD_SECONDS[boundary.transition or "cut"]
            if is_fading and boundary.transition == "gradual":  # It may merge with a fade-in.
                look_ahead = MAX_BLANK_SECONDS + _FADE_SECONDS
            if not is_final and boundary.time > end - look_ahead:
                horizon = boundary.time
                break
            boundaries.append(boundary)
            self._previous = boundary
        if horizon == end:
            self._settled_time = max(self._settled_time, end - _SETTLED_SECONDS)
        return boundaries, horizon

    def _is_static(self, video: VideoSource) -> bool:
        height, width, _ = self._splitter.encoder_spec.sample_shape
        green = np.concatenate(
            [batch[..., 1] for _, batch in video.iter_low_res_batches(width, height)]
        )
        return bool(np.ptp(green, axis=0).mean() < _MAX_STATIC_RANGE)


def _get_tail(video: VideoSource, start: float) -> VideoSource:
    return video.get_subclip(video.get_frame_range(max(start, video.start), None))
