"""A trained scorer without torch."""

import math
from itertools import pairwise

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from actline.encoders.registry import get_encoder
from actline.errors import UsageError
from actline.models.config import ScorerConfig
from actline.models.feature_groups import Floats, l2_normalize
from actline.results import Moment, Score
from actline.runtime.devices import DeviceConfig
from actline.runtime.engine import load_engine
from actline.runtime.model_directory import ModelDirectory
from actline.runtime.spec import Engine, Graph, Graphs
from actline.tasks.scorer.config import get_scorer_sampler, read_scorer_config
from actline.tasks.scorer.features import (
    ALIGNMENT_WIDTH,
    StageFeatures,
    extract_clip_features,
    pool_stages,
    trim_blank_frames,
)
from actline.tasks.scorer.patches import FILTER_COUNT, PATCH_WIDTH
from actline.tasks.scorer.scale import TOTAL, Calibration, ScoreScale
from actline.video.render import Pixels
from actline.video.source import VideoSource


def get_i3d_frame_indices(
    video: VideoSource, config: ScorerConfig, rng: Generator | None = None
) -> NDArray[np.int64]:
    """I3D's frame indices [S, T], clamped to the last. With `rng`, each is jittered."""
    count, total = config.frames, len(video.span)
    positions = np.linspace(0, total - 1, count) + 1e-6
    if rng:
        positions = (np.arange(count) + rng.random(count)) * total / count
    last = max(0, count - config.clip_frames)
    starts = np.array(config.starts or np.linspace(0, last, config.clips).round(), int)
    indices = np.minimum(starts[:, None] + np.arange(config.clip_frames), count - 1)
    return np.asarray(video.span.start + positions.astype(int)[indices])


def read_i3d_clips(
    video: VideoSource, config: ScorerConfig, rng: Generator | None = None
) -> Pixels:
    """[S, T, H, W, 3]"""
    sampler = get_scorer_sampler(config)
    return sampler.read_pixels(
        video, get_i3d_frame_indices(video, config, rng), sampler.get_region(video)
    )


def compute_mean_appearance(features: Floats, config: ScorerConfig) -> Floats:
    """[..., S, C] -> one direction for each video, by which strange video is told."""
    width = None if config.backbone == "i3d" else get_encoder(config.backbone).width
    return np.asarray(l2_normalize(features[..., :width].mean(-2)))


def _build_graphs(directory: ModelDirectory) -> Graphs:
    from actline.tasks.scorer.network import build_scorer_graphs

    return build_scorer_graphs(directory)


class Scorer:
    """A loaded scorer."""

    def __init__(self, directory: ModelDirectory, device: DeviceConfig) -> None:
        self.directory = directory
        self._device = device
        self.config = config = read_scorer_config(directory)
        with directory.parse_metadata("scorer") as metadata:
            self.scale = ScoreScale.from_dict(metadata["scale"])
            self.calibration = Calibration(**metadata["calibration"])
            uniform = np.ones((config.parts, config.bins or 0)) / self.scale.bins
            test_score = self.scale.compute_score(self.calibration.decode_positions(uniform), 1.0)
            test_score += self.calibration.compute_half_widths(
                self.scale.compute_spread(uniform, 1.0)
            )
            if (
                not np.isfinite(test_score)
                or (len(self.scale.names), self.scale.bins) != uniform.shape
            ):
                raise ValueError("scale does not match options.parts and options.bins")
            known = directory.read_arrays("known.")
            # The bounds within which a video resembles the training videos.
            self._appearances, self._min_cosine = known["looks"], known["floor"].item()
            self._min_duration, self._max_duration = known["seconds"].reshape(2)
            self._filters = self._template = None
            if config.stages:
                self._filters = known["filters"].reshape(PATCH_WIDTH + 1, FILTER_COUNT)
            if config.stages and config.align:
                self._template = known["template"].reshape(config.clips, ALIGNMENT_WIDTH)

    @property
    def engine(self) -> Engine:
        return load_engine(self.directory.build_spec(_build_graphs), self._device.float32)

    @property
    def needs_difficulty(self) -> bool:
        return self.scale.rule.difficulty != "unused"

    def check_difficulty(self, difficulty: float | None) -> None:
        if self.needs_difficulty and difficulty is None:
            raise UsageError(
                f"{self.directory.path} learned scores that depend on a difficulty; "
                "give --difficulty"
            )
        if difficulty is not None and not self.needs_difficulty:
            raise UsageError(
                f"{self.directory.path} learned scores that no difficulty enters; leave it out"
            )
        if difficulty is not None and not 0 <= difficulty < math.inf:
            raise UsageError(f"difficulty must be 0 or more, not {difficulty}")

    def extract_features(self, video: VideoSource, cache: bool) -> StageFeatures:
        """The frozen features of all of `video`. Blank frames are not trimmed."""
        clips = extract_clip_features(video, self.config, self._filters, self._device, cache)
        return pool_stages(clips, self._template)

    def score(self, video: VideoSource, difficulty: float | None, cache: bool) -> Score:
        """Grade all of `video` as one attempt."""
        engine, video = self.engine, trim_blank_frames(video) if self.config.trim_blank else video
        clip_edges = np.linspace(0, 1, self.config.clips + 1)
        stage_edges: Floats = clip_edges
        if self.config.backbone == "i3d":
            features = np.stack(
                [engine.run(Graph.VIDEO, clip)[0] for clip in read_i3d_clips(video, self.config)]
            )
        else:
            stages = self.extract_features(video, cache)
            features, stage_edges = stages.joined, stages.edges
        (distributions,) = engine.run(Graph.HEAD, features)
        difficulty = difficulty or 0.0
        scale = self.scale
        positions = self.calibration.decode_positions(distributions[0])
        score = float(scale.compute_score(positions, difficulty))
        half_width = float(
            self.calibration.compute_half_widths(scale.compute_spread(distributions[0], difficulty))
        )
        # Removing one clip seldom changes the argmax, so moments use the expectation.
        full_score, *ablated_scores = scale.compute_score(
            distributions @ np.arange(scale.bins), difficulty
        )
        # Each stage's effect is divided among the equal clips that it overlaps.
        cumulative = np.cumulative_sum(full_score - np.array(ablated_scores), include_initial=True)
        effects = np.diff(np.interp(clip_edges, stage_edges, cumulative)).tolist()
        edges = np.linspace(video.start, video.end, len(effects) + 1).round(3).tolist()
        cosine = (self._appearances @ compute_mean_appearance(features, self.config)).max()
        is_in_range = self._min_duration <= video.end - video.start <= self._max_duration
        parts = dict(zip(scale.names, scale.from_bins(positions).round(4).tolist(), strict=True))
        return Score(
            video.name,
            round(score, 4),
            (round(score - half_width, 4), round(score + half_width, 4)),
            {name: value for name, value in parts.items() if name != TOTAL},
            known=bool(cosine >= self._min_cosine and is_in_range),
            moments=tuple(
                Moment(start, end, round(effect, 4))
                for (start, end), effect in zip(pairwise(edges), effects, strict=True)
            ),
            distributions=distributions[0],
        )
