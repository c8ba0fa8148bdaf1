"""One timeline under review: its saved state, its undo history, its video and its thumbnails."""

import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from actline.errors import InputError, UsageError
from actline.exporters.manifest import compute_checksum
from actline.exporters.stored_result import StoredResult, is_same_video
from actline.exporters.thumbnails import Thumbnails, find_thumbnail, iter_crop_jpegs
from actline.files import write_bytes
from actline.results import Keyframe, Timeline
from actline.review_app.edits import update_repetitions
from actline.review_app.rebase import ConflictError, rebase
from actline.runtime.cache import get_lock_path
from actline.video.container import open_container
from actline.video.preview import THUMBNAIL_SIZE, iter_frame_jpegs
from actline.video.source import VideoSource

_MAX_UNDO_STEPS = 500

Edit = Callable[[Timeline], Timeline]


class Version(NamedTuple):
    """A timeline, and the checksum of the file that holds it."""

    timeline: Timeline
    revision: str


class Change(NamedTuple):
    """The saved versions before and after an edit, and the client that made it."""

    before: Version
    after: Version
    author: str | None  # None for teaching, which any client may undo
    local_revision: str  # identifies the edit's result on its own base, before any rebase


class Document:
    """Saves each edit immediately. One that began on an older revision is rebased, or refused."""

    def __init__(self, file: Path, videos: Path | None = None) -> None:
        self.result, self._videos = StoredResult(file), videos
        self.exports_are_stale = False
        self._version: Version | None = None
        self._revisions: dict[str, Timeline] = {}  # the possible bases of an edit, oldest first
        self._undo_stack: deque[Change] = deque(maxlen=_MAX_UNDO_STEPS)
        self._redo_stack: deque[Change] = deque(maxlen=_MAX_UNDO_STEPS)
        self._video: VideoSource | None = None
        self._is_video_missing = False
        self._loaded_thumbnails: Thumbnails | None = None
        self._thumbnail_lock = threading.Lock()
        self._lock, self._video_lock = threading.RLock(), threading.Lock()

    def get_current_version(self) -> Version:
        """Return the file's current content, whichever program wrote it."""
        with self._lock:
            try:
                revision = compute_checksum(self.result.file.read_bytes())
            except OSError as error:
                raise InputError(self.result.file, f"cannot be read: {error.strerror}") from error
            if not self._version or self._version.revision != revision:
                self._version = Version(Timeline.load(self.result.file), revision)
                # Another program's edits need not set `reviewed`, so a rebase could discard them.
                self._revisions = {revision: self._version.timeline}
                self._undo_stack.clear()
                self._redo_stack.clear()
            return self._version

    def apply_edit(
        self, edit: Edit, revision: str | None = None, author: str | None = None
    ) -> Change:
        """Apply `edit` to the timeline of `revision` (by default the current one), and save it."""
        with self._lock_file() as before:
            if not (base := self._revisions.get(revision or before.revision)):
                raise ConflictError("the timeline was changed elsewhere, by another program")
            edited = update_repetitions(edit(base))
            if base is before.timeline:
                after = self._save(edited)
                local_revision = after.revision
            else:
                after = self._save(update_repetitions(rebase(base, edited, before.timeline)))
                self._add_revision(local_revision := secrets.token_hex(16), edited)
            change = Change(before, after, author, local_revision)
            if after != before:
                self._undo_stack.append(change)
                for undone in [c for c in self._redo_stack if c.author in (author, None)]:
                    self._redo_stack.remove(undone)
            return change

    def undo(self, revision: str, author: str, redo: bool = False) -> Change:
        """Revert the last change by `author` or by teaching; with `redo`, revert the last undo."""
        stacks = self._undo_stack, self._redo_stack
        source, target = stacks[::-1] if redo else stacks
        with self._lock_file() as before:
            if not (
                last := next((c for c in reversed(source) if c.author in (author, None)), None)
            ):
                raise UsageError(f"there is nothing to {'redo' if redo else 'undo'} in this tab")
            if last.author is None and revision != before.revision:
                raise ConflictError("the timeline was changed elsewhere")
            try:
                reverted = rebase(last.after.timeline, last.before.timeline, before.timeline)
            except ConflictError:
                source.remove(last)  # It would block all earlier changes.
                raise
            after = self._save(update_repetitions(reverted))
            source.remove(last)
            target.append(change := Change(before, after, last.author, after.revision))
            return change

    def open_video(self) -> VideoSource:
        """Open the video, or raise an `InputError` that lists the paths tried."""
        with self._video_lock:
            try:
                if self._video:
                    self._video.require_unchanged()
            except InputError:
                self._video = None
            if not self._video:
                try:
                    self._video = self.result.find_video(
                        self.get_current_version().timeline, self._videos
                    )
                finally:
                    self._is_video_missing = not self._video
            return self._video

    def try_open_video(self) -> VideoSource | None:
        """Return the video or None, without searching again for one that was missing."""
        with suppress(InputError):
            return None if self._is_video_missing else self.open_video()
        return None

    def get_playable_path(self) -> Path | None:
        """Return a path that opens as a video, since a timeline's `path` can name any file."""
        timeline = self.get_current_version().timeline
        path = Path(timeline.path or "")
        if not self._video and path.is_file() and is_same_video(timeline, path):
            with suppress(InputError):  # Unlike `video`, this does not read the whole file.
                open_container(path)[0].close()
                return path
        return self.open_video().path

    def get_thumbnail(self, start: float, end: float) -> bytes | None:
        """Return the stored thumbnail of this range, or else encode its middle frame."""
        if jpeg := self._thumbnails.get((start, end)):
            return jpeg
        if not (video := self.try_open_video()):
            return find_thumbnail(self._thumbnails.copy(), start, end)
        (jpeg,) = iter_frame_jpegs(
            video, [int(video.get_frame_indices_at((start + end) / 2))], THUMBNAIL_SIZE
        )
        self._thumbnails[start, end] = jpeg
        return jpeg

    def get_crop(self, crop: Keyframe) -> bytes | None:
        """Return the thumbnail of a person's box in one frame."""
        if crop not in self._thumbnails and (video := self.try_open_video()):
            if crop[0] >= video.frame_count:
                return None
            (self._thumbnails[crop],) = iter_crop_jpegs(video, [crop])
        return self._thumbnails.get(crop)

    def write_exports(self) -> None:
        """Rewrite the report and the existing exports."""
        self.exports_are_stale = False
        try:
            thumbnails = self._thumbnails.copy()  # Requests add to the original meanwhile.
            self.result.write_exports(
                self.try_open_video(), thumbnails, loaded=self.get_current_version()
            )
            self._thumbnails.update(thumbnails)
        except BaseException:
            self.exports_are_stale = True
            raise

    @property
    def _thumbnails(self) -> Thumbnails:
        # A page requests many at once. Without the lock, each request would read the whole archive.
        with self._thumbnail_lock:
            if self._loaded_thumbnails is None:
                timeline = self.get_current_version().timeline
                self._loaded_thumbnails = self.result.load_thumbnails(timeline)
            return self._loaded_thumbnails

    @contextmanager
    def _lock_file(self) -> Iterator[Version]:
        # The file lock excludes a second server, and `watch`.
        with self._lock, FileLock(get_lock_path(self.result.file)):
            yield self.get_current_version()

    def _save(self, timeline: Timeline) -> Version:
        if self._video and self._video.path:  # The video may have been found at a new path.
            timeline = replace(timeline, path=str(self._video.path))
        assert self._version
        if timeline != self._version.timeline:
            content = timeline.to_json().encode()
            self.result.prepare_edit(self._version.timeline)
            write_bytes(self.result.file, content)
            self._version, self.exports_are_stale = (
                Version(timeline, compute_checksum(content)),
                True,
            )
            self._add_revision(self._version.revision, timeline)
        return self._version

    def _add_revision(self, revision: str, timeline: Timeline) -> None:
        self._revisions.pop(revision, None)
        self._revisions[revision] = timeline
        if len(self._revisions) > _MAX_UNDO_STEPS:
            del self._revisions[next(iter(self._revisions))]
