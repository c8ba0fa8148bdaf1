"""The built-in encoders, and the lookup of any encoder by its name."""

import os
from pathlib import Path

from actline.encoders.checkpoint import open_checkpoint
from actline.encoders.clip import CLIP
from actline.encoders.names import ENCODER_CHOICES
from actline.encoders.siglip2 import SIGLIP2
from actline.encoders.spec import EncoderSpec
from actline.encoders.vjepa2 import VJEPA2, VJEPA2_FULL
from actline.encoders.xclip import XCLIP
from actline.errors import UsageError
from actline.files import PathLike
from actline.runtime.checkpoints import get_pinned_name, is_checkpoint
from actline.runtime.devices import DeviceConfig
from actline.runtime.hub import CONFIG_NAME, METADATA_NAME, is_hub_id
from actline.video.inputs import is_path

ENCODERS = (XCLIP, SIGLIP2, CLIP, VJEPA2, VJEPA2_FULL)
# The default encoder for each role. Other packages import these roles, not the encoders.
VIDEO_ENCODER, IMAGE_ENCODER, MOTION_ENCODER, PAPER_BACKBONE = XCLIP, SIGLIP2, VJEPA2, CLIP


def find_encoder(name: object) -> EncoderSpec | None:
    """Return the encoder with this name, alias or repository, or None."""
    return next((e for e in ENCODERS if name in (e.name, *e.aliases, e.weights.repository)), None)


def get_encoder(name: PathLike) -> EncoderSpec:
    """Return a built-in encoder, or the checkpoint that `name` is the path or id of."""
    if encoder := find_encoder(name):
        return encoder
    if not is_path(name) or not (os.path.dirname(name) or os.path.exists(name)):
        raise UsageError(f"there is no encoder {str(name)!r}; give {ENCODER_CHOICES}")
    return open_checkpoint(name)


def get_encoder_for_device(name: PathLike, device: DeviceConfig) -> EncoderSpec:
    """Resolve a user's `encoder`. CUDA selects full-size V-JEPA 2, which a model then keeps."""
    encoder = resolve_encoder_name(name) or get_encoder(name)
    return VJEPA2_FULL if encoder == VJEPA2 and device.name.startswith("cuda") else encoder


def resolve_encoder_name(model: object) -> EncoderSpec | None:
    """Return the encoder that a user's `model` names. A directory hides a built-in name."""
    if not is_path(model) or os.path.exists(Path(model, METADATA_NAME)):
        return None
    if (encoder := find_encoder(os.fspath(model))) and not Path(model, CONFIG_NAME).exists():
        return encoder
    return open_checkpoint(model) if is_checkpoint(model) else None


def resolve_recognizer_encoder(model: object) -> EncoderSpec | None:
    """As `resolve_encoder_name`, but V-JEPA 2's id selects its classifier and preprocessing."""
    if model == VJEPA2.weights.repository and is_hub_id(model):
        return open_checkpoint(get_pinned_name(VJEPA2.weights))
    return resolve_encoder_name(model)
