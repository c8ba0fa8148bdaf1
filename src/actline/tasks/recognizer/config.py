"""The architecture of a trained recogniser, its training options, and the preset of each method."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, cast

from actline.config import NonNegativeInt, PositiveFraction, Probability, check_names
from actline.encoders.registry import (
    IMAGE_ENCODER,
    MOTION_ENCODER,
    PAPER_BACKBONE,
    VIDEO_ENCODER,
    get_encoder,
    get_encoder_for_device,
)
from actline.encoders.sampling import ClipSampler, merge_samplers
from actline.encoders.spec import EncoderSpec
from actline.errors import UsageError
from actline.files import PathLike
from actline.models.config import MapConfig, MqtsConfig
from actline.runtime.devices import DeviceConfig
from actline.runtime.model_directory import ModelDirectory
from actline.training.config import AugmentConfig, LoopConfig, Preset, choose_config

DISTILLED_IMAGE_SIZE = 128  # at which MAPFormer's shipped weights were trained


@dataclass(frozen=True, kw_only=True)
class RecognizerConfig(MqtsConfig, MapConfig):
    network: Literal["probe", "mqtsformer", "mapformer"] = "probe"
    host: str | None = VIDEO_ENCODER.name  # the name of the pretrained encoder
    extra_encoders: tuple[str, ...] = ()  # whose clip features the head also reads
    frozen: bool = True  # whether the host keeps its pretrained weights
    frames: int = 8
    side: int = 224
    crop: PositiveFraction = 1.0  # of the picture's shorter side
    motion_cues: bool = True  # False gives the papers' head, a linear layer on the clip alone
    head_dropout: Probability = 0.0
    temporal_views: int = 1
    spatial_views: Literal[1, 3] = 1

    def __post_init__(self) -> None:
        has_backbone = self.encoder and self.encoder.backbone_builder
        if not (
            has_backbone
            if self.network == "mqtsformer"
            else bool(self.host) == (self.network == "probe")
        ):
            raise UsageError(f"the encoder of {self.network} cannot be {self.host}")
        if len(set(self.extras)) < len(self.extras) or (self.extras and not self.host):
            raise UsageError("extra encoders are different ones, beside a pretrained encoder")
        if len(self.depths) != 4 or max(self.depths) > 64:
            raise UsageError("the option depths takes four numbers up to 64, such as 2,2,6,2")
        if not (32 <= self.side <= 1024 and self.frames <= 64 and self.temporal_views <= 32):
            raise UsageError("side must be 32 to 1024, frames at most 64 and views at most 32")
        if self.lfam > 64 or not 1 <= self.reduction <= 64:
            raise UsageError("the options lfam and reduction go up to 64, reduction from 1")
        if max(self.drop_path, self.side_drop_path) == 1:
            raise UsageError("a drop path rate must be below 1")

    @classmethod
    def from_directory(cls, directory: ModelDirectory) -> Self:
        with directory.parse_metadata("recognizer") as metadata:
            config = cls.from_values(metadata["options"])
        if config.encoder:
            directory.require_encoder(config.encoder.weights, *(e.weights for e in config.extras))
        return config

    @property
    def encoder(self) -> EncoderSpec | None:
        return get_encoder(self.host).with_frames(self.frames) if self.host else None

    @property
    def extras(self) -> list[EncoderSpec]:
        return list(map(get_encoder, self.extra_encoders))

    @property
    def sampler(self) -> ClipSampler:
        """The main encoder's."""
        if self.encoder and self.network == "probe":
            return self.encoder.sampler
        return ClipSampler(self.frames, self.side, self.crop)

    @property
    def shared_sampler(self) -> ClipSampler:
        """The frames from which the main encoder and the extra ones take theirs."""
        return merge_samplers(self.sampler, *(extra.sampler for extra in self.extras))


@dataclass(frozen=True, kw_only=True)
class RecognizerTrainConfig(RecognizerConfig, AugmentConfig, LoopConfig):
    epochs: NonNegativeInt = 8
    batch_size: int = 8
    learning_rate: float = 1e-4
    label_smoothing: Probability = 0.0
    balance: bool = True  # draw every class equally often
    copies: int = 1  # differently augmented, of each clip in a batch
    stored_views: int = 8  # of each clip, when the tokens below the added layers are stored
    probe_start: bool = True  # the head is the probe's, and stays fixed while the tower trains
    good_enough: Probability = 0.95  # the probe's top-1 at which the default method stops
    distilled_start: bool = True  # MAPFormer starts from the shipped weights, if it has their shape
    distill: Probability = (
        0.0  # the fraction of a target that comes from a probe on the image encoder
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.extra_encoders and not self.probe_start:
            raise UsageError("extra encoders are read by the probe, so probe_start must stay on")

    @property
    def probe_encoder(self) -> EncoderSpec | None:
        """The encoder of the probe that is the model, initializes its head, or is distilled."""
        return IMAGE_ENCODER if self.distill else self.encoder if self.probe_start else None

    @property
    def starts_distilled(self) -> bool:
        return (
            self.network == "mapformer" and self.distilled_start and self.matches_distilled_weights
        )


_ADAPTED: dict[str, Any] = {
    **{"network": "mqtsformer", "lfam": 0, "added_layers": 2, "mixed_precision": True},
    **{"validation_share": 0.2, "warm_up": 0.1, "weight_decay": 0.05, "learning_rate": 1e-4},
    **{"epochs": 4, "stored_views": 4, "min_area": 0.35},
}
_KINETICS: dict[str, Any] = {
    **{
        "network": "mqtsformer",
        "host": PAPER_BACKBONE.name,
        "frozen": False,
        "mixed_precision": True,
    },
    **{"motion_cues": False, "probe_start": False, "head_dropout": 0.5, "balance": False},
    **{"epochs": 55, "learning_rate": 1e-5, "final_rate": 0.1, "warm_up": 5 / 55},
    **{"batch_size": 8, "accumulate": 32, "weight_decay": 0.05, "gradient_clip": 20.0},
    **{"min_area": 0.08, "randaugment": 4, "temporal_views": 4, "spatial_views": 3},
}
_SOMETHING: dict[str, Any] = {
    **{"frames": 16, "lfam": 4, "epochs": 30, "learning_rate": 4e-5, "final_rate": 0.025},
    **{"warm_up": 5 / 30, "batch_size": 2, "copies": 2, "accumulate": 64, "flip": False},
    **{"drop_path": 0.2, "side_drop_path": 0.4, "temporal_views": 1},
}
_MAPFORMER: dict[str, Any] = {
    **{"network": "mapformer", "host": None, "frozen": False, "frames": 1, "crop": 0.9},
    **{"motion_cues": False, "probe_start": False, "mixed_precision": True, "layer_scale": 0.1},
    **{"epochs": 30, "batch_size": 32, "learning_rate": 1e-3, "weight_decay": 0.05},
    **{"label_smoothing": 0.1, "drop_path": 0.1, "min_area": 0.35, "warm_up": 0.1},
}
_FINE_TUNED: dict[str, Any] = {
    "side": DISTILLED_IMAGE_SIZE,
    "epochs": 12,
    "learning_rate": 1e-4,
    "distill": 0.0,
}
_POOLFORMER: dict[str, Any] = {
    "distilled_start": False,
    **{"epochs": 310, "batch_size": 128, "accumulate": 8, "warm_up": 5 / 310, "balance": False},
    **{"layer_scale": 1e-5, "min_area": 0.08, "randaugment": 2, "magnitude": 9.0},
    **{"mixup": 0.8, "cutmix": 1.0, "erasing": 0.25, "gradient_clip": 0.0},
}
_ONLY_MQTS = MqtsConfig.get_field_names() - {"drop_path"} | {
    "stored_views",
    "probe_start",
    "frozen",
}
_NOT_MQTS = MapConfig.get_field_names() - {"drop_path"} | {
    "distill",
    "distilled_start",
    "side",
    "crop",
    "network",
    "good_enough",
}
_NOT_MAP = _ONLY_MQTS | {"host", "extra_encoders", "motion_cues", "network", "good_enough"}
_NOT_PROBE = RecognizerTrainConfig.get_field_names() - {
    "seed",
    "host",
    "extra_encoders",
    "motion_cues",
    "temporal_views",
    "spatial_views",
}
_PRESETS = {
    "auto": Preset(_ADAPTED, _NOT_MQTS - {"good_enough"}),
    "probe": Preset({}, _NOT_PROBE),
    "mqtsformer": Preset(_ADAPTED, _NOT_MQTS),
    "mqtsformer-b16": Preset(_ADAPTED | {"host": PAPER_BACKBONE.name}, _NOT_MQTS),
    "mqtsformer-kinetics": Preset(_KINETICS, _NOT_MQTS),
    "mqtsformer-ssv2": Preset(_KINETICS | _SOMETHING, _NOT_MQTS),
    "mapformer": Preset(_MAPFORMER, _NOT_MAP),
    "mapformer-paper": Preset(_MAPFORMER | _POOLFORMER, _NOT_MAP),
}


def choose_recognizer_config(
    method: str, stills: bool, options: Mapping[str, object], device: DeviceConfig
) -> RecognizerTrainConfig:
    """The default method is the probe alone for stills, and for an encoder that is no backbone.

    Unless they are given, the extra encoders are candidates, of which validation may keep none.
    """
    options = {"host" if name == "encoder" else name: value for name, value in options.items()}
    requested = options.get("host")
    encoder = IMAGE_ENCODER if stills else VIDEO_ENCODER
    if requested:
        encoder = get_encoder_for_device(cast(PathLike, requested), device)
    if method == "auto" and (stills or not encoder.backbone_builder):
        method = "probe"
    if method in ("auto", "probe") and not stills and "extra_encoders" not in options:
        if encoder.weights == MOTION_ENCODER.weights:
            options |= {
                "host": VIDEO_ENCODER.name,
                "extra_encoders": (IMAGE_ENCODER.name, encoder.name),
            }
            encoder = VIDEO_ENCODER
        elif not requested and str(options.get("probe_start")).lower() != "false":
            options["extra_encoders"] = IMAGE_ENCODER.name
    frames = encoder.sampler.frames
    probe = Preset({"host": encoder.name, "frames": frames, "motion_cues": frames > 1}, _NOT_PROBE)
    presets = _PRESETS | {"probe": probe}
    if method == "probe" or requested:
        options["host"] = encoder.name
    if method != "probe" and not encoder.is_built_in and method in presets:
        sampler = encoder.sampler  # It replaces the input size of the preset's own encoder.
        values = {"host": encoder.name, "side": sampler.side, "crop": sampler.crop or 1.0}
        values |= {} if encoder.any_frame_count else {"frames": sampler.frames}
        presets[method] = presets[method]._replace(values={**presets[method].values, **values})
    config = choose_config(RecognizerTrainConfig, presets, method, options)
    if config.network == "mqtsformer" and stills:
        raise UsageError("MQTSformer learns from clips; for stills use probe or mapformer")
    return config.override(_FINE_TUNED | options) if config.starts_distilled else config


def build_untrained_config(name: str, switches: Mapping[str, object]) -> RecognizerConfig:
    """One of `UNTRAINED`, at its paper's size."""
    if name == "mqtsformer-b16":
        check_names(switches, MqtsConfig.get_field_names() | {"frames"})
        values: dict[str, object] = {
            "network": "mqtsformer",
            "host": PAPER_BACKBONE.name,
            "shortcut": False,
        }
    else:
        check_names(switches, MapConfig.get_field_names() | {"side"})
        values = {"network": "mapformer", "host": None, "frames": 1, "crop": 0.9}
    return RecognizerConfig.from_values({**values, "motion_cues": False, **switches})
