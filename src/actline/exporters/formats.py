"""The export formats, and the files that each one produces."""

from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from actline.errors import UsageError
from actline.exporters.edit_list import EditList
from actline.exporters.edl import to_edls
from actline.exporters.elan import to_eaf
from actline.exporters.fcpxml import to_fcpxml
from actline.exporters.otio import to_otio
from actline.exporters.people import render_people_tables
from actline.exporters.text import build_set_rows, build_summary_rows, format_csv, to_csv, to_vtt
from actline.exporters.xmeml import to_xmeml
from actline.files import format_numbered_name
from actline.results import Timeline

EDIT_FORMATS = ("otio", "edl", "fcpxml", "xml")
TIMELINE_FORMATS = ("csv", "vtt", *EDIT_FORMATS, "eaf", "html")
CONVERT_FORMATS = (*TIMELINE_FORMATS, "mp4")  # An edit does not rewrite the MP4, which is slow.
EXPORT_FORMATS = (*CONVERT_FORMATS, "parquet")


def parse_formats(
    export: str | Iterable[str], allowed: Sequence[str] = EXPORT_FORMATS
) -> list[str]:
    """Parse and validate the `export` option, a list or a comma-separated string."""
    requested = export.split(",") if isinstance(export, str) else export
    formats = [name for name in (name.strip().lower() for name in requested) if name]
    if unknown := set(formats) - {*allowed, "json"}:
        raise UsageError(f"cannot export {min(unknown)!r}; choose from {', '.join(allowed)}")
    if "parquet" in formats:
        check_parquet()
    return formats


def check_parquet() -> None:
    if not find_spec("pyarrow"):
        raise UsageError('Parquet needs PyArrow; run pip install ".[parquet]"')


def render_exports(
    timeline: Timeline, formats: Iterable[str], directory: Path
) -> Iterator[tuple[str, str]]:
    """Yield the name and text of each file in `directory`, for all formats but json and html.

    The tables of people are written whatever the `formats`.
    """
    yield from render_people_tables(timeline)
    for name in sorted(set(formats) - {"json", "html"}):
        if name in EDIT_FORMATS:
            yield from render_edit(EditList.from_timeline(timeline), name, "timeline")
        elif name == "eaf":
            yield "timeline.eaf", to_eaf(timeline, directory)
        elif name == "vtt":
            yield "timeline.vtt", to_vtt(timeline)
        else:
            yield "timeline.csv", to_csv(timeline)
            if any(segment.actions is not None for segment in timeline.segments):
                yield "labels.csv", format_csv(build_summary_rows(timeline))
            if timeline.sets:
                yield "sets.csv", format_csv(build_set_rows(timeline))


def render_edit(edit: EditList, format_name: str, stem: str) -> Iterator[tuple[str, str]]:
    """Yield the name and text of each file, for one of `EDIT_FORMATS`."""
    render = {"otio": to_otio, "fcpxml": to_fcpxml, "xml": to_xmeml}.get(format_name)
    for number, text in enumerate([render(edit)] if render else to_edls(edit), 1):
        yield format_numbered_name(stem, number, f".{format_name}"), text
