"""Recognisers as ONNX files, and their cost."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import cast

import torch
from torch import Tensor, nn

from actline.encoders.sampling import build_view_grid
from actline.encoders.spec import EncoderSpec
from actline.encoders.text import compute_sigmoid_logits, embed_labels
from actline.exporters.onnx_model import ExportSpec
from actline.models.classifier import Classifier
from actline.models.feature_groups import l2_normalize
from actline.models.layers import FunctionModule
from actline.models.mqtsformer import Tammqts
from actline.runtime.devices import DeviceConfig
from actline.runtime.graphs import Cost, UnbatchedEncoder, measure_cost
from actline.runtime.model_directory import ModelDirectory
from actline.runtime.spec import Graph, GraphSpec
from actline.tasks.recognizer.config import RecognizerConfig, build_untrained_config
from actline.tasks.recognizer.network import (
    build_recognizer_network,
    load_pretrained,
    load_with_extras,
    wrap_for_views,
)


def _predict_zero_shot(
    encoder: nn.Module, head: nn.Module, texts: Tensor, pixels: Tensor
) -> tuple[Tensor, Tensor]:
    clip, _, *context = (output[0] for output in encoder(pixels))
    return head(clip, *context, texts)[0].softmax(0), clip


def _predict_classes(encoder: nn.Module, head: nn.Module, pixels: Tensor) -> tuple[Tensor, Tensor]:
    clip = encoder(pixels)[0][0]
    return head(clip)[0].softmax(0), l2_normalize(clip)


def build_encoder_export(encoder: EncoderSpec, labels: Sequence[str]) -> ExportSpec:
    graphs = encoder.model.build()
    tower = cast(UnbatchedEncoder, graphs[Graph.VIDEO].module).encoder
    if not encoder.text:
        module = FunctionModule(_predict_classes, tower, graphs[Graph.HEAD].module)
        return ExportSpec.from_classifier(module, encoder.sampler, labels)
    texts = torch.from_numpy(embed_labels(encoder, DeviceConfig.from_options("cpu"), labels))
    head = (
        graphs[Graph.HEAD].module
        if Graph.HEAD in graphs
        else FunctionModule(compute_sigmoid_logits)
    )
    module = FunctionModule(_predict_zero_shot, tower, head, texts)
    return ExportSpec.from_classifier(module, encoder.sampler, labels)


def build_untrained_export(name: str, labels: Sequence[str]) -> ExportSpec:
    config = build_untrained_config(name, {}).override({"shortcut": True})
    network = build_recognizer_network(config, len(labels), load_pretrained(config))
    return ExportSpec.from_classifier(wrap_for_views(network, config), config.sampler, labels)


def build_recognizer_export(directory: ModelDirectory) -> ExportSpec:
    config = RecognizerConfig.from_directory(directory)
    sampler = config.shared_sampler
    views = build_view_grid(config.temporal_views, config.spatial_views)
    return ExportSpec.from_classifier(
        wrap_for_views(load_with_extras(directory), config), sampler, directory.get_labels(), views
    )


def measure_recognizer_cost(directory: ModelDirectory) -> Cost:
    return measure_network_cost(
        load_with_extras(directory), RecognizerConfig.from_directory(directory)
    )


def measure_network_cost(network: Classifier, config: RecognizerConfig) -> Cost:
    """The cost of one view, without the `shortcut` optimisation, as papers report it."""
    for module in network.modules():
        if isinstance(module, Tammqts):
            module.config = replace(config, shortcut=False)
    frames, image_size, _ = astuple(config.shared_sampler)
    pixels = torch.zeros(1, frames, image_size, image_size, 3).byte()
    return measure_cost(network, GraphSpec(wrap_for_views(network, config), (pixels,)))
