"""Reading a checkpoint's input format and labels through transformers' own classes."""

from typing import Any

import numpy as np
import transformers

from actline.errors import InputError
from actline.runtime.checkpoints import PROCESSOR_FILES, read_json_object
from actline.runtime.hub import summarize_error
from actline.runtime.pretrained import PretrainedWeights


def inspect_checkpoint(weights: PretrainedWeights) -> dict[str, Any]:
    """Return the fields of a `CheckpointInfo`, without loading any tensor."""
    if not set(PROCESSOR_FILES) & set(weights.files):
        raise InputError(
            weights.repository,
            "has no preprocessor_config.json; save its processor there with `save_pretrained`",
        )
    transformers.logging.set_verbosity_error()
    try:
        config = _load(transformers.AutoConfig, weights)
        fields = _inspect_config(config) | _inspect_processor(weights, config.model_type)
        if hasattr(config, "text_config") and "tokenizer.json" in weights.files:
            fields["max_tokens"] = config.text_config.max_position_embeddings
            fields["pad_id"] = _load(transformers.AutoTokenizer, weights).pad_token_id
    except Exception as error:  # An invalid configuration can raise anything.
        raise InputError(weights.repository, f"cannot be read: {summarize_error(error)}") from error
    return fields


def _load(auto_class: Any, weights: PretrainedWeights) -> Any:
    return auto_class.from_pretrained(weights.fetch(), trust_remote_code=False)


def _inspect_config(config: Any) -> dict[str, Any]:
    vision = getattr(config, "vision_config", config)
    is_classifier = any(n.endswith("ForVideoClassification") for n in config.architectures or ())
    return {
        "model_type": config.model_type,
        "frames": getattr(vision, "num_frames", getattr(vision, "frames_per_clip", 1)),
        "width": getattr(config, "projection_dim", vision.hidden_size),
        "labels": [str(config.id2label[i]) for i in range(config.num_labels * is_classifier)],
    }


def _inspect_processor(weights: PretrainedWeights, model_type: str) -> dict[str, Any]:
    """Measure the normalization on a black and a white frame, since processors differ in it."""
    files = (file for file in PROCESSOR_FILES if file in weights.files)
    keys = {key for file in files for key in read_json_object(weights.fetch() / file)}
    frames = [np.full((64, 64, 3), value, np.uint8) for value in (0, 255)]
    if keys & {"video_processor", "video_processor_type"} and model_type != "xclip":
        processor = _load(transformers.AutoVideoProcessor, weights)
        outputs = processor([np.stack(frames)], do_sample_frames=False, return_tensors="pt")
    else:
        processor = _load(transformers.AutoImageProcessor, weights)
        outputs = processor(frames, return_tensors="pt")
    pixels = outputs.get("pixel_values", outputs.get("pixel_values_videos")).flatten(0, -4).double()
    height, width = pixels.shape[2:]
    if height != width:
        raise ValueError(f"its processor gives images of {width} x {height}, which are not square")
    black, white = pixels[:, :, height // 2, width // 2]
    return {
        "image_size": height,
        "crop": _get_crop_fraction(processor.size, height) if processor.do_resize else 1.0,
        "mean": (black / (black - white)).tolist(),
        "std": (1 / (white - black)).tolist(),
    }


def _get_crop_fraction(size: Any, image_size: int) -> float | None:
    """`size` is that of the resized image, from which `image_size` pixels are cropped."""
    if not size.get("shortest_edge") and size.get("height") == image_size:
        return None
    return min(1.0, image_size / float(size.get("shortest_edge") or size.get("height")))
