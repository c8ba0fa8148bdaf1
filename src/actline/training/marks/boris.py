"""BORIS's projects, and its tabular and aggregated exports."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, cycle
from pathlib import Path
from typing import Any, NamedTuple

from actline.errors import InputError
from actline.training.marks.mark import IGNORED, Mark, MarkOptions, choose_tier
from actline.training.tables import TableRow, read_seconds, read_table

log = logging.getLogger("actline")
_NO_SUBJECT = "No focal subject"
_MIN_EPOCH_SECONDS = 1e8  # A later time is a date, not a position in a video.


class _Event(NamedTuple):
    mark: Mark  # in seconds of the playlist
    modifiers: str
    status: str  # START, STOP or UNPAIRED; any other event is a complete mark


class _Observation(NamedTuple):
    name: str
    files: Sequence[str]  # player 1's playlist; empty for a live observation
    durations: Sequence[float]  # of all files but the last
    events: Sequence[_Event]


def read_boris_project(path: Path, project: dict[str, Any], options: MarkOptions) -> list[Mark]:
    behaviors = project["behaviors_conf"].values()
    states = {behavior["code"] for behavior in behaviors if "state" in behavior["type"].lower()}
    observations = [
        _read_project_observation(name, observation, states)
        for name, observation in project["observations"].items()
        if observation["events"] and observation["type"] != "IMAGES"
    ]
    return _build_marks(path, observations, options)


def _read_project_observation(
    name: str, observation: dict[str, Any], states: set[str]
) -> _Observation:
    files = observation["file"]["1"] if observation["type"] == "MEDIA" else []
    info = observation["media_info"] if files else {}
    durations = [float(info["length"].get(file, math.inf)) for file in files]
    offset = float(observation.get("time offset") or 0) + float(info.get("offset", {}).get("1", 0))
    # With this option, BORIS adds the creation date of the file that is playing to each time.
    has_dates = observation.get("media_creation_date_as_offset")
    dates = [float(info["media_creation_time"][file]) for file in files] if has_dates else []
    ends = list(accumulate(durations))
    marks_by_key = defaultdict(list)
    for number, (time, subject, code, modifiers, *_) in enumerate(observation["events"], 1):
        times = [float(time) - offset - date for date in dates or [0]]
        time = next(
            (t for t, end, n in zip(times, ends, durations, strict=False) if end - n <= t <= end),
            min(times, key=abs),
        )
        mark = Mark("", time, time, code, subject, location=f"event {number} of {name!r}")
        marks_by_key[subject, code, modifiers].append(mark)
    events = []
    for (_, code, modifiers), marks in marks_by_key.items():
        # A project stores no status: the events of a state alternate.
        statuses = cycle(("START", "STOP") if code in states else ("POINT",))
        marks.sort()
        if code in states and len(marks) % 2 and _encloses_state(marks, marks_by_key, states):
            statuses = cycle(("UNPAIRED",))  # Any event may be missing, so no pair is reliable.
        events += [_Event(mark, modifiers, next(statuses)) for mark in marks]
    return _Observation(name, files, durations[:-1], events)


def _encloses_state(
    marks: Sequence[Mark], marks_by_key: dict[tuple[str, str, str], list[Mark]], states: set[str]
) -> bool:
    """Return whether a pair of `marks` spans a whole range of another state of their subject."""
    return any(
        sum(start.start <= other.start <= stop.start for other in others) > 1
        for (subject, code, _), others in marks_by_key.items()
        if subject == marks[0].tier and code in states and others is not marks
        for start, stop in zip(marks[::2], marks[1::2], strict=False)
    )


def read_boris_export(
    path: Path, text: str, options: MarkOptions, get_duration: Callable[[str, Path], float]
) -> list[Mark]:
    """An aggregated export has a row for each range, and a tabular one for each start and stop."""
    rows_by_observation = defaultdict(list)
    for row in read_table(path, ("behavior", "subject"), 200, _repair_header):
        rows_by_observation[row.get_text("observation id")].append(row)
    observations, preamble_offsets = [], _find_preamble_values(text, r"time offset \(s\)")
    for name, rows in rows_by_observation.items():
        first = rows[0]
        if "images" in first.get_text("observation type").lower():
            continue
        metadata = replace(
            first, cells={"time offset": "".join(preamble_offsets[:1])} | first.cells
        )
        events = _read_events(rows, read_seconds([metadata], "time offset", signed=True)[0] or 0)
        if source := first.get_text("source").partition("|")[0]:
            files = re.sub(r"(?i)^player #\d+:", "", source).split(";")
        else:  # BORIS 7
            ordered = sorted(zip(events, rows, strict=True), key=lambda pair: pair[0].mark.start)
            names = (
                row.get_text("media file") or row.get_text("media file path") for _, row in ordered
            )
            files = _find_preamble_values(text, "player #1") or list(dict.fromkeys(names))
        files = [file for file in files if file not in ("", "NA", "LIVE")]
        stored = first.get_text("media duration").partition("|")[0].split(";")
        durations = [
            float(stored[index]) if len(stored) == len(files) else get_duration(file, path)
            for index, file in enumerate(files[:-1])
        ]
        if files and events[0].mark.start > _MIN_EPOCH_SECONDS:
            cause = "the times include the media's creation date, which an export does not store"
            raise first.build_error(f"{cause}; give the .boris project instead")
        observations.append(_Observation(name, files, durations, events))
    return _build_marks(path, observations, options)


def _repair_header(header: list[str]) -> list[str]:
    """Unname the user's independent variables, which may be named like BORIS's own columns."""
    names = "\n".join(header)
    match = re.search(r"(?ms)^fps(?: \(frame/s\))?\n(.*)^subject\nbehavior\n", names)
    if match and re.search(r"(?m)^(behavior type|status)$", names[match.end() :]):
        names = names[: match.start(1)] + "\n" * match[1].count("\n") + names[match.end(1) :]
        if not re.search(r"(?m)^(time|start)$", names):
            # With a variable named Time, BORIS writes the time column but omits its header.
            names = names.replace("\nbehavior type\n", "\nbehavior type\ntime\n")
    return names.split("\n")


def _find_preamble_values(text: str, name: str) -> list[str]:
    """Return the cells that follow `name` in the lines above the header of a BORIS 7 export."""
    matches = re.findall(rf'(?im)^"?{name}"?([,;\t|])(?:"([^"]*)"|((?:(?!\1).)*))', text)
    return [(quoted or plain).strip() for _, quoted, plain in matches]


def _read_events(rows: Sequence[TableRow], offset: float) -> list[_Event]:
    is_tabular = "start" not in rows[0].cells
    starts = read_seconds(rows, "time" if is_tabular else "start", signed=True)
    ends = starts if is_tabular else read_seconds(rows, "end", signed=True)
    events = []
    for row, start, end in zip(rows, starts, ends, strict=True):
        status = (
            (row.get_text("status") or row.get_text("behavior type")).upper() if is_tabular else ""
        )
        if start is None or end is None or not row.get_text("behavior"):
            raise row.build_error(
                f"the {'time' if row.get_text('behavior') else 'behavior'} is missing"
            )
        if is_tabular and status not in ("START", "STOP", "POINT"):
            raise row.build_error(f"the behavior type must be START, STOP or POINT, not {status!r}")
        mark = Mark(
            "", start - offset, end - offset, row.get_text("behavior"), row.get_text("subject")
        )
        modifiers = (text for column, text in row.cells.items() if column.startswith("modifier"))
        events.append(
            _Event(mark._replace(location=f"line {row.line}"), "|".join(modifiers), status)
        )
    return events


def _build_marks(
    path: Path, observations: Sequence[_Observation], options: MarkOptions
) -> list[Mark]:
    if live := [observation.name for observation in observations if not observation.files]:
        names = ", ".join(map(repr, live))
        if len(observations) == 1 and options.names_one_video:
            log.warning(f"{path}: assuming that the video starts with the live observation.")
            observations = [observations[0]._replace(files=[""])]
        elif len(live) == len(observations):
            cause = f"has only live observations, which name no video: {names}"
            raise InputError(path, f"{cause}; export one, and give its video with --videos")
        else:
            log.warning(f"{path}: skipping live observations, which name no video: {names}.")
    marks = [
        part._replace(tier=part.tier or _NO_SUBJECT)
        for observation in observations
        for mark in _pair_events(observation.events)
        for part in _split_by_file(mark, observation)
    ]
    marks = choose_tier(path, marks, options.tier, "subject")
    if unpaired := [mark.location for mark in marks if mark.label == IGNORED]:
        more = f", and {len(unpaired) - 20} more" if len(unpaired) > 20 else ""
        log.warning(f"{path}: skipping unpaired events: {', '.join(unpaired[:20])}{more}.")
    return marks


def _pair_events(events: Iterable[_Event]) -> Iterator[Mark]:
    """Pair each START with the next STOP. An unpaired event becomes an `IGNORED` point."""

    def ignore_event(event: _Event) -> Mark:
        mark = event.mark
        details = f"{mark.label!r} {event.status} at {mark.start:g} s"
        return mark._replace(label=IGNORED, location=f"{mark.location} ({details})")

    starts: dict[tuple[str, ...], _Event] = {}
    for event in sorted(events, key=lambda event: (event.mark.start, event.status != "STOP")):
        if event.status not in ("START", "STOP", "UNPAIRED"):
            yield event.mark
            continue
        start = starts.pop(key := (event.mark.tier, event.mark.label, event.modifiers), None)
        if event.status == "START":
            starts[key] = event
            if start:
                yield ignore_event(start)
        else:
            yield start.mark._replace(end=event.mark.end) if start else ignore_event(event)
    yield from map(ignore_event, starts.values())


def _split_by_file(mark: Mark, observation: _Observation) -> Iterator[Mark]:
    """Times accumulate over the playlist, so a range may span several files."""
    starts = list(accumulate(observation.durations, initial=0.0))
    # Times outside the playlist stay in its first and last file, whose bounds are checked later.
    lower_bounds, upper_bounds = [-math.inf, *starts[1:]], [*starts[1:], math.inf]
    for file, offset, lower, upper in zip(
        observation.files, starts, lower_bounds, upper_bounds, strict=False
    ):
        start, end = max(mark.start, lower), min(mark.end, upper)
        if start < end or lower <= mark.start < upper:
            yield mark._replace(
                video=file, start=round(start - offset, 6), end=round(end - offset, 6)
            )
