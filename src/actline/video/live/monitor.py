"""The picture of a live source for a viewer, delayed so that people's boxes match it."""

import math
import threading
from collections import deque
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import av

from actline.video.preview import PREVIEW_SIZE, encode_jpeg, fit_size
from actline.video.render import Display, Region, Renderer
from actline.video.stream import TimedFrame

_FRAME_INTERVAL = 0.08  # seconds between buffered frames
_MAX_DELAY = 6.0  # seconds
_MAX_BOX_AGE = 2.0  # seconds after which boxes are no longer shown
_BOX_HISTORY = 32  # calls of `add_boxes`, over which the delay is the longest lag


class View(NamedTuple):
    """`boxes` are x, y, width and height by person, as fractions of the picture's size."""

    time: float
    jpeg: bytes
    boxes: dict[int, list[float]]


class _BoxSample(NamedTuple):
    time: float
    boxes: Mapping[int, Region]
    lag: float  # of the previous sample behind the latest frame, when this one arrived


class Monitor:
    """Keeps the recent frames and boxes of one source. Its methods may run on different threads."""

    def __init__(self, display: Display) -> None:
        self._display, size = display, fit_size(display.width, display.height, PREVIEW_SIZE)
        self._shrinker = Renderer(display, Region(0, 0, display.width, display.height), *size)
        self._renderer = self._shrinker.copy()
        self._frames: deque[TimedFrame] = deque(maxlen=round(_MAX_DELAY / _FRAME_INTERVAL))
        self._samples: deque[_BoxSample] = deque(maxlen=_BOX_HISTORY)
        self._time = -math.inf  # of the latest frame
        self._view: View | None = None
        self._lock, self._view_lock = threading.Lock(), threading.Lock()

    def add_frame(self, time: float, frame: av.VideoFrame, is_viewed: bool) -> None:
        """Without a viewer or without boxes, only a reference to the latest frame is kept."""
        self._time = time
        if not (is_viewed and self._samples):
            with self._lock:
                self._frames.clear()
                self._frames.append((time, frame))
        elif not self._frames or time - self._frames[-1][0] >= _FRAME_INTERVAL - 1e-3:
            frame = self._shrinker.shrink(frame)
            with self._lock:
                self._frames.append((time, frame))

    def add_boxes(self, time: float, boxes: Mapping[int, Region]) -> None:
        with self._lock:
            lag = self._time - (self._samples[-1].time if self._samples else time)
            self._samples.append(_BoxSample(time, boxes, lag if lag < _MAX_DELAY else 0.0))

    def get_view(self) -> View | None:
        with self._view_lock:
            with self._lock:
                frames, samples = list(self._frames), list(self._samples)
            if not frames:
                return None
            target = frames[-1][0] - max((sample.lag for sample in samples), default=0.0)
            time, frame = next((item for item in reversed(frames) if item[0] <= target), frames[0])
            if not self._view or time > self._view.time:  # A longer delay pauses the picture.
                self._view = View(time, encode_jpeg(self._renderer(frame)), {})
            return self._view._replace(boxes=self._interpolate_boxes(samples, self._view.time))

    def _interpolate_boxes(self, samples: list[_BoxSample], time: float) -> dict[int, list[float]]:
        """Boxes are held, and not extrapolated, after the last sample."""
        if not samples:
            return {}
        pairs = (pair for pair in pairwise(samples) if pair[0].time <= time < pair[1].time)
        first, second = next(pairs, (samples[-1], samples[-1]))
        if min(abs(time - first.time), abs(time - second.time)) > _MAX_BOX_AGE:
            return {}
        weight = (time - first.time) / (second.time - first.time or math.inf)
        sizes = (self._display.width, self._display.height) * 2
        return {
            person: [
                round((a + weight * (b - a)) / size, 4)
                for a, b, size in zip(box, second.boxes.get(person, box), sizes, strict=True)
            ]
            for person, box in first.boxes.items()
        }
