"""SMPTE timecode. Everything is counted in whole frames, so nothing drifts."""

import re
import struct
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Self

from av.container import Container

from actline.results import TimecodeSource
from actline.video.container import iter_top_level_chunks

# A `tmcd` sample description, then the first entry of the same track's chunk offset table.
_TMCD_TRACK = re.compile(
    rb"stsd.{12}tmcd.{12}(?P<description>.{12}).*?"
    rb"(?:(?:stco|co64)\0{8}|stco.{8}(?P<offset32>.{4})|co64.{8}(?P<offset64>.{8}))",
    re.DOTALL,
)


@dataclass(frozen=True)
class Timecode:
    """A frame numbering. Drop-frame skips `dropped` numbers in nine minutes of every ten."""

    base: int
    dropped: int = 0

    @classmethod
    def from_text(cls, text: str | None, rate: Fraction) -> Self:
        """Return the numbering at `rate`, in drop-frame if the timecode `text` is."""
        base = max(1, round(rate))
        return cls(base, base // 15 if re.search("[;.]", text or "") and base % 30 == 0 else 0)

    @property
    def display_format(self) -> str:
        return "DF" if self.dropped else "NDF"

    def parse(self, text: str | None) -> int:
        """Return the frame number of HH:MM:SS:FF, or 0 if `text` is not a timecode."""
        match = re.fullmatch(r"(\d+):(\d+):(\d+)[:;.](\d+)", text or "")
        hours, minutes, seconds, frames = map(int, match.groups() if match else "0000")
        minutes += 60 * hours
        return (
            (60 * minutes + seconds) * self.base + frames - self.dropped * (minutes - minutes // 10)
        )

    def format(self, frames: int) -> str:
        frames_per_minute = 60 * self.base - self.dropped
        ten_minutes, remainder = divmod(frames, 10 * frames_per_minute + self.dropped)
        dropping_minutes = 9 * ten_minutes + max(remainder - self.dropped, 0) // frames_per_minute
        seconds, frames = divmod(frames + self.dropped * dropping_minutes, self.base)
        time = f"{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
        return f"{time}{';' if self.dropped else ':'}{frames:02}"


def read_timecode(
    path: Path, container: Container, rate: Fraction
) -> tuple[str | None, TimecodeSource | None]:
    """Return a file's start timecode, counted at the video `rate`, and where it is stored."""
    tag = _get_tag(container, "timecode")
    has_data_track = container.format.name.startswith("mov") and container.streams.data
    if has_data_track and (timecode := _read_tmcd_track(path, rate, tag)):
        return timecode, "tmcd"
    return (tag, "mxf" if container.format.name == "mxf" else "tag") if tag else (None, None)


def read_reel(container: Container) -> str | None:
    reel = _get_tag(container, "reel_name")
    return reel and reel.encode(errors="replace").decode()  # PyAV returns lone surrogates.


def _get_tag(container: Container, name: str) -> str | None:
    dictionaries = container.metadata, *(stream.metadata for stream in container.streams)
    return {key.lower(): value for tags in dictionaries for key, value in tags.items()}.get(name)


def _read_tmcd_track(path: Path, rate: Fraction, tag: str | None) -> str | None:
    """Read the first sample of a QuickTime timecode track, which is a frame number.

    FFmpeg's `tag` is missing if the drop-frame flag is invalid for the rate, and it is counted at
    the track's rate, which is often 29.97 for 59.94 fps video.
    """
    with path.open("rb") as file:
        boxes = iter_top_level_chunks(file, path.stat().st_size, riff=False)
        start, end = next(((start, end) for name, start, end in boxes if name == b"moov"), (0, 0))
        file.seek(start)
        if not (track := _TMCD_TRACK.search(file.read(min(end - start, 2**28)))):
            return None
        flags, time_scale, frame_duration = struct.unpack(">III", track["description"])
        separator = ";" if flags & 1 else ":"
        track_timecode = Timecode.from_text(separator, Fraction(time_scale, frame_duration or 1))
        offset = int.from_bytes(track["offset32"] or track["offset64"] or b"")
        if 0 < offset < path.stat().st_size:
            file.seek(offset)
            frame_number = int.from_bytes(file.read(4))
        else:  # A fragmented file has no chunk table.
            frame_number = track_timecode.parse(tag)
    timecode = Timecode.from_text(separator, rate)
    return timecode.format(round(frame_number * timecode.base / track_timecode.base))
