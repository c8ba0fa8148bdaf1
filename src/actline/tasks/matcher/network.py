"""Building and loading a matcher's TRX, and its inference graphs."""

from functools import partial

import torch

from actline.models.layers import FunctionModule
from actline.models.trx import TRX
from actline.runtime.graphs import build_video_graph
from actline.runtime.model_directory import ModelDirectory
from actline.runtime.spec import Graph, Graphs, GraphSpec
from actline.runtime.state_dicts import load_network
from actline.tasks.matcher.config import MatcherConfig


def build_matcher_network(config: MatcherConfig) -> TRX:
    """A frozen encoder is not part of it, since its features are cached."""
    return TRX(config, config.encoder.width if config.encoder else None)


def load_matcher_network(directory: ModelDirectory) -> TRX:
    config = MatcherConfig.from_directory(directory)
    return load_network(directory, partial(build_matcher_network, config))


def build_matcher_graphs(directory: ModelDirectory) -> Graphs:
    network = load_matcher_network(directory)
    config = MatcherConfig.from_directory(directory)
    videos = torch.ones(7, config.features), torch.ones(7, config.frames, config.features)
    tuples = network.embed(*videos).detach()
    episode = tuples[:2].clone(), tuples[None].clone(), torch.ones(2, 1, 7, dtype=torch.bool)
    held_out = torch.zeros(7, 5, len(network.heads)), torch.ones(7, 5), torch.ones(7)
    graphs = {
        Graph.DESCRIBE: GraphSpec(
            FunctionModule(TRX.describe, network), videos, {0: (0,), 1: (0,)}
        ),
        Graph.EMBED: GraphSpec(FunctionModule(TRX.embed, network), videos, {0: (0,), 1: (0,)}),
        Graph.COMPARE: GraphSpec(
            FunctionModule(TRX.compare, network), episode, {0: (0,), 1: (1,), 2: (0, 2)}
        ),
        Graph.WEIGH: GraphSpec(
            FunctionModule(TRX.weigh, network), held_out, {0: (0, 1), 1: (0, 1), 2: (0,)}
        ),
    }
    if network.tower:
        graphs[Graph.VIDEO] = build_video_graph(network.tower, config.frames, config.side)
    return graphs
