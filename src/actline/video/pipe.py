"""Video from standard input or a FIFO, read while it is being written."""

from collections.abc import Iterator
from fractions import Fraction
from io import Reader
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from actline.errors import InputError, describe_error
from actline.parallel import get_core_count
from actline.progress import record_heartbeat
from actline.video.container import select_video_stream, skip_loop_filter
from actline.video.index import DISCONTINUOUS_FORMATS, MAX_JUMP_SECONDS
from actline.video.render import Display
from actline.video.stream import MAX_FRAMES, MAX_PIXELS, FrameStream, ReadOptions, TimedFrame

SEEKING_ADVICE = "an MP4 must be fragmented or have its index first (-movflags faststart)"


def open_pipe_container(file: Reader[bytes], name: str) -> InputContainer:
    # No protocol is allowed, so a playlist cannot open another file or an address.
    limits = {"protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}
    try:
        return av.open(file, "r", options=limits)
    except av.FFmpegError as error:
        cause = f"is not a video in a known format ({describe_error(error)})"
        raise InputError(name, cause) from error


def get_nominal_rate(stream: VideoStream) -> Fraction:
    rate = stream.guessed_rate or stream.average_rate or Fraction(25)
    return Fraction(rate.numerator, rate.denominator)


class PipeStream(FrameStream):
    def __init__(self, name: str, file: BinaryIO, options: ReadOptions) -> None:
        self.name, self._file = name, file
        self._damage_time: float | None = None
        self._container = open_pipe_container(file, name)
        self._stream = stream = select_video_stream(self._container, name)
        stream.cctx.thread_type, stream.cctx.thread_count = "AUTO", min(get_core_count(), 16)
        skip_loop_filter(stream, "noref")
        self._times, self.edges, self.span = np.zeros(1024), np.zeros(1), range(0)
        self._frames = self._decode_frames()
        if (frame := next(self._frames, None)) is None:
            raise InputError(name, f"0 frames could be decoded from the pipe; {SEEKING_ADVICE}")
        display = Display.from_frame(frame, float(stream.sample_aspect_ratio or 1))
        super().__init__(name, display, get_nominal_rate(stream), options)
        self.first_frame, self._origin = frame, frame.time or 0.0
        self._append_time(frame)

    @property
    def damage(self) -> str | None:
        if self._damage_time is None:
            return None
        return f"is damaged at {self._damage_time:.2f} s; it was read to {self.end:.2f} s"

    def iter_frames(self) -> Iterator[TimedFrame]:
        with self._file, self._container:
            yield 0.0, self.first_frame
            for frame in self._frames:
                yield self._append_time(frame), frame

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        try:
            for packet in self._container.demux(self._stream):
                record_heartbeat()
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    self._record_damage()
                    continue
                for frame in frames:
                    if frame.is_corrupt:
                        self._record_damage()
                    yield frame
        except av.FFmpegError, IndexError:  # PyAV fails on a stream that appears mid-file.
            self._record_damage()

    def _record_damage(self) -> None:
        if self._damage_time is None:
            self._damage_time = self.duration

    def _append_time(self, frame: av.VideoFrame) -> float:
        """Add the frame to `edges`. Without a usable timestamp it follows the previous frame."""
        count, time = self.frame_count, self.duration
        if count >= MAX_FRAMES:
            raise InputError(self.name, f"has more than the limit of {MAX_FRAMES:,} frames")
        if count and frame.time is not None:
            step = frame.time - self._origin - self._times[count - 1]
            may_jump = self._container.format.name in DISCONTINUOUS_FORMATS
            if step <= 0 or (may_jump and step > MAX_JUMP_SECONDS):
                self._origin = frame.time - time
            time = frame.time - self._origin
        if count + 2 > len(self._times):
            self._times = np.resize(self._times, 2 * len(self._times))
        self._times[count : count + 2] = time, time + 1 / self.rate
        self.edges, self.span = self._times[: count + 2], range(count + 1)
        return time
