"""Export the graphs of a default run, and ship them without their weights.

python -m recipes.templates
"""

import shutil

import numpy as np
import onnx
import onnx_ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript.optimizer import optimize_ir

from actline.encoders.siglip2 import SIGLIP2
from actline.encoders.xclip import XCLIP
from actline.runtime.compile import prepare_graphs
from actline.runtime.graphs import to_onnx
from actline.runtime.model_directory import ModelDirectory
from actline.runtime.sessions import INT8_PROBE
from actline.runtime.spec import GraphSpec
from actline.runtime.templates import TEMPLATE_DIRECTORY, get_template_path
from actline.tasks.repetitions.predict import build_counter_spec
from actline.tasks.splitter.predict import build_splitter_spec
from actline.tasks.tracker.checkpoint import DETR
from actline.tasks.tracker.detector import build_detector_spec

MODELS = (
    XCLIP.model,
    SIGLIP2.model,
    build_counter_spec(),
    build_detector_spec(DETR),
    *(
        build_splitter_spec(ModelDirectory.open(f"perceiver-{level}"), level)
        for level in ("shot", "event")
    ),
)


def export_template(graph: GraphSpec) -> onnx.ModelProto:
    model, weights = to_onnx(graph, optimize=False).model, graph.module.state_dict()

    def should_fold(node: onnx_ir.Node) -> bool | None:
        """Keep weights out of constant folding, which would rename them and store their data."""
        return False if any(value and value.name in weights for value in node.inputs) else None

    optimize_ir(model, should_fold=should_fold)
    proto = onnx_ir.to_proto(ClearMetadataAndDocStringPass()(model).model)
    for tensor in proto.graph.initializer:
        # A weight that was fused with another keeps its name, but its data must stay.
        if tensor.name in weights and tensor.raw_data == weights[tensor.name].numpy().tobytes():
            tensor.ClearField("raw_data")
    return proto


def build_int8_probe() -> onnx.ModelProto:
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]>
        probe (float[16, 64] input) => (float[16, 16] product) <float[1] step = {1}> {
            product = com.microsoft.DynamicQuantizeMatMul(input, weight, step)
        }""")
    weight = onnx.numpy_helper.from_array(np.full((64, 16), 127, np.int8), "weight")
    model.graph.initializer.append(weight)
    return model


if __name__ == "__main__":
    onnx.save(build_int8_probe(), INT8_PROBE)
    shutil.rmtree(TEMPLATE_DIRECTORY, ignore_errors=True)
    TEMPLATE_DIRECTORY.mkdir()
    for spec in MODELS:
        for name, graph in prepare_graphs(spec.build(), 127).items():
            onnx.save(export_template(graph), get_template_path(spec, name, graph.module))
