"""Random access to the recent frames of a stream, so that stages share one decoding pass."""

import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from operator import itemgetter

import av
import numpy as np
from numpy.typing import NDArray

from actline.errors import InputError
from actline.video.file import VideoFile
from actline.video.pipe import PipeStream
from actline.video.render import Renderer
from actline.video.source import VideoSource
from actline.video.stream import TIME_TOLERANCE, FrameStream, ReadOptions, TimedFrame

_MAX_BYTES = 320 * 2**20
_MAX_PIPE_BYTES = 2**31  # A pipe cannot be decoded again.
_MAX_SEEK_FRAMES = 300  # after a keyframe. Each seek decodes them again.


class FrameBuffer(VideoSource):
    """Keeps the frames of the last `seconds` before the last `frame_count` frames, downscaled.

    `renderer` gives the same pixels from them as from the stream's own frames.
    """

    def __init__(
        self, stream: VideoFile | PipeStream, renderer: Renderer, seconds: float, frame_count: int
    ) -> None:
        super().__init__(stream.name, stream.display, stream.edges, stream.rate, ReadOptions())
        self.region, self.span = stream.region, stream.span
        self._stream, self._frames = stream, stream.iter_shrunk_frames(renderer)
        self._renderer, self._seconds, self._frame_count = renderer, seconds, frame_count
        planes = renderer.shrink(stream.first_frame).planes
        self.frame_bytes = sum(plane.buffer_size for plane in planes)
        self._ring: deque[TimedFrame] = deque()
        self._evicted_time = -np.inf
        self._decoder_lock, self._ring_lock = threading.Lock(), threading.Lock()

    @property
    def damage(self) -> str | None:
        return self._stream.damage

    @property
    def identity(self) -> object:
        return self._stream.identity

    @property
    def low_res_identity(self) -> object:
        return self.identity and (self.identity, self._renderer.stored_size)

    @property
    def keyframe_indices(self) -> NDArray[np.int64]:
        return self._stream.keyframe_indices

    def iter_frames(self) -> Iterator[TimedFrame]:
        return iter(self._decode_next_frame, None)

    def get_frames_at(self, indices: Sequence[int]) -> Iterator[av.VideoFrame]:
        ring = self._ring
        if not ring and isinstance(self._stream, VideoFile) and self._is_seek_cheaper(indices):
            yield from self._decode_again(self._stream, indices)
            return
        for position, index in enumerate(indices):
            time = self.edges[index] - TIME_TOLERANCE
            while (not ring or ring[-1][0] < time) and self._decode_next_frame():
                pass
            with self._ring_lock:
                row = min(bisect_left(ring, time, key=itemgetter(0)), len(ring) - 1)
                frame = ring[row][1] if ring and time > self._evicted_time else None
            if frame is not None:
                yield frame
            elif isinstance(self._stream, VideoFile):
                yield from self._decode_again(self._stream, indices[position:])
                return
            else:
                raise InputError(self.name, f"frame {index} has left the buffer; save it as a file")

    def _decode_again(self, file: VideoFile, indices: Sequence[int]) -> Iterator[av.VideoFrame]:
        """Downscaled like the buffered frames, so that low-resolution copies are equal too."""
        return map(self._renderer.copy().shrink, file.get_frames_at(indices))

    def _is_seek_cheaper(self, indices: Sequence[int]) -> bool:
        """Whether seeking beats starting the pass, when cuts and earlier features are cached."""
        keyframes = self.keyframe_indices
        preceding = keyframes[keyframes <= min(indices, default=0)].max(initial=0)
        return bool(preceding > self.span.start and indices[0] - preceding <= _MAX_SEEK_FRAMES)

    def _decode_next_frame(self) -> TimedFrame | None:
        ring, count = self._ring, self._frame_count
        with self._decoder_lock:
            if timed_frame := next(self._frames, None):
                with self._ring_lock:
                    self.edges, self.span = self._stream.edges, self._stream.span
                    ring.append(timed_frame)
                    while len(ring) > count + 1 and (
                        ring[1][0] <= ring[-count - 1][0] - self._seconds
                        or len(ring) * self.frame_bytes > _MAX_PIPE_BYTES
                    ):
                        self._evicted_time = ring.popleft()[0]
        return timed_frame


def buffer_frames(
    video: FrameStream, renderer: Renderer, seconds: float, frame_count: int
) -> VideoSource:
    """A `FrameBuffer` of `video`, or `video` itself if it can seek and a buffer would not help."""
    if isinstance(video, PipeStream):
        return FrameBuffer(video, renderer, seconds, frame_count)
    assert isinstance(video, VideoSource)
    if not isinstance(video, VideoFile):
        return video
    starts = video.edges[video.span]
    densest = int((np.searchsorted(starts, starts + seconds) - np.arange(len(starts))).max())
    buffer = FrameBuffer(video, renderer, seconds, frame_count)
    fits = min(densest + frame_count, len(starts)) * buffer.frame_bytes <= _MAX_BYTES
    return buffer if fits else video
