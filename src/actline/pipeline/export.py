"""Writing any model as one ONNX file that needs only ONNX Runtime."""

import torch

from actline.encoders.names import UNTRAINED
from actline.encoders.registry import resolve_recognizer_encoder
from actline.errors import UsageError
from actline.exporters.onnx_model import write_onnx
from actline.files import PathLike, check_output
from actline.model_results import Exported
from actline.pipeline.info import describe_model
from actline.results import Level
from actline.runtime.model_directory import ModelDirectory
from actline.tasks.labels import Labels, read_labels
from actline.tasks.recognizer.export import build_encoder_export, build_untrained_export
from actline.tasks.registry import get_model_task


def export(
    model: PathLike,
    *,
    out: PathLike,
    labels: Labels | None = None,
    level: Level | None = None,
    overwrite: bool = False,
) -> Exported:
    """Write a model as ONNX in float32, if the file then agrees with PyTorch on other input.

    Args:
        model: A model directory, a built-in name, or a transformers checkpoint.
        out: The .onnx file to write.
        labels: For a model that reads text, the actions to choose among.
        level: Which of a splitter's levels to write.
        overwrite: Whether existing files may be replaced.

    Returns:
        The file's inputs, outputs and size, and its largest difference from PyTorch.
    """
    path, model_info, encoder = (
        check_output(out, overwrite, ".onnx"),
        describe_model(model, {}, measures_cost=False),
        resolve_recognizer_encoder(model),
    )
    if encoder and not (encoder.text or encoder.labels):
        raise UsageError(
            f"{encoder.title} reads no labels; export a recogniser that was trained on it"
        )
    if labels is not None and not (encoder and encoder.text):
        raise UsageError(
            f"{model_info.model} has its own labels; only an encoder that reads text takes others"
        )
    directory = None if encoder or model_info.model in UNTRAINED else ModelDirectory.open(model)
    if level and not (directory and get_model_task(directory).has_levels):
        raise UsageError(
            f"only a splitter has levels, and {model_info.model} is a {model_info.task}"
        )
    with torch.no_grad():
        if directory:
            spec = get_model_task(directory).build_export(directory, level)
        elif encoder:
            spec = build_encoder_export(
                encoder, read_labels(labels) if labels else model_info.labels
            )
        else:
            spec = build_untrained_export(model_info.model, model_info.labels)
    return write_onnx(spec, model_info, path)
