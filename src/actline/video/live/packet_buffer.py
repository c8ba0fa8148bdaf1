"""The recent compressed packets of a live source, and copying a range of them into an MP4."""

import io
import math
from collections import deque
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import chain, groupby
from pathlib import Path
from typing import NamedTuple, Self

import av
from av.video.frame import PictureType
from av.video.stream import VideoStream

from actline.video.clips import TIME_BASE, add_h264_stream
from actline.video.h264 import H264Converter
from actline.video.render import Display

COPYABLE_CODECS = "h264", "hevc", "av1", "vp9"  # those that players accept in an MP4
# Analysis needs the processor. On one thread, `zerolatency` returns each packet at once.
_X264_OPTIONS = {"crf": "23", "preset": "ultrafast", "tune": "zerolatency", "threads": "1"}
_KEY_FRAME_SECONDS = 2.0


class StreamFormat:
    """A stream's codec parameters, in a container of their own that outlives its connection."""

    def __init__(self, container: av.container.OutputContainer, stream: VideoStream) -> None:
        self._container, self.stream = container, stream

    @classmethod
    def copy_from(cls, stream: VideoStream) -> Self:
        container = av.open(io.BytesIO(), "w", "mp4")
        return cls(container, container.add_stream_from_template(stream, opaque=True))


class StoredPacket(NamedTuple):
    format: StreamFormat
    time: float  # of presentation, in stream time
    is_keyframe: bool
    data: bytes


class FrameEncoder:
    """Encodes the frames of a source whose packets cannot be copied, such as a raw camera."""

    def __init__(self, display: Display, rate: Fraction) -> None:
        self._converter = H264Converter(display)
        container = av.open(io.BytesIO(), "w", "mp4")
        stream = add_h264_stream(container, rate, self._converter.size, _X264_OPTIONS)
        container.start_encoding()
        self._format, self._key_frame_time = StreamFormat(container, stream), -math.inf

    def encode(self, time: float, frame: av.VideoFrame) -> Iterator[StoredPacket]:
        converted = self._converter(frame)
        if converted is frame:  # Its timestamp belongs to the other consumers too.
            converted = av.VideoFrame.from_ndarray(frame.to_ndarray(), frame.format.name)
        converted.pts, converted.time_base = round(time / TIME_BASE), TIME_BASE
        is_due = time >= self._key_frame_time + _KEY_FRAME_SECONDS
        converted.pict_type = PictureType.I if is_due else PictureType.NONE
        self._key_frame_time = time if is_due else self._key_frame_time
        for packet in self._format.stream.encode(converted):
            yield StoredPacket(self._format, time, packet.is_keyframe, bytes(packet))


class PacketBuffer:
    """Whole groups of pictures, in decoding order. `end` is the latest time that was appended."""

    def __init__(self) -> None:
        self._groups: deque[list[StoredPacket]] = deque()
        self.byte_count, self.end = 0, 0.0

    def append(self, packet: StoredPacket) -> None:
        """A packet is dropped if the key frame of its group is not in the buffer."""
        self.end = max(self.end, packet.time)
        if packet.is_keyframe:
            self._groups.append([])
        if self._groups:
            self._groups[-1].append(packet)
            self.byte_count += len(packet.data)

    def evict(self, time: float, max_bytes: int) -> None:
        """Drop the groups that end by `time`, and the oldest ones beyond `max_bytes`."""
        groups = self._groups
        while self.byte_count > max_bytes or (len(groups) > 1 and groups[1][0].time <= time):
            self.byte_count -= sum(len(packet.data) for packet in groups.popleft())

    def select(self, start: float, end: float) -> Iterator[list[StoredPacket]]:
        """Yield the packets that decode `start` to `end`: a list for each connection."""
        for _, iterator in groupby(self._groups, lambda group: group[0].format):
            groups = [group for group in iterator if group[0].time < end]
            first = max((i for i, group in enumerate(groups) if group[0].time <= start), default=0)
            # In an open group, frames that precede the key frame reference the previous group.
            packets = [p for p in chain(*groups[first:]) if p.time >= groups[first][0].time]
            if shown := [index for index, p in enumerate(packets) if start <= p.time < end]:
                # The last frames may reference a later one. Keep all that precede it.
                last_time = max(packet.time for packet in packets[: shown[-1] + 1])
                yield packets[: max(i for i, p in enumerate(packets) if p.time <= last_time) + 1]


def write_packets(path: Path, packets: Sequence[StoredPacket], start: float) -> None:
    """Write packets of one format as an MP4, whose edit list hides the frames before `start`."""
    origin = min(packet.time for packet in packets if packet.time >= start)
    all_pts = [round((packet.time - origin) / TIME_BASE) for packet in packets]
    # Not every container stores decoding times, so they are derived: the sorted presentation
    # times, made strictly increasing, and shifted by the longest reordering delay.
    all_dts = sorted(all_pts)
    for index in range(1, len(all_dts)):
        all_dts[index] = max(all_dts[index], all_dts[index - 1] + 1)
    delay = max(dts - pts for pts, dts in zip(all_pts, all_dts, strict=True))
    duration = (all_dts[-1] - all_dts[0]) // max(len(packets) - 1, 1) or 1
    with av.open(f"file:{path}", "w", "mp4", container_options={"movflags": "faststart"}) as file:
        stream = file.add_stream_from_template(packets[0].format.stream, opaque=True)
        stream.time_base = TIME_BASE
        if stream.cctx.codec.canonical_name == "hevc":
            stream.cctx.codec_tag = "hvc1"  # Apple's players refuse the default one.
        for stored, pts, dts in zip(packets, all_pts, all_dts, strict=True):
            packet = av.Packet(stored.data)
            packet.stream, packet.time_base, packet.duration = stream, TIME_BASE, duration
            packet.pts, packet.dts, packet.is_keyframe = pts, dts - delay, stored.is_keyframe
            file.mux(packet)
