"""Finding the cuts, sets and repetitions of a video in one decoding pass."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from actline.files import ASSETS
from actline.models.feature_groups import Floats
from actline.models.repetition_config import FEATURE_WIDTHS, WINDOW_SIZE
from actline.runtime.cache import ArrayCache
from actline.runtime.devices import DeviceConfig
from actline.runtime.engine import load_lazy_engine
from actline.runtime.model_directory import ModelDirectory
from actline.runtime.spec import Engine, Graph, Graphs, GraphSpec, ModelSpec
from actline.tasks.repetitions.decode import decode_cycles, group_sets
from actline.tasks.repetitions.features import compute_motion_features, find_duplicates
from actline.tasks.splitter.predict import Boundary, Splitter, iter_padded_chunks
from actline.tasks.splitter.sampling import FrameSampler
from actline.video.render import Pixels
from actline.video.source import VideoSource

MODEL_DIRECTORY = ASSETS / "repetition"
_MARGIN = 384  # samples of context on each side of a window
CHUNK_SIZE = WINDOW_SIZE - 2 * _MARGIN
_CACHE = ArrayCache("repetitions")


class Repetition(NamedTuple):
    """`start` and `end` are in seconds, and `set` counts from 1."""

    start: float
    end: float
    set: int
    confidence: float


def _build_graphs(directory: ModelDirectory) -> Graphs:
    import torch

    from actline.models.layers import FunctionModule
    from actline.models.repetition_network import RepetitionNetwork
    from actline.runtime.state_dicts import load_network

    module = FunctionModule(RepetitionNetwork.forward, load_network(directory, RepetitionNetwork))
    return {Graph.SCORES: GraphSpec(module, (torch.zeros(1, WINDOW_SIZE, sum(FEATURE_WIDTHS)),))}


def build_counter_spec() -> ModelSpec:
    spec = ModelDirectory.open(MODEL_DIRECTORY).build_spec(_build_graphs)
    return replace(spec, title="the repetition counter")


@dataclass(frozen=True)
class RepetitionCounter:
    engine: Engine
    shot_splitter: Splitter
    key: tuple[str, str]  # cache key; changes whenever the outputs can

    @classmethod
    def load(cls, device: DeviceConfig) -> Self:
        spec, splitter = build_counter_spec(), Splitter.load(None, "shot", device)
        engine = load_lazy_engine(spec, device.float32, 1)
        return cls(engine, splitter, (spec.get_cache_key(device.float32), splitter.key))

    def detect(self, video: VideoSource, cache: bool) -> tuple[list[Boundary], list[Repetition]]:
        """Return the cuts, and the repetitions, of which none crosses a cut."""
        key = self.key, video.low_res_identity, video.region, video.span
        entry = _CACHE.get_or_compute(
            key, lambda: {"json": np.array(json.dumps(self._detect(video)).encode())}, video, cache
        )
        cuts, repetitions = json.loads(entry["json"].item())
        return [Boundary(*cut) for cut in cuts], [Repetition(*row) for row in repetitions]

    def _detect(self, video: VideoSource) -> tuple[list[Boundary], list[Repetition]]:
        cuts, times, features = self._read_video(video)
        return cuts, self.find_repetitions(times, features, cuts)

    def find_repetitions(
        self, times: NDArray[np.float64], features: NDArray[np.float16], cuts: Sequence[Boundary]
    ) -> list[Repetition]:
        """`times` holds the start of each row of `features` and, last, the end of the final one."""
        keep_mask = ~find_duplicates(features)
        times, features = times[np.append(keep_mask, True)], features[keep_mask]
        cut_indices = np.searchsorted(times, [cut.time for cut in cuts])
        features[cut_indices] = 0  # A cut is not motion.
        logits, repetitions, set_count = self._compute_logits(features), [], 0
        for first, stop in pairwise(np.unique([0, *cut_indices, len(features)])):
            cycles = decode_cycles(*(output[first:stop] for output in logits))
            for members in group_sets(cycles, times[first:]):
                set_count += 1
                repetitions += [
                    Repetition(times[first + start], times[first + end], set_count, confidence)
                    for start, end, confidence in members
                ]
        return repetitions

    def _read_video(
        self, video: VideoSource
    ) -> tuple[list[Boundary], NDArray[np.float64], NDArray[np.float16]]:
        """Return the cuts, the times of the samples and of the video's end, and the features."""
        splitter, buffer = self.shot_splitter, bytearray()
        sampler = FrameSampler(video, splitter.config)

        def iter_batches() -> Iterator[Pixels]:
            previous = None
            for batch in sampler:
                frames = np.concatenate([batch[:1] if previous is None else previous, batch])
                features = compute_motion_features(frames[..., 1].astype(np.float32))
                buffer.extend(features.astype(np.float16).tobytes())
                previous = batch[-1:]
                yield batch

        evidence = splitter.compute_evidence(iter_batches())
        times = np.array(sampler.times)
        cuts = splitter.decode_boundaries(evidence, times, np.array(sampler.contrast))
        features = np.frombuffer(buffer, np.float16).reshape(len(times), -1)
        return cuts, np.append(times, video.end), features

    def _compute_logits(self, features: NDArray[np.float16]) -> list[Floats]:
        """Return the fields of `RepetitionLogits`. Zero padding is a freeze, as in training."""
        chunks = []
        for chunk, interior in iter_padded_chunks([features], CHUNK_SIZE, _MARGIN):
            offset = (WINDOW_SIZE - len(chunk)) // 2
            window = np.zeros((1, WINDOW_SIZE, chunk.shape[1]), np.float32)
            window[0, offset : offset + len(chunk)] = chunk
            outputs = self.engine.run(Graph.SCORES, window)
            chunks.append([out[0, offset : offset + len(chunk)][interior] for out in outputs])
        return [np.concatenate(parts) for parts in zip(*chunks, strict=True)]
