"""Running jobs in a child process, so that a decoder crash or hang fails only one input."""

import logging
import os
import pickle
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from itertools import count
from queue import SimpleQueue

from actline.errors import ActlineError, InputError
from actline.execution.executor import Executor, JobOutput, JobSpec
from actline.execution.spawn import spawn_worker
from actline.files import PathLike
from actline.parallel import get_core_count, get_input_worker_count
from actline.progress import report_progress
from actline.runtime.devices import DeviceConfig
from actline.video.inputs import Source, get_source_name

_DEFAULT_TIMEOUT = 60  # seconds without a decoded frame
_CORES_PER_PROCESS, _CORES_PER_GPU_PROCESS = 4, 2
_INPUTS_PER_PROCESS, _GPU_BYTES_PER_PROCESS = 32, 6 * 2**30
_MIN_INPUTS_PER_THREAD = 4


class WorkerLostError(Exception):
    """The worker exited. `args` are the reason and the number of pending inputs."""


class WorkerProcess:
    """A running `actline.execution.worker` process. It exits when its stdin closes."""

    def __init__(self, cwd: str | None, env: Mapping[str, str]) -> None:
        self._process, self._stderr = spawn_worker(cwd, env)
        self._lock, self._send_lock = threading.Lock(), threading.Lock()
        self._request_ids = count()
        self._pending: dict[int, Future[JobOutput]] = {}
        self._message_count, self._hung, self.has_exited = 0, False, False
        threading.Thread(target=self._read_messages, daemon=True).start()

    def process(self, spec: JobSpec, source: Source) -> JobOutput:
        future: Future[JobOutput] = Future()
        with self._lock:
            if self.has_exited:
                raise WorkerLostError("", 0)
            self._pending[request_id := next(self._request_ids)] = future
        # The reader thread reports a dead worker.
        with self._send_lock, suppress(OSError, ValueError):
            assert self._process.stdin
            self._process.stdin.write(pickle.dumps((request_id, spec, source)))
            self._process.stdin.flush()
        # Count polls instead of reading a clock, so that a system suspend is not a timeout.
        idle_seconds, last_count = 0, self._message_count
        while not wait([future], 1).done:
            idle_seconds = (idle_seconds + 1) * (last_count == self._message_count > 0)
            last_count = self._message_count
            if idle_seconds >= (spec.timeout or _DEFAULT_TIMEOUT):
                self._hung = True
                self.close()
        return future.result()

    def close(self) -> None:
        self._process.kill()

    def _read_messages(self) -> None:
        assert self._process.stdout
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                message_type, *payload = pickle.load(self._process.stdout)
                self._message_count += 1
                if message_type == "result":
                    self._pending.pop(payload[0]).set_result(payload[1])
                elif message_type == "error":
                    self._pending.pop(payload[0]).set_exception(payload[1])
                elif message_type == "log":
                    logging.getLogger("actline").log(*payload)
                else:
                    for name, fraction in payload[0].items():
                        report_progress(name, fraction)
        self.close()
        with self._lock, self._stderr, suppress(OSError), self._process:
            self.has_exited, status = True, self._process.wait()
            self._stderr.seek(0)
            last_line = self._stderr.read().decode(errors="replace").strip().split("\n")[-1]
            cause = signal.strsignal(-status) if status < 0 else last_line or f"status {status}"
            reason = "made the decoder hang" if self._hung else f"crashed the decoder ({cause})"
            error: Exception = WorkerLostError(reason, len(self._pending))
            if not self._message_count:
                error = ActlineError(f"a worker process could not start: {cause}")
            for future in self._pending.values():
                future.set_exception(error)


class WorkerSupervisor:
    """Restarts a worker that has died, and isolates the input that caused it."""

    def __init__(self, cwd: str | None, env: Mapping[str, str]) -> None:
        self._worker_args, self._worker = (cwd, env), WorkerProcess(cwd, env)
        self._lock, self._retry_lock = threading.Lock(), threading.Lock()
        self._closed = False

    def process(self, spec: JobSpec, source: Source) -> JobOutput:
        with self._lock:
            if self._worker.has_exited and not self._closed:
                self._worker = WorkerProcess(*self._worker_args)
            worker = self._worker
        try:
            try:
                return worker.process(spec, source)
            except WorkerLostError as error:
                if (error.args[1] == 1 and "Killed" not in error.args[0]) or self._closed:
                    raise
            # Another input or an out-of-memory kill may be the cause, so retry in a separate
            # process.
            with self._retry_lock, closing(WorkerProcess(*self._worker_args)) as isolated:
                return isolated.process(spec, source)
        except WorkerLostError as error:
            return None, InputError(get_source_name(source), error.args[0])

    def close(self) -> None:
        self._closed = True
        self._worker.close()


# The supervisors of the last run, kept so that the next need not reload its model.
_idle_supervisors: dict[tuple[int, str, object], list[WorkerSupervisor]] = {}


class _SupervisedProcessor:
    """Gives each input to a worker that has a free thread."""

    def __init__(self, supervisors: list[WorkerSupervisor], spec: JobSpec, threads: int) -> None:
        self._spec = spec
        self._free_threads: SimpleQueue[WorkerSupervisor] = SimpleQueue()
        for supervisor in supervisors * threads:
            self._free_threads.put(supervisor)

    def process_source(self, source: Source) -> JobOutput:
        supervisor = self._free_threads.get()
        try:
            return supervisor.process(self._spec, source)
        finally:
            self._free_threads.put(supervisor)


def choose_process_count(spec: JobSpec, input_count: int) -> int:
    """Demuxing holds the GIL, so many cores need several processes. Each loads its own model."""
    count = min(get_core_count() // _CORES_PER_GPU_PROCESS, input_count // _INPUTS_PER_PROCESS)
    if count <= 1:
        return 1
    options = spec.options
    device = DeviceConfig.from_options(options.get("device", "auto"), options.get("precision"))
    if device.name.startswith("cuda"):
        import torch

        limit: int = torch.cuda.mem_get_info(device.name)[0] // _GPU_BYTES_PER_PROCESS
    else:
        limit = get_core_count() // _CORES_PER_PROCESS
    return max(1, min(count, limit))


def can_occupy_threads(paths: Sequence[PathLike], thread_count: int) -> bool:
    """Whether the files are so many and so alike in size that no thread is left idle for long."""
    sizes = [os.path.getsize(path) if os.path.isfile(path) else 0 for path in paths]
    return 0 < _MIN_INPUTS_PER_THREAD * thread_count * max(sizes) <= sum(sizes)


@contextmanager
def open_supervised_executor(spec: JobSpec, paths: Sequence[PathLike]) -> Iterator[Executor]:
    count, cwd, env = choose_process_count(spec, len(paths)), os.getcwd(), dict(os.environ)
    core_count = get_core_count() // count
    threads = min(get_input_worker_count(), core_count)
    if can_occupy_threads(paths, count * threads):
        core_count //= threads  # Inputs run in parallel more efficiently than the parts of one.
    env["ACTLINE_CORES"] = str(core_count)
    if spec.options.get("device") != "torch-cpu":
        env.setdefault("OMP_NUM_THREADS", "1")  # PyTorch's threads would spin after each copy.
    key = os.getpid(), cwd, tuple(env.items())
    supervisors = _idle_supervisors.pop(key, [])
    supervisors += [WorkerSupervisor(cwd, env) for _ in range(count - len(supervisors))]
    try:
        yield Executor(_SupervisedProcessor(supervisors, spec, threads), count * threads)
    except BaseException:
        for supervisor in supervisors:
            supervisor.close()
        raise
    for idle_key in list(_idle_supervisors):
        for stale in _idle_supervisors.pop(idle_key, []):
            if idle_key[0] == os.getpid():
                stale.close()
    _idle_supervisors[key] = supervisors
