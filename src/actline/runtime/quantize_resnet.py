"""Static int8 quantization of a timm bottleneck ResNet, exported to ONNX Runtime's integer kernels.

Activations stay in uint8 from the stem to the last block. Their scales are fixed by calibration.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


class ActivationStatistics:
    """The range of a module's output and the channel means of its input, over calibration."""

    def __init__(self) -> None:
        self.minimum = self.maximum = 0.0
        self.input_means: list[Tensor] = []

    def update(self, inputs: Tensor, outputs: Tensor) -> None:
        self.minimum = min(self.minimum, float(outputs.min()))
        self.maximum = max(self.maximum, float(outputs.max()))
        self.input_means.append(inputs.mean((0, 2, 3)))


Statistics = Mapping[nn.Module, ActivationStatistics]


def observe_activations(resnet: nn.Module) -> Statistics:
    """Return statistics for each submodule, which its later forward calls update."""
    statistics: defaultdict[nn.Module, ActivationStatistics] = defaultdict(ActivationStatistics)
    for module in set(resnet.modules()) - {resnet, resnet.maxpool}:  # These two are not replaced.
        module.register_forward_hook(lambda m, args, output: statistics[m].update(args[0], output))
    return statistics


class Quantizer(nn.Module):
    """The mapping of a range to uint8. It saturates, so a `minimum` of 0 includes a ReLU."""

    def __init__(self, minimum: float, maximum: float) -> None:
        super().__init__()
        scale = max(maximum - minimum, 1e-6) / 255
        self.scale = nn.Buffer(torch.tensor(scale))
        self.zero_point = nn.Buffer(torch.tensor(round(-minimum / scale), dtype=torch.uint8))

    @property
    def operands(self) -> tuple[Tensor, Tensor]:
        return self.scale, self.zero_point

    def forward(self, x: Tensor) -> Tensor:
        return torch.onnx.ops.symbolic(
            "QuantizeLinear", (x, *self.operands), dtype=torch.uint8, shape=x.shape
        )


class Dequantizer(nn.Module):
    def __init__(self, source: Quantizer) -> None:
        super().__init__()
        self.source = source

    def forward(self, x: Tensor) -> Tensor:
        return torch.onnx.ops.symbolic(
            "DequantizeLinear", (x, *self.source.operands), dtype=torch.float32, shape=x.shape
        )


class Int8Conv(nn.Module):
    """A convolution with its frozen batch norm, from uint8 to uint8, for export only."""

    def __init__(
        self,
        conv: nn.Conv2d,
        norm: Any,
        source: Quantizer,
        target: Quantizer,
        input_mean: Tensor,
        weight_limit: int,
    ) -> None:
        super().__init__()
        gain = norm.weight * (norm.running_var + 1e-5).rsqrt()
        weight, bias = conv.weight * gain.view(-1, 1, 1, 1), norm.bias - norm.running_mean * gain
        # A dead channel has tiny weights, at whose scale its bias would overflow int32.
        step = (weight.abs().amax((1, 2, 3)) / weight_limit).clamp_min(
            bias.abs() / source.scale / 2**29 + 1e-12
        )
        quantized = (weight / step.view(-1, 1, 1, 1)).round()
        rounding_bias = (weight - quantized * step.view(-1, 1, 1, 1)).sum((2, 3)) @ input_mean
        self.source, self.target = source, target
        self.weight, self.step = nn.Buffer(quantized.to(torch.int8)), nn.Buffer(step)
        self.weight_zero_point = nn.Buffer(torch.tensor(0, dtype=torch.int8))
        self.bias = nn.Buffer(((bias + rounding_bias) / (step * source.scale)).round().int())
        self._stride = conv.stride[0]
        self._attributes: dict[str, Any] = {
            "strides": list(conv.stride),
            "pads": 2 * list(conv.padding),
            "dilations": list(conv.dilation),
        }

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight, self.step, self.weight_zero_point
        height, width = ((size - 1) // self._stride + 1 for size in x.shape[2:])
        return torch.onnx.ops.symbolic(
            "QLinearConv",
            (x, *self.source.operands, *weight, *self.target.operands, self.bias),
            self._attributes,
            dtype=torch.uint8,
            shape=(x.shape[0], len(self.weight), height, width),
        )


class Int8Bottleneck(nn.Module):
    def __init__(
        self, block: Any, source: Quantizer, statistics: Statistics, weight_limit: int
    ) -> None:
        super().__init__()

        def convert(conv: nn.Conv2d, norm: nn.Module, source: Quantizer, relu: bool) -> Int8Conv:
            return _convert_conv(conv, norm, source, relu, statistics, weight_limit)

        self.conv1 = convert(block.conv1, block.bn1, source, relu=True)
        self.conv2 = convert(block.conv2, block.bn2, self.conv1.target, relu=True)
        self.conv3 = convert(block.conv3, block.bn3, self.conv2.target, relu=False)
        self.downsample = None
        if block.downsample is not None:
            self.downsample = convert(block.downsample[0], block.downsample[1], source, relu=False)
        self.target = Quantizer(0, statistics[block].maximum)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.conv3(self.conv2(self.conv1(x)))
        if self.downsample is None:
            shortcut = x, *self.conv1.source.operands
        else:
            shortcut = self.downsample(x), *self.downsample.target.operands
        return torch.onnx.ops.symbolic(
            "com.microsoft::QLinearAdd",
            (branch, *self.conv3.target.operands, *shortcut, *self.target.operands),
            dtype=torch.uint8,
            shape=branch.shape,
            version=1,
        )


def _convert_conv(
    conv: nn.Conv2d,
    norm: nn.Module,
    source: Quantizer,
    relu: bool,
    statistics: Statistics,
    weight_limit: int,
) -> Int8Conv:
    target = Quantizer(0 if relu else statistics[norm].minimum, statistics[norm].maximum)
    input_mean = torch.stack(statistics[conv].input_means).mean(0)
    return Int8Conv(conv, norm, source, target, input_mean, weight_limit)


def quantize_resnet(resnet: Any, statistics: Statistics, weight_limit: int) -> None:
    """Quantize `resnet` in place. Only the output of its last stage remains float32."""
    source = Quantizer(-2.7, 2.7)  # the range of pixels after ImageNet normalization
    stem = _convert_conv(resnet.conv1, resnet.bn1, source, True, statistics, weight_limit)
    resnet.conv1 = nn.Sequential(source, stem)
    resnet.bn1, resnet.act1, source = nn.Identity(), nn.Identity(), stem.target
    for name in ("layer1", "layer2", "layer3", "layer4"):
        stage = nn.Sequential()
        for block in resnet[name]:
            stage.append(quantized := Int8Bottleneck(block, source, statistics, weight_limit))
            source = quantized.target
        resnet[name] = stage
    stage.append(Dequantizer(source))
