"""A transformers detection model as a graph from pixels to people."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actline.models.layers import FunctionModule
from actline.runtime.spec import Graph, Graphs, GraphSpec
from actline.tasks.tracker.checkpoint import DetectorCheckpoint, Size

_RUN_LENGTH = 32  # pixels; it divides the width of an input of dynamic size


def _detect_people(
    checkpoint: DetectorCheckpoint, gain: Tensor, offset: Tensor, model: Any, pixels: Tensor
) -> tuple[Tensor, Tensor]:
    """[H, W, 3] -> scores [Q], and boxes [Q, 4]: centre and size as fractions of the image."""
    # ONNX Runtime is slow to broadcast over three channels, so `gain` repeats them.
    normalized = (pixels.reshape(-1, len(gain)).float() * gain + offset).reshape(pixels.shape)
    outputs = model(pixel_values=normalized.permute(2, 0, 1)[None])
    logits, classes = outputs.logits[0], list(checkpoint.class_indices)
    if checkpoint.has_softmax:
        return logits.softmax(-1)[:, classes].sum(-1), outputs.pred_boxes[0]
    return logits[:, classes].amax(-1).sigmoid(), outputs.pred_boxes[0]


def _generate_calibration_images() -> Iterator[tuple[Tensor]]:
    """Yield the sample photographs that Matplotlib and scikit-learn install."""
    from matplotlib.cbook import get_sample_data
    from PIL import Image
    from sklearn.datasets import load_sample_images

    with Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as photograph:
        portrait = photograph.resize((384, 450))
    for image in load_sample_images().images:
        yield (torch.tensor(np.array(Image.fromarray(image).resize((480, 320)))),)
    yield (torch.tensor(np.array(portrait)),)


def build_detector_graphs(checkpoint: DetectorCheckpoint, size: Size | None) -> Graphs:
    """Build the graph for images of `size`, or if that is None for any multiples of 32."""
    from transformers import AutoModelForObjectDetection

    model = checkpoint.weights.load(AutoModelForObjectDetection)
    mean, std = (
        torch.tensor(values, dtype=torch.float32).repeat(1 if size else _RUN_LENGTH)
        for values in (checkpoint.mean, checkpoint.std)
    )
    module = FunctionModule(
        partial(_detect_people, checkpoint), 1 / (255 * std), -mean / std, model
    )
    width, height = size or (640, 480)
    example = (torch.zeros(height, width, 3, dtype=torch.uint8),)
    if size:
        return {Graph.DETECT: GraphSpec(module, example)}
    layers = *model.model.encoder.layers, *model.model.decoder.layers
    mlps = nn.ModuleList(layer.mlp for layer in layers)
    images, resnet = _generate_calibration_images(), model.model.backbone.model
    return {Graph.DETECT: GraphSpec(module, example, {0: (0, 1)}, mlps, images, resnet)}
