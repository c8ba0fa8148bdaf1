"""Running a model in PyTorch, in batches and from pinned memory."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import batched, groupby
from pathlib import Path
from queue import Queue
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from actline.errors import DeviceMemoryError
from actline.progress import suspend_watchdog
from actline.runtime.cuda_graphs import CudaGraphRunner
from actline.runtime.devices import GPU_BATCH_SIZE, DeviceConfig
from actline.runtime.graphs import UnbatchedEncoder
from actline.runtime.pretrained import PretrainedWeights
from actline.runtime.spec import Engine, Graph, Graphs, Outputs

_Pending = tuple[NDArray[Any], Future[Outputs]]
_MAX_CAPTURED_BATCH_SIZE = 6  # A larger batch keeps the GPU busy while kernels are launched.
_mps_lock = threading.Lock()  # PyTorch crashes when two threads use MPS at once.


class TorchEngine(Engine):
    """One worker thread encodes clips. It takes all that are in its bounded queue as a batch."""

    def __init__(
        self, graphs: Graphs, device: DeviceConfig, tokenizer: PretrainedWeights | None = None
    ) -> None:
        self._graphs, self._tokenizer = graphs, tokenizer
        self._device = torch.device(device.torch_device or "cpu")
        self._bfloat16, self._max_batch_size = device.precision == "bfloat16", GPU_BATCH_SIZE
        self._queue: Queue[tuple[_Pending, ...]] = Queue(GPU_BATCH_SIZE)
        self._worker = ThreadPoolExecutor(1)
        with self._select_device():
            for graph in graphs.values():
                graph.module.to(self._device).eval()
            self._replayer = CudaGraphRunner() if self._device.type == "cuda" else None

    @suspend_watchdog()
    def run(self, graph: Graph, *inputs: NDArray[Any]) -> Outputs:
        spec = self._graphs[graph]
        if isinstance(spec.module, UnbatchedEncoder):
            return self.run_batch(inputs)[0]
        return self._call_module(spec.module, inputs, False, spec.is_capturable)

    @suspend_watchdog()
    def run_batch(self, clips: Sequence[NDArray[Any]]) -> list[Outputs]:
        pending: list[_Pending] = [(clip, Future()) for clip in clips]
        for chunk in batched(pending, GPU_BATCH_SIZE, strict=False):
            self._queue.put(chunk)
            self._worker.submit(self._drain_queue)
        return [future.result() for _, future in pending]

    def get_tokenizer_path(self) -> Path:
        assert self._tokenizer
        return self._tokenizer.fetch() / "tokenizer.json"

    def _drain_queue(self) -> None:
        pending = [item for _ in range(self._queue.qsize()) for item in self._queue.get()]
        pending.sort(key=lambda item: item[0].shape)
        for _, same_shape in groupby(pending, lambda item: item[0].shape):
            self._encode_clips(list(same_shape))

    def _encode_clips(self, pending: list[_Pending]) -> None:
        encoder = (spec := self._graphs[Graph.VIDEO]).module.get_submodule("encoder")
        while pending:
            batch = pending[: self._max_batch_size]
            try:
                pixels = np.stack([clip for clip, _ in batch])
                replays = spec.is_capturable and len(batch) <= _MAX_CAPTURED_BATCH_SIZE
                outputs = self._call_module(encoder, [pixels], self._bfloat16, replays)
            except Exception as error:
                if isinstance(error, DeviceMemoryError) and len(batch) > 1:
                    self._max_batch_size = len(batch) // 2
                    continue
                for _, future in batch:
                    future.set_exception(error)
            else:
                for index, (_, future) in enumerate(batch):
                    future.set_result([output[index] for output in outputs])
            del pending[: len(batch)]

    def _call_module(
        self, module: nn.Module, inputs: Sequence[Any], bfloat16: bool, replays: bool
    ) -> Outputs:
        autocast = torch.autocast(self._device.type, torch.bfloat16, bfloat16, cache_enabled=False)
        with self._select_device(), torch.inference_mode(), autocast:
            if replays and self._replayer and (arrays := self._replayer.run(module, inputs)):
                return arrays
            outputs = module(*map(self._to_tensor, inputs))
            return [output.float().cpu().numpy() for output in outputs]

    def _to_tensor(self, array: NDArray[Any]) -> Tensor:
        if self._device.type == "cuda":
            return torch.tensor(array).pin_memory().to(self._device, non_blocking=True)
        return torch.tensor(array, device=self._device)

    @contextmanager
    def _select_device(self) -> Iterator[None]:
        # A new thread starts on GPU 0, and would pin its memory there.
        guard = torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()
        with (
            _mps_lock if self._device.type == "mps" else guard,
            translate_memory_error("use device='cpu'"),
        ):
            yield


@contextmanager
def translate_memory_error(advice: str) -> Iterator[None]:
    """Raise `DeviceMemoryError` when a GPU runs out of memory. MPS raises a plain RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):
            raise
        raise DeviceMemoryError(f"the GPU ran out of memory; free some, or {advice}") from error
