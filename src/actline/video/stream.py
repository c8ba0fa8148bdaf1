"""The interface of every input: frames with timestamps, in order, with no known end."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import islice
from pathlib import Path

import av
import numpy as np
from numpy.typing import ArrayLike, NDArray

from actline.errors import InputError, UsageError
from actline.results import MediaInfo
from actline.video.render import Display, Pixels, Region, Renderer

MAX_PIXELS = 16384 * 8192
MAX_FRAMES = 10_000_000  # 46 hours at 60 frames a second
TIME_TOLERANCE = 1e-4  # seconds; more than any rounding error, less than any frame
FRAME_BATCH_SIZE = 64

Span = tuple[float, float]  # seconds
TimedFrame = tuple[float, av.VideoFrame]
FrameBatch = tuple[NDArray[np.float64], Pixels]  # times [T] and images [T, H, W, 3]


@dataclass(frozen=True)
class ReadOptions:
    """Which part of an input to read. `fps` is the rate of arrays and directories of frames."""

    start: float | None = None
    end: float | None = None
    crop: tuple[int, int, int, int] | None = None
    fps: float | None = None

    def __post_init__(self) -> None:
        if self.start is not None and not 0 <= self.start < math.inf:
            raise UsageError(f"start must be 0 or more seconds, not {self.start}")
        if self.end is not None and not self.end > (self.start or 0):
            raise UsageError(f"end must come after the start, and is {self.end}")
        if self.fps is not None and not 0.001 <= self.fps <= 5000:
            raise UsageError(f"the frame rate must be between 0.001 and 5000, not {self.fps}")
        if self.crop is not None and (
            len(self.crop) != 4 or min(self.crop[:2]) < 0 or min(self.crop[2:]) < 1
        ):
            raise UsageError("crop must be X,Y,W,H in pixels, with a width and height of 1 or more")


class FrameStream(ABC):
    """Frames that can be read once, in order.

    `edges` holds the start of each frame and, last, the end of the final one. `span` is the range
    of frames to read. In a stream without an index, both grow as frames are read.
    """

    edges: NDArray[np.float64]
    span: range
    path: Path | None = None
    temporary_directory: object = None  # holds `path` if that is a copy, while this object lives
    is_still = False
    media: MediaInfo | None = None
    clock_start = 0.0  # the first frame's time on the container's clock
    timecode: str | None = None
    reel: str | None = None

    def __init__(self, name: str, display: Display, rate: Fraction, options: ReadOptions) -> None:
        self.name, self.display, self.rate = name, display, rate
        self.region = Region(*(options.crop or (0, 0, display.width, display.height)))
        x, y, width, height = self.region
        if x + width > display.width or y + height > display.height:
            size = f"{display.width}x{display.height}"
            raise InputError(name, f"the crop {x},{y},{width},{height} leaves the {size} picture")

    @property
    def frame_count(self) -> int:
        return len(self.edges) - 1

    @property
    def duration(self) -> float:
        return float(self.edges[-1])

    @property
    def start(self) -> float:
        return float(self.edges[self.span.start])

    @property
    def end(self) -> float:
        return float(self.edges[self.span.stop])

    @property
    def damage(self) -> str | None:
        """The corruption that has been found so far, and how far the input was read."""
        return None

    @property
    def identity(self) -> object | None:
        """Changes whenever the pixels may have. None means that nothing can be cached."""
        return None

    @property
    def low_res_identity(self) -> object | None:
        """As `identity`, for the pixels of `iter_low_res_batches`."""
        return self.identity

    @property
    def keyframe_indices(self) -> NDArray[np.int64]:
        """The ascending indices of the frames that are known to decode without any other."""
        return np.zeros(0, np.int64)

    def require_unchanged(self) -> None:  # noqa: B027
        """Raise if the file was replaced or rewritten since it was opened."""

    def get_frame_indices_at(self, times: ArrayLike) -> NDArray[np.int64]:
        """The indices of the frames that are displayed at `times`."""
        following = np.searchsorted(self.edges, np.asarray(times) + TIME_TOLERANCE, side="right")
        return np.asarray(np.clip(following - 1, 0, self.frame_count - 1))

    def get_frame_range(self, start: float, end: float | None) -> range:
        """The frames that are displayed from `start` until `end`: at least one."""
        first = int(self.get_frame_indices_at(start))
        stop = int(np.searchsorted(self.edges[:-1], (end or math.inf) - TIME_TOLERANCE))
        return range(first, max(stop, first + 1))

    def create_renderer(self, width: int, height: int, region: Region | None = None) -> Renderer:
        """Renders `region`, by default the crop, at the given size."""
        return Renderer(self.display, region or self.region, width, height)

    @abstractmethod
    def iter_frames(self) -> Iterator[TimedFrame]:
        """Every frame of the span, with its time."""

    def iter_shrunk_frames(self, renderer: Renderer) -> Iterator[TimedFrame]:
        """Every frame of the span after `renderer.shrink`."""
        return ((time, renderer.shrink(frame)) for time, frame in self.iter_frames())

    def iter_low_res_batches(self, width: int, height: int) -> Iterator[FrameBatch]:
        """Batches of all the span's frames, tiny and inexact: enough for boundaries and motion."""
        return self._render_low_res(self.iter_frames(), width, height)

    def _render_low_res(
        self, frames: Iterator[TimedFrame], width: int, height: int
    ) -> Iterator[FrameBatch]:
        # A frame that is displayed for long is requested many times.
        render = lru_cache(1)(Renderer(self.display, self.region, width, height, low_res=True))
        while batch := [(time, render(frame)) for time, frame in islice(frames, FRAME_BATCH_SIZE)]:
            times, images = zip(*batch, strict=True)
            yield np.array(times), np.stack(images)
