"""Whose mark or clip a row is: a track's number, a person's name, or a box."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from actline.results import Keyframe
from actline.training.tables import TableRow, read_numbers

_TRACK_COLUMNS = "track", "track_id", "track id", "person", "person_id", "person id"
_CORNER_COLUMNS = (
    ("x1", "y1", "x2", "y2"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("left", "top", "right", "bottom"),
)
_SIZE_COLUMNS = (
    ("x", "y", "width", "height"),
    ("x", "y", "w", "h"),
    ("left", "top", "width", "height"),
)
# As in "2", "2.0", "P2", "track #2", and "Person 2 (Anna)", which names an exported ELAN tier.
_NUMBERED_NAME = re.compile(
    r"(?i)(?:person|track|subject|id|p)?[\s_#-]*(\d{1,9})(?:\.0+)?(?: \(.*\))?"
)

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Subject:
    """A person as an annotation file describes them. With no field set, the main person."""

    name: str = ""
    box_cells: tuple[str, ...] = ()  # parsed only if people are requested
    keyframes: tuple[Keyframe, ...] = field(default=(), repr=False)  # their whole track
    file: Path | None = field(default=None, compare=False, repr=False)
    row: TableRow | None = field(default=None, compare=False, repr=False)

    @property
    def track_id(self) -> int | None:
        return int(match[1]) if (match := _NUMBERED_NAME.fullmatch(self.name.strip())) else None

    def describe(self) -> str:
        return f"person {self.name}" if self.name else f"box {' '.join(self.box_cells)}"

    def get_box(self, width: int, height: int) -> Box | None:
        """x, y, width and height in a picture of this size. Values up to 1 are fractions of it."""
        if not (self.row and self.box_cells):
            return None
        ((x, y, box_width, box_height),) = read_boxes([self.row])
        if max(x, y, box_width, box_height) <= 1:
            return x * width, y * height, box_width * width, box_height * height
        if x >= width or y >= height or min(x + box_width, y + box_height) <= 0:
            raise self.row.build_error(f"the box lies outside the {width}x{height} picture")
        return x, y, box_width, box_height


def read_subject(row: TableRow) -> Subject | None:
    """None if the row has neither a track nor a box."""
    name = next(filter(None, map(row.get_text, _TRACK_COLUMNS)), "")
    cells = tuple(map(row.get_text, find_box_columns(row)))
    if not (name or any(cells)):
        return None
    return Subject(name, cells if any(cells) else (), file=row.table, row=row)


def find_box_columns(row: TableRow) -> tuple[str, ...]:
    """The first set of columns that `row` has all of, or else those of which it has most."""
    candidates = (*_SIZE_COLUMNS, *_CORNER_COLUMNS)
    best = max(candidates, key=lambda columns: len(row.cells.keys() & set(columns)))
    return best if len(row.cells.keys() & set(best)) > 2 else ()


def read_boxes(rows: list[TableRow]) -> list[Box]:
    """x, y, width and height of each row, from a size or from two corners."""
    columns, boxes = find_box_columns(rows[0]), []
    for row, (x, y, *size) in zip(rows, read_numbers(rows, columns), strict=True):
        width, height = (size[0] - x, size[1] - y) if columns in _CORNER_COLUMNS else size
        if min(width, height) <= 0:
            raise row.build_error(f"the box is empty: its size is {width:g}x{height:g}")
        boxes.append((x, y, width, height))
    return boxes
