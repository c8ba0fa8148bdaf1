"""Temporal Perceiver inference over a video of any length in bounded memory."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from actline.files import PathLike
from actline.models.config import COHERENCE_ENCODERS, CoherenceEncoderSpec, LevelConfig
from actline.models.feature_groups import Floats
from actline.results import Level, Transition
from actline.runtime.devices import DeviceConfig
from actline.runtime.engine import load_lazy_engine
from actline.runtime.model_directory import ModelDirectory
from actline.runtime.spec import Engine, Graph, Graphs, ModelSpec
from actline.tasks.splitter.config import check_level, read_splitter_config, select_level
from actline.tasks.splitter.peaks import (
    BoundaryEvidence,
    Peak,
    find_candidate_peaks,
    locate_proposals,
    merge_blended_frames,
    merge_fades,
)

Samples = NDArray[Any]


class Boundary(NamedTuple):
    time: float
    transition: Transition | None
    confidence: float


def iter_padded_chunks(
    batches: Iterable[Samples], size: int, margin: int
) -> Iterator[tuple[Samples, slice]]:
    """Regroup `batches` into chunks of `size` samples with `margin` samples of context per side.

    Yields each chunk with its context, and the slice that excludes the context.
    """
    buffer: list[Samples] = []
    buffered_count = context_size = 0
    for batch in batches:
        buffer.append(batch)
        buffered_count += len(batch)
        while buffered_count - context_size >= size + margin:
            samples = buffer[0] if len(buffer) == 1 else np.concatenate(buffer)
            yield samples[: context_size + size + margin], slice(context_size, context_size + size)
            consumed = max(context_size + size - margin, 0)
            buffer, buffered_count = [samples[consumed:]], buffered_count - consumed
            context_size += size - consumed
    if buffered_count > context_size:
        yield np.concatenate(buffer), slice(context_size, None)


def _build_graphs(level: Level, directory: ModelDirectory) -> Graphs:
    from actline.tasks.splitter.network import build_level_graphs, load_splitter_network

    return build_level_graphs(load_splitter_network(directory), level)


def build_splitter_spec(directory: ModelDirectory, level: Level) -> ModelSpec:
    spec = directory.build_spec(partial(_build_graphs, level))
    return replace(spec, title=f"the {level} splitter", revision=(spec.revision, level))


@dataclass(frozen=True)
class Splitter:
    """One level of a splitter model."""

    engine: Engine
    level: Level
    config: LevelConfig
    key: str = ""  # cache key; changes whenever the outputs can
    max_chunk: int = sys.maxsize  # Smaller chunks lower the latency but recompute more context.

    @property
    def encoder_spec(self) -> CoherenceEncoderSpec:
        spec = COHERENCE_ENCODERS[self.config.encoder]
        return spec._replace(chunk=min(spec.chunk, self.max_chunk))

    @classmethod
    def load(cls, model: PathLike | None, level: Level | None, device: DeviceConfig) -> Self:
        """Load the model directory `model`, or the built-in model for `level` if it is None."""
        check_level(level)
        directory = ModelDirectory.open(f"perceiver-{level or 'shot'}" if model is None else model)
        level = select_level(directory, level)
        config = read_splitter_config(directory)[1][level]
        spec = build_splitter_spec(directory, level)
        # The small encoders get one thread, which leaves the other cores to the video decoders.
        engine = load_lazy_engine(spec, device.float32, None if config.encoder == "resnet50" else 1)
        if model is not None:  # Report an invalid model directory before reading any input.
            engine.compile()
        return cls(engine, level, config, spec.get_cache_key(device.float32))

    def score_samples(self, batches: Iterable[Samples]) -> Iterator[tuple[Floats, Floats]]:
        """Run the first stage and yield the features and scores of each chunk."""
        self.engine.preload()  # The graphs load while frames are decoded.
        for samples, interior in iter_padded_chunks(
            batches, self.encoder_spec.chunk, self.encoder_spec.margin
        ):
            features, scores = self.engine.run(Graph.SCORES, np.ascontiguousarray(samples))
            yield features[interior], scores[interior]

    def compute_evidence(self, batches: Iterable[Samples]) -> BoundaryEvidence:
        return self.propose_boundaries(self.score_samples(batches))

    def propose_boundaries(self, chunks: Iterable[tuple[Floats, Floats]]) -> BoundaryEvidence:
        """Run the second stage over a stream of (features, scores) chunks."""
        window = self.config.window
        buffer = np.zeros((0, self.encoder_spec.features), np.float32)
        scores, proposals, pending_count = [], [], 0
        for features, chunk_scores in chunks:
            scores.append(chunk_scores)
            buffer = np.concatenate([buffer, features])
            pending_count += len(features)
            if ready := pending_count // window * window:
                proposals.append(self._propose_windows(buffer[-pending_count:][:ready], ready))
            buffer, pending_count = buffer[-window:], pending_count - ready
        if pending_count:
            padded = np.pad(buffer, ((0, window - len(buffer)), (0, 0)))
            proposals.append(self._propose_windows(padded, len(buffer)))
        confidences, positions = (np.concatenate(part) for part in zip(*proposals, strict=True))
        all_scores = np.concatenate(scores)
        offsets = np.arange(0, len(all_scores), window)[:, None]
        positions, keep_mask = locate_proposals(positions, offsets, len(all_scores), window)
        return BoundaryEvidence(all_scores, positions[keep_mask], confidences[keep_mask])

    def _propose_windows(self, features: Floats, valid_count: int) -> list[Floats]:
        valid = (np.arange(len(features)) < valid_count).reshape(-1, self.config.window)
        return self.engine.run(Graph.PROPOSALS, features.reshape(*valid.shape, -1), valid)

    def decode_boundaries(
        self, evidence: BoundaryEvidence, times: Floats, contrast: Floats | None
    ) -> list[Boundary]:
        """Decode `evidence`. `contrast`, the per-frame pixel standard deviation, detects fades."""
        peaks = find_candidate_peaks(evidence, self.config)
        return select_boundaries(peaks, self.level, self.config, times, contrast)


def select_boundaries(
    peaks: list[Peak], level: Level, config: LevelConfig, times: Floats, contrast: Floats | None
) -> list[Boundary]:
    peaks = [peak for peak in peaks if peak.get_confidence(config.blend) >= config.threshold]
    if level == "shot" and contrast is not None:
        peaks = merge_fades(merge_blended_frames(peaks, times), times, contrast)
    types: tuple[Transition | None, ...] = ("cut", "gradual") if level == "shot" else (None, None)
    return [
        Boundary(float(times[p.position]), types[p.gradual], p.get_confidence(config.blend))
        for p in peaks
    ]
