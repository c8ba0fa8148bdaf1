"""The results that one server has open, and their background tasks."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from actline.errors import ActlineError, InputError, UsageError
from actline.exporters.overlay_video import warn_if_stale
from actline.exporters.result_directory import find_timelines, refresh_batch
from actline.results import Timeline
from actline.review_app.background import BackgroundTask
from actline.review_app.document import Document
from actline.runtime.cache import get_cache_root, hash_key
from actline.video.preview import write_preview

log = logging.getLogger("actline.review")

_EXPORT_DELAY = 0.7  # seconds without an edit
_MAX_EXPORT_DELAY = 10.0
_RETRY_DELAY = 3.0  # seconds after a failed export
_LARGE_BATCH = 100  # videos; its index and summary are rewritten only at the end


class Workspace:
    """Every timeline at or below `path`. Exports follow the edits on a thread.

    Args:
        path: A timeline, or a directory to search for timelines.
        videos: A directory in which to look for videos that have moved.
        out: The output directory that contains `path`, whose other results join for teaching.
    """

    def __init__(self, path: Path, videos: Path | None = None, out: Path | None = None) -> None:
        self.directory = out or (path if path.is_dir() else path.parent)
        self.documents = [Document(file, videos) for file in find_timelines(path)]
        self.task: BackgroundTask | None = None  # a search or teaching
        self.export_error: str | None = None
        self._previews: dict[Path, BackgroundTask] = {}
        self._stale_batches: set[Path] = set()
        self._timer: threading.Timer | None = None
        self._videos, self._out = videos, out
        self._unchecked = list(self.documents)  # A killed server may have left stale exports.
        self._is_closed = False
        self._export_duration = 0.0  # CPU seconds
        self._lock, self._export_lock = threading.Lock(), threading.Lock()
        self.schedule_export(0)

    def open_other_results(self) -> None:
        """Append the results of `out` that are not open. Existing documents keep their indices."""
        open_files = {document.result.file for document in self.documents}
        files = find_timelines(self._out) if self._out else []
        self.documents += [Document(file, self._videos) for file in files if file not in open_files]

    def load_timelines(self) -> tuple[dict[int, Timeline], list[str]]:
        """The timelines that can be read, by their documents' indices, and the others' errors."""
        timelines, errors = {}, []
        for index, document in enumerate(self.documents):
            try:
                timelines[index] = document.get_current_version().timeline
            except InputError as error:
                errors.append(str(error))
        return timelines, errors

    def start_task(self, step: str, function: Callable[[BackgroundTask], object]) -> BackgroundTask:
        """Start a background task. Only one runs at a time, because models use every core."""
        with self._lock:
            if self.task and self.task.is_alive():
                raise UsageError(f"wait until this is done: {self.task.step}")
            self.task = BackgroundTask(step, function)
            return self.task

    def get_preview_path(self, document: Document) -> Path:
        return get_cache_root() / "previews" / f"{hash_key(document.open_video().identity)}.mp4"

    def start_preview(self, document: Document) -> BackgroundTask | None:
        """The task that makes a video's preview, or None once the file exists."""
        path, video = self.get_preview_path(document), document.open_video()
        with self._lock:
            if path.exists():
                self._previews.pop(path, None)
                return None
            if path not in self._previews:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                task = BackgroundTask("Making a preview", lambda _: write_preview(video, path))
                self._previews[path] = task
            # A failure is reported once, so that the next request tries again.
            return self._previews.pop(path) if self._previews[path].error else self._previews[path]

    def schedule_export(self, delay: float | None = None) -> None:
        """By default after a pause as long as the last export, which slows concurrent edits."""
        if delay is None:
            delay = max(_EXPORT_DELAY, min(self._export_duration, _MAX_EXPORT_DELAY))
        with self._lock:
            if self._timer:
                self._timer.cancel()
            self._timer = threading.Timer(delay, self.export)
            # Retries must not keep the interpreter alive, but a pending export does.
            self._timer.daemon = delay == _RETRY_DELAY
            self._timer.start()

    def export(self, final: bool = False) -> None:
        """Rewrite the exports of every timeline that has changed, and retry later on failure."""
        with self._export_lock:
            if self._is_closed and not final:
                return
            errors, start_time = [], time.thread_time()
            while self._unchecked:
                self._check_exports(self._unchecked.pop())
            for document in (d for d in self.documents if d.exports_are_stale):
                self._stale_batches.add(document.result.directory.resolve().parent)
                errors.append(_catch_error(document.write_exports))
            if final or len(self.documents) <= _LARGE_BATCH:
                outcomes = {d: _catch_error(partial(refresh_batch, d)) for d in self._stale_batches}
                self._stale_batches = {directory for directory, e in outcomes.items() if e}
                errors += outcomes.values()
            self._export_duration = time.thread_time() - start_time
            error = next(filter(None, errors), None)
            if error and (final or error != self.export_error):
                log.warning(error)
            self.export_error = error
            if error and not final:
                self.schedule_export(_RETRY_DELAY)

    def close(self) -> None:
        self._is_closed = True
        if self._timer:
            self._timer.cancel()
        tasks = [*self._previews.values(), *filter(None, [self.task])]
        for task in tasks:
            task.cancel()
        self.export(final=True)
        for document in self.documents:
            warn_if_stale(document.result)
        for task in tasks:
            task.join(2)

    def _check_exports(self, document: Document) -> None:
        result = document.result
        with suppress(OSError):
            if result.has_stale_exports():
                document.exports_are_stale = True
        manifest = result.load_manifest()
        if result.file.name in manifest.signatures and not manifest.is_unmodified(result.file.name):
            self._stale_batches.add(result.directory.resolve().parent)


def _catch_error(write: Callable[[], None]) -> str | None:
    try:
        write()
    except (ActlineError, OSError) as error:
        return f"The timeline is saved, but not all its exports: {error}"
    return None
