"""A timeline as a self-contained web page, whose player loads the video by a relative URL."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from actline.exporters.pages import render_page
from actline.exporters.people import list_all_segments
from actline.exporters.playback import encode_leading_frames, probe_playback
from actline.exporters.text import format_score, get_title, sanitize_text
from actline.exporters.thumbnails import Thumbnails, find_thumbnail, select_crops
from actline.exporters.word_forms import get_word_forms
from actline.results import Person, RepetitionSet, Segment, Timeline
from actline.strip import get_person_colour, to_data_url

REPORT_SCRIPTS = (
    "common",
    "commands",
    "frames",
    "player",
    "strip",
    "cards",
    "people",
    "boxes",
    "lanes",
    "report",
)


def to_html(
    timeline: Timeline,
    directory: Path,
    index_url: str | None = None,
    link_video: bool = True,
    stored: Thumbnails | None = None,
    frame_times: list[float] | None = None,
) -> str:
    """Render the report, to be saved in `directory`.

    It links to the index page at `index_url`, and plays `timeline.path` if `link_video` is set.
    `stored` has the thumbnails of people, and of the segments that lack their own.
    Without `frame_times`, the page assumes that the frames of a segment are evenly spaced.
    """
    data = build_page_data(timeline)
    data |= {"video": None, "times": frame_times}
    texts = {text for s in list_all_segments(timeline) for text in (s.label, *(s.tags or ()))}
    people = timeline.people or ()
    for sets in (timeline.sets, *(person.sets for person in people)):
        texts.update(item.label for item in sets or ())
    texts.update(person.name for person in people)
    data["wordForms"] = sorted((text, sorted(get_word_forms(text))) for text in texts if text)
    if timeline.path and link_video:
        path, playback = Path(timeline.path), data["playback"]
        data["video"] = _get_video_url(path, directory)
        if playback.get("audioDelay", 0) * timeline.frame_rate >= 1:
            starts = [segment.start_frame for segment in timeline.segments]
            data["stills"] = encode_leading_frames(path, playback["audioDelay"], starts)
    stored = stored or {}
    jpegs = [s.thumbnail or find_thumbnail(stored, s.start, s.end) for s in timeline.segments]
    jpegs += [stored.get(s["crop"]) for person in data["people"] or () for s in person["segments"]]
    thumbnails = [jpeg and to_data_url(jpeg) for jpeg in jpegs]
    values = {"data": data, "thumbnails": thumbnails, "index_url": index_url}
    return render_page("report.html", REPORT_SCRIPTS, editable=False, **values)


def build_page_data(timeline: Timeline) -> dict[str, Any]:
    """Return the JSON values that the page renders."""
    return {
        "name": sanitize_text(get_title(timeline)),
        "path": timeline.path and sanitize_text(timeline.path),
        "duration": timeline.duration,
        "width": timeline.width,
        "height": timeline.height,
        "rate": float(timeline.frame_rate),
        "offset": timeline.player_offset or 0,
        "playback": probe_playback(timeline.path),
        "level": timeline.level,
        "error": timeline.error and sanitize_text(timeline.error),
        "segments": [build_segment_data(segment) for segment in timeline.segments],
        "crop": timeline.crop,
        "rotation": timeline.media.rotation if timeline.media else 0,
        "maxPeople": timeline.max_people,
        "people": timeline.people and [build_person_data(person) for person in timeline.people],
    } | build_summary_data(timeline)


def build_summary_data(timeline: Timeline) -> dict[str, Any]:
    """Return the values outside the segments that an edit can change."""
    return {
        "model": timeline.model and sanitize_text(timeline.model),
        "sets": _build_sets_data(timeline.sets),
    }


def build_person_data(person: Person, indices: slice = slice(None)) -> dict[str, Any]:
    """Return a person's JSON values, with the segments at `indices`."""
    segments = person.segments[indices]
    return {
        "id": person.id,
        "name": person.name and sanitize_text(person.name),
        "colour": get_person_colour(person.id),
        "sets": _build_sets_data(person.sets),
        "keyframes": person.keyframes,
        "segments": [
            build_segment_data(segment) | {"person": person.id, "crop": crop}
            for segment, crop in zip(segments, select_crops(person, segments), strict=True)
        ],
    }


def build_segment_data(segment: Segment) -> dict[str, Any]:
    """Return a segment's JSON values. The ranking is omitted unless it is `known`."""
    best, score = segment.action or segment.guess, None
    ranking = [best, *(segment.actions or ())[1:]] if best else segment.actions or ()
    if segment.score is not None and segment.interval:
        text = format_score(segment.score, segment.interval, segment.score_known)
        if segment.score_known:
            score = f"Score {text}"
        else:  # Its range may have been changed since it was scored.
            score = "No score" if segment.reviewed else text.capitalize()
    return {
        "start": segment.start,
        "end": segment.end,
        "first": segment.start_frame,
        "stop": segment.end_frame,
        "transition": segment.transition,
        "label": segment.label,
        "actions": [(a.label, a.probability) for a in ranking[:3] if segment.known],
        "guess": _get_guess(segment),
        "certainty": min([segment.confidence, *(a.probability for a in ranking[:1])]),
        "tags": segment.tags or (),
        "gap": bool(segment.gap),
        "score": score,
        "reviewed": bool(segment.reviewed),
        "repetition": segment.repetition,
        "set": segment.set,
    }


def _build_sets_data(sets: Sequence[RepetitionSet] | None) -> list[dict[str, Any]]:
    return [{"label": s.label, "guess": _get_guess(s)} for s in sets or ()]


def _get_guess(item: Segment | RepetitionSet) -> tuple[str, float] | None:
    return (guess.label, guess.probability) if (guess := item.guess) else None


def _get_video_url(video: Path, directory: Path) -> str | None:
    """Relative where possible, so that the page and the video can move together."""
    if video.is_dir():
        return None
    try:
        return quote(
            os.fsencode(Path(os.path.relpath(video.resolve(), directory.resolve())).as_posix())
        )
    except ValueError:  # They are on different Windows drives.
        return video.as_uri()
