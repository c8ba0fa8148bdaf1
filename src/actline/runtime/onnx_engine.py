"""Running a model in ONNX Runtime, from graphs that a child process compiles once."""

import json
import logging
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from actline.errors import ActlineError, describe_error
from actline.progress import suspend_watchdog
from actline.runtime.cache import hash_file
from actline.runtime.devices import DeviceConfig
from actline.runtime.sessions import get_int8_weight_limit, open_session
from actline.runtime.spec import Engine, Graph, ModelSpec

log = logging.getLogger("actline")

CHECKSUMS_NAME = "checksums.json"
_preloader = ThreadPoolExecutor(1)


def compute_checksums(directory: Path) -> dict[str, str]:
    return {
        file.name: hash_file(file) for file in directory.iterdir() if file.name != CHECKSUMS_NAME
    }


class OnnxEngine(Engine):
    def __init__(
        self, spec: ModelSpec, device: DeviceConfig, directory: Path, threads: int
    ) -> None:
        self._spec, self._directory, self._threads = spec, directory, threads
        self._weight_limit = get_int8_weight_limit() if device.precision == "int8" else None
        self._sessions: dict[Graph, tuple[Any, list[str]]] = {}
        self._session_locks = {graph: threading.Lock() for graph in Graph}
        self._compile_lock, self._is_preloaded = threading.RLock(), False

    @suspend_watchdog()
    def run(self, graph: Graph, *inputs: NDArray[Any]) -> list[NDArray[Any]]:
        session, input_names = self._get_session(graph)
        # Copy the outputs, since keeping them would fragment ONNX Runtime's memory arena.
        return [
            output.copy()
            for output in session.run(None, dict(zip(input_names, inputs, strict=True)))
        ]

    def get_tokenizer_path(self) -> Path:
        self.compile()
        return self._directory / "tokenizer.json"

    def preload(self) -> None:
        if not self._is_preloaded:
            self._is_preloaded = True
            _preloader.submit(self._open_all_graphs)  # `run` raises any error again.

    def release(self, graph: Graph) -> None:
        with self._session_locks[graph]:
            self._sessions.pop(graph, None)

    def _open_all_graphs(self) -> None:
        self.compile()
        for graph in Graph:
            if self._get_graph_path(graph).exists():
                self._get_session(graph)

    def _get_graph_path(self, graph: Graph) -> Path:
        return self._directory / f"{graph}.onnx"

    def _get_session(self, graph: Graph) -> tuple[Any, list[str]]:
        with self._session_locks[graph]:
            if graph not in self._sessions:
                session = self._open_graph(graph)
                self._sessions[graph] = session, [entry.name for entry in session.get_inputs()]
            return self._sessions[graph]

    def _open_graph(self, graph: Graph) -> Any:
        self.compile()
        with suppress(Exception):  # ONNX Runtime's errors share no other base class.
            return open_session(self._get_graph_path(graph), self._threads)
        with self._compile_lock:
            if self._is_damaged():  # Keep intact graphs: other processes may be using them.
                log.info(f"The compiled copy of {self._spec.title} is damaged.")
                shutil.rmtree(self._directory, ignore_errors=True)
                self.compile()
            try:
                return open_session(self._get_graph_path(graph), self._threads)
            except Exception as error:
                cause = describe_error(error)
                raise ActlineError(f"{self._spec.title} could not be loaded: {cause}") from error

    def _is_damaged(self) -> bool:
        with suppress(FileNotFoundError, ValueError):
            expected = json.loads((self._directory / CHECKSUMS_NAME).read_text())
            return not expected.items() <= compute_checksums(self._directory).items()
        return True

    @suspend_watchdog()
    def compile(self) -> None:
        with self._compile_lock:
            if not self._directory.exists():
                self._compile_in_child()

    def _compile_in_child(self) -> None:
        log.info(f"Preparing {self._spec.title} for its first run.")
        # -P keeps Python files in the user's working directory from being imported.
        command = [sys.executable, "-P", "-m", "actline.runtime.compile"]
        with (
            tempfile.TemporaryFile() as job_file,
            tempfile.TemporaryFile("w+", errors="replace") as errors,
        ):
            pickle.dump((self._spec, self._weight_limit, self._directory), job_file)
            job_file.seek(0)
            with subprocess.Popen(
                command, stdin=job_file, stdout=subprocess.PIPE, stderr=errors, text=True
            ) as child:
                for line in child.stdout or ():
                    log.info(line.rstrip())
            if child.returncode:
                errors.seek(0)
                cause = errors.read().strip().rpartition("\n")[2] or f"status {child.returncode}"
                raise ActlineError(f"{self._spec.title} could not be prepared: {cause}")
