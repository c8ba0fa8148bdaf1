"""Finding the media files that an annotation file names."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from operator import eq
from pathlib import Path, PurePosixPath

from actline.errors import InputError
from actline.files import compute_fingerprint
from actline.training.tables import normalize_name
from actline.video.inputs import MEDIA_SUFFIXES, STILL_SUFFIXES, VIDEO_SUFFIXES, walk_directory

_CLIP_TIMES = re.compile(r"_\d{6}_\d{6}$")  # Kinetics files add their start and end to the id.


def are_numbered_frames(names: list[str]) -> bool:
    """Return whether the images among `names` are numbered consecutively from 0 or 1."""
    stems = [stem for stem, end in map(os.path.splitext, names) if end.lower() in STILL_SUFFIXES]
    parts = [re.fullmatch(r"(?s)([^.].*?)??(\d{1,9})", stem) for stem in stems if stem[0] != "."]
    numbers = sorted(int(part[2]) for part in parts if part)
    return (
        len(numbers) == len(parts) > 1
        and len({part[1] for part in parts if part}) == 1
        and numbers[0] <= 1
        and numbers[-1] - numbers[0] == len(numbers) - 1
    )


def split_media_path(path: Path | str) -> list[str]:
    """Return a path's directories and stem, normalised for comparison across file systems."""
    parsed = PurePosixPath(str(path).replace("\\", "/"))
    stem = parsed.stem if parsed.suffix.lower() in MEDIA_SUFFIXES else parsed.name
    # Label Studio replaces spaces with underscores on upload.
    return [normalize_name(part).replace(" ", "_") for part in (*parsed.parent.parts, stem)]


def count_common_suffix(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the number of trailing components that two paths share."""
    return sum(takewhile(bool, map(eq, reversed(first), reversed(second), strict=False)))


class MediaIndex:
    """The videos below a directory, and with `frames` its directories of frames, by name."""

    def __init__(self, directory: Path, frames: bool = False) -> None:
        self.directory, self._includes_frames = directory, frames

    @cached_property
    def _paths_by_stem(self) -> dict[str, list[Path]]:
        paths = defaultdict(list)
        for parent, files in walk_directory(self.directory):
            for name in files:
                if os.path.splitext(name)[1].lower() in VIDEO_SUFFIXES:
                    stem = split_media_path(name)[-1]
                    for key in {stem, _CLIP_TIMES.sub("", stem)}:
                        paths[key].append(parent / name)
            if self._includes_frames and are_numbered_frames(files):
                paths[split_media_path(parent)[-1]].append(parent)
        return paths

    def find_media(self, *names: str) -> Path | None:
        """Return the match of the first of `names` that has one, by the longest path suffix.

        Raises:
            InputError: Different videos in several directories match a name equally well.
        """
        for name in names:
            listed = PurePosixPath(name.replace("\\", "/"))
            if listed.suffix.lower() in MEDIA_SUFFIXES and os.path.isfile(self.directory / listed):
                return self.directory / listed
            if candidates := self._paths_by_stem.get(split_media_path(name)[-1]):
                return self._choose_match(listed, candidates)
        return None

    def _choose_match(self, listed: PurePosixPath, candidates: list[Path]) -> Path:
        directories = split_media_path(str(listed))[:-1]

        def rank_match(path: Path) -> tuple[int, ...]:
            depth = count_common_suffix(directories, split_media_path(path.absolute())[:-1])
            has_same_name = listed.name.lower() in (path.name.lower(), path.stem.lower())
            is_whole_match = len(path.relative_to(self.directory).parts) <= depth + 1
            return depth, path.is_file(), has_same_name, is_whole_match

        ranks = {path: rank_match(path) for path in candidates}
        best = max(ranks, key=ranks.__getitem__)
        for path, rank in ranks.items():
            if rank == ranks[best] and path.parent != best.parent and not _is_copy(path, best):
                cause = f"matches both {best} and {path}; give more of its path, or a directory"
                raise InputError(str(listed), f"{cause} that holds only one of them")
        return best


def _is_copy(first: Path, second: Path) -> bool:
    return first.is_file() and compute_fingerprint(first) == compute_fingerprint(second)
