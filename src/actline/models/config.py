"""Architecture configurations of the five networks. Importable without torch."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from actline.config import Config, NonNegativeFloat, NonNegativeInt, PositiveFraction, Probability
from actline.errors import UsageError

CoherenceEncoderName = Literal["change", "motion", "similarity", "resnet50"]

RESNET_WIDTH = 2048
NEIGHBOURS = 12  # neighbouring shots per side in the scene encoder's input


class CoherenceEncoderSpec(NamedTuple):
    """Input and output sizes of a first-stage encoder of Temporal Perceiver."""

    sample_shape: tuple[int, ...]
    features: int
    margin: int  # receptive field radius, in samples
    chunk: int  # samples per inference call


COHERENCE_ENCODERS: dict[CoherenceEncoderName, CoherenceEncoderSpec] = {
    "change": CoherenceEncoderSpec((36, 48, 3), 64, 56, 400),
    "motion": CoherenceEncoderSpec((60, 80, 3), 64, 57, 200),
    "similarity": CoherenceEncoderSpec((2 * NEIGHBOURS + 2,), 128, 20, 2000),
    "resnet50": CoherenceEncoderSpec((224, 224, 3), 2048, 5, 32),
}


@dataclass(frozen=True, kw_only=True)
class PerceiverConfig(Config):
    """Temporal Perceiver's layers, which all levels of a joint model share."""

    width: int = 64
    heads: int = 4
    ffn: int = 128
    encoder_layers: int = 2
    decoder_layers: int = 2
    dropout: Probability = 0.0
    positions: Literal["sine", "learned"] = "sine"
    positions_in_values: bool = True
    pre_norm: bool = True

    def __post_init__(self) -> None:
        if self.width % self.heads or self.width % 2:
            raise UsageError(f"width={self.width} must be divisible by 2 and by heads={self.heads}")


@dataclass(frozen=True, kw_only=True)
class LevelConfig(Config):
    """The per-level options of a Temporal Perceiver."""

    encoder: CoherenceEncoderName = "change"
    rate: float | None = None  # samples per second; None for every frame (for scenes, every shot)
    window: int = 64
    latent_ratio: PositiveFraction = 0.4
    boundary_ratio: PositiveFraction = 0.8
    proposals: int = 8
    blend: Probability = 0.5  # weight of the proposal confidence against the coherence score
    threshold: PositiveFraction = 0.5

    @property
    def latents(self) -> int:
        return max(1, int(self.latent_ratio * self.window + 1e-9))

    @property
    def boundary_queries(self) -> int:
        return max(1, int(self.boundary_ratio * self.latents + 1e-9))


InceptionName = Literal["3b", "3c", "4b", "4c", "4d", "4e", "4f", "5b", "5c"]


@dataclass(frozen=True, kw_only=True)
class ScorerConfig(Config):
    """SALDL."""

    backbone: str = "i3d"  # or the name of a frozen encoder, or "features" for the caller's own
    clips: int = 10
    trim_blank: bool = False  # whether blank frames at either end are ignored
    # Frozen features
    stages: bool = False  # whether to add local features, with weights that differ by clip
    align: bool = False  # with `stages`: whether clips follow the stages of a learned template
    frame_stride: Literal[1, 2] = 1  # of the backbone, within each clip
    branch_attention: bool = False  # Attention-Inc across the `branches`
    extra_encoders: tuple[str, ...] = ()  # in addition to `backbone`
    flow: bool = False  # whether to add optical flow features
    rate: float = 10.0  # frames per second for motion features
    width: int = 32  # projection dimension
    linear_start: bool = True  # the heads learn the residual of a ridge regression
    # I3D
    frames: int = 160  # sampled uniformly from the video
    starts: tuple[NonNegativeInt, ...] = ()  # first frame of each clip; by default uniform
    clip_frames: int = 16
    side: int = 224
    crop: PositiveFraction = 0.875
    attention_inc: tuple[InceptionName, ...] = ()
    # The head
    attention: Literal["pnta", "none", "one", "many", "auto"] = "pnta"  # auto: pnta or none
    head_width: int = 128
    positions: bool = False
    hidden: tuple[int, ...] = (256, 128)
    regression: bool = False
    decoding: Literal["argmax", "expectation"] | None = None  # None chooses on validation data
    # Derived from the data
    features: int = 1024
    branches: tuple[int, ...] = ()  # the widths of the kinds of frozen features
    parts: int = 1
    bins: int | None = None
    members: int = 1  # ensemble size

    def __post_init__(self) -> None:
        if max(self.clips, self.clip_frames, self.members) > 64 or not 32 <= self.side <= 1024:
            raise UsageError("clips, clip_frames and members must be <= 64, and side in [32, 1024]")
        if self.frames > 4096 or self.rate > 120 or not 2 <= (self.bins or 2) <= 1001:
            raise UsageError("frames must be <= 4096, rate <= 120, and bins in [2, 1001]")
        if self.frame_stride > 1 and self.extra_encoders:
            raise UsageError("`frame_stride` must be 1 with `extra_encoders`")
        if self.starts and len(self.starts) != self.clips:
            raise UsageError(f"`starts` must have clips={self.clips} values, got {self.starts}")

    @property
    def attention_heads(self) -> int:
        return {"pnta": 2, "auto": 2, "none": 0, "one": 1, "many": 8}[self.attention]

    @property
    def has_pnta_loss(self) -> bool:
        return self.attention in ("pnta", "auto")


Mixer = Literal["parallel", "average", "max", "serial", "none", "attention"]


@dataclass(frozen=True, kw_only=True)
class _DropPathConfig(Config):
    drop_path: Probability = 0.0  # rate at the last block; increases linearly from 0


@dataclass(frozen=True, kw_only=True)
class MqtsConfig(_DropPathConfig):
    """MQTSformer."""

    lfam: NonNegativeInt = 3  # SFAM blocks
    hspm: bool = True
    tammqts: bool = True
    added_layers: int = 12  # number of final layers with HSPM and TAMMQTS
    reduction: float = 2.0
    keep: PositiveFraction = 0.5
    select_in: Literal["frame", "clip"] = "frame"
    fuse_into: Literal["all", "class"] = "all"
    history: NonNegativeInt = 0
    gate: bool = True
    shortcut: bool = True
    side_dropout: Probability = 0.5
    side_drop_path: Probability = 0.0


@dataclass(frozen=True, kw_only=True)
class MapConfig(_DropPathConfig):
    """MAPFormer."""

    depths: tuple[int, ...] = (2, 2, 6, 2)
    mixer: Mixer = "parallel"
    subtract: bool = True
    embedding: Literal["separable", "ordinary"] = "separable"
    layer_scale: NonNegativeFloat = 1e-5

    @property
    def matches_distilled_weights(self) -> bool:
        names = "depths", "mixer", "subtract", "embedding"
        return all(getattr(self, name) == getattr(MapConfig, name) for name in names)


@dataclass(frozen=True, kw_only=True)
class TrxConfig(Config):
    """TRX."""

    cues: bool = False  # one CrossTransformer for appearance and one for order
    frames: int = 8
    side: int = 224
    crop: PositiveFraction = 0.875  # of the picture's shorter side
    normalize: bool = True  # ResNet's pixels; the authors' code feeds it levels from 0 to 1
    cardinalities: tuple[int, ...] = (2, 3)
    width: int = 1152
    positions: bool = True
    dropout: Probability = 0.1
    max_tuples: NonNegativeInt = 0  # per cardinality, evenly spaced; 0 for all
    attend: Literal["class", "video"] = "class"
    shortcut: bool = True  # project frames, not tuples

    def __post_init__(self) -> None:
        sizes = self.cardinalities
        if not sizes or max(sizes) > min(self.frames, 8) or len(set(sizes)) < len(sizes):
            raise UsageError(f"cardinalities are different numbers up to {min(self.frames, 8)}")

    @property
    def cue_names(self) -> tuple[str, ...]:
        return ("look", "order")[: self.frames] if self.cues else ("frames",)
