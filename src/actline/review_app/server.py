"""The review server."""

import logging
import time
from contextlib import suppress
from functools import partial

from actline.review_app.routes import build_app
from actline.review_app.workspace import Workspace
from actline.web.server import LocalServer

log = logging.getLogger("actline.review")


class ReviewServer(LocalServer):
    """Serves a workspace at `url`, which contains a random access token, until `close`."""

    def __init__(self, workspace: Workspace, port: int = 0) -> None:
        super().__init__(partial(build_app, workspace), port)
        self._workspace = workspace

    def wait(self) -> None:
        """Serve until Ctrl-C, and then close."""
        with self, suppress(KeyboardInterrupt):
            log.info(f"Changes are saved in {self._workspace.directory} at once. Ctrl-C stops.")
            while self._thread.is_alive():
                time.sleep(0.5)  # On Windows, Ctrl-C does not interrupt a join.

    def close(self) -> None:
        """Stop serving, and write the pending exports."""
        super().close()
        self._workspace.close()
