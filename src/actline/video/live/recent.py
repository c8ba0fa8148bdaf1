"""The most recent frames of a live stream, behind the interface of a `VideoSource`."""

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import batched
from typing import NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from actline.video.render import Display, Pixels, Renderer
from actline.video.source import VideoSource
from actline.video.stream import FRAME_BATCH_SIZE, FrameBatch, FrameStream, ReadOptions

_FRAME_SECONDS, _MAX_BYTES = 16.0, 320 * 2**20
_MIN_FRAME_SECONDS = 1e-3  # keeps `edges` ascending when `start` is later than the first frames
_TIMESTAMP_SECONDS = 120.0  # A boundary can be placed this long after its frame was evicted.


class Position(NamedTuple):
    """The start of a frame, as a stream time and as an index into the whole stream."""

    time: float
    frame: int


class _BufferedFrame(NamedTuple):
    frame: av.VideoFrame
    byte_count: int
    low_res_images: dict[object, Pixels]  # by size and region


class RecentClip(VideoSource):
    """An immutable snapshot of `RecentFrames`. Its `span` covers the frames that are buffered.

    `edges` are stream times, and frame indices count from `first_index` of the whole stream.
    """

    def __init__(self, name: str, display: Display, rate: Fraction, options: ReadOptions) -> None:
        FrameStream.__init__(self, name, display, rate, options)
        self._versions, self.edges, self.span = {}, np.zeros(1), range(0)
        self.first_index = 0
        self.frames: Sequence[_BufferedFrame] = ()

    def get_position(self, time: float) -> Position:
        """Return the start of the frame at `time`, or the end of the clip if that is reached."""
        index = self.frame_count if time >= self.duration else int(self.get_frame_indices_at(time))
        return self.get_frame_position(index)

    def get_frame_position(self, index: int) -> Position:
        return Position(round(float(self.edges[index]), 6), self.first_index + index)

    def get_frames_at(self, indices: Sequence[int]) -> Iterator[av.VideoFrame]:
        return (self._get_buffered_frame(index).frame for index in indices)

    def iter_low_res_batches(
        self, width: int, height: int, times: NDArray[np.float64] | None = None
    ) -> Iterator[FrameBatch]:
        """Each frame is rendered once, although consecutive snapshots overlap."""
        times = self.edges[self.span] if times is None else times
        render = Renderer(self.display, self.region, width, height, low_res=True)
        key, indices = (width, height, self.region), self.get_frame_indices_at(times).tolist()
        for rows in batched(range(len(times)), FRAME_BATCH_SIZE, strict=False):
            frames = [self._get_buffered_frame(indices[row]) for row in rows]
            for frame, _, images in frames:
                if key not in images:
                    images[key] = render(frame)
            yield times[list(rows)], np.stack([frame.low_res_images[key] for frame in frames])

    def _get_buffered_frame(self, index: int) -> _BufferedFrame:
        """The oldest buffered frame stands in for one that was evicted."""
        return self.frames[max(index - self.frame_count + len(self.frames), 0)]


class RecentFrames:
    """A ring buffer of consecutive frames, of which the first is at `start`."""

    def __init__(self, template: RecentClip, start: Position) -> None:
        self._template, self._first_index = template, start.frame
        self._times, self._frames = deque([start.time]), deque[_BufferedFrame]()
        self._byte_count = self._new_byte_count = 0  # the latter since the last snapshot

    @property
    def end(self) -> float:
        """The stream time at which the last frame is expected to end."""
        return self._times[-1]

    @property
    def needs_snapshot(self) -> bool:
        """Whether further frames could evict some that the next snapshot must hold."""
        return self._new_byte_count > _MAX_BYTES / 3

    def append(self, time: float, frame: av.VideoFrame) -> None:
        times, frames = self._times, self._frames
        if frames:
            times[-1] = time = max(time, times[-2] + _MIN_FRAME_SECONDS)
        times.append(max(time, times[-1]) + 1 / self._template.rate)
        frames.append(_BufferedFrame(frame, sum(p.buffer_size for p in frame.planes), {}))
        self._byte_count += frames[-1].byte_count
        self._new_byte_count += frames[-1].byte_count
        while len(frames) > 1 and (
            self._byte_count > _MAX_BYTES or time - times[-len(frames)] > _FRAME_SECONDS
        ):
            self._byte_count -= frames.popleft().byte_count
        while len(times) > len(frames) + 1 and time - times[0] > _TIMESTAMP_SECONDS:
            times.popleft()
            self._first_index += 1

    def take_snapshot(self) -> RecentClip:
        clip, self._new_byte_count = copy.copy(self._template), 0
        clip.edges, clip.first_index = np.array(self._times), self._first_index
        clip.frames = tuple(self._frames)
        clip.span = range(clip.frame_count - len(clip.frames), clip.frame_count)
        return clip
