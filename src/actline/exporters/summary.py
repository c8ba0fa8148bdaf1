"""One table of every segment of every video in a run."""

import io
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from itertools import batched, chain
from pathlib import Path
from statistics import fmean

from actline.errors import InputError
from actline.exporters.formats import check_parquet as check_parquet
from actline.exporters.manifest import Manifest, get_manifest_path
from actline.exporters.people import get_person_timeline
from actline.exporters.text import format_csv, sanitize_text
from actline.files import find_unused_path
from actline.results import Timeline

log = logging.getLogger("actline.results")

_COLUMNS = {
    **{"source": "string", "results": "string", "segment": "int64"},
    **{"start": "double", "end": "double", "start_frame": "int64", "end_frame": "int64"},
    **{"transition": "string", "confidence": "double", "action": "string", "probability": "double"},
    **{"known": "bool", "score": "double", "error": "string", "tags": "string"},
    **{"repetition": "int64", "set": "int64", "set_action": "string", "set_count": "int64"},
    **{"set_mean_duration": "double", "unsure_guess": "string", "guess_probability": "double"},
    **{"track": "int64", "name": "string"},
}
_Row = Mapping[str, object]


def write_summary(
    out: Path, suffix: str, sources: Mapping[str, str], failures: Mapping[str, str]
) -> Path:
    """Write summary.csv or summary.parquet, or else summary-2 and so on.

    An existing summary is replaced only if it is unmodified, lists no other result, and is not
    locked. `sources` has each input by its directory's name, and `failures` has errors by input.
    """
    content, locked_paths = _render_table(out, suffix, sources, failures), set[Path]()
    metadata = {"sources": sources, "failures": failures}

    def is_replaceable(path: Path) -> bool:
        manifest = Manifest.load(get_manifest_path(path))
        is_subset = set(manifest.metadata.get("sources", ())) <= sources.keys()
        return path not in locked_paths and is_subset and manifest.is_unmodified(path.name)

    while True:
        path = find_unused_path(out, "summary", suffix, is_replaceable)
        try:
            _save_table(path, content, metadata)
            return path
        except InputError as error:
            if not (isinstance(error.__cause__, PermissionError) and path.exists()):
                raise
            log.warning(str(error))
            locked_paths.add(path)


def update_summaries(out: Path, exclude: Path | None = None) -> None:
    """Rebuild each unmodified summary in `out` whose results can all still be read."""
    suffixes = [".csv", ".parquet"] if find_spec("pyarrow") else [".csv"]
    for path in {path for suffix in suffixes for path in out.glob(f"summary*{suffix}")} - {exclude}:
        manifest = Manifest.load(get_manifest_path(path))
        if manifest.is_unmodified(path.name):
            try:
                content = _render_table(out, path.suffix, **manifest.metadata)
            except InputError:
                continue
            _save_table(path, content, manifest.metadata)


def _save_table(path: Path, content: bytes, metadata: Mapping[str, object]) -> None:
    with Manifest.edit(get_manifest_path(path)) as manifest:
        manifest.metadata = dict(metadata)
        manifest.write_file(path.name, content)


def _render_table(
    out: Path, suffix: str, sources: Mapping[str, str | None], failures: Mapping[str, str]
) -> bytes:
    listed = set(sources.values())
    rows: Iterable[_Row] = chain(
        *(_iter_rows(out / name, source) for name, source in sources.items()),
        ({"source": source, "error": e} for source, e in failures.items() if source not in listed),
    )
    if suffix == ".csv":
        cells: Iterator[Iterable[object]] = (map(row.get, _COLUMNS) for row in rows)
        return format_csv(chain([_COLUMNS], cells)).encode()

    import pyarrow.parquet

    schema, buffer = pyarrow.schema(list(_COLUMNS.items())), io.BytesIO()
    rows = (
        {n: sanitize_text(v) if isinstance(v, str) else v for n, v in row.items()} for row in rows
    )
    with pyarrow.parquet.ParquetWriter(buffer, schema) as writer:
        for batch in batched(rows, 20_000, strict=False):
            writer.write_table(pyarrow.Table.from_pylist(list(batch), schema))
    return buffer.getvalue()


def _iter_rows(directory: Path, source: str | None) -> Iterator[_Row]:
    """Yield the scene's segments, and then each person's, which have a `track`."""
    timeline = Timeline.load(directory)
    cells = {"source": source or timeline.source, "results": directory.name}
    yield from _iter_segment_rows(timeline, cells)
    for person in timeline.people or ():
        person_cells = {**cells, "track": person.id, "name": person.name}
        yield from _iter_segment_rows(get_person_timeline(timeline, person), person_cells)


def _iter_segment_rows(timeline: Timeline, common_cells: _Row) -> Iterator[_Row]:
    durations = defaultdict(list)
    for segment in timeline.segments:
        durations[segment.set].append(segment.duration)
    set_cells: dict[int | None, dict[str, object]] = {
        number: {
            "set_action": repetition_set.label,
            "set_count": repetition_set.count,
            "set_mean_duration": round(fmean(durations[number]), 3),
        }
        for number, repetition_set in enumerate(timeline.sets or (), 1)
        if number in durations
    }
    guesses = {number: item.guess for number, item in enumerate(timeline.sets or (), 1)}
    for number, segment in enumerate(timeline.segments, 1):
        guess = segment.guess or (None if segment.label else guesses.get(segment.set or 0))
        yield {name: getattr(segment, name, None) for name in _COLUMNS} | {
            **common_cells,
            "segment": number,
            "action": segment.label,
            "probability": segment.action and segment.action.probability,
            "unsure_guess": guess and guess.label,
            "guess_probability": guess and guess.probability,
            "score": segment.score if segment.score_known else None,
            "error": timeline.error,
            "tags": "; ".join(segment.tags or ()) or None,
            **set_cells.get(segment.set, {}),
        }
