"""Loading and validation of labelled videos as splitter input sequences."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import safetensors.numpy

from actline.errors import InputError
from actline.models.config import LevelConfig
from actline.models.feature_groups import Floats
from actline.results import Level
from actline.tasks.splitter.annotations import BoundaryData, BoundaryLabels
from actline.tasks.splitter.detector import detect_boundaries, embed_shots, get_shot_spans
from actline.tasks.splitter.metrics import Interval
from actline.tasks.splitter.predict import Boundary, Splitter
from actline.tasks.splitter.sampling import FrameSampler
from actline.tasks.splitter.scenes import similarity_rows
from actline.training.context import TrainingContext
from actline.training.disk_array import DiskArray
from actline.training.examples import END_TOLERANCE_SECONDS
from actline.video.inputs import open_video
from actline.video.source import VideoSource
from actline.video.stills import Stills
from actline.video.stream import TIME_TOLERANCE, ReadOptions


@dataclass(frozen=True)
class LabelledSequence:
    """Model input and targets for one item. Times are in seconds, or shot indices for scenes."""

    item: BoundaryLabels
    samples: DiskArray
    times: Floats
    duration: float
    raters: list[list[Interval]]
    contrast: Floats | None = None
    frame_seconds: float = 1.0
    cuts: list[Boundary] | None = None  # set if each shot was sampled separately, for events

    def __len__(self) -> int:
        return len(self.times)

    def get_boundaries(self) -> Floats:
        """Return the trusted rater's boundaries as first and last sample positions [K, 2]."""
        targets = np.reshape(self.raters[self.item.trusted_rater], (-1, 2))
        return np.asarray(np.interp(targets, self.times, np.arange(len(self))))


@dataclass(frozen=True)
class SequenceReader:
    level: Level
    config: LevelConfig
    context: TrainingContext
    shots: Splitter | None = None  # the shot splitter, if the level requires cuts

    def read_all(self, data: BoundaryData) -> list[LabelledSequence]:
        return self.context.read_all(data.path, data.items, self._read_item, shared=False)

    def _read_item(self, item: BoundaryLabels) -> LabelledSequence:
        if item.media is None:
            raise InputError(item.name, "no matching video was found under the labels' directory")
        if item.unit == "shots":
            return self._read_shot_data(item, item.media)
        video = open_video(item.media, ReadOptions(*item.span or ()))
        raters = [_to_seconds(item, targets, video) for targets in item.raters]
        read = self._read_scenes if self.level == "scene" else self._read_frames
        sequence = read(item, video, raters)
        video.require_intact()
        return sequence

    def _read_frames(
        self, item: BoundaryLabels, video: VideoSource, raters: list[list[Interval]]
    ) -> LabelledSequence:
        cuts = detect_boundaries(video, self.shots, self.context.cache) if self.shots else None
        sampler = FrameSampler(
            video, self.config, get_shot_spans(cuts, video.start, video.end) if cuts else ()
        )
        samples, duration = DiskArray.write(self.context.scratch, sampler), video.end - video.start
        times, contrast = np.array(sampler.times) - video.start, np.array(sampler.contrast)
        cuts = cuts and [cut._replace(time=cut.time - video.start) for cut in cuts]
        return LabelledSequence(
            item, samples, times, duration, raters, contrast, duration / len(video.span), cuts
        )

    def _read_scenes(
        self, item: BoundaryLabels, video: VideoSource, raters: list[list[Interval]]
    ) -> LabelledSequence:
        """Detect the video's shots and snap each label to the nearest shot start."""
        device, cache = self.context.device, self.context.cache
        cuts = detect_boundaries(video, Splitter.load(None, "shot", device), cache)
        shots = get_shot_spans(cuts, video.start, video.end)
        starts = np.array(shots)[:, 0]
        nearest = [
            {float(np.abs(starts - video.start - (a + b) / 2).argmin()) for a, b in targets}
            for targets in raters
        ]
        frames = np.append(video.get_frame_indices_at(starts), video.span.stop)
        item = replace(
            item,
            raters=[[(n, n) for n in sorted(indices - {0})] for indices in nearest],
            shots=np.column_stack([frames[:-1], frames[1:] - 1]),
        )
        return self._build_sequence(item, embed_shots(video, shots, device, cache))

    def _read_shot_data(self, item: BoundaryLabels, media: Path) -> LabelledSequence:
        if item.shots is None or not len(item.shots):
            raise InputError(
                media, "requires the arrays features [S, D], shots [S, 2] and scene_ends [S]"
            )
        if media.is_file():
            return self._build_sequence(item, safetensors.numpy.load_file(media)["features"])
        # MovieNet provides three key frames per shot; read them as one second of video.
        files = [
            media / f"shot_{s:04}_img_{i}.jpg" for s in range(len(item.shots)) for i in range(3)
        ]
        if missing := next((file for file in files if not file.exists()), None):
            raise InputError(missing, "is missing")
        video = Stills(media, files, ReadOptions(fps=3))
        embeddings = embed_shots(
            video,
            list(pairwise(range(len(item.shots) + 1))),
            self.context.device,
            self.context.cache,
        )
        video.require_intact()
        return self._build_sequence(item, embeddings)

    def _build_sequence(self, item: BoundaryLabels, embeddings: Floats) -> LabelledSequence:
        assert item.shots is not None
        if not np.isfinite(embeddings).all():
            raise InputError(item.name, "has NaN or infinite values in `features`")
        rows = similarity_rows(embeddings, np.diff(item.shots)[:, 0] + 1.0)
        samples = DiskArray.write(self.context.scratch, [rows])
        return LabelledSequence(
            item, samples, np.arange(len(rows), dtype=float), len(rows), item.raters
        )


def _to_seconds(
    item: BoundaryLabels, labels: Sequence[Interval], video: VideoSource
) -> list[Interval]:
    duration = video.end - video.start
    limit = video.frame_count if item.unit == "frames" else duration + END_TOLERANCE_SECONDS
    for first, last in labels:
        if not 0 <= first <= (first + last) / 2 <= limit:
            raise InputError(
                item.name,
                f"has a boundary at {last:g} {item.unit}, "
                f"but its duration is {duration:.2f} s ({video.frame_count} frames)",
            )
    if item.unit == "frames":
        labels = [video.edges[np.minimum(ends, video.frame_count).astype(int)] for ends in labels]
    # The start and end of the video are not boundaries.
    return [
        (float(a), float(b))
        for a, b in labels
        if b > TIME_TOLERANCE and a < duration - TIME_TOLERANCE
    ]
