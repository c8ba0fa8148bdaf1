"""Starting worker processes. This module imports little, so that a start can precede the rest."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, NamedTuple


class SpawnedWorker(NamedTuple):
    process: subprocess.Popen[bytes]
    stderr: IO[bytes]


_spare_workers: dict[str | None, SpawnedWorker] = {}  # by working directory


def _start_process(cwd: str | None, env: Mapping[str, str]) -> SpawnedWorker:
    stderr = tempfile.TemporaryFile()  # noqa: SIM115
    process = subprocess.Popen(
        # -P prevents imports from the user's working directory.
        [sys.executable, "-P", "-m", "actline.execution.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        cwd=cwd,
        env={"OPENBLAS_NUM_THREADS": "1", **env},
    )
    return SpawnedWorker(process, stderr)


def start_spare_worker() -> None:
    """Start the next worker now, so that it imports its libraries while this process does."""
    cwd = os.getcwd()
    _spare_workers[cwd] = _start_process(cwd, os.environ)


def spawn_worker(cwd: str | None, env: Mapping[str, str]) -> SpawnedWorker:
    """Return a worker that awaits requests. It exits when its stdin closes."""
    worker = _spare_workers.pop(cwd, None) or _start_process(cwd, env)
    assert worker.process.stdin
    with suppress(OSError):  # The reader of its output reports a dead worker.
        pickle.dump(dict(env), worker.process.stdin)  # A spare one started without it.
        worker.process.stdin.flush()
    return worker
