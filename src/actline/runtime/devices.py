"""Selection of the device and the precision for inference."""

import ctypes
import re
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

from actline.errors import UsageError
from actline.runtime.sessions import get_int8_weight_limit

GPU_BATCH_SIZE = 32


def has_bfloat16(device: str) -> bool:
    """Whether this device type has hardware support for bfloat16 in PyTorch."""
    import torch

    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    if device == "mps":
        return bool(torch.backends.mps.is_macos_or_newer(14, 0))
    return device == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _has_cuda() -> bool:
    try:  # Check for the driver first, since importing torch takes seconds.
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return _can_run_on("cuda")


@cache
def _can_run_on(device: str) -> bool:
    """Run one kernel, since PyTorch also lists GPUs for which this build has no kernels."""
    import torch

    with suppress(RuntimeError, AssertionError), warnings.catch_warnings(action="ignore"):
        return bool(torch.ones(1, device=device) + 1 == 2)
    return False


@dataclass(frozen=True)
class DeviceConfig:
    """A device and a precision. `torch_device` is None for ONNX Runtime on the CPU."""

    torch_device: str | None
    precision: str

    @property
    def name(self) -> str:
        """The value of the `device` option that selects it."""
        return {None: "cpu", "cpu": "torch-cpu"}.get(self.torch_device) or str(self.torch_device)

    @property
    def key(self) -> object:
        """Everything that affects a model's outputs, which excludes the GPU index."""
        weight_limit = get_int8_weight_limit() if self.precision == "int8" else None
        return self.name.partition(":")[0], self.precision, weight_limit

    @property
    def float32(self) -> DeviceConfig:
        return replace(self, precision="float32")

    @property
    def batch_size(self) -> int:
        """The number of clips for one call of `Engine.run_batch`."""
        return 1 if self.torch_device in (None, "cpu") else GPU_BATCH_SIZE

    @classmethod
    def from_options(
        cls, device: str = "auto", precision: str | None = None, local_rank: int | None = None
    ) -> Self:
        """Resolve the options. "cuda" becomes the GPU for `local_rank`, or else the current one."""
        if precision not in (None, "int8", "bfloat16", "float32"):
            raise UsageError(f"precision must be int8, bfloat16 or float32, not {precision!r}")
        if device == "auto":  # MPS is untested, so it must be requested explicitly.
            device = "cuda" if precision != "int8" and _has_cuda() else "cpu"
        if device == "cpu":
            if precision == "bfloat16":
                raise UsageError(
                    "precision bfloat16 requires device cuda, mps or torch-cpu, not 'cpu'"
                )
            return cls(None, precision or "int8")
        if not re.fullmatch(r"cuda(:\d+)?|mps|torch-cpu", str(device)):
            raise UsageError(
                f"device must be auto, cpu, cuda, cuda:N, mps or torch-cpu, not {device!r}"
            )
        if precision == "int8":
            raise UsageError(f"precision int8 requires device cpu, not {device!r}")
        if device == "torch-cpu":
            return cls("cpu", precision or "float32")
        if not _can_run_on(device):
            raise UsageError(
                f"this build of PyTorch cannot run on {device} here; set device to cpu"
            )
        if device == "cuda":  # `torch.cuda.set_device` and new threads both need the index.
            from torch import cuda

            index = cuda.current_device() if local_rank is None else local_rank
            device = f"cuda:{index % cuda.device_count()}"
        return cls(device, precision or ("bfloat16" if has_bfloat16(device[:4]) else "float32"))
