"""An edit as editing programs count it: clips of any sources, end to end, in whole frames."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path, PurePath
from typing import NamedTuple, Self

from actline.exporters.text import (
    build_captions,
    describe_segment,
    describe_sets,
    get_file_name,
    sanitize_text,
)
from actline.results import MediaInfo, Segment, Timeline
from actline.video.timecode import Timecode


def get_timecode_rate(timeline: Timeline) -> Fraction:
    """Return the integer or NTSC rate within 0.2% of the source's, or else 25."""
    rate = timeline.frame_rate
    integer_rate = Fraction(round(rate) or 25)
    nearest = min(integer_rate, integer_rate * 1000 / 1001, key=lambda other: abs(other - rate))
    return nearest if abs(nearest / rate - 1) <= 0.002 else Fraction(25)


@dataclass(frozen=True)
class EditClip:
    """A segment of the source that `timeline` describes. `note` is empty if nothing is known."""

    timeline: Timeline
    segment: Segment
    title: str
    note: str
    rate: Fraction  # at which the source's frames are counted

    @property
    def source_name(self) -> str:
        return sanitize_text(get_file_name(self.timeline))

    @property
    def source_url(self) -> str:
        return Path(self.timeline.path).absolute().as_uri() if self.timeline.path else ""

    @property
    def media(self) -> MediaInfo:
        """The stream properties. A format 1 timeline is taken as upright, with square pixels."""
        timeline = self.timeline
        return timeline.media or MediaInfo(
            timeline.width,
            timeline.height,
            audio_tracks=(timeline.audio_channels,) if timeline.audio_channels else (),
        )

    @property
    def timecode(self) -> Timecode:
        return Timecode.from_text(self.timeline.timecode, self.rate)

    @property
    def timecode_frame(self) -> int:
        """The source's start timecode in frames."""
        native = Timecode.from_text(self.timeline.timecode, self.timeline.frame_rate)
        return round(native.parse(self.timeline.timecode) * round(self.rate) / native.base)

    @property
    def source_frame_count(self) -> int:
        return max(round(self.timeline.duration * self.rate), self.frames.stop)

    @property
    def frames(self) -> range:
        """The segment's frames at `rate`, counted from the source's first frame."""
        timeline, segment, rate = self.timeline, self.segment, self.rate
        if rate == timeline.frame_rate and abs(timeline.duration * rate - timeline.frames) < 0.75:
            return range(segment.start_frame, segment.end_frame)
        # Editors resample variable-rate video to a constant rate by timestamp.
        return range(round(segment.start * rate), round(segment.end * rate))


class Placement(NamedTuple):
    """A clip's ranges in its source and in the sequence, both in frames at the sequence's rate."""

    clip: EditClip
    source: range
    record: range


@dataclass(frozen=True)
class EditList:
    name: str
    clips: Sequence[EditClip]

    @classmethod
    def from_timeline(cls, timeline: Timeline) -> Self:
        rate, sets, clips = get_timecode_rate(timeline), describe_sets(timeline), []
        for segment, caption in zip(timeline.segments, build_captions(timeline), strict=True):
            note = sets.get(segment.set or 0) or describe_segment(segment)
            clips.append(EditClip(timeline, segment, caption, note, rate))
        return cls(PurePath(clips[0].source_name).stem, clips)

    @cached_property
    def reference_clip(self) -> EditClip:
        """The tallest clip at the most common rate, whose format the sequence takes."""
        rates = Counter(clip.rate for clip in self.clips)
        return max(self.clips, key=lambda clip: (rates[clip.rate], clip.timeline.height))

    def place_clips(
        self, get_origin: Callable[[EditClip], int] = lambda _: 0
    ) -> Iterator[Placement]:
        """Round each clip inwards to the sequence's frame grid, so that no adjacent shot shows.

        Args:
            get_origin: Returns the number that the format gives to a source's first frame.
        """
        position = 0
        for clip in self.clips:
            origin, scale = get_origin(clip), self.reference_clip.rate / clip.rate
            source = range(
                math.ceil((origin + clip.frames.start) * scale),
                math.floor((origin + clip.frames.stop) * scale),
            )
            if source:
                yield Placement(clip, source, range(position, position := position + len(source)))
