"""The results of the commands that read video."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from heapq import nlargest
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from msgspec import Meta

from actline.errors import InputError
from actline.files import check_output, read_text, write_bytes
from actline.serialization import NOT_JSON, Result, StoredResult, from_builtins, to_builtins

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

FORMAT_VERSION = 2  # Format 1 is a subset, so it needs no migration.
_MAX_TIMELINE_BYTES = 2**29
_OVERLAP_TOLERANCE = 1e-3  # seconds
# Each is written on one line. A JSON string holds no raw line break, so none can match.
_INDENTED_KEYFRAME = re.compile(r"\[(?:\n +-?\d+,){4}\n +-?\d+\n +\]")

# Constraints on stored values, which `Timeline.load` checks. The bounds exclude NaN and infinity.
Finite = Annotated[float, Meta(ge=-1e15, le=1e15)]
Seconds = Annotated[float, Meta(ge=0, le=1e15)]
Index = Annotated[int, Meta(ge=0)]
Size = Annotated[int, Meta(gt=0)]
ChannelCount = Annotated[int, Meta(gt=0, le=512)]
Pixel = Annotated[int, Meta(ge=-(10**6), le=10**6)]
Keyframe = tuple[Index, Pixel, Pixel, Pixel, Pixel]  # frame, x, y, width and height

Level = Literal["shot", "event", "scene"]
SplitLevel = Literal["shot", "event", "scene", "repetition"]
Transition = Literal["cut", "gradual"]
TimecodeSource = Literal["tmcd", "mxf", "tag"]  # a QuickTime track, an MXF track, or metadata


@dataclass(frozen=True)
class Action(StoredResult):
    label: str
    probability: Finite


class Classified:
    """The views of a result's `actions`, `known` and `label_probability`.

    `label_probability` is the calibrated probability that `actions[0]` is correct.
    """

    _min_guess_probability = 0.0

    @property
    def action(self: Any) -> Action | None:
        """The top action if `known`, with `label_probability` as its probability if that is set."""
        return _get_top_action(self) if self.known else None

    @property
    def guess(self: Any) -> Action | None:
        """The top action if its `label_probability` is below the threshold and is not reviewed."""
        if self.label_probability is None or self.known or getattr(self, "reviewed", None):
            return None
        is_plausible = self.label_probability >= self._min_guess_probability
        return _get_top_action(self) if is_plausible else None

    @property
    def label(self: Any) -> str | None:
        return self.actions[0].label if self.known and self.actions else None


def _get_top_action(result: Recognition | Segment | RepetitionSet) -> Action | None:
    if result.actions and result.label_probability is not None:
        return replace(result.actions[0], probability=result.label_probability)
    return result.actions[0] if result.actions else None


@dataclass(frozen=True)
class Recognition(Result, Classified):
    """`actions` is the ranking, best first. If `known` is false, all are unreliable."""

    source: str
    actions: tuple[Action, ...]
    known: bool
    label_probability: float | None = None


@dataclass(frozen=True, eq=False)
class Embedding(Result):
    source: str
    embedding: NDArray[np.float32] = field(repr=False)
    start: float | None = None  # of a shot
    end: float | None = None


@dataclass(frozen=True, eq=False)
class ShotEmbeddings(Result):
    source: str
    shots: tuple[Embedding, ...]


@dataclass(frozen=True)
class Match(Result):
    start: float
    end: float
    similarity: float
    clip: str | None = None  # the path of the saved clip


@dataclass(frozen=True)
class Matches(Result):
    """Ranges that do not overlap, best first."""

    source: str
    matches: tuple[Match, ...]


def rank_matches(results: Iterable[Matches], top: int) -> list[tuple[str, Match]]:
    """Return the `top` matches over all inputs, each with its source."""
    candidates = ((result.source, match) for result in results for match in result.matches)
    return nlargest(top, candidates, lambda pair: pair[1].similarity)


@dataclass(frozen=True)
class Moment(Result):
    """`effect` is how much higher the score is with this range than without it."""

    start: float
    end: float
    effect: float


@dataclass(frozen=True)
class Score(Result):
    """`interval` holds 90% of true scores. `known` is false for out-of-distribution input."""

    source: str
    score: float
    interval: tuple[float, float]
    parts: dict[str, float]
    known: bool
    moments: tuple[Moment, ...]
    distributions: NDArray[np.float32] = field(  # over each part's bins
        repr=False, compare=False, metadata=NOT_JSON
    )
    # With `people`, each person has a score, and the fields above are the main person's.
    people: tuple[Score, ...] | None = None
    id: int | None = None  # of the person
    start: float | None = None  # of their track
    end: float | None = None


@dataclass(frozen=True)
class Failure(Result):
    """An input that could not be used. `partial` is the result for its readable part."""

    source: str
    error: str
    partial: Result | None = None


@dataclass(frozen=True)
class Segment(StoredResult, Classified):
    """A half-open range. `transition` and `confidence` describe the boundary at its start."""

    start: Seconds
    end: Seconds
    start_frame: Index
    end_frame: Index
    transition: Transition | None
    confidence: Finite
    actions: tuple[Action, ...] | None = None
    known: bool | None = None
    thumbnail: bytes | None = field(default=None, repr=False, compare=False, metadata=NOT_JSON)
    score: float | None = None
    interval: tuple[float, float] | None = None
    score_known: bool | None = None
    tags: tuple[str, ...] | None = None  # of its content, best first
    repetition: int | None = None  # numbered from 1 through all sets
    reviewed: bool | None = None  # whether a person confirmed or corrected it
    set: int | None = None  # the number of a repetition's set, from 1
    label_probability: Finite | None = None
    gap: bool | None = None  # whether this time of a live stream was not seen

    _min_guess_probability = 0.1  # Titles and scenery get arbitrary top actions below this.

    @property
    def duration(self) -> float:
        return self.end - self.start


@dataclass(frozen=True)
class RepetitionSet(StoredResult, Classified):
    """Consecutive repetitions between two rests. `analyze` adds `actions` and `known`."""

    start: Seconds
    end: Seconds
    count: Index
    actions: tuple[Action, ...] | None = None
    known: bool | None = None
    label_probability: Finite | None = None


@dataclass(frozen=True)
class Person(StoredResult):
    """One tracked person. `segments` tile the track from `start` to `end`.

    `keyframes` are boxes in displayed pixels of the whole picture, by ascending frame. Frames
    between two of them are interpolated linearly. An empty one, of width 0, means that the person
    is absent from the keyframe before it to the one after it, both excluded.
    """

    id: Index  # numbered from 1, in order of appearance
    start: Seconds
    end: Seconds
    segments: tuple[Segment, ...]
    name: str | None = None  # from `review`
    count: int | None = None  # of repetitions
    sets: tuple[RepetitionSet, ...] | None = None
    keyframes: tuple[Keyframe, ...] = field(default=(), repr=False)

    @property
    def display_name(self) -> str:
        return self.name or f"Person {self.id}"

    @property
    def frame_range(self) -> range:
        return range(self.segments[0].start_frame, self.segments[-1].end_frame)

    @property
    def summary(self) -> dict[str, LabelSummary]:
        """Statistics for each known label, by descending total duration."""
        return summarize_segments(self.segments)

    def get_boxes(self, frames: ArrayLike | None = None) -> NDArray[np.float64]:
        """Return the person's box in each frame.

        Args:
            frames: Frame indices; by default `frame_range`.

        Returns:
            x, y, width and height as [N, 4], with NaN where the person is absent.
        """
        from actline.keyframes import interpolate_boxes

        return interpolate_boxes(self.keyframes, self.frame_range if frames is None else frames)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | _get_summary_field(self.segments)


@dataclass(frozen=True)
class LabelSummary(Result):
    """The count of segments, and the total, mean and standard deviation of their durations."""

    count: int
    total: float
    mean: float
    spread: float

    @classmethod
    def from_segments(cls, segments: Iterable[Segment]) -> Self:
        durations = [segment.duration for segment in segments]
        count, total = len(durations), sum(durations)
        spread = math.dist(durations, [total / count] * count) / count**0.5
        return cls(count, round(total, 3), round(total / count, 3), round(spread, 3))


def summarize_segments(segments: Iterable[Segment]) -> dict[str, LabelSummary]:
    """Return statistics for each known label, by descending total duration."""
    groups = defaultdict(list)
    for segment in segments:
        if segment.label is not None:
            groups[segment.label].append(segment)
    summaries = {label: LabelSummary.from_segments(group) for label, group in groups.items()}
    return dict(sorted(summaries.items(), key=lambda item: -item[1].total))


def _get_summary_field(segments: tuple[Segment, ...]) -> dict[str, Any]:
    """Return `{"summary": ...}`, or nothing for segments that were only split."""
    has_actions = segments[0].actions is not None
    return {"summary": to_builtins(summarize_segments(segments))} if has_actions else {}


@dataclass(frozen=True)
class MediaInfo(StoredResult):
    """How a video file stores its streams, which editing programs must be told."""

    coded_width: Size
    coded_height: Size
    pixel_aspect: Fraction = Fraction(1)
    rotation: Literal[0, 90, 180, 270] = 0  # degrees clockwise from coded to displayed
    audio_tracks: tuple[ChannelCount, ...] = ()  # the channel count of each track
    video_delay: Seconds = 0.0  # seconds from the start of the earliest track to the first frame
    timecode_source: TimecodeSource | None = None


@dataclass(frozen=True)
class Timeline(StoredResult):
    """A video cut into segments that tile it, or that tile the requested range."""

    source: str
    duration: Seconds
    frames: Size
    width: Size
    height: Size
    frame_rate: Fraction  # nominal; times come from the frames themselves
    level: SplitLevel
    segments: tuple[Segment, ...]
    path: str | None = None  # absolute
    timecode: str | None = None  # of the first frame, as the camera wrote it
    reel: str | None = None
    model: str | None = None  # the model that predicted the actions
    error: str | None = None  # set if only a part of the file could be read
    audio_channels: ChannelCount | None = None  # of the first audio track
    count: int | None = None  # of repetitions
    player_offset: Seconds | None = None  # the first frame's time in a player, where that is not 0
    sets: tuple[RepetitionSet, ...] | None = None
    crop: tuple[int, int, int, int] | None = None  # x, y, width and height of the analysed region
    fingerprint: str | None = None  # `compute_fingerprint` of the file at `path`
    media: MediaInfo | None = None  # None for arrays and frame directories, and in format 1
    people: tuple[Person, ...] | None = None
    detector: str | None = None  # the model that found the people
    max_people: Size | None = None  # set if a crowd exceeded this limit, so some are unclassified

    @property
    def summary(self) -> dict[str, LabelSummary]:
        """Statistics for each known label, by descending total duration."""
        return summarize_segments(self.segments)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | _get_summary_field(self.segments)

    def _repr_html_(self) -> str:
        """The strip and the thumbnails, as Jupyter shows them."""
        from actline.strip import render_notebook_html

        return render_notebook_html(self.source, self.segments, self.summary)

    def to_json(self) -> str:
        text = json.dumps({"format_version": FORMAT_VERSION, **self.to_dict()}, indent=1) + "\n"
        if not self.people:
            return text
        return _INDENTED_KEYFRAME.sub(lambda match: "".join(match[0].split()), text)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the timeline as JSON.

        Args:
            path: The file to write.
            overwrite: Whether an existing file may be replaced.
        """
        check_output(path, overwrite)
        write_bytes(Path(path), self.to_json().encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read and validate a `timeline.json` of any format version up to the current one.

        Args:
            path: The file, or the result directory that contains it.

        Returns:
            The timeline, without thumbnails. Unknown keys are in the `extra` of each object.
        """
        file = Path(path, "timeline.json") if os.path.isdir(path) else Path(path)
        try:
            stored = json.loads(read_text(file, _MAX_TIMELINE_BYTES))
        except (ValueError, RecursionError) as error:
            raise InputError(file, f"is not an actline timeline: {error}") from error
        match stored:
            case {"format_version": int(version)} if version > FORMAT_VERSION:
                raise InputError(file, "is in a newer format; upgrade actline to open it")
            case {"format_version": int()}:
                values: dict[str, Any] = stored
                del values["format_version"]
            case _:
                raise InputError(file, "is not an actline timeline: it has no `format_version`")
        try:
            timeline = from_builtins(cls, values)
            _check_segment_ranges(timeline.segments)
            _check_people(timeline.people or ())
        except ValueError as error:
            raise InputError(file, str(error)) from error
        for extra in (timeline.extra, *(person.extra for person in timeline.people or ())):
            extra.pop("summary", None)  # It is derived from the segments.
        return timeline


def _check_segment_ranges(segments: tuple[Segment, ...]) -> None:
    """Raise `ValueError` unless there are segments, each non-empty and after the previous one."""
    if not segments:
        raise ValueError("has no segments")
    for number, segment in enumerate(segments, 1):
        if segment.start_frame >= segment.end_frame or segment.start > segment.end:
            raise ValueError(
                f"segment {number} runs from frame {segment.start_frame} ({segment.start} s) "
                f"to frame {segment.end_frame} ({segment.end} s), so it is empty"
            )
    for number, (previous, segment) in enumerate(pairwise(segments), 2):
        overlap = previous.end - segment.start
        if segment.start_frame < previous.end_frame or overlap > _OVERLAP_TOLERANCE:
            raise ValueError(
                f"segment {number} starts at {segment.start} s (frame {segment.start_frame}), "
                f"before segment {number - 1} ends at {previous.end} s (frame {previous.end_frame})"
            )


def _check_people(people: tuple[Person, ...]) -> None:
    """Raise `ValueError` unless ids are unique, and segments and keyframes are in order."""
    seen: set[int] = set()
    for person in people:
        try:
            if person.id in seen:
                raise ValueError("is listed twice")
            _check_segment_ranges(person.segments)
            for (previous, *_), (frame, *_) in pairwise(person.keyframes):
                if frame <= previous:
                    raise ValueError(f"keyframe at frame {frame} follows one at frame {previous}")
        except ValueError as error:
            raise ValueError(f"person {person.id}: {error}") from None
        seen.add(person.id)
