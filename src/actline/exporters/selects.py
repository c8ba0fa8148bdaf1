"""The best matches of a search, from any sources, as one timeline."""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from actline.exporters.edit_list import EditClip, EditList, get_timecode_rate
from actline.exporters.formats import render_edit
from actline.exporters.result_directory import create_temporary_directory
from actline.exporters.text import format_csv, sanitize_text
from actline.files import MANIFEST_NAME, rename_to_unused_name
from actline.results import Match, Timeline

log = logging.getLogger("actline.results")


def write_selects(
    out: Path, query: str, selects: Sequence[tuple[Timeline, Match]], formats: Iterable[str]
) -> list[Path]:
    """Write a new directory OUT/found-QUERY, and return its files.

    Each timeline of `selects` has one segment, which is the match.
    """
    query, files = sanitize_text(query), {}
    clips = [
        EditClip(
            t,
            t.segments[0],
            f"{rank}. {query}",
            f"{query} ({m.similarity:.2f})",
            get_timecode_rate(t),
        )
        for rank, (t, m) in enumerate(selects, 1)
    ]
    for format_name in formats:
        if format_name == "csv":
            rows = [(t.source, m.start, m.end, m.similarity) for t, m in selects]
            files["selects.csv"] = format_csv([("source", "start", "end", "similarity"), *rows])
        elif format_name == "json":
            records = [{"source": t.source} | m.to_dict() for t, m in selects]
            files["selects.json"] = json.dumps(records)
        else:
            files.update(render_edit(EditList(query, clips), format_name, "selects"))
    with create_temporary_directory(query, out) as temporary_directory:
        for name, text in (files | {MANIFEST_NAME: "{}"}).items():
            (temporary_directory / name).write_bytes(text.encode())
        slug = re.sub(r"\W+", "-", query[:50]).strip("-")
        directory = rename_to_unused_name(temporary_directory, f"found-{slug}")
    log.info(f"Wrote {directory}")
    return [directory / name for name in files]
