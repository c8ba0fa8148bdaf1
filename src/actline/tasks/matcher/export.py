"""Matchers and taught models as ONNX files, and their cost."""

from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from actline.encoders.extra_network import ExtraEncoder, resample_clips
from actline.encoders.sampling import ClipSampler
from actline.errors import UsageError
from actline.exporters.onnx_model import ExportSpec, describe_sampling, generate_example_clips
from actline.models.cross_transformer import group_by_class
from actline.models.feature_groups import l2_normalize
from actline.models.layers import FunctionModule
from actline.models.preprocessing import Preprocessing
from actline.models.trx import TRX
from actline.runtime.devices import DeviceConfig
from actline.runtime.graphs import Cost, build_batched_encoder, build_video_graph, measure_cost
from actline.runtime.model_directory import ModelDirectory
from actline.runtime.spec import Graph, GraphSpec
from actline.tasks.matcher.config import MatcherConfig
from actline.tasks.matcher.network import load_matcher_network
from actline.tasks.matcher.predict import Matcher, TaughtHead


def _classify_episode(encoder: nn.Module, matcher: TRX, support: Tensor, queries: Tensor) -> Tensor:
    """Clips [C, K, T, H, W, 3] and [Q, T, H, W, 3] -> probabilities [Q, C]."""
    count = support.shape[0] * support.shape[1]
    tuples = matcher.embed(*encoder(torch.cat([support.flatten(0, 1), queries]))[:2])
    logits = matcher.classify(tuples[:count].unflatten(0, support.shape[:2]), tuples[count:])
    return logits.softmax(1)


def _classify_taught(
    sampler: ClipSampler,
    encoder: nn.Module,
    matcher: TRX,
    support: Tensor,
    mask: Tensor,
    gains: Tensor,
    extra_heads: nn.ModuleList,
    pixels: Tensor,
) -> tuple[Tensor, Tensor]:
    """The embedded `support` is padded to [C, K, ...], where `mask` [C, K] is False."""
    outputs = encoder(resample_clips(pixels, sampler))
    clip, frames = (output.mean(0, keepdim=True) for output in outputs[:2])
    logits = matcher.compare(matcher.embed(clip, frames), support, mask[None])[0] @ gains
    for head in extra_heads:
        logits = logits + head(pixels).mean(0)
    return logits.softmax(0), l2_normalize(clip[0])


def _load_modules(directory: ModelDirectory) -> tuple[Matcher, TRX, nn.Module]:
    matcher = Matcher(directory, DeviceConfig.from_options("cpu"))
    network = load_matcher_network(directory)
    return matcher, network, network.tower or build_batched_encoder(matcher.extractor.main.model)


def build_matcher_export(directory: ModelDirectory) -> ExportSpec:
    matcher, network, encoder = _load_modules(directory)
    sampler = matcher.config.sampler
    inputs = {
        "support": generate_example_clips(sampler, 3, 2),
        "queries": generate_example_clips(sampler, 2).flip(2),
    }
    module = FunctionModule(_classify_episode, encoder, network)
    return ExportSpec(
        module, inputs, ["probabilities"], describe_sampling(sampler), (), {0: (0, 1), 1: (0,)}
    )


def build_taught_export(directory: ModelDirectory) -> ExportSpec:
    matcher, network, encoder = _load_modules(directory)
    taught, extra_heads = TaughtHead(matcher), nn.ModuleList()
    if taught.extra_encoder and taught.prototypes:
        linear = nn.Linear(*taught.prototypes.weight.shape[::-1])
        linear.load_state_dict(
            {k: torch.from_numpy(v) for k, v in taught.prototypes._asdict().items()}
        )
        extra_heads.append(nn.Sequential(ExtraEncoder(taught.extra_encoder), linear))
    clips, frames, classes, gains = map(torch.from_numpy, (*taught.examples, taught.gains))
    indices, mask = group_by_class(classes)
    classify, support = (
        partial(_classify_taught, matcher.config.sampler),
        network.embed(clips, frames),
    )
    module = FunctionModule(classify, encoder, network, support[indices], mask, gains, extra_heads)
    return ExportSpec.from_classifier(
        module, taught.extractor.sampler, directory.get_labels(), taught.views
    )


def load_matcher_module(directory: ModelDirectory) -> TRX:
    """Load TRX with its frozen encoder, and with the examples of a taught model."""
    matcher, network, tower = _load_modules(directory)
    if encoder := matcher.config.encoder:
        network.tower, sampler = tower.requires_grad_(False), encoder.sampler
        network.preprocessing = Preprocessing(
            sampler.side, sampler.frames, *encoder.normalization, sampler.crop
        )
    if taught := matcher.load_head():
        if taught.prototypes:
            raise UsageError(f"{directory.name} reads a second encoder, which TRX does not have")
        clips, frames, classes = map(torch.from_numpy, taught.examples)
        features = torch.cat([clips[:, None], frames], 1) if matcher.config.cues else frames
        network.support_features, network.support_labels = nn.Buffer(features), nn.Buffer(classes)
        network.labels = directory.get_labels()
    return network


def measure_taught_cost(directory: ModelDirectory) -> Cost:
    """The cost of one query against the taught examples."""
    head = TaughtHead(Matcher(directory, DeviceConfig.from_options("cpu")))
    cost = measure_matcher_cost(directory, len(head.examples.classes))
    if not (head.extra_encoder and head.prototypes):
        return cost
    extra_cost = measure_cost(nn.Identity(), head.extra_encoder.model.build()[Graph.VIDEO])
    return Cost(cost.parameters + extra_cost.parameters, round(cost.gmacs + extra_cost.gmacs, 4))


def measure_matcher_cost(directory: ModelDirectory, count: int = 25) -> Cost:
    """The cost of one query against `count` examples, by default a 5-way 5-shot episode."""
    network = load_matcher_network(directory)
    config = MatcherConfig.from_directory(directory)
    for head in network.heads:
        head.config = replace(config, shortcut=False)
    video = torch.ones(1, config.features), torch.ones(1, config.frames, config.features)
    query = network.embed(*video).detach()
    episode = query, query.expand(1, count, -1, -1, -1), torch.ones(1, 1, count, dtype=torch.bool)
    encoder = (
        config.encoder.model.build()[Graph.VIDEO]
        if config.encoder
        else build_video_graph(cast(nn.Module, network.tower), config.frames, config.side)
    )
    embed, compare = (FunctionModule(f, network) for f in (TRX.embed, TRX.compare))
    return measure_cost(network, encoder, GraphSpec(embed, video), GraphSpec(compare, episode))
