"""SigLIP2 B/16, an image encoder that is good at everyday actions, objects and settings."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from actline.encoders.sampling import ClipSampler
from actline.encoders.spec import EncoderSpec, TextSpec
from actline.models.feature_groups import l2_normalize
from actline.runtime.pretrained import FILES_WITH_TOKENIZER, PretrainedWeights
from actline.runtime.spec import Graph, Graphs, GraphSpec

if TYPE_CHECKING:
    from torch import Tensor


def _encode_images(standardize: Any, vision: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Stills as clips [B, T, H, W, 3] -> the mean over frames [B, D], and frames [B, T, D]."""
    pooled = vision(pixel_values=standardize(pixels.flatten(0, 1))).pooler_output
    frames = l2_normalize(pooled).unflatten(0, pixels.shape[:2])
    return l2_normalize(frames.mean(1)), frames


def _encode_text(text: Any, scale: Tensor, bias: Tensor, tokens: Tensor) -> Tensor:
    """Padded texts [N, L] -> [N, D + 1]: weights and a bias that give an image's logit."""
    import torch

    weights = scale.exp() * l2_normalize(text(input_ids=tokens).pooler_output)
    return torch.cat([weights, bias.expand(tokens.shape[0], 1)], 1)


def _build_graphs(spec: EncoderSpec) -> Graphs:
    import torch
    from transformers import SiglipModel

    from actline.models.layers import FunctionModule, Standardize
    from actline.runtime.graphs import build_video_graph

    model = spec.weights.load(SiglipModel)
    if spec.is_built_in:  # Its 256,000 tokens are half of the model.
        model.text_model.embeddings.token_embedding.half()
    tokens = torch.ones(2, model.config.text_config.max_position_embeddings, dtype=torch.int64)
    text = FunctionModule(_encode_text, model.text_model, model.logit_scale, model.logit_bias)
    vision = FunctionModule(_encode_images, Standardize(*spec.normalization), model.vision_model)
    video = build_video_graph(vision, 1, spec.sampler.side, model.vision_model.encoder)
    return {
        Graph.TEXT: GraphSpec(text, (tokens,), {0: (0,)}),
        Graph.VIDEO: replace(video, is_capturable=True),
    }


SIGLIP2 = EncoderSpec(
    name="siglip2",
    aliases=("siglip2-b16", "siglip"),
    title="SigLIP2 B/16",
    trained_on="pictures with captions",
    model_type="siglip",
    weights=PretrainedWeights(
        "google/siglip2-base-patch16-224",
        "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
        "Apache-2.0",
        1540,
        FILES_WITH_TOKENIZER,
    ),
    sampler=ClipSampler(frames=1, crop=None),
    normalization=((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    width=768,
    graph_builder=_build_graphs,
    text=TextSpec(64, "a photo of a person {}.", is_linear=True, pad_id=0),
    matcher_threshold=0.7,
)
