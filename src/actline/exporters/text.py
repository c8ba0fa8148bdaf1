"""Timelines as CSV and WebVTT, and the text formatting that all exports share."""

import csv
import html
import io
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path, PurePath

from actline.files import write_bytes
from actline.results import Action, Classified, LabelSummary, RepetitionSet, Segment, Timeline

# PySceneDetect's columns, so that scripts written for it keep working.
_SCENE_COLUMNS = (
    "Scene Number,Start Frame,Start Timecode,Start Time (seconds),End Frame,End Timecode,"
    "End Time (seconds),Length (frames),Length (timecode),Length (seconds)"
).split(",")
BYTE_ORDER_MARK = "\ufeff"
_SUMMARY_COLUMNS = "count", "total", "mean", "spread"
_ZERO_BASED_CONTAINERS = ".mp4", ".m4v", ".mov", ".mkv", ".webm"

Table = list[Sequence[object]]  # The first row is the header.


def sanitize_text(text: str) -> str:
    """Replace line breaks, control characters and lone surrogates with spaces."""
    return re.sub("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]", " ", text)


def get_file_name(timeline: Timeline) -> str:
    return PurePath(timeline.path or "array").name


def get_title(timeline: Timeline) -> str:
    """Return the file's name, or the source of a timeline that was not made from a file."""
    if timeline.path:
        return get_file_name(timeline)
    return {"-": "standard input", "<array>": "array"}.get(timeline.source, timeline.source)


def parse_seconds(text: str) -> float | None:
    """Parse seconds, M:SS or H:MM:SS, with any decimals. Return None for any other text."""
    if not re.fullmatch(r"(\d+:){0,2}(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", text):
        return None
    return float(sum(float(part) * 60**i for i, part in enumerate(reversed(text.split(":")))))


def format_timestamp(seconds: float) -> str:
    """Format as HH:MM:SS.mmm."""
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


def format_short_timestamp(seconds: float) -> str:
    """Format as M:SS.cc, or as H:MM:SS.cc from one hour."""
    return re.sub(r"^(00:)?0?", "", format_timestamp(round(seconds, 2))[:-1])


def build_captions(timeline: Timeline) -> list[str]:
    """Name each segment by its known action and first tag, or else by its number.

    A reviewed label stands alone, since the tag may be what the reviewer rejected.
    """
    if timeline.level != "repetition":
        return [
            describe_segment(segment, max_tags=0 if segment.reviewed and segment.label else 1)
            or f"{timeline.level.capitalize()} {number}"
            for number, segment in enumerate(timeline.segments, 1)
        ]
    sets, captions, counts = _get_sets(timeline), [], Counter[int | None]()
    for segment in timeline.segments:
        label = segment.label
        text = f"Repetition {segment.repetition}" if segment.repetition else ""
        if text and (repetition_set := sets.get(segment.set)):
            counts[segment.set] += 1
            text += f" ({counts[segment.set]} of {repetition_set.count} in set {segment.set})"
            label = label or repetition_set.label
        captions.append(sanitize_text(": ".join(filter(None, [label, text]))) or "Pause")
    return captions


def describe_segment(segment: Segment, max_tags: int | None = None) -> str:
    """Return the known action and the first `max_tags` tags."""
    tags = ", ".join((segment.tags or ())[:max_tags])
    return sanitize_text(": ".join(filter(None, [segment.label, tags])))


def format_prediction(result: Classified) -> str:
    """Return "archery (72%)", "archery? (12%, unsure)" for a guess, or else an empty string."""
    if action := result.action:
        return f"{sanitize_text(action.label)} ({action.probability:.0%})"
    if guess := result.guess:
        return f"{sanitize_text(guess.label)}? ({guess.probability:.0%}, unsure)"
    return ""


def describe_sets(timeline: Timeline) -> dict[int, str]:
    """Return a text such as "crunch, 12 times, 2.1 s each" for each set number."""
    return {
        number: f"{sanitize_text(repetition_set.label or f'Set {number}')}, "
        + ("once" if summary.count == 1 else f"{summary.count} times")
        + f", {summary.mean:.{1 if summary.mean >= 1 else 2}f} s{' each' * (summary.count > 1)}"
        for number, repetition_set, summary in _summarize_sets(timeline)
    }


def _get_sets(timeline: Timeline) -> dict[int | None, RepetitionSet]:
    return dict(enumerate(timeline.sets or (), 1))


def _summarize_sets(timeline: Timeline) -> Iterator[tuple[int, RepetitionSet, LabelSummary]]:
    """Yield each set that has repetitions, with its number and their duration statistics."""
    repetitions = defaultdict(list)
    for segment in timeline.segments:
        repetitions[segment.set].append(segment)
    for number, repetition_set in enumerate(timeline.sets or (), 1):
        if repetitions[number]:
            yield number, repetition_set, LabelSummary.from_segments(repetitions[number])


def get_video_delay(timeline: Timeline) -> float:
    """Return the first frame's time in a player, which counts from the earliest track."""
    if timeline.media:
        return timeline.media.video_delay
    # Format 1 has only the first timestamp, which in an MPEG stream has an arbitrary origin.
    is_zero_based = PurePath(timeline.path or "").suffix.lower() in _ZERO_BASED_CONTAINERS
    return timeline.player_offset or 0 if is_zero_based else 0


def format_score(score: float, interval: tuple[float, float], known: bool | None) -> str:
    """Format a score with two significant digits of the half-width of `interval`."""
    if not known:
        return "no score: unlike the videos that the scorer learned from"
    decimals = max(0, 1 - math.floor(math.log10(max(interval[1] - interval[0], 1e-3) / 2)))
    return "{1:.{0}f} (90%: {2:.{0}f} to {3:.{0}f})".format(decimals, score, *interval)


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe if a spreadsheet would evaluate `text` as a formula."""
    text = sanitize_text(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Format a table for spreadsheets."""
    buffer = io.StringIO()
    cells = (
        [_escape_formula(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    csv.writer(buffer, lineterminator="\n").writerows(cells)
    return add_byte_order_mark(buffer.getvalue())


def add_byte_order_mark(text: str) -> str:
    """Prefix one unless `text` is ASCII. Excel reads UTF-8 only after it."""
    return text if text.isascii() else BYTE_ORDER_MARK + text


def get_timeline_columns(timeline: Timeline) -> tuple[bool, ...]:
    """Return whether any segment has actions, a score, and tags."""
    names = "actions", "score", "tags"
    return tuple(any(getattr(s, name) is not None for s in timeline.segments) for name in names)


def to_csv(timeline: Timeline) -> str:
    has_actions, has_scores, has_tags = get_timeline_columns(timeline)
    has_repetitions, sets = timeline.level == "repetition", _get_sets(timeline)
    has_set_actions = any(repetition_set.actions for repetition_set in sets.values())
    header = [*_SCENE_COLUMNS, "Transition", "Confidence", *["Action", "Probability"] * has_actions]
    header += ["Score", "Score Low", "Score High"] * has_scores + ["Tags"] * has_tags
    header += ["Repetition", "Set"] * has_repetitions + ["Set Action"] * has_set_actions
    has_guesses = any(segment.label_probability is not None for segment in timeline.segments)
    header += ["Unsure Guess", "Guess Probability"] * has_guesses
    rows: Table = [header]
    for number, segment in enumerate(timeline.segments, 1):
        row: list[object] = [number]
        for frames, seconds in (
            (segment.start_frame + 1, segment.start),  # These columns count frames from 1.
            (segment.end_frame, segment.end),
            (segment.end_frame - segment.start_frame, segment.duration),
        ):
            row += [frames, format_timestamp(seconds), f"{seconds:.3f}"]
        row += [segment.transition, segment.confidence]
        row += get_action_cells(segment.action) * has_actions
        row += get_score_cells(segment) * has_scores
        row += ["; ".join(segment.tags or ())] * has_tags
        row += [segment.repetition, segment.set] * has_repetitions
        row += [sets[segment.set].label if segment.set in sets else ""] * has_set_actions
        rows.append(row + get_action_cells(segment.guess) * has_guesses)
    return format_csv(rows)


def build_summary_rows(timeline: Timeline) -> Table:
    rows = ((label, *astuple(summary)) for label, summary in timeline.summary.items())
    return [("label", *_SUMMARY_COLUMNS), *rows]


def build_set_rows(timeline: Timeline) -> Table:
    header = "set", "start", "end", "label", *_SUMMARY_COLUMNS, "unsure_guess", "guess_probability"
    rows = (
        (number, item.start, item.end, item.label, *astuple(summary), *get_action_cells(item.guess))
        for number, item, summary in _summarize_sets(timeline)
    )
    return [header, *rows]


def get_score_cells(segment: Segment) -> list[object]:
    low, high = segment.interval or (None, None)
    return [segment.score, low, high] if segment.score_known else ["", "", ""]


def get_action_cells(action: Action | None) -> list[object]:
    return [action.label, action.probability] if action else ["", ""]


def to_vtt(timeline: Timeline) -> str:
    delay, captions, cues = get_video_delay(timeline), build_captions(timeline), ["WEBVTT\n"]
    for number, (segment, caption) in enumerate(zip(timeline.segments, captions, strict=True), 1):
        start, end = (format_timestamp(time + delay) for time in (segment.start, segment.end))
        cues.append(f"{number}\n{start} --> {end}\n{html.escape(caption, quote=False)}\n")
    return "\n".join(cues)


def write_json_lines(path: Path | None, records: Iterable[Mapping[str, object]]) -> None:
    if path:
        write_bytes(path, "".join(json.dumps(record) + "\n" for record in records).encode())
