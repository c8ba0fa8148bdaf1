"""The video models of transformers that have no text tower, with or without a classifier."""

from typing import TYPE_CHECKING, Any

from actline.encoders.sampling import spread_positions
from actline.encoders.spec import EncoderSpec
from actline.runtime.spec import Graph, Graphs, GraphSpec

if TYPE_CHECKING:
    from torch import Tensor

VIDEO_MODEL_TYPES = "videomae", "timesformer", "vivit", "vjepa2", "videoprism_vision_model"


def _compute_tokens(model: Any, clips: Tensor) -> Any:
    options = {"skip_predictor": True} if model.config.model_type == "vjepa2" else {}
    return model.base_model(clips, **options).last_hidden_state


def _pool_tokens(model: Any, tokens: Tensor) -> Any:
    """[B, L, D] -> the classifier's input [B, D]. A model without one gives its mean token."""
    if not hasattr(model, "classifier"):
        return tokens.mean(1)
    match model.config.model_type:
        case "videomae" if model.fc_norm is not None:
            return model.fc_norm(tokens.mean(1))
        case "vjepa2":
            return model.pooler(tokens)
        case "videoprism_vision_model":
            return model.head_layernorm(model.head(tokens)[0]).flatten(1)
    return tokens[:, 0]


def _pool_patches(config: Any, tokens: Tensor, frame_count: int) -> Any:
    """[B, L, D] -> the mean token of each frame's tubelets, [B, T, D]."""
    if config.model_type == "timesformer":  # Time is its inner axis.
        return tokens[:, 1:].unflatten(1, (-1, frame_count)).mean(1)
    duration = (
        config.tubelet_size if isinstance(config.tubelet_size, int) else config.tubelet_size[0]
    )
    patches = tokens[:, 1:] if config.model_type == "vivit" else tokens
    steps = patches.unflatten(1, (frame_count // duration, -1)).mean(2)
    return steps[:, spread_positions(steps.shape[1], frame_count)]


def _encode_video(standardize: Any, model: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """uint8 [B, T, H, W, 3] -> clips [B, D] and frames [B, T, D]."""
    tokens = _compute_tokens(
        model, standardize(pixels.flatten(0, 1)).unflatten(0, pixels.shape[:2])
    )
    # A constant scale gives a norm near 1, like other encoders', and the head can invert it.
    clips = _pool_tokens(model, tokens) / tokens.shape[2] ** 0.5
    return clips, _pool_patches(model.config, tokens, pixels.shape[1])


def _classify(classifier: Any, clip: Tensor) -> Any:
    return classifier(clip * clip.shape[0] ** 0.5)


def build_video_transformer_graphs(spec: EncoderSpec) -> Graphs:
    import torch
    from transformers import AutoModel, AutoModelForVideoClassification

    from actline.models.layers import FunctionModule, Standardize
    from actline.runtime.graphs import build_video_graph

    model = spec.weights.load(AutoModelForVideoClassification if spec.labels else AutoModel)
    encoder = FunctionModule(_encode_video, Standardize(*spec.normalization), model)
    graphs = {Graph.VIDEO: build_video_graph(encoder, spec.sampler.frames, spec.sampler.side)}
    if spec.labels:
        head = FunctionModule(_classify, model.classifier)
        graphs[Graph.HEAD] = GraphSpec(head, (torch.zeros(spec.width),))
    return graphs
