"""Entry point of the worker process. Requests and results are pickled over its pipes."""

import logging
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from actline import progress
from actline.errors import ActlineError, InputError
from actline.execution.executor import JobSpec, Processor
from actline.video.inputs import Source, get_source_name

_HEARTBEAT_SECONDS = 0.2
_MAX_CONCURRENT_INPUTS = 64


class _Server(logging.Handler):
    def __init__(self, channel: BinaryIO) -> None:
        super().__init__()
        self._channel, self._send_lock, self._job_lock = channel, threading.Lock(), threading.Lock()
        self._jobs: dict[str, Processor] = {}  # by run ID; only the latest is kept
        self.fractions: dict[str, float] = {}

    def send(self, *message: object) -> None:
        payload = pickle.dumps(message)
        with self._send_lock:
            self._channel.write(payload)
            self._channel.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", record.levelno, record.getMessage())

    def send_heartbeats(self) -> None:
        """Report progress to the parent process. Send nothing while decoding is stalled."""
        self.send("heartbeat", {})
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            if progress.consume_heartbeat() or self.fractions:
                self.send("heartbeat", {k: self.fractions.pop(k) for k in list(self.fractions)})

    def handle_request(self, request_id: int, spec: JobSpec, source: Source) -> None:
        try:
            with self._job_lock, progress.suspend_watchdog():
                if spec.run_id not in self._jobs:
                    self._jobs = {spec.run_id: spec.job_class(**spec.options)}
                job = self._jobs[spec.run_id]
            self.send("result", request_id, job.process_source(source))
        except ActlineError as error:
            self.send("error", request_id, error)
        except Exception as error:  # An internal error must not fail the other inputs.
            failure = InputError(get_source_name(source), f"failed with {error!r}")
            self.send("result", request_id, (None, failure))


def main() -> None:
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # ignored in a shell's background job
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    server = _Server(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # Keep library output on stdout out of the message channel.
    # On Windows, loading NumPy's libraries or starting Python waits for any read of standard input.
    requests = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = logging.getLogger("actline")
    log.addHandler(server)
    log.setLevel(logging.INFO)
    threading.Thread(target=server.send_heartbeats, daemon=True).start()
    pool = ThreadPoolExecutor(_MAX_CONCURRENT_INPUTS)
    with progress.subscribe_to_progress(server.fractions.__setitem__):
        try:
            os.environ.update(pickle.load(requests))
            while True:
                pool.submit(server.handle_request, *pickle.load(requests))
        except EOFError:
            os._exit(0)


if __name__ == "__main__":
    main()
