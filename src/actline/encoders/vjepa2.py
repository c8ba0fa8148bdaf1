"""V-JEPA 2 ViT-L, which is good at motion and has no text tower."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from actline.encoders.sampling import ClipSampler
from actline.encoders.spec import EncoderSpec
from actline.models.feature_groups import l2_normalize
from actline.runtime.pretrained import PretrainedWeights
from actline.runtime.spec import Graph, Graphs

if TYPE_CHECKING:
    from torch import Tensor

_MID_GREY = 0.3


def compute_rotation(attention: Any, token_count: int) -> Tensor:
    """[2, L, C]: the rotary embedding's factors for each channel, and for the other of its pair.

    transformers computes them again in every layer, which would be most of the exported graph.
    """
    import torch

    odd = (torch.arange(attention.attention_head_size) % 2.0).expand(1, token_count, -1)
    masks = torch.stack([1 - odd, odd])
    rotated = attention.apply_rotary_embeddings(masks, attention.get_position_ids(odd))
    return torch.cat([(rotated * masks).sum(0), (rotated * masks.flip(0)).sum(0)])


def encode_tokens(encoder: Any, rotation: Tensor, images: Tensor) -> Any:
    """[B, T, 3, H, W] -> [B, L, D], as `encoder` itself."""
    from torch.nn.functional import scaled_dot_product_attention

    state, (cosines, sines) = encoder.embeddings(images), rotation
    for layer in encoder.layer:
        attention, normalized = layer.attention, layer.norm1(state)
        queries, keys, values = (
            project(normalized).unflatten(2, (attention.num_attention_heads, -1)).transpose(1, 2)
            for project in (attention.query, attention.key, attention.value)
        )
        queries, keys = (
            x * cosines + x.unflatten(3, (-1, 2)).flip(4).flatten(3) * sines
            for x in (queries, keys)
        )
        attended = scaled_dot_product_attention(queries, keys, values)
        state = state + attention.proj(attended.transpose(1, 2).flatten(2))
        state = state + layer.mlp(layer.norm2(state))
    return encoder.layernorm(state)


def _encode_video(
    standardize: Any, encoder: Any, rotation: Tensor, pooler: Any, pixels: Tensor
) -> tuple[Tensor, Tensor]:
    """uint8 [B, T, H, W, 3] -> clips [B, D] and frames [B, T, D]. Frames are read in pairs."""
    levels = pixels.float().clamp_min(0) / 255
    # The model does poorly on dark video, so gamma raises a clip's mean to at least mid grey.
    means = levels.mean((1, 2, 3, 4), keepdim=True).clamp(1e-3, _MID_GREY)
    pixels = 255 * levels ** (math.log(_MID_GREY) / means.log())
    images = standardize(pixels.flatten(0, 1)).unflatten(0, pixels.shape[:2])
    tokens = encode_tokens(encoder, rotation, images)
    pairs = tokens.unflatten(1, (pixels.shape[1] // 2, -1)).mean(2)
    return l2_normalize(pooler(tokens)), pairs.repeat_interleave(2, 1)


def _build_graphs(spec: EncoderSpec) -> Graphs:
    from transformers import VJEPA2ForVideoClassification

    from actline.models.layers import FunctionModule, Standardize
    from actline.runtime.graphs import build_video_graph

    frames, side = spec.sampler.frames, spec.sampler.side
    # The grid of positions comes from the configuration, not from the input.
    model = spec.weights.load(VJEPA2ForVideoClassification, crop_size=side)
    tower, config = model.vjepa2.encoder, model.config
    token_count = frames // config.tubelet_size * (side // config.patch_size) ** 2
    rotation = compute_rotation(tower.layer[0].attention, token_count)
    encoder = FunctionModule(
        _encode_video, Standardize(*spec.normalization), tower, rotation, model.pooler
    )
    return {Graph.VIDEO: build_video_graph(encoder, frames, side, encoder)}


VJEPA2 = EncoderSpec(
    name="vjepa2",
    title="V-JEPA 2 ViT-L",
    trained_on="unlabelled video and Something-Something V2",
    model_type="vjepa2",
    weights=PretrainedWeights(
        "facebook/vjepa2-vitl-fpc16-256-ssv2",
        "4aa02df83918538fc21cfaf576382fa20e489a80",
        "MIT",
        1500,
    ),
    # Without its last layers and its pooler, a probe loses over ten points.
    sampler=ClipSampler(side=128),
    width=1024,
    graph_builder=_build_graphs,
    matcher_threshold=0.78,
)
VJEPA2_FULL = replace(
    VJEPA2,
    name="vjepa2-full",
    title="V-JEPA 2 ViT-L at full size",
    sampler=ClipSampler(frames=16, side=256),
)
