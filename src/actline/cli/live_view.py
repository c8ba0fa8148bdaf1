"""Showing live events to a person: a line for each, and on a terminal what is happening now."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from actline.events import Event
from actline.exporters.text import format_prediction, format_short_timestamp, sanitize_text


def format_event(event: Event, shows_source: bool) -> str:
    cells = [event.wall_time[11:19], event.source if shows_source else ""]
    cells.append("" if event.person is None else f"Person {event.person}")
    if segment := event.segment:
        times = " - ".join(map(format_short_timestamp, (segment.start, segment.end)))
        count = f"set {segment.set}, repetition {segment.repetition}" if segment.set else ""
        description = "not seen" if segment.gap else format_prediction(segment) or "-"
        cells += ["end  ", times, count, description, ", ".join(segment.tags or ())]
    elif event.event == "start":
        cells += ["start", format_short_timestamp(event.start or 0)]
        cells += [f"{event.label} {event.probability:.0%}"]
        cells += [f"(instead of {event.replaces})" if event.replaces else ""]
    else:
        cells.append(f"{event.status}: {event.message}")
    return sanitize_text("  ".join(filter(None, cells)))


@contextmanager
def open_live_view(shows_sources: bool) -> Iterator[Callable[[Event], None]]:
    """Yield a function that shows an event."""
    if not sys.stdout.isatty():
        yield lambda event: print(format_event(event, shows_sources), flush=True)
        return
    from rich.live import Live
    from rich.text import Text

    open_events: dict[tuple[str, int | None], Event] = {}

    def show_event(event: Event) -> None:
        key, line = (event.source, event.person), Text(format_event(event, shows_sources))
        if event.event == "start":
            open_events[key] = event
            line.stylize("bold")
        elif event.event == "end":
            open_events.pop(key, None)
        else:
            line.stylize("dim")
        live.console.print(line)
        rows = (_format_open_event(each, shows_sources) for each in open_events.values())
        summary = "\n".join(rows) or "no action is recognised"
        live.update(Text(f"Now (Ctrl-C stops):\n{summary}", "cyan"), refresh=True)

    with Live(auto_refresh=False, transient=True) as live:
        yield show_event


def _format_open_event(event: Event, shows_source: bool) -> str:
    owners = [event.source] * shows_source + [f"Person {event.person}"] * bool(event.person)
    since = format_short_timestamp(event.start or 0)
    return sanitize_text(": ".join([*owners, f"{event.label}, since {since}"]))
