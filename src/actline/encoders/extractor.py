"""Encoders' features for clips of video, each computed once and cached."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched, chain
from typing import NamedTuple, Self

import numpy as np

from actline.encoders.frames import (
    MIN_CONTRAST,
    ClipFrames,
    DecodingPass,
    Framing,
    compute_contrast,
)
from actline.encoders.sampling import (
    CENTRE,
    ClipRequest,
    ClipSampler,
    View,
    merge_samplers,
    resize_frames,
    snap_to_keyframes,
    spread_positions,
)
from actline.encoders.spec import EncoderSpec
from actline.models.feature_groups import Floats
from actline.parallel import map_concurrently
from actline.progress import track_progress
from actline.runtime.cache import ArrayCache, Arrays, hash_key
from actline.runtime.devices import DeviceConfig
from actline.runtime.engine import load_engines
from actline.runtime.spec import Engine, Graph, ModelSpec
from actline.video.preview import encode_thumbnail
from actline.video.render import Region
from actline.video.source import VideoSource
from actline.video.stream import FrameStream, Span

_MAX_ASPECT_RATIO = 4  # A longer region is squeezed.
_WORKER_COUNT = 2  # One batch is decoded while another is encoded.
_FRAMING_VERSION = 3  # Increment when a change alters the frames or crops that a request gives.
_FEATURES = ArrayCache("features")


class Features(NamedTuple):
    """One encoder's output for T frames. A video encoder mixes them, even in `frames`."""

    clip: Floats  # [D]
    frames: Floats  # [T, D]
    context: Floats  # any third output: a summary of the patches, or a mask of the kept tokens
    contrast: float  # of its input


ClipFeatures = Mapping[str, Features]  # by the name of the encoder


def is_blank(features: ClipFeatures) -> bool:
    return all(each.contrast < MIN_CONTRAST for each in features.values())


def average_views(views: Sequence[ClipFeatures]) -> ClipFeatures:
    """The mean `clip` and `frames`, with the other fields of the middle view."""
    return {
        name: middle._replace(
            clip=np.mean([view[name].clip for view in views], 0),
            frames=np.mean([view[name].frames for view in views], 0),
        )
        for name, middle in views[len(views) // 2].items()
    }


class EncoderInput(NamedTuple):
    """A model, and what it reads of a clip."""

    model: ModelSpec
    sampler: ClipSampler
    framing: Framing = "region"
    # Positions among the request's frames. Each group is encoded and cached separately.
    groups: tuple[tuple[int, ...], ...] = ()


@dataclass
class Clip:
    """A request that is being encoded. `cache_key` is None if nothing may be cached."""

    frames: ClipFrames
    cache_key: str | None
    features: dict[str, Features] = field(default_factory=dict)
    groups: dict[tuple[str, tuple[int, ...]], Features] = field(default_factory=dict)

    def load(self, key: object) -> Arrays | None:
        return _FEATURES.get((self.cache_key, key)) if self.cache_key else None

    def store(self, key: object, arrays: Arrays) -> Arrays:
        # A cached entry would hide the damage from the next run.
        if self.cache_key and not self.frames.video.damage:
            _FEATURES.put((self.cache_key, key), arrays)
        return arrays

    def get_thumbnail(self) -> bytes:
        """The key frame as JPEG."""
        frames = self.frames
        if not (arrays := self.load(key := ("thumbnail", frames.video.region))):
            jpeg = encode_thumbnail(frames.video, frames.get_frame(frames.key_position))
            arrays = self.store(key, {"jpeg": np.frombuffer(jpeg, np.uint8)})
        return arrays["jpeg"].tobytes()


class FeatureExtractor:
    """Decodes, batches and caches for encoders that share frames. The first input is the main one.

    A model is loaded when one of its features is missing from the cache. With `prefers_keyframes`,
    a centre view takes frames that are cheap to decode instead of evenly spaced ones.
    """

    def __init__(
        self, inputs: Sequence[EncoderInput], device: DeviceConfig, prefers_keyframes: bool = False
    ) -> None:
        self._prefers_keyframes = prefers_keyframes
        self.inputs, self.device = {each.model.name: each for each in inputs}, device
        self.main = inputs[0]
        self.sampler = merge_samplers(*(each.sampler for each in inputs))
        self._crops_adaptively = self.main.framing != "region"

    @classmethod
    def from_encoders(cls, encoders: Sequence[EncoderSpec], device: DeviceConfig) -> Self:
        return cls([EncoderInput(encoder.model, encoder.sampler) for encoder in encoders], device)

    @cached_property
    def engines(self) -> dict[str, Engine]:
        """By name. The first use on a machine compiles them."""
        engines = load_engines([each.model for each in self.inputs.values()], self.device)
        return dict(zip(self.inputs, engines, strict=True))

    @cached_property
    def key(self) -> str:
        """Changes with whatever the features depend on."""
        inputs = [
            (each.model.get_cache_key(self.device), *each[1:]) for each in self.inputs.values()
        ]
        return hash_key((_FRAMING_VERSION, self._prefers_keyframes, inputs))

    def build_request(self, video: FrameStream, span: Span, view: View = CENTRE) -> ClipRequest:
        indices = self.sampler.get_frame_indices(video, span, view.phase)
        if self._prefers_keyframes and view == CENTRE:
            indices = snap_to_keyframes(video, span, indices)
        is_uncropped = self._crops_adaptively and view.place == CENTRE.place
        region = video.region if is_uncropped else self.sampler.get_region(video, view.place)
        return ClipRequest(span, region, tuple(indices[:: -1 if view.backwards else 1]))

    def get_image_size(self, region: Region) -> tuple[int, int]:
        """The width and the height at which `region` is rendered."""
        side, (_, _, *size) = self.sampler.side, region
        if not self._crops_adaptively:
            return side, side
        width, height = (round(side * min(n / min(size), _MAX_ASPECT_RATIO)) for n in size)
        return width, height

    def extract(
        self, video: VideoSource, requests: Sequence[ClipRequest], cache: bool
    ) -> Iterator[ClipFeatures]:
        """Every encoder's features for each of the `requests`, which are in time order."""
        return self.map_clips(self.encode_all, video, requests, cache)

    def extract_spans(
        self, video: VideoSource, spans: Sequence[Span], cache: bool
    ) -> Iterator[ClipFeatures]:
        """As `extract`, for the centre view of each span."""
        return self.extract(video, [self.build_request(video, span) for span in spans], cache)

    def extract_clip(
        self, video: VideoSource, cache: bool, views: Sequence[View] = (CENTRE,)
    ) -> ClipFeatures:
        """The mean features of the `views` of all of `video`, read as one clip."""
        requests = [self.build_request(video, (video.start, video.end), view) for view in views]
        return average_views(list(self.extract(video, requests, cache)))

    def map_clips[Output](
        self,
        function: Callable[[list[Clip]], list[Output]],
        video: VideoSource,
        requests: Sequence[ClipRequest],
        cache: bool,
        view_count: int = 1,
    ) -> Iterator[Output]:
        """Apply `function` to batches of clips, each a multiple of `view_count`, and concatenate.

        Only what `function` encodes is decoded, so it can stop early.
        """
        if not requests:
            return
        square = self.sampler.side, self.sampler.side  # for moving regions, whose shapes differ
        sizes = [
            square if isinstance(request.region, list) else self.get_image_size(request.region)
            for request in requests[:view_count]
        ]
        passes = {size: DecodingPass(video, requests, size) for size in set(sizes)}
        identity = video.identity if cache else None
        video_key = None if identity is None else hash_key((_FRAMING_VERSION, identity))

        def process_batch(rows: tuple[int, ...]) -> list[Output]:
            clips = []
            for row in rows:
                frames = ClipFrames(passes[sizes[row % view_count]], row)
                key = video_key and hash_key((video_key, frames.request[1:], frames.size))
                clips.append(Clip(frames, key))
            outputs = function(clips)
            for decoding_pass in passes.values():
                for row in rows:
                    decoding_pass.release(row)
            return outputs

        batch_size = view_count * max(1, self.device.batch_size // view_count)
        batches = list(batched(range(len(requests)), batch_size, strict=False))
        results = map_concurrently(process_batch, batches, _WORKER_COUNT)
        yield from chain.from_iterable(
            track_progress(results, len(batches), f"Encoding {video.name}")
        )

    def encode_all(self, clips: Sequence[Clip]) -> list[ClipFeatures]:
        for name in self.inputs:
            self.encode(clips, name)
        return [clip.features for clip in clips]

    def encode(self, clips: Sequence[Clip], name: str, group_count: int | None = None) -> None:
        """Set `features[name]` of each clip, from the first `group_count` groups of its frames."""
        encoder_input = self.inputs[name]
        positions = spread_positions(self.sampler.frames, encoder_input.sampler.frames)
        groups = (encoder_input.groups or (tuple(positions),))[:group_count]
        for group in groups:
            self._encode_group([c for c in clips if (name, group) not in c.groups], name, group)
        for clip in clips:
            parts = [clip.groups[name, group] for group in groups]
            clip.features[name] = (
                self._merge_groups(name, groups, parts) if encoder_input.groups else parts[0]
            )

    def _encode_group(self, clips: Sequence[Clip], name: str, group: tuple[int, ...]) -> None:
        model, sampler, framing, _ = self.inputs[name]
        key = model.get_cache_key(self.device), framing, group
        stored = {row: arrays for row, clip in enumerate(clips) if (arrays := clip.load(key))}
        if missing := [row for row in range(len(clips)) if row not in stored]:
            (engine := self.engines[name]).preload()
            inputs = [
                resize_frames(clips[row].frames.get_pixels(group, framing), sampler.side)
                for row in missing
            ]
            # Half precision adds nothing to the error of int8 or bfloat16, and halves the cache.
            dtype = np.float32 if self.device.precision == "float32" else np.float16
            for row, pixels, outputs in zip(missing, inputs, engine.run_batch(inputs), strict=True):
                embedding, frames, *context = outputs
                arrays = {
                    "clip": embedding,
                    "frames": frames.astype(dtype),
                    "context": np.array(context[0] if context else (), dtype),
                    "contrast": np.array(compute_contrast(pixels)),
                }
                stored[row] = clips[row].store(key, arrays)
        for row, entry in stored.items():
            values = (entry[part].astype(np.float32) for part in Features._fields[:3])
            embedding, frames, summary = values
            features = Features(embedding, frames, summary, float(entry["contrast"]))
            clips[row].groups[name, group] = features

    def _merge_groups(
        self, name: str, groups: Sequence[tuple[int, ...]], parts: Sequence[Features]
    ) -> Features:
        """The frames that were read share the positions equally, in time order."""
        order = np.argsort(np.concatenate(groups))
        rows = order[spread_positions(len(order), self.sampler.frames)]
        frames = np.concatenate([part.frames for part in parts])[rows]
        weights = np.array([len(group) for group in groups], np.float32)
        context = np.average([part.context for part in parts], 0, weights)
        (embedding,) = self.engines[name].run(Graph.POOL, frames)
        return Features(embedding, frames, context, max(part.contrast for part in parts))


def encode_spans(
    encoder: EncoderSpec,
    device: DeviceConfig,
    video: VideoSource,
    spans: Sequence[Span],
    cache: bool,
) -> Iterator[Features]:
    """One encoder's features for the centre view of each of the ascending `spans`."""
    extractor = FeatureExtractor.from_encoders([encoder], device)
    return (features[encoder.name] for features in extractor.extract_spans(video, spans, cache))
