"""The `mp4` export: a stored result's video, with its timeline drawn on it.

Encoding is slow, so unlike the other exports it is not rewritten after each edit. The manifest's
`overlay` holds its file name, and the checksum of the timeline that it shows.
"""

import logging
from contextlib import suppress
from pathlib import Path

import av

from actline.errors import InputError, describe_error
from actline.exporters.manifest import Manifest, compute_checksum, compute_signature
from actline.exporters.stored_result import StoredResult
from actline.files import create_temporary_path, find_unused_path, replace_path
from actline.results import Timeline
from actline.video.source import VideoSource

log = logging.getLogger("actline.results")


def has_overlay_video(result: StoredResult) -> bool:
    """Whether an MP4 that actline wrote for `result` exists, unmodified."""
    return _find_video_path(result.load_manifest()) is not None


def warn_if_stale(result: StoredResult) -> None:
    manifest = result.load_manifest()
    with suppress(OSError):
        if (path := _find_video_path(manifest)) and not _is_current(
            manifest, _read_revision(result)
        ):
            command = f'actline convert "{result.file}"'
            log.warning(f"{path} does not show the corrections yet. To update it, run {command}")


def write_overlay_video(result: StoredResult, video: VideoSource | None = None) -> Path:
    """Write the MP4 of `result` unless it is current, and return its path.

    A file that actline did not write, or that was modified since, is never replaced or moved: the
    video gets the next unused name.
    """
    revision, manifest = _read_revision(result), result.load_manifest()
    if (path := _find_video_path(manifest)) and _is_current(manifest, revision):
        return path
    timeline = Timeline.load(result.file)
    video = video or result.find_video(timeline)
    # Beside NAME.json, NAME.mp4 is usually the video itself.
    stem = "timeline" if result.file.name == "timeline.json" else f"{result.file.stem}-timeline"
    try:
        with create_temporary_path(result.directory, ".mp4") as temp_path:
            _encode(timeline, video, temp_path)
            signature = compute_signature(temp_path)
            # The lock is not held while encoding, so that an edit's exports need not wait for it.
            with Manifest.edit(manifest.path) as manifest:
                path = _find_video_path(manifest) or find_unused_path(
                    result.directory, stem, ".mp4"
                )
                manifest.signatures.setdefault(path.name, []).append(signature)
                manifest.metadata["overlay"] = [path.name, None]
                manifest.save()
                replace_path(temp_path, path)
                manifest.signatures[path.name] = [signature]
                manifest.metadata["overlay"] = [path.name, revision]
    except (OSError, av.FFmpegError) as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # It left the file unclosable.
            raise error.__context__ from None
        cause = f"cannot be written: {describe_error(error)}"
        if isinstance(error, PermissionError) and path:
            cause += "; close it if it is open in another program"
        raise InputError(path or result.directory / f"{stem}.mp4", cause) from error
    return path


def _encode(timeline: Timeline, video: VideoSource, path: Path) -> None:
    from actline.exporters.overlay import Overlay
    from actline.video.clips import write_clips

    first, last = timeline.segments[0], timeline.segments[-1]
    video = video.get_subclip(range(first.start_frame, min(last.end_frame, video.frame_count)))
    write_clips(video, [video.end], [path], Overlay(timeline, video).draw)
    video.require_unchanged()


def _read_revision(result: StoredResult) -> str:
    return compute_checksum(result.file.read_bytes())


def _is_current(manifest: Manifest, revision: str) -> bool:
    return bool(manifest.metadata["overlay"][1] == revision)


def _find_video_path(manifest: Manifest) -> Path | None:
    match manifest.metadata.get("overlay"):
        case [str(name), _] if name == Path(name).name and manifest.is_unmodified(name):
            return manifest.directory / name
    return None
