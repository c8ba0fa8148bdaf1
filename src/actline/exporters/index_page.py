"""`index.html`: the front page of an output directory, with each video's strip and the failures."""

import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from actline.errors import InputError
from actline.exporters.manifest import Manifest, find_index_path, get_manifest_path
from actline.exporters.pages import render_page
from actline.exporters.people import list_all_segments
from actline.exporters.stored_result import StoredResult
from actline.exporters.text import get_title
from actline.results import Timeline, summarize_segments
from actline.strip import assign_label_colours, render_people_html, render_strip_svg, to_data_url
from actline.video.inputs import get_natural_sort_key

_MAX_POSTERS = 300  # Each adds about 10 kB to the page.


class IndexEntry(NamedTuple):
    """One row. Without a `link` to a page, it links to each of `files`, which are URLs by name."""

    timeline: Timeline
    directory: str
    link: str | None
    poster: str | None
    files: Mapping[str, str] | None = None


def write_index(
    out: Path, failures: Mapping[str, str] | None = None, retried: Collection[str] = ()
) -> Path:
    """List every result in `out`. An index that a user modified is not replaced.

    `failures` has error messages by input. Previous failures stay, except those of `retried`.
    """
    files = sorted(
        out.glob("[!.]*/timeline.json"), key=lambda file: get_natural_sort_key(file.parent)
    )
    entries, load_errors, path = [], [], find_index_path(out)
    for file in files:
        try:
            entries.append(_build_entry(StoredResult(file), len(files) <= _MAX_POSTERS))
        except InputError as error:
            load_errors.append(str(error))
    with Manifest.edit(get_manifest_path(path)) as manifest:
        previous = manifest.metadata.get("failures", {})
        errors = {source: error for source, error in previous.items() if source not in retried}
        manifest.metadata["failures"] = errors = errors | dict(failures or {})
        page = render_index(out.resolve().name, entries, errors, load_errors)
        manifest.write_file(path.name, page.encode())
    for result in map(StoredResult, files):  # Reports that predate the index get a link to it.
        manifest, url = result.load_manifest(), f"../{path.name}"
        needs_link = manifest.metadata.get("index", url) != url and result.report.exists()
        if needs_link and all(
            map(manifest.is_unmodified, manifest.signatures.keys() - {"timeline.json"})
        ):
            with suppress(InputError, OSError):
                result.write_exports(None)
    return path


def read_failures(out: Path) -> dict[str, str]:
    """The error messages that the index of `out` lists, by input."""
    return dict(Manifest.load(get_manifest_path(find_index_path(out))).metadata.get("failures", {}))


def _build_entry(result: StoredResult, has_poster: bool) -> IndexEntry:
    timeline, name = Timeline.load(result.file), result.directory.name
    urls = {
        path.name: quote(os.fsencode(f"{name}/{path.name}"))
        for path in sorted(result.directory.glob("[!.]*.*"))
        if path.is_file()
    }
    thumbnails = result.load_thumbnails(timeline) if has_poster else {}
    jpegs = [jpeg for key, jpeg in thumbnails.items() if len(key) == 2]  # not those of people
    poster = to_data_url(jpegs[len(jpegs) // 2]) if jpegs else None
    return IndexEntry(timeline, name, urls.get(result.report.name), poster, urls)


def render_index(
    name: str,
    entries: Sequence[IndexEntry],
    failures: Mapping[str, str],
    load_errors: Sequence[str] = (),
    editable: bool = False,
) -> str:
    """Render the page. A label has the same colour in all its strips."""
    totals: Counter[str] = Counter()
    for entry in entries:
        summary = summarize_segments(list_all_segments(entry.timeline))
        totals.update({label: round(s.total) for label, s in summary.items()})
    colours = assign_label_colours(label for label, _ in totals.most_common())
    timeline_errors = {entry.timeline.error for entry in entries}
    return render_page(
        "index.html",
        name=name,
        entries=entries,
        errors=[
            error for error in (*failures.values(), *load_errors) if error not in timeline_errors
        ],
        editable=editable,
        colours=colours,
        get_title=get_title,
        strip=render_strip_svg,
        lanes=render_people_html,
        list_all_segments=list_all_segments,
        summarize=summarize_segments,
    )
