"""Marks in a table with a labelled box for each person in each frame, such as boxes.csv."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, pairwise
from pathlib import Path

from actline.keyframes import build_keyframes
from actline.training.marks.mark import IGNORED, Mark
from actline.training.marks.table import read_video_names
from actline.training.subjects import Box, Subject, find_box_columns, read_boxes
from actline.training.tables import MissingColumnError, TableRow, read_numbers, read_table


def read_box_tracks(
    path: Path, required: Sequence[str] = ()
) -> dict[tuple[str, str], dict[int, tuple[TableRow, Box]]]:
    """Each row and its box, by the names of its video and its track, and then by frame."""
    rows = read_table(path, ("frame", "track", *required))
    if not find_box_columns(rows[0]):
        raise MissingColumnError(path, "needs the columns x, y, width and height")
    tracks: dict[tuple[str, str], dict[int, tuple[TableRow, Box]]] = defaultdict(dict)
    for row, video, (frame,), box in zip(
        rows, read_video_names(rows), read_numbers(rows, ["frame"]), read_boxes(rows), strict=True
    ):
        if frame < 0 or not frame.is_integer():
            raise row.build_error(f"the frame must be a whole number from 0, not {frame:g}")
        if not (name := row.get_text("track")):
            raise row.build_error("the track is missing")
        if tracks[video, name].setdefault(int(frame), (row, box))[1] != box:
            raise row.build_error(f"track {name} has a second box in frame {frame:g}")
    return tracks


def read_box_table(path: Path) -> list[Mark]:
    """A mark for each run of one label in a track. Its `start` and `end` count frames."""
    marks = []
    for (video, name), by_frame in read_box_tracks(path, ["label"]).items():
        frames = sorted(by_frame)
        keyframes = build_keyframes(frames, [by_frame[frame][1] for frame in frames])
        subject = Subject(name, keyframes=keyframes, file=path)
        labels = {frame: row.get_key("label") for frame, (row, _) in by_frame.items()}
        starts = [next(run) for _, run in groupby(frames, labels.get)]
        for start, stop in pairwise([*starts, frames[-1] + 1]):
            row = by_frame[start][0]
            fields = row.get_key("group"), row.get_subset(), f"line {row.line}", subject
            marks.append(Mark(video, start, stop, row.get_text("label") or IGNORED, "", *fields))
    return marks
