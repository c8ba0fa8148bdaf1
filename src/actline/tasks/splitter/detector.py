"""Finding shots, events and scenes in a video."""

import json
import math
import os
from bisect import bisect, bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from actline.errors import UsageError
from actline.files import PathLike
from actline.models.feature_groups import Floats
from actline.results import Level
from actline.runtime.cache import ArrayCache
from actline.runtime.devices import DeviceConfig
from actline.runtime.model_directory import BUILT_IN
from actline.tasks.splitter.peaks import DECODER_VERSION, MAX_BLANK_SECONDS
from actline.tasks.splitter.predict import Boundary, Splitter
from actline.tasks.splitter.sampling import MAX_SAMPLE_RATE, FrameSampler
from actline.tasks.splitter.scenes import similarity_rows
from actline.video.source import VideoSource
from actline.video.stream import FRAME_BATCH_SIZE, FrameStream, Span

CUT_SECONDS = 1.0  # An event within this distance of a cut duplicates the cut.
_CONTEXT_WINDOWS = 2  # windows on each side whose proposals and peaks can affect a boundary
STREAMING_CHUNK_SIZE = 128  # samples; small chunks lower the latency and the buffer size
_BOUNDARY_CACHE = ArrayCache("boundaries")


class SettledBoundaries(NamedTuple):
    """A batch of final boundaries. No later batch has a boundary before `until`."""

    boundaries: list[Boundary]
    until: float = math.inf


def stream_boundaries(
    video: FrameStream, splitter: Splitter, cache: bool, spans: Sequence[Span] = ()
) -> Iterator[SettledBoundaries]:
    """Yield boundaries as `video` is read. `spans` restricts a model that has a sample rate."""
    identity = video.low_res_identity if cache else None
    model = splitter.key, splitter.encoder_spec.chunk, DECODER_VERSION
    key = model, identity, video.region, video.span, spans
    if identity is not None and (entry := _BOUNDARY_CACHE.get(key)):
        for records, until in json.loads(entry["steps"].item()):
            yield SettledBoundaries([Boundary(*fields) for fields in records], until)
        return
    batches = []
    for batch in _iter_settled_boundaries(FrameSampler(video, splitter.config, spans), splitter):
        batches.append(batch)
        yield batch
    if identity is not None and not video.damage:
        _BOUNDARY_CACHE.put(key, {"steps": np.array(json.dumps(batches).encode())})


def compute_boundary_lag(
    video: FrameStream, splitter: Splitter, chunk_count: int
) -> tuple[float, int]:
    """Return the look-ahead of `stream_boundaries` for `chunk_count` chunks: seconds, frames."""
    spec, context = splitter.encoder_spec, _CONTEXT_WINDOWS * splitter.config.window
    sample_count = context + spec.margin + FRAME_BATCH_SIZE + chunk_count * spec.chunk + 2
    return MAX_BLANK_SECONDS + 1, sample_count * math.ceil(video.rate / MAX_SAMPLE_RATE)


def _iter_settled_boundaries(
    sampler: FrameSampler, splitter: Splitter
) -> Iterator[SettledBoundaries]:
    """Decode boundaries from a sliding buffer of samples, with the same result as offline."""
    window, feature_count = splitter.config.window, splitter.encoder_spec.features
    features, scores = np.zeros((0, feature_count), np.float32), np.zeros((0, 2), np.float32)
    first_index, settled_time = 0, -math.inf  # the first buffered sample; the last `until`

    def decode_until(until: float) -> SettledBoundaries:
        buffered = slice(first_index, first_index + len(scores))
        times, contrast = np.array(sampler.times[buffered]), np.array(sampler.contrast[buffered])
        boundaries = splitter.decode_boundaries(
            splitter.propose_boundaries([(features, scores)]), times, contrast
        )
        return SettledBoundaries([b for b in boundaries if settled_time <= b.time < until], until)

    def find_context_start(sample: int) -> int:
        time = sampler.times[max(sample - _CONTEXT_WINDOWS * window, 0)]
        return bisect_left(sampler.times, time - MAX_BLANK_SECONDS)

    for chunk_features, chunk_scores in splitter.score_samples(sampler):
        features = np.concatenate([features, chunk_features])
        scores = np.concatenate([scores, chunk_scores])
        stop_index = first_index + len(scores)
        final_index = find_context_start(stop_index - 1)
        if final_index and len(sampler.times) > stop_index:  # The last chunk is decoded below.
            yield decode_until(sampler.times[final_index])
            settled_time = sampler.times[final_index]
            drop_count = find_context_start(final_index) // window * window - first_index
            features, scores = features[drop_count:], scores[drop_count:]
            first_index += drop_count
    yield decode_until(math.inf)


def detect_boundaries(
    video: VideoSource, splitter: Splitter, cache: bool, spans: Sequence[Span] = ()
) -> list[Boundary]:
    return [
        boundary
        for batch in stream_boundaries(video, splitter, cache, spans)
        for boundary in batch.boundaries
    ]


def group_events_by_shot(
    events: Sequence[Boundary], shots: Sequence[Span]
) -> list[Sequence[Boundary]]:
    """Group `events` by shot, dropping those within `CUT_SECONDS` of a cut."""
    times = [event.time for event in events]
    return [
        events[bisect(times, start + CUT_SECONDS) : bisect(times, end - CUT_SECONDS)]
        for start, end in shots
    ]


def get_shot_spans(cuts: Sequence[Boundary], start: float, end: float) -> list[Span]:
    return list(pairwise([start, *(cut.time for cut in cuts), end]))


def embed_shots(
    video: VideoSource, shots: Sequence[Span], device: DeviceConfig, cache: bool
) -> Floats:
    """One vector for each shot: the mean of its frames' features, which describes the setting."""
    from actline.encoders.extractor import encode_spans
    from actline.encoders.registry import VIDEO_ENCODER

    features = encode_spans(VIDEO_ENCODER, device, video, shots, cache)
    return np.stack([each.frames.mean(0) for each in features])


@dataclass(frozen=True)
class Detector:
    """A splitter, with the shot splitter that its level may need. See `load_splitter`."""

    splitter: Splitter
    device: DeviceConfig
    shots: Splitter | None

    @property
    def key(self) -> object:
        """A cache key that changes with its models."""
        return (
            self.splitter.key,
            self.shots and self.shots.key,
            self.splitter.level == "scene" and self.device.key,
        )

    @property
    def is_streaming(self) -> bool:
        """Whether it finds its boundaries in one pass over every frame, as a pipe requires."""
        return self.splitter.level == "shot" and not self.splitter.config.rate

    def detect(self, video: VideoSource, cache: bool) -> list[Boundary]:
        """The boundaries of the splitter's level, in time order."""
        if self.shots is None:
            return detect_boundaries(video, self.splitter, cache)
        cuts = detect_boundaries(video, self.shots, cache)
        shots = get_shot_spans(cuts, video.start, video.end)
        if self.splitter.level == "event":
            return sorted(
                chain(
                    cuts,
                    *group_events_by_shot(
                        detect_boundaries(video, self.splitter, cache, shots), shots
                    ),
                )
            )
        if not cuts:
            return []
        starts, ends = np.array(shots).T
        rows = similarity_rows(embed_shots(video, shots, self.device, cache), ends - starts)
        scenes = self.splitter.decode_boundaries(
            self.splitter.compute_evidence([rows]), starts, None
        )
        transitions = {cut.time: cut.transition for cut in cuts}
        return [scene._replace(transition=transitions[scene.time]) for scene in scenes]


SplitterModel = PathLike | Detector


def load_splitter(
    model: SplitterModel | None = None, *, level: Level | None = None, device: str = "auto"
) -> Detector:
    """Load a splitter to reuse.

    Args:
        model: A model directory; by default the built-in model for `level`.
        level: "shot", "event" or "scene"; by default the model's first.
        device: "auto", "cpu", "cuda", "cuda:N", "mps" or "torch-cpu".

    Returns:
        What `split` takes as `model`, and `analyze` as `splitter`.
    """
    if isinstance(model, Detector):
        if level not in (None, model.splitter.level):
            raise UsageError(f"this splitter was loaded for {model.splitter.level}s, not {level}s")
        return model
    splitter = Splitter.load(model, level, device_config := DeviceConfig.from_options(device))
    # The built-in event model was trained on single shots. A user's model follows their labels.
    is_built_in = model is None or os.fspath(model) in BUILT_IN
    needs_shots = splitter.level == "scene" or (splitter.level == "event" and is_built_in)
    return Detector(
        splitter, device_config, Splitter.load(None, "shot", device_config) if needs_shots else None
    )
