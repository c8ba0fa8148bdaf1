"""Wrapper of a pretrained transformers ViT that exposes its layers, for MQTSformer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from actline.models.layers import Standardize
from actline.models.normalization import OPENAI


class Backbone(nn.Module):
    """A per-frame ViT. Hidden states are [B, T, 1 + P, C], with the class token first.

    Args:
        vision: A transformers vision model.
        input_norm: The normalization before its first layer.
        standardize: Its pixel normalization.
        readout: Maps this module and class tokens [B, T, C] to clip [B, D] and frames [B, T, D].
        modules: Additional submodules that `readout` uses.
    """

    def __init__(
        self,
        vision: Any,
        input_norm: nn.Module,
        standardize: Standardize,
        readout: Callable[[Any, Tensor], tuple[Tensor, Tensor]],
        **modules: nn.Module,
    ) -> None:
        super().__init__()
        self.width, self.heads = vision.config.hidden_size, vision.config.num_attention_heads
        self.frame_count: int | None = getattr(vision.config, "num_frames", None)  # if fixed
        self.image_size: int = vision.config.image_size
        self.standardize, self.patches, self.input_norm = standardize, vision.embeddings, input_norm
        self.layers: nn.ModuleList = vision.encoder.layers
        self.output_norm, self.readout = vision.post_layernorm, readout
        for name, module in modules.items():
            self.add_module(name, module)

    @property
    def features(self) -> int:
        """The width of its output, which is that of a projection named `project` if it has one."""
        projection = getattr(self, "project", None)
        return int(projection.out_features if projection else self.width)

    @property
    def tokens_per_frame(self) -> int:
        return int(self.patches.num_positions)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 [B, T, H, W, 3] -> the clip [B, D] and its frames [B, T, D]."""
        return self.readout(self, self.forward_hidden(pixels, len(self.layers))[:, :, 0])

    def forward_hidden(self, pixels: Tensor, depth: int) -> Tensor:
        """Return the hidden state after the first `depth` layers."""
        tokens: Tensor = self.input_norm(self.patches(self.standardize(pixels.flatten(0, 1))))
        state = torch.unflatten(tokens, 0, pixels.shape[:2])
        for index in range(depth):
            state = self.forward_layer(index, state)
        return state

    def forward_layer(self, index: int, state: Tensor) -> Tensor:
        output: Tensor = self.layers[index](state.flatten(0, 1), None)
        return output.view_as(state)

    def compute_last_attention(self, pixels: Tensor) -> Tensor:
        """Return the last layer's attention from each class token to its patches, [B, T, P]."""
        last: Any = self.layers[-1]
        state = last.layer_norm1(self.forward_hidden(pixels, len(self.layers) - 1))
        query = last.self_attn.q_proj(state[:, :, :1]).unflatten(3, (self.heads, -1))
        keys = last.self_attn.k_proj(state[:, :, 1:]).unflatten(3, (self.heads, -1))
        return torch.softmax((query * keys).sum(4) / keys.shape[4] ** 0.5, 2).mean(3)


def _read_out(backbone: Any, classes: Tensor) -> tuple[Tensor, Tensor]:
    return backbone.output_norm(classes.mean(1)), backbone.output_norm(classes)


def build_random_backbone(**config: Any) -> Backbone:
    """Build CLIP B/16 with random weights, and with overrides of its `CLIPVisionConfig`."""
    from transformers import CLIPVisionConfig, CLIPVisionModel

    vision = CLIPVisionModel(CLIPVisionConfig.from_dict({"patch_size": 16} | config))
    return Backbone(vision, vision.pre_layrnorm, Standardize(*OPENAI), _read_out)
