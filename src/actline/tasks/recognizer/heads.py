"""The heads of trained recognisers and of users' checkpoints, without torch."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from actline.encoders.extractor import Clip, ClipFeatures, EncoderInput, FeatureExtractor, Features
from actline.encoders.sampling import build_view_grid
from actline.encoders.spec import EncoderSpec
from actline.encoders.text import compute_sigmoid_logits, embed_labels
from actline.models.feature_groups import Floats, build_head_input
from actline.runtime.devices import DeviceConfig
from actline.runtime.model_directory import ModelDirectory
from actline.runtime.spec import Graph, Graphs
from actline.tasks.prediction import ClassifierHead, Prediction, compute_log_odds
from actline.tasks.recognizer.config import RecognizerConfig
from actline.tasks.recognizer.known_range import KnownRange


def _build_graphs(directory: ModelDirectory) -> Graphs:
    from actline.tasks.recognizer.network import build_recognizer_graphs

    return build_recognizer_graphs(directory)


class TrainedHead(ClassifierHead):
    """A linear layer, and the range of clips that it knows."""

    def __init__(self, directory: ModelDirectory, device: DeviceConfig) -> None:
        self.config = config = RecognizerConfig.from_directory(directory)
        probe_encoder = config.encoder if config.network == "probe" else None
        model = probe_encoder.model if probe_encoder else directory.build_spec(_build_graphs)
        extras = (EncoderInput(extra.model, extra.sampler) for extra in config.extras)
        self.extractor = FeatureExtractor([EncoderInput(model, config.sampler), *extras], device)
        self.views = build_view_grid(config.temporal_views, config.spatial_views)
        with directory.parse_metadata("recognizer"):
            head, known = directory.read_arrays("head."), directory.read_arrays("known.")
            self._known = KnownRange.from_arrays(known)
            self._weight, self._bias = head["weight"], head["bias"]
            width = config.encoder.width if config.encoder else self._known.centres.shape[1]
            widths = {model.name: width} | {extra.name: extra.width for extra in config.extras}
            frames = {name: np.ones((config.frames, n), np.float32) for name, n in widths.items()}
            trial = self.predict({name: Features(f[0], f, f, 0) for name, f in frames.items()})
            if len(trial.logits) != len(directory.get_labels()):
                raise ValueError("its labels do not fit its weights")

    def predict(self, features: ClipFeatures) -> Prediction:
        clip, frames, *_ = features[self.extractor.main.model.name]
        (inputs,) = build_head_input(np, clip[None], frames[None], self.config.motion_cues)
        inputs = np.concatenate([inputs, *(features[e.name].clip for e in self.config.extras)])
        return Prediction(self._weight @ inputs + self._bias, self._known.compute_presence(clip))


class CheckpointHead(ClassifierHead):
    """A checkpoint's own logits: its classifier's, or its text tower's for `labels`.

    Nothing has been fitted to it, so it assumes that one of the labels applies.
    """

    def __init__(self, encoder: EncoderSpec, labels: Sequence[str], device: DeviceConfig) -> None:
        self._encoder, self._labels = encoder, labels
        self.extractor = FeatureExtractor.from_encoders([encoder], device)

    @cached_property
    def _texts(self) -> Floats:
        return embed_labels(self._encoder, self.extractor.device, self._labels)

    def predict(self, features: ClipFeatures) -> Prediction:
        name, text = self._encoder.name, self._encoder.text
        clip, _, context, _ = features[name]
        if text and text.is_linear:
            logits = compute_sigmoid_logits(clip, self._texts)
        else:
            inputs = (clip, context, self._texts) if text else (clip,)
            logits = self.extractor.engines[name].run(Graph.HEAD, *inputs)[0]
        return Prediction(logits, compute_log_odds(1.0))


class LabelSubsetHead(ClassifierHead):
    """Ranks the labels in `rows` of another head. The probability of the rest lowers `presence`."""

    def __init__(self, head: ClassifierHead, rows: list[int]) -> None:
        self.extractor, self.views, self._head, self._rows = head.extractor, head.views, head, rows

    def predict(self, features: ClipFeatures) -> Prediction:
        return self._select_labels(self._head.predict(features))

    def predict_clips(self, clips: Sequence[Clip], view_count: int = 1) -> list[Prediction]:
        return list(map(self._select_labels, self._head.predict_clips(clips, view_count)))

    def _select_labels(self, prediction: Prediction) -> Prediction:
        presence = prediction.presence_probability * prediction.probabilities[self._rows].sum()
        return Prediction(prediction.logits[self._rows], compute_log_odds(float(presence)))
