"""A video file, of which only the requested frames and their references are decoded."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cached_property, partial
from itertools import chain, pairwise
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

from actline.errors import InputError
from actline.parallel import get_core_count, map_concurrently
from actline.progress import record_heartbeat
from actline.video.container import LARGE_FRAME_PIXELS, UnfilteredFrames, skip_loop_filter
from actline.video.index import index_packets
from actline.video.media_info import probe_media
from actline.video.packets import PacketReader
from actline.video.render import Display, Renderer
from actline.video.source import VideoSource, get_file_identity, get_file_version, require_version
from actline.video.stream import MAX_PIXELS, TIME_TOLERANCE, FrameBatch, ReadOptions, TimedFrame
from actline.video.timecode import read_reel, read_timecode

# HEVC is excluded: higher temporal layers may reference its "non-reference" pictures.
_FRAME_SKIPPING_CODECS = ("h264", "mpeg2video", "mpeg4")
_MAX_REORDER = 16  # frames by which decoding and display order can differ
_MIN_CHUNK, _MAX_CHUNK = 48, 1000  # frames
# Of all decoders together, which bounds their memory. At 2160p a second one gains under 15%.
_MAX_PARALLEL_PIXELS = 9_000_000
_MAX_SHRUNK_CHUNK = 300  # frames, which are far larger than low-resolution ones


class VideoFile(VideoSource):
    path: Path

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        self._identity, self._version = get_file_identity(path), get_file_version(path)
        self._index = index = index_packets(path)
        self._first_error_time: float | None = None
        self._delay: int | None = None
        display, rate = self._read_first_frame(), index.rate
        packet_pts, origin = index.pts, self._origin
        packets = np.flatnonzero(index.is_displayed & (packet_pts >= origin))
        if not len(packets):
            raise InputError(path, "is damaged: its frames have no usable timestamps")
        self._packet_indices = packets[np.argsort(packet_pts[packets], kind="stable")]
        ticks = packet_pts[self._packet_indices] - origin
        edges = np.append(ticks, ticks[-1] + index.last_duration) * float(index.time_base)
        self.clock_start = float(origin * index.time_base)
        if index.first_error_pts is not None:
            self._record_error((index.first_error_pts - origin) * float(index.time_base))
        try:
            super().__init__(str(path), display, edges, rate, options, {path: self._version})
        except InputError as error:
            if index.is_truncated:
                raise InputError(path, f"is truncated, and {error.cause}") from None
            raise

    def _read_first_frame(self) -> Display:
        """Decode the first frame, which determines the time origin and the orientation."""
        self._origin, self._is_interlaced, self._is_large = 0, True, False
        first_key = int(np.argmax(self._index.is_keyframe))
        all_packets = [(first_key, len(self._index.pts) - 1)]
        with closing(self._open_reader(threads=False)) as reader:
            pts, frame = next(self._decode_packets(reader, all_packets), (0, None))
            if frame is None:
                raise InputError(self.path, "is damaged: 0 frames could be decoded")
            display = Display.from_frame(frame, float(reader.stream.sample_aspect_ratio or 1))
            self.timecode, timecode_source = read_timecode(
                self.path, reader.stream.container, self._index.rate
            )
            self.reel = read_reel(reader.stream.container)
            first_frame_time = float(pts * self._index.time_base)
            self.media = probe_media(
                reader.stream, frame, display, first_frame_time, timecode_source
            )
        self.first_frame, self._origin, self._is_interlaced = frame, pts, frame.interlaced_frame
        self._is_large = frame.width * frame.height >= LARGE_FRAME_PIXELS
        if self._first_error_time is not None:
            self._first_error_time = 0.0
        if display.width * display.height > MAX_PIXELS:
            size = f"{display.width}x{display.height}"
            raise InputError(
                self.path, f"is displayed at {size}, over the limit of 16384x8192 pixels"
            )
        return display

    @property
    def identity(self) -> object:
        return None if self.temporary_directory else self._identity

    @property
    def damage(self) -> str | None:
        if self._index.is_truncated:
            return f"is truncated: read {self.frame_count} frames, to {self.duration:.2f} s"
        if self._first_error_time is None:
            return None
        return (
            f"is damaged at {self._first_error_time:.2f} s "
            f"(frame {self.get_frame_indices_at(self._first_error_time)}); "
            f"what could be decoded was read, to {self.end:.2f} s"
        )

    @cached_property
    def keyframe_indices(self) -> NDArray[np.int64]:
        return np.flatnonzero(self._index.is_keyframe[self._packet_indices] & self._index.has_pts)

    def iter_frames(self) -> Iterator[TimedFrame]:
        with closing(self._open_reader(threads=True, unfiltered="none")) as reader:
            yield from self._iter_frames(reader, self.span)

    def iter_low_res_batches(
        self, width: int, height: int, times: NDArray[np.float64] | None = None
    ) -> Iterator[FrameBatch]:
        if times is not None:
            yield from super().iter_low_res_batches(width, height, times)
            return
        render = partial(self._render_low_res, width=width, height=height)
        yield from self._map_chunks(render, _MAX_CHUNK, spare=4, unfiltered="all")

    def iter_shrunk_frames(self, renderer: Renderer) -> Iterator[TimedFrame]:
        """Every frame of the span after `renderer.shrink`.

        Skipping non-reference frames would save under a third, and cuts need their neighbours.
        """

        def shrink(frames: Iterator[TimedFrame]) -> Iterator[TimedFrame]:
            local_renderer = renderer.copy()  # A renderer is not thread-safe.
            return ((time, local_renderer.shrink(frame)) for time, frame in frames)

        return self._map_chunks(shrink, _MAX_SHRUNK_CHUNK, spare=1, unfiltered="noref")

    def _map_chunks[Output](
        self,
        function: Callable[[Iterator[TimedFrame]], Iterator[Output]],
        max_frames: int,
        spare: int,
        unfiltered: UnfilteredFrames,
    ) -> Iterator[Output]:
        """Apply `function` to the span's frames, in parallel chunks of up to `max_frames`."""
        chunks = self._split_into_chunks(max_frames)
        if len(chunks) == 1:
            with closing(self._open_reader(threads=True, unfiltered=unfiltered)) as reader:
                yield from function(self._iter_frames(reader, self.span))
            return
        # One single-threaded decoder per core is more efficient than frame threading.
        local = threading.local()

        def decode_chunk(chunk: range) -> list[Output]:
            if not hasattr(local, "reader"):
                local.reader = self._open_reader(threads=False, unfiltered=unfiltered)
            return list(function(self._iter_frames(local.reader, chunk)))

        for outputs in map_concurrently(decode_chunk, chunks, self._decoder_count, spare):
            yield from outputs

    @property
    def _decoder_count(self) -> int:
        pixel_count = self.display.width * self.display.height
        return min(get_core_count(), _MAX_PARALLEL_PIXELS // pixel_count, 8)

    def _split_into_chunks(self, max_frames: int) -> list[range]:
        """Split the span at closed-GOP key frames. Return it whole if there are too few."""
        index, span = self._index, self.span
        packets = self._packet_indices[span.start : span.stop]
        follows_all_earlier = np.maximum.accumulate(packets)[:-1] < packets[1:]
        precedes_all_later = np.minimum.accumulate(packets[::-1])[::-1][1:] == packets[1:]
        is_split_point = index.is_keyframe[packets[1:]] & follows_all_earlier & precedes_all_later
        starts = [span.start]
        for start in span.start + 1 + np.flatnonzero(is_split_point):
            if start - starts[-1] >= _MIN_CHUNK:
                starts.append(int(start))
        chunks = [range(*bounds) for bounds in pairwise([*starts, span.stop])]
        length_limit = min(max_frames, len(span) / max(self._decoder_count, 1) / 2)
        can_split = index.has_pts and not self._is_interlaced and self._decoder_count > 1
        return chunks if can_split and max(map(len, chunks)) <= length_limit else [span]

    def _iter_frames(self, reader: PacketReader, span: range) -> Iterator[TimedFrame]:
        start, end = self.edges[[span.start, span.stop]] - TIME_TOLERANCE
        previous = -np.inf
        packet_ranges = self._find_packet_ranges(np.arange(span.start, span.stop))
        for pts, frame in self._decode_packets(reader, packet_ranges):
            time = max(self._to_seconds(pts), previous)
            if start <= time < end:
                previous = time
                yield time, frame

    def get_frames_at(self, indices: Sequence[int]) -> Iterator[av.VideoFrame]:
        if not len(indices):
            return
        frame_indices = np.asarray(indices)
        times = (self.edges[frame_indices] - TIME_TOLERANCE).tolist()
        packet_indices = set(self._packet_indices[frame_indices].tolist())
        yielded_count, frame = 0, None
        packet_ranges = self._find_packet_ranges(frame_indices)
        with closing(self._open_reader(threads=self._is_large)) as reader:
            for pts, frame in self._decode_packets(reader, packet_ranges, packet_indices):
                # A frame that the decoder drops is replaced by the next one.
                while yielded_count < len(times) and times[yielded_count] <= self._to_seconds(pts):
                    yielded_count += 1
                    yield frame
        if frame is None:
            raise InputError(self.path, f"is damaged: nothing decodes at {max(times[0], 0):.2f} s")
        for _ in times[yielded_count:]:
            yield frame

    def _to_seconds(self, pts: int) -> float:
        time_base = self._index.time_base
        return (pts - self._origin) * time_base.numerator / time_base.denominator

    def _record_error(self, time: float) -> None:
        time = max(time, 0.0)
        if self._first_error_time is None or time < self._first_error_time:
            self._first_error_time = time

    def _find_packet_ranges(self, indices: NDArray[np.int64]) -> list[tuple[int, int]]:
        """Return the (first, last) packet ranges needed to decode the frames at `indices`."""
        index, is_keyframe = self._index, self._index.is_keyframe
        packets = self._packet_indices[indices]
        keyframes = np.flatnonzero(is_keyframe) if is_keyframe.any() else np.zeros(1, np.int64)
        margin = 0 if index.has_pts else _MAX_REORDER
        gop_indices = np.maximum(np.searchsorted(keyframes, packets - margin, side="right") - 1, 0)
        # In an open GOP, frames displayed before their key frame reference the previous GOP.
        is_leading = index.pts[packets] < index.pts[keyframes[gop_indices]]
        gop_indices = np.maximum(gop_indices - is_leading, 0)
        # With field coding, the next packet holds the frame's second field.
        last_packets = np.minimum(packets + margin + self._is_interlaced, len(index.pts) - 1)
        gop_ends = np.full(len(keyframes), -1)
        np.maximum.at(gop_ends, gop_indices, last_packets)
        packet_ranges: list[tuple[int, int]] = []
        for first, last in np.column_stack([keyframes, gop_ends])[gop_ends >= 0].tolist():
            if packet_ranges and first <= packet_ranges[-1][1] + 1:
                packet_ranges[-1] = packet_ranges[-1][0], max(last, packet_ranges[-1][1])
            else:
                packet_ranges.append((first, last))
        return packet_ranges

    def _open_reader(
        self, *, threads: bool, unfiltered: UnfilteredFrames = "noref"
    ) -> PacketReader:
        require_version(self.path, self._version)
        reader = PacketReader(self.path, self._index)
        decoder = reader.stream.cctx
        decoder.thread_type = "AUTO"
        decoder.thread_count = min(get_core_count(), 16) if threads else 1
        skip_loop_filter(reader.stream, unfiltered)
        return reader

    def _decode_packets(
        self,
        reader: PacketReader,
        packet_ranges: list[tuple[int, int]],
        requested: set[int] | None = None,
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        """Yield (pts, frame) in display order. Packets not in `requested` may be skipped."""
        index, decoder = self._index, reader.stream.cctx
        if self._is_interlaced or not index.has_pts or decoder.name not in _FRAME_SKIPPING_CODECS:
            requested = None
        for first, last in packet_ranges:
            pts = start_pts = int(index.pts[first])
            output_index = first - 1
            for packet_index, packet in chain(reader.read(first, last), [(last, None)]):
                if packet is not None:
                    if index.has_pts:
                        packet.pts = int(index.pts[packet_index])
                        if packet.pts < start_pts:
                            continue  # It references frames before this range.
                    else:
                        packet.dts = packet_index
                    if requested is not None:
                        decoder.skip_frame = "DEFAULT" if packet_index in requested else "NONREF"
                record_heartbeat()
                try:
                    frames = decoder.decode(packet)
                except av.FFmpegError:
                    self._record_error(self._to_seconds(pts))
                    continue
                for frame in frames:
                    if index.has_pts:
                        pts = pts if frame.pts is None else frame.pts
                    else:
                        # The nth output frame gets the nth packet's time. Its dts is the index
                        # of the packet that triggered its output, a constant delay later.
                        if self._delay is None:
                            self._delay = (first if frame.dts is None else frame.dts) - first
                        output_index = (
                            output_index + 1 if frame.dts is None else frame.dts - self._delay
                        )
                        pts = int(index.pts[min(max(output_index, 0), len(index.pts) - 1)])
                    if frame.is_corrupt:
                        self._record_error(self._to_seconds(pts))
                    yield pts, frame
            if decoder.is_open:
                decoder.flush_buffers()
