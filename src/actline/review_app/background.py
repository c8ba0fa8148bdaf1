"""A long-running task on a thread, whose progress the page polls."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from actline.errors import ActlineError, describe_error
from actline.progress import subscribe_to_progress

log = logging.getLogger("actline.review")


class BackgroundTask(threading.Thread):
    """Starts on construction. `function` receives the task and may set its `step`."""

    def __init__(self, step: str, function: Callable[[BackgroundTask], object]) -> None:
        super().__init__(daemon=True)
        self.step, self._function = step, function
        self.progress: float | None = None
        self.error: str | None = None
        self._result: object = None
        self._cancelled = False
        self.start()

    def run(self) -> None:
        try:
            with subscribe_to_progress(self._on_progress):
                self._result = self._function(self)
        except Exception as error:
            self.error = describe_error(error)
            if not isinstance(error, ActlineError | OSError):
                log.exception(f"{self.step} failed: {error!r}")

    def get_state(self) -> dict[str, Any]:
        done = not self.is_alive()
        result = {"result": self._result, "error": self.error}
        return {"done": done, "step": self.step, "share": self.progress} | result

    def cancel(self) -> None:
        """Raise in the task at its next progress report, so that it removes partial files."""
        self._cancelled = True

    def _on_progress(self, name: str, fraction: float) -> None:
        reporter = threading.current_thread()
        if reporter is self and self._cancelled and fraction < 1:
            raise ActlineError("the task was cancelled")
        if reporter is self or not isinstance(reporter, BackgroundTask):
            self.progress = fraction if fraction < 1 else None
