"""The commands that work on stored results."""

import signal
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import actline
from actline.cli import options as o
from actline.cli.printing import show_progress_bars
from actline.exporters.text import sanitize_text
from actline.files import DEFAULT_OUTPUT_DIRECTORY

app = typer.Typer()

VideoDirectory = Annotated[
    Path | None, Option(metavar="DIR", description="Where to look for videos that have moved.")
]


@app.command()
def review(
    results: Annotated[
        Path,
        Argument(description="A result directory, a timeline.json, or videos to analyse first."),
    ] = Path(DEFAULT_OUTPUT_DIRECTORY),
    out: o.Out = None,
    empty: Annotated[
        bool,
        Option("--empty", description="Do not analyse a new video: start with nothing marked."),
    ] = False,
    videos: VideoDirectory = None,
    port: Annotated[int, Option(description="On 127.0.0.1.", show_default="a free one")] = 0,
    browser: Annotated[bool, Option(description="Open the page in the default browser.")] = True,
) -> None:
    """Correct timelines in the browser, search their videos, and teach from the corrections."""
    for number in signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)  # Pending exports are written.
    with show_progress_bars():
        server = actline.review(
            results, out=out, empty=empty, videos=videos, port=port, browser=browser, wait=False
        )
    server.wait()


@app.command()
def convert(
    timelines: Annotated[
        list[Path],
        Argument(metavar="TIMELINE...", description="timeline.json files, or their directories."),
    ],
    export: Annotated[
        str,
        Option(
            description="Formats to add: csv, vtt, otio, edl, fcpxml, xml, eaf, mp4.",
            show_default=False,
        ),
    ] = "",
    videos: VideoDirectory = None,
) -> None:
    """Rewrite the report and the exports beside each timeline, edited or not."""
    with show_progress_bars():
        paths = actline.convert(timelines, export=export, videos=videos)
    for path in paths:
        print(sanitize_text(f"Wrote {path}"))
