"""A result directory that is saved while a stream is analysed, and rolled over each hour."""

import logging
import math
import re
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from filelock import FileLock

from actline.exporters.manifest import Manifest
from actline.exporters.result_directory import create_temporary_directory, get_safe_stem
from actline.exporters.stored_result import StoredResult
from actline.exporters.thumbnails import Thumbnails
from actline.files import MANIFEST_NAME, rename_to_unused_name, write_bytes
from actline.results import Timeline
from actline.runtime.cache import get_lock_path
from actline.version import __version__

log = logging.getLogger("actline.results")

_SAVE_SECONDS, _EXPORT_SECONDS = 2.0, 30.0  # of wall time between two writes
_MAX_SAVING_FRACTION = 0.05  # of the wall time, which lengthens the interval for a large timeline


class LiveResultWriter:
    """Rewrites OUT/NAME-DATE-TIME/timeline.json every few seconds, and its exports less often.

    Args:
        out: The output directory.
        source: The name of the stream, without credentials.
        formats: Which files to write beside `timeline.json`.
    """

    def __init__(self, out: Path, source: str, formats: Sequence[str]) -> None:
        self._out, self._source, self._formats = out, source, formats
        self._result: StoredResult | None = None
        self._content = b""  # what was last written to `timeline.json`
        self._save_time = self._export_time = -math.inf

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._save_time

    def save(self, timeline: Timeline, is_final: bool) -> bool:
        """Write `timeline`, or return False if the stored one was edited, which is then kept.

        After that, or with `is_final`, the next call creates a new directory.
        """
        start_time = time.monotonic()
        self._save_time = start_time + _SAVE_SECONDS
        content = timeline.to_json().encode()
        if not (result := self._result):
            result = self._result = StoredResult(self._create_directory(timeline, content))
        else:
            with FileLock(get_lock_path(result.file)):
                if not result.file.exists() or result.file.read_bytes() != self._content:
                    self._result = None
                    return False
                write_bytes(result.file, content)
        self._content, seconds = content, time.monotonic() - start_time
        self._save_time = start_time + max(_SAVE_SECONDS, seconds / _MAX_SAVING_FRACTION)
        if is_final:
            self._result = None
        if is_final or start_time >= self._export_time:
            self._export_time = -math.inf if is_final else start_time + _EXPORT_SECONDS
            thumbnails: Thumbnails = {
                (s.start, s.end): s.thumbnail for s in timeline.segments if s.thumbnail
            }
            result.write_exports(None, thumbnails, self._formats)
        if is_final:
            log.info(f"Wrote {result.report}")
        return True

    def _create_directory(self, timeline: Timeline, content: bytes) -> Path:
        """Return the path of the timeline in a new directory."""
        name = Path(timeline.path).stem if timeline.path else self._source.rpartition("://")[2]
        stem = get_safe_stem(re.sub(r"[\W_]+", "-", name).strip("-") or "stdin")
        with create_temporary_directory(self._source, self._out) as directory:
            (directory / "timeline.json").write_bytes(content)
            manifest = Manifest(directory / MANIFEST_NAME)
            manifest.metadata = {"version": __version__, "revision": None}
            manifest.save()
            target = rename_to_unused_name(directory, f"{stem}-{datetime.now():%Y%m%d-%H%M%S}")
        return target / "timeline.json"
