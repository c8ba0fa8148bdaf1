"""Training a splitter, for one level or for several that share the Perceiver."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np
import torch

from actline.errors import InputError, UsageError
from actline.files import PathLike
from actline.models.coherence import SnippetEncoder
from actline.models.config import LevelConfig, PerceiverConfig
from actline.results import Level
from actline.runtime.model_directory import ModelDirectory
from actline.runtime.pretrained import RESNET
from actline.runtime.state_dicts import load_resnet_weights
from actline.tasks.splitter.annotations import (
    BoundaryData,
    infer_event_timing,
    read_boundaries,
    resolve_level,
)
from actline.tasks.splitter.config import (
    DEFAULT_METHOD,
    EVENT_FINE_TUNING,
    SplitterTrainConfig,
    get_splitter_presets,
    read_splitter_config,
)
from actline.tasks.splitter.data import LabelledSequence, SequenceReader
from actline.tasks.splitter.network import SplitterNetwork, load_splitter_network
from actline.tasks.splitter.stages import CoherenceStage, LevelData, PerceiverStage
from actline.tasks.splitter.validation import BoundaryMetric, SplitterOutput
from actline.training.config import choose_config
from actline.training.context import TrainingContext
from actline.training.loop import fit
from actline.training.splits import sample_held_out_groups
from actline.training.train_result import TrainResult, build_provenance

log = logging.getLogger("actline")

_BLENDS = (0.0, 0.25, 0.5, 0.75, 1.0)


def train_splitter(
    context: TrainingContext,
    data: PathLike,
    *,
    method: str = DEFAULT_METHOD,
    level: Level | None = None,
    also: Mapping[Level, PathLike] | None = None,
    init: PathLike | None = None,
    **options: object,
) -> TrainResult:
    """Train a splitter. See `actline.train` for the parameters."""
    paths = [(level, data), *(also or {}).items()]
    requests = [(read_boundaries(path), name) for name, path in paths]
    datasets = {resolve_level(dataset, name): dataset for dataset, name in requests}
    if len(datasets) < len(requests):
        raise UsageError("`data` and `also` must have different levels")
    initial = open_initial_model(list(datasets), method, init, options)
    configs = {
        name: resolve_config(
            name, method, initial, add_event_timing(dataset, name, method, options)
        )
        for name, dataset in datasets.items()
    }
    levels = [
        split_sequences(
            dataset,
            name,
            configs[name],
            SequenceReader(name, configs[name], context).read_all(dataset),
        )
        for name, dataset in datasets.items()
    ]
    network, validation = fit_splitter(context, levels, initial)
    inherited = initial.metadata if initial else {}
    model_fields = PerceiverConfig.get_field_names() | LevelConfig.get_field_names()
    pretrained = (
        RESNET if any(config.encoder == "resnet50" for config in network.levels.values()) else None
    )
    metadata = {
        "method": method,
        "options": asdict(levels[0].config.extract_subset(PerceiverConfig)),
        "levels": {name: asdict(config) for name, config in network.levels.items()},
        "training": {
            name: {k: v for k, v in asdict(config).items() if k not in model_fields}
            for name, config in configs.items()
        },
        "validation": {
            name: validation.get(name) or inherited["validation"][name] for name in network.levels
        },
        **build_provenance(
            *(dataset.path for dataset in datasets.values()),
            pretrained=pretrained,
            start=inherited.get("origin", ""),
        ),
    }
    return TrainResult(metadata, network.cpu().state_dict())


def open_initial_model(
    levels: list[Level], method: str, init: PathLike | None, options: Mapping[str, object]
) -> ModelDirectory | None:
    is_default = method == DEFAULT_METHOD and "encoder" not in options
    if init is None and is_default and levels in (["shot"], ["event"]):
        init = f"perceiver-{levels[0]}"  # Small data sets train slowly or poorly from scratch.
    return None if init is None or init == "none" else ModelDirectory.open(init)


def add_event_timing(
    data: BoundaryData, level: Level, method: str, options: Mapping[str, object]
) -> Mapping[str, object]:
    """Return `options` with the `rate` and `tolerance` that `data` requires as defaults."""
    if level != "event" or method != DEFAULT_METHOD or not (timing := infer_event_timing(data)):
        return options
    options = {**timing, **options}
    log.info(f"The events are short: rate={options['rate']}, tolerance={options['tolerance']} s.")
    return options


def resolve_config(
    level: Level, method: str, initial: ModelDirectory | None, options: Mapping[str, object]
) -> SplitterTrainConfig:
    """Merge the preset, the options of `initial` and `options`, in increasing priority."""
    values: dict[str, object] = {"tune": False} if options.keys() & {"blend", "threshold"} else {}
    if initial:
        shared, levels = read_splitter_config(initial)
        values |= asdict(shared) | (asdict(levels[level]) if level in levels else {})
        keeps_encoder = level in levels and "encoder" not in options
        if level == "event" and method == DEFAULT_METHOD and keeps_encoder:
            values |= EVENT_FINE_TUNING
    config = choose_config(
        SplitterTrainConfig, get_splitter_presets(level), method, {**values, **options}
    )
    if (config.encoder == "similarity") != (level == "scene"):
        raise UsageError(f"encoder={config.encoder!r} does not support level={level!r}")
    if config.queries_only and not initial:
        raise UsageError("`queries_only` requires `init`, a model to fine-tune")
    return config


def split_sequences(
    data: BoundaryData,
    level: Level,
    config: SplitterTrainConfig,
    sequences: Iterable[LabelledSequence],
) -> LevelData:
    """Split off the data's `val` subset, or else held-out groups. The `test` subset is dropped."""
    sequences = [sequence for sequence in sequences if sequence.item.subset != "test"]
    groups = {s.item.group for s in sequences}
    held_out = {s.item.group for s in sequences if s.item.subset == "val"}
    if not 0 < len(held_out) < len(groups):
        if len(labelled := {s.item.group for s in sequences if len(s.get_boundaries())}) < 2:
            raise InputError(
                data.path, "requires readable videos with boundaries in at least two groups"
            )
        held_out = sample_held_out_groups(list(labelled), config.validation_share, config.seed)
        if len(groups - labelled) > 1:
            held_out |= sample_held_out_groups(
                list(groups - labelled), config.validation_share, config.seed
            )
    training = [s for s in sequences if s.item.group not in held_out]
    validation = [s for s in sequences if s.item.group in held_out]
    return LevelData(
        BoundaryMetric(level, config.tolerance, data.benchmark), config, training, validation
    )


def fit_splitter(
    context: TrainingContext, levels: Sequence[LevelData], initial: ModelDirectory | None
) -> tuple[SplitterNetwork, dict[Level, dict[str, float]]]:
    """Return the trained network and each level's validation metrics."""
    config, pretrained = levels[0].config, initial and load_splitter_network(initial)
    # The initial model's other levels stay valid only if the shared layers are frozen.
    configs = dict(pretrained.levels) if pretrained and config.queries_only else {}
    configs |= {data.level: data.config.extract_subset(LevelConfig) for data in levels}
    revision = initial and initial.revision
    torch.manual_seed(config.seed)
    network = SplitterNetwork(config.extract_subset(PerceiverConfig), configs)
    for encoder in network.encoders.values():
        if isinstance(encoder, SnippetEncoder):
            encoder.resnet.load_state_dict(load_resnet_weights())
    if pretrained:
        shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
        network.load_state_dict(
            {n: t for n, t in pretrained.state_dict().items() if shapes.get(n) == t.shape},
            strict=False,
        )
    for data in levels:
        log.info(
            f"Training for {data.level}s on {len(data.training)} videos, "
            f"validating on {len(data.validation)}."
        )
        _warn_if_dense(data)
        if data.config.epochs:
            fit(CoherenceStage(network, data, revision, context), data.config, context)
    fit(stage := PerceiverStage(network, levels, revision, context), config, context)
    return network, {
        data.level: _tune_level(network, data, stage.predict(data.level)) for data in levels
    }


def _tune_level(
    network: SplitterNetwork, data: LevelData, outputs: list[SplitterOutput]
) -> dict[str, float]:
    """Tune the level's `blend` and `threshold`, and return cross-validated metrics."""
    # Scene data is too small to compare many blends, so try only 0 and the configured one.
    metric, blends = data.metric, [0.0, data.config.blend] if data.level == "scene" else _BLENDS
    if data.config.tune:
        blend, threshold = metric.tune(outputs, blends)
        network.levels[data.level] = replace(
            network.levels[data.level], blend=blend, threshold=threshold
        )
    if len(outputs) < 2:
        log.warning("One validation video is too few for metrics; see `evaluate splitter`.")
        return {"count": len(outputs)}
    tuned = metric.cross_tune(outputs, blends) if data.config.tune else outputs
    metrics = metric.compute_metrics(tuned)
    for name, blend in (("scores", 0.0), ("proposals", 1.0)):
        metrics[f"{name}_alone_f1"] = round(
            metric.count_hits(metric.cross_tune(outputs, [blend])).f1, 4
        )
    return {"count": len(outputs), **metrics}


def _warn_if_dense(data: LevelData) -> None:
    config = data.config
    centers = [np.sort(sequence.get_boundaries().mean(1)) for sequence in data.training]
    counts = np.concatenate(
        [np.searchsorted(m, m + config.window) - np.arange(len(m)) for m in centers]
    )
    if np.mean(counts > config.proposals) > 0.1:
        log.warning(
            f"Over 10% of windows have more boundaries than proposals={config.proposals} and "
            "will rely on the coherence scores alone. "
            f"Set proposals={int(np.quantile(counts, 0.95))} for this data."
        )
