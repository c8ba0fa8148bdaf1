"""Saving the matches of a search as video files."""

import logging
from dataclasses import replace
from pathlib import Path

from actline.exporters.result_directory import create_temporary_directory, get_safe_stem
from actline.files import MANIFEST_NAME, rename_to_unused_name
from actline.results import Matches
from actline.video.inputs import open_video
from actline.video.stream import ReadOptions

log = logging.getLogger("actline.results")


def save_match_clips(result: Matches, out: Path, options: ReadOptions) -> Matches:
    """Write OUT/NAME-found/NAME-1.mp4 and so on, by rank, and name them in the matches."""
    from actline.video.clips import write_clips

    video, stem = open_video(result.source, options), get_safe_stem(result.source)
    named_matches = [(match, f"{stem}-{rank}.mp4") for rank, match in enumerate(result.matches, 1)]
    with create_temporary_directory(result.source, out) as temporary_directory:
        (temporary_directory / MANIFEST_NAME).write_text(
            "{}"
        )  # This excludes it from later searches.
        for match, name in named_matches:
            first, last = video.get_frame_indices_at([match.start, match.end - 1e-3]).tolist()
            write_clips(
                video.get_subclip(range(first, last + 1)), [match.end], [temporary_directory / name]
            )
        directory = rename_to_unused_name(temporary_directory, f"{stem}-found")
    log.info(f"Wrote {directory}")
    return replace(
        result, matches=tuple(replace(m, clip=str(directory / name)) for m, name in named_matches)
    )
