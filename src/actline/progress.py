"""Progress reports for the command line, and the heartbeat that detects a hung decoder."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

Listener = Callable[[str, float], None]

_listeners: list[Listener] = []
_busy_sections: list[None] = []
_has_heartbeat = False


@contextmanager
def subscribe_to_progress(listener: Listener) -> Iterator[None]:
    """Call `listener` with a task's name and its completed fraction, which is 1 at the end."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def report_progress(name: str, fraction: float) -> None:
    for listener in _listeners:
        listener(name, fraction)


def record_heartbeat() -> None:
    """Record that a decoder is making progress."""
    global _has_heartbeat
    _has_heartbeat = True


@contextmanager
def suspend_watchdog() -> Iterator[None]:
    """Suspend hang detection during long work that no input can hang, such as compilation."""
    _busy_sections.append(None)
    try:
        yield
    finally:
        _busy_sections.pop()
        record_heartbeat()


def consume_heartbeat() -> bool:
    """Return whether there was any activity since the last call, and reset the flag."""
    global _has_heartbeat
    had_heartbeat, _has_heartbeat = _has_heartbeat, False
    return had_heartbeat or bool(_busy_sections)


def track_progress[Item](items: Iterable[Item], total: int, name: str) -> Iterator[Item]:
    try:
        for index, item in enumerate(items):
            if _listeners:
                report_progress(name, min(index / total, 0.999))
            yield item
    finally:
        report_progress(name, 1)
