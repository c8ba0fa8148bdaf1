"""Converting a source's timestamps to stream time, and stream time to deadlines."""

import math
import zlib
from collections import deque
from typing import Literal

import av
from av.video.stream import VideoStream

from actline.video.index import MAX_JUMP_SECONDS

_MAX_REORDER_FRAMES, _MIN_BACKWARD_JUMP = 16, 0.5  # the latter in seconds
_MIN_OUTAGE_SECONDS = 2.0
_KEY_FRAME_HISTORY = 64
_MAX_BURST_SECONDS = 10.0  # of video that a source delivers at once, such as an HLS segment
_CATCH_UP_FACTOR = 0.9  # A burst must be analysed in this fraction of its duration.

Resends = Literal["recent", "all"] | None


class StreamClock:
    """Rewrites timestamps so that they start at 0 and continue across jumps and connections.

    An outage advances stream time by its duration on the wall clock.
    """

    def __init__(self) -> None:
        self.end = 0.0  # the stream time at which the latest frame ends
        self._offset: float | None = None  # from the source's time to stream time
        self._arrival_time = 0.0
        self._key_frames: deque[tuple[int | None, int]] = deque(maxlen=_KEY_FRAME_HISTORY)

    def connect(self, frame_duration: float, *, may_jump: bool, resends: Resends = None) -> None:
        """Begin a connection.

        Args:
            frame_duration: The nominal value, in seconds.
            may_jump: Whether a step beyond `MAX_JUMP_SECONDS` is a discontinuity and not a gap.
            resends: Which packets of earlier connections the source may send again.
        """
        self._frame_duration, self._may_jump, self._resends = frame_duration, may_jump, resends
        self._is_connecting = True

    def assign_time(self, packet: av.Packet[VideoStream], arrival_time: float) -> float | None:
        """Rewrite the timestamps of `packet` and return its stream time, or None to drop it."""
        time_base = float(packet.time_base)
        source_time = None if packet.pts is None else packet.pts * time_base
        if self._is_connecting and (not packet.is_keyframe or self._is_repeat(packet, source_time)):
            return None
        if packet.is_keyframe:
            self._key_frames.append((packet.pts, zlib.crc32(packet)))
        wait_seconds = arrival_time - self._arrival_time if self.end else 0.0
        is_outage = self._is_connecting or (source_time and wait_seconds > _MIN_OUTAGE_SECONDS)
        time = self.end + (wait_seconds if is_outage else 0.0)
        if source_time is not None and packet.pts is not None:
            if self._offset is None or self._is_jump(source_time + self._offset, wait_seconds):
                self._offset = time - source_time
            tick_offset = round(self._offset / time_base)
            packet.pts += tick_offset
            packet.dts = None if packet.dts is None else packet.dts + tick_offset
            time = packet.pts * time_base
        self.end = max(self.end, time + self._frame_duration)
        self._arrival_time, self._is_connecting = arrival_time, False
        return time

    def _is_repeat(self, packet: av.Packet[VideoStream], source_time: float | None) -> bool:
        if not self._resends or self._offset is None or source_time is None:
            return False
        if self._resends == "all":
            return source_time + self._offset < self.end - self._frame_duration / 2
        return (packet.pts, zlib.crc32(packet)) in self._key_frames

    def _is_jump(self, time: float, wait_seconds: float) -> bool:
        tolerance = max(_MIN_BACKWARD_JUMP, _MAX_REORDER_FRAMES * self._frame_duration)
        if self._is_connecting:
            if not self._resends:
                return True
            tolerance = self._frame_duration
        step = time - self.end
        return step < -tolerance or (self._may_jump and step > wait_seconds + MAX_JUMP_SECONDS)


class DeadlineClock:
    """Gives the wall time at which a packet is due for analysis.

    That is its arrival, except that the packets of a burst are due at the pace of playback.
    """

    def __init__(self) -> None:
        self._deadline, self._time, self._min_delay = -math.inf, 0.0, math.inf

    def assign_deadline(self, time: float, arrival_time: float) -> float:
        """`time` is the stream time that has been received, which never decreases."""
        self._min_delay = min(self._min_delay, arrival_time - time)
        paced = self._deadline + _CATCH_UP_FACTOR * (time - self._time)
        latest = time + self._min_delay + _MAX_BURST_SECONDS
        self._deadline, self._time = max(arrival_time, min(paced, latest)), time
        return self._deadline
