"""Building the networks by name or from a model directory, for `actline.models`."""

import os
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

from torch import nn

from actline.config import check_names
from actline.encoders.registry import PAPER_BACKBONE, get_encoder, resolve_encoder_name
from actline.errors import UsageError
from actline.files import PathLike, to_path
from actline.models.backbone import build_random_backbone
from actline.models.classifier import Classifier
from actline.models.config import (
    COHERENCE_ENCODERS,
    LevelConfig,
    MapConfig,
    MqtsConfig,
    PerceiverConfig,
    ScorerConfig,
    TrxConfig,
)
from actline.models.mapformer import MAPFormer
from actline.models.mqtsformer import MQTSformer
from actline.models.saldl import SALDL
from actline.models.temporal_perceiver import TemporalPerceiver
from actline.models.trx import TRX
from actline.runtime.hub import is_hub_id
from actline.runtime.model_directory import BUILT_IN, ModelDirectory
from actline.runtime.state_dicts import load_resnet_weights
from actline.tasks.matcher.export import load_matcher_module
from actline.tasks.recognizer.config import DISTILLED_IMAGE_SIZE
from actline.tasks.recognizer.network import load_distilled_weights, load_recognizer_module
from actline.tasks.scorer.network import load_scorer_network
from actline.tasks.splitter.network import load_splitter_network

_Options = dict[str, Any]


def list_models(pattern: str = "*", pretrained: bool = False) -> list[str]:
    """List the names that match a shell-style `pattern`, optionally only `pretrained` ones."""
    names = (name for name in _BUILDERS if not (pretrained and name in _WITHOUT_WEIGHTS))
    return [name for name in names if fnmatchcase(name, pattern)]


def create_model(
    name: PathLike,
    pretrained: bool | PathLike = False,
    num_classes: int | None = None,
    **options: Any,
) -> Any:
    """Build a network as a PyTorch module.

    Args:
        name: One of `list_models()`, or a model directory's path or Hugging Face id.
        pretrained: Whether to start from the weights that docs/models.md lists, or a model
            directory to load.
        num_classes: A classifier's classes, or SALDL's score bins. A trained classifier with
            another number gets a new head. TRX and Temporal Perceiver have no fixed classes.
        **options: Architecture options, which a trained model does not take.

    Returns:
        The module: in evaluation mode if it is from a model directory, else in training mode.

    Example:
        >>> model = create_model("mapformer", num_classes=10)
        >>> model(torch.randn(2, 3, 224, 224)).shape
        torch.Size([2, 10])
    """
    if num_classes is not None and not (isinstance(num_classes, Integral) and num_classes >= 0):
        raise UsageError(f"`num_classes` must be an integer of 0 or more, not {num_classes!r}")
    architecture = name.lower().replace("-", "_") if isinstance(name, str) else None
    if architecture not in _BUILDERS:
        path = to_path(name, "`name`")
        if not (os.path.exists(path) or name in BUILT_IN or is_hub_id(name)):
            raise UsageError(
                f"there is no model {str(name)!r}; give {', '.join(_BUILDERS)}, "
                "or a model directory's path or Hugging Face id"
            )
        return _load_trained(name, num_classes, options)
    if not isinstance(pretrained, str | os.PathLike):
        if pretrained and architecture in _WITHOUT_WEIGHTS:
            raise UsageError(
                f"{name} has no pretrained weights; give `pretrained` a model directory"
            )
        return _BUILDERS[architecture](bool(pretrained), num_classes, options).train()
    model = _load_trained(pretrained, num_classes, options)
    if type(model).__name__.lower() != architecture.replace("_", ""):
        raise UsageError(f"{pretrained} holds a {type(model).__name__}, not a {name}")
    return model


def _load_trained(name: PathLike, num_classes: int | None, options: _Options) -> nn.Module:
    check_names(options, (), " for a trained model")
    directory = ModelDirectory.open(name).get_clip_classifier()
    model: nn.Module
    if directory.is_taught or directory.task == "matcher":
        model = load_matcher_module(directory)
    elif directory.task == "splitter":
        splitter = load_splitter_network(directory)
        model = splitter.perceiver.attach_encoders(splitter.encoders)
    elif directory.task == "scorer":
        model = load_scorer_network(directory)
    else:
        model = load_recognizer_module(directory)
    if isinstance(model, Classifier) and num_classes not in (None, model.num_classes):
        model.reset_classifier(num_classes or 0)
    return model.eval()


def _build_mapformer(pretrained: bool, num_classes: int | None, options: _Options) -> nn.Module:
    config = MapConfig.from_values(options)
    if config.mixer == "attention":
        raise UsageError("the option mixer=attention is a ViT, which only `train` builds")
    if pretrained and not config.matches_distilled_weights:
        raise UsageError(
            "the pretrained weights need the default depths, mixer, subtract and embedding"
        )
    model = MAPFormer(1000 if num_classes is None else num_classes, config)
    if pretrained:
        model.tower.load_state_dict(load_distilled_weights())
        model.preprocessing = replace(model.preprocessing, image_size=DISTILLED_IMAGE_SIZE)
    return model


def _build_mqtsformer(pretrained: bool, num_classes: int | None, options: _Options) -> nn.Module:
    name, vit = options.pop("encoder", None), options.pop("vit", None)
    frames = options.pop("frames", None)
    config = MqtsConfig.from_values(options)
    if (pretrained and vit) or (name and not pretrained):
        raise UsageError("`encoder` requires pretrained=True, and `vit` requires pretrained=False")
    if pretrained:
        encoder = (resolve_encoder_name(name) or get_encoder(name)) if name else PAPER_BACKBONE
        default_frames = (PAPER_BACKBONE if encoder.any_frame_count else encoder).sampler.frames
        frames = frames or default_frames
        backbone = encoder.with_frames(frames).load_backbone()
    else:
        backbone = build_random_backbone(**vit or {})
    return MQTSformer(400 if num_classes is None else num_classes, config, backbone, frames or 8)


def _build_saldl(_: bool, num_classes: int | None, options: _Options) -> nn.Module:
    check_names(options, _SALDL_OPTIONS)
    backbone = "features" if "features" in options else "i3d"
    values = {"bins": num_classes or 101, "backbone": backbone}
    return SALDL(ScorerConfig.from_values(values | options))


def _build_perceiver(pretrained: bool, _: int | None, options: _Options) -> nn.Module:
    level = options.pop("level", "shot")
    if pretrained:
        if f"perceiver-{level}" not in BUILT_IN:
            raise UsageError(f"there are no pretrained weights for level={level!r}")
        return _load_trained(f"perceiver-{level}", None, options)
    features = options.pop("features", COHERENCE_ENCODERS["resnet50"].features)
    check_names(options, PerceiverConfig.get_field_names() | _WINDOW_OPTIONS)
    window = LevelConfig.from_values(
        {name: options.pop(name) for name in _WINDOW_OPTIONS & {*options}}
    )
    return TemporalPerceiver(PerceiverConfig.from_values(options), {level: (window, features)})


def _build_trx(pretrained: bool, _: int | None, options: _Options) -> nn.Module:
    features = options.pop("features", None)
    if pretrained and features:
        raise UsageError("the pretrained weights are ResNet-50's, which `features` omits")
    model = TRX(TrxConfig.from_values(options), features)
    if pretrained:
        model.get_submodule("tower.resnet").load_state_dict(load_resnet_weights())
    return model


_BUILDERS: dict[str, Callable[[bool, int | None, _Options], nn.Module]] = {
    "mapformer": _build_mapformer,
    "mqtsformer": _build_mqtsformer,
    "saldl": _build_saldl,
    "temporal_perceiver": _build_perceiver,
    "trx": _build_trx,
}
_WITHOUT_WEIGHTS = {"saldl"}
# The other fields of `ScorerConfig` describe the features that `train scorer` computes.
_SALDL_OPTIONS = (
    "clips clip_frames side crop attention_inc attention head_width positions hidden regression "
    "decoding features parts bins members"
).split()
_WINDOW_OPTIONS = {"window", "latent_ratio", "boundary_ratio", "proposals"}
