"""The description of a detection checkpoint, read without importing transformers."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from actline.errors import InputError
from actline.files import PathLike
from actline.runtime.checkpoints import read_json_object, resolve_checkpoint
from actline.runtime.pretrained import PretrainedWeights

Colour = tuple[float, float, float]
Size = tuple[int, int]  # width and height

_SOFTMAX_TYPES = "detr", "yolos"
_UNNORMALIZED_TYPES = "d_fine", "deimv2", "rt_detr", "rt_detr_v2"
_OTHER_TYPES = "conditional_detr", "dab-detr", "deformable_detr", "lw_detr", "rf_detr"
_PERSON_LABEL = re.compile(r"persons?|people|pedestrians?|humans?|players?", re.IGNORECASE)
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class DetectorCheckpoint:
    """A transformers detection model and its preprocessing.

    Attributes:
        weights: Its weights.
        class_indices: The classes that are people.
        mean: Of the input normalization, for pixel values from 0 to 1.
        std: Likewise.
        input_size: The size that it requires, or None if it keeps the aspect ratio.
        has_softmax: Whether it has a background class. Otherwise each class has a sigmoid.
        is_resnet_detr: Whether it is DETR on a timm bottleneck ResNet, which has an int8 graph
            for any input size.
    """

    weights: PretrainedWeights
    class_indices: tuple[int, ...]
    mean: Colour = _IMAGENET_MEAN
    std: Colour = _IMAGENET_STD
    input_size: Size | None = None
    has_softmax: bool = True
    is_resnet_detr: bool = True


DETR = DetectorCheckpoint(
    PretrainedWeights(
        "facebook/detr-resnet-50", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b", "Apache-2.0", 167
    ),
    class_indices=(1,),
)


class _ModelConfig(msgspec.Struct):
    model_type: str
    id2label: dict[int, str] = {}
    backbone: str | None = None
    backbone_config: dict[str, Any] | None = None


class _ProcessorConfig(msgspec.Struct):
    do_normalize: bool | None = None
    image_mean: Colour = _IMAGENET_MEAN
    image_std: Colour = _IMAGENET_STD
    size: dict[str, int | None] | int | None = None


def load_checkpoint(name: PathLike | None) -> DetectorCheckpoint:
    """Describe a Hugging Face id or a transformers directory. None is the default detector."""
    if name is None or name == DETR.weights.repository:
        return DETR
    weights = resolve_checkpoint(name, (*_SOFTMAX_TYPES, *_UNNORMALIZED_TYPES, *_OTHER_TYPES))
    files = {
        file: read_json_object(weights.fetch() / file)
        for file in ("config.json", "processor_config.json", "preprocessor_config.json")
        if file in weights.files
    }
    nested = files.get("processor_config.json", {}).get("image_processor", {})
    try:
        config = msgspec.convert(files["config.json"], _ModelConfig, str_keys=True)
        processor = msgspec.convert(files.get("preprocessor_config.json", nested), _ProcessorConfig)
    except msgspec.ValidationError as error:
        raise InputError(name, f"has an invalid configuration: {error}") from error
    is_unnormalized_type = config.model_type in _UNNORMALIZED_TYPES
    if processor.do_normalize is False or (processor.do_normalize is None and is_unnormalized_type):
        processor.image_mean, processor.image_std = (0, 0, 0), (1, 1, 1)
    size = (
        processor.size or {"width": 640, "height": 640} if is_unnormalized_type else processor.size
    )
    width, height = (size.get("width"), size.get("height")) if isinstance(size, dict) else (0, 0)
    backbone = (config.backbone_config or {}).get("backbone", config.backbone)
    return DetectorCheckpoint(
        weights,
        _find_person_classes(name, config.id2label),
        processor.image_mean,
        processor.image_std,
        (width, height) if width and height else None,
        has_softmax=config.model_type in _SOFTMAX_TYPES,
        is_resnet_detr=config.model_type == "detr" and backbone in ("resnet50", "resnet101"),
    )


def _find_person_classes(name: PathLike, labels: dict[int, str]) -> tuple[int, ...]:
    """The classes that are named as people, or else the only class."""
    indices = [i for i, label in labels.items() if _PERSON_LABEL.fullmatch(label.strip())]
    if not indices and len(labels) != 1:
        examples = ", ".join(map(repr, list(labels.values())[:3]))
        raise InputError(name, f"has no class named 'person'; its id2label begins with {examples}")
    return tuple(sorted(indices or labels))
