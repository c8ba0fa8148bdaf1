"""Reading the manifests, thumbnails and video links of results written up to version 0.3.2."""

import base64
import csv
import hashlib
import json
import os
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

UNKNOWN_REVISION = "unknown"  # Exports may or may not be stale.

# Version 0.2 has markup for each card, and version 0.3 has embedded JSON.
_CARD = re.compile(r'<button class="card"[^>]* data-start="([^"]+)"[^>]*>\s*<img [^>]*src="([^"]+)')
_VIDEO = re.compile(r'<video src="([^"]+)"')


def migrate_manifest(path: Path, stored: dict[str, Any]) -> dict[str, Any]:
    """Convert the content `stored` of the manifest at `path`, which is empty if there is none."""
    name = path.name[1:].removesuffix(".json")
    statuses, checksums = stored.get("files", {}), stored.get("checksums", {})
    metadata = {"version": "0.3.2", **{key: stored.get(key) for key in ("request", "result")}}
    with suppress(OSError, ValueError, LookupError, ImportError):
        if "file" in stored:  # a summary
            sources, failures = dict.fromkeys(stored["folders"]), _read_failures(path.parent / name)
            statuses, metadata = {name: stored["file"]}, {"sources": sources, "failures": failures}
        elif name.endswith(".html"):  # An index had no manifest, and ended with its own checksum.
            page, _, last_line = (content := (path.parent / name).read_bytes()).rpartition(b"\n")
            if last_line == f"<!-- {hashlib.sha256(page).hexdigest()} -->".encode():
                checksums = {name: hashlib.sha256(content).hexdigest()[:32]}
                metadata = {"failures": _parse_json(page.decode(), "failures") or {}}
        elif "report.html" in statuses.keys() - checksums:  # Copying changes the time.
            statuses["report.html"][1] = (path.parent / "report.html").stat().st_mtime_ns
    if stored.get("corrected"):
        metadata["revision"] = UNKNOWN_REVISION
    signatures = {
        name: [[*statuses.get(name, (None, None)), checksums.get(name)]]
        for name in statuses | checksums
    }
    return (metadata if signatures else {}) | {"signatures": signatures}


def read_report_thumbnails(report: Path, end: float) -> dict[tuple[float, ...], bytes]:
    """JPEGs by their segments' start and end. `end` is the last segment's, which 0.2 omits."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        page = report.read_text(encoding="utf-8")
        if data := _parse_json(page, "data"):
            spans = [(segment["start"], segment["end"]) for segment in data["segments"]]
            urls = _parse_json(page, "thumbnails")
        else:
            cards = _CARD.findall(page)
            spans = list(pairwise([*(float(start) for start, _ in cards), end]))
            urls = [url for _, url in cards]
        pairs = zip(spans, urls, strict=True)
        return {span: base64.b64decode(url.partition(",")[2]) for span, url in pairs if url}
    return {}


def read_report_link(report: Path) -> str | None:
    """The video's path relative to the report's directory."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        page = report.read_text(encoding="utf-8")
        data = _parse_json(page, "data")
        return os.fsdecode(unquote_to_bytes(data["video"] if data else _VIDEO.findall(page)[0]))
    return None


def _read_failures(summary: Path) -> dict[str, str]:
    if summary.suffix == ".csv":
        rows = list(csv.DictReader(summary.read_text(encoding="utf-8-sig").splitlines()))
    else:
        import pyarrow.parquet

        rows = pyarrow.parquet.read_table(summary).to_pylist()
    return {row["source"]: row["error"] for row in rows if not row["results"]}


def _parse_json(page: str, element_id: str) -> Any:
    match = re.search(f'<script type="application/json" id="{element_id}">([^<]*)<', page)
    return match and json.loads(match[1])
