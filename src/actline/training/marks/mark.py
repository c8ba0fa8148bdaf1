"""A labelled time range, and the options that all readers share."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from actline.errors import InputError, UsageError
from actline.files import PathLike
from actline.training.subjects import Subject
from actline.training.tables import normalize_name

NONE = ""  # the label of background time, in which no step occurs
IGNORED = "\0"  # the label of time that is excluded from training and evaluation


class Mark(NamedTuple):
    """A range in seconds. A point has `start == end`."""

    video: str  # as the annotation file names it; empty if it names none
    start: float
    end: float
    label: str
    tier: str = ""  # an ELAN tier, a BORIS subject, a VIA attribute or a Label Studio control
    group: str | None = None
    subset: str | None = None
    location: str = ""  # in the annotation file, for messages: "line 4", "task 2"
    subject: Subject | None = None  # whose it is, from a table or a timeline


@dataclass(frozen=True)
class MarkOptions:
    """What an annotation file may leave unspecified."""

    videos: PathLike | None = None  # the directory that holds the videos, or the only video
    tier: str | None = None
    fps: float | None = None  # the rate at which marks count frames
    people: bool = False  # whether each person has their own marks, and a tier may name one

    def __post_init__(self) -> None:
        if self.fps is not None and not 0 < self.fps < math.inf:
            raise UsageError(f"fps, the frame rate of marks, must be above 0, not {self.fps}")

    @property
    def names_one_video(self) -> bool:
        return self.videos is not None and os.path.isfile(self.videos)


def choose_tier(path: Path, marks: Sequence[Mark], tier: str | None, kind: str) -> list[Mark]:
    """Return the marks of `tier`, or of the only tier. `kind` is the tool's term for a tier."""
    names = list(dict.fromkeys(mark.tier for mark in marks))
    chosen = [
        mark
        for mark in marks
        if tier is not None and normalize_name(mark.tier) == normalize_name(tier)
    ]
    if chosen or tier == "all" or not marks or (tier is None and len(names) < 2):
        return [mark for mark in chosen if mark.tier == tier] or chosen or list(marks)
    cause = f"has several {kind}s" if tier is None else f"has no marks in the {kind} {tier!r}"
    raise InputError(path, f"{cause}; give --tier all, or one of {', '.join(map(repr, names))}")
