"""Parsing the CSV and TSV tables that spreadsheets export and users type."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from actline.errors import InputError, describe_error
from actline.exporters.text import parse_seconds
from actline.files import read_text
from actline.video.inputs import MEDIA_SUFFIXES

_MAX_BYTES = 2**28
_SEPARATORS = ",;\t|"
_SUBSETS_BY_NAME = {
    "train": "train training",
    "val": "val valid validation validate",
    "test": "test testing",
}
SUBSETS = {word: name for name, words in _SUBSETS_BY_NAME.items() for word in words.split()}
_SYNONYMS = {"begin": "start", "onset": "start", "stop": "end", "subset": "split"}
# A column with such a name may restrict a row to a range of its file.
_RANGE_COLUMN = re.compile(
    r"(.*_)?(start|begin|end|stop|onset|offset)(_.*)?|from|to|in|out|crop|time(stamp)?|frame"
)


class MissingColumnError(InputError):
    """No line of a table names all required columns."""


@dataclass(frozen=True)
class TableRow:
    table: Path
    line: int
    cells: dict[str, str]

    def get_text(self, column: str) -> str:
        return self.cells.get(column, "")

    def get_key(self, column: str) -> str | None:
        """Return a group's or a fold's name, normalised for case and Unicode form."""
        return normalize_name(self.get_text(column)) or None

    def get_subset(self) -> str | None:
        if (subset := self.get_text("split").lower()) and subset not in SUBSETS:
            raise self.build_error(f"the split must be train, val or test, not {subset!r}")
        return SUBSETS.get(subset)

    def build_error(self, cause: str) -> InputError:
        return InputError(self.table, f"line {self.line}: {cause}")

    def get_path(self, directory: Path | None = None) -> Path:
        """Return the row's file, relative to `directory` or else to the table."""
        if not self.get_text("path") or "\0" in self.get_text("path"):
            raise self.build_error("the path is missing")
        return (directory or self.table.parent) / self.get_text("path").replace("\\", "/")


def normalize_name(name: str) -> str:
    """Normalise a name's case, whitespace and Unicode form for comparison."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def read_table(
    path: Path,
    required: Sequence[str],
    title_rows: int = 20,
    repair_header: Callable[[list[str]], list[str]] = list,
) -> list[TableRow]:
    """Return the rows below the first line that names all `required` columns, in any order."""
    text = read_label_text(path)
    try:
        for separator in _SEPARATORS:
            lines = _iter_rows(text, separator)
            for _, cells in islice(lines, title_rows):
                header = [_normalize_column_name(cell) for cell in cells]
                # With the wrong separator, a whole line is one cell.
                if set(required) <= set(header) and len(header) > 1:
                    return _build_rows(path, header, repair_header(header), lines)
    except csv.Error as error:
        raise InputError(path, f"is not a table: {error}") from error
    raise MissingColumnError(path, f"needs a header row with the columns {', '.join(required)}")


def split_rows(text: str) -> list[tuple[int, list[str]]]:
    """Return the line number and cells of each non-empty row of a table that may have no header."""
    lines = [line for line in text.splitlines() if line.strip('" ')[:1] not in "#"]
    separator = next((s for s in "\t;|" if 2 * sum(s in line for line in lines) > len(lines)), ",")
    if separator != "\t":
        return list(_iter_rows(text, separator))
    # ELAN does not escape quotes in tab-delimited text, so an open quote must not span lines.
    rows = (
        [re.sub(r'^"(.*)"$', r"\1", cell.strip()) for cell in line.split("\t")]
        for line in text.split("\n")
    )
    return [(line, cells) for line, cells in enumerate(rows, 1) if any(cells)]


def _iter_rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for raw_cells in reader:
        if any(cells := [cell.strip() for cell in raw_cells]):
            yield reader.line_num, cells


def _normalize_column_name(cell: str) -> str:
    """Map synonyms to one name: `Start Time (s)`, `begin` and `start_sec` become `start`."""
    name = re.sub(r"\s*[(\[](s|secs?|seconds)[)\]]$", "", cell.lower())
    match = re.fullmatch(
        r"(?:time[_ ])?([a-z]+?)(?:[_ ]?time|[_ ](?:s|secs?|seconds))?([_ ]frame)?", name
    )
    word = _SYNONYMS.get(match[1], match[1]) if match else ""
    return word + "_frame" * bool(match and match[2]) if word in ("start", "end", "split") else name


def _build_rows(
    path: Path, raw_header: list[str], header: list[str], lines: Iterator[tuple[int, list[str]]]
) -> list[TableRow]:
    if duplicates := [name for name in header if name and header.count(name) > 1]:
        raise InputError(path, f"has two columns named {duplicates[0]!r}")
    column_count = max(i for i, name in enumerate(header) if name) + 1
    rows = []
    for line, cells in lines:
        if (
            cells[0].startswith("# ")
            or [_normalize_column_name(cell) for cell in cells] == raw_header
        ):
            continue
        rows.append(TableRow(path, line, dict(zip(header, cells, strict=False))))
        if any(cells[column_count:]):
            raise rows[-1].build_error(
                "has more cells than the header; quote any value with a comma"
            )
    if not rows:
        raise InputError(path, "has no rows below its header")
    return rows


def _replace_decimal_commas(
    rows: Sequence[TableRow], columns: Sequence[str]
) -> Iterator[tuple[TableRow, list[str]]]:
    """Yield each row's cells, with decimal commas replaced by points."""
    texts = [[row.get_text(column) for column in columns] for row in rows]
    # 1,250 is a decimal only if another value shows that the table writes them with a comma.
    ambiguous = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
    has_decimal_commas = any(
        "," in text and not ambiguous.fullmatch(text) for row_texts in texts for text in row_texts
    )
    for row, row_texts in zip(rows, texts, strict=True):
        for text in row_texts:
            if ambiguous.fullmatch(text) and not has_decimal_commas:
                raise row.build_error(
                    f"{text!r} could be thousands or a decimal; write it with a point or no comma"
                )
        yield row, [text.replace(",", ".") for text in row_texts]


def read_seconds(rows: Sequence[TableRow], column: str, signed: bool = False) -> list[float | None]:
    """Parse seconds or H:MM:SS, with a decimal point or comma. An empty cell gives None."""
    times: list[float | None] = []
    for row, (text,) in _replace_decimal_commas(rows, [column]):
        is_negative = signed and text.startswith(("-", "\N{MINUS SIGN}"))
        seconds = parse_seconds(text[is_negative:])
        times.append(-seconds if seconds and is_negative else seconds)
        if text and seconds is None:
            raise row.build_error(
                f"the {column} {row.get_text(column)!r} is not seconds (12.5) "
                "or a clock time (1:02.5)"
            )
    return times


class TimeRange(NamedTuple):
    """A range of a video, in seconds or frames. `end=None` is the end of the video."""

    start: float
    end: float | None
    in_frames: bool = False


def read_ranges(
    rows: Sequence[TableRow], handled_columns: Collection[str] = (), points: bool = False
) -> list[TimeRange | None]:
    """Return each row's range, or None for its whole file.

    Another column that may restrict a row is rejected, unless it is in `handled_columns`.
    With `points`, a range may have zero length.
    """
    columns = {name for row in rows for name, text in row.cells.items() if text} - set(
        handled_columns
    )
    in_frames = not columns & {"start", "end"}
    names = ("start_frame", "end_frame") if in_frames else ("start", "end")
    ambiguous = [
        name
        for name in columns - {*names, "start_frame", "end_frame"}
        if _RANGE_COLUMN.fullmatch(re.sub(r"\W+", "_", name))
    ]
    if ambiguous and in_frames:
        cause = "may name a part of each video; give start and end in seconds, or remove it"
        raise InputError(rows[0].table, f"its column {min(ambiguous)!r} {cause}")
    has_duration = "start" in columns and "end" not in columns
    ranges: list[TimeRange | None] = []
    for row, start, end in zip(
        rows,
        *(
            read_seconds(rows, name)
            for name in (names[0], "duration" if has_duration else names[1])
        ),
        strict=True,
    ):
        end = (start or 0) + end if has_duration and end is not None else end
        if end is not None and (end < (start or 0) or (end == (start or 0) and not points)):
            raise row.build_error("the end must come after the start")
        ranges.append(
            None if start is None and end is None else TimeRange(start or 0, end, in_frames)
        )
    return ranges


@contextmanager
def wrap_label_errors(path: Path, kind: str) -> Iterator[None]:
    """Convert I/O and parsing errors to an `InputError` that names `path`."""
    try:
        path.stat()
        yield
    except OSError as error:
        raise InputError(
            error.filename or path, f"cannot be read: {describe_error(error)}"
        ) from error
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, csv.Error) as error:
        raise InputError(path, f"is not in a known format for {kind} ({error!r})") from error


def read_label_text(path: Path) -> str:
    if path.suffix.lower() in MEDIA_SUFFIXES:
        raise InputError(path, "is one video or image, with no labels; give a directory or a table")
    return read_text(path, _MAX_BYTES)


def read_numbers(rows: Sequence[TableRow], columns: Sequence[str]) -> list[list[float]]:
    """Parse the required numbers in `columns` of each row. 85% is 85."""

    def parse_number(row: TableRow, column: str, text: str) -> float:
        text = text.replace("\N{MINUS SIGN}", "-").removesuffix("%").strip()
        if not re.fullmatch(r"[-+]?(\d{1,15}\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", text):
            cause = f"{row.get_text(column)!r} is not a number" if text else "is missing"
            raise row.build_error(f"the {column} {cause}")
        return float(text)

    return [
        [parse_number(row, column, text) for column, text in zip(columns, texts, strict=True)]
        for row, texts in _replace_decimal_commas(rows, columns)
    ]
