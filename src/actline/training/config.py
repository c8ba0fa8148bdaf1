"""The options that all training shares, and each method's preset."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from actline.config import (
    Config,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFraction,
    Probability,
    check_names,
)
from actline.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class LoopConfig(Config):
    seed: NonNegativeInt = 0
    validation_share: PositiveFraction = 0.15
    optimizer: Literal["adamw", "adam", "sgd", "rmsprop", "adagrad"] = "adamw"
    weight_decay: NonNegativeFloat = 0.01
    schedule: Literal["cosine", "constant"] = "cosine"
    warm_up: Probability = 0.04  # of the steps
    final_rate: Probability = 0.01  # of the learning rate
    gradient_clip: NonNegativeFloat = 1.0  # 0 for none
    accumulate: int = 1  # batches for each update
    mixed_precision: bool = False  # bfloat16, where the device has it
    frozen_batch_norm: bool = False
    keep_epoch: Literal["best", "last"] = "best"
    loaders: NonNegativeInt = 0  # threads that prepare batches; with a GPU, 0 means one a core

    def build_metadata_entries(self, architecture: type[Config]) -> dict[str, dict[str, object]]:
        """Separate the options that define the `architecture` from those that only train it."""
        training = {
            name: value
            for name, value in asdict(self).items()
            if name not in architecture.get_field_names()
        }
        return {"options": asdict(self.extract_subset(architecture)), "training": training}


@dataclass(frozen=True, kw_only=True)
class AugmentConfig(Config):
    min_area: PositiveFraction = 0.5  # of a random crop
    flip: bool | None = None  # None flips unless a label may name a direction
    randaugment: NonNegativeInt = 0  # operations
    magnitude: NonNegativeFloat = 7.0  # of 10
    mixup: NonNegativeFloat = 0.0
    cutmix: NonNegativeFloat = 0.0
    erasing: Probability = 0.0


class Preset(NamedTuple):
    """A method's overrides of the defaults, and the options that it does not use."""

    values: Mapping[str, Any]
    unused: Collection[str] = ()


def choose_config[ConfigType: Config](
    config_type: type[ConfigType],
    presets: Mapping[str, Preset],
    method: str,
    overrides: Mapping[str, object],
) -> ConfigType:
    """Return the preset of `method`, with the user's `overrides` applied."""
    if method not in presets:
        raise UsageError(f"the method must be one of {', '.join(presets)}, not {method!r}")
    check_names(
        overrides, config_type.get_field_names() - set(presets[method].unused), f" for {method}"
    )
    return config_type(**presets[method].values).override(overrides)
