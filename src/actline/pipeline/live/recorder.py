"""`watch --record`: a clip of each event with one of the requested labels."""

import difflib
import logging
import math
import os
import re
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
from av.video.stream import VideoStream

from actline.encoders.text import normalize_label
from actline.errors import InputError, UsageError, describe_error
from actline.events import Event
from actline.exporters.clip_store import ClipStore
from actline.exporters.text import sanitize_text
from actline.files import require_writable
from actline.tasks.labels import Labels, read_labels
from actline.video.live.consumer import Consumer
from actline.video.live.packet_buffer import (
    COPYABLE_CODECS,
    FrameEncoder,
    PacketBuffer,
    StoredPacket,
    StreamFormat,
    write_packets,
)
from actline.video.pipe import get_nominal_rate
from actline.video.render import Display

log = logging.getLogger("actline.results")

_SECONDS_BEFORE, _SECONDS_AFTER = 5.0, 2.0  # an event, in its clip
_MAX_CLIP_SECONDS = 60.0  # A longer event continues in another file.
_BUFFER_SECONDS = 45.0  # before the latest frame, since a `start` event is late and backdated
_MAX_BUFFER_BYTES = 256 * 2**20  # for each source
_MAX_PENDING_WRITES = 32
_HEADER_BYTES, _INDEX_BYTES_PER_PACKET = 8192, 64  # upper bounds of an MP4's overhead
_MAX_NAME_PART_BYTES = 80


@dataclass
class _Clip:
    """`start` advances as parts are written. `end` is infinite while the event lasts."""

    trigger: Event
    start: float
    end: float = math.inf
    due_time: float = math.inf  # of the frame at which it is written, unless its action resumes
    repetition_end: float | None = None  # of the last one so far, if the event is a set


@dataclass
class _Source:
    buffer: PacketBuffer = field(default_factory=PacketBuffer)
    clips: list[_Clip] = field(default_factory=list)  # that are not written yet
    format: StreamFormat | None = None  # of the current connection, if it can be copied
    must_encode: bool = False
    encoder: FrameEncoder | None = None
    rate: Fraction = Fraction(30)
    is_receiving: bool = True
    time: float = 0.0  # of the latest decoded frame


class Recorder(Consumer):
    """Keeps each source's recent packets in memory, and writes clips on a thread of its own.

    Args:
        labels: The labels to record.
        vocabulary: Every label that an event can have.
        directory: Where the clips are written.
        limit: The total size of the clips, in gigabytes.
    """

    def __init__(
        self, labels: Labels, vocabulary: Sequence[str], directory: Path, limit: float
    ) -> None:
        if not 0 < limit < math.inf:
            raise UsageError(f"`record_limit` must be a positive number of GB, got {limit}")
        self._labels = set(map(normalize_label, read_labels(labels)))
        _check_labels(self._labels, vocabulary)
        require_writable(directory)
        self._store = ClipStore(directory, round(limit * 1e9))
        self._sources: dict[str, _Source] = defaultdict(_Source)
        self._lock, self._executor = threading.Lock(), ThreadPoolExecutor(1)
        self._write_slots = threading.Semaphore(_MAX_PENDING_WRITES)
        log.info(f"Clips go to {directory}. Beyond {limit:g} GB, the oldest are deleted.")

    def on_connect(self, source: str, stream: VideoStream) -> None:
        with self._lock:
            state = self._sources[source]
            state.rate = get_nominal_rate(stream)
            state.must_encode |= stream.cctx.codec.canonical_name not in COPYABLE_CODECS
            state.format = None if state.must_encode else StreamFormat.copy_from(stream)

    def on_packet(self, source: str, time: float, packet: av.Packet[VideoStream]) -> None:
        with self._lock:
            state = self._sources[source]
            state.must_encode |= packet.pts is None  # The display order is unknown.
            if state.format and not state.must_encode:
                state.buffer.append(
                    StoredPacket(state.format, time, packet.is_keyframe, bytes(packet))
                )
                self._write_due_clips(state)

    def on_frame(self, source: str, time: float, frame: av.VideoFrame, display: Display) -> None:
        state, packets = self._sources[source], []
        if state.must_encode:
            state.encoder = state.encoder or FrameEncoder(display, state.rate)
            packets = list(state.encoder.encode(time, frame))
        with self._lock:
            state.time, state.is_receiving = time, True
            for packet in packets:
                state.buffer.append(packet)
            self._write_due_clips(state)

    def on_event(self, event: Event) -> None:
        with self._lock:
            state = self._sources[event.source]
            if event.event == "status":
                state.is_receiving &= event.status not in ("stalled", "disconnected", "ended")
            else:
                self._update_clips(state, event)
            self._write_due_clips(state)

    def close(self) -> None:
        with self._lock:
            for state in self._sources.values():
                for clip in state.clips:
                    self._submit(state, clip, clip.end)
            self._sources.clear()
        self._executor.shutdown()

    def _update_clips(self, state: _Source, event: Event) -> None:
        own_clips = [clip for clip in state.clips if clip.trigger.person == event.person]
        segment = event.segment
        for clip in (clip for clip in own_clips if clip.end == math.inf):
            if segment and segment.set:  # One `start` event serves a whole set.
                clip.repetition_end = segment.end
            else:
                end = clip.repetition_end or (segment.end if segment else event.time)
                clip.end = end + _SECONDS_AFTER
                clip.due_time = max(end, state.time) + _SECONDS_AFTER
        if event.event == "start" and normalize_label(event.label or "") in self._labels:
            start = event.start or 0.0
            for clip in own_clips:
                if clip.trigger.label == event.label and start <= clip.end:
                    clip.end, clip.due_time, clip.repetition_end = math.inf, math.inf, None
                    return
            state.clips.append(_Clip(event, max(start - _SECONDS_BEFORE, 0)))

    def _write_due_clips(self, state: _Source) -> None:
        is_full = state.buffer.byte_count > _MAX_BUFFER_BYTES
        for clip in list(state.clips):
            if clip.due_time <= state.time or (clip.end < math.inf and not state.is_receiving):
                self._submit(state, clip, clip.end)
                state.clips.remove(clip)
            elif state.time - clip.start >= (_SECONDS_BEFORE if is_full else _MAX_CLIP_SECONDS):
                self._submit(state, clip, min(state.time, clip.end))
        oldest = min([state.time - _BUFFER_SECONDS, *(clip.start for clip in state.clips)])
        state.buffer.evict(oldest, _MAX_BUFFER_BYTES)

    def _submit(self, state: _Source, clip: _Clip, end: float) -> None:
        """Queue the writing of `clip` up to `end`."""
        for packets in state.buffer.select(clip.start, end):
            stem = _build_stem(clip.trigger, max(clip.start, packets[0].time))
            if self._write_slots.acquire(blocking=False):
                self._executor.submit(self._write, stem, packets, clip.start)
            else:
                log.warning(f"The clip {stem} is not saved, because the disk cannot keep up")
        clip.start = end

    def _write(self, stem: str, packets: list[StoredPacket], start: float) -> None:
        size = _HEADER_BYTES + sum(len(p.data) + _INDEX_BYTES_PER_PACKET for p in packets)
        write = partial(write_packets, packets=packets, start=start)
        try:
            log.info(f"Wrote {self._store.add_clip(stem, size, write)}")
        except (InputError, OSError, ValueError, av.FFmpegError) as error:
            log.warning(f"The clip {stem} is not saved: {describe_error(error)}")
        finally:
            self._write_slots.release()


def _check_labels(labels: set[str], vocabulary: Sequence[str]) -> None:
    known = set(map(normalize_label, vocabulary))
    for label in sorted(labels - known):
        similar = sorted(other for other in known if label in other)[:3]
        similar = similar or difflib.get_close_matches(label, known)
        advice = f"did you mean {' or '.join(map(repr, similar))}?" if similar else ""
        raise UsageError(
            f"`record` has {label!r}, which the model never predicts; "
            + (advice or "add it to `labels`")
        )


def _build_stem(trigger: Event, start: float) -> str:
    """Such as "20270109-153012_falling_person-2_camera-0", with the wall time of `start`."""
    wall_time = datetime.fromisoformat(trigger.wall_time) + timedelta(seconds=start - trigger.time)
    source = trigger.source.partition("://")[2] or Path(trigger.source).stem
    person = "" if trigger.person is None else f"person {trigger.person}"
    parts = f"{wall_time:%Y%m%d-%H%M%S}", trigger.label or "", person, source
    # ASCII punctuation includes every character that some system forbids in a name.
    words = (re.sub(r"[ -/:-@\[-`{-~]+", "-", sanitize_text(part)).strip("-") for part in parts)
    truncated = (os.fsencode(word)[:_MAX_NAME_PART_BYTES].decode(errors="ignore") for word in words)
    return "_".join(filter(None, truncated))
