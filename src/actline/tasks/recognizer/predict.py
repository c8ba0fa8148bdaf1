"""Any model that names actions, behind one interface."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from actline.encoders.extractor import Clip, is_blank
from actline.encoders.names import RECOGNIZER_CHOICES, UNTRAINED
from actline.encoders.registry import resolve_recognizer_encoder
from actline.encoders.sampling import View, build_view_grid, split_into_clips
from actline.encoders.spec import EncoderSpec
from actline.encoders.text import normalize_label
from actline.errors import UsageError
from actline.files import PathLike
from actline.results import Action, Recognition
from actline.runtime.devices import DeviceConfig
from actline.runtime.hub import is_hub_id
from actline.runtime.model_directory import ModelDirectory
from actline.tasks.labels import Labels, load_default_labels, load_kinetics_labels, read_labels
from actline.tasks.prediction import DEFAULT_THRESHOLD, ClassifierHead, KeyFrame, Prediction
from actline.tasks.recognizer.tags import Tagger
from actline.tasks.recognizer.zero_shot import ZeroShotHead, get_default_encoder, open_default_model
from actline.video.inputs import is_path
from actline.video.source import VideoSource
from actline.video.stream import FrameStream, Span

MAX_CLIP_SECONDS = 12.5  # Kinetics clips, which the default model learned from, last 10 to 12 s.
_BLANK_PRESENCE = -7.0


@dataclass(frozen=True)
class Recognizer:
    """A model with its labels. Load it once with `load_model` and pass it as `model`."""

    source: ModelDirectory | EncoderSpec
    device: DeviceConfig
    custom_labels: tuple[str, ...] = ()
    custom_views: Sequence[View] = ()
    custom_threshold: float | None = None

    @property
    def is_zero_shot(self) -> bool:
        """Whether it reads its labels as text, and so takes any."""
        if isinstance(self.source, EncoderSpec):
            return self.source.text is not None
        return self.source is open_default_model()

    @cached_property
    def labels(self) -> tuple[str, ...]:
        if self.custom_labels:
            return self.custom_labels
        if isinstance(self.source, EncoderSpec):
            return self.source.labels or tuple(load_kinetics_labels())
        return tuple(load_default_labels()) if self.is_zero_shot else self.source.get_labels()

    @cached_property
    def heads(self) -> dict[str, ClassifierHead]:
        """For a "clip", a "still", and a "shot" of a longer video."""
        cascades = {"clip": "clip", "still": "image", "shot": "shot"}
        if isinstance(self.source, EncoderSpec) and self.source.is_built_in:
            role = "image" if self.source == get_default_encoder("image") else "video"
            cascades = dict.fromkeys(cascades, role)
        elif self.source is not open_default_model():
            return dict.fromkeys(cascades, self._open_single_head())
        is_exhaustive = bool(self.custom_views) or self.device.precision == "float32"
        # A shot's frames have been decoded already, in the search for cuts.
        return {
            kind: ZeroShotHead(
                cascade, self.labels, self.device, is_exhaustive, prefers_keyframes=kind == "clip"
            )
            for kind, cascade in cascades.items()
        }

    def _open_single_head(self) -> ClassifierHead:
        from actline.tasks.matcher.predict import Matcher, TaughtHead
        from actline.tasks.recognizer.heads import CheckpointHead, LabelSubsetHead, TrainedHead

        head: ClassifierHead
        if isinstance(source := self.source, EncoderSpec):
            head, own_labels = CheckpointHead(source, self.labels, self.device), source.labels
        elif source.get_clip_classifier().is_taught:
            head, own_labels = TaughtHead(Matcher(source, self.device)), source.get_labels()
        else:
            head, own_labels = TrainedHead(source, self.device), source.get_labels()
        if self.is_zero_shot or not self.custom_labels:
            return head
        rows = {normalize_label(label): row for row, label in enumerate(own_labels)}
        if unknown := [label for label in self.labels if normalize_label(label) not in rows]:
            raise UsageError(f"{source.name} was not trained on the label {unknown[0]!r}")
        return LabelSubsetHead(head, [rows[normalize_label(label)] for label in self.labels])

    @cached_property
    def max_seconds(self) -> float:
        """The duration of the longest clip that it reads as one."""
        if isinstance(self.source, EncoderSpec):
            return MAX_CLIP_SECONDS
        with self.source.get_clip_classifier().parse_metadata("recognizer") as metadata:
            return float(max(MAX_CLIP_SECONDS, 1.25 * metadata.get("longest_example", 0)))

    @property
    def key(self) -> object:
        """Changes with whatever its answers depend on."""
        directory = self.source if isinstance(self.source, ModelDirectory) else open_default_model()
        extractors = [head.extractor.key for head in self.heads.values()]
        return directory.revision, extractors, self.labels, self.custom_views, self.custom_threshold

    def get_head(self, video: FrameStream) -> ClassifierHead:
        return self.heads["still" if video.is_still else "clip"]

    def get_model_name(self, video: FrameStream) -> str:
        """Whose weights name the actions."""
        if isinstance(head := self.get_head(video), ZeroShotHead):
            return " and ".join(encoder.weights.repository for encoder in head.encoders.values())
        source = self.source
        return source.weights.repository if isinstance(source, EncoderSpec) else source.name

    def recognize(self, video: VideoSource, top: int, cache: bool) -> Recognition:
        """One answer for all of `video`, which is read in several windows if it is long."""
        head, spans = self.get_head(video), split_into_clips(video, self.max_seconds)
        views = self.custom_views or head.views
        requests = [head.extractor.build_request(video, s, view) for s in spans for view in views]
        predictions = head.extractor.map_clips(
            lambda clips: self.predict_clips(head, clips, len(views)),
            video,
            requests,
            cache,
            len(views),
        )
        prediction = Prediction.average_probabilities(list(predictions))
        return Recognition(video.name, **self.get_result_fields(prediction, top))

    def describe_spans(
        self, head: ClassifierHead, video: VideoSource, spans: Sequence[Span], cache: bool
    ) -> Iterator[tuple[Prediction, KeyFrame]]:
        """A prediction and a key frame for each of the ascending `spans`."""
        extractor, views = head.extractor, self.custom_views or head.views
        encoder = self._tag_encoder or extractor.main.model.name

        def describe_clips(clips: list[Clip]) -> list[tuple[Prediction, KeyFrame]]:
            predictions = self.predict_clips(head, clips, len(views))
            middles = clips[len(views) // 2 :: len(views)]
            extractor.encode([clip for clip in middles if encoder not in clip.features], encoder)
            key_frames = (
                KeyFrame(clip.get_thumbnail(), clip.features[encoder].clip, is_blank(clip.features))
                for clip in middles
            )
            return list(zip(predictions, key_frames, strict=True))

        requests = [extractor.build_request(video, span, view) for span in spans for view in views]
        return extractor.map_clips(describe_clips, video, requests, cache, len(views))

    def predict_clips(
        self, head: ClassifierHead, clips: list[Clip], view_count: int
    ) -> list[Prediction]:
        threshold = DEFAULT_THRESHOLD if self.custom_threshold is None else self.custom_threshold
        predictions = head.predict_clips(clips, view_count)
        return [
            replace(
                each,
                presence=_BLANK_PRESENCE if is_blank(clip.features) else each.presence,
                threshold=threshold,
            )
            for each, clip in zip(predictions, clips[view_count // 2 :: view_count], strict=True)
        ]

    def get_result_fields(self, prediction: Prediction, top: int) -> dict[str, Any]:
        """`actions`, `known` and `label_probability`."""
        probabilities = prediction.probabilities
        rows = np.argsort(-probabilities, kind="stable")[:top]
        actions = (Action(self.labels[row], round(float(probabilities[row]), 6)) for row in rows)
        return {
            "actions": tuple(actions),
            "known": prediction.known,
            "label_probability": prediction.label_probability,
        }

    def get_tags(self, key_frame: KeyFrame) -> tuple[str, ...] | None:
        """None unless the model is zero-shot and has the image encoder."""
        return self._tagger.tag_key_frame(key_frame) if self._tag_encoder else None

    @property
    def _tag_encoder(self) -> str | None:
        name = get_default_encoder("image").name
        return name if self.is_zero_shot and name in self.heads["clip"].extractor.inputs else None

    @cached_property
    def _tagger(self) -> Tagger:
        return Tagger(self.device)


Model = PathLike | Recognizer


def load_model(
    model: Model | None = None,
    *,
    labels: Labels | None = None,
    views: str | None = None,
    threshold: float | None = None,
    device: str = "auto",
    precision: str | None = None,
) -> Recognizer:
    """Load a recogniser to reuse. The first call on a machine downloads and compiles it.

    Args:
        model: A model directory, an encoder's name, a Hugging Face id, or a directory that
            transformers saved; by default the built-in model.
        labels: The actions to choose among: a list, a comma-separated text, or a file.
        views: How many samplings and crops to average, such as "4x3".
        threshold: The probability from which a label is shown; 0 always shows the best.
        device: "auto", "cpu", "cuda", "cuda:N", "mps" or "torch-cpu".
        precision: "int8", "bfloat16" or "float32"; by default the device's fastest.

    Returns:
        What `recognize`, `analyze`, `embed` and `evaluate` take as `model`.
    """
    recognizer = open_model(model, labels, views, device, precision, threshold)
    for engine in recognizer.heads["clip"].extractor.engines.values():
        engine.preload()
    return recognizer


def open_model(
    model: Model | None,
    labels: Labels | None,
    views: str | None,
    device: str,
    precision: str | None,
    threshold: float | None = None,
) -> Recognizer:
    """As `load_model`, but each network is loaded when an input first needs it."""
    if not isinstance(model, Recognizer):
        model = Recognizer(_find_source(model), DeviceConfig.from_options(device, precision))
    elif device != "auto" or precision:
        raise UsageError("a loaded model keeps its device and precision; give them to load_model")
    if labels is not None:
        model = replace(model, custom_labels=tuple(read_labels(labels)))
    if views is not None:
        model = replace(model, custom_views=_parse_views(views))
    if threshold is not None:
        if not (isinstance(threshold, Real) and 0 <= threshold <= 1):
            raise UsageError(f"threshold must be a probability from 0 to 1, not {threshold!r}")
        model = replace(model, custom_threshold=float(threshold))
    _ = model.heads, model.max_seconds  # A damaged model must fail before any input is read.
    return model


def _find_source(model: PathLike | None) -> EncoderSpec | ModelDirectory:
    if model is None:
        return open_default_model()
    if not is_path(model):
        raise UsageError(f"model must be a name or a path, not {type(model).__name__}")
    if (name := os.fspath(model)) in UNTRAINED:
        raise UsageError(f"{name} has no trained weights; train one with `train recognizer`")
    if name in ("trx", "trx-stills"):
        raise UsageError(f"{name} knows no actions yet; give it examples with `actline teach`")
    if encoder := resolve_recognizer_encoder(model):
        if not (encoder.text or encoder.labels):
            raise UsageError(
                f"{encoder.title} reads no labels, having neither a classifier nor a text tower "
                "with a tokenizer.json; train on it with `train recognizer --encoder`"
            )
        return encoder
    if not (os.path.exists(name) or is_hub_id(model)):
        raise UsageError(f"there is no recogniser {name!r}; give {RECOGNIZER_CHOICES}")
    return ModelDirectory.open(model)


def _parse_views(text: str) -> list[View]:
    if not (match := re.fullmatch(r"([1-9]\d?)(?:x([13]))?", str(text).lower())):
        raise UsageError(f"views must be T or Tx3, such as 4x3 (samplings, crops), not {text!r}")
    return build_view_grid(int(match[1]), int(match[2] or 1))


def check_top(top: int) -> None:
    if not isinstance(top, int | np.integer) or top < 1:
        raise UsageError(f"top must be a whole number of 1 or more, not {top!r}")
