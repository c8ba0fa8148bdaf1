"""A timeline's coloured strip as HTML that needs no script, for notebooks and the index page."""

import base64
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from heapq import nlargest
from html import escape
from itertools import groupby
from typing import Protocol

_GOLDEN_ANGLE = 137.5  # Hues this far apart stay distinct however many there are.
_GREYS = "#5b6474", "#707a8c"
_COLUMN_COUNT = 600
_MAX_THUMBNAILS = 48
_MAX_LANES = 6


class Span(Protocol):
    """The attributes of a segment that are rendered."""

    @property
    def start(self) -> float: ...
    @property
    def end(self) -> float: ...
    @property
    def label(self) -> str | None: ...
    @property
    def tags(self) -> tuple[str, ...] | None: ...
    @property
    def thumbnail(self) -> bytes | None: ...


class Track(Protocol):
    """The attributes of a person that are rendered."""

    @property
    def display_name(self) -> str: ...
    @property
    def segments(self) -> Sequence[Span]: ...


def assign_label_colours(labels: Iterable[str]) -> dict[str, str]:
    hues = ((label, (245 + rank * _GOLDEN_ANGLE) % 360) for rank, label in enumerate(labels))
    return {label: f"oklch(0.73 0.125 {hue:.0f})" for label, hue in hues}


def get_person_colour(person_id: int) -> str:
    return f"oklch(0.82 0.15 {(10 + person_id * _GOLDEN_ANGLE) % 360:.0f})"


def to_data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def format_duration(seconds: float) -> str:
    """Such as 4.2 s, 40:50 or 2:00:00."""
    return f"{seconds:.1f} s" if seconds < 59.95 else _format_time(seconds + 0.5)


def render_strip_svg(segments: Sequence[Span], colours: Mapping[str, str], height: int = 24) -> str:
    """Sampled in columns, so that its size is bounded however many segments there are."""
    starts = [segment.start for segment in segments]
    column_duration = (segments[-1].end - starts[0]) / _COLUMN_COUNT
    indices = (
        bisect_right(starts, starts[0] + (x + 0.5) * column_duration) - 1
        for x in range(_COLUMN_COUNT)
    )
    blocks, left = [], 0
    for index, columns in groupby(indices):
        label, width = segments[index].label, len(list(columns))
        colour = _GREYS[index % 2] if label is None else colours[label]
        blocks.append(
            f'<rect x="{left}" width="{width - 0.6 * (width > 4)}" height="1" fill="{colour}">'
            f"<title>{_format_time(starts[index])} {escape(label or '')}</title></rect>"
        )
        left += width
    return (
        f'<svg viewBox="0 0 {_COLUMN_COUNT} 1" preserveAspectRatio="none" '
        'shape-rendering="crispEdges" role="img" aria-label="Timeline" '
        f'style="display:block;width:100%;height:{height}px;border-radius:4px">{"".join(blocks)}</svg>'
    )


def render_people_html(
    people: Sequence[Track], scene: Sequence[Span], colours: Mapping[str, str]
) -> str:
    """A named lane on the time axis of `scene` for each of the longest tracks."""
    start, duration = scene[0].start, scene[-1].end - scene[0].start or 1
    longest = nlargest(_MAX_LANES, people, lambda p: p.segments[-1].end - p.segments[0].start)
    lanes = []
    for person in (person for person in people if person in longest):
        left = (person.segments[0].start - start) / duration
        width = (person.segments[-1].end - person.segments[0].start) / duration
        lanes.append(
            f'<div style="position:relative;margin:2px 0 2px {left:.2%};width:{width:.2%};'
            f'min-width:3px" title="{escape(person.display_name)}">'
            f"{render_strip_svg(person.segments, colours, 14)}"
            '<span style="position:absolute;inset:0 4px;overflow:hidden;white-space:nowrap;'
            "pointer-events:none;font-size:10px;line-height:14px;color:#fff;"
            'text-shadow:0 0 3px #000">'
            f"{escape(person.display_name)}</span></div>"
        )
    hidden_count = len(people) - len(lanes)
    return "".join(lanes) + f"<p>and {hidden_count:,} more</p>" * (hidden_count > 0)


def render_notebook_html(
    name: str, segments: Sequence[Span], labels: Iterable[str], people: Sequence[Track] = ()
) -> str:
    """The strip, the lanes of `people`, and a card for each of the first segments."""
    person_labels = (s.label for person in people for s in person.segments if s.label is not None)
    colours, cards = assign_label_colours(dict.fromkeys([*labels, *person_labels])), []
    for number, segment in enumerate(segments[:_MAX_THUMBNAILS], 1):
        jpeg, colour = segment.thumbnail, colours.get(segment.label or "", _GREYS[0])
        image = f'<img alt="" style="width:100%" src="{to_data_url(jpeg)}">' if jpeg else ""
        cards.append(
            f'<div style="width:128px;font-size:12px;border-top:4px solid {colour}">{image}'
            f"<div>{number} · {_format_time(segment.start)}</div>"
            f"<b>{escape(segment.label or '')}</b> {escape(', '.join(segment.tags or ()))}</div>"
        )
    overflow = f"<div>and {len(segments) - len(cards):,} more</div>" * (len(segments) > len(cards))
    length = format_duration(segments[-1].end - segments[0].start)
    return (
        f"<div><p><b>{escape(name)}</b> · {length} · "
        f"{len(segments):,} segment{'s' * (len(segments) > 1)}</p>"
        f"{render_strip_svg(segments, colours)}{render_people_html(people, segments, colours)}"
        f'<div style="display:flex;flex-wrap:wrap;gap:8px;margin-top:8px">{"".join(cards)}'
        f"{overflow}</div></div>"
    )


def _format_time(seconds: float) -> str:
    minutes, whole = divmod(int(seconds), 60)
    hours = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else minutes
    return f"{hours}:{whole:02}"
