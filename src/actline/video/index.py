"""An index of a video's packets, built by demuxing without decoding."""

from array import array
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

from actline.errors import InputError
from actline.progress import record_heartbeat
from actline.video.container import has_sync_error, is_truncated, open_container
from actline.video.stream import MAX_FRAMES

_NO_TIMESTAMP = -(2**62)
DISCONTINUOUS_FORMATS = (
    "mpegts",
    "mpeg",
)  # Their clock may restart wherever recordings were joined.
MAX_JUMP_SECONDS = 10
_VP8_SHOWN = 0x10
_MAX_GAPS_CHECKED = 1000
_MAX_CUE_BYTES = 64  # for each key frame, in the seek table that ends a Matroska file
_MAX_BLOCK_OVERHEAD = 512  # bytes between two Matroska packets


@dataclass(frozen=True)
class PacketIndex:
    """One entry per packet, in file order. `pts` is in units of `time_base`."""

    pts: NDArray[np.int64]
    positions: NDArray[np.int64]
    is_keyframe: NDArray[np.bool_]
    is_displayed: NDArray[np.bool_]
    time_base: Fraction
    rate: Fraction
    last_duration: int
    has_pts: bool  # False if the file stores only the decoding order
    is_truncated: bool
    first_error_pts: int | None  # where the container is first damaged


def index_packets(path: Path) -> PacketIndex:
    container, stream = open_container(path)
    with container:
        format_name = container.format.name
        is_matroska = format_name.startswith("matroska")
        is_vp8 = stream.cctx.name == "vp8"  # Its hidden frames have packets of their own.
        rows = array("q")
        stream_index, packets_end, end_time, failed = stream.index, 0, 0.0, False
        try:
            for packet in container.demux() if is_matroska else container.demux(stream):
                record_heartbeat()
                size, position = packet.size, packet.pos or 0
                if not size:
                    continue
                skipped_bytes = position - packets_end if is_matroska and packets_end else 0
                # Laced packets share one position.
                packets_end = max(position, packets_end) + size
                if is_matroska and packet.pts is not None:
                    ticks = packet.pts + (packet.duration or 0)
                    end_time = max(end_time, ticks * float(packet.time_base))
                if packet.stream_index != stream_index:
                    if skipped_bytes > _MAX_BLOCK_OVERHEAD and rows:
                        rows[-1] = skipped_bytes
                    continue
                pts, dts = packet.pts, packet.dts
                if rows:
                    rows[-1] = max(rows[-1], skipped_bytes)
                rows.extend(
                    (
                        _NO_TIMESTAMP if pts is None else pts,
                        _NO_TIMESTAMP if dts is None else dts,
                        packet.duration or 0,
                        position,
                        packet.is_keyframe,
                        packet.is_discard or (is_vp8 and not memoryview(packet)[0] & _VP8_SHOWN),
                        packet.is_corrupt,
                        0,  # bytes skipped after this packet
                    )
                )
                if len(rows) > 8 * MAX_FRAMES:
                    raise InputError(path, f"has more than the limit of {MAX_FRAMES:,} frames")
        except av.FFmpegError, IndexError:  # PyAV fails on a stream that appears mid-file.
            failed = True
        if not rows:
            raise InputError(path, "is truncated or holds no video: 0 frames were read")
        pts, dts, durations, positions, keyframes, hidden, corrupt, gaps = np.reshape(
            rows, (-1, 8)
        ).T
        truncated = failed or bool(corrupt[-1]) or is_truncated(path, container, packets_end)
        # An MP4 lists its packets, and its demuxer stops silently at an unreachable one.
        truncated |= format_name.startswith("mov") and len(stream.index_entries) > len(pts) + sum(
            not entry.size for entry in stream.index_entries
        )
        declared_duration = (container.duration or 0) / av.time_base
        time_base = _to_fraction(stream.time_base or Fraction(1, 90000))
        rate = _to_fraction(stream.guessed_rate or stream.average_rate or Fraction(25))
        has_b_frames = bool(stream.cctx.has_b_frames)

    frame_duration = max(1, round(1 / (rate * time_base)))
    if is_matroska and pts[0] != _NO_TIMESTAMP:
        # Trimming by stream copy keeps frames before the start, without readable timestamps.
        hidden[pts == _NO_TIMESTAMP], pts[pts == _NO_TIMESTAMP] = 1, pts[0] - frame_duration
    has_pts = bool((pts != _NO_TIMESTAMP).all()) and not (format_name == "avi" and has_b_frames)
    if has_pts:
        timestamps = pts.copy()
    else:
        timestamps = (
            dts.copy() if (dts != _NO_TIMESTAMP).all() else np.arange(len(dts)) * frame_duration
        )
    discontinuities = np.zeros(0, np.int64)
    if format_name in DISCONTINUOUS_FORMATS:
        discontinuities = _remove_discontinuities(
            timestamps, dts, frame_duration, round(MAX_JUMP_SECONDS / time_base)
        )
    # The continuity counter restarts at a discontinuity, so FFmpeg flags the adjacent packets.
    for offset in (0, 1, 2):
        corrupt[np.maximum(discontinuities - offset, 0)] = 0
    is_displayed = hidden == 0
    is_displayed[-1] &= not corrupt[-1] or len(is_displayed) == 1
    lost = corrupt[:-1] != 0
    if is_matroska:  # Its demuxer skips damage silently, leaving a gap in both bytes and time.
        unread_bytes = path.stat().st_size - packets_end - _MAX_CUE_BYTES * int(keyframes.sum())
        truncated |= (
            unread_bytes > 4 * _MAX_BLOCK_OVERHEAD and declared_duration > end_time + 2.5 / rate
        )
        running_max = np.maximum.accumulate(timestamps)
        lost |= (gaps[:-1] > _MAX_BLOCK_OVERHEAD) & (np.diff(running_max) > 1.5 * frame_duration)
    if format_name == "mpegts":  # The continuity counter is modulo 16, so FFmpeg can miss a loss.
        for index in np.flatnonzero(np.diff(dts) > 1.5 * frame_duration)[:_MAX_GAPS_CHECKED]:
            lost[index] |= has_sync_error(path, positions[index], positions[index + 1])
    last = int(np.argmax(np.where(is_displayed, timestamps, _NO_TIMESTAMP)))
    return PacketIndex(
        pts=timestamps,
        positions=positions.copy(),
        is_keyframe=keyframes != 0,
        is_displayed=is_displayed,
        time_base=time_base,
        rate=rate,
        last_duration=int(durations[last]) if durations[last] > 0 else frame_duration,
        has_pts=has_pts,
        is_truncated=truncated,
        first_error_pts=int(timestamps[np.argmax(lost)]) if lost.any() else None,
    )


def _to_fraction(value: av.AVRational | Fraction) -> Fraction:
    return Fraction(value.numerator, value.denominator)


def _remove_discontinuities(
    timestamps: NDArray[np.int64], dts: NDArray[np.int64], frame_duration: int, max_jump: int
) -> NDArray[np.int64]:
    """Shift `timestamps` in place to remove clock discontinuities. Return their packet indices."""
    valid = np.flatnonzero(dts != _NO_TIMESTAMP)
    deltas = np.diff(dts[valid])
    discontinuities = valid[1:][
        (deltas < -4 * frame_duration) | (deltas > max(max_jump, 4 * frame_duration))
    ]
    previous_end = None
    for part in np.split(timestamps, discontinuities):
        if previous_end is not None:
            part += previous_end + frame_duration - part.min()
        previous_end = part.max()
    return discontinuities
