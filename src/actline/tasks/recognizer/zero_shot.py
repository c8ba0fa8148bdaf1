"""Ranking text labels with pretrained encoders, reading frames only until the answer is clear."""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from actline.encoders.extractor import Clip, ClipFeatures, EncoderInput, FeatureExtractor
from actline.encoders.frames import Framing
from actline.encoders.prompting import PromptedTexts
from actline.encoders.registry import get_encoder
from actline.encoders.spec import EncoderSpec
from actline.encoders.text import compute_sigmoid_logits, embed_labels, normalize_label
from actline.files import ASSETS
from actline.models.feature_groups import Floats, l2_normalize, log_softmax
from actline.runtime.devices import DeviceConfig
from actline.runtime.model_directory import ModelDirectory
from actline.tasks.labels import load_default_labels, load_kinetics_labels
from actline.tasks.prediction import ClassifierHead, Prediction
from actline.tasks.recognizer.decision_rule import (
    RuleWeights,
    Vocabulary,
    apply_rule,
    assign_synonyms,
)

_MIN_FAVOURITE_PROBABILITY = 0.25
_SHORTLIST_SIZE = 32  # texts that the video encoder adapts to a clip


@cache
def open_default_model() -> ModelDirectory:
    return ModelDirectory.open(ASSETS / "default")


def get_default_encoder(role: str) -> EncoderSpec:
    """The default model's "video" or "image" encoder."""
    return get_encoder(open_default_model().metadata["encoders"][role]["name"])


class CascadeStep(NamedTuple):
    """What a clip has been given to after this step, and when that is enough."""

    group_counts: dict[str, int]  # by the encoder's role
    weights: str  # the name of a `RuleWeights`
    stop_below: float = 0.0  # of `label_probability`
    stop_above: float = 1.0
    # Of the video encoder in any text. It is low in footage unlike that encoder's training data.
    min_confidence: float = 0.0
    # Of `presence_probability`. Below it, further frames do not rescue a ranking with no favourite.
    min_presence: float = 0.0

    def is_final(self, prediction: Prediction, logits_by_role: Mapping[str, Floats]) -> bool:
        has_favourite = prediction.probabilities.max() >= _MIN_FAVOURITE_PROBABILITY
        if prediction.presence_probability < self.min_presence and not has_favourite:
            return True
        if self.stop_below <= prediction.label_probability <= self.stop_above:
            return False
        if not self.min_confidence:
            return True
        return bool(np.exp(log_softmax(logits_by_role["video"]).max()) >= self.min_confidence)


def list_background_texts() -> list[str]:
    return [*map(normalize_label, load_default_labels()), *open_default_model().metadata["scenes"]]


def build_vocabulary(
    texts: Sequence[str], embeddings: Mapping[str, Floats], labels: Sequence[str]
) -> Vocabulary:
    """`texts` begin with the background's, and `embeddings` has a row for each, by role."""
    action_count = len(load_default_labels())
    background_count = action_count + len(open_default_model().metadata["scenes"])
    row_of, rows = {text: row for row, text in enumerate(texts)}, np.arange(len(texts))
    label_rows = np.array([row_of[normalize_label(label)] for label in labels])
    similarities = np.zeros((len(labels), background_count))
    for role, vectors in embeddings.items():
        directions = l2_normalize(vectors[:, : get_default_encoder(role).width])
        directions = l2_normalize(directions - directions[:action_count].mean(0))
        similarities += directions[label_rows] @ directions[:background_count].T / len(embeddings)
    similarities[label_rows < action_count, action_count:] = 0  # "smoke" is not "smoking".
    is_scene = (action_count <= rows) & (rows < background_count)
    is_competitor = ~np.isin(rows[:background_count], label_rows)
    masks = rows >= len(load_kinetics_labels()), is_scene, is_competitor
    is_novel, is_scene, is_competitor = (mask.astype(float) for mask in masks)
    return Vocabulary(label_rows, is_novel, is_scene, is_competitor, similarities)


class ZeroShotHead(ClassifierHead):
    """Runs one of the default model's cascades.

    A cascade with a single encoder keeps that encoder's own framing and ranking. An `exhaustive`
    head takes only the last step, encodes all of a clip's frames together, and has no shortlist.
    """

    def __init__(
        self,
        cascade: str,
        labels: Sequence[str],
        device: DeviceConfig,
        exhaustive: bool = False,
        prefers_keyframes: bool = False,
    ) -> None:
        self._labels, self._device, self._is_exhaustive = labels, device, exhaustive
        metadata = open_default_model().metadata
        steps = [CascadeStep(**step) for step in metadata["cascades"][cascade]]
        self.steps = steps[-1:] if exhaustive else steps
        self._weights = {
            s.weights: RuleWeights(**metadata["weights"][s.weights]) for s in self.steps
        }
        self._synonyms: dict[RuleWeights, Floats] = {}
        self.encoders = {role: get_default_encoder(role) for role in steps[-1].group_counts}
        self._is_fused, inputs = len(self.encoders) > 1, []
        for role, encoder in self.encoders.items():
            entry = metadata["encoders"][role]
            framing: Framing = entry["framing"] if self._is_fused else "region"
            groups = () if exhaustive else tuple(map(tuple, entry.get("groups", ())))
            inputs.append(EncoderInput(encoder.model, encoder.sampler, framing, groups))
        self.extractor = FeatureExtractor(inputs, device, prefers_keyframes and not exhaustive)

    @cached_property
    def texts(self) -> list[str]:
        return list(dict.fromkeys([*list_background_texts(), *map(normalize_label, self._labels)]))

    @cached_property
    def embeddings(self) -> dict[str, Floats]:
        """Of `texts`, by role. The model stores those of the scenes and the paraphrased labels."""
        model, embeddings = open_default_model(), {}
        for role, stored in model.read_arrays("texts.").items():
            if role in self.encoders:
                names = [*model.metadata["scenes"], *model.metadata["paraphrased"] * self._is_fused]
                vectors = dict(zip(names, stored, strict=False))
                missing = [text for text in self.texts if text not in vectors]
                computed = embed_labels(self.encoders[role], self._device, missing)
                vectors |= zip(missing, computed, strict=True)
                embeddings[role] = np.array([vectors[text] for text in self.texts], np.float32)
        return embeddings

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return build_vocabulary(self.texts, self.embeddings, self._labels)

    @cached_property
    def _video_texts(self) -> PromptedTexts:
        size = len(self.texts) if self._is_exhaustive else _SHORTLIST_SIZE
        return PromptedTexts(self.encoders["video"], self._device, self.embeddings["video"], size)

    def compute_logits(self, role: str, features: ClipFeatures) -> Floats:
        """One encoder's logit for each of `texts`."""
        encoded = features[self.encoders[role].name]
        if role == "image":
            return np.asarray(compute_sigmoid_logits(encoded.clip, self.embeddings[role]))
        return self._video_texts.compute_logits(encoded)

    def decide(self, step: CascadeStep, logits_by_role: Mapping[str, Floats]) -> Prediction:
        if (weights := self._weights[step.weights]) not in self._synonyms:
            self._synonyms[weights] = assign_synonyms(np, weights, self._vocabulary)
        synonyms = self._synonyms[weights]
        logits, presence = apply_rule(np, weights, self._vocabulary, synonyms, logits_by_role)
        if self._is_fused:
            return Prediction(logits, float(presence))
        ((role, raw_logits),), rows = logits_by_role.items(), self._vocabulary.label_rows
        novel_fraction = self._vocabulary.is_novel[rows].mean()
        scale = getattr(weights, role) + getattr(weights, f"{role}_novel") * novel_fraction
        return Prediction(raw_logits[rows], float(presence), calibration_scale=float(scale))

    def predict(self, features: ClipFeatures) -> Prediction:
        logits = {role: self.compute_logits(role, features) for role in self.encoders}
        return self.decide(self.steps[-1], logits)

    def predict_clips(self, clips: Sequence[Clip], view_count: int = 1) -> list[Prediction]:
        if view_count > 1:
            return super().predict_clips(clips, view_count)
        logits: list[dict[str, Floats]] = [{} for _ in clips]
        predictions: dict[int, Prediction] = {}
        pending = list(range(len(clips)))
        group_counts: dict[str, int] = {}
        for step in self.steps:
            for role, count in sorted(step.group_counts.items() - group_counts.items()):
                self.extractor.encode([clips[n] for n in pending], self.encoders[role].name, count)
                for row in pending:
                    logits[row][role] = self.compute_logits(role, clips[row].features)
            predictions |= {row: self.decide(step, logits[row]) for row in pending}
            pending = [row for row in pending if not step.is_final(predictions[row], logits[row])]
            group_counts = step.group_counts
        return [predictions[row] for row in range(len(clips))]
