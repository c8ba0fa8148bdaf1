"""Scorers as ONNX files, and their cost."""

from dataclasses import asdict
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from actline.encoders.extra_network import ExtraEncoder, resample_clips
from actline.encoders.registry import get_encoder
from actline.encoders.sampling import ClipSampler
from actline.exporters.onnx_model import ExportSpec, describe_sampling, generate_example_clips
from actline.models.layers import FunctionModule
from actline.models.saldl import ScoreHead
from actline.runtime.devices import DeviceConfig
from actline.runtime.graphs import Cost, measure_cost
from actline.runtime.model_directory import ModelDirectory
from actline.runtime.spec import Graph
from actline.tasks.scorer.config import (
    get_cue_widths,
    get_extra_encoders,
    get_scorer_sampler,
    read_scorer_config,
)
from actline.tasks.scorer.features import get_encoded_positions, pool_centre
from actline.tasks.scorer.network import build_scorer_graphs, load_scorer_network
from actline.tasks.scorer.predict import Scorer


def _predict_distributions(
    sampler: ClipSampler,
    encoder: nn.Module,
    pool: nn.Module,
    extras: nn.ModuleList,
    head: ScoreHead,
    pixels: Tensor,
    cues: Tensor | None = None,
    alignment: Tensor | None = None,
) -> Tensor:
    """Clips [S, T, H, W, 3] -> each part's distribution [J, m]."""
    config = head.config
    if config.frame_stride > 1:  # As in `FeatureExtractor`, the nearest frames fill the gaps.
        positions = get_encoded_positions(config)
        _, frames, *context = encoder(pixels[:, list(positions)])
        nearest = abs(np.arange(pixels.shape[1])[:, None] - positions).argmin(1).tolist()
        clips = torch.stack([pool(each)[0] for each in frames[:, nearest].unbind()])
    else:
        clips, _, *context = encoder(resample_clips(pixels, sampler))
    features = torch.cat([clips, *(extra(pixels) for extra in extras)], 1)
    if alignment is not None:
        features = alignment @ torch.cat([features, pool_centre(context[0])], 1)
    if cues is not None:
        features = torch.cat([features, cues], 1)
    return head.predict_without_each_clip(features)[0]


def build_scorer_export(directory: ModelDirectory) -> ExportSpec:
    scorer, network = (
        Scorer(directory, DeviceConfig.from_options("cpu")),
        load_scorer_network(directory),
    )
    config, sampler = scorer.config, get_scorer_sampler(scorer.config)
    inputs = {"pixels": generate_example_clips(sampler, config.clips)}
    sampling = describe_sampling(sampler) | {"clips": config.clips}
    pool: nn.Module = nn.Identity()
    if network.tower:
        backbone: nn.Module = network.tower
        backbone_sampler = sampler
        sampling |= {"sampled_frames": config.frames, "starts": config.starts}
    else:
        encoder = get_encoder(config.backbone)
        graphs, backbone_sampler = encoder.model.build(), encoder.sampler
        backbone, pool = (
            graphs[Graph.VIDEO].module.get_submodule("encoder"),
            graphs[Graph.POOL].module,
        )
        centre = network.head.centre.expand(config.clips, -1)
        inputs["cues"] = centre[:, -sum(get_cue_widths(config).values()) :].contiguous()
        if config.stages:
            inputs["alignment"] = torch.eye(config.clips)
        sampling |= {"cues": get_cue_widths(config), "rate": config.rate}
    extras = nn.ModuleList(map(ExtraEncoder, get_extra_encoders(config)))
    module = FunctionModule(
        partial(_predict_distributions, backbone_sampler), backbone, pool, extras, network.head
    )
    decoding = {"scale": asdict(scorer.scale), "calibration": asdict(scorer.calibration)}
    return ExportSpec(
        module, inputs, ["distributions"], sampling, scorer.scale.names, decoding=decoding
    )


def measure_scorer_cost(directory: ModelDirectory) -> Cost:
    """The cost of scoring one attempt."""
    graphs, config = build_scorer_graphs(directory), read_scorer_config(directory)
    head = graphs[Graph.HEAD]
    encoder = graphs.get(Graph.VIDEO) or get_encoder(config.backbone).model.build()[Graph.VIDEO]
    extras = (extra.model.build()[Graph.VIDEO] for extra in get_extra_encoders(config))
    parameters, gmacs = measure_cost(head.module, encoder, *extras)
    return Cost(
        parameters,
        round(
            config.clips * gmacs / config.frame_stride + measure_cost(head.module, head).gmacs, 4
        ),
    )
