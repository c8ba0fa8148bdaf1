"""ONNX export and compute cost of a splitter."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from actline.exporters.onnx_model import ExportSpec
from actline.models.config import COHERENCE_ENCODERS
from actline.models.layers import FunctionModule
from actline.results import Level
from actline.runtime.graphs import Cost, measure_cost
from actline.runtime.model_directory import ModelDirectory
from actline.tasks.splitter.config import select_level
from actline.tasks.splitter.network import build_level_graphs, load_splitter_network
from actline.tasks.splitter.peaks import get_window_starts, locate_proposals


def _find_boundaries(
    window: int, scorer: nn.Module, proposer: nn.Module, samples: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """[T, ...] -> scores [T, 2], and each proposal's confidence and position in samples."""
    features, scores = scorer(samples)
    sample_count = features.shape[0]
    offsets = torch.arange((sample_count + window - 1) // window)[:, None] * window
    rows = get_window_starts(offsets, sample_count, window) + torch.arange(window)
    valid = rows < sample_count
    confidences, positions = proposer(features[rows * valid] * valid[..., None], valid)
    positions, keep_mask = locate_proposals(positions, offsets, sample_count, window)
    return scores, (confidences * keep_mask).flatten(), positions.flatten()


def build_splitter_export(directory: ModelDirectory, level: Level | None) -> ExportSpec:
    level, network = select_level(directory, level), load_splitter_network(directory)
    config, rng = network.levels[level], torch.Generator().manual_seed(0)
    shape = COHERENCE_ENCODERS[config.encoder].sample_shape
    stages = build_level_graphs(network, level).values()
    # Slow drift with a jump at every tenth sample, so that there are boundaries to find.
    scenes = torch.rand(config.window // 5 + 1, *shape, generator=rng).repeat_interleave(10, 0)
    # Add noise: float32 distances between near-equal samples are mostly rounding error.
    drift = (torch.arange(len(scenes)) % 10 / 10).reshape(-1, *[1] * len(shape))
    samples = 0.6 * scenes + 0.3 * drift + 0.1 * torch.rand(scenes.shape, generator=rng)
    return ExportSpec(
        FunctionModule(
            partial(_find_boundaries, config.window), *(stage.module for stage in stages)
        ),
        {"samples": (255 * samples).byte() if len(shape) == 3 else samples},
        ["scores", "confidences", "positions"],
        {"encoder": config.encoder, "shape": shape, "rate": config.rate},
        [level],
        {0: (0,)},
        {"threshold": config.threshold, "blend": config.blend},
    )


def measure_splitter_cost(directory: ModelDirectory) -> Cost:
    """Measure the cost of one window of the model's first level."""
    network, level = load_splitter_network(directory), select_level(directory, None)
    scores, proposals = build_level_graphs(network, level).values()
    scores = replace(scores, example=(scores.example[0][[0] * network.levels[level].window],))
    return measure_cost(
        network, scores, replace(proposals, example=tuple(x[:1] for x in proposals.example))
    )
