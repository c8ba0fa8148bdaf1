"""A timeline as an ELAN file, EAF 3.0."""

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path, PurePath
from xml.etree.ElementTree import Element

from actline.exporters.people import get_person_timeline, list_all_segments
from actline.exporters.text import build_captions, describe_sets, get_video_delay, sanitize_text
from actline.exporters.xml_tree import add_children, add_element, serialize_xml
from actline.results import RepetitionSet, Segment, Timeline

_SCHEMA = {
    "xmlns:xsi": "http://www.w3.org/2001/XMLSchema-instance",
    "xsi:noNamespaceSchemaLocation": "http://www.mpi.nl/tools/elan/EAFv3.0.xsd",
}
# ELAN knows only these video types, and `video/*`.
_MIME_TYPES = {".mp4": "video/mp4", ".m4v": "video/mp4", ".mov": "video/quicktime"}
_MIME_TYPES |= {".mpg": "video/mpeg", ".mpeg": "video/mpeg"}

_Annotations = list[tuple[Segment | RepetitionSet, str]]


def to_eaf(timeline: Timeline, directory: Path) -> str:
    """Return the text of a file that will be saved in `directory`."""
    date = datetime.now(UTC).isoformat(timespec="seconds")
    root = Element(
        "ANNOTATION_DOCUMENT", _SCHEMA, AUTHOR="", DATE=date, FORMAT="3.0", VERSION="3.0"
    )
    header = add_element(root, "HEADER", MEDIA_FILE="", TIME_UNITS="milliseconds")
    if timeline.path:
        _add_media_descriptor(header, Path(timeline.path).absolute(), directory)
    time_slots, delay = add_element(root, "TIME_ORDER"), get_video_delay(timeline)
    for tier_id, participant, annotations in _iter_tiers(timeline):
        tier = add_element(
            root, "TIER", LINGUISTIC_TYPE_REF="default-lt", PARTICIPANT=participant, TIER_ID=tier_id
        )
        for span, text in annotations:
            attributes = {"ANNOTATION_ID": f"a{len(time_slots) // 2 + 1}"}
            for number, time in enumerate((span.start, span.end), 1):
                slot_id = attributes[f"TIME_SLOT_REF{number}"] = f"ts{len(time_slots) + 1}"
                milliseconds = round(1000 * (time + delay))
                add_element(time_slots, "TIME_SLOT", TIME_SLOT_ID=slot_id, TIME_VALUE=milliseconds)
            annotation = add_element(tier, "ANNOTATION")
            alignable = add_element(annotation, "ALIGNABLE_ANNOTATION", **attributes)
            add_children(alignable, ANNOTATION_VALUE=sanitize_text(text))
    add_element(root, "LINGUISTIC_TYPE", LINGUISTIC_TYPE_ID="default-lt", TIME_ALIGNABLE="true")
    return serialize_xml(root)


def _iter_tiers(timeline: Timeline) -> Iterator[tuple[str, str | None, _Annotations]]:
    """Yield the id, participant and annotations of the scene's tiers, and then of each person's."""
    has_actions = any(segment.actions for segment in list_all_segments(timeline))
    yield "actline", None, _annotate_segments(timeline, has_actions)
    if timeline.sets:
        yield "sets", None, _annotate_sets(timeline)
    for person in timeline.people or ():
        name, view = sanitize_text(person.display_name), get_person_timeline(timeline, person)
        tier_id = f"Person {person.id}" + f" ({name})" * bool(person.name)  # Names may repeat.
        yield tier_id, name, _annotate_segments(view, has_actions)
        if person.sets:
            yield f"{tier_id} sets", name, _annotate_sets(view)


def _annotate_segments(timeline: Timeline, has_actions: bool) -> _Annotations:
    """Annotate each known action, or each segment if there are no actions."""
    segments = timeline.segments
    texts = [segment.label for segment in segments] if has_actions else build_captions(timeline)
    return [(segment, text) for segment, text in zip(segments, texts, strict=True) if text]


def _annotate_sets(timeline: Timeline) -> _Annotations:
    sets = timeline.sets or ()
    return [(sets[number - 1], text) for number, text in describe_sets(timeline).items()]


def _add_media_descriptor(header: Element, path: Path, directory: Path) -> None:
    """ELAN's URLs are plain paths after the scheme: it decodes no percent escapes."""
    posix_path, relative_url = sanitize_text(path.as_posix()), None
    is_unc_path = posix_path.startswith("//")
    with suppress(ValueError):  # On Windows, two drives have no relative path.
        relative_path = sanitize_text(
            PurePath(os.path.relpath(path, directory.resolve())).as_posix()
        )
        relative_url = relative_path if relative_path.startswith("../") else f"./{relative_path}"
    add_element(
        header,
        "MEDIA_DESCRIPTOR",
        MEDIA_URL=f"file:{posix_path}" if is_unc_path else f"file:///{posix_path.lstrip('/')}",
        MIME_TYPE=_MIME_TYPES.get(path.suffix.lower(), "video/*"),
        RELATIVE_MEDIA_URL=relative_url,
    )
