"""`watch --webhook`: posting each event as JSON, in order, from a thread of its own."""

import json
import logging
import threading
import time
import uuid
from collections import deque
from dataclasses import dataclass, field

import httpx2

from actline.errors import UsageError
from actline.events import Event
from actline.version import __version__
from actline.video.address import redact_address
from actline.video.live.consumer import Consumer

log = logging.getLogger("actline.webhook")

_MAX_QUEUED_EVENTS = 1000  # Beyond this, the oldest are dropped.
_REQUEST_TIMEOUT, _CLOSE_TIMEOUT = 10.0, 5.0  # seconds
_MIN_RETRY_DELAY, _MAX_RETRY_DELAY = 0.5, 30.0  # seconds
# These mean that the receiver is unavailable, so the event is retried for as long as it is queued.
_UNAVAILABLE_STATUSES = 408, 429, 502, 503, 504
# Another server error may be caused by the event, which must not block the following ones.
_MAX_ERROR_COUNT = 5
_LOOPBACK_HOSTS = "localhost", "127.0.0.1", "::1"
_THREAD_NAME = "actline-webhook"

# The client logs each request's whole URL, whose path or query is often a secret.
logging.getLogger("httpx2").addFilter(lambda record: record.threadName != _THREAD_NAME)


@dataclass(eq=False)
class _Delivery:
    body: bytes
    key: str = field(default_factory=lambda: str(uuid.uuid4()))
    error_count: int = 0


class Webhook(Consumer):
    """`on_event` only appends to a bounded queue. Messages name the host of `url` and no more."""

    def __init__(self, url: str) -> None:
        try:
            self._url = httpx2.URL(url)
            is_valid = self._url.scheme in ("http", "https") and (self._url.port or 0) < 2**16
        except httpx2.InvalidURL, TypeError, UnicodeError:  # Its message may quote the password.
            is_valid = False
        if not (is_valid and self._url.host):
            raise UsageError(
                "`webhook` must be an http:// or https:// address, with any of / ? # in its "
                "password percent-encoded"
            )
        self._name = "/".join(redact_address(url).split("/")[:3])
        self._queue: deque[_Delivery] = deque()
        self._condition = threading.Condition()
        self._is_closing = False
        self._dropped_count = 0
        self._last_cause: str | None = None  # of the failure that was logged last
        self._thread = threading.Thread(target=self._run, name=_THREAD_NAME, daemon=True)
        self._thread.start()

    def on_event(self, event: Event) -> None:
        delivery = _Delivery(json.dumps(event.to_dict()).encode())
        with self._condition:
            if len(self._queue) == _MAX_QUEUED_EVENTS:
                self._queue.popleft()
                self._dropped_count += 1
            self._queue.append(delivery)
            self._condition.notify_all()

    def close(self) -> None:
        """Wait for the queued events, until none has been delivered for `_CLOSE_TIMEOUT`."""
        deadline = time.monotonic() + _MAX_RETRY_DELAY
        with self._condition:
            self._is_closing = True
            self._condition.notify_all()
            while self._queue and time.monotonic() < deadline:
                if not self._condition.wait(_CLOSE_TIMEOUT):
                    break
            count = self._dropped_count + len(self._queue)
            self._queue.clear()
        if count:
            log.warning(
                f"{count} event{'s were' if count > 1 else ' was'} not sent to {self._name}"
            )

    def _run(self) -> None:
        headers = {"Content-Type": "application/json", "User-Agent": f"actline/{__version__}"}
        uses_proxy = self._url.host not in _LOOPBACK_HOSTS
        with httpx2.Client(
            headers=headers, timeout=_REQUEST_TIMEOUT, trust_env=uses_proxy
        ) as client:
            delay = _MIN_RETRY_DELAY
            while delivery := self._wait_for_delivery():
                if (min_delay := self._post(client, delivery)) is None:
                    delay = _MIN_RETRY_DELAY
                    continue
                self._sleep(min(max(delay, min_delay), _MAX_RETRY_DELAY))
                delay = min(2 * delay, _MAX_RETRY_DELAY)

    def _wait_for_delivery(self) -> _Delivery | None:
        with self._condition:
            self._condition.wait_for(lambda: self._queue or self._is_closing)
            return self._queue[0] if self._queue else None

    def _sleep(self, seconds: float) -> None:
        """`close` shortens the wait to the minimum delay."""
        time.sleep(_MIN_RETRY_DELAY)
        with self._condition:
            self._condition.wait_for(lambda: self._is_closing, seconds - _MIN_RETRY_DELAY)

    def _post(self, client: httpx2.Client, delivery: _Delivery) -> float | None:
        """Return the least delay before a retry, or None if `delivery` has left the queue."""
        headers = {"Idempotency-Key": delivery.key}
        try:  # The response's body is never read.
            with client.stream(
                "POST", self._url, content=delivery.body, headers=headers
            ) as response:
                status, retry_after = response.status_code, response.headers.get("Retry-After", "")
        except httpx2.ConnectError as error:  # This message has only the system's description.
            self._log_failure(f"{error}; retrying")
            return 0.0
        except httpx2.HTTPError as error:
            self._log_failure(f"{type(error).__name__}; retrying")
            is_unsent = isinstance(error, httpx2.ConnectTimeout | httpx2.ProxyError)
            return 0.0 if is_unsent else self._count_error(delivery)
        if response.is_success:
            if self._last_cause:
                log.info(f"The webhook {self._name} accepts events again")
            self._last_cause = None
            self._remove(delivery, is_sent=True)
        elif status in _UNAVAILABLE_STATUSES or response.is_server_error:
            self._log_failure(f"HTTP {status}; retrying")
            if status in _UNAVAILABLE_STATUSES:
                return float(retry_after) if retry_after.isdecimal() else 0.0
            return self._count_error(delivery)
        else:  # A redirection is not followed, since it would reach an address that nobody gave.
            self._log_failure(f"HTTP {status}; the event is dropped")
            self._remove(delivery, is_sent=False)
        return None

    def _count_error(self, delivery: _Delivery) -> float | None:
        delivery.error_count += 1
        if delivery.error_count < _MAX_ERROR_COUNT:
            return 0.0
        self._remove(delivery, is_sent=False)
        return None

    def _remove(self, delivery: _Delivery, is_sent: bool) -> None:
        with self._condition:
            if self._queue and self._queue[0] is delivery:
                self._queue.popleft()
                self._dropped_count += not is_sent
            else:  # It was evicted during the request, and counted as dropped.
                self._dropped_count -= is_sent
            self._condition.notify_all()

    def _log_failure(self, cause: str) -> None:
        if cause != self._last_cause:
            log.warning(f"The webhook {self._name} failed: {cause}")
        self._last_cause = cause
