"""The child process that compiles a PyTorch model into a directory of ONNX graphs.

A separate process keeps torch's memory out of the process that runs inference.
"""

import json
import logging
import os
import pickle
import shutil
import sys
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx_ir
import torch
from filelock import FileLock

from actline.errors import ActlineError, describe_error
from actline.files import replace_path
from actline.runtime.graphs import to_onnx
from actline.runtime.onnx_engine import CHECKSUMS_NAME, compute_checksums
from actline.runtime.quantize import quantize_linear_layers
from actline.runtime.quantize_resnet import observe_activations, quantize_resnet
from actline.runtime.sessions import optimize_graph
from actline.runtime.spec import Graphs, ModelSpec
from actline.runtime.templates import fill_template, get_template_path

log = logging.getLogger("actline")


def prepare_graphs(graphs: Graphs, weight_limit: int | None) -> Graphs:
    """Freeze the graphs for export, and quantize them to int8 if `weight_limit` is set."""
    for graph in graphs.values():
        graph.module.eval().requires_grad_(False)
    for graph in graphs.values():
        if weight_limit and graph.quantizable:
            # A quantized layer cannot run in PyTorch, so one pass calibrates both kinds.
            statistics = observe_activations(graph.resnet) if graph.resnet else {}
            with torch.no_grad():
                quantize_linear_layers(
                    graph.module, graph.quantizable, graph.calibration, weight_limit
                )
                if graph.resnet:
                    quantize_resnet(graph.resnet, statistics, weight_limit)
    return graphs


def compile_graphs(spec: ModelSpec, weight_limit: int | None, target: Path) -> None:
    """Write the graphs of `spec` to `target`, unless another process does so first."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_name(f"{target.name}.lock")):
        if target.exists():
            return
        graphs = spec.build()
        log.info(f"Compiling {spec.title} for this CPU, once.")
        # The lock also guards the temporary directory, so an existing one is stale.
        temp_path = target.with_name(f".{target.name}.partial")
        shutil.rmtree(temp_path, ignore_errors=True)
        temp_path.mkdir()
        if spec.tokenizer:
            shutil.copyfile(spec.tokenizer.fetch() / "tokenizer.json", temp_path / "tokenizer.json")
        for name, graph in prepare_graphs(graphs, weight_limit).items():
            if (template := get_template_path(spec, name, graph.module)).exists():
                model = fill_template(template, graph.module)
            else:
                model = to_onnx(graph).model
            with TemporaryDirectory(dir=temp_path) as directory:
                exported = Path(directory, "graph.onnx")
                onnx_ir.save(model, exported, external_data="graph.onnx.data")
                optimize_graph(exported, temp_path / f"{name}.onnx")
        (temp_path / CHECKSUMS_NAME).write_text(json.dumps(compute_checksums(temp_path)))
        replace_path(temp_path, target)


def main() -> None:
    """Read the pickled job from stdin, and log progress to stdout for the parent process."""
    warnings.simplefilter("ignore")
    log.addHandler(logging.StreamHandler(sys.stdout))
    log.setLevel(logging.INFO)
    torch.set_num_threads(1)  # Summation order would otherwise change the quantized weights.
    # ONNX has no operator for the tensor assertions in D-FINE and RT-DETR.
    os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"
    spec, weight_limit, target = pickle.load(sys.stdin.buffer)
    try:
        compile_graphs(spec, weight_limit, target)
    except ActlineError as error:
        sys.exit(str(error))
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        sys.exit(f"it cannot be exported to ONNX ({cause}); set device to torch-cpu")
    except OSError as error:
        cause = describe_error(error)
        sys.exit(f"{target} cannot be written ({cause}); set ACTLINE_CACHE to another directory")


if __name__ == "__main__":
    main()
