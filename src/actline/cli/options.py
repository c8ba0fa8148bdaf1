"""Options that several commands share."""

import gc
import os
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, Option

from actline import results
from actline.encoders.names import RECOGNIZER_CHOICES
from actline.errors import UsageError
from actline.execution.spawn import start_spare_worker
from actline.exporters.text import parse_seconds

_INPUT_PANEL, _RUNTIME_PANEL = "Reading the input", "Running"

Inputs = Annotated[
    list[str] | None,
    Argument(metavar="INPUT...", description="Videos, stills, or directories to search."),
]
Labels = Annotated[
    str | None,
    Option(description="Comma-separated, or a text file with one a line.", show_default="built in"),
]
Model = Annotated[
    str | None, Option(metavar="M", description=f"{RECOGNIZER_CHOICES}.", show_default="built in")
]
Views = Annotated[
    str | None,
    Option(
        metavar="TxS",
        description="Average T samplings of 1 or 3 crops, such as 4x3.",
        show_default="1",
    ),
]
Level = Annotated[
    results.Level | None,
    Option(description="Where to divide.", show_default="shot", case_sensitive=False),
]
SplitLevel = Annotated[
    results.SplitLevel | None,
    Option(description="Where to divide.", show_default="shot", case_sensitive=False),
]
Threshold = Annotated[
    float | None,
    Option(
        metavar="P",
        description="Show a label from this probability; 0 always shows the best.",
        show_default="the model's",
    ),
]
Splitter = Annotated[
    str | None,
    Option(metavar="M", description="A splitter's model directory.", show_default="built in"),
]
Difficulty = Annotated[
    float | None, Option(description="For a scorer whose training data had a difficulty column.")
]
People = Annotated[
    bool, Option("--people", description="Track people, and work on each person's own crop.")
]
PersonDetector = Annotated[
    str | None,
    Option(
        metavar="CHECKPOINT",
        description="For --people: a transformers detector's id or directory.",
        show_default="built in",
    ),
]
MaxPeople = Annotated[
    int | None,
    Option(
        metavar="N",
        description="For --people: how many to classify at a time, largest first.",
        show_default="8",
    ),
]
Clips = Annotated[bool, Option("--clips", description="Write each segment as a video file.")]
Top = Annotated[int, Option(description="How many actions to list.")]
Export = Annotated[
    str,
    Option(
        description="Comma-separated: csv, vtt, otio, edl, fcpxml, xml, eaf, html, mp4, parquet.",
        show_default=False,
    ),
]
Out = Annotated[
    Path | None,
    Option(metavar="DIR", description="The output directory.", show_default="actline-results"),
]
Overwrite = Annotated[bool, Option("--overwrite", description="Replace the output if it exists.")]
Json = Annotated[bool, Option("--json", description="Print one line of JSON for each input.")]

Start = Annotated[
    str | None,
    Option(metavar="TIME", description="Seconds, or H:MM:SS.", rich_help_panel=_INPUT_PANEL),
]
End = Start
Crop = Annotated[
    str | None,
    Option(
        metavar="X,Y,W,H",
        description="Read only this rectangle, in pixels.",
        rich_help_panel=_INPUT_PANEL,
    ),
]
Frames = Annotated[
    float | None,
    Option(
        metavar="FPS",
        description="Read a directory as one video's numbered frames.",
        rich_help_panel=_INPUT_PANEL,
    ),
]

Device = Annotated[
    str,
    Option(
        description="auto, cpu, cuda, cuda:N, mps or torch-cpu.", rich_help_panel=_RUNTIME_PANEL
    ),
]
Precision = Annotated[
    str | None,
    Option(
        description="int8 (a CPU's default), bfloat16 (a GPU's) or float32.",
        rich_help_panel=_RUNTIME_PANEL,
    ),
]
NoCache = Annotated[
    bool,
    Option(
        "--no-cache",
        description="Neither read nor write cached results.",
        rich_help_panel=_RUNTIME_PANEL,
    ),
]


Ray = Annotated[
    str | None,
    Option(
        metavar="ADDRESS|local",
        description="Distribute the inputs over a Ray cluster.",
        rich_help_panel=_RUNTIME_PANEL,
    ),
]
Timeout = Annotated[
    float | None,
    Option(
        metavar="SECONDS",
        description="Fail a file whose decoder makes no progress for this long.",
        show_default="60 in a batch",
        rich_help_panel=_RUNTIME_PANEL,
    ),
]


class SharedOptions(NamedTuple):
    inputs: list[str]
    json: bool
    options: dict[str, Any]  # for the task


def _parse_shared_options(
    inputs: Inputs = None,
    json: Json = False,
    start: Start = None,
    end: End = None,
    crop: Crop = None,
    frames: Frames = None,
    device: Device = "auto",
    no_cache: NoCache = False,
    ray: Ray = None,
    timeout: Timeout = None,
) -> SharedOptions:
    read_options = {
        "start": _parse_time(start),
        "end": _parse_time(end),
        "crop": parse_crop(crop),
        "fps": frames,
    }
    run_options = {"device": device, "cache": not no_cache, "ray": ray, "timeout": timeout}
    return SharedOptions(inputs or [], json, {**read_options, **run_options})


def add_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the shared options to `command`, which receives them as its first argument."""
    shared, (_, *specific) = (
        signature(_parse_shared_options).parameters,
        signature(command).parameters.values(),
    )

    def wrapper(**arguments: Any) -> None:
        options = _parse_shared_options(**{name: arguments.pop(name) for name in shared})
        is_batch = len(options.inputs) > 1 or any(map(os.path.isdir, options.inputs))
        if is_batch and not options.options["ray"]:
            start_spare_worker()
        gc.freeze()  # It resets the allocation count, so a short run ends before any collection.
        command(options, **arguments)

    parameters = [p.replace(kind=Parameter.KEYWORD_ONLY) for p in (*specific, *shared.values())]
    vars(wrapper)["__signature__"] = Signature(parameters)
    wrapper.__name__, wrapper.__doc__ = command.__name__, command.__doc__
    wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
    return wrapper


def parse_crop(text: str | None) -> tuple[int, int, int, int] | None:
    if text is None:
        return None
    try:
        x, y, width, height = map(int, text.split(","))
    except ValueError:
        raise UsageError(f"--crop takes four whole numbers, X,Y,W,H, not {text!r}") from None
    return x, y, width, height


def _parse_time(text: str | None) -> float | None:
    if text is None:
        return None
    if (seconds := parse_seconds(text)) is None:
        raise UsageError(f"a time is seconds or H:MM:SS, not {text!r}")
    return seconds
