"""A stored timeline, its video, and the exports beside it."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from actline.errors import InputError, describe_error
from actline.exporters.formats import TIMELINE_FORMATS, render_exports
from actline.exporters.legacy import UNKNOWN_REVISION, read_report_link, read_report_thumbnails
from actline.exporters.manifest import Manifest, compute_checksum, find_index_path
from actline.exporters.thumbnails import (
    Thumbnails,
    collect_thumbnails,
    read_thumbnails,
    serialize_thumbnails,
)
from actline.files import MANIFEST_NAME, compute_fingerprint
from actline.results import Timeline
from actline.video.inputs import open_video
from actline.video.source import VideoSource
from actline.video.stream import ReadOptions

_REPORT, _THUMBNAILS = "report.html", ".thumbnails.zip"


class VideoChangedError(InputError):
    """The file at a timeline's `path` is not the video that was analysed."""


class StoredResult:
    """A `timeline.json` and the files beside it. Beside NAME.json they are NAME.csv and so on.

    The manifest's `revision` is the checksum of the timeline that all exports were made from.
    """

    def __init__(self, file: Path) -> None:
        self.file, self.directory = file, file.parent
        self.report = self._get_path(_REPORT)
        # `MANIFEST_NAME` excludes its directory from searches for videos, so none is created here.
        is_marked = file.name == "timeline.json" and os.path.exists(self.directory / MANIFEST_NAME)
        name = MANIFEST_NAME if is_marked else f".{file.stem}.exports.json"
        self._manifest_path = self.directory / name

    def load_manifest(self) -> Manifest:
        return Manifest.load(self._manifest_path)

    def list_formats(self) -> list[str]:
        """The formats that have a file."""
        paths = {name: self._get_path(f"timeline.{name}") for name in TIMELINE_FORMATS}
        return [name for name, path in (paths | {"html": self.report}).items() if path.exists()]

    def load_thumbnails(self, timeline: Timeline) -> Thumbnails:
        thumbnails = read_thumbnails(self._get_path(_THUMBNAILS))
        return thumbnails or read_report_thumbnails(self.report, timeline.segments[-1].end)

    def find_video(self, timeline: Timeline, videos: Path | None = None) -> VideoSource:
        """Open the video at its path, at its path relative to the result, or below `videos`."""
        if not timeline.path:
            raise InputError(self.file, "was not made from a file, so it has no video")
        errors = []
        for path in self._iter_video_paths(timeline, videos):
            try:
                return _open_matching_video(timeline, path)
            except InputError as error:
                errors.append(error)
        error_class = VideoChangedError if isinstance(errors[0], VideoChangedError) else InputError
        causes = ". ".join(dict.fromkeys(map(str, errors)))
        raise error_class(self.file, f"its video was not found. {causes}")

    def prepare_edit(self, timeline: Timeline) -> None:
        """Before the first edit to `timeline`, identify exports that have no recorded checksum."""
        if self.load_manifest().metadata.get("revision", UNKNOWN_REVISION) != UNKNOWN_REVISION:
            return
        with Manifest.edit(self._manifest_path) as manifest:
            manifest.metadata["revision"] = None
            formats = [
                name
                for name in self.list_formats()
                if not manifest.is_unmodified(self._get_path(f"timeline.{name}").name)
            ]
            for name, text in render_exports(timeline, formats, self.directory):
                if not manifest.is_unmodified(name := self._get_path(name).name):
                    manifest.signatures[name] = [[None, None, compute_checksum(text.encode())]]

    def has_stale_exports(self) -> bool:
        """Whether the timeline has changed since the last complete export."""
        revision = compute_checksum(self.file.read_bytes())
        return bool(self.load_manifest().metadata.get("revision", revision) != revision)

    def refresh_exports(self) -> None:
        """Rewrite the exports if they are stale."""
        if self.has_stale_exports():
            video = None
            with suppress(InputError):
                video = self.find_video(Timeline.load(self.file))
            self.write_exports(video)

    def render_files(
        self,
        timeline: Timeline,
        formats: Iterable[str],
        video: VideoSource | None,
        stored: Thumbnails,
        index_url: str | None,
    ) -> dict[str, bytes]:
        """The content of each export by its file name. New thumbnails are added to `stored`."""
        exports = render_exports(timeline, formats, self.directory)
        files = {name: text.encode() for name, text in exports}
        if "html" in formats:
            from actline.exporters.playback import list_frame_times
            from actline.exporters.report import to_html

            if timeline.people and not video:  # Boxes need the exact frame at each time.
                with suppress(InputError):
                    video = self.find_video(timeline)
            frame_times = list_frame_times(video) if video and timeline.people else None
            stored |= (thumbnails := collect_thumbnails(timeline, stored, video))
            path = Path(timeline.path or "")
            link_video = not os.path.exists(path) or is_same_video(timeline, path)
            report = to_html(
                timeline, self.directory, index_url, link_video, thumbnails, frame_times
            )
            files |= {_THUMBNAILS: serialize_thumbnails(thumbnails), _REPORT: report.encode()}
        return {self._get_path(name).name: content for name, content in files.items()}

    def write_exports(
        self,
        video: VideoSource | None,
        thumbnails: Thumbnails | None = None,
        formats: Iterable[str] = (),
        force: bool = False,
        loaded: tuple[Timeline, str] | None = None,
    ) -> list[Path]:
        """Update the existing exports from the stored timeline, add `formats`, and return them.

        A file that cannot be written does not stop the others: its error is raised afterwards, and
        the exports remain stale. Without `force`, a file that a user modified is replaced only
        if its content would change. `thumbnails` are all those that the caller holds, stored ones
        included, and `loaded` is a timeline with its file's checksum; both save reading them again.
        """
        formats, errors = {*self.list_formats(), *formats}, []
        with Manifest.edit(self._manifest_path) as manifest:
            revision = compute_checksum(self.file.read_bytes())
            timeline = loaded[0] if loaded and loaded[1] == revision else Timeline.load(self.file)
            if video:
                offset = max(round(video.clock_start, 6), 0) or None  # Version 0.2 stored none.
                timeline = replace(timeline, player_offset=offset)
                if timeline.media is None:
                    timeline = replace(timeline, media=video.media, timecode=video.timecode)
            paths = [video.path] if video else self._iter_video_paths(timeline, None)
            if path := next((path for path in paths if is_same_video(timeline, path)), None):
                timeline = replace(timeline, path=str(path))
                manifest.metadata["video"] = get_relative_path(path, self.directory)
            index_url = self.find_index_url()
            stored = thumbnails or self.load_thumbnails(timeline)
            files = self.render_files(timeline, formats, video, stored, index_url)
            may_be_current = manifest.metadata.get("revision") == UNKNOWN_REVISION
            manifest.metadata |= {"revision": None, "index": index_url}
            for name, content in files.items():
                is_modified = (self.directory / name).exists() and not manifest.is_unmodified(name)
                is_current = may_be_current or manifest.is_current(name, content)
                try:
                    if force or not (is_modified and is_current):
                        manifest.write_file(name, content)
                except InputError as error:
                    if name.endswith(_THUMBNAILS):  # An old report may hold their only copy.
                        raise
                    errors.append(error)
            for name in manifest.signatures.keys() - files.keys():  # such as an EDL's last part
                if name[-3:] in formats & {"csv", "edl"} and manifest.is_unmodified(name):
                    try:
                        (self.directory / name).unlink()
                        del manifest.signatures[name]
                    except OSError as error:
                        errors.append(InputError(self.directory / name, describe_error(error)))
            if not errors:
                manifest.metadata["revision"] = revision
        if errors:
            raise errors[0]
        return [self.directory / name for name in files if not name.endswith(_THUMBNAILS)]

    def find_index_url(self) -> str | None:
        """The relative URL of the index that lists this result, if there is one."""
        path = find_index_path(self.directory.resolve().parent)
        return f"../{path.name}" if self.file.name == "timeline.json" and path.exists() else None

    def _iter_video_paths(self, timeline: Timeline, videos: Path | None) -> Iterator[Path]:
        if not timeline.path:
            return
        yield Path(timeline.path)
        if link := self.load_manifest().metadata.get("video") or read_report_link(self.report):
            yield Path(os.path.normpath(self.directory.resolve() / link))
        if videos:
            name = re.split(r"[/\\]", timeline.path)[-1]
            yield videos.absolute() / name
            yield from (path.absolute() for path in videos.rglob("*") if path.name == name)

    def _get_path(self, name: str) -> Path:
        """The path of the file that is called `name` beside a `timeline.json`."""
        if self.file.name == "timeline.json":
            return self.directory / name
        stem = self.file.stem
        names = {_REPORT: f"{stem}.html", _THUMBNAILS: f".{stem}{_THUMBNAILS}"}
        default = stem + name[8:] if name.startswith("timeline") else f"{stem}-{name}"
        return self.directory / names.get(name, default)


def is_same_video(timeline: Timeline, path: Path | None) -> bool:
    """Whether `path` exists and has the timeline's `fingerprint`, if that was recorded."""
    with suppress(OSError):
        if path and path.exists():
            return not timeline.fingerprint or timeline.fingerprint == compute_fingerprint(path)
    return False


def get_relative_path(path: Path, directory: Path) -> str | None:
    with suppress(ValueError):  # They are on different Windows drives.
        return Path(os.path.relpath(path.resolve(), directory.resolve())).as_posix()
    return None


def _open_matching_video(timeline: Timeline, path: Path) -> VideoSource:
    video = open_video(path, ReadOptions(fps=float(timeline.frame_rate) if path.is_dir() else None))
    if not is_same_video(timeline, path):
        raise VideoChangedError(path, "has changed since it was analysed; analyse it again")
    if video.frame_count != timeline.frames and not timeline.error:
        raise VideoChangedError(path, f"has {video.frame_count} frames, not {timeline.frames}")
    return video
