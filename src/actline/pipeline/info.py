"""Describing a model: its task, size, cost and provenance."""

import torch
from torch import nn

from actline.encoders.names import UNTRAINED
from actline.encoders.registry import resolve_recognizer_encoder
from actline.encoders.spec import EncoderSpec
from actline.errors import UsageError
from actline.files import PathLike
from actline.model_results import ModelInfo
from actline.models.backbone import build_random_backbone
from actline.runtime.graphs import Cost, measure_cost
from actline.runtime.model_directory import ModelDirectory
from actline.runtime.spec import Graph
from actline.tasks.labels import load_kinetics_labels
from actline.tasks.recognizer.config import RecognizerConfig, build_untrained_config
from actline.tasks.recognizer.export import measure_network_cost
from actline.tasks.recognizer.network import build_recognizer_network
from actline.tasks.registry import get_model_task


def info(model: PathLike, **switches: object) -> ModelInfo:
    """Describe a model.

    Args:
        model: A model directory, a built-in name, or a transformers checkpoint.
        **switches: Architecture options of "mqtsformer-b16" or "mapformer-s12".

    Returns:
        Its task, size, cost, labels, origin and licence.
    """
    return describe_model(model, switches, measures_cost=True)


def describe_model(
    model: PathLike, switches: dict[str, object], *, measures_cost: bool
) -> ModelInfo:
    """Measuring runs the network. Without `measures_cost`, a model directory's cost is 0."""
    if (name := str(model)) in UNTRAINED:
        return _describe_untrained(name, build_untrained_config(name, switches))
    if switches:
        raise UsageError(f"switches require model to be {' or '.join(UNTRAINED)}, not {name!r}")
    if encoder := resolve_recognizer_encoder(model):
        return _describe_encoder(name, encoder)
    directory = ModelDirectory.open(model)
    task = get_model_task(directory)
    with directory.parse_metadata(task.name) as metadata:
        method, origin, licence = (str(metadata[key]) for key in ("method", "origin", "licence"))
    cost = task.measure_cost(directory) if measures_cost else Cost(0, 0)
    labels = task.get_labels(directory)
    return ModelInfo(
        name, task.name, method, *cost, labels, origin, licence, metadata.get("validation")
    )


def _describe_encoder(name: str, encoder: EncoderSpec) -> ModelInfo:
    graphs, weights = encoder.graph_builder(encoder), encoder.weights
    cost = measure_cost(nn.ModuleList(g.module for g in graphs.values()), graphs[Graph.VIDEO])
    labels = tuple(load_kinetics_labels()) if encoder.text else encoder.labels
    task = "recognizer" if labels else "encoder"
    origin = f"{weights.repository} at {weights.revision}, trained on {encoder.trained_on}"
    method = encoder.title.split()[0].lower() if encoder.is_built_in else encoder.model_type
    return ModelInfo(name, task, method, *cost, labels, origin, weights.licence)


def _describe_untrained(name: str, config: RecognizerConfig) -> ModelInfo:
    labels, licence, origin = tuple(map(str, range(100))), "MIT", "untrained"
    if config.encoder:
        weights = config.encoder.weights
        labels, licence = tuple(load_kinetics_labels()), weights.licence
        origin = f"untrained, around {weights.repository} at {weights.revision}"
    with torch.device("meta"):
        backbone = build_random_backbone() if config.host else None
        cost = measure_network_cost(build_recognizer_network(config, len(labels), backbone), config)
    return ModelInfo(name, "recognizer", config.network, *cost, labels, origin, licence)
