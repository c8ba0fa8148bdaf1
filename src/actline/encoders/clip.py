"""CLIP, which ignores the order of frames. B/16 is the backbone in MQTSformer's paper."""

from typing import TYPE_CHECKING, Any

from actline.encoders.sampling import ClipSampler
from actline.encoders.spec import EncoderSpec
from actline.models.feature_groups import l2_normalize
from actline.models.normalization import OPENAI
from actline.runtime.pretrained import PretrainedWeights
from actline.runtime.spec import Graph, Graphs, GraphSpec

if TYPE_CHECKING:
    from torch import Tensor

    from actline.models.backbone import Backbone

_OPEN_CLIP_NAMES = {
    "class_embedding": "patches.class_embedding",
    "positional_embedding": "patches.position_embedding.weight",
    "conv1": "patches.patch_embedding",
    "ln_pre": "input_norm",
    "ln_post": "output_norm",
    "transformer.resblocks": "layers",
    "ln_": "layer_norm",
    "attn": "self_attn",
    "c_fc": "fc1",
    "c_proj": "fc2",
}


def _project_classes(backbone: Any, classes: Tensor) -> tuple[Tensor, Tensor]:
    frames = l2_normalize(backbone.project(backbone.output_norm(classes)))
    return l2_normalize(frames.mean(1)), frames


def _encode_text(text: Any, project: Any, scale: Tensor, tokens: Tensor) -> Tensor:
    """Texts of one length [N, L] -> [N, D + 1]: the weights of an image's logit, and no bias."""
    from torch.nn.functional import pad

    return pad(scale.exp() * l2_normalize(project(text(input_ids=tokens).pooler_output)), (0, 1))


def load_clip_backbone(spec: EncoderSpec, model: Any = None) -> Backbone:
    """Load a checkpoint's image tower with its projection, or take them from `model`."""
    from transformers import CLIPModel

    from actline.models.backbone import Backbone
    from actline.models.layers import Standardize

    model = model or spec.weights.load(CLIPModel)
    vision, standardize = model.vision_model, Standardize(*spec.normalization)
    return Backbone(
        vision, vision.pre_layrnorm, standardize, _project_classes, project=model.visual_projection
    )


def build_clip_graphs(spec: EncoderSpec) -> Graphs:
    """Build both towers of a checkpoint."""
    import torch
    from transformers import CLIPModel

    from actline.models.layers import FunctionModule
    from actline.runtime.graphs import build_video_graph

    model, sampler = spec.weights.load(CLIPModel), spec.sampler
    text = FunctionModule(_encode_text, model.text_model, model.text_projection, model.logit_scale)
    return {
        Graph.TEXT: GraphSpec(text, (torch.ones(2, 4, dtype=torch.int64),), {0: (0, 1)}),
        Graph.VIDEO: build_video_graph(
            load_clip_backbone(spec, model), sampler.frames, sampler.side
        ),
    }


def _load_open_clip_backbone(spec: EncoderSpec) -> Backbone:
    from safetensors.torch import load_file

    from actline.models.backbone import build_random_backbone

    backbone, state_dict = build_random_backbone(), {}
    for stored_name, tensor in load_file(spec.weights.fetch() / spec.weights.files[0]).items():
        if not stored_name.startswith("visual.") or stored_name == "visual.proj":
            continue
        name = stored_name.removeprefix("visual.")
        for old, new in _OPEN_CLIP_NAMES.items():
            name = name.replace(old, new)
        if "in_proj_" in name:
            for letter, projection in zip("qkv", tensor.chunk(3), strict=True):
                state_dict[name.replace("in_proj_", f"{letter}_proj.")] = projection
        else:
            state_dict[name] = tensor
    backbone.load_state_dict(state_dict)
    return backbone


def _build_graphs(spec: EncoderSpec) -> Graphs:
    from actline.runtime.graphs import build_video_graph

    backbone, sampler = spec.load_backbone(), spec.sampler
    return {Graph.VIDEO: build_video_graph(backbone, sampler.frames, sampler.side, backbone.layers)}


CLIP = EncoderSpec(
    name="clip",
    title="CLIP B/16",
    trained_on="pictures with captions",
    model_type="clip",
    weights=PretrainedWeights(
        "timm/vit_base_patch16_clip_224.openai",
        "977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d",
        "Apache-2.0",
        600,
        ("open_clip_model.safetensors",),
    ),
    sampler=ClipSampler(),
    normalization=OPENAI,
    any_frame_count=True,
    width=768,
    graph_builder=_build_graphs,
    backbone_builder=_load_open_clip_backbone,
)
