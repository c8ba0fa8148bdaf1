"""Building, exporting and measuring graphs, in PyTorch."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from actline.runtime.spec import Graph, GraphSpec, ModelSpec


class UnbatchedEncoder(nn.Module):
    """An encoder without its batch axis. In int8, a batch would share one quantization scale."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return tuple(output[0] for output in self.encoder(pixels[None]))


def build_video_graph(
    encoder: nn.Module, frame_count: int, image_size: int, quantizable: nn.Module | None = None
) -> GraphSpec:
    """Build the graph of a network whose input is pixels.

    Args:
        encoder: Maps uint8 [B, T, H, W, 3] to a tuple that begins with clip and frame features.
        frame_count: T.
        image_size: H and W.
        quantizable: The submodule whose linear layers may be quantized to int8.

    Returns:
        Its graph, which takes one clip.
    """
    example = torch.zeros(frame_count, image_size, image_size, 3, dtype=torch.uint8)
    return GraphSpec(
        UnbatchedEncoder(encoder),
        (example,),
        {},
        quantizable,
        generate_noise_clips(frame_count, image_size),
    )


def build_batched_encoder(model: ModelSpec) -> nn.Module:
    """Build the network of a model's video graph, with its batch axis."""
    return cast(UnbatchedEncoder, model.build()[Graph.VIDEO].module).encoder


def generate_noise_clips(frame_count: int, image_size: int) -> Iterator[tuple[Tensor]]:
    """Yield calibration clips of multi-scale noise, which approximates natural images."""
    generator = torch.Generator().manual_seed(0)
    for mode in ("bilinear", "nearest") * (1 if frame_count > 1 else 2):
        pixels = torch.zeros(frame_count, 3, image_size, image_size)
        for grid_size in (2, 5, 11, 23, 56):
            noise = torch.randn(frame_count, 4, grid_size, grid_size, generator=generator)
            coloured = noise[:, :1] + 0.5 * noise[:, 1:]
            pixels += nn.functional.interpolate(coloured, image_size, mode=mode) / grid_size**0.4
        yield ((40 * pixels + 115).clamp(0, 255).byte().permute(0, 2, 3, 1).contiguous(),)


def to_onnx(
    graph: GraphSpec, inputs: Sequence[str] = (), outputs: Sequence[str] = (), optimize: bool = True
) -> Any:
    shapes = torch.export.ShapesCollection()
    for position, axes in graph.dynamic_axes.items():
        shapes[graph.example[position]] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        return torch.onnx.export(
            graph.module.eval(),
            graph.example,
            input_names=inputs or None,
            output_names=outputs or None,
            dynamic_shapes=shapes.dynamic_shapes(graph.module, graph.example),
            optimize=optimize,
            verbose=False,
        )


class Cost(NamedTuple):
    parameters: int
    gmacs: float


def measure_cost(model: nn.Module, *graphs: GraphSpec) -> Cost:
    """Count the parameters of `model` and `graphs`, and the GMACs of each graph's example."""
    # The FLOP counter does not support the CPU's fused attention kernel.
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        for graph in graphs:
            graph.module.eval().requires_grad_(False)(*graph.example)
    parameters = nn.ModuleList([model, *(graph.module for graph in graphs)]).parameters()
    return Cost(sum(p.numel() for p in parameters), round(int(counter.get_total_flops()) / 2e9, 4))
