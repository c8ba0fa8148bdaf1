"""Decoding a live source on background threads, skipping packets when analysis lags."""

import math
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import av
from av.video.stream import VideoStream

from actline.errors import InputError
from actline.video.live.consumer import Consumer
from actline.video.live.demuxer import Connection, Demuxer, StatusCallback
from actline.video.live.recent import RecentClip
from actline.video.live.sources import LiveSource
from actline.video.pipe import SEEKING_ADVICE
from actline.video.render import Display, Renderer
from actline.video.stream import FrameStream, ReadOptions

_QUEUE_SIZE = 128  # frames
# Packets are skipped from this lag in seconds, until a key frame with at most the second lag.
_MAX_LAG, _RESUME_LAG = 6.0, 3.0
_STALL_SECONDS, _POLL_SECONDS = 5.0, 0.25
_MIN_GAP_SECONDS, _MIN_GAP_INTERVALS = 1.0, 3
_DAMAGE_REPORT_SECONDS = 60.0  # of stream time between two reports


class LiveFrame(NamedTuple):
    time: float
    deadline: float  # see `DeadlineClock`
    frame: av.VideoFrame


class LiveReader:
    """Decodes `source` into a bounded queue of downscaled frames.

    Args:
        source: What to read.
        options: Only `crop` is used.
        create_renderer: Gives the renderer whose `shrink` is applied to each frame.
        consumers: They receive the packets and the full-size frames.
        report_status: Called from any thread.
    """

    template: RecentClip  # the source's format, which is set before the first frame is queued

    def __init__(
        self,
        source: LiveSource,
        options: ReadOptions,
        create_renderer: Callable[[FrameStream], Renderer],
        consumers: Sequence[Consumer],
        report_status: StatusCallback,
    ) -> None:
        self._name, self._options, self._create_renderer = source.name, options, create_renderer
        self._consumers, self._report_status = consumers, report_status
        self._demuxer = Demuxer(source, consumers, report_status)
        self._frames: queue.Queue[LiveFrame | None] = queue.Queue(_QUEUE_SIZE)
        self._error: BaseException | None = None
        self._renderer: Renderer | None = None
        self._size: tuple[int, int] | None = None
        self._time, self._interval, self._damage_time = -math.inf, 0.0, -math.inf
        self._has_started = threading.Event()
        self.get_lag = self._demuxer.get_lag

    @property
    def has_backlog(self) -> bool:
        """Whether more has been received than `iter_frames` has yielded."""
        return not self._frames.empty() or self._demuxer.has_backlog

    def start(self) -> None:
        # A thread that waits for a pipe cannot be interrupted, so it must not be joined at exit.
        for arguments in (self._demuxer.run, self._demuxer.close), (self._decode, self.stop):
            threading.Thread(target=self._run_thread, args=arguments, daemon=True).start()

    def stop(self) -> None:
        """Stop reading. `iter_frames` ends after the frames that are already decoded."""
        self._demuxer.stop()
        self._frames.shutdown()
        self._has_started.set()

    def wait_until_started(self) -> bool:
        """Wait for the first frame, and return whether there is one."""
        self._has_started.wait()
        return self._renderer is not None

    def iter_frames(self) -> Iterator[LiveFrame | None]:
        """Yield each frame, and None at the end and wherever frames may be missing.

        Raises:
            InputError: After the last frame, if the source cannot be read further.
        """
        is_stalled = False
        while True:
            try:
                item = self._frames.get(timeout=_POLL_SECONDS)
            except queue.ShutDown:
                break
            except queue.Empty:
                if not is_stalled and self._demuxer.is_overdue(_STALL_SECONDS + self._interval):
                    is_stalled = True
                    self._report_status("stalled", f"no frame for {_STALL_SECONDS:g} s")
                continue
            if item and is_stalled:
                self._report_status("resumed", "frames are arriving again")
            is_stalled &= not item
            yield item
        yield None
        if self._error:
            raise self._error

    def _run_thread(self, run: Callable[[], None], finish: Callable[[], None]) -> None:
        try:
            run()
        except queue.ShutDown:
            pass
        except BaseException as error:
            self._error = self._error or error
        finally:
            finish()

    def _decode(self) -> None:
        connection, number, is_skipping = None, 0, False
        for item in self._demuxer.iter_packets():
            lag, packet = self.get_lag(item.deadline), item.packet
            if packet is None:
                self._decode_packet(item.connection, None, item.deadline)
                self._frames.put(None)
                continue
            if not is_skipping and (lag > _MAX_LAG or item.number > number + 1):
                is_skipping = True
                if connection:
                    self._decode_packet(connection, None, item.deadline)
                    connection.decoder.flush_buffers()
                self._frames.put(None)
                self._report_status("slow", "analysis cannot keep up, so frames are skipped")
            connection, number = item.connection, item.number
            if is_skipping and packet.is_keyframe and lag <= _RESUME_LAG:
                is_skipping = False
            if not is_skipping:
                self._decode_packet(connection, packet, item.deadline)
        if not self._renderer and not self._demuxer.stopped.is_set():
            raise InputError(self._name, f"0 frames could be decoded; {SEEKING_ADVICE}")

    def _decode_packet(
        self, connection: Connection, packet: av.Packet[VideoStream] | None, deadline: float
    ) -> None:
        """Queue the frames of `packet`, or with None those that the decoder still holds."""
        frames, is_damaged = [], True
        with suppress(av.FFmpegError):
            frames = connection.decoder.decode(packet)
            is_damaged = any(each.is_corrupt for each in (*frames, packet) if each)
        if packet and is_damaged and self._time >= self._damage_time + _DAMAGE_REPORT_SECONDS:
            self._damage_time = max(self._time, 0)
            self._report_status("damaged", f"damaged data at {self._damage_time:.2f} s")
        for frame in frames:
            self._queue_frame(connection, frame, deadline)

    def _queue_frame(self, connection: Connection, frame: av.VideoFrame, deadline: float) -> None:
        duration, previous = float(1 / connection.rate), self._time
        if frame.pts is None:
            frame_time = max(previous + duration, 0)
        elif (frame_time := frame.pts * connection.time_base) < 0:
            return  # It precedes the first key frame.
        self._time = frame_time if frame_time > previous else previous + duration / 2
        if self._renderer is None:
            display = Display.from_frame(frame, connection.pixel_aspect)
            self.template = RecentClip(self._name, display, connection.rate, self._options)
            self._renderer = self._create_renderer(self.template)
            self._has_started.set()
        else:
            interval, self._interval = self._interval, self._time - previous
            if self._interval > max(_MIN_GAP_SECONDS, _MIN_GAP_INTERVALS * max(duration, interval)):
                self._frames.put(None)
        if self._size not in (None, (frame.width, frame.height)):
            self._report_status("resized", f"{frame.width}x{frame.height} from {self._time:.2f} s")
        self._size = frame.width, frame.height
        for consumer in self._consumers:
            consumer.on_frame(self._name, self._time, frame, self.template.display)
        self._frames.put(LiveFrame(self._time, deadline, self._renderer.shrink(frame)))
