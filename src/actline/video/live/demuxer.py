"""Reading a live source's packets as they arrive, and reconnecting when it fails."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from fractions import Fraction
from typing import NamedTuple

import av
from av.container import InputContainer
from av.stream import Discard
from av.video.stream import VideoStream

from actline.errors import InputError, describe_error
from actline.events import Status
from actline.parallel import get_core_count
from actline.video.container import select_video_stream
from actline.video.index import DISCONTINUOUS_FORMATS
from actline.video.live.clock import DeadlineClock, Resends, StreamClock
from actline.video.live.consumer import Consumer
from actline.video.live.sources import DEFAULT_TIMEOUT, LiveSource, PipeSource
from actline.video.pipe import get_nominal_rate

StatusCallback = Callable[[Status, str], None]

_MAX_QUEUE_SECONDS, _MAX_QUEUE_BYTES = 60.0, 256 * 2**20
_MIN_RETRY_DELAY, _MAX_RETRY_DELAY = 0.5, 10.0  # seconds
_MAX_CONSECUTIVE_ERRORS = 100
# Packets. Decoding starts only at a key frame, and a stream with intra refresh may mark none.
_MAX_KEY_FRAME_INTERVAL = 600
# A pipe carries a recording if it is this many seconds ahead of the wall clock, or if it has filled
# the queue and is ahead by this fraction of the queue's duration.
_RECORDING_LEAD, _RECORDING_LEAD_FRACTION = 10.0, 0.5
_MAX_DECODER_THREADS = 4  # Each delays the output by a frame.
_UNTIMED_FORMATS = "mpjpeg", "mjpeg"  # FFmpeg assumes 25 frames a second.
_AUTHENTICATION_ERRORS = av.HTTPUnauthorizedError, av.HTTPForbiddenError


class Connection(NamedTuple):
    """What decoding needs of a stream. It stays valid after the container is closed."""

    decoder: av.VideoCodecContext
    rate: Fraction
    time_base: float
    pixel_aspect: float


class QueuedPacket(NamedTuple):
    """`packet` is None at the end of a connection. `number` skips where packets were dropped."""

    connection: Connection
    number: int
    time: float
    deadline: float
    packet: av.Packet[VideoStream] | None


class Demuxer:
    """`run` fills a bounded queue, which `iter_packets` empties on another thread.

    A full queue blocks a recording. A live source is never blocked, and loses its oldest packets.
    """

    def __init__(
        self, source: LiveSource, consumers: Sequence[Consumer], report_status: StatusCallback
    ) -> None:
        self._source, self._consumers, self._report_status = source, consumers, report_status
        self._clock, self._deadlines = StreamClock(), DeadlineClock()
        self._queue: deque[QueuedPacket] = deque()
        self._queued_bytes = self._packet_count = 0
        self._condition, self.stopped = threading.Condition(), threading.Event()
        self._has_ended = self._is_ahead = False
        self._deadline = math.inf  # of the latest packet, while connected

    def get_lag(self, deadline: float) -> float:
        """Return the seconds since `deadline`, or minus infinity if the source is not live."""
        return -math.inf if self._is_ahead or self._has_ended else time.monotonic() - deadline

    @property
    def has_backlog(self) -> bool:
        return bool(self._queue)

    def is_overdue(self, seconds: float) -> bool:
        """Whether the source is connected, and its next packet is more than `seconds` late."""
        return not self._queue and time.monotonic() - self._deadline > seconds

    def stop(self) -> None:
        with self._condition:
            self.stopped.set()
            self._condition.notify_all()

    def iter_packets(self) -> Iterator[QueuedPacket]:
        while True:
            with self._condition:
                self._condition.wait_for(
                    lambda: self._queue or self._has_ended or self.stopped.is_set()
                )
                if not self._queue or self.stopped.is_set():
                    return
                item = self._pop_packet()
                self._condition.notify_all()
            yield item

    def run(self) -> None:
        """Read until the source ends or `stop` is called."""
        start_time, delay = time.monotonic(), _MIN_RETRY_DELAY
        while not self.stopped.is_set():
            previous_count = self._packet_count
            cause = self._read_connection()
            if cause is None or self.stopped.is_set():
                return
            if self._packet_count > previous_count:
                delay = _MIN_RETRY_DELAY
            timeout = self._source.timeout or DEFAULT_TIMEOUT
            has_timed_out = time.monotonic() + delay > start_time + timeout
            if not self._source.reconnects or (has_timed_out and not self._packet_count):
                raise InputError(self._source.name, f"cannot be read: {cause}")
            self._report_status("disconnected", f"{cause}; retrying in {delay:g} s")
            self.stopped.wait(delay)
            delay = min(2 * delay, _MAX_RETRY_DELAY)

    def close(self) -> None:
        """End `iter_packets` after the queued packets."""
        with self._condition:
            self._has_ended = True
            self._condition.notify_all()

    def _read_connection(self) -> str | None:
        """Return the cause of a disconnection, or None if the source has ended."""
        source = self._source
        try:
            with ExitStack() as stack:
                container = stack.enter_context(source.open(stack, self.stopped))
                stream = select_video_stream(container, source.name, source.reconnects)
                self._read_stream(container, stream)
        except (av.FFmpegError, OSError) as error:
            # Only the description is kept, since the exception holds the address.
            cause = describe_error(error)
            is_fatal = isinstance(error, _AUTHENTICATION_ERRORS) and not self._packet_count
        except InputError as error:
            cause, is_fatal = error.cause, not (source.reconnects and self._packet_count)
            if is_fatal:
                raise
        else:
            return "the stream ended" if source.reconnects and not source.is_recorded else None
        if is_fatal:
            raise InputError(source.name, f"cannot be read: {cause}")
        return cause

    def _read_stream(self, container: InputContainer, stream: VideoStream) -> None:
        source, format_name = self._source, container.format.name
        for other in container.streams:  # HLS would download every variant.
            other.discard = Discard.default if other.index == stream.index else Discard.all
        stream.cctx.thread_type = "AUTO"
        stream.cctx.thread_count = min(get_core_count(), _MAX_DECODER_THREADS)
        rate = get_nominal_rate(stream)
        time_base, pixel_aspect = float(stream.time_base), float(stream.sample_aspect_ratio or 1)
        connection = Connection(stream.cctx, rate, time_base, pixel_aspect)
        resends: Resends = "all" if source.is_recorded else None
        self._clock.connect(
            float(1 / rate),
            may_jump=source.reconnects or format_name in DISCONTINUOUS_FORMATS,
            resends=resends or ("recent" if format_name == "hls" else None),
        )
        is_untimed = format_name in _UNTIMED_FORMATS and source.reconnects and not resends
        self._report_status("connected", f"{stream.cctx.name} at {float(rate):.4g} frames a second")
        for consumer in self._consumers:
            consumer.on_connect(source.name, stream)
        try:
            for packet in self._demux(container, stream):
                arrival_time = time.monotonic()
                if is_untimed:
                    packet.pts = packet.dts = round(arrival_time / time_base)
                if (stream_time := self._clock.assign_time(packet, arrival_time)) is not None:
                    for consumer in self._consumers:
                        consumer.on_packet(source.name, stream_time, packet)
                    self._packet_count += 1
                    self._enqueue(connection, packet, arrival_time)
        finally:
            for consumer in self._consumers:
                consumer.on_disconnect(source.name)
            self._enqueue(connection, None, time.monotonic())

    def _demux(
        self, container: InputContainer, stream: VideoStream
    ) -> Iterator[av.Packet[VideoStream]]:
        error_count = inter_count = 0
        while not self.stopped.is_set():
            try:
                for packet in container.demux(stream):
                    if self.stopped.is_set():
                        break
                    if packet.size:
                        packet.is_keyframe |= inter_count >= _MAX_KEY_FRAME_INTERVAL
                        error_count, inter_count = 0, 0 if packet.is_keyframe else inter_count + 1
                        yield packet
                return
            except av.BlockingIOError:  # A capture device has no frame yet.
                self.stopped.wait(0.005)
            except av.InvalidDataError, IndexError:  # PyAV fails on a stream that appears late.
                if (error_count := error_count + 1) > _MAX_CONSECUTIVE_ERRORS:
                    raise OSError("its data is damaged") from None

    def _enqueue(
        self, connection: Connection, packet: av.Packet[VideoStream] | None, arrival_time: float
    ) -> None:
        source, end = self._source, self._clock.end
        deadline = self._deadlines.assign_deadline(end, arrival_time)
        with self._condition:
            if isinstance(source, PipeSource):
                lead = end - (arrival_time - source.start_time)
                self._is_ahead |= lead > _RECORDING_LEAD or (
                    self._is_full()
                    and lead > _RECORDING_LEAD_FRACTION * (end - self._queue[0].time)
                )
            if source.is_recorded or self._is_ahead:
                self._condition.wait_for(lambda: not self._is_full() or self.stopped.is_set())
                deadline = math.inf
            self._deadline = deadline if packet else math.inf
            while self._is_full():
                self._pop_packet()
            self._queue.append(QueuedPacket(connection, self._packet_count, end, deadline, packet))
            self._queued_bytes += packet.size if packet else 0
            self._condition.notify_all()

    def _is_full(self) -> bool:
        queue = self._queue
        if self._queued_bytes > _MAX_QUEUE_BYTES:
            return True
        return len(queue) > 2 and queue[-2].time - queue[0].time > _MAX_QUEUE_SECONDS

    def _pop_packet(self) -> QueuedPacket:
        item = self._queue.popleft()
        self._queued_bytes -= item.packet.size if item.packet else 0
        return item
