"""The frozen features of an attempt: encoders' embeddings, motion statistics and patch features."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from actline.encoders.dense_motion import FLOW_WIDTH, extract_dense_features
from actline.encoders.extractor import EncoderInput, FeatureExtractor
from actline.encoders.frames import MIN_CONTRAST, compute_contrast
from actline.encoders.motion import motion_features
from actline.models.config import ScorerConfig
from actline.models.feature_groups import Array, Floats
from actline.runtime.devices import DeviceConfig
from actline.tasks.scorer.alignment import compute_overlap_weights, find_stage_edges
from actline.tasks.scorer.config import get_scorer_encoders, get_scorer_sampler
from actline.tasks.scorer.patches import CHANNEL_COUNT, GRID_SIZE, extract_patch_features
from actline.video.source import VideoSource

ALIGNMENT_WIDTH = GRID_SIZE * CHANNEL_COUNT
_SAMPLES_PER_CLIP = 4  # of patch features
_BLANK_TEST_SIZE = 160, 120


class ClipFeatures(NamedTuple):
    """The features of S equal clips, before alignment."""

    encoded: Floats  # [S, C], by pretrained encoders
    motion: Floats  # [S, C]
    patches: Floats | None  # [T, cells, channels]; None unless `config.stages`


class StageFeatures(NamedTuple):
    """The features of S stages. Without `config.stages`, these are the equal clips."""

    encoded: Floats  # [S, C]
    cues: Floats  # [S, C]: all other features
    edges: Floats  # [S + 1], from 0 to 1

    @property
    def joined(self) -> Floats:
        """[S, the sum of `get_feature_widths`]"""
        return np.hstack([self.encoded, self.cues])

    @property
    def alignment(self) -> Floats:
        """[S, S]: the weight of each of the equal clips in each stage."""
        return compute_overlap_weights(self.edges, len(self.cues))


def trim_blank_frames(video: VideoSource) -> VideoSource:
    """Return `video` without its leading and trailing blank frames, unless all are blank."""

    def find_first_visible(indices: range) -> int | None:
        start = 0
        while batch := sorted(indices[start : 8 * start + 1]):  # Usually one frame is enough.
            batches = video.iter_low_res_batches(*_BLANK_TEST_SIZE, video.edges[batch])
            frames = (frame for _, frames in batches for frame in frames)
            if visible := [
                index
                for index, frame in zip(batch, frames, strict=True)
                if compute_contrast(frame[None]) >= MIN_CONTRAST
            ]:
                return min(visible, key=indices.index)
            start += len(batch)
        return None

    if (first := find_first_visible(video.span)) is None:
        return video
    return video.get_subclip(range(first, (find_first_visible(video.span[::-1]) or first) + 1))


def get_encoded_positions(config: ScorerConfig) -> tuple[int, ...]:
    """Return the positions, among a clip's frames, that the backbone reads."""
    stride = config.frame_stride
    return tuple(range(stride // 2, get_scorer_sampler(config).frames, stride))


def pool_centre(tokens: Array) -> Array:
    """Average the central columns of square feature maps [S, P, C], where a subject usually is."""
    size = math.isqrt(tokens.shape[1])
    maps = tokens.reshape(len(tokens), size, size, -1)
    return maps[:, size // 7 : size - size // 7, 2 * size // 7 : size - 2 * size // 7].mean((1, 2))


def extract_clip_features(
    video: VideoSource,
    config: ScorerConfig,
    filters: Floats | None,
    device: DeviceConfig,
    cache: bool,
) -> ClipFeatures:
    """`filters` come from `fit_patch_filters`, and are None unless `config.stages`."""
    motion = [motion_features(video, config.clips, config.rate, cache)]
    if config.flow:
        flow = extract_dense_features(video, cache, config.rate)[:, :FLOW_WIDTH]
        parts = np.array_split(flow.repeat(math.ceil(config.clips / len(flow)), 0), config.clips)
        motion.append(np.stack([part.mean(0, np.float32) for part in parts]))
    spans = list(pairwise(np.linspace(video.start, video.end, config.clips + 1).tolist()))
    encoders = get_scorer_encoders(config)
    inputs = [EncoderInput(encoder.model, encoder.sampler) for encoder in encoders]
    if config.frame_stride > 1:
        inputs[0] = inputs[0]._replace(groups=(get_encoded_positions(config),))
    clips = list(FeatureExtractor(inputs, device).extract_spans(video, spans, cache))
    encoded: list[Floats] = [
        np.stack([c[encoder.name].clip for c in clips]) for encoder in encoders
    ]
    patches = None
    if filters is not None:
        encoded.append(pool_centre(np.stack([c[encoders[0].name].context for c in clips])))
        patches = extract_patch_features(video, filters, _SAMPLES_PER_CLIP * config.clips, cache)
    return ClipFeatures(np.hstack(encoded), np.hstack(motion), patches)


def build_alignment_sequences(patches: Sequence[Floats]) -> Floats:
    """Map N attempts' patch features to the sequences [N, T, D] by which they are aligned."""
    grids = np.reshape(patches, (len(patches), -1, GRID_SIZE, GRID_SIZE, CHANNEL_COUNT))
    # Averaging each row of cells makes the alignment tolerate horizontal shifts.
    row_means: Floats = grids.mean(3, np.float32)
    return np.sqrt(row_means).reshape(*grids.shape[:2], ALIGNMENT_WIDTH)


def pool_stages(features: ClipFeatures, template: Floats | None) -> StageFeatures:
    """Average `features` over the stages that match `template`, or else over equal stages."""
    encoded, motion, patches = features
    edges: Floats = np.linspace(0, 1, len(encoded) + 1)
    if patches is None:
        return StageFeatures(encoded, motion, edges)
    if template is not None:
        edges = find_stage_edges(build_alignment_sequences([patches])[0], template)
    weights = compute_overlap_weights(edges, len(encoded))
    grid = np.tensordot(compute_overlap_weights(edges, len(patches)), patches, 1)
    cues = weights @ motion, np.sqrt(grid.mean(1)), np.sqrt(grid).reshape(len(grid), -1)
    return StageFeatures(weights @ encoded, np.hstack(cues), edges)
