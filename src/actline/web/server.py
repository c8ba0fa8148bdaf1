"""A local server's lifecycle: a loopback socket, an access token, and uvicorn on a thread."""

import secrets
import socket
import threading
from collections.abc import Callable
from typing import Self

import uvicorn
from starlette.types import ASGIApp

from actline.errors import UsageError, describe_error


class LocalServer:
    """Serves `create_app(token)` at `url`, which contains that random token, until `close`."""

    def __init__(self, create_app: Callable[[str], ASGIApp], port: int = 0) -> None:
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except (OSError, OverflowError) as error:
            raise UsageError(f"port {port} cannot be used: {describe_error(error)}") from error
        token = secrets.token_urlsafe(24)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/{token}/"
        config = uvicorn.Config(
            create_app(token),
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_config=None,
            access_log=False,
            log_level="error",
            timeout_graceful_shutdown=2,
        )
        self._server = uvicorn.Server(config)
        # On a thread it also runs in a notebook, whose own event loop is busy.
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    def close(self) -> None:
        # A paused player keeps its connection open, so abort connections instead of draining them.
        self._server.should_exit = True
        for connection in list(self._server.server_state.connections):
            connection.loop.call_soon_threadsafe(connection.transport.abort)
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
