"""Distribution of inputs over Ray actors, each of which supervises one worker process."""

import logging
import math
import os
import queue
import secrets
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from actline.errors import ActlineError, InputError, UsageError
from actline.execution.executor import Executor, JobOutput, JobSpec
from actline.execution.supervisor import WorkerSupervisor
from actline.parallel import get_core_count
from actline.video.inputs import Source, get_source_name

log = logging.getLogger("actline")

_CORES_PER_ACTOR = 4  # per CPU-only actor; one model does not scale to more
_MAX_CORES = 8
_MAX_ATTEMPTS = 4
_AUTH_TOKEN = secrets.token_hex()  # Ray caches the first token for the life of the process.
_CLUSTER_ENV_VAR = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # 0 binds Ray to loopback on every OS.
_START_TIMEOUT = 600  # seconds to wait for the first actor


class RayWorker:
    """The Ray actor."""

    def __init__(self, cwd: str, env: Mapping[str, str]) -> None:
        self._supervisor = WorkerSupervisor(
            cwd if os.path.isdir(cwd) else None, {**os.environ, **env}
        )

    def ping(self) -> None:
        pass

    def process(self, spec: JobSpec, source: Source) -> JobOutput | ActlineError:
        try:
            return self._supervisor.process(spec, source)
        except ActlineError as error:
            return error


class _RayPool:
    def __init__(self, ray: Any, spec: JobSpec, env: Mapping[str, str]) -> None:
        self._ray, self._spec, self._env = ray, spec, env
        self._free_slots: queue.SimpleQueue[Any] = queue.SimpleQueue()  # one entry per free slot
        self._resources: dict[Any, tuple[int, int]] = {}  # (cores, GPUs) of each live actor
        self._started: set[Any] = set()
        self.size = 0
        use_gpu = spec.options.get("device", "auto") in ("auto", "cuda")
        for node in (node["Resources"] for node in ray.nodes() if node["Alive"]):
            cores, gpus = int(node.get("CPU", 0)), int(node.get("GPU", 0)) * use_gpu
            count = min(gpus, cores) or math.ceil(cores / _CORES_PER_ACTOR)
            for _ in range(count):
                self.size += self._start_actor(min(cores // count, _MAX_CORES), min(gpus, 1))
        if not self.size:
            raise ActlineError("the Ray cluster has no node with a CPU")

    def _start_actor(self, cores: int, gpus: int) -> int:
        """Start an actor and return its slot count. It takes inputs once Ray has scheduled it."""
        slots = cores + 1  # The extra slot hides network latency.
        remote = self._ray.remote(num_cpus=cores, num_gpus=gpus, max_concurrency=slots)
        actor = remote(RayWorker).remote(os.getcwd(), {**self._env, "ACTLINE_CORES": str(cores)})
        self._resources[actor] = cores, gpus

        def register_actor(_future: Any) -> None:
            # Also register an actor that failed to start, so that its error is reported.
            self._started.add(actor)
            for _ in range(slots):
                self._free_slots.put(actor)

        actor.ping.remote().future().add_done_callback(register_actor)
        return slots

    def process_source(self, source: Source) -> JobOutput:
        for _ in range(_MAX_ATTEMPTS):
            actor = self._acquire_actor()
            try:
                output = self._ray.get(actor.process.remote(self._spec, source))
            except self._ray.exceptions.RayError as error:
                cause = str(error).strip().rpartition("\n")[2]
                if resources := self._resources.pop(actor, None):
                    log.warning("A Ray worker was lost; retrying its inputs on other workers.")
                    self._started.discard(actor)
                    self._ray.kill(actor)
                    self._start_actor(*resources)
                continue
            self._free_slots.put(actor)
            if isinstance(output, ActlineError):
                raise output
            return output  # type: ignore[no-any-return]
        return None, InputError(
            get_source_name(source), f"failed after {_MAX_ATTEMPTS} Ray workers were lost: {cause}"
        )

    def _acquire_actor(self) -> Any:
        while True:
            try:
                actor = self._free_slots.get(timeout=_START_TIMEOUT)
            except queue.Empty:
                if not self._started:
                    raise ActlineError(f"Ray scheduled no worker in {_START_TIMEOUT} s") from None
                continue
            if actor is None:
                raise ActlineError("the run was stopped")
            if actor in self._resources:
                return actor

    def close(self) -> None:
        for actor in list(self._resources):
            self._resources.pop(actor, None)
            self._ray.kill(actor)
        for _ in range(self.size):
            self._free_slots.put(None)


def build_private_environment(home: Path) -> dict[str, str]:
    """Return environment variables that restrict Ray to loopback and disable its telemetry."""
    # Unless this file exists, Ray queries cloud metadata endpoints even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "USERPROFILE": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # Some clusters report even when disabled.
        "RAY_AUTH_MODE": "token",  # Otherwise any user of this machine could run code through it.
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or _AUTH_TOKEN,
        _CLUSTER_ENV_VAR: "0",
    }


_init_lock = threading.Lock()
_cluster_flag = os.environ.get(_CLUSTER_ENV_VAR, str(int(sys.platform == "linux")))


@contextmanager
def open_ray_executor(spec: JobSpec, address: str) -> Iterator[Executor]:
    with ExitStack() as stack:
        env, variables = {}, {"RAY_USAGE_STATS_ENABLED": "0"}
        if address == "local":
            variables = build_private_environment(
                Path(stack.enter_context(tempfile.TemporaryDirectory()))
            )
            env = dict.fromkeys(("HOME", "USERPROFILE"), str(Path.home()))
        variables[_CLUSTER_ENV_VAR] = str(int(not address.startswith(("local", "127."))))
        with _init_lock, _override_environment(variables):
            ray = _import_ray(variables[_CLUSTER_ENV_VAR])
            if not ray.is_initialized():
                stack.callback(ray.shutdown)
                _connect(ray, address)
        pool = stack.enter_context(closing(_RayPool(ray, spec, env)))
        yield Executor(pool, pool.size)


@contextmanager
def _override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(previous)


def _import_ray(flag: str) -> Any:
    """Import Ray, which reads `_CLUSTER_ENV_VAR` only on its first import."""
    global _cluster_flag
    if "ray" not in sys.modules:
        _cluster_flag = flag
    try:
        import ray
    except ImportError:
        raise UsageError('Ray is not installed; run pip install ".[ray]"') from None
    if flag != _cluster_flag and not ray.is_initialized():
        raise UsageError(
            f"Ray is already imported; call ray.init first, "
            f"or set {_CLUSTER_ENV_VAR}={flag} before Python starts"
        )
    return ray


def _connect(ray: Any, address: str) -> None:
    options = {
        "num_cpus": get_core_count(),
        "include_dashboard": False,
        "object_store_memory": 2**27,
    }
    try:
        ray.init(
            address,
            logging_level="error",
            log_to_driver=False,
            **(options if address == "local" else {}),
        )
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise ActlineError(f"cannot connect to Ray at {address}: {error}") from error
