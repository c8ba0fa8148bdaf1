"""Training options and presets of the splitter."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from actline.config import NonNegativeInt
from actline.errors import UsageError
from actline.models.config import LevelConfig, PerceiverConfig
from actline.results import Level
from actline.runtime.model_directory import ModelDirectory
from actline.training.config import LoopConfig, Preset

DEFAULT_METHOD = "temporal-perceiver"


@dataclass(frozen=True, kw_only=True)
class SplitterTrainConfig(PerceiverConfig, LevelConfig, LoopConfig):
    # The first stage, which gives the coherence scores
    epochs: NonNegativeInt = 10
    min_steps: int = 10  # minimum steps per epoch
    batch_size: int = 8
    learning_rate: float = 2e-3
    clip_length: int = 128
    positive_weight: float = 2.0
    augment: bool = True
    freeze_stem: bool = False  # the motion encoder's first convolution, a third of a step's time
    # The second stage, the Perceiver
    perceiver_epochs: NonNegativeInt = 10
    perceiver_min_steps: int = 150  # minimum steps per epoch
    perceiver_batch_size: int = 32
    perceiver_learning_rate: float = 2e-3
    alignment: Literal["coded", "direct", "none"] = "coded"
    every_layer_loss: bool = True
    queries_only: bool = False
    # Validation
    tolerance: float = 0.5  # maximum error of a matched event, in seconds
    tune: bool = True  # choose `blend` and `threshold` on the validation data


_LEVEL_DEFAULTS: dict[Level, dict[str, Any]] = {
    "shot": {},
    "event": {"encoder": "motion", "rate": 5.0, "epochs": 100, "clip_length": 96, "batch_size": 6},
    "scene": {
        **{"encoder": "similarity", "epochs": 5, "min_steps": 120, "clip_length": 64},
        **{"batch_size": 64, "proposals": 14, "perceiver_epochs": 4, "blend": 0.25},
    },
}
# A pretrained event encoder reaches its best validation AP within 400 steps.
EVENT_FINE_TUNING = {"epochs": 20, "min_steps": 20, "perceiver_epochs": 4, "freeze_stem": True}
_PAPER_OPTIONS: dict[str, Any] = {
    **{"width": 512, "heads": 8, "ffn": 2048, "encoder_layers": 6, "decoder_layers": 6},
    **{"pre_norm": False},
    **{"dropout": 0.1, "positions_in_values": False, "window": 100, "latent_ratio": 0.6},
    **{"proposals": 10, "blend": 1.0, "threshold": 0.9, "tune": False, "augment": False},
    **{"perceiver_epochs": 100, "perceiver_batch_size": 64, "perceiver_learning_rate": 1e-4},
    **{"weight_decay": 1e-4, "gradient_clip": 0.1, "schedule": "constant"},
}
_PAPER_FRAME_OPTIONS: dict[str, Any] = {
    **{"encoder": "resnet50", "rate": 10.0, "epochs": 10, "learning_rate": 1e-4},
    **{"clip_length": 24, "batch_size": 2, "positive_weight": 8.0},
}


def get_splitter_presets(level: Level) -> dict[str, Preset]:
    paper = _PAPER_OPTIONS if level == "scene" else _PAPER_OPTIONS | _PAPER_FRAME_OPTIONS
    return {
        DEFAULT_METHOD: Preset(_LEVEL_DEFAULTS[level]),
        f"{DEFAULT_METHOD}-paper": Preset(_LEVEL_DEFAULTS[level] | paper),
    }


def check_level(level: str | None) -> None:
    if level is not None and level not in get_args(Level):
        raise UsageError(f"`level` must be 'shot', 'event' or 'scene', got {level!r}")


def read_splitter_config(
    directory: ModelDirectory,
) -> tuple[PerceiverConfig, dict[Level, LevelConfig]]:
    with directory.parse_metadata("splitter") as metadata:
        levels = {name: LevelConfig.from_values(v) for name, v in metadata["levels"].items()}
        if not levels or not set(levels) <= set(get_args(Level)):
            raise ValueError(f"invalid `levels`: {list(levels)}")
        return PerceiverConfig.from_values(metadata["options"]), levels


def select_level(directory: ModelDirectory, level: Level | None) -> Level:
    """Return `level` after checking that the model supports it, or the model's first level."""
    check_level(level)
    levels = read_splitter_config(directory)[1]
    if level and level not in levels:
        raise UsageError(f"`level` must be in {list(levels)} for {directory.path}, got {level!r}")
    return level or next(iter(levels))
