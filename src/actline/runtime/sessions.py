"""ONNX Runtime sessions, and the int8 range that their kernels support on this processor.

On AVX2, OpenVINO 2026.5 takes twice as long over the same graphs, and static int8 saves under 1%.
"""

import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from actline.files import ASSETS

# Multiplies [16, 64] inputs by int8 weights of 127. `recipes/templates.py` writes it.
INT8_PROBE = ASSETS / "int8-probe.onnx"


def _import_runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime


def _create_session(path: Path, config: dict[str, str], **attributes: object) -> Any:
    options = (runtime := _import_runtime()).SessionOptions()
    for name, value in {"log_severity_level": 4, **attributes}.items():
        setattr(options, name, value)
    for entry in config.items():
        options.add_session_config_entry(*entry)
    return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def open_session(path: Path, threads: int) -> Any:
    config = {
        # Spinning workers would take the cores that decoding needs.
        "session.intra_op.allow_spinning": "0",
        "session.prepack.enable_parallel": "1",  # Packing the weights is most of the loading time.
    }
    # A memory pattern would reserve a further block for each input size.
    return _create_session(path, config, intra_op_num_threads=threads, enable_mem_pattern=False)


def optimize_graph(source: Path, target: Path) -> None:
    """Save the graph with its operators fused, which would otherwise be a third of each load.

    Layout changes depend on the processor, and machines may share a cache, so they are left out.
    """
    config = {
        # ONNX Runtime memory-maps external weights instead of copying them.
        "session.optimized_model_external_initializers_file_name": f"{target.name}.data",
        "session.disable_prepacking": "1",
    }
    _create_session(
        source,
        config,
        graph_optimization_level=_import_runtime().GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
        optimized_model_filepath=str(target),
        intra_op_num_threads=1,
    )


@cache
def get_int8_weight_limit() -> int:
    """The largest safe int8 weight: 127, or 63 if the kernels saturate.

    Without VNNI, x86 kernels add pairs of products in 16 bits, which 2 * 255 * 127 exceeds.
    """
    (product,) = open_session(INT8_PROBE, 1).run(None, {"input": np.ones((16, 64), np.float32)})
    return 127 if np.allclose(product, 64 * 127, rtol=1e-3) else 63
