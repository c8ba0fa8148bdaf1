"""Running a job from the command line: results on stdout, log messages on stderr."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import astuple, replace
from heapq import nlargest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from actline.cli.options import SharedOptions
from actline.exporters.people import get_person_timeline
from actline.exporters.text import (
    describe_sets,
    format_prediction,
    format_score,
    format_short_timestamp,
    get_timeline_columns,
    sanitize_text,
)
from actline.files import DEFAULT_OUTPUT_DIRECTORY, find_unused_path
from actline.progress import subscribe_to_progress
from actline.results import (
    Embedding,
    Failure,
    Matches,
    Recognition,
    Score,
    Segment,
    ShotEmbeddings,
    Timeline,
    rank_matches,
)
from actline.serialization import Result

if TYPE_CHECKING:
    from actline.execution.job import JobFunction


class LogPrinter(logging.Handler):
    """Prints log records to the current `sys.stderr`, which a progress bar may redirect."""

    def emit(self, record: logging.LogRecord) -> None:
        print(sanitize_text(record.getMessage()), file=sys.stderr, flush=True)


def run_job(
    function: JobFunction[..., Any], shared: SharedOptions, quiet: bool = False, **options: Any
) -> None:
    """Print each input's result, and exit with status 1 if any failed. `quiet` keeps only JSON."""
    from actline.video.inputs import expand_directories

    job = function.prepare(**options, **shared.options)
    sources, has_failed = expand_directories(list(shared.inputs), job.read_options), False
    match_results: list[Matches] = []
    if not shared.json:
        job.on_segment = _print_segment
    with show_progress_bars() as report, ExitStack() as stack:
        stdout = sys.stdout
        if shared.json:  # Ray writes its own log messages to stdout.
            stack.enter_context(redirect_stdout(sys.stderr))
        results = job.run_all(sources) if sources else [job.run_without_input()]
        for done_count, result in enumerate(results, 1):
            if shared.json:
                print(json.dumps(result.to_dict()), file=stdout, flush=True)
            elif isinstance(result, Matches):  # Matches are ranked across all inputs.
                match_results.append(result)
            elif not quiet:
                _print_result(result.partial if isinstance(result, Failure) else result)
            if isinstance(result, Failure):
                has_failed = True
                print(f"Error: {sanitize_text(result.error)}", file=sys.stderr)
            report("Inputs", done_count / max(len(sources), 1))
    for source, match in rank_matches(match_results, getattr(job, "top", 0)):
        times = (
            f"{format_short_timestamp(match.start):>10} - {format_short_timestamp(match.end):>10}"
        )
        print(sanitize_text(f"{match.similarity:6.3f} {times}  {source}"))
    if match_results and not any(result.matches for result in match_results):
        print("Nothing matches.")
    if has_failed:
        raise typer.Exit(1)


def find_unused_image_path(stem: str) -> Path:
    """Return an unused path for an image in the default output directory."""
    return find_unused_path(Path(DEFAULT_OUTPUT_DIRECTORY), stem, ".png")


@contextmanager
def show_progress_bars() -> Iterator[Callable[[str, float], None]]:
    """Draw a progress bar for each running task if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield lambda name, fraction: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress, TaskID

    bars: dict[str, TaskID] = {}
    console = Console(stderr=True)
    with Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as display:

        def report(name: str, fraction: float) -> None:
            if fraction < 1:
                if name not in bars:
                    bars[name] = display.add_task(escape(sanitize_text(name)), total=1)
                display.update(bars[name], completed=fraction)
            elif name in bars:
                display.remove_task(bars.pop(name))

        with subscribe_to_progress(report):
            yield report


def _print_result(result: Result | None) -> None:
    if isinstance(result, Timeline):
        _print_timeline(result)
    elif isinstance(result, Recognition):
        others = (f"{a.label} {a.probability:.0%}" for a in result.actions[1:] if result.known)
        print(sanitize_text(f"{result.source}: {', '.join([format_prediction(result), *others])}"))
    elif isinstance(result, Score) and result.people:
        for score in result.people:
            time_range = _format_time_range(score.start or 0, score.end or 0)
            _print_result(replace(score, source=f"{score.source}, person {score.id}, {time_range}"))
    elif isinstance(result, Score):
        print(
            sanitize_text(
                f"{result.source}: {format_score(result.score, result.interval, result.known)}"
            )
        )
        if result.known:
            _print_score_parts(result)
    elif isinstance(result, ShotEmbeddings):
        for shot in result.shots:
            _print_result(
                replace(shot, source=f"{shot.source} {format_short_timestamp(shot.start or 0)}")
            )
    elif isinstance(result, Embedding):
        preview = " ".join(f"{value:+.4f}" for value in result.embedding[:4])
        print(sanitize_text(f"{result.source}: {preview} ... ({len(result.embedding)} numbers)"))


def _print_score_parts(score: Score) -> None:
    if score.parts:
        print(sanitize_text("  " + ", ".join(f"{name} {v:.3g}" for name, v in score.parts.items())))
    moments = nlargest(3, score.moments, lambda moment: abs(moment.effect))
    descriptions = (
        f"{format_short_timestamp(m.start)}-{format_short_timestamp(m.end)} ({m.effect:+.2g})"
        for m in moments
    )
    print(f"  weighed most: {', '.join(descriptions)}")


def _print_segment(segment: Segment) -> None:
    cells = (
        _format_time_range(segment.start, segment.end),
        segment.transition,
        format_prediction(segment),
        ", ".join(segment.tags or ()),
    )
    print(sanitize_text("  ".join(filter(None, cells))), flush=True)


def _format_time_range(start: float, end: float) -> str:
    return f"{format_short_timestamp(start)} - {format_short_timestamp(end)}"


def _print_timeline(timeline: Timeline) -> None:
    size = f"{timeline.width}x{timeline.height}"
    print(sanitize_text(f"{timeline.source}: {format_short_timestamp(timeline.duration)}, {size}"))
    _print_segment_table(timeline)
    if timeline.people is not None:
        _print_people(timeline)


def _print_people(timeline: Timeline) -> None:
    """One line for each person, and one for each of their labelled segments or sets."""
    people = timeline.people or ()
    for person in people:
        heading = f"{person.display_name}, {_format_time_range(person.start, person.end)}"
        print(sanitize_text(f"  {heading}"))
        if person.sets is not None:
            _print_sets(get_person_timeline(timeline, person), indent="    ")
            continue
        for segment in person.segments:
            cells = [format_prediction(segment)]
            if segment.score is not None and segment.interval:
                cells.append(format_score(segment.score, segment.interval, segment.score_known))
            if any(cells) or len(person.segments) > 1:
                text = "  ".join(filter(None, cells)) or "-" * (segment.actions is not None)
                time_range = _format_time_range(segment.start, segment.end)
                print(sanitize_text(f"    {time_range}  {text}").rstrip())
    print(f"  People: {len(people)}")
    if timeline.max_people:
        print(
            f"  Only the {timeline.max_people} largest at a time were classified; "
            "--max-people raises that limit."
        )


def _print_segment_table(timeline: Timeline) -> None:
    is_named, is_scored, is_tagged = get_timeline_columns(timeline)
    rows = [["#", "Start", "End", "Frames", "Begins", *["Action"] * is_named]]
    rows[0] += ["Score"] * is_scored
    rows[0] += ["Shows"] * is_tagged
    for number, segment in enumerate(timeline.segments, 1):
        rows.append(
            [
                str(number),
                format_short_timestamp(segment.start),
                format_short_timestamp(segment.end),
                f"{segment.start_frame}-{segment.end_frame}",
                f"set {segment.set}, repetition {segment.repetition}"
                if segment.set
                else segment.transition or "",
                *[format_prediction(segment) or "-"] * is_named,
            ]
        )
        if segment.score is not None and segment.interval:
            rows[-1].append(format_score(segment.score, segment.interval, segment.score_known))
        elif is_scored:
            rows[-1].append("-")
        rows[-1] += [", ".join(segment.tags or ()) or "-"] * is_tagged
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            c.rjust(w) if i < 4 else c.ljust(w)
            for i, (c, w) in enumerate(zip(row, widths, strict=True))
        )
        print(sanitize_text("  " + "  ".join(cells)).rstrip())
    if any(summary.count > 1 for summary in timeline.summary.values()):
        for label, (count, total, mean, spread) in (
            (k, astuple(v)) for k, v in timeline.summary.items()
        ):
            print(
                sanitize_text(
                    f"  {label}: {count} x {mean:.1f} s (spread {spread:.1f}), {total:.1f} s in all"
                )
            )
    if timeline.level == "repetition":
        _print_sets(timeline)


def _print_sets(timeline: Timeline, indent: str = "  ") -> None:
    descriptions = describe_sets(timeline)
    for number, repetition_set in enumerate(timeline.sets or (), 1):
        time_range = _format_time_range(repetition_set.start, repetition_set.end)
        print(f"{indent}{time_range}  {descriptions[number]}")
    print(f"{indent}Repetitions: {timeline.count}")
