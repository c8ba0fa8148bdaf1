"""Replaying a module as one CUDA graph. Launching its kernels takes longer than running them."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from actline.runtime.spec import Outputs

_MAX_CAPTURES = 32  # for each runner
_lock = threading.Lock()  # Only one capture may run at a time, and replays share their buffers.


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Tensor]


class CudaGraphRunner:
    """Captures a module once for each shape of its inputs, on the current device."""

    def __init__(self) -> None:
        self._captures: dict[object, _Capture] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, module: nn.Module, inputs: Sequence[NDArray[Any]]) -> Outputs | None:
        """Return None if too many shapes have been captured. Autocast must cache nothing."""
        key = module, *(array.shape for array in inputs)
        with _lock:
            if key not in self._captures:
                if len(self._captures) == _MAX_CAPTURES:
                    return None
                self._captures[key] = self._capture(module, inputs)
            graph, buffers, outputs = self._captures[key]
            for buffer, array in zip(buffers, inputs, strict=True):
                buffer.copy_(torch.tensor(array))
            graph.replay()
            (done := torch.cuda.Event(blocking=True)).record()
            done.synchronize()  # A copy would wait by spinning, on a core that decoding needs.
            return [output.cpu().numpy() for output in outputs]

    def _capture(self, module: nn.Module, inputs: Sequence[NDArray[Any]]) -> _Capture:
        buffers = [torch.tensor(array, device="cuda") for array in inputs]
        module(*buffers)  # Libraries cannot initialize during a capture.
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.graph(graph, self._pool, stream, "thread_local"):
            outputs = [output.float() for output in module(*buffers)]
        return _Capture(graph, buffers, outputs)
