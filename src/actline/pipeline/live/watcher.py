"""Running the sessions of several sources, and merging their events."""

import queue
import sys
import threading
from collections.abc import Generator, Sequence
from contextlib import ExitStack, suppress
from typing import Self, cast

from actline.errors import InputError
from actline.events import Event
from actline.pipeline.live.session import Session
from actline.video.live.consumer import Consumer

_MAX_QUEUED_EVENTS = 1000  # Beyond this, analysis waits for the caller.
_POLL_SECONDS = 0.2  # On Windows, Ctrl-C does not interrupt an indefinite wait.


class Watcher:
    """An iterator over the events of live sources, which are read from its creation.

    `close`, the end of a `with` block, or garbage collection stops the sources and saves their
    results. An `InputError` of one source is raised after the others have ended.
    """

    def __init__(self, sessions: Sequence[Session], consumers: Sequence[Consumer]) -> None:
        self._sessions, self._events = sessions, _iter_events(sessions, consumers)
        next(self._events)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        return cast(Event, next(self._events))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stop(self) -> None:
        """End the sources, from any thread. The iteration continues with their last events."""
        for session in self._sessions:
            session.stop()

    def close(self) -> None:
        """End the sources and wait for their results, discarding the remaining events."""
        self._events.close()


def _iter_events(
    sessions: Sequence[Session], consumers: Sequence[Consumer]
) -> Generator[Event | None]:
    """Start the sessions and yield None, so that `close` can stop them; then yield the events."""
    events: queue.Queue[Event | None] = queue.Queue(_MAX_QUEUED_EVENTS)  # None ends a session.
    errors: list[BaseException] = []

    def emit_event(event: Event) -> None:
        for consumer in consumers:
            consumer.on_event(event)
        with suppress(queue.ShutDown):
            events.put(event)

    def run_session(session: Session) -> None:
        try:
            session.run(emit_event)
        except InputError as error:
            errors.append(error)
        except BaseException as error:
            errors.insert(0, error)
            for other in sessions:
                other.stop()
        with suppress(queue.ShutDown):
            events.put(None)

    with ExitStack() as stack:
        for consumer in consumers:
            stack.callback(consumer.close)
        for session in sessions:
            thread = threading.Thread(target=run_session, args=[session], daemon=True)
            thread.start()
            stack.callback(_join_thread, thread)
        for session in sessions:
            stack.callback(session.stop)
        stack.callback(events.shutdown, immediate=True)
        yield None
        running_count = len(sessions)
        while running_count:
            try:
                event = events.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if event:
                yield event
            else:
                running_count -= 1
    if errors:
        raise errors[0]


def _join_thread(thread: threading.Thread) -> None:
    if not sys.is_finalizing():  # A daemon thread no longer runs then.
        thread.join()
