"""The `watch` command: events as JSON lines, or as a live view."""

import json
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import actline
from actline.cli import options as o
from actline.results import SplitLevel

app = typer.Typer()


@app.command()
def watch(
    sources: Annotated[
        list[str],
        Argument(
            metavar="SOURCE...",
            description="-, a FIFO, a growing file, camera:N, or an RTSP, HLS or HTTP address.",
        ),
    ],
    level: Annotated[
        SplitLevel | None,
        Option(metavar="shot|repetition", description="Where to divide.", show_default="shot"),
    ] = None,
    labels: o.Labels = None,
    model: o.Model = None,
    splitter: o.Splitter = None,
    top: o.Top = 5,
    threshold: o.Threshold = None,
    views: o.Views = None,
    people: o.People = False,
    detector: o.PersonDetector = None,
    max_people: o.MaxPeople = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", description="Keep a result for each source and hour.")
    ] = None,
    export: Annotated[
        str, Option(description="Further formats for --out, as in `analyze`.", show_default=False)
    ] = "",
    record: Annotated[
        str | None,
        Option(metavar="LABELS", description="Save a clip of each event with one of these labels."),
    ] = None,
    record_limit: Annotated[
        float | None,
        Option(metavar="GB", description="Delete the oldest clips beyond this.", show_default="5"),
    ] = None,
    webhook: Annotated[
        str | None, Option(metavar="URL", description="Post each event there as JSON.")
    ] = None,
    show: Annotated[
        bool, Option("--show", description="Serve a page with the picture and the events.")
    ] = False,
    port: Annotated[int, Option(description="Of that page.", show_default="a free one")] = 0,
    browser: Annotated[bool, Option(description="Open that page in the default browser.")] = True,
    as_json: Annotated[
        bool, Option("--json", description="Print one line of JSON for each event.")
    ] = False,
    crop: o.Crop = None,
    timeout: Annotated[
        float | None,
        Option(
            metavar="SECONDS",
            description="Reconnect, or stop following a file, after this long without data.",
            show_default="10 or 30",
        ),
    ] = None,
    device: o.Device = "auto",
    precision: o.Precision = None,
) -> None:
    """Analyse live video, and print each action as it starts and ends."""
    from actline.cli.live_view import open_live_view

    watcher = actline.watch(
        sources,
        level=level,
        labels=labels,
        model=model,
        splitter=splitter,
        top=top,
        threshold=threshold,
        views=views,
        people=people,
        detector=detector,
        max_people=max_people,
        out=out,
        export=export,
        record=record,
        record_limit=record_limit,
        webhook=webhook,
        show=show,
        port=port,
        browser=browser,
        crop=o.parse_crop(crop),
        timeout=timeout,
        device=device,
        precision=precision,
    )
    with _stop_on_signal(watcher.stop) as received, watcher:
        if as_json:
            for event in watcher:
                print(json.dumps(event.to_dict()), flush=True)
        else:
            with open_live_view(shows_sources=len(sources) > 1) as show_event:
                for event in watcher:
                    show_event(event)
    if signal.SIGINT in received:
        raise typer.Exit(130)


@contextmanager
def _stop_on_signal(stop: Callable[[], None]) -> Iterator[list[int]]:
    """Call `stop` on Ctrl-C or SIGTERM, and yield the signals. A second one ends the process."""
    received: list[int] = []

    def handle_signal(number: int, _: object) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=stop).start()  # The interrupted code may hold a lock.

    previous = {n: signal.signal(n, handle_signal) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
