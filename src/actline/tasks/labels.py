"""The built-in action labels, and parsing a user's."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from actline.encoders.text import normalize_label
from actline.errors import InputError, UsageError
from actline.files import ASSETS, PathLike, read_text
from actline.training.tables import MissingColumnError, read_table

Labels = PathLike | Iterable[str]

MAX_LABELS = 20_000
_MAX_FILE_BYTES = 2**23
_COLUMNS = ("label", "labels", "class", "action", "name")  # of a table, in order of preference


def load_kinetics_labels() -> list[str]:
    return (ASSETS / "kinetics400.txt").read_text().splitlines()


def load_default_labels() -> list[str]:
    """Return the Kinetics actions, followed by the everyday actions that it lacks."""
    return load_kinetics_labels() + (ASSETS / "everyday_actions.txt").read_text().splitlines()


def read_labels(labels: Labels) -> list[str]:
    """Parse a comma-separated string, a file with one label a line, or an iterable of labels."""
    if isinstance(labels, os.PathLike) or (isinstance(labels, str) and _is_file_path(labels)):
        parsed = _read_file(Path(labels))
    elif isinstance(labels, str):
        parsed = [label.strip() for label in re.split(r"[,\n]", labels)]
    else:
        parsed = list(labels) if isinstance(labels, Iterable) else [labels]
        if invalid := [label for label in parsed if not isinstance(label, str)]:
            raise UsageError(
                f"labels must be strings, but {invalid[0]!r} is {type(invalid[0]).__name__}"
            )
    # Two spellings of one label would split its probability, so only the first is kept.
    unique: dict[str, str] = {}
    for label in parsed:
        unique.setdefault(normalize_label(label), label)
    unique.pop("", None)
    if not 1 <= len(unique) <= MAX_LABELS:
        raise UsageError(f"give between 1 and {MAX_LABELS:,} labels, not {len(unique):,}")
    return list(unique.values())


def _is_file_path(text: str) -> bool:
    has_file_suffix = "," not in text and text.lower().endswith((".txt", ".csv", ".tsv", ".xlsx"))
    return has_file_suffix or os.path.isfile(text) or text.startswith(("./", "../", "/", "~/"))


def _read_file(path: Path) -> list[str]:
    lines = [line.strip() for line in read_text(path, _MAX_FILE_BYTES).splitlines()]
    lines = [line for line in lines if not line.startswith("#")]
    if path.suffix.lower() in (".csv", ".tsv"):
        # A spreadsheet saves one column with quotes, and with separators for empty cells beside it.
        lines = [line.strip(" \t,;") for line in lines if not line.startswith("sep=")]
        if any(re.search(r"[,;\t]", re.sub(r'"[^"]*"', "", line)) for line in lines):
            return _read_column(path)
        lines = [
            re.sub(r'^"(.*)"$', lambda m: m[1].replace('""', '"').strip(), line) for line in lines
        ]
        header_rows = [row for row, line in enumerate(lines[:20]) if line.lower() == "label"]
        lines = lines[header_rows[0] :] if header_rows else lines  # A title may precede the header.
    lines = list(filter(None, lines))
    if not (lines := lines[1:] if lines and lines[0].lower() == "label" else lines):
        raise InputError(path, "holds no labels")
    return lines


def _read_column(path: Path) -> list[str]:
    for column in _COLUMNS:
        with suppress(MissingColumnError):
            return [row.get_text(column) for row in read_table(path, [column])]
    raise InputError(
        path, "has several columns; name one of them label, or put one label on each line"
    )
