"""Writing a model as one ONNX file, checked against PyTorch."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from actline.encoders.sampling import CENTRE, ClipSampler, View
from actline.errors import ActlineError
from actline.files import write_atomically
from actline.model_results import Exported, ModelInfo
from actline.parallel import get_core_count
from actline.runtime.graphs import generate_noise_clips, to_onnx
from actline.runtime.sessions import open_session
from actline.runtime.spec import GraphSpec
from actline.version import __version__

_TOLERANCE = 2e-3


@dataclass(frozen=True)
class ExportSpec:
    """A model as one module from pixels to predictions, with its ONNX metadata."""

    module: nn.Module
    inputs: dict[str, Tensor]
    outputs: Sequence[str]
    preprocessing: dict[str, Any]
    labels: Sequence[str] = ()
    dynamic_axes: dict[int, tuple[int, ...]] = field(default_factory=dict)
    decoding: dict[str, Any] = field(default_factory=dict)
    overrides: dict[str, str] = field(default_factory=dict)  # replaces entries of the metadata

    @classmethod
    def from_classifier(
        cls,
        module: nn.Module,
        sampler: ClipSampler,
        labels: Sequence[str],
        views: Sequence[View] = (CENTRE,),
    ) -> Self:
        inputs = {"pixels": generate_example_clips(sampler, len(views))}
        outputs = ["probabilities", "clip_embedding"]
        return cls(module, inputs, outputs, describe_sampling(sampler, views), labels)


def generate_example_clips(sampler: ClipSampler, *shape: int) -> Tensor:
    """Different clips of noise, [*shape, T, H, W, 3]."""
    noise = [pixels for (pixels,) in generate_noise_clips(sampler.frames, sampler.side)]
    clips = [noise[n % len(noise)].roll(n, 1) for n in range(np.prod(shape))]
    return torch.unflatten(torch.stack(clips), 0, shape)


def describe_sampling(sampler: ClipSampler, views: Sequence[View] = (CENTRE,)) -> dict[str, Any]:
    view_records = [{"phase": view.phase, "place": view.place} for view in views]
    return {
        "pixels": "RGB, uint8; the graph standardises them",
        **asdict(sampler),
        "views": view_records,
    }


def write_onnx(spec: ExportSpec, model_info: ModelInfo, path: Path) -> Exported:
    """Write `spec` to `path` in float32, if the file then agrees with PyTorch on other input."""
    graph = GraphSpec(
        spec.module.requires_grad_(False), tuple(spec.inputs.values()), spec.dynamic_axes
    )
    proto = to_onnx(graph, list(spec.inputs), spec.outputs).model_proto
    metadata = {
        "task": model_info.task,
        "method": model_info.method,
        "origin": model_info.origin,
        "licence": model_info.licence,
    }
    json_metadata = {
        "labels": spec.labels,
        "preprocessing": spec.preprocessing,
        "decoding": spec.decoding,
    }
    encoded = {name: json.dumps(value) for name, value in json_metadata.items()}
    onnx.helper.set_model_props(
        proto, {"actline": __version__, **metadata, **spec.overrides, **encoded}
    )
    for node in proto.graph.node:  # The exporter's node metadata contains local paths.
        del node.metadata_props[:]
    with write_atomically(path) as temporary_path:
        onnx.save(proto, temporary_path, "protobuf")
        session = open_session(temporary_path, get_core_count())
        if not (difference := _measure_difference(session, spec)) <= _TOLERANCE:
            raise ActlineError(
                f"the export of {model_info.model} differs from PyTorch by {difference:.2g}"
            )
    inputs, outputs = map(_describe_tensors, (session.get_inputs(), session.get_outputs()))
    return Exported(
        model_info.model,
        str(path),
        inputs,
        outputs,
        round(path.stat().st_size / 1e6, 1),
        difference,
    )


def _describe_tensors(entries: Sequence[Any]) -> dict[str, str]:
    shapes = (", ".join(str(n) if isinstance(n, int) else "any" for n in e.shape) for e in entries)
    return {e.name: f"{e.type[7:-1]} [{shape}]" for e, shape in zip(entries, shapes, strict=True)}


def _measure_difference(session: Any, spec: ExportSpec) -> float:
    """The largest relative error, on values and dynamic sizes that differ from the traced."""
    inputs = {}
    for index, (name, tensor) in enumerate(spec.inputs.items()):
        inputs[name] = tensor.flip(-2).contiguous()
        for axis in spec.dynamic_axes.get(index, ()):
            inputs[name] = inputs[name].narrow(axis, 1, tensor.shape[axis] - 1).contiguous()
    with torch.no_grad():
        expected = [output.numpy() for output in spec.module(*inputs.values())]
    actual = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    errors = (
        np.abs(a - b) / np.maximum(1, np.abs(a)) for a, b in zip(expected, actual, strict=True)
    )
    return float(f"{np.max([gap.max() for gap in errors]):.2g}")
