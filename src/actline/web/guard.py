"""ASGI middleware that admits only same-origin loopback requests with the access token."""

import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LOCAL_HOSTS = ("127.0.0.1", "localhost")
_HEADERS = {
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Guard:
    """Responds with 403 to a foreign `Host` or `Origin`, or a path without the `token` prefix.

    The token is not a cookie, since a browser sends those to every port of a host.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        forbidden = PlainTextResponse("Open the address that actline printed.", 403)
        app = self._app if self._is_allowed(scope) else forbidden
        await app(scope, receive, send_with_headers)

    def _is_allowed(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        token = scope["path"].removeprefix("/").partition("/")[0].encode(errors="replace")
        return (
            host.partition(":")[0] in _LOCAL_HOSTS
            and headers.get("origin", f"http://{host}") == f"http://{host}"
            and secrets.compare_digest(token, self._token)
        )
