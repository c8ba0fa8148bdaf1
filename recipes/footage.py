"""Loading of single takes from public data sets, at a resolution that fits in memory."""

import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image

from actline.parallel import get_core_count, map_concurrently
from actline.video.inputs import find_media, open_video
from actline.video.render import Pixels

SIZE = 96, 72


@dataclass(frozen=True)
class Take:
    frames: Pixels
    collection: str
    action: str
    group: str  # Takes in a group share a location.


def _get_group(file: Path) -> str:
    if match := re.match(r"(v_.*_g\d+)_c", file.stem):
        return match[1]
    if match := re.match(r"(person\d+)_.*_(d\d)", file.stem):
        return match[1] + match[2]
    return f"{file.parent.name}/{file.stem}"


def _split_at_cuts(frames: Pixels) -> list[Pixels]:
    """Split `frames` at every possible cut, since some clips contain unlabelled cuts."""
    deltas = np.abs(np.diff(frames[:, ::2, ::2].astype(np.int16), axis=0)).mean((1, 2, 3))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(deltas, 4), 9)
    cuts = 1 + np.flatnonzero(deltas > 3 + 1.7 * np.sort(windows)[:, -3])
    parts = (frames[a + 1 : b - 1] for a, b in pairwise([-1, *cuts, len(frames) + 1]))
    return [part for part in parts if len(part) >= 30]


def read_takes(data: Path, split: str, size: tuple[int, int] = SIZE) -> list[Take]:
    """Read `split`, "train" or "test". Kinetics has no split, so every sixth clip is test."""
    files = [(n, f) for n in ("ucf101", "arid", "kth") for f in find_media(data / n / split)]
    kinetics = enumerate(find_media(data / "kinetics"))
    files += [("kinetics", f) for i, f in kinetics if (i % 6 == 0) == (split == "test")]

    def read_file(entry: tuple[str, Path]) -> list[Take]:
        collection, file = entry
        frames = np.concatenate(
            [batch for _, batch in open_video(file).iter_low_res_batches(*size)]
        )
        return [
            Take(part, collection, file.parent.name, _get_group(file))
            for part in _split_at_cuts(frames)
        ]

    return [
        take for takes in map_concurrently(read_file, files, get_core_count()) for take in takes
    ]


def read_stills(data: Path, split: str) -> list[Image.Image]:
    stills = [Image.open(file).convert("RGB") for file in find_media(data / "stanford40" / split)]
    for still in stills:
        still.thumbnail((240, 240))
    return stills
