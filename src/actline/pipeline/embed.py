"""Embeddings of clips, shots and texts, for use elsewhere."""

from itertools import pairwise
from typing import Literal, Unpack

import numpy as np

from actline.encoders.extractor import EncoderInput, FeatureExtractor
from actline.encoders.names import ZERO_SHOT_MODEL_NAMES
from actline.encoders.registry import resolve_encoder_name
from actline.encoders.sampling import split_into_clips
from actline.encoders.text import compute_label_directions, normalize_label
from actline.errors import UsageError
from actline.execution.job import Job, JobFunction, RunOptions
from actline.exporters.embeddings import EMBEDDING_SUFFIXES, write_embeddings
from actline.exporters.formats import check_parquet
from actline.files import PathLike, check_output
from actline.models.feature_groups import l2_normalize
from actline.pipeline.queries import EncoderColumns, embed_query, open_default_head
from actline.pipeline.search_index import Indexer
from actline.results import Embedding, Failure, ShotEmbeddings
from actline.runtime.devices import DeviceConfig
from actline.tasks.recognizer.predict import MAX_CLIP_SECONDS, Model, open_model
from actline.tasks.recognizer.zero_shot import get_default_encoder
from actline.video.source import VideoSource


class EmbedJob(Job[Embedding | ShotEmbeddings]):
    """Give embeddings of unit length: by default the video encoder's, or for shots the image's.

    Args:
        level: "shot" gives one for each shot.
        text: Words to embed instead of any input, in the space of the shots.
        out: A .npz, .npy, .safetensors, .json, .jsonl, .csv or .parquet file that gets them all.
        overwrite: Whether existing files may be replaced.
        model: An encoder's name, a transformers checkpoint, or a recogniser whose features to give.
        precision: "int8", "bfloat16" or "float32"; by default the device's fastest.

    Returns:
        An `Embedding`, or `ShotEmbeddings`.
    """

    def __init__(
        self,
        *,
        level: Literal["shot"] | None = None,
        text: str | None = None,
        out: PathLike | None = None,
        overwrite: bool = False,
        model: Model | None = None,
        precision: str | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        super().__init__(options)
        if level not in (None, "shot"):
            raise UsageError(f"`level` must be None or 'shot', not {level!r}")
        self._out = None if out is None else check_output(out, overwrite, *EMBEDDING_SUFFIXES)
        if self._out and self._out.suffix.lower() == ".parquet":
            check_parquet()
        self._embeddings: list[Embedding] = []
        self._text, self._encoder = text, resolve_encoder_name(model)
        if model is None or self._encoder:
            device = DeviceConfig.from_options(self.device, precision)
            is_image_default = model is None and (level or text is not None)
            self._encoder = self._encoder or get_default_encoder(
                "image" if is_image_default else "video"
            )
            self._name = self._encoder.name
            self._extractor = (
                open_default_head(device).extractor
                if is_image_default
                else FeatureExtractor.from_encoders([self._encoder], device)
            )
        else:
            recognizer = open_model(model, None, None, self.device, precision)
            main = (extractor := recognizer.heads["clip"].extractor).main
            self._name, self._extractor = main.model.name, extractor
            if recognizer.is_zero_shot:  # Its cascade reads another number of frames of each clip.
                inputs = [EncoderInput(main.model, main.sampler)]
                self._extractor = FeatureExtractor(inputs, recognizer.device)
        columns = EncoderColumns(self._extractor, self._name, has_frames=False)
        self._indexer = Indexer(columns, self.read_options) if level else None

    def run_without_input(self) -> Embedding | ShotEmbeddings:
        if self._text is None:
            return super().run_without_input()
        if not (self._encoder and self._encoder.text and normalize_label(str(self._text))):
            names = ", ".join(ZERO_SHOT_MODEL_NAMES)
            raise UsageError(
                f"`text` must hold a word, and `model` must be {names} "
                "or a checkpoint with a text tower"
            )
        device, text = self._extractor.device, str(self._text)
        if self._encoder == get_default_encoder("image"):
            direction = embed_query(text, device)[:-1]
        else:
            (direction,) = compute_label_directions(self._encoder, device, [text])
        self.save(result := Embedding(text, l2_normalize(direction)))
        self.finish([])
        return result

    def process(self, video: VideoSource) -> Embedding | ShotEmbeddings:
        if self._text is not None:
            raise UsageError("give `text` or inputs, not both")
        if not self._indexer:
            spans = split_into_clips(video, MAX_CLIP_SECONDS)
            windows = self._extractor.extract_spans(video, spans, self.cache)
            clips = [features[self._name].clip for features in windows]
            return Embedding(video.name, l2_normalize(np.mean(clips, 0)))
        index = self._indexer.build(video, self.cache)
        starts = np.flatnonzero(index["opens_shot"])
        rows = l2_normalize(np.add.reduceat(index["clips"].astype(np.float32), starts))
        shots = zip(rows, pairwise(index["edges"][[*starts, -1]].tolist()), strict=True)
        return ShotEmbeddings(
            video.name, tuple(Embedding(video.name, r, *span) for r, span in shots)
        )

    def save(self, result: Embedding | ShotEmbeddings) -> Embedding | ShotEmbeddings:
        if self._out:
            self._embeddings += result.shots if isinstance(result, ShotEmbeddings) else [result]
        return result

    def finish(self, failures: list[Failure]) -> None:
        if self._out and self._embeddings:
            write_embeddings(self._out, self._embeddings)


embed = JobFunction(EmbedJob)
