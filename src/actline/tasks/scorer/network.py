"""Loading the scorer's network, and building its inference graphs."""

from functools import partial

import torch

from actline.models.layers import FunctionModule
from actline.models.saldl import SALDL, ScoreHead
from actline.runtime.graphs import build_video_graph
from actline.runtime.model_directory import ModelDirectory
from actline.runtime.spec import Graph, Graphs, GraphSpec
from actline.runtime.state_dicts import load_network
from actline.tasks.scorer.config import read_scorer_config


def load_scorer_network(directory: ModelDirectory) -> SALDL:
    return load_network(directory, partial(SALDL, read_scorer_config(directory)))


def build_scorer_graphs(directory: ModelDirectory) -> Graphs:
    network = load_scorer_network(directory)
    config, head = network.config, FunctionModule(ScoreHead.predict_without_each_clip, network.head)
    graphs = {Graph.HEAD: GraphSpec(head, (torch.zeros(config.clips, config.features),))}
    if network.tower:
        graphs[Graph.VIDEO] = build_video_graph(network.tower, config.clip_frames, config.side)
    return graphs
