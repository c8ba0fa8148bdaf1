"""Detecting the format of an annotation file, and grouping its marks into recordings."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from actline.errors import InputError
from actline.results import Segment, Timeline
from actline.training.examples import Example
from actline.training.marks.benchmarks import read_activitynet, read_listing
from actline.training.marks.boris import read_boris_export, read_boris_project
from actline.training.marks.boxes import read_box_table
from actline.training.marks.elan import has_elan_header, read_eaf, read_elan_export
from actline.training.marks.label_studio import is_label_studio, read_label_studio
from actline.training.marks.mark import IGNORED, NONE, Mark, MarkOptions
from actline.training.marks.table import read_losslesscut, read_mark_table
from actline.training.marks.via import read_via_csv, read_via_project
from actline.training.marks.videos import (
    VideoFinder,
    align_marks,
    check_video_unchanged,
    convert_frames,
    open_if_readable,
)
from actline.training.subjects import Subject
from actline.training.tables import (
    MissingColumnError,
    normalize_name,
    read_label_text,
    wrap_label_errors,
)
from actline.video.inputs import get_natural_sort_key

MAX_MARKS = 200_000
_POINT_RADIUS_SECONDS = 0.5
_MIN_GAP_SECONDS = 0.5  # A shorter gap is imprecision in the marks, not background.
# The first of these formats that a directory contains is read.
_DIRECTORY_PATTERNS = (
    "timeline.json",
    "*/timeline.json",
    "transcriptions/*.txt",
    "*/transcriptions/*.txt",
    "*.eaf",
    "*_val.txt *_test.txt",
    "*.boris",
    "marks.csv",
)


@dataclass(frozen=True)
class Recording:
    """One video's marks of one subset, sorted by start, with `NONE` in the gaps and no points."""

    example: Example  # the whole video
    marks: list[Mark]

    @property
    def steps(self) -> list[Mark]:
        return [mark for mark in self.marks if mark.label not in (NONE, IGNORED)]


class MarkData(NamedTuple):
    path: Path
    recordings: list[Recording]

    def select_subsets(self, *subsets: str | None) -> list[Recording]:
        return [recording for recording in self.recordings if recording.example.subset in subsets]


class _MarkFile(NamedTuple):
    path: Path
    marks: list[Mark]
    uses_player_clock: bool = True  # Time 0 is the container's start, not the first frame.
    timeline: Timeline | None = None
    counts_frames: bool = False  # whether its times are indices of the video's own frames


def read_marks(path: Path, options: MarkOptions) -> MarkData | None:
    """Read labelled ranges, and check them against their videos without decoding those.

    Args:
        path: A table, an annotation tool's file, a timeline, or a directory of those.
        options: What the file may leave unspecified.

    Returns:
        The recordings, in seconds from the first frame, or None if `path` holds other labels.
    """
    with wrap_label_errors(path, "marks"):
        finder, files = VideoFinder(path, options), []
        options = replace(options, tier=options.tier or "all") if options.people else options
        for file_path in _list_files(path) if path.is_dir() else [path]:
            with wrap_label_errors(file_path, "marks"):
                if not (file := _read_file(file_path, file_path == path, options, finder)):
                    return None
                _check_ranges(file)
                files.append(_add_subjects(file) if options.people else file)
        if not files:
            return None
        if not 0 < (mark_count := sum(len(file.marks) for file in files)) <= MAX_MARKS:
            cause = f"must hold between 1 and {MAX_MARKS:,} marks, or reviewed segments"
            if not options.people and any(file.timeline and file.timeline.people for file in files):
                cause += " (--people reads those of its people)"
            raise InputError(path, f"{cause}, but has {mark_count:,}")
        recordings = [
            recording
            for example, parts in _group_by_video(files, finder).items()
            for recording in _build_recordings(example, parts)
        ]
    if not recordings:
        raise InputError(path, "has no complete mark within its videos")
    return MarkData(path, recordings)


def _list_files(directory: Path) -> list[Path]:
    for patterns in _DIRECTORY_PATTERNS:
        matches = (file for pattern in patterns.split() for file in directory.glob(pattern))
        files = sorted((file for file in matches if file.name[0] != "."), key=get_natural_sort_key)
        if files and ("_val" not in patterns or read_listing(files[0], read_label_text(files[0]))):
            return files
    return []


def _read_file(
    path: Path, is_explicit: bool, options: MarkOptions, finder: VideoFinder
) -> _MarkFile | None:
    text, suffix = read_label_text(path), path.suffix.lower()
    if suffix == ".eaf":
        return _MarkFile(path, read_eaf(path, text, options))
    if suffix in (".json", ".boris"):
        return _read_json(path, json.loads(text), is_explicit, options)
    if "# CSV_HEADER" in text:
        return _MarkFile(path, read_via_csv(path, text, options))
    with suppress(MissingColumnError):
        if "observation id" in text[:5000].lower():
            return _MarkFile(path, read_boris_export(path, text, options, finder.get_duration))
    with suppress(MissingColumnError):
        if options.people:
            marks = _add_stored_video(path, read_box_table(path), options)
            return _MarkFile(path, marks, uses_player_clock=False, counts_frames=True)
    with suppress(MissingColumnError):
        if not has_elan_header(text):
            marks = _add_stored_video(path, read_mark_table(path, options) or [], options)
            return _MarkFile(path, marks, uses_player_clock=False) if marks else None
    if marks := read_listing(path, text):
        return _MarkFile(path, marks, uses_player_clock=False)
    marks = read_losslesscut(path, text, options) or read_elan_export(path, text, options)
    return _MarkFile(path, marks) if marks else None


def _read_json(
    path: Path, content: Any, is_explicit: bool, options: MarkOptions
) -> _MarkFile | None:
    if is_label_studio(content):
        return _MarkFile(path, read_label_studio(path, content, options))
    if isinstance(content, list):
        return None
    if "format_version" in content:
        return _read_timeline(path, is_explicit, options.people)
    if "behaviors_conf" in content:
        return _MarkFile(path, read_boris_project(path, content, options))
    if "metadata" in content and "view" in content:
        return _MarkFile(path, read_via_project(path, content, options))
    return _MarkFile(path, list(read_activitynet(content)), uses_player_clock=False)


def _read_timeline(path: Path, is_explicit: bool, reads_people: bool) -> _MarkFile:
    """Read the reviewed segments, or all segments of an explicitly named file that has none."""
    timeline = Timeline.load(path)
    people = timeline.people if reads_people else None
    owners: dict[Subject | None, Sequence[Segment]] = {
        Subject(str(person.id), file=path): person.segments for person in people or ()
    } or {None: timeline.segments}
    is_whole = is_explicit and not any(s.reviewed for each in owners.values() for s in each)
    video = timeline.path or timeline.source
    marks = [
        Mark(video, s.start, s.end, s.label or NONE, location=f"segment {number}", subject=subject)
        for subject, segments in owners.items()
        for number, s in enumerate(segments, 1)
        if (s.reviewed or is_whole) and not s.gap
    ]
    return _MarkFile(path, marks, uses_player_clock=False, timeline=timeline)


def _add_stored_video(path: Path, marks: list[Mark], options: MarkOptions) -> list[Mark]:
    """A result's people.csv and boxes.csv name no video, but the timeline beside them does."""
    is_exported = options.people and path.name in ("people.csv", "boxes.csv")
    if not is_exported or options.videos or not path.with_name("timeline.json").is_file():
        return marks
    video = Timeline.load(path.parent).path or ""
    return [mark._replace(video=mark.video or video) for mark in marks]


def _add_subjects(file: _MarkFile) -> _MarkFile:
    """A tier names a person, unless it is the label itself."""
    marks = [
        mark._replace(
            subject=mark.subject
            or Subject(mark.tier if mark.tier != mark.label else "", file=file.path)
        )
        for mark in file.marks
    ]
    return file._replace(marks=marks)


def _check_ranges(file: _MarkFile) -> None:
    for mark in file.marks:
        if not -math.inf < mark.start <= mark.end < math.inf:
            cause = f"the end must come after the start, but it is {mark.start:g} to {mark.end:g} s"
            raise InputError(file.path, f"{mark.location}: {cause}")


def _group_by_video(
    files: Sequence[_MarkFile], finder: VideoFinder
) -> dict[Example, list[_MarkFile]]:
    """Return the parts of `files` that mark each video and crop, with labels unified."""
    videos = finder.find_all((mark.video, file.path) for file in files for mark in file.marks)
    parts, spellings = defaultdict(list), dict[str, str]()
    for file in files:
        marks_by_name = defaultdict(list)
        for mark in file.marks:
            label = spellings.setdefault(normalize_name(mark.label), mark.label.strip())
            marks_by_name[mark.video].append(mark._replace(label=label))
        for name, marks in marks_by_name.items():
            video, crop = videos[name, file.path], file.timeline.crop if file.timeline else None
            parts[Example(str(video or name), video, crop=crop)].append(file._replace(marks=marks))
    return parts


def _build_recordings(example: Example, files: Sequence[_MarkFile]) -> Iterator[Recording]:
    video, marks = open_if_readable(example.media), []
    for file in files:
        if video and file.timeline:
            check_video_unchanged(file.path, file.timeline, video)
        delay = video.media.video_delay if video and video.media and file.uses_player_clock else 0
        if not video:
            marks += file.marks
        elif file.counts_frames:
            marks += convert_frames(file.path, file.marks, video)
        else:
            marks += align_marks(file.path, file.marks, video, delay)
    if any(mark.subset for mark in marks):
        marks = [mark._replace(subset=mark.subset or "train") for mark in marks]
    duration = round(video.duration, 6) if video and not video.damage else math.inf
    marks_by_subject = defaultdict(list)
    for mark in marks:
        marks_by_subject[mark.subject].append(mark)
    for subject, marks in marks_by_subject.items():
        group = next(filter(None, (mark.group for mark in marks)), None)
        ignored_times = [m.start for m in marks if m.label == IGNORED and m.start == m.end]
        unique = {(*m[1:4], m.subset): m for m in marks if m.label != IGNORED or m.start < m.end}
        marks = _widen_and_clip(list(unique.values()), duration)
        if not files[0].timeline:  # Gaps between reviewed segments are unreviewed, not background.
            marks = list(fill_gaps(marks, ignored_times))
        for subset in dict.fromkeys(mark.subset for mark in marks):
            part = replace(example, group=group, subset=subset, subject=subject)
            yield Recording(part, _select_subset(marks, subset))


def _widen_and_clip(marks: list[Mark], duration: float) -> list[Mark]:
    """Widen points, at most halfway to the nearest one, clip all marks to the video and sort."""
    points = np.unique([mark.start for mark in marks if mark.start == mark.end])
    gaps = np.diff(points, prepend=-np.inf, append=np.inf) / 2
    radii = np.minimum(gaps[1:], gaps[:-1]).clip(max=_POINT_RADIUS_SECONDS)
    radius_by_point = dict(zip(points.tolist(), radii.tolist(), strict=True))
    clipped = []
    for mark in marks:
        radius = radius_by_point[mark.start] if mark.start == mark.end else 0
        start, end = max(mark.start - radius, 0), min(mark.end + radius, duration)
        if start < end:
            clipped.append(mark._replace(start=start, end=end))
    return sorted(clipped, key=attrgetter("start", "end", "label"))


def fill_gaps(marks: list[Mark], ignored_times: Sequence[float]) -> Iterator[Mark]:
    """Insert background between marks of one subset, unless the gap has an ignored point."""
    previous = None
    for mark in marks:
        if previous and previous.subset == mark.subset:
            start, end = previous.end, mark.start
            if end - start >= _MIN_GAP_SECONDS and not any(
                start - _MIN_GAP_SECONDS < time < end + _MIN_GAP_SECONDS for time in ignored_times
            ):
                yield Mark(mark.video, start, end, NONE, subset=mark.subset)
        yield mark
        previous = max(previous or mark, mark, key=attrgetter("end"))


def _select_subset(marks: list[Mark], subset: str | None) -> list[Mark]:
    """Return the marks of `subset`. Other subsets' marks within their span become `IGNORED`."""
    selected = [mark for mark in marks if mark.subset == subset]
    start, end = selected[0].start, max(mark.end for mark in selected)
    held_out = [
        mark._replace(start=max(mark.start, start), end=min(mark.end, end), label=IGNORED)
        for mark in marks
        if mark.subset != subset and mark.start < end and mark.end > start
    ]
    return sorted(selected + held_out, key=attrgetter("start"))
