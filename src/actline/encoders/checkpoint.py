"""Encoders made from users' transformers checkpoints."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import msgspec

from actline.encoders.clip import build_clip_graphs, load_clip_backbone
from actline.encoders.sampling import ClipSampler
from actline.encoders.siglip2 import SIGLIP2
from actline.encoders.spec import EncoderSpec
from actline.encoders.video_transformer import VIDEO_MODEL_TYPES, build_video_transformer_graphs
from actline.encoders.xclip import XCLIP
from actline.files import PathLike
from actline.models.normalization import Colour
from actline.runtime.checkpoints import get_cached_json, get_pinned_name, resolve_checkpoint
from actline.runtime.pretrained import PretrainedWeights
from actline.version import __version__

MODEL_TYPES = (*VIDEO_MODEL_TYPES, "xclip", "clip", "siglip")


class CheckpointInfo(msgspec.Struct):
    """What prediction needs to know of a checkpoint. It is cached, to avoid transformers."""

    model_type: str
    frames: int
    image_size: int
    crop: float | None
    mean: Colour
    std: Colour
    width: int
    labels: tuple[str, ...]
    max_tokens: int | None = None  # None without a text tower and its tokenizer
    pad_id: int | None = None


def open_checkpoint(name: PathLike) -> EncoderSpec:
    """Return the encoder in a directory from `save_pretrained`, or with a Hugging Face id."""
    return _build_spec(resolve_checkpoint(name, MODEL_TYPES))


@lru_cache(16)
def _build_spec(weights: PretrainedWeights) -> EncoderSpec:
    def inspect() -> object:
        from actline.encoders.inspection import inspect_checkpoint

        return inspect_checkpoint(weights)

    key = "encoder", __version__, weights.revision, weights.files
    info = msgspec.convert(get_cached_json(key, inspect), CheckpointInfo)
    spec = EncoderSpec(
        name=get_pinned_name(weights),
        title=Path(weights.repository).name,
        trained_on="its authors' data",
        model_type=info.model_type,
        weights=weights,
        sampler=ClipSampler(info.frames, info.image_size, info.crop),
        normalization=(info.mean, info.std),
        width=info.width,
        labels=info.labels,
        graph_builder=build_video_transformer_graphs,
    )
    if info.model_type in VIDEO_MODEL_TYPES:
        return spec
    built_in = XCLIP if info.model_type == "xclip" else SIGLIP2
    assert built_in.text
    pad_id = (info.pad_id or 0) if info.model_type == "siglip" else None
    text = built_in.text._replace(max_tokens=info.max_tokens or 0, pad_id=pad_id)
    is_clip = info.model_type == "clip"
    return replace(
        spec,
        text=text if info.max_tokens else None,
        any_frame_count=is_clip,
        graph_builder=build_clip_graphs if is_clip else built_in.graph_builder,
        backbone_builder=load_clip_backbone if is_clip else built_in.backbone_builder,
        matcher_threshold=built_in.matcher_threshold,
    )
