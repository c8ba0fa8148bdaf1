"""ELAN's annotation files, and its tab-delimited and CSV exports."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np

from actline.errors import InputError
from actline.exporters.text import parse_seconds
from actline.training.marks.mark import IGNORED, Mark, MarkOptions, choose_tier
from actline.training.media_index import count_common_suffix, split_media_path
from actline.training.tables import split_rows
from actline.video.inputs import VIDEO_SUFFIXES

log = logging.getLogger("actline")
_SECONDS_PER_UNIT = {"milliseconds": 0.001, "PAL-frames": 1 / 25, "NTSC-frames": 1001 / 30000}
_AUDIO_NAME = re.compile(r"(?i)\.(wav|mp3|m4a|aiff?|flac)$")
# The word before the format, such as "Begin Time", is in the user's language.
_TIME_COLUMN = re.compile(r"(?i) - (hh:mm:ss\.ms|ss\.msec|msec|PAL|NTSC)\b")
_MEDIA_LINE = re.compile(r"#(.+) -- offset: (-?\d+)")
_TIMECODE = re.compile(r"(\d+[:;]){3}\d+")


def read_eaf(path: Path, text: str, options: MarkOptions) -> list[Mark]:
    try:
        root = ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise InputError(path, f"is not XML: {error}") from error
    header = root.findall("HEADER")[0]
    origins = {
        _get_media_name(path, media.get("MEDIA_URL", ""), media.get("RELATIVE_MEDIA_URL", "")): (
            float(media.get("TIME_ORIGIN", 0)) / 1000
        )
        for media in header.iterfind("MEDIA_DESCRIPTOR")
        if not media.get("MIME_TYPE", "").startswith("audio")
    }
    video, origin = _choose_video(path, origins, options)
    slots = root.findall("TIME_ORDER/TIME_SLOT")
    aligned = [(i, float(value)) for i, s in enumerate(slots) if (value := s.get("TIME_VALUE"))]
    # An unaligned slot is interpolated between its neighbours.
    values = np.interp(range(len(slots)), *np.transpose(aligned)) if aligned else ()
    unit = _SECONDS_PER_UNIT[header.get("TIME_UNITS", "milliseconds")]
    times = {
        slot.get("TIME_SLOT_ID"): round(origin + unit * float(value), 6)
        for slot, value in zip(slots, values, strict=False)
    }
    tiers = {
        entry: tier.attrib["TIER_ID"]
        for tier in root.iter("TIER")
        for entry in tier.iterfind("ANNOTATION/*")
    }
    entries_by_id = {entry.get("ANNOTATION_ID"): entry for entry in tiers}
    children = defaultdict(list)
    for entry, tier in tiers.items():
        children[tier, entry.get("ANNOTATION_REF")].append(entry)

    def get_range(entry: ElementTree.Element) -> tuple[float, float]:
        if not (parent := entry.get("ANNOTATION_REF")):
            return times[entry.attrib["TIME_SLOT_REF1"]], times[entry.attrib["TIME_SLOT_REF2"]]
        # The annotations of a symbolic subdivision divide their parent's range equally.
        siblings = children[tiers[entry], parent]
        edges = np.linspace(*get_range(entries_by_id[parent]), len(siblings) + 1).tolist()
        return edges[siblings.index(entry)], edges[siblings.index(entry) + 1]

    marks = [
        Mark(
            video,
            *get_range(entry),
            entry.findtext("ANNOTATION_VALUE", "").strip(),
            tier,
            location=f"tier {tier!r}",
        )
        for entry, tier in tiers.items()
    ]
    return _choose_labels(path, marks, options)


def _get_media_name(path: Path, url: str, relative_url: str = "") -> str:
    """Return the path that exists, or else the longest. ELAN writes no percent escapes."""
    names = [re.sub(r"^file:(//(localhost)?)?(/(?=\w:))?", "", u) for u in (relative_url, url) if u]
    candidates = [form for name in names for form in (name, unquote(name))]
    return next((name for name in candidates if os.path.isfile(path.parent / name)), candidates[-1])


def _choose_video(path: Path, origins: dict[str, float], options: MarkOptions) -> tuple[str, float]:
    """Return the marked video's name, and the time in it at which the annotations begin."""
    requested = split_media_path(os.path.abspath(options.videos)) if options.videos else []
    depths = {
        name: count_common_suffix(split_media_path(name), requested)
        for name in origins
        if not _AUDIO_NAME.search(name)
    }
    names = [name for name, depth in depths.items() if depth == max(depths.values())]
    if len(names) > 1:
        raise InputError(path, f"has several videos; name one with --videos: {', '.join(depths)}")
    return (names[0], origins[names[0]]) if names else ("", 0.0)


class _Layout(NamedTuple):
    """The time columns of an export: begin, end and optionally duration, each in every format."""

    first_column: int  # after the tier and the participant, if those were exported
    field_count: int
    format_count: int

    @property
    def value_column(self) -> int:
        return self.first_column + self.field_count * self.format_count

    def parse_range(self, cells: Sequence[str], unit: float) -> tuple[float, float] | None:
        """Return None unless the time columns of a row agree. `unit` is that of the first."""
        times = []
        for column in range(self.first_column, self.value_column, self.format_count):
            texts = [cell.replace(",", ".") for cell in cells[column : column + self.format_count]]
            if len(texts) < self.format_count or (time := parse_seconds(texts[0])) is None:
                return None
            times.append(round(time * unit, 6))
            for text in texts[1:]:
                other = parse_seconds(text) or 0
                error = min(abs(other - times[-1]), abs(other / 1000 - times[-1]))
                if error > 0.002 and not _TIMECODE.fullmatch(text):
                    return None
        start, end, *duration = times
        is_consistent = start <= end and all(abs(end - start - d) <= 0.002 for d in duration)
        return (start, end) if is_consistent else None


class _Row(NamedTuple):
    line: int
    cells: list[str]
    eaf_name: str
    origins: dict[str, float]  # of the media files, with the master first


def has_elan_header(text: str) -> bool:
    return len(_TIME_COLUMN.findall(text[:5000])) > 1


def read_elan_export(path: Path, text: str, options: MarkOptions) -> list[Mark]:
    """Read a row for each annotation, or a column for each tier. Return [] for another format."""
    rows, header = list(_read_rows(path, text)), []
    if has_elan_header(text):
        index = next(i for i, row in enumerate(rows) if any(map(_TIME_COLUMN.search, row.cells)))
        header = rows[index].cells
        rows = [row for row in rows[index:] if row.cells != header]
    # ELAN quotes a CSV's text. Without quotes, only a duration distinguishes it from other tables.
    needs_duration = "\t" not in text and not text.lstrip().startswith('"')
    if not (detected := _detect_layout(rows, header, needs_duration)):
        if header:
            raise InputError(
                path, "needs begin and end times, in that order, as hh:mm:ss.ms, ss.msec or msec"
            )
        return []
    (layout, unit), marks = detected, []
    # A header ends with the names of two file columns if several files were exported together.
    tiers = header[layout.value_column :] if layout.first_column == 0 else []
    if any(row.eaf_name for row in rows):
        tiers = tiers[: max(len(row.cells) for row in rows) - layout.value_column]
    for row in rows:
        if not (time_range := layout.parse_range(row.cells, unit)):
            raise InputError(path, f"line {row.line}: the begin, end or duration is invalid")
        video, origin = _choose_video(path, row.origins, options)
        start, end = (round(time + origin, 6) for time in time_range)
        # An option appends the annotation's id to its value.
        values = [re.sub(r"\s*\[a\d+\]$", "", cell) for cell in row.cells[layout.value_column :]]
        row_tier = row.cells[0] if layout.first_column else ""
        marks += [
            Mark(video or row.eaf_name, start, end, value, tier, location=f"line {row.line}")
            for tier, value in zip(tiers or [row_tier], [*values, ""], strict=False)
            if value or len(tiers) < 2
        ]
    if any(next(iter(row.origins.values()), 0) for row in rows):
        log.warning(
            f"{path}: adding the media offset in its header to the times. If it was exported with "
            "'Add master media time offset', export it without that option, or give the .eaf."
        )
    return _choose_labels(path, marks, options)


def _read_rows(path: Path, text: str) -> Iterator[_Row]:
    """Yield the rows of cells, each with the file and media that the lines before it name."""
    eaf_name, origins, follows_row = "", dict[str, float](), False
    for line, cells in split_rows(text):
        if media := _MEDIA_LINE.match(cells[0]):
            origins = {} if follows_row else origins
            origins[_get_media_name(path, media[1])], follows_row = int(media[2]) / 1000, False
            continue
        # The last of these is the full path, if that was exported.
        eaf_columns = [index for index, cell in enumerate(cells) if cell.lower().endswith(".eaf")]
        name = cells[eaf_columns[-1]].removeprefix("#")[:-4] if eaf_columns else eaf_name
        if eaf_columns[:1] == [0]:
            eaf_name, origins = name, {}
        elif any(cells[1:]):
            follows_row = not any(map(_TIME_COLUMN.search, cells))
            yield _Row(line, cells[: eaf_columns[0]] if eaf_columns else cells, name, origins)


def _detect_layout(
    rows: Sequence[_Row], header: Sequence[str], needs_duration: bool
) -> tuple[_Layout, float] | None:
    """Return the widest layout that fits most rows, and the seconds per unit of its times."""
    sample = [row.cells for row in rows[:200]]
    columns = [index for index, name in enumerate(header) if _TIME_COLUMN.search(name)]
    if not sample or os.path.splitext(sample[0][0])[1].lower() in VIDEO_SUFFIXES:
        return None
    layouts = map(_Layout._make, product(columns[:1] or (2, 1, 0), (3, 2), (4, 3, 2, 1)))
    for layout in sorted(layouts, key=lambda layout: -layout.field_count * layout.format_count):
        fields = slice(layout.first_column, layout.value_column, layout.format_count)
        if header:
            in_milliseconds = header[layout.first_column].lower().endswith(" msec")
            is_possible = layout.value_column == layout.first_column + len(columns) and not any(
                name.lower().startswith("duration") for name in header[fields][:2]
            )
        else:
            in_milliseconds = all("".join(cells[fields]).isdecimal() for cells in sample)
            is_possible = layout.field_count == 3 or not needs_duration
        unit = 0.001 if in_milliseconds else 1
        fits = [layout.parse_range(cells, unit) is not None for cells in sample]
        if is_possible and 2 * sum(fits) >= len(fits) and (header or fits[0]):
            return layout, unit
    return None


def _choose_labels(path: Path, marks: list[Mark], options: MarkOptions) -> list[Mark]:
    """Labels are the annotation values of a tier, or the tier names if all values are empty."""
    labelled_tiers = {mark.tier for mark in marks if mark.label}
    if labelled_tiers or options.tier:
        marks = choose_tier(path, marks, options.tier, "tier")
    return [
        mark._replace(
            label=mark.label or (mark.tier not in labelled_tiers and mark.tier) or IGNORED
        )
        for mark in marks
    ]
