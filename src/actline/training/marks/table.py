"""Marks in a plain table, and in LosslessCut's CSV and TSV exports."""

import os
from collections import Counter
from pathlib import Path

from actline.errors import InputError
from actline.exporters.text import parse_seconds
from actline.training.marks.mark import IGNORED, Mark, MarkOptions
from actline.training.subjects import read_subject
from actline.training.tables import (
    MissingColumnError,
    TableRow,
    TimeRange,
    read_ranges,
    read_seconds,
    read_table,
    split_rows,
)
from actline.video.inputs import VIDEO_SUFFIXES

_VIDEO_COLUMNS = ("path", "video", "file", "filename")
_LOSSLESSCUT_COLUMNS = ("start", "end", "name")


def read_mark_table(path: Path, options: MarkOptions) -> list[Mark] | None:
    """Read `label`, and `start` and `end` or `time`. Return None for a table of whole clips."""
    rows = read_table(path, ("label",))
    if "youtube_id" in rows[0].cells:
        return None
    has_start = any(row.get_text("start") for row in rows)
    times = [None] * len(rows) if has_start else read_seconds(rows, "time")
    ranges, videos = read_ranges(rows, ["time"], points=True), read_video_names(rows)
    marks, row_counts = [], Counter(videos)
    is_timed = {v for v, *timing in zip(videos, ranges, times, strict=True) if timing != [None] * 2}
    for row, video, time_range, time in zip(rows, videos, ranges, times, strict=True):
        if time_range is None and time is None and video not in is_timed:
            return None
        start, end, in_frames = time_range or TimeRange(time or 0, time)
        lacks_start = time is None and not row.get_text("start_frame" if in_frames else "start")
        if (end is None or lacks_start) and row_counts[video] > 1:
            raise row.build_error(f"the {'start' if lacks_start else 'end'} is missing")
        if end is None:
            return None
        if in_frames and not options.fps:
            raise InputError(path, "counts frames; give their rate with --fps, or use seconds")
        subject = read_subject(row) if options.people else None
        # In people.csv, a segment with no known action has no label.
        if not row.get_text("label") and not (subject and "probability" in row.cells):
            raise row.build_error("the label is missing")
        rate = options.fps if in_frames and options.fps else 1
        fields = (
            row.get_text("label") or IGNORED,
            "",
            row.get_key("group"),
            row.get_subset(),
            f"line {row.line}",
            subject,
        )
        marks.append(Mark(video, start / rate, end / rate, *fields))
    return marks


def read_video_names(rows: list[TableRow]) -> list[str]:
    """Read the video column, which is recognised by its name or else by its file extensions."""
    columns = [column for column in _VIDEO_COLUMNS if any(row.get_text(column) for row in rows)]
    columns += [
        column
        for column, text in rows[0].cells.items()
        if os.path.splitext(text)[1].lower() in VIDEO_SUFFIXES and column != "label"
    ]
    for row in rows if columns else ():
        if not row.get_text(columns[0]):
            raise row.build_error(f"the {columns[0]} is missing")
    return [row.get_text(columns[0]) if columns else "" for row in rows]


def read_losslesscut(path: Path, text: str, options: MarkOptions) -> list[Mark]:
    """Read start, end and name, with or without a header. Return [] for another format."""
    try:
        rows = read_table(path, _LOSSLESSCUT_COLUMNS)
        # In any other table, `name` may be a person or a video.
        if set(list(filter(None, rows[0].cells))[:3]) - set(_LOSSLESSCUT_COLUMNS):
            return []
    except MissingColumnError:
        lines = split_rows(text)
        if not lines or any(len(cells) < 3 or any(cells[3:]) for _, cells in lines):
            return []
        if any(parse_seconds(cell.replace(",", ".") or "0") is None for cell in lines[0][1][:2]):
            return []
        rows = [
            TableRow(path, line, dict(zip(_LOSSLESSCUT_COLUMNS, cells, strict=False)))
            for line, cells in lines
        ]
    # The export of frame numbers has the same header as that of seconds.
    are_integers = all(f"0{row.get_text('start')}{row.get_text('end')}".isdecimal() for row in rows)
    rate = options.fps if options.fps and are_integers else 1
    return [
        Mark(
            video,
            (start or 0) / rate,
            (start or 0 if end is None else end) / rate,  # A marker has no end.
            row.get_text("name") or IGNORED,
            subset=row.get_subset(),
            location=f"line {row.line}",
        )
        for row, video, start, end in zip(
            rows,
            read_video_names(rows),
            read_seconds(rows, "start"),
            read_seconds(rows, "end"),
            strict=True,
        )
    ]
