"""Matcher inference without torch, and the recogniser that a matcher and its examples make."""

import hashlib
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from actline.encoders.extractor import ClipFeatures, EncoderInput, FeatureExtractor
from actline.encoders.registry import get_encoder
from actline.encoders.sampling import CENTRE
from actline.encoders.spec import EncoderSpec
from actline.models.feature_groups import Floats, l2_normalize
from actline.runtime.cache import hash_key
from actline.runtime.devices import DeviceConfig
from actline.runtime.engine import load_engine
from actline.runtime.model_directory import ModelDirectory
from actline.runtime.spec import Engine, Graph, Graphs
from actline.tasks.matcher.config import MatcherConfig
from actline.tasks.matcher.prototypes import Prototypes
from actline.tasks.prediction import ClassifierHead, Prediction, sum_by_class

_LOGITS_PER_COSINE = 60
_QUERY_BATCH_SIZE = 16


class SupportFeatures(NamedTuple):
    """The examples of a taught model."""

    clips: Floats  # [S, D]
    frames: Floats  # [S, F, D]
    classes: NDArray[np.int64]  # [S]


def _build_graphs(directory: ModelDirectory) -> Graphs:
    from actline.tasks.matcher.network import build_matcher_graphs

    return build_matcher_graphs(directory)


class Matcher:
    """The matcher in a matcher's directory, or in a taught model's."""

    def __init__(self, directory: ModelDirectory, device: DeviceConfig) -> None:
        self.directory = directory = directory.get_clip_classifier()
        self.config = MatcherConfig.from_directory(directory)
        self._device = device.float32
        self.weights = {
            n: a for n, a in directory.read_arrays("").items() if not n.startswith("known.")
        }
        # The revision excludes the examples, so that taught models share compiled graphs.
        checksums = sorted(
            (n, hashlib.sha256(a.tobytes()).hexdigest()) for n, a in self.weights.items()
        )
        self._model = replace(
            directory.build_spec(_build_graphs),
            name="matcher",
            title="the matcher",
            revision=hash_key((self.config, checksums)),
        )
        encoder = self.config.encoder
        self.extractor = (
            FeatureExtractor.from_encoders([encoder], device)
            if encoder
            else FeatureExtractor([EncoderInput(self._model, self.config.sampler)], self._device)
        )

    @cached_property
    def engine(self) -> Engine:
        return load_engine(self._model, self._device)

    def load_head(self) -> TaughtHead | None:
        """The recogniser that the directory's examples make, or None if it has no examples."""
        return TaughtHead(self) if self.directory.is_taught else None

    def build_extractor(self, extra_encoder: EncoderSpec) -> FeatureExtractor:
        """An extractor that also runs `extra_encoder` on the same frames."""
        extra_input = EncoderInput(extra_encoder.model, extra_encoder.sampler)
        return FeatureExtractor([self.extractor.main, extra_input], self.extractor.device)

    def describe(self, clips: Floats, frames: Floats) -> list[Floats]:
        """Each video's appearance and linear trend over time."""
        return self.engine.run(Graph.DESCRIBE, clips, frames)


class EmbeddedSupport:
    """Examples as tuples of frames, class by class."""

    def __init__(self, matcher: Matcher, examples: SupportFeatures) -> None:
        self._engine, self._classes = matcher.engine, examples.classes
        self._rows = [np.flatnonzero(self._classes == c) for c in range(self._classes.max() + 1)]
        self._tuples = [
            self._engine.run(Graph.EMBED, examples.clips[rows], examples.frames[rows])[0]
            for rows in self._rows
        ]

    def compare(self, clips: Floats, frames: Floats, query_rows: NDArray[np.int64]) -> Floats:
        """Each cue's logits [Q, C, U]. `query_rows` are their rows among the examples, or -1."""
        batches = []
        for start in range(0, len(query_rows), _QUERY_BATCH_SIZE):
            batch = slice(start, start + _QUERY_BATCH_SIZE)
            (queries,) = self._engine.run(Graph.EMBED, clips[batch], frames[batch])
            class_logits = [
                self._engine.run(
                    Graph.COMPARE, queries, tuples[None], rows != query_rows[batch, None, None]
                )[0]
                for rows, tuples in zip(self._rows, self._tuples, strict=True)
            ]
            batches.append(np.concatenate(class_logits, 1))
        return np.concatenate(batches)


class TaughtHead(ClassifierHead):
    """The recogniser that a matcher makes from the examples in its directory."""

    averages_features = True
    extra_encoder: EncoderSpec | None = None  # a second encoder, which `teach` was given
    prototypes: Prototypes | None = None  # on its features, unless leave-one-out rejected them

    def __init__(self, matcher: Matcher) -> None:
        self.matcher, self.extractor, directory = matcher, matcher.extractor, matcher.directory
        self.views = matcher.config.views
        with directory.parse_metadata("recognizer"):
            self.arrays = arrays = directory.read_arrays("known.")
            config = matcher.config
            clips, frames = (arrays[name].astype(np.float32) for name in ("clips", "frames"))
            self.examples = SupportFeatures(clips, frames, arrays["classes"])
            self.gains, self._thresholds = arrays["gains"], arrays["floors"]
            width, classes = config.features, range(len(directory.get_labels()))
            if (
                frames.shape != (len(arrays["classes"]), config.frames, width)
                or set(arrays["classes"].tolist()) != set(classes)
                or len(self.gains) != len(config.cue_names)
            ):
                raise ValueError("known.frames, known.classes or known.gains do not match options")
            if name := directory.metadata.get("extra_encoder"):
                self.extra_encoder, self.views = get_encoder(name), (CENTRE,)
                self._load_prototypes(self.extra_encoder)

    def _load_prototypes(self, encoder: EncoderSpec) -> None:
        self.matcher.directory.require_encoder(encoder.weights)
        prototypes = Prototypes(self.arrays["extra_weight"], self.arrays["extra_bias"])
        shape = prototypes.compute_logits(self.arrays["extra_clips"]).shape
        if shape != (len(self.examples.classes), len(self._thresholds)):
            raise ValueError(f"the logits of extra_clips have the shape {shape}")
        if prototypes.weight.any():
            self.prototypes, self.extractor = prototypes, self.matcher.build_extractor(encoder)

    @cached_property
    def _support(self) -> EmbeddedSupport:
        return EmbeddedSupport(self.matcher, self.examples)

    @cached_property
    def _references(self) -> tuple[Floats, Floats]:
        """Appearances [R, D], and the cosine to each from which a clip is known.

        An example can be far from its class's centroid, so each is also a reference of its own.
        """
        appearances, _ = self.matcher.describe(*self.examples[:2])
        centroids = l2_normalize(sum_by_class(appearances, self.examples.classes))
        example_threshold = (1 + self.matcher.config.class_threshold) / 2
        thresholds = np.append(self._thresholds, np.full(len(appearances), example_threshold))
        return np.concatenate([centroids, appearances]), thresholds

    def compute_logits(self, clips: Floats, frames: Floats, *extra_clips: Floats) -> Floats:
        """`extra_clips` is required if the head has `prototypes`."""
        cues = self._support.compare(clips, frames, np.full(len(clips), -1))
        logits: Floats = cues @ self.gains
        return logits + self.prototypes.compute_logits(*extra_clips) if self.prototypes else logits

    def predict(self, features: ClipFeatures) -> Prediction:
        (clip, frames, *_), *extras = (features[name] for name in self.extractor.inputs)
        (references, thresholds), query = self._references, (clip[None], frames[None])
        (logits,) = self.compute_logits(*query, *(extra.clip[None] for extra in extras))
        margins = references @ self.matcher.describe(*query)[0][0] - thresholds
        return Prediction(logits, float(_LOGITS_PER_COSINE * margins.max()))
