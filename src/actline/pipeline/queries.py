"""What `find` looks for, as a similarity for each window of an index."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from actline.encoders.extractor import Clip, FeatureExtractor, Features
from actline.encoders.text import compute_sigmoid_logits, embed_labels, embed_texts, normalize_label
from actline.errors import UsageError
from actline.models.feature_groups import Floats, l2_normalize, log_softmax
from actline.pipeline.search_index import IndexColumns, IndexRow
from actline.runtime.cache import Arrays
from actline.runtime.devices import DeviceConfig
from actline.tasks.labels import load_default_labels
from actline.tasks.matcher.predict import Matcher
from actline.tasks.recognizer.tags import Tagger, find_narrower_phrases, format_prompt, list_phrases
from actline.tasks.recognizer.zero_shot import ZeroShotHead, get_default_encoder, open_default_model
from actline.video.inputs import Source, open_video

_ORDER_WEIGHT = 0.2  # in the similarity to an example, so that sitting down outranks standing up
# docs/benchmarks.md says how these were chosen.
_TAG_WEIGHT, _MIDPOINT_LOGIT, _LOGIT_SCALE = 0.5, -3.0, 3.0
_ACTION_WEIGHT, _MIN_ACTION_PROBABILITY, _TEMPERATURE = 60, 0.1, 0.06
_NON_WORD_PENALTY, _NARROWER_PENALTY = 6.0, 1.0  # logits
NON_WORDS = (
    "sdfgh dfghjkl lkjhg wertyu poiuyt xcvbn mnbvc qweqwe jkjkjk ffff zzzzz kkk wxkqj bdfhtr "
    "oqpzme yhvnrk gjdkslw pfmxuebq nrtwzkalpd ewjfioewjf skdjfhskdjf vrumbax gloopnit thrandle "
    "kwizzop mozzlub 48213 000 a1b2c3 !!! ... #$%"
).split()


@dataclass
class EncoderColumns:
    """The `clips` of one of the extractor's encoders, and with `has_frames` its `frames`."""

    extractor: FeatureExtractor
    encoder_name: str
    has_frames: bool
    extra_names: tuple[str, ...] = ()  # other encoders, whose clips are columns of these names

    @property
    def key(self) -> object:
        return self.extractor.key, self.encoder_name, self.has_frames, self.extra_names

    def compute_rows(self, clips: list[Clip]) -> list[IndexRow]:
        for name in (self.encoder_name, *self.extra_names):
            self.extractor.encode(clips, name)
        names = ("clips", "frames")[: 1 + self.has_frames] + self.extra_names
        features = (
            clip.features[self.encoder_name][: 1 + self.has_frames]
            + tuple(clip.features[name].clip for name in self.extra_names)
            for clip in clips
        )
        return [
            {name: np.asarray(array, np.float16) for name, array in zip(names, each, strict=False)}
            for each in features
        ]


def open_default_head(device: DeviceConfig) -> ZeroShotHead:
    """The head of a default `analyze`, whose cached features an index reuses."""
    return ZeroShotHead("shot", load_default_labels(), device)


class TextQuery:
    """The image encoder's logit for the text, less a fraction of its logit for the best tag.

    The video encoder adds to it in the windows that the cascade gave to it, weighted by how much
    the text resembles the name of an action. A text that resembles `NON_WORDS` is embedded near
    every frame, so it is penalised. This class is also the columns of its index.
    """

    max_background, min_similarity = 0.1, 0.3

    def __init__(self, text: str, device: DeviceConfig) -> None:
        self._text, self._device, self._head = text, device, open_default_head(device)
        self._video_encoder, self._image_encoder = map(get_default_encoder, ("video", "image"))
        self.extractor = self._head.extractor
        self.columns: IndexColumns = self

    @property
    def key(self) -> object:
        return self.extractor.key, open_default_model().revision, list_phrases()

    @property
    def column_names(self) -> Sequence[str]:
        uses_clips = self._action_direction is not None
        return ["key_frames", "tag_logits", *["clips", "has_clip"] * uses_clips]

    @cached_property
    def _tagger(self) -> Tagger:
        return Tagger(self._device)

    @cached_property
    def _weights(self) -> Floats:
        return embed_query(self._text, self._device)

    @cached_property
    def _texts(self) -> Floats:
        """The text and any phrases under its tag, so that "animal" finds a penguin."""
        narrower = embed_phrases(find_narrower_phrases(self._text), self._device)
        texts = np.vstack([self._weights, *narrower])
        texts[1:, -1] -= _NARROWER_PENALTY
        return texts

    @cached_property
    def _kind_probabilities(self) -> dict[str, float]:
        """The probability that the text is of each kind, from its nearest built-in texts."""
        kinds = {
            "action": embed_labels(self._image_encoder, self._device, load_default_labels()),
            "tag": self._tagger.content_texts,
            "non-word": embed_phrases(NON_WORDS, self._device),
        }
        directions = l2_normalize(np.vstack([*kinds.values(), self._weights])[:, :-1])
        directions = l2_normalize(directions - directions.mean(0))
        probabilities = np.exp(log_softmax(directions[:-1] @ directions[-1] / _TEMPERATURE))
        row_kinds = np.repeat(list(kinds), list(map(len, kinds.values())))
        return {kind: float(probabilities[row_kinds == kind].sum()) for kind in kinds}

    @cached_property
    def _action_direction(self) -> Floats | None:
        device, labels, encoder = self._device, load_default_labels(), self._video_encoder
        if (probability := self._kind_probabilities["action"]) < _MIN_ACTION_PROBABILITY:
            return None
        # Without subtracting the mean action, a featureless window would match every text.
        mean_action = l2_normalize(embed_labels(encoder, device, labels)).mean(0)
        direction = l2_normalize(embed_labels(encoder, device, [self._text[:100]])[0]) - mean_action
        return np.asarray(_ACTION_WEIGHT * probability**0.5 * direction, np.float32)

    def compute_rows(self, clips: list[Clip]) -> list[IndexRow]:
        self._head.predict_clips(clips)
        rows: list[IndexRow] = []
        for clip in clips:
            key_frame = clip.features[self._image_encoder.name].clip
            video = clip.features.get(self._video_encoder.name)
            embedding = video.clip if video else np.zeros(self._video_encoder.width)
            rows.append(
                {
                    "key_frames": key_frame.astype(np.float16),
                    "tag_logits": compute_sigmoid_logits(
                        key_frame, self._tagger.content_texts
                    ).max(),
                    "clips": embedding.astype(np.float16),
                    "has_clip": video is not None,
                }
            )
        return rows

    def compute_similarities(self, index: Arrays) -> Floats:
        weights, biases = self._texts[:, :-1], self._texts[:, -1]
        logits = (index["key_frames"].astype(np.float32) @ weights.T + biases).max(1)
        logits -= _NON_WORD_PENALTY * self._kind_probabilities["non-word"] ** 2
        if self._action_direction is not None:
            rows = index["has_clip"]
            logits[rows] += index["clips"][rows].astype(np.float32) @ self._action_direction
        margins = logits - _TAG_WEIGHT * index["tag_logits"] - _MIDPOINT_LOGIT
        return np.asarray(1 / (1 + np.exp(-margins / _LOGIT_SCALE)))


def embed_phrases(phrases: Sequence[str], device: DeviceConfig) -> Floats:
    return embed_texts(get_default_encoder("image"), device, list(map(format_prompt, phrases)))


def embed_query(text: str, device: DeviceConfig) -> Floats:
    """The weights and the bias of a key frame's logit."""
    return np.asarray(embed_phrases([text], device)[0])


class ExampleQuery:
    """A matcher's similarity to clips [N, D] with their frames [N, T, D]."""

    column_names: tuple[str, ...] = "clips", "frames"
    max_background, min_similarity = 0.2, 0.2

    def __init__(self, matcher: Matcher, clips: Floats, frames: Floats) -> None:
        self._matcher, extractor = matcher, matcher.extractor
        if matcher.config.encoder == get_default_encoder("video"):
            extractor = open_default_head(extractor.device).extractor
        self.columns: IndexColumns = EncoderColumns(extractor, extractor.main.model.name, True)
        appearances, trends = matcher.describe(clips, frames)
        self._appearance, self._trend = l2_normalize(appearances.mean(0)), trends.mean(0)

    @classmethod
    def from_examples(cls, matcher: Matcher, examples: list[Source], cache: bool) -> Self:
        features: list[Features] = []
        for video in map(open_video, examples):
            features += matcher.extractor.extract_clip(video, cache, matcher.config.views).values()
            video.require_intact()
        clips, frames, *_ = map(np.stack, zip(*features, strict=True))
        return cls(matcher, clips, frames)

    def compute_similarities(self, index: Arrays) -> Floats:
        features = (index[name].astype(np.float32) for name in self.column_names[:2])
        appearances, trends = self._matcher.describe(*features)
        # Examples whose motion disagrees have a short mean trend, so appearance decides.
        weight = _ORDER_WEIGHT * float(np.linalg.norm(self._trend))
        order = trends @ l2_normalize(self._trend)
        return np.asarray((1 - weight) * appearances @ self._appearance + weight * order)


class ClassQuery(ExampleQuery):
    """The similarity to a taught class's examples, where TRX prefers that class to the others."""

    def __init__(self, matcher: Matcher, label: str) -> None:
        directory = matcher.directory
        if not (head := matcher.load_head()):
            raise UsageError("without `like`, `model` must be one that `teach` made")
        labels = [normalize_label(name) for name in directory.get_labels()]
        if normalize_label(label) not in labels:
            taught = ", ".join(directory.get_labels())
            raise UsageError(f"`text` must be a class that {directory.path} was taught: {taught}")
        self._head, self._class = head, labels.index(normalize_label(label))
        clips, frames, classes = self._head.examples
        super().__init__(matcher, clips[classes == self._class], frames[classes == self._class])
        main_name, *extra_names = head.extractor.inputs
        if extra_names:
            self.columns = EncoderColumns(head.extractor, main_name, True, tuple(extra_names))
            self.column_names += tuple(extra_names)

    def compute_similarities(self, index: Arrays) -> Floats:
        similarities = super().compute_similarities(index)
        if len(rows := np.flatnonzero(similarities >= self.min_similarity)):
            features = (index[name][rows].astype(np.float32) for name in self.column_names)
            similarities[rows[self._head.compute_logits(*features).argmax(1) != self._class]] = -1
        return similarities
