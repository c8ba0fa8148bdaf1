"""The tables of a timeline's people: their boxes, their segments and their summaries."""

import heapq
import io
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from operator import itemgetter

from actline.exporters.text import (
    BYTE_ORDER_MARK,
    Table,
    add_byte_order_mark,
    build_set_rows,
    build_summary_rows,
    format_csv,
    get_action_cells,
    get_score_cells,
)
from actline.results import Person, Segment, Timeline

_BOX_COLUMNS = "frame", "track", "x", "y", "width", "height", "label"


def get_person_timeline(timeline: Timeline, person: Person) -> Timeline:
    """Return `timeline` with the segments and repetitions of `person` instead of the scene's."""
    return replace(
        timeline, segments=person.segments, sets=person.sets, count=person.count, people=None
    )


def list_all_segments(timeline: Timeline) -> list[Segment]:
    """Return the scene's segments, followed by those of each person."""
    return [*timeline.segments, *(s for person in timeline.people or () for s in person.segments)]


def render_people_tables(timeline: Timeline) -> Iterator[tuple[str, str]]:
    """Yield the name and text of each table. There are none unless people were tracked."""
    if timeline.people is None:
        return
    yield "boxes.csv", to_boxes_csv(timeline.people)
    yield "people.csv", to_people_csv(timeline)
    if any(segment.actions is not None for segment in list_all_segments(timeline)):
        yield "people-labels.csv", _concatenate_tables(timeline, build_summary_rows)
    if timeline.level == "repetition":
        yield "people-sets.csv", _concatenate_tables(timeline, build_set_rows)


def to_boxes_csv(people: tuple[Person, ...]) -> str:
    """A row for each person in every frame in which they have a box, by frame and then track."""
    people = tuple(sorted(people, key=lambda person: person.id))
    # `format_csv` is too slow for millions of rows, so it formats only each segment's label.
    labels = {s.label for person in people for s in person.segments} - {None}
    cells = {label: format_csv([[label]]).removeprefix(BYTE_ORDER_MARK) for label in labels}
    row_groups = [_iter_box_rows(person, cells) for person in people]
    rows = (row for _, row in heapq.merge(*row_groups, key=itemgetter(0)))
    buffer = io.StringIO()
    buffer.write(format_csv([_BOX_COLUMNS]))
    buffer.writelines(rows)
    return add_byte_order_mark(buffer.getvalue())


def _iter_box_rows(person: Person, cells: Mapping[str | None, str]) -> Iterator[tuple[int, str]]:
    """Yield each frame with its line. `cells` has the end of the line for each label."""
    boxes, first = person.get_boxes(), person.frame_range.start
    for segment in person.segments:
        suffix = cells.get(segment.label, "\n")
        for frame in range(segment.start_frame, segment.end_frame):
            x, y, width, height = boxes[frame - first].tolist()
            if width > 0:  # It is NaN where the person is absent.
                yield (
                    frame,
                    f"{frame},{person.id},{x:.1f},{y:.1f},{width:.1f},{height:.1f},{suffix}",
                )


def to_people_csv(timeline: Timeline) -> str:
    """A row for each segment of each person."""
    people = timeline.people or ()
    has_scores = any(s.score is not None for person in people for s in person.segments)
    has_repetitions = timeline.level == "repetition"
    header = "track name segment start end start_frame end_frame label probability".split()
    header += ["score", "score_low", "score_high"] * has_scores
    header += ["repetition", "set"] * has_repetitions
    header += ["reviewed", "unsure_guess", "guess_probability"]
    rows = (
        [person.id, person.name, number, s.start, s.end, s.start_frame, s.end_frame]
        + get_action_cells(s.action)
        + get_score_cells(s) * has_scores
        + [s.repetition, s.set] * has_repetitions
        + [bool(s.reviewed), *get_action_cells(s.guess)]
        for person in people
        for number, s in enumerate(person.segments, 1)
    )
    return format_csv([header, *rows])


def _concatenate_tables(timeline: Timeline, build_rows: Callable[[Timeline], Table]) -> str:
    """Apply `build_rows` to each person, and prefix its rows with their track and name."""
    rows: Table = [("track", "name", *build_rows(timeline)[0])]
    for person in timeline.people or ():
        _, *person_rows = build_rows(get_person_timeline(timeline, person))
        rows += [(person.id, person.name, *row) for row in person_rows]
    return format_csv(rows)
