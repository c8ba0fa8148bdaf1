"""The architecture of a matcher, its training options, and the preset of each method."""

import math
from dataclasses import dataclass
from typing import Any, Self

from actline.config import NonNegativeInt, PositiveFraction
from actline.encoders.registry import IMAGE_ENCODER, VIDEO_ENCODER, get_encoder
from actline.encoders.sampling import CENTRE, ClipSampler, View
from actline.encoders.spec import EncoderSpec
from actline.errors import UsageError
from actline.models.config import RESNET_WIDTH, TrxConfig
from actline.runtime.model_directory import ModelDirectory
from actline.training.config import AugmentConfig, LoopConfig, Preset

_MAX_TUPLES = math.comb(16, 8)


@dataclass(frozen=True, kw_only=True)
class MatcherConfig(TrxConfig):
    backbone: str = VIDEO_ENCODER.name  # an encoder's name, or resnet50
    cues: bool = True
    crop: PositiveFraction = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (32 <= self.side <= 1024 and self.frames <= 64 and self.width <= 8192):
            raise UsageError("side must be 32 to 1024, frames at most 64 and width at most 8192")
        if math.comb(self.frames, min(max(self.cardinalities), self.frames // 2)) > _MAX_TUPLES:
            raise UsageError(f"cardinalities and frames must give at most {_MAX_TUPLES} tuples")
        if self.cues and (not self.encoder or self.width > self.features):
            raise UsageError("cues need a frozen encoder, and a width no larger than its features'")

    @classmethod
    def from_directory(cls, directory: ModelDirectory) -> Self:
        """The configuration of a matcher, or of the matcher in a taught recogniser."""
        with directory.parse_metadata(
            "recognizer" if directory.is_taught else "matcher"
        ) as metadata:
            config = cls.from_values(metadata["options"])
        if config.encoder:
            directory.require_encoder(config.encoder.weights)
        return config

    @property
    def encoder(self) -> EncoderSpec | None:
        """The frozen encoder, or None for a ResNet-50 that trains with the matcher."""
        return (
            None
            if self.backbone == "resnet50"
            else get_encoder(self.backbone).with_frames(self.frames)
        )

    @property
    def features(self) -> int:
        return self.encoder.width if self.encoder else RESNET_WIDTH

    @property
    def sampler(self) -> ClipSampler:
        return (
            self.encoder.sampler if self.encoder else ClipSampler(self.frames, self.side, self.crop)
        )

    @property
    def views(self) -> tuple[View, ...]:
        return self.encoder.matcher_views if self.encoder else (CENTRE,)

    @property
    def class_threshold(self) -> float:
        """The least cosine of a clip to the centroid of a large class."""
        return (self.encoder or VIDEO_ENCODER).matcher_threshold


@dataclass(frozen=True, kw_only=True)
class MatcherTrainConfig(MatcherConfig, AugmentConfig, LoopConfig):
    way: int = 5
    shot: int = 5
    queries: int = 5  # for each class
    vary_shots: bool = True  # an episode has 1 to `shot` examples of each class
    reversals: bool = True  # a class played backwards is one more
    epochs: NonNegativeInt = 5
    episodes: int = 100  # in an epoch
    validation_episodes: int = 300
    learning_rate: float = 2e-5


_FROZEN: dict[str, Any] = {"cardinalities": (2,), "width": 256, "dropout": 0.0, "weight_decay": 0.0}
_STILLS: dict[str, Any] = {"backbone": IMAGE_ENCODER.name, "frames": 1, "cardinalities": (1,)}
_PAPER: dict[str, Any] = {
    **{"backbone": "resnet50", "cues": False, "crop": 0.875, "min_area": 0.7},
    **{"vary_shots": False, "reversals": False, "epochs": 10, "episodes": 1008, "accumulate": 16},
    **{"optimizer": "sgd", "learning_rate": 1e-3, "schedule": "constant", "weight_decay": 0.0},
    **{"gradient_clip": 0.0, "mixed_precision": True},
}
_ONLY_PIXELS = AugmentConfig.get_field_names() | {
    "backbone",
    "side",
    "crop",
    "normalize",
    "frozen_batch_norm",
}
MATCHER_PRESETS = {
    "trx": Preset(_FROZEN, _ONLY_PIXELS),
    "trx-stills": Preset(_FROZEN | _STILLS | {"reversals": False}, _ONLY_PIXELS),
    "trx-paper": Preset(_PAPER, {"backbone", "mixup", "cutmix"}),
}


def adapt_preset(preset: Preset, encoder: EncoderSpec) -> Preset:
    """Return `preset` with `encoder` as its frozen backbone."""
    defaults = MatcherTrainConfig(**preset.values)
    if not defaults.encoder:
        raise UsageError("`encoder` does not apply to a method that trains its own ResNet-50")
    frames = defaults.frames if encoder.any_frame_count else encoder.sampler.frames
    values = {
        "backbone": encoder.name,
        "frames": frames,
        "width": min(defaults.width, encoder.width),
    }
    single_frame = {"cardinalities": (1,), "reversals": False} if frames == 1 else {}
    return preset._replace(values={**preset.values, **values, **single_frame})


def get_default_matcher_name(stills: bool) -> str:
    """The name of a built-in matcher, and of the method that made it."""
    return "trx-stills" if stills else "trx"
