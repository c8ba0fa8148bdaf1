"""Matching marks to their video files, and to those files' frames."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import av
import numpy as np

from actline.errors import InputError
from actline.files import compute_fingerprint, to_path
from actline.results import Timeline
from actline.training.marks.mark import Mark, MarkOptions
from actline.training.media_index import MediaIndex, count_common_suffix, split_media_path
from actline.video.container import open_container
from actline.video.inputs import open_video
from actline.video.source import VideoSource

log = logging.getLogger("actline")
_END_TOLERANCE_SECONDS = 1.0  # An end may be rounded up to a whole second.
_SNAP_SECONDS = 0.00105  # Tools store times in milliseconds.

Reference = tuple[str, Path]  # a video's name, and the annotation file that contains it


class VideoFinder:
    """Finds a video at its stored path, or else by path suffix below the marks or `videos`."""

    def __init__(self, path: Path, options: MarkOptions) -> None:
        videos = None if options.videos is None else to_path(options.videos, "videos")
        if videos:
            videos.stat()
        directory = path if path.is_dir() else path.parent
        if directory.absolute().name == "transcriptions":  # JIGSAWS
            directory = directory.absolute().parent
        self._path, self._videos, self._index = path, videos, MediaIndex(videos or directory)
        self._only_video = videos if options.names_one_video else None

    def find_all(self, references: Iterable[Reference]) -> dict[Reference, Path | None]:
        """Find each video. Names of different videos never resolve to the same file."""
        references = list(dict.fromkeys(references))
        if self._only_video:
            if len({name or file for name, file in references}) > 1:
                cause = "marks several videos, so --videos must name their directory"
                raise InputError(self._path, cause)
            return dict.fromkeys(references, self._only_video)
        videos = {reference: self._find_video(*reference) for reference in references}
        references_by_video = defaultdict(list)
        for reference, video in videos.items():
            if video and reference[0]:
                references_by_video[video].append(reference)
        for video, claims in references_by_video.items():
            videos |= dict.fromkeys(self._find_mismatches(video, claims))
        return videos

    def get_duration(self, name: str, file: Path) -> float:
        if self._only_video or not (video := self._find_video(name, file)):
            cause = f"needs the duration of {name}; give --videos the directory that holds it"
            raise InputError(file, cause)
        return _get_container_duration(video)

    def _get_stored_path(self, name: str, file: Path) -> Path:
        return Path(os.path.normpath((self._videos or file.parent) / name.replace("\\", "/")))

    def _find_video(self, name: str, file: Path) -> Path | None:
        if not name:
            if video := self._index.find_media(file.stem, file.stem.removesuffix("-llc-edl")):
                return video
            raise InputError(file, "names no video; give it with --videos")
        if os.path.isfile(path := self._get_stored_path(name, file)):
            return path
        directory, separator, file_name = name.replace("\\", "/").rpartition("/")
        # Label Studio's upload prefix, ActivityNet's prefix, and JIGSAWS's cameras.
        aliases = (
            re.sub(r"^([0-9a-f]{8}-|v_)", "", file_name),
            f"v_{file_name}",
            f"{file_name}_capture1",
            f"{file_name}_capture2",
        )
        try:
            return self._index.find_media(
                name, *(directory + separator + alias for alias in aliases)
            )
        except InputError as error:
            raise InputError(file, f"the video {error.source} {error.cause}") from error

    def _find_mismatches(self, video: Path, references: Sequence[Reference]) -> list[Reference]:
        """Return the `references` that resolved to `video` although another one names it."""
        actual = split_media_path(video.absolute())
        parts = {reference: split_media_path(reference[0]) for reference in references}
        ranks = {
            reference: (
                os.path.isfile(self._get_stored_path(*reference)),
                count_common_suffix(parts[reference], actual),
            )
            for reference in references
        }
        best = max(references, key=lambda reference: (ranks[reference], len(parts[reference])))
        mismatches = [
            reference
            for reference, own in parts.items()
            if not ranks[reference][0]
            and count_common_suffix(own, parts[best]) < min(len(own), len(parts[best]))
        ]
        for name, file in mismatches:
            if ranks[name, file] == ranks[best]:
                cause = f"the videos {best[0]} and {name} both match {video}"
                raise InputError(file, f"{cause}; give --videos a directory that holds each")
        return mismatches


def _get_container_duration(path: Path) -> float:
    """Return the duration that a player shows, which includes audio beyond the video stream."""
    with open_container(path)[0] as container:
        return (container.duration or 0) / av.time_base


def open_if_readable(path: Path | None) -> VideoSource | None:
    """Return None for a missing or unreadable video, which is reported when it is skipped."""
    try:
        return open_video(path) if path else None
    except InputError, av.FFmpegError:
        return None


def check_video_unchanged(file: Path, timeline: Timeline, video: VideoSource) -> None:
    """Raise if `video` is not the one from which the timeline in `file` was made."""
    if timeline.fingerprint and video.path:
        is_same = compute_fingerprint(video.path) == timeline.fingerprint
    else:
        is_same = (
            (video.frame_count, video.display.width, video.display.height)
            == (timeline.frames, timeline.width, timeline.height)
        ) and abs(video.duration - timeline.duration) < _SNAP_SECONDS
    if not is_same:
        cause = f"has changed since {file} was made from it; restore it, or analyze it again"
        raise InputError(video.name, cause)


def convert_frames(file: Path, marks: Sequence[Mark], video: VideoSource) -> list[Mark]:
    """Convert `marks` from indices of the frames of `video` to seconds."""
    if late_mark := next((mark for mark in marks if mark.end > video.frame_count), None):
        cause = f"{late_mark.location}: the track reaches frame {late_mark.end - 1:g}"
        cause += f", but {video.name} has {video.frame_count} frames, which count from 0"
        raise InputError(file, cause)
    edges = video.edges.round(6).tolist()
    return [mark._replace(start=edges[int(mark.start)], end=edges[int(mark.end)]) for mark in marks]


def align_marks(file: Path, marks: Sequence[Mark], video: VideoSource, delay: float) -> list[Mark]:
    """Convert `marks` to seconds from the first frame, which is at `delay` on their clock.

    Raises:
        InputError: A mark ends after the end of the video.
    """
    end = delay + video.duration
    late_marks = [mark for mark in marks if mark.end > end + _END_TOLERANCE_SECONDS]
    if late_marks and video.path and video.media:
        limit = _get_container_duration(video.path) + _END_TOLERANCE_SECONDS
        late_marks = [mark for mark in late_marks if mark.end > limit]
    if late_marks and not video.damage:  # A truncated video is skipped for that reason.
        mark = late_marks[0]
        cause = f"{mark.location}: the mark from {mark.start:g} to {mark.end:g} s"
        cause += f" ends after {video.name}, which ends at {end:.2f} s"
        if len(late_marks) > 1:
            cause += f", as do {len(late_marks) - 1} more; check the video, the unit and any --fps"
        raise InputError(file, cause)
    if early_marks := [mark for mark in marks if mark.end < delay]:
        log.warning(
            f"{file}: {early_marks[0].location}: skipping {len(early_marks)} marks "
            f"that end before the first frame of {video.name}."
        )
    times = np.reshape([mark[1:3] for mark in marks], (-1, 2)) - delay
    # A frame's time that was rounded down would select the preceding frame.
    edges = video.edges[
        np.searchsorted(video.edges, times - _SNAP_SECONDS).clip(max=video.frame_count)
    ]
    times = np.where(abs(edges - times) <= _SNAP_SECONDS, edges, times).round(6)
    return [
        mark._replace(start=start, end=end)
        for mark, (start, end) in zip(marks, times.tolist(), strict=True)
        if end >= 0
    ]
