"""Int8 quantization of linear layers, exported to ONNX Runtime's integer kernels."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


class Int8Linear(nn.Module):
    """A linear layer for export only. ONNX Runtime quantizes its input dynamically on every call.

    A few outlier channels or tokens would take up most of the input's 256 levels. Outlier channels
    are scaled into the weights (SmoothQuant, Xiao et al. 2023). An MLP's second layer has outlier
    tokens instead, so with `by_token` each token is divided by its maximum.
    """

    def __init__(
        self, layer: nn.Linear, activations: Tensor, weight_limit: int, by_token: bool
    ) -> None:
        super().__init__()
        weight, mean = layer.weight.T, activations.mean(0)  # [in, out], [in]
        self.by_token, self._is_folded = by_token, False
        if self.by_token:
            centre, scale = torch.zeros_like(mean), torch.ones_like(mean)
        else:
            centre = mean
            activation_range = (activations - mean).abs().amax(0) + 1e-2
            scale = (activation_range / (weight.abs().amax(1) + 1e-4)).sqrt()
        smoothed = weight * scale[:, None]
        step = smoothed.abs().amax(0).clamp_min(1e-12) / weight_limit
        quantized = (smoothed / step).round()
        rounding_bias = (mean - centre) / scale @ (smoothed - quantized * step)
        bias = centre @ weight + rounding_bias + (0 if layer.bias is None else layer.bias)
        self.centre, self.gain = nn.Buffer(centre), nn.Buffer(1 / scale)
        self.weight = nn.Buffer(quantized.to(torch.int8).contiguous())
        self.step, self.bias = nn.Buffer(step), nn.Buffer(bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.by_token:
            token_scale = x.amax(-1, keepdim=True).clamp_min(0.02)
            return self._multiply(x / token_scale) * token_scale + self.bias
        smoothed = x if self._is_folded else (x - self.centre) * self.gain
        return self._multiply(smoothed, None, self.bias)

    def fold_into(self, norm: nn.LayerNorm) -> None:
        """Fold the channel scaling into `norm`, whose output only this layer may read."""
        norm.weight.mul_(self.gain)
        norm.bias.sub_(self.centre).mul_(self.gain)
        self._is_folded = True

    def _multiply(self, x: Tensor, *zero_point_and_bias: Tensor | None) -> Tensor:
        return torch.onnx.ops.symbolic(
            "com.microsoft::DynamicQuantizeMatMul",
            (x, self.weight, self.step, *zero_point_and_bias),
            dtype=x.dtype,
            shape=(*x.shape[:-1], self.weight.shape[1]),
            version=1,
        )


class FusedAttention(nn.Module):
    """Self-attention with a fused QKV projection, so that its input is quantized only once."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        parts = attention.q_proj, attention.k_proj, attention.v_proj
        self.qkv = _build_linear(
            torch.cat([p.weight for p in parts]), torch.cat([p.bias for p in parts])
        )
        self.heads, self.out = attention.num_heads, attention.out_proj

    def forward(self, hidden_states: Tensor, **_: object) -> tuple[Tensor, None]:
        parts = self.qkv(hidden_states).chunk(3, 2)
        if torch.compiler.is_exporting():
            attended = torch.onnx.ops.symbolic(
                "com.microsoft::MultiHeadAttention",
                parts,
                {"num_heads": self.heads},
                dtype=hidden_states.dtype,
                shape=hidden_states.shape,
                version=1,
            )
        else:
            per_head = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
            attended = (
                nn.functional.scaled_dot_product_attention(*per_head).transpose(1, 2).flatten(2)
            )
        return self.out(attended), None


class PatchLinear(nn.Module):
    """A ViT's patch embedding convolution as an equivalent linear layer."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.size, self.linear = (
            conv.kernel_size[0],
            _build_linear(conv.weight.flatten(1), conv.bias),
        )
        self.weight = nn.Buffer(torch.zeros(0), persistent=False)  # transformers reads its dtype.

    def forward(self, images: Tensor) -> Tensor:
        grid = images.unflatten(3, (-1, self.size)).unflatten(2, (-1, self.size))
        patches: Tensor = self.linear(grid.permute(0, 2, 4, 1, 3, 5).flatten(3))
        return patches.permute(0, 3, 1, 2)


def _build_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    layer.load_state_dict(
        {"weight": weight} | ({} if bias is None else {"bias": bias}), assign=True
    )
    return layer.requires_grad_(False)


def quantize_linear_layers(
    model: nn.Module,
    submodule: nn.Module,
    calibration: Iterable[tuple[Tensor, ...]],
    weight_limit: int,
) -> None:
    """Quantize the linear layers of `submodule` in place, running `model` on `calibration`."""
    for name, module in list(submodule.named_modules()):
        # The attention of a ViT's blocks. A pooler's has the same projections, but is not fused.
        if (
            name.endswith(("self_attn", "message_attn"))
            and "pooler" not in type(module).__name__.lower()
        ):
            submodule.set_submodule(name, FusedAttention(module))
        elif isinstance(module, nn.Conv2d) and name.endswith("patch_embedding"):
            submodule.set_submodule(name, PatchLinear(module))
    layers = {name: m for name, m in submodule.named_modules() if isinstance(m, nn.Linear)}
    activations: defaultdict[nn.Module, list[Tensor]] = defaultdict(list)
    for layer in layers.values():
        layer.register_forward_pre_hook(
            lambda m, args: activations[m].append(args[0].flatten(0, -2))
        )
    for inputs in calibration:
        model(*inputs)
    for name, layer in layers.items():
        by_token = layer.in_features >= 4 * layer.out_features and "patch_embedding" not in name
        submodule.set_submodule(
            name, Int8Linear(layer, torch.cat(activations.pop(layer)), weight_limit, by_token)
        )
    blocks: list[Any] = list(submodule.modules())
    for block in blocks:
        if isinstance(getattr(block, "self_attn", None), FusedAttention):
            block.self_attn.qkv.fold_into(block.layer_norm1)
            block.mlp.fc1.fold_into(block.layer_norm2)
