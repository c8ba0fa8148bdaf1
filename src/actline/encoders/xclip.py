"""X-CLIP B/32, which is good at sports and the other Kinetics actions, and cheap.

The video graph runs once for each group of frames, the text graph once for each label, and the head
once for each pairing of a clip with a set of labels.
"""

from dataclasses import astuple, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from actline.encoders.sampling import ClipSampler, View
from actline.encoders.spec import EncoderSpec, TextSpec
from actline.models.feature_groups import l2_normalize
from actline.runtime.pretrained import FILES_WITH_TOKENIZER, PretrainedWeights
from actline.runtime.spec import Graph, Graphs, GraphSpec

if TYPE_CHECKING:
    from torch import Tensor

    from actline.models.backbone import Backbone


def _run_layer(layer: Any, state: Tensor) -> Any:
    """One cross-frame block on [B, T, L, C]. The `forward` of transformers fixes T."""
    import torch

    messages = layer.message_fc(state[:, :, 0])
    messages = messages + layer.message_attn(layer.message_ln(messages))[0]
    tokens = torch.cat([state, messages[:, :, None]], 2).flatten(0, 1)
    tokens = (tokens + layer.self_attn(layer.layer_norm1(tokens))[0])[:, :-1]
    return (tokens + layer.mlp(layer.layer_norm2(tokens))).unflatten(0, state.shape[:2])


def _encode_video(
    standardize: Any,
    vision: Any,
    project: Any,
    integrate: Any,
    patch_norm: Any,
    patch_projection: Tensor,
    pixels: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """uint8 [B, T, H, W, 3] -> clips [B, D], frames [B, T, D], prompt contexts [B, P, D]."""
    import torch

    state = vision.pre_layernorm(vision.embeddings(standardize(pixels.flatten(0, 1))))
    state = state.unflatten(0, pixels.shape[:2])
    for layer in vision.encoder.layers:
        state = _run_layer(layer, state)
    frames = project(vision.post_layernorm(state[:, :, 0]))
    count = integrate.position_embedding.shape[1]
    positions = torch.arange(count, device=frames.device) * frames.shape[1] // count
    clips = l2_normalize(integrate(frames[:, positions]).pooler_output)
    # Averaging over frames first gives the same context for an eighth of the projection.
    return clips, frames, patch_norm(state[:, :, 1:]).mean(1) @ patch_projection


def _pool_frames(integrate: Any, frames: Tensor) -> Any:
    """[T, D] -> the clip [D]."""
    return l2_normalize(integrate(frames[None]).pooler_output[0])


def _encode_text(text: Any, project: Any, tokens: Tensor) -> Any:
    """Texts of one length [N, L] -> [N, D]."""
    return project(text(input_ids=tokens).pooler_output)


def _compute_label_logits(
    prompts: Any, scale: Tensor, clip: Tensor, context: Tensor, texts: Tensor
) -> tuple[Tensor, Tensor]:
    """[D], [P, D] and label embeddings [N, D] -> logits [N], and their weights [N, D]."""
    weights = scale.exp() * l2_normalize(texts + prompts(texts[None], context[None])[0])
    return (weights * clip).sum(1), weights


def build_xclip_graphs(spec: EncoderSpec, model: Any = None) -> Graphs:
    """`model` replaces the pretrained model, in tests."""
    import torch
    from transformers import XCLIPModel

    from actline.models.layers import FunctionModule, Standardize
    from actline.runtime.graphs import build_video_graph, generate_noise_clips

    model, (frame_count, image_size, _) = (
        model or spec.weights.load(XCLIPModel),
        astuple(spec.sampler),
    )
    context = model.prompts_visual_layernorm, model.prompts_visual_projection
    towers = model.vision_model, model.visual_projection, model.mit
    encoder = FunctionModule(_encode_video, Standardize(*spec.normalization), *towers, *context)
    video = replace(
        build_video_graph(encoder, frame_count, image_size, model.vision_model),
        dynamic_axes={0: (0,)},
        is_capturable=True,
    )
    pool = FunctionModule(_pool_frames, model.mit)
    text = FunctionModule(_encode_text, model.text_model, model.text_projection)
    head = FunctionModule(_compute_label_logits, model.prompts_generator, model.logit_scale)
    tokens = torch.randint(300, 40_000, (64, 4), generator=torch.Generator().manual_seed(0))
    tokens[:, 0], tokens[:, -1] = 49406, 49407  # start and end of text
    tokens %= model.config.text_config.vocab_size
    patch_count = model.vision_model.embeddings.num_patches
    example = tuple(torch.zeros(*rows, spec.width) for rows in ((), (patch_count,), (3,)))
    clips = islice(generate_noise_clips(frame_count, image_size), 1)
    calibration = ((*video.module(*clip)[::2], *text(tokens)) for clip in clips)
    return {  # The head comes first because it is calibrated through the unquantized towers.
        Graph.HEAD: GraphSpec(
            head, example, {2: (0,)}, model.prompts_generator, calibration, is_capturable=True
        ),
        Graph.TEXT: GraphSpec(text, (tokens,), {0: (0, 1)}),
        Graph.POOL: GraphSpec(pool, (torch.zeros(frame_count, spec.width),), is_capturable=True),
        Graph.VIDEO: video,
    }


def _read_out(backbone: Any, classes: Tensor) -> tuple[Tensor, Tensor]:
    frames = backbone.project(backbone.output_norm(classes))
    return l2_normalize(backbone.integrate(frames).pooler_output), frames


def _load_backbone(spec: EncoderSpec) -> Backbone:
    from transformers import XCLIPModel

    from actline.models.backbone import Backbone
    from actline.models.layers import Standardize

    model = spec.weights.load(XCLIPModel)
    vision = model.vision_model
    readout_modules = {"project": model.visual_projection, "integrate": model.mit}
    return Backbone(
        vision, vision.pre_layernorm, Standardize(*spec.normalization), _read_out, **readout_modules
    )


XCLIP = EncoderSpec(
    name="xclip",
    aliases=("xclip-b32",),
    title="X-CLIP B/32",
    trained_on="Kinetics-400",
    model_type="xclip",
    weights=PretrainedWeights(
        "microsoft/xclip-base-patch32",
        "a2e27a78a2b5d802e894b8a1ef14f3a8ce490963",
        "MIT",
        790,
        FILES_WITH_TOKENIZER,
    ),
    sampler=ClipSampler(),
    width=512,
    graph_builder=build_xclip_graphs,
    graph_revision=2,
    text=TextSpec(77, "{}", False, ("{}", "a video of a person doing {}", "a person is {}")),
    backbone_builder=_load_backbone,
    # Early frames on the left and late ones on the right see more than one central view, for less
    # than all three crops cost.
    matcher_views=(View(1 / 6, 0.0), View(5 / 6, 1.0)),
)
