"""Layers shared by several models."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from actline.models.normalization import IMAGENET as IMAGENET, Colour


class FunctionModule(nn.Module):
    """Wraps a function as a module, so that it can be moved to a device or exported.

    Args:
        function: Called as `function(*parts, *inputs)`.
        parts: The modules, parameters and constant tensors that it uses.
    """

    def __init__(self, function: Callable[..., Any], *parts: nn.Module | Tensor) -> None:
        super().__init__()
        self.function, self._names = function, [f"part{n}" for n in range(len(parts))]
        for name, part in zip(self._names, parts, strict=True):
            setattr(self, name, nn.Buffer(part, persistent=False) if type(part) is Tensor else part)

    def forward(self, *inputs: Any) -> tuple[Tensor, ...]:
        outputs = self.function(*(getattr(self, name) for name in self._names), *inputs)
        return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def check_shape(tensor: Tensor, name: str, shape: Sequence[int | str]) -> None:
    """Raise `ValueError` unless `tensor` is floating point with `shape`. A string is any size."""
    if not (
        tensor.is_floating_point()
        and tensor.dim() == len(shape)
        and all(isinstance(n, str) or n == tensor.shape[axis] for axis, n in enumerate(shape))
    ):
        raise ValueError(
            f"`{name}` must be a float tensor of shape [{', '.join(map(str, shape))}], "
            f"not {tensor.dtype} of shape {list(tensor.shape)}"
        )


def build_resnet50() -> Any:
    """Build a randomly initialized ResNet-50."""
    from transformers import ResNetConfig, ResNetModel

    return ResNetModel(ResNetConfig())


def build_sine_table(
    length: int, width: int, base: float = 10_000, dtype: torch.dtype = torch.float64
) -> Tensor:
    """Return sinusoidal position encodings [length, width], computed in `dtype`."""
    channels = torch.arange(width, dtype=dtype)
    angles = torch.arange(length)[:, None] / base ** (channels // 2 * 2 / width)
    return torch.where(channels % 2 == 0, angles.sin(), angles.cos()).float()


def drop_path(branch: Tensor, rate: float, training: bool) -> Tensor:
    """Apply stochastic depth: zero the residual `branch` of each sample with probability `rate`."""
    if not training or not rate:
        return branch
    mask = branch.new_empty(len(branch), *[1] * (branch.dim() - 1)).bernoulli_(1 - rate)
    return branch * mask / (1 - rate)


def zero_init(layer: nn.Linear) -> nn.Linear:
    """Zero-initialize `layer`, so that a residual block ending in it starts as the identity."""
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Standardize(nn.Module):
    def __init__(self, mean: Colour, std: Colour) -> None:
        super().__init__()
        self.normalization = mean, std
        self.mean = nn.Buffer(255 * torch.tensor(mean).view(3, 1, 1), persistent=False)
        self.spread = nn.Buffer(255 * torch.tensor(std).view(3, 1, 1), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """Normalize pixel values in [0, 255]: [N, H, W, 3] -> [N, 3, H, W]."""
        # ONNX Runtime is slow to broadcast over a last axis of three.
        return (pixels.permute(0, 3, 1, 2).to(self.mean.dtype) - self.mean) / self.spread
