"""Both stages of the splitter, for one level of boundary or for several."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from actline.models.coherence import make_coherence_encoder
from actline.models.config import COHERENCE_ENCODERS, LevelConfig, PerceiverConfig
from actline.models.layers import FunctionModule
from actline.models.temporal_perceiver import TemporalPerceiver
from actline.results import Level
from actline.runtime.model_directory import ModelDirectory
from actline.runtime.spec import Graph, Graphs, GraphSpec
from actline.runtime.state_dicts import load_network
from actline.tasks.splitter.config import read_splitter_config


class SplitterNetwork(nn.Module):
    def __init__(self, config: PerceiverConfig, levels: Mapping[Level, LevelConfig]) -> None:
        super().__init__()
        self.levels = dict(levels)
        self.encoders = nn.ModuleDict(
            {name: make_coherence_encoder(s.encoder) for name, s in levels.items()}
        )
        level_specs: dict[str, tuple[LevelConfig, int]] = {
            name: (s, COHERENCE_ENCODERS[s.encoder].features) for name, s in levels.items()
        }
        self.perceiver = TemporalPerceiver(config, level_specs)


def score_samples(encoder: nn.Module, samples: Tensor) -> tuple[Tensor, Tensor]:
    """Run the first stage: samples [T, ...] -> features [T, C], scores [T, 2]."""
    features, logits = encoder(samples[None])
    return features[0], logits[0].sigmoid()


def propose_boundaries(
    level: Level, perceiver: TemporalPerceiver, features: Tensor, valid: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the second stage: windows [B, N, C] -> confidences and positions [B, Q]."""
    return perceiver.decode_boundaries(perceiver(features, valid, level))


def build_level_graphs(network: SplitterNetwork, level: Level) -> Graphs:
    config = network.levels[level]
    shape, width = COHERENCE_ENCODERS[config.encoder][:2]
    samples = torch.zeros(70, *shape, dtype=torch.uint8 if len(shape) == 3 else torch.float32)
    windows = torch.zeros(2, config.window, width), torch.ones(2, config.window, dtype=torch.bool)
    return {
        Graph.SCORES: GraphSpec(
            FunctionModule(score_samples, network.encoders[level]), (samples,), {0: (0,)}
        ),
        Graph.PROPOSALS: GraphSpec(
            FunctionModule(partial(propose_boundaries, level), network.perceiver),
            windows,
            {0: (0,), 1: (0,)},
        ),
    }


def load_splitter_network(directory: ModelDirectory) -> SplitterNetwork:
    return load_network(directory, partial(SplitterNetwork, *read_splitter_config(directory)))
