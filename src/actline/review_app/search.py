"""Searching all the videos under review, and exporting the chosen hits as one timeline."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import actline
from actline.errors import InputError, UsageError
from actline.exporters.formats import EDIT_FORMATS, parse_formats
from actline.exporters.selects import write_selects
from actline.exporters.stored_result import is_same_video
from actline.exporters.text import get_title, sanitize_text
from actline.exporters.word_forms import get_word_forms, split_words
from actline.pipeline.segments import build_segment
from actline.results import Failure, Match, Matches, Person, Segment, Timeline, rank_matches
from actline.review_app.workspace import Workspace

_MAX_MODEL_HITS = 24


def search(workspace: Workspace, text: str) -> dict[str, Any]:
    """Return the `hits` in all videos, and the `errors` of those that could not be searched.

    Every segment whose label or tags contain the words of `text` comes first. The best matches
    of `find` follow, except those that lie mostly in such a segment.
    """
    numbers: dict[str, int] = {}
    timelines, errors = workspace.load_timelines()
    for number, timeline in timelines.items():
        try:  # Opening a video reads all of it, so only one that has moved is opened here.
            stored_path = Path(timeline.path or "")
            is_valid = stored_path.is_file() and is_same_video(timeline, stored_path)
            video_path = stored_path if is_valid else workspace.documents[number].open_video().path
            numbers.setdefault(str(video_path), number)
        except InputError as error:
            errors.append(str(error))
    results = actline.find(list(numbers), text=text, top=_MAX_MODEL_HITS) if numbers else []
    errors += [result.error for result in results if isinstance(result, Failure)]
    word_hits = [
        (rank, number, segment.start, segment.end, fields)
        for number, timeline in timelines.items()
        for rank, segment, fields in _iter_word_matches(timeline, split_words(text))
    ]
    word_hits.sort(key=lambda hit: hit[:4])
    hits = [(n, Match(start, end, 1.0), fields) for _, n, start, end, fields in word_hits]
    for path, match in rank_matches(
        (r for r in results if isinstance(r, Matches)), _MAX_MODEL_HITS
    ):
        overlap = sum(
            max(0, min(end, match.end) - max(start, match.start))
            for _, number, start, end, _ in word_hits
            if number == numbers[path]
        )
        if 2 * overlap < match.end - match.start:
            hits.append((numbers[path], match, {"reason": f"{match.similarity:.2f}"}))
    names = {number: sanitize_text(get_title(timeline)) for number, timeline in timelines.items()}
    return {
        "hits": [{"video": n, "name": names[n]} | f | m.to_dict() for n, m, f in hits],
        "errors": errors,
    }


def _iter_word_matches(
    timeline: Timeline, words: list[str]
) -> Iterator[tuple[int, Segment, dict[str, Any]]]:
    """Yield the rank, the segment and the hit's `reason` and `person`. Names match too."""
    for segment in timeline.segments:
        if (rank := _rank_word_match(timeline, segment, words)) is not None:
            yield rank, segment, {"reason": "tag" if rank else "label"}
    for person in timeline.people or ():
        for segment in person.segments:
            if (rank := _rank_word_match(person, segment, words, person.name or "")) is not None:
                yield (
                    rank,
                    segment,
                    {"reason": sanitize_text(person.display_name), "person": person.id},
                )


def _rank_word_match(
    owner: Timeline | Person, segment: Segment, words: list[str], name: str = ""
) -> int | None:
    """Return how many tags are needed beside the label to cover `words`, or None if all fail."""
    sets, number = owner.sets or (), segment.set or 0
    set_label = sets[number - 1].label if 0 < number <= len(sets) else None
    missing = set(words) - get_word_forms(name)
    for rank, text in enumerate([segment.label or set_label or "", *(segment.tags or ())]):
        missing -= get_word_forms(text)
        if words and not missing:
            return rank
    return None


def export_hits(
    workspace: Workspace, text: str, hits: Sequence[tuple[int, Match]], format_name: str
) -> list[Path]:
    """Write `hits`, each with its document's number, to a new directory, and return its files."""
    formats, selects = parse_formats(format_name, ("csv", *EDIT_FORMATS)), []
    if not hits or not formats:
        raise UsageError("choose a format and at least one hit")
    for number, match in hits:
        document = workspace.documents[number]
        video = document.open_video()
        frames = video.get_frame_range(match.start, match.end)
        segment = build_segment(video, frames.start, frames.stop, "cut", 1)
        timeline = replace(
            document.get_current_version().timeline, path=str(video.path), segments=(segment,)
        )
        selects.append((timeline, match))
    return write_selects(workspace.directory, text, selects, formats)
