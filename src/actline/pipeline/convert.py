"""Rebuilding the exports and the report from a stored timeline."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from actline.errors import InputError, UsageError
from actline.exporters.formats import CONVERT_FORMATS, EDIT_FORMATS, parse_formats
from actline.exporters.index_page import write_index
from actline.exporters.manifest import find_index_path
from actline.exporters.overlay_video import has_overlay_video, warn_if_stale, write_overlay_video
from actline.exporters.result_directory import find_timelines, refresh_batch
from actline.exporters.stored_result import StoredResult, VideoChangedError
from actline.files import PathLike, to_path
from actline.results import Timeline

log = logging.getLogger("actline.results")


def convert(
    timelines: PathLike | Iterable[PathLike],
    *,
    export: str | Iterable[str] = (),
    videos: PathLike | None = None,
) -> list[Path]:
    """Rewrite the report and the exports beside each timeline, edited or not.

    Args:
        timelines: A `timeline.json`, a directory with some below it, or a list of those.
        export: Formats to write besides those that are there: csv, vtt, otio, edl, fcpxml, xml,
            eaf, html or mp4.
        videos: A directory in which to look for videos that have moved.

    Returns:
        The files that were written.
    """
    if isinstance(timelines, Timeline):
        raise UsageError("convert takes the path of a timeline; write one with Timeline.save")
    formats = parse_formats(export, CONVERT_FORMATS)
    video_directory = None if videos is None else to_path(videos, "videos")
    files: list[Path] = []
    batch_directories = set()
    for argument in [timelines] if isinstance(timelines, str | os.PathLike) else timelines:
        if not (matches := find_timelines(path := to_path(argument, "a timeline"))):
            raise InputError(path, "holds no timeline.json")
        files += matches
        if sum(file.parent.parent == path for file in matches) > 1:
            batch_directories.add(path)
    for file in files:  # An invalid timeline is refused before anything is written.
        Timeline.load(file)
    written, errors = [], []
    for file in files:
        try:
            written += _convert_result(StoredResult(file), formats, video_directory)
        except InputError as error:
            errors.append(error)
    new_indexes = [out for out in batch_directories if not find_index_path(out).exists()]
    for out in {file.resolve().parent.parent for file in files if file.name == "timeline.json"}:
        refresh_batch(out)
    written += map(write_index, new_indexes)
    if errors:
        for message in map(str, errors[1:]):
            log.warning(f"Error: {message}")
        raise errors[0]
    return written


def _convert_result(result: StoredResult, formats: list[str], videos: Path | None) -> list[Path]:
    timeline, video = Timeline.load(result.file), None
    try:
        video = result.find_video(timeline, videos)
    except InputError as error:
        if "mp4" in formats:
            raise
        if isinstance(error, VideoChangedError) and {*formats} & {*EDIT_FORMATS, "eaf"}:
            raise  # These formats would apply the segments to the other video.
        log.warning(f"{error}. Continuing without it.")
    for number, segment in enumerate(timeline.segments, 1):
        if (
            video
            and (frame := int(video.get_frame_indices_at(segment.start))) != segment.start_frame
        ):
            log.warning(
                f"{result.file}: segment {number} starts at {segment.start} s, which is frame "
                f"{frame} and not {segment.start_frame}. Editors' formats use the frame numbers."
            )
    written = result.write_exports(video, formats={"html", *formats} - {"mp4"}, force=True)
    if video and ("mp4" in formats or has_overlay_video(result)):
        written.append(write_overlay_video(result, video))
    warn_if_stale(result)
    return written
