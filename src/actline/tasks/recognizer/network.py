"""A recogniser in PyTorch: an encoder from pixels to features, and a linear head."""

from functools import partial

from safetensors.torch import load_file
from torch import Tensor, nn

from actline.encoders.extra_network import ExtraEncoder, ResampledEncoder, resample_clips
from actline.encoders.sampling import ClipSampler
from actline.encoders.spec import EncoderSpec
from actline.files import ASSETS
from actline.models.backbone import Backbone
from actline.models.classifier import Classifier, LinearHead
from actline.models.feature_groups import l2_normalize
from actline.models.layers import FunctionModule
from actline.models.mapformer import MAPFormer, PlainViT
from actline.models.mqtsformer import MqtsEncoder, MQTSformer
from actline.models.normalization import IMAGENET
from actline.models.preprocessing import Preprocessing
from actline.runtime.graphs import build_batched_encoder, build_video_graph
from actline.runtime.model_directory import ModelDirectory
from actline.runtime.spec import Graph, Graphs, ModelSpec
from actline.runtime.state_dicts import load_network, unpack_int8
from actline.tasks.recognizer.config import RecognizerConfig

DISTILLED_WEIGHTS_PATH = ASSETS / "mapformer-start.safetensors"


def build_recognizer_network(
    config: RecognizerConfig, class_count: int, pretrained: nn.Module | None
) -> Classifier:
    """`pretrained` comes from `load_pretrained`."""
    encoder, sampler = config.encoder, config.shared_sampler
    frames = sampler.frames if sampler.frames > 1 else None
    normalization = encoder.normalization if encoder else IMAGENET
    preprocessing = Preprocessing(sampler.side, frames, *normalization, sampler.crop)
    build_head = partial(
        LinearHead,
        num_classes=class_count,
        frames=config.frames,
        motion_cues=config.motion_cues,
        extra_features=sum(extra.width for extra in config.extras),
        dropout=config.head_dropout,
    )
    network: Classifier
    if encoder and pretrained:
        if not (isinstance(pretrained, Backbone) and config.network == "mqtsformer"):
            return Classifier(pretrained, build_head(encoder.width), preprocessing)
        network = MQTSformer(class_count, config, pretrained, head=build_head(encoder.width))
    elif config.mixer == "attention":
        return Classifier(PlainViT(config.side), build_head(PlainViT.features), preprocessing)
    else:
        network = MAPFormer(class_count, config, config.head_dropout)
    network.preprocessing = preprocessing
    return network


def wrap_for_views(network: Classifier, config: RecognizerConfig) -> nn.Module:
    """The module from a clip's views, uint8 [V, T, H, W, 3], to probabilities and an embedding."""
    return FunctionModule(partial(_classify_views, config.sampler), network)


def _classify_views(
    sampler: ClipSampler, network: Classifier, pixels: Tensor
) -> tuple[Tensor, Tensor]:
    clips, frames, *_ = network.tower(resample_clips(pixels, sampler))
    logits = network.head.compute_logits(clips, frames, *(each(pixels) for each in network.extras))
    return logits.softmax(1).mean(0), l2_normalize(clips.mean(0))


def load_distilled_weights() -> dict[str, Tensor]:
    """The shipped state of a `MapEncoder`."""
    return unpack_int8(load_file(DISTILLED_WEIGHTS_PATH))


def load_pretrained(config: RecognizerConfig) -> nn.Module | None:
    """The part of the network that is downloaded, frozen unless it is to train."""
    if not (encoder := config.encoder):
        return None
    if config.network == "mqtsformer":
        return encoder.load_backbone().requires_grad_(not config.frozen)
    return build_batched_encoder(encoder.model).requires_grad_(False)


def load_recognizer_network(directory: ModelDirectory) -> Classifier:
    config = RecognizerConfig.from_directory(directory)
    return load_network(
        directory,
        partial(
            build_recognizer_network, config, len(directory.get_labels()), load_pretrained(config)
        ),
    )


def load_with_extras(directory: ModelDirectory) -> Classifier:
    """With the extra encoders too, which prediction runs as graphs of their own."""
    network = load_recognizer_network(directory)
    network.extras.extend(map(ExtraEncoder, RecognizerConfig.from_directory(directory).extras))
    return network


def load_recognizer_module(directory: ModelDirectory) -> Classifier:
    """As `load_with_extras`, with labels, for input from its `preprocessing`."""
    network, config = load_with_extras(directory), RecognizerConfig.from_directory(directory)
    if config.sampler != config.shared_sampler:
        network.tower = ResampledEncoder(network.tower, config.sampler)
    network.labels = directory.get_labels()
    return network


def build_recognizer_graphs(directory: ModelDirectory) -> Graphs:
    config, tower = (
        RecognizerConfig.from_directory(directory),
        load_recognizer_network(directory).tower,
    )
    is_built_in = config.encoder and config.encoder.is_built_in
    layers = tower.host.layers if isinstance(tower, MqtsEncoder) and is_built_in else None
    return {Graph.VIDEO: build_video_graph(tower, config.frames, config.side, layers)}


def build_partial_backbone_spec(encoder: EncoderSpec, depth: int | None) -> ModelSpec:
    """An encoder's first `depth` layers, or without one what its last layer attends to."""
    build = partial(_build_partial_backbone, encoder, depth)
    return ModelSpec(
        "backbone", (encoder.model.revision, depth), f"a part of {encoder.title}", build
    )


def _build_partial_backbone(encoder: EncoderSpec, depth: int | None) -> Graphs:
    backbone, sampler = encoder.load_backbone(), encoder.sampler
    function = (
        partial(Backbone.forward_hidden, depth=depth) if depth else Backbone.compute_last_attention
    )
    module = FunctionModule(function, backbone)
    layers = backbone.layers[: depth or -1] if encoder.is_built_in else None
    return {Graph.VIDEO: build_video_graph(module, sampler.frames, sampler.side, layers)}
