"""Labelled clips and stills, and reading their features."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from actline.encoders.extractor import ClipFeatures, FeatureExtractor, Features
from actline.encoders.sampling import CENTRE, ClipSampler, View
from actline.errors import InputError
from actline.models.feature_groups import Floats
from actline.training.context import TrainingContext
from actline.training.subjects import Subject, read_subject
from actline.training.tables import TableRow, TimeRange
from actline.video.inputs import STILL_SUFFIXES, get_natural_sort_key, open_video
from actline.video.moving_crop import CropPath, MovingCrop
from actline.video.source import VideoSource, get_file_version, require_version
from actline.video.stream import ReadOptions

_FRAME_RATE = 25.0  # for directories of frames
END_TOLERANCE_SECONDS = 0.5  # Labels may be rounded past a video's end by this much.
_NOT_FOUND = "was not found beside or below its list; --videos names its directory"


@dataclass(frozen=True, eq=False)
class PersonCrops:
    """One person's track, as the crops that a recogniser and a step model read."""

    id: int
    context: CropPath
    motion: CropPath


@dataclass(frozen=True)
class Example:
    """A file, or a part of one, and its label. `media` is None if it was not found."""

    name: str
    media: Path | None
    label: str = ""
    group: str | None = None
    fold: str | None = None
    subset: str | None = None
    part: TimeRange | None = None
    may_be_trimmed: bool = False  # A file that ends before `part` does is then that part itself.
    may_overrun: bool = False  # Marks are often rounded up past the end.
    crop: tuple[int, int, int, int] | None = None  # x, y, width and height
    version: object = None  # of the file when it was listed
    subject: Subject | None = None  # whom the label is about, if the data says
    person: PersonCrops | None = None  # set once they are found; only their crop is then read

    def __post_init__(self) -> None:
        if self.media and self.version is None:
            object.__setattr__(self, "version", get_file_version(self.media))

    @classmethod
    def from_row(
        cls, row: TableRow, part: TimeRange | None, directory: Path | None, **fields: Any
    ) -> Self:
        media, end = (
            row.get_path(directory),
            "end" if not part or part.end is None else f"{part.end:g}",
        )
        name = f"{media} [{part.start:g}-{end}]" if part else str(media)
        subject = read_subject(row)
        return cls(
            f"{name}, {subject.describe()}" if subject else name,
            media,
            row.get_text("label"),
            row.get_key("group"),
            row.get_key("fold"),
            row.get_subset(),
            part,
            subject=subject,
            **fields,
        )

    @property
    def is_still(self) -> bool:
        return self.media is not None and self.media.suffix.lower() in STILL_SUFFIXES

    def open(self, *, for_motion: bool = False) -> VideoSource:
        """`for_motion` selects the tighter crop of a `person`."""
        if self.media is None:
            raise InputError(self.name, _NOT_FOUND)
        require_version(self.media, self.version)
        video = open_video(
            self.media,
            ReadOptions(crop=self.crop, fps=_FRAME_RATE if self.media.is_dir() else None),
        )
        video = self.select_part(video)
        if not self.person:
            return video
        crop = MovingCrop(video, self.person.motion if for_motion else self.person.context)
        start, stop = max(crop.span.start, video.span.start), min(crop.span.stop, video.span.stop)
        return crop.get_subclip(range(start, stop))

    def select_part(self, video: VideoSource) -> VideoSource:
        """`video` is the whole of `media`."""
        if self.part is None:
            return video
        start, end, in_frames = self.part
        if in_frames:
            return video.get_subclip(range(int(start), int(end or video.frame_count)))
        if start < video.duration and (
            self.may_overrun or (end or 0) <= video.duration + END_TOLERANCE_SECONDS
        ):
            return video.get_subclip(video.get_frame_range(start, end))
        if not self.may_be_trimmed:
            raise InputError(self.name, f"runs past the video's end at {video.duration:.2f} s")
        return video


@dataclass(frozen=True)
class ExampleSet:
    path: Path
    examples: list[Example]

    @property
    def are_stills(self) -> bool:
        existing = [example for example in self.examples if example.media]
        return 2 * sum(example.is_still for example in existing) > len(existing)

    def subset(self, *names: str | None) -> list[Example]:
        return [example for example in self.examples if example.subset in names]

    def for_evaluation(self) -> list[Example]:
        """A data set that has subsets is evaluated on `test`, or else on `val`."""
        return self.subset("test") or self.subset("val") or self.examples


class ExampleFeatures(NamedTuple):
    """The examples that could be read, with their clips [N, D] and frames [N, T, D]."""

    examples: list[Example]
    clips: Floats
    frames: Floats
    seconds: tuple[float, ...]
    by_encoder: dict[str, Floats]  # the clips of each encoder, by its name


def list_labels(examples: Iterable[Example]) -> list[str]:
    return sorted(
        {e.label for e in examples}, key=lambda label: (get_natural_sort_key(label), label)
    )


def read_features(
    context: TrainingContext,
    data: ExampleSet,
    extractor: FeatureExtractor | None,
    views: Sequence[View] = (CENTRE,),
) -> ExampleFeatures:
    """The mean of the `views` of each example. Without an `extractor`, of its pixels."""

    def read(example: Example) -> tuple[Example, ClipFeatures, float]:
        video = example.open()
        if extractor:
            features = extractor.extract_clip(video, context.cache, views)
        else:
            frames = read_thumbnail_features(video)
            features = {"": Features(frames[0], frames, frames[:0], 0)}
        video.require_intact()
        return example, features, video.end - video.start

    rows = context.read_all(data.path, data.examples, read)
    examples, features, seconds = zip(*rows, strict=True)
    clips = {name: np.stack([each[name].clip for each in features]) for name in features[0]}
    main = next(iter(clips))
    frames = np.stack([each[main].frames for each in features])
    return ExampleFeatures(list(examples), clips[main], frames, seconds, clips)


def read_thumbnail_features(video: VideoSource) -> Floats:
    """Four frames of 16 x 16 pixels, to detect duplicates and shared backgrounds."""
    pixels = ClipSampler(4, 16).read_centre_view(video).reshape(4, -1).astype(np.float32)
    return np.asarray(pixels - pixels.mean(1, keepdims=True))
