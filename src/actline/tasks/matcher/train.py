"""Training a matcher on episodes, from stored features or end to end."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from actline.encoders.extractor import FeatureExtractor
from actline.encoders.registry import get_encoder_for_device
from actline.encoders.sampling import View
from actline.encoders.text import compute_label_directions
from actline.errors import InputError, UsageError
from actline.files import PathLike
from actline.models.feature_groups import Floats
from actline.runtime.pretrained import RESNET
from actline.runtime.state_dicts import get_trainable_state, load_resnet_weights
from actline.tasks.labels import Labels, load_kinetics_labels, read_labels
from actline.tasks.matcher.config import (
    MATCHER_PRESETS,
    MatcherConfig,
    MatcherTrainConfig,
    adapt_preset,
    get_default_matcher_name,
)
from actline.tasks.matcher.data import Episode, EpisodeSampler, find_usable_classes
from actline.tasks.matcher.evaluate import classify_episodes, compute_episode_accuracy
from actline.tasks.matcher.network import build_matcher_network
from actline.training.augment import may_name_directions, sample_view
from actline.training.class_labels import read_classes
from actline.training.config import choose_config
from actline.training.context import TrainingContext
from actline.training.examples import ExampleSet, list_labels, read_features
from actline.training.loop import Stage, fit
from actline.training.splits import Rows
from actline.training.train_result import TrainResult, build_provenance

_CENTRING = 0.6  # of the training clips' mean, which is partly their classes' and not all video's


def train_matcher(
    context: TrainingContext,
    path: PathLike,
    *,
    method: str | None = None,
    videos: PathLike | None = None,
    vocabulary: Labels | None = None,
    encoder: PathLike | None = None,
    **options: object,
) -> TrainResult:
    """The matcher's part of `actline.train`. It starts from the differences among `vocabulary`."""
    data = read_classes(path, videos, context.prepare_examples)
    method = method or get_default_matcher_name(data.are_stills)
    presets = dict(MATCHER_PRESETS)
    if encoder and method in presets:
        presets[method] = adapt_preset(
            presets[method], get_encoder_for_device(encoder, context.device)
        )
    config = choose_config(MatcherTrainConfig, presets, method, options)
    if vocabulary and not config.cues:
        raise UsageError("a vocabulary is for a matcher with cues")
    labels = read_labels(vocabulary or load_kinetics_labels())
    stage = MatcherStage(
        ExampleSet(data.path, data.subset(None, "train", "val")), labels, config, context
    )
    accuracy = fit(stage, config, context).compute_unbiased_score(
        np.arange(config.validation_episodes) % 2 == 0
    )
    if not config.cues:
        _, frames = stage.extract_features(np.arange(min(len(stage.examples), 500)))
        stage.network.centre.copy_(torch.from_numpy(_CENTRING * frames.mean((0, 1))))
    metadata = {
        "method": method,
        "labels": list_labels(stage.examples),
        **config.build_metadata_entries(MatcherConfig),
        "validation": {
            "episodes": {"accuracy": accuracy and round(accuracy, 4), "way": stage.validation.way}
        },
        **build_provenance(
            data.path, pretrained=config.encoder.weights if config.encoder else RESNET
        ),
    }
    return TrainResult(metadata, get_trainable_state(stage.network))


class MatcherStage(Stage):
    """With reversals, rows past the last example are the examples played backwards."""

    def __init__(
        self,
        data: ExampleSet,
        vocabulary: list[str],
        config: MatcherTrainConfig,
        context: TrainingContext,
    ) -> None:
        torch.manual_seed(config.seed)
        self.network, self._context = (
            build_matcher_network(config.extract_subset(MatcherConfig)),
            context,
        )
        extractor = (
            FeatureExtractor.from_encoders([config.encoder], context.device)
            if config.encoder
            else None
        )
        read = read_features(context, data, extractor, config.views)
        self.examples, self._stored = read.examples, [read.clips, read.frames]
        data = replace(data, examples=self.examples)
        if extractor and config.reversals:
            backwards = [View(1 - view.phase, view.place, True) for view in config.views]
            reversals = read_features(context, data, extractor, backwards)[1:3]
            self._stored = list(map(np.concatenate, zip(self._stored, reversals, strict=True)))
        if self.network.tower:
            self.network.get_submodule("tower.resnet").load_state_dict(load_resnet_weights())
        elif config.encoder and config.cues:
            directions = self._stored[0]
            if config.encoder.text:
                directions = compute_label_directions(config.encoder, context.device, vocabulary)
            start = _CENTRING * np.mean(self._stored[0], 0), directions
            self.network.initialize(*map(torch.from_numpy, start))
        flip = (
            not may_name_directions(list_labels(self.examples))
            if config.flip is None
            else config.flip
        )
        self._config = replace(config, flip=flip)
        self._training, self.validation = _split_classes(data, config)
        super().__init__(
            name="TRX",
            model=self.network,
            data=(self.examples, vocabulary),
            measure="accuracy",
            epochs=config.epochs,
            steps_per_epoch=max(1, config.episodes // context.distributed.world_size),
            learning_rate=config.learning_rate,
        )

    def sample_batch(self, rng: Generator) -> list[list[Tensor]]:
        return [
            self._load_inputs(rows.ravel(), rng)
            for rows in self._sample_episode(self._training, rng)
        ]

    def compute_loss(self, batch: list[list[Tensor]]) -> Tensor:
        support, queries = (self.network.embed(*self._encode(inputs)) for inputs in batch)
        way = self._training.way
        targets = torch.arange(way, device=support.device).repeat_interleave(len(queries) // way)
        logits = self.network.classify(torch.unflatten(support, 0, (way, -1)), queries)
        return len(targets) * self.network.compute_loss(logits, targets)

    def validate(self) -> list[float]:
        rows = np.unique(np.concatenate(list(self.validation.members)))
        distributed = self._context.distributed
        indices = distributed.get_shard(range(self._config.validation_episodes))
        sampled = (
            self._sample_episode(self.validation, np.random.default_rng((self._config.seed, n)))
            for n in indices
        )
        episodes = (Episode(*map(rows.searchsorted, episode)) for episode in sampled)
        return distributed.gather(
            map(
                compute_episode_accuracy,
                classify_episodes(self.network, self.extract_features(rows), episodes),
            )
        )

    @torch.no_grad()
    def extract_features(self, rows: Rows) -> list[Floats]:
        """Clips [N, D] and frames [N, F, D]."""
        device, distributed, outputs = self._context.torch_device, self._context.distributed, []
        for row in distributed.get_shard(rows.tolist()):
            inputs = [tensor.to(device) for tensor in self._load_inputs(np.array([row]), None)]
            outputs.append([output[0].float().cpu().numpy() for output in self._encode(inputs)])
        return list(map(np.stack, zip(*distributed.gather(outputs), strict=True)))

    def _load_inputs(self, rows: Rows, rng: Generator | None) -> list[Tensor]:
        """Features, or for a ResNet pixels."""
        if self.network.tower is None:
            return [torch.from_numpy(array[rows]) for array in self._stored]
        config, clips = self._config, []
        for backwards, row in zip(*np.divmod(rows, len(self.examples)), strict=True):
            video = self.examples[row].open()
            pixels = (
                sample_view(video, config.sampler, config, rng)
                if rng
                else config.sampler.read_centre_view(video)
            )
            clips.append(pixels[::-1] if backwards else pixels)
        return [torch.from_numpy(np.stack(clips))]

    def _encode(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.network.tower(*inputs) if self.network.tower else inputs

    def _sample_episode(self, episodes: EpisodeSampler, rng: Generator) -> Episode:
        config = self._config
        shot = int(rng.integers(config.shot)) + 1 if config.vary_shots else 0
        first = 2 * int(rng.integers(max(1, len(episodes.members) // 2)))
        if not config.reversals:
            return episodes.draw(rng, (), shot)
        # Most classes look the same backwards, so only some episodes set one against its reversal.
        forward_classes = [c for c in rng.permutation(len(episodes.members)).tolist() if c % 2 == 0]
        reversal_pair = [first, first + 1] if rng.random() < 0.25 else []
        return episodes.draw(rng, list(dict.fromkeys(reversal_pair + forward_classes)), shot)


def _split_classes(
    data: ExampleSet, config: MatcherTrainConfig
) -> tuple[EpisodeSampler, EpisodeSampler]:
    """Episodes of the classes that train, and of the others, which validate."""
    members, sources = find_usable_classes(data.examples, True, config.shot)
    held_out = set(list_labels(data.subset("val"))) - set(list_labels(data.subset("train")))
    if not held_out:
        order = np.random.default_rng(config.seed).permutation(list(members)).tolist()
        held_out = set(order[: max(2, round(config.validation_share * len(order)))])
    parts = [[rows for label, rows in members.items() if (label in held_out) == v] for v in (0, 1)]
    if min(map(len, parts)) < 2:
        raise InputError(
            data.path,
            f"needs 2 classes to train and 2 to validate, each with {config.shot + 1} examples or "
            "more. To recognise a few classes of your own, use `actline teach`",
        )

    def episodes(classes: list[Rows]) -> EpisodeSampler:
        shifts = (0, len(sources)) if config.reversals else (0,)
        class_rows = [rows + shift for rows in classes for shift in shifts]
        way = min(config.way, len(classes))
        return EpisodeSampler(class_rows, np.tile(sources, 2), way, config.shot, config.queries)

    return episodes(parts[0]), episodes(parts[1])
