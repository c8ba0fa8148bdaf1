"""Streams that have an index and can seek: a video file, images or an array."""

import copy
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Self

import av
import numpy as np
from numpy.typing import NDArray

from actline.errors import InputError
from actline.video.render import Display
from actline.video.stream import TIME_TOLERANCE, FrameBatch, FrameStream, ReadOptions, TimedFrame

MAX_HOURS = 200


class VideoSource(FrameStream):
    """A stream whose frames can be read in any order, and any number of times."""

    def __init__(
        self,
        name: str,
        display: Display,
        edges: NDArray[np.float64],
        rate: Fraction,
        options: ReadOptions,
        versions: dict[Path, object] | None = None,
    ) -> None:
        super().__init__(name, display, rate, options)
        self._versions, self.edges, start = versions or {}, edges, options.start or 0.0
        if not self.duration <= 3600 * MAX_HOURS:
            raise InputError(name, f"claims to last more than the limit of {MAX_HOURS} hours")
        if start >= self.duration - TIME_TOLERANCE:
            raise InputError(name, f"ends at {self.duration:.3f} s, before the start {start:g} s")
        self.span = self.get_frame_range(start, options.end)

    def get_subclip(self, span: range) -> Self:
        """The same video with another span of frames."""
        if not 0 <= span.start < span.stop <= self.frame_count:
            raise InputError(
                self.name, f"has {self.frame_count} frames, so not {span.start}-{span.stop}"
            )
        other = copy.copy(self)
        other.span = span
        return other

    def require_unchanged(self) -> None:
        for path, version in self._versions.items():
            require_version(path, version)

    def require_intact(self) -> None:
        """Raise if the file is damaged or has changed, since training cannot use a part of it."""
        self.require_unchanged()
        if self.damage:
            raise InputError(self.name, self.damage)

    @abstractmethod
    def get_frames_at(self, indices: Sequence[int]) -> Iterator[av.VideoFrame]:
        """One frame for each of the ascending `indices`, decoding as little else as possible."""

    def iter_frames(self) -> Iterator[TimedFrame]:
        return zip(self.edges[self.span].tolist(), self.get_frames_at(self.span), strict=True)

    def iter_low_res_batches(
        self, width: int, height: int, times: NDArray[np.float64] | None = None
    ) -> Iterator[FrameBatch]:
        """With the ascending `times`, only the frames that are displayed then."""
        if times is None:
            return super().iter_low_res_batches(width, height)
        frames = self.get_frames_at(self.get_frame_indices_at(times).tolist())
        return self._render_low_res(zip(times.tolist(), frames, strict=True), width, height)


def get_file_identity(path: Path) -> tuple[str, int, int, int]:
    status = path.stat()
    # The change time catches an edit that kept the size and restored the modification time.
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def get_file_version(path: Path) -> object:
    """Changes when a file is replaced or rewritten, but not with its permissions or attributes."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def require_version(path: Path, version: object) -> None:
    if get_file_version(path) != version:
        raise InputError(path, "changed while it was being read; run this again once it is written")
