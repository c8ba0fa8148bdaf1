"""A scorer's training options, and the preset of each method."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Literal, get_args

from actline.config import NonNegativeFloat, NonNegativeInt
from actline.encoders.dense_motion import FLOW_WIDTH
from actline.encoders.motion import MOTION_WIDTHS
from actline.encoders.registry import VIDEO_ENCODER, get_encoder
from actline.encoders.sampling import ClipSampler, merge_samplers
from actline.encoders.spec import EncoderSpec
from actline.errors import UsageError
from actline.models.config import InceptionName, ScorerConfig
from actline.runtime.model_directory import ModelDirectory
from actline.tasks.scorer.patches import CHANNEL_COUNT, GRID_SIZE
from actline.training.config import LoopConfig, Preset

FeatureGroup = Literal[
    "look", "duration", "motion", "activity", "presence", "centre", "texture", "layout"
]
STAGE_GROUPS = ("centre", "texture", "layout")  # These are not averaged over the stages.


@dataclass(frozen=True, kw_only=True)
class ScorerTrainConfig(ScorerConfig, LoopConfig):
    cues: tuple[FeatureGroup, ...] = get_args(FeatureGroup)
    # The targets. Validation selects among multiple values.
    shapes: tuple[Literal["gaussian", "t", "chi2"], ...] = ("gaussian", "t", "chi2")
    sigmas: tuple[float, ...] = ()  # in bins; by default a twelfth and a sixth of the scale
    use_parts: bool = True
    sort_judges: bool = False
    pnta_weight: NonNegativeFloat = 1e-4
    validation_folds: int = 5
    calibrate: bool = True
    epochs: NonNegativeInt = 8
    min_steps: int = 10  # minimum steps per epoch
    batch_size: int = 32
    learning_rate: float = 1e-3
    flip: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.cues and self.shapes) or self.validation_folds < 2:
            raise UsageError("a scorer needs a cue, a shape and at least 2 validation_folds")


_FROZEN: dict[str, Any] = {
    **{"backbone": VIDEO_ENCODER.name, "hidden": (32, 16), "head_width": 8},
    **{"members": 3, "gradient_clip": 0.0, "attention": "auto", "shapes": ("gaussian",)},
    **{"trim_blank": True, "align": True},
}
_PAPER: dict[str, Any] = {
    **{"backbone": "i3d", "attention_inc": get_args(InceptionName), "decoding": "argmax"},
    **{"shapes": ("gaussian",), "sigmas": (1.0,), "calibrate": False, "mixed_precision": True},
    **{"optimizer": "adam", "learning_rate": 1e-4, "weight_decay": 1e-5, "schedule": "constant"},
    **{"epochs": 80, "min_steps": 1, "batch_size": 4, "gradient_clip": 0.0},
}
_DIVING = {"frames": 103, "starts": (*range(0, 81, 10), 87), "sigmas": (5.0,), "epochs": 100}
_FROM_DATA = {"backbone", "features", "branches", "parts"}
_ONLY_FROZEN = {
    "extra_encoders",
    "stages",
    "align",
    "frame_stride",
    "branch_attention",
    "flow",
    "rate",
    "width",
    "linear_start",
    "cues",
    "validation_folds",
} | _FROM_DATA
_ONLY_I3D = {"frames", "starts", "clip_frames", "side", "crop", "attention_inc", "flip"}
SCORER_PRESETS = {
    "saldl": Preset(_FROZEN, _ONLY_I3D | _FROM_DATA | {"validation_share"}),
    "saldl-jigsaws": Preset(_PAPER, _ONLY_FROZEN),
    "saldl-mtl-aqa": Preset(_PAPER | _DIVING, _ONLY_FROZEN),
}


def read_scorer_config(directory: ModelDirectory) -> ScorerConfig:
    with directory.parse_metadata("scorer") as metadata:
        config = ScorerConfig.from_values(metadata["options"])
    if config.backbone != "i3d":
        directory.require_encoder(*(encoder.weights for encoder in get_scorer_encoders(config)))
    return config


def get_extra_encoders(config: ScorerConfig) -> list[EncoderSpec]:
    return list(map(get_encoder, config.extra_encoders))


def get_scorer_encoders(config: ScorerConfig) -> list[EncoderSpec]:
    """The frozen backbone, then the extra encoders."""
    return [get_encoder(config.backbone), *get_extra_encoders(config)]


def get_cue_widths(config: ScorerConfig) -> dict[str, int]:
    """The widths of a clip's handcrafted features, in order."""
    widths = MOTION_WIDTHS | ({"flow": FLOW_WIDTH} if config.flow else {})
    patch_widths = {"texture": CHANNEL_COUNT, "layout": GRID_SIZE**2 * CHANNEL_COUNT}
    return widths | patch_widths if config.stages else widths


def get_feature_widths(config: ScorerConfig) -> dict[str, int]:
    """The widths of all of a clip's frozen features, in order."""
    extras = {extra.name: extra.width for extra in get_extra_encoders(config)}
    width = get_encoder(config.backbone).width
    centre = {"centre": width} if config.stages else {}
    return {"look": width} | extras | centre | get_cue_widths(config)


def get_branch_widths(config: ScorerConfig) -> tuple[int, ...]:
    """The widths of the features of each kind: embeddings, feature maps, motion and patches."""
    widths = get_feature_widths(config)
    starts = dict(zip(widths, accumulate(widths.values(), initial=0), strict=False))
    edges = [starts[name] for name in ("look", "centre", "duration", "texture") if name in starts]
    return tuple(stop - start for start, stop in pairwise([*edges, sum(widths.values())]))


def get_scorer_sampler(config: ScorerConfig) -> ClipSampler:
    """The sampler of each clip of an attempt."""
    return (
        ClipSampler(config.clip_frames, config.side, config.crop)
        if config.backbone == "i3d"
        else merge_samplers(*(encoder.sampler for encoder in get_scorer_encoders(config)))
    )
