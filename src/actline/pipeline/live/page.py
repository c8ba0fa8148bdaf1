"""`watch --show`: a local page with each source's picture and boxes, and the latest events."""

import json
import math
import subprocess
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import av
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from actline.events import Event
from actline.exporters.pages import render_page
from actline.exporters.text import sanitize_text
from actline.strip import get_person_colour, to_data_url
from actline.video.live.consumer import Consumer
from actline.video.live.monitor import Monitor
from actline.video.render import Display, Region
from actline.web.guard import Guard
from actline.web.server import LocalServer

_MAX_EVENTS = 200
_TRANSIENT_STATUSES = "damaged", "resized", "crowded"  # No later event revokes them.
_IDLE_SECONDS = 3.0  # since the last request, after which no frames are buffered


class _Source:
    def __init__(self) -> None:
        self.monitor: Monitor | None = None
        self.status, self.message = "connecting", ""
        self.captions: dict[int | None, dict[str, Any]] = {}  # of each open segment, by person

    def update(self, event: Event) -> None:
        if event.status:
            if event.status not in _TRANSIENT_STATUSES:
                self.status, self.message = event.status, sanitize_text(event.message or "")
        elif event.event == "start":
            self.captions[event.person] = {"label": sanitize_text(event.label or "")}
        elif event.segment and event.segment.set:
            caption = self.captions.setdefault(event.person, {})
            count = caption.get("count", 0) if caption.get("set") == event.segment.set else 0
            caption |= {"set": event.segment.set, "count": count + 1}
        else:
            self.captions.pop(event.person, None)


class LivePage(Consumer):
    """Serves the page at `url` until `close`. Pictures are encoded only when the page asks."""

    def __init__(self, port: int = 0) -> None:
        self._sources: dict[str, _Source] = defaultdict(_Source)
        self._events: deque[dict[str, Any]] = deque(maxlen=_MAX_EVENTS)
        self._event_count, self._request_time = 0, -math.inf
        self._lock = threading.Lock()
        self._server = LocalServer(self._build_app, port)
        self.url = self._server.url

    def open_browser(self) -> None:
        # In a child process, since a browser would inherit the piped video and the JSON output.
        command = [sys.executable, "-I", "-m", "webbrowser", self.url]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        options = streams | {"start_new_session": True}  # Ctrl-C must not close the browser.
        threading.Thread(target=subprocess.run, args=[command], kwargs=options, daemon=True).start()

    def on_frame(self, source: str, time: float, frame: av.VideoFrame, display: Display) -> None:
        with self._lock:
            state = self._sources[source]
            monitor = state.monitor = state.monitor or Monitor(display)
        monitor.add_frame(time, frame, is_viewed=self._is_viewed())

    def on_boxes(self, source: str, time: float, boxes: Mapping[int, Region]) -> None:
        with self._lock:
            if monitor := self._sources[source].monitor:
                monitor.add_boxes(time, boxes)

    def on_event(self, event: Event) -> None:
        with self._lock:
            self._sources[event.source].update(event)
            self._event_count += 1
            self._events.append(event.to_dict() | {"number": self._event_count})

    def close(self) -> None:
        self._server.close()

    def _is_viewed(self) -> bool:
        return time.monotonic() - self._request_time < _IDLE_SECONDS

    def _build_app(self, token: str) -> ASGIApp:
        routes = [
            Route("/", lambda _: HTMLResponse(render_page("live.html", ["live"]))),
            Route("/state/{after:int}", self._get_state),
        ]
        return Guard(Starlette(routes=[Mount(f"/{token}", routes=routes)]), token)

    def _get_state(self, request: Request) -> Response:
        """Return each source's picture, and the events whose number is above `after`."""
        self._request_time, after = time.monotonic(), request.path_params["after"]
        with self._lock:
            events = [event for event in self._events if event["number"] > after]
            sources = [(name, state, dict(state.captions)) for name, state in self._sources.items()]
        state = {"events": events, "sources": [_describe_source(*source) for source in sources]}
        return Response(json.dumps(state), media_type="application/json")


def _describe_source(
    name: str, source: _Source, captions: Mapping[int | None, dict[str, Any]]
) -> dict[str, Any]:
    fields = {"name": name, "status": source.status, "message": source.message}
    if not (source.monitor and (view := source.monitor.get_view())):
        return fields
    people = [
        {"id": person, "box": box, "colour": get_person_colour(person)} | captions.get(person, {})
        for person, box in view.boxes.items()
    ]
    picture = {"time": view.time, "image": to_data_url(view.jpeg), "people": people}
    return fields | picture | captions.get(None, {})
