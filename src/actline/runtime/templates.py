"""Shipped ONNX graphs without weights, which let a first run skip most of the export.

`recipes/templates.py` writes them. A model without a template is exported with torch.onnx.
"""

from pathlib import Path

import onnx_ir
from torch import nn

from actline.files import ASSETS
from actline.runtime.cache import hash_key
from actline.runtime.spec import GRAPH_VERSION, Graph, ModelSpec

TEMPLATE_DIRECTORY = ASSETS / "templates"


def get_template_path(spec: ModelSpec, graph: Graph, module: nn.Module) -> Path:
    """The name changes with the model, and with the names and shapes of its weights."""
    layout = [(name, *tensor.shape, tensor.dtype) for name, tensor in module.state_dict().items()]
    return (
        TEMPLATE_DIRECTORY
        / f"{spec.name}-{graph}-{hash_key((GRAPH_VERSION, spec.revision, layout))}.onnx"
    )


def fill_template(path: Path, module: nn.Module) -> onnx_ir.Model:
    model, weights = onnx_ir.load(path), module.state_dict()
    for name, value in model.graph.initializers.items():
        if name in weights and value.const_value and not value.const_value.tobytes():
            value.const_value = onnx_ir.tensor(weights[name].contiguous().numpy(), name=name)
    return model
