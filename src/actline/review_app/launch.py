"""Starting the review server, after creating the results that are missing."""

import logging
import webbrowser
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import actline
from actline.errors import DamagedInputError, InputError, UsageError
from actline.exporters.people import list_all_segments
from actline.exporters.result_directory import ResultWriter, find_timelines
from actline.exporters.stored_result import StoredResult, is_same_video
from actline.files import DEFAULT_OUTPUT_DIRECTORY, PathLike, to_path
from actline.pipeline.segments import build_segments, build_timeline
from actline.results import Timeline
from actline.review_app.edits import NO_MODEL
from actline.review_app.server import ReviewServer
from actline.review_app.workspace import Workspace
from actline.video.inputs import find_media, open_video
from actline.video.stream import ReadOptions

log = logging.getLogger("actline.review")


def review(
    results: PathLike = DEFAULT_OUTPUT_DIRECTORY,
    *,
    out: PathLike | None = None,
    empty: bool = False,
    videos: PathLike | None = None,
    port: int = 0,
    browser: bool = True,
    wait: bool = True,
) -> ReviewServer:
    """Open a local page on which timelines are corrected, searched and taught from.

    Args:
        results: A directory of results, a `timeline.json`, a video or a directory of videos.
        out: Where videos' results are looked for and written; by default `actline-results`.
        empty: Whether a video with no result starts as one segment to mark, and is not analysed.
        videos: A directory in which to look for videos that have moved.
        port: The port on 127.0.0.1; by default a free one.
        browser: Whether to open the page in the default browser.
        wait: Whether to serve until Ctrl-C, or to return at once.

    Returns:
        The server. Without `wait` it is still running: open its `url`, and `close` it afterwards.
    """
    path = to_path(results, "results")
    video_directory = None if videos is None else to_path(videos, "videos")
    if not path.exists():
        raise InputError(path, "does not exist; give a directory of results or a video")
    if video_directory and not video_directory.is_dir():
        raise InputError(video_directory, "is not a directory")
    output_directory = None
    if not (find_timelines(path) if path.is_dir() else path.suffix.lower() == ".json"):
        output_directory = to_path(DEFAULT_OUTPUT_DIRECTORY if out is None else out, "out")
        path = _prepare_results(path, output_directory, empty)
    elif empty or out is not None:
        raise UsageError(f"{path} already holds results; empty and out are for videos")
    workspace = Workspace(path, video_directory, output_directory)
    if len(workspace.documents) == 1:
        workspace.documents[
            0
        ].get_current_version()  # An invalid file fails before the browser opens.
    server = ReviewServer(workspace, port)
    print(server.url, flush=True)
    if browser:
        webbrowser.open(server.url)
    if wait:
        server.wait()
    return server


def _prepare_results(source: Path, out: Path, empty: bool) -> Path:
    """Create the missing results of a video or a directory, and return the directory to open."""
    if not (videos := find_media(source) if source.is_dir() else [source]):
        raise InputError(source, "holds neither results nor videos")
    existing = _find_result_directories(out)
    missing = [video for video in videos if video.resolve() not in existing]
    if empty:
        writer = ResultWriter(out, ("csv", "vtt", "html"), False, ReadOptions(), None, False)
        for video in missing:
            try:
                writer.save(_build_empty_timeline(video))
            except InputError as error:
                if video == source:
                    raise
                log.warning(f"Error: {error}")
    elif missing and source.is_dir():
        for failure in actline.analyze(missing, out=out):
            if isinstance(failure, actline.Failure):
                log.warning(f"Error: {failure.error}")
    elif missing:
        with suppress(DamagedInputError):  # The page shows the part that was read, and the error.
            actline.analyze(source, out=out)
    directories = _find_result_directories(out) if missing else existing
    if not any(video.resolve() in directories for video in videos):
        raise InputError(source, "has no video that could be read")
    return out if source.is_dir() else directories[source.resolve()]


def _find_result_directories(out: Path) -> dict[Path, Path]:
    """Map each unchanged video to its most corrected, and then newest, result directory."""
    candidates = []
    for file in find_timelines(out) if out.is_dir() else ():
        with suppress(InputError):
            timeline = Timeline.load(file)
            if timeline.path and is_same_video(timeline, Path(timeline.path)):
                reviewed_count = sum(bool(s.reviewed) for s in list_all_segments(timeline))
                # A name, a merged track or a tag is a correction that sets no `reviewed`.
                is_edited = not StoredResult(file).load_manifest().is_unmodified(file.name)
                rank = reviewed_count, is_edited, file.stat().st_mtime
                candidates.append((rank, Path(timeline.path).resolve(), file.parent))
    return {video: directory for _, video, directory in sorted(candidates)}


def _build_empty_timeline(path: Path) -> Timeline:
    (segment,) = build_segments(video := open_video(path), [])
    return build_timeline(video, "shot", [replace(segment, actions=(), known=False)], NO_MODEL)
