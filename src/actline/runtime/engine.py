"""Engine selection: cached ONNX graphs on a CPU, and PyTorch on other devices."""

import re
import threading
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path

from actline.parallel import get_core_count, map_concurrently
from actline.progress import suspend_watchdog
from actline.runtime.cache import get_cache_root
from actline.runtime.devices import DeviceConfig
from actline.runtime.onnx_engine import OnnxEngine
from actline.runtime.spec import Engine, ModelSpec

_load_lock = threading.Lock()


def load_engine(spec: ModelSpec, device: DeviceConfig, threads: int | None = None) -> Engine:
    """Load a model, compiling it if necessary. Later calls in this process share the engine.

    Args:
        spec: The model.
        device: The device and the precision.
        threads: The thread count for ONNX Runtime; by default one for each core.

    Returns:
        The engine.
    """
    (engine := load_lazy_engine(spec, device, threads)).compile()
    return engine


def load_lazy_engine(spec: ModelSpec, device: DeviceConfig, threads: int | None = None) -> Engine:
    """As `load_engine`, but compilation is deferred until the first run."""
    with suspend_watchdog(), _load_lock:
        return _load_engine(spec, device, get_cache_root(), threads or get_core_count())


def load_engines(specs: Sequence[ModelSpec], device: DeviceConfig) -> list[Engine]:
    """As `load_engine`, compiling the models in parallel."""
    return list(map_concurrently(partial(load_engine, device=device), specs, len(specs)))


@lru_cache(maxsize=8)
def _load_engine(spec: ModelSpec, device: DeviceConfig, root: Path, threads: int) -> Engine:
    if device.torch_device:
        from actline.runtime.torch_engine import TorchEngine

        return TorchEngine(spec.build(), device, spec.tokenizer)
    stem = re.sub(r"[^\w-]", "-", spec.name, flags=re.ASCII)[-40:]  # A checkpoint's name is a path.
    directory = root / "graphs" / f"{stem}-{device.precision}-{spec.get_cache_key(device)}"
    return OnnxEngine(spec, device, directory, threads)
