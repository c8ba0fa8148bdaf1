"""Measuring a matcher on episodes."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from actline.config import Config, NonNegativeInt
from actline.encoders.text import normalize_label
from actline.errors import InputError, UsageError
from actline.exporters.text import write_json_lines
from actline.files import PathLike
from actline.model_results import Evaluation
from actline.models.feature_groups import Floats, l2_normalize
from actline.models.trx import TRX
from actline.progress import track_progress
from actline.runtime.model_directory import ModelDirectory
from actline.tasks.matcher.config import get_default_matcher_name
from actline.tasks.matcher.data import Episode, EpisodeSampler, find_usable_classes
from actline.tasks.matcher.network import load_matcher_network
from actline.tasks.matcher.predict import Matcher
from actline.training.class_labels import read_classes
from actline.training.context import TrainingContext
from actline.training.examples import list_labels, read_features
from actline.training.splits import Rows

log = logging.getLogger("actline")

_MAX_EMBEDDED_BYTES = 2**31


@dataclass(frozen=True, kw_only=True)
class EpisodeConfig(Config):
    way: int | None = None  # 5, or all the classes if there are fewer
    shot: int = 5
    queries: int = 1
    episodes: int = 10_000
    separate_sources: bool | None = None  # by default only where the data has a group column
    seed: NonNegativeInt = 0


@torch.no_grad()
def classify_episodes(
    matcher: TRX, features: Sequence[Floats], episodes: Iterable[Episode]
) -> Iterator[Rows]:
    """The predicted class of each query, [way, queries], from clips [V, D] and frames [V, F, D]."""
    device = matcher.centre.device
    clips, frames = (torch.from_numpy(array).to(device) for array in features)

    def embed(rows: Rows) -> Tensor:
        return matcher.embed(clips[rows], frames[rows])

    # A video's tuples do not depend on the episode.
    get_embeddings: Callable[[Rows], Tensor] = embed
    if embed(np.arange(1)).nbytes * len(clips) <= _MAX_EMBEDDED_BYTES:
        parts = np.array_split(np.arange(len(clips)), len(clips) // 256 + 1)
        get_embeddings = torch.cat([embed(rows) for rows in parts]).__getitem__
    for support, queries in episodes:
        support_embeddings = get_embeddings(support.ravel()).unflatten(0, support.shape)
        logits = matcher.classify(support_embeddings, get_embeddings(queries.ravel()))
        yield logits.argmax(1).view(queries.shape).cpu().numpy()


def compute_episode_accuracy(predictions: Rows) -> float:
    return float(np.mean(predictions == np.arange(len(predictions))[:, None]))


def evaluate_matcher(
    context: TrainingContext,
    path: PathLike,
    out: Path | None,
    *,
    model: PathLike | None = None,
    videos: PathLike | None = None,
    **options: object,
) -> Evaluation:
    """The matcher's part of `actline.evaluate`, which describes the parameters."""
    config, data = (
        EpisodeConfig.from_values(options),
        read_classes(path, videos, context.prepare_examples),
    )
    matcher = Matcher(
        ModelDirectory.open(model or get_default_matcher_name(data.are_stills)), context.device
    )
    # A matcher learns nothing from the data, so only a split by class matters.
    if not set(list_labels(data.subset("train"))) & set(list_labels(data.for_evaluation())):
        data = replace(data, examples=data.for_evaluation())
    examples, clips, frames, *_ = read_features(
        context, data, matcher.extractor, matcher.config.views
    )
    separate = (
        any(e.group for e in examples)
        if config.separate_sources is None
        else config.separate_sources
    )
    members, sources = find_usable_classes(examples, separate, config.shot)
    if (way := config.way or max(2, min(5, len(members)))) < 2:
        raise UsageError(f"way must be 2 or more, not {way}")
    if len(members) < way:
        raise InputError(
            data.path, f"has {len(members)} classes with enough examples; lower --way or --shot"
        )
    training_labels = set(map(normalize_label, matcher.directory.get_labels()))
    if overlap := [label for label in members if normalize_label(label) in training_labels]:
        log.warning(
            f"The matcher was trained on {', '.join(overlap[:10])}, so its accuracy is optimistic."
        )
    sampler = EpisodeSampler(list(members.values()), sources, way, config.shot, config.queries)
    episodes = list(
        sampler.iter_episodes(config.seed, context.distributed.get_shard(range(config.episodes)))
    )
    network = load_matcher_network(matcher.directory).to(context.torch_device)
    means = l2_normalize(frames.mean(1))
    results = []
    predictions = track_progress(
        classify_episodes(network, (clips, frames), episodes), len(episodes), "Episodes"
    )
    for (support, queries), predicted in zip(episodes, predictions, strict=True):
        nearest = (means[queries] @ l2_normalize(means[support].mean(1)).T).argmax(2)
        pairs = np.column_stack([queries.ravel(), queries[predicted.ravel(), 0]]).tolist()
        results.append(
            (compute_episode_accuracy(predicted), compute_episode_accuracy(nearest), pairs)
        )
    accuracies, baseline_accuracies, matched = zip(
        *context.distributed.gather(results), strict=True
    )
    records = (
        (index, examples[row], examples[match])
        for index, pairs in enumerate(matched)
        for row, match in pairs
    )
    write_json_lines(
        out,
        (
            {"episode": n, "source": e.name, "truth": e.label, "label": match.label}
            for n, e, match in records
        ),
    )
    return Evaluation(
        "matcher",
        config.episodes,
        way=way,
        shot=config.shot,
        accuracy=round(float(np.mean(accuracies)), 4),
        ci95=round(float(1.96 * np.std(accuracies) / len(accuracies) ** 0.5), 4),
        baselines={"class_mean": {"accuracy": round(float(np.mean(baseline_accuracies)), 4)}},
    )
