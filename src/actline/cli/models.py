"""The commands that make, measure and describe models."""

import ctypes
import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

import actline
from actline.cli import options as o
from actline.cli.printing import find_unused_image_path, show_progress_bars
from actline.cli.records import print_record
from actline.encoders.names import ENCODER_CHOICES
from actline.errors import UsageError
from actline.serialization import Result
from actline.tasks.registry import get_task, list_tasks

app = typer.Typer()

_RECOGNIZER_PANEL, _SPLITTER_PANEL = "Recognisers", "Splitters"

TrainTask = Annotated[
    str, Argument(metavar="TASK", description=f"{', '.join(list_tasks('train'))}.")
]
EvaluateTask = Annotated[
    str, Argument(metavar="TASK", description=f"{', '.join(list_tasks('evaluate'))}.")
]
Data = Annotated[
    Path, Argument(description="A directory for each class, a CSV, or a benchmark's own files.")
]
ModelName = Annotated[
    str,
    Argument(
        metavar="M", description="A model directory, a built-in name, or a transformers checkpoint."
    ),
]
Method = Annotated[
    str | None,
    Option(
        description="Such as probe, mqtsformer, mapformer or trx-paper.",
        show_default="the task's best",
    ),
]
Encoder = Annotated[
    str | None, Option(description=f"{ENCODER_CHOICES}.", show_default="chosen for the data")
]
Init = Annotated[str | None, Option(metavar="M", description="The initial weights.")]
Seed = Annotated[int | None, Option(description="The random seed.", show_default="0")]
Epochs = Annotated[int | None, Option(description="Passes over the data.")]
Switches = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", description="Any other option; repeatable."),
]
Videos = Annotated[
    Path | None, Option(metavar="DIR", description="Where the videos of a list or table are.")
]
Tier = Annotated[
    str | None,
    Option(description="The ELAN tier, BORIS subject or VIA attribute of the marks, or all."),
]
MarkRate = Annotated[float | None, Option(description="The rate at which the marks count frames.")]


def _build_matcher_option(text: str, default: str) -> Any:
    return Option(description=text, show_default=default, rich_help_panel="Matchers")


@app.command()
def teach(
    data: Annotated[
        Path,
        Argument(
            metavar="DATA", description="A directory for each class, a CSV, or a file of marks."
        ),
    ],
    out: Annotated[Path, Option(metavar="M", description="The model directory to write.")],
    add: Annotated[bool, Option("--add", description="Add to the model that --out names.")] = False,
    model: Annotated[
        str | None,
        Option(metavar="M", description="A taught model to start from, or a trained matcher."),
    ] = None,
    encoder: Encoder = None,
    videos: Videos = None,
    tier: Tier = None,
    fps: MarkRate = None,
    people: o.People = False,
    detector: o.PersonDetector = None,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
    device: o.Device = "auto",
    precision: o.Precision = None,
    no_cache: o.NoCache = False,
) -> None:
    """Make a model from a few clips of each action, or from marked recordings."""
    _run_training_command(
        actline.teach,
        json,
        data=data,
        out=out,
        add=add,
        model=model,
        encoder=encoder,
        videos=videos,
        tier=tier,
        fps=fps,
        people=people,
        detector=detector,
        overwrite=overwrite,
        device=device,
        precision=precision,
        cache=not no_cache,
    )


@app.command()
def train(
    task: TrainTask,
    data: Data,
    out: Annotated[Path, Option(metavar="M", description="The model directory to write.")],
    method: Method = None,
    encoder: Encoder = None,
    validation: Annotated[
        Path | None,
        Option(
            metavar="DATA",
            description="Validate on this instead.",
            rich_help_panel=_RECOGNIZER_PANEL,
        ),
    ] = None,
    videos: Videos = None,
    people: o.People = False,
    detector: o.PersonDetector = None,
    level: o.Level = None,
    also: Annotated[
        list[str] | None,
        Option(
            metavar="LEVEL=DATA",
            description="A further level, for a joint model.",
            rich_help_panel=_SPLITTER_PANEL,
        ),
    ] = None,
    init: Init = None,
    seed: Seed = None,
    epochs: Epochs = None,
    logger: Annotated[
        Literal["tensorboard", "csv", "wandb"] | None, Option(description="Log losses and metrics.")
    ] = None,
    log_dir: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            description="Where --logger writes.",
            show_default="actline-logs beside --out",
        ),
    ] = None,
    switches: Switches = None,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
    device: o.Device = "auto",
    no_cache: o.NoCache = False,
) -> None:
    """Train a model on your own labels. Run it again to resume."""
    _run_training_command(
        actline.train,
        json,
        switches,
        task=task,
        data=data,
        out=out,
        method=method,
        encoder=encoder,
        validation=validation,
        videos=videos,
        people=people,
        detector=detector,
        level=level,
        also=_parse_pairs(also, "--also") or None,
        init=init,
        seed=seed,
        epochs=epochs,
        logger=logger,
        log_dir=log_dir,
        overwrite=overwrite,
        device=device,
        cache=not no_cache,
    )


@app.command()
def evaluate(
    task: EvaluateTask,
    data: Data,
    model: Annotated[
        str | None, Option(metavar="M", description="A model directory.", show_default="built in")
    ] = None,
    labels: Annotated[
        str | None,
        Option(
            description="The labels to choose among.",
            show_default="the data's classes",
            rich_help_panel=_RECOGNIZER_PANEL,
        ),
    ] = None,
    views: o.Views = None,
    videos: Videos = None,
    people: o.People = False,
    detector: o.PersonDetector = None,
    tier: Tier = None,
    fps: MarkRate = None,
    level: o.Level = None,
    way: Annotated[int | None, _build_matcher_option("Classes in an episode.", "5")] = None,
    shot: Annotated[int | None, _build_matcher_option("Examples of each class.", "5")] = None,
    episodes: Annotated[
        int | None, _build_matcher_option("The number of episodes.", "10000")
    ] = None,
    separate_sources: Annotated[
        bool | None,
        _build_matcher_option(
            "Keep one source video from being support and query.", "with a group column"
        ),
    ] = None,
    folds: Annotated[
        str | None, Option(metavar="K|group", description="Cross-validate training instead.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", description="Write each prediction here, as JSON lines."),
    ] = None,
    picture: Annotated[
        Path | None,
        Option(metavar="FILE", description="Write the confusion matrix or other plot here."),
    ] = None,
    method: Method = None,
    encoder: Encoder = None,
    init: Init = None,
    seed: Seed = None,
    epochs: Epochs = None,
    switches: Switches = None,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
    device: o.Device = "auto",
    precision: o.Precision = None,
    no_cache: o.NoCache = False,
) -> None:
    """Measure a model against labels."""
    if (image_name := get_task(task, "evaluate").image_name) and not (json or out or picture):
        picture = find_unused_image_path(image_name)
    result = _run_training_command(
        actline.evaluate,
        json,
        switches,
        task=task,
        data=data,
        model=model,
        labels=labels,
        views=views,
        videos=videos,
        people=people,
        detector=detector,
        tier=tier,
        fps=fps,
        level=level,
        way=way,
        shot=shot,
        episodes=episodes,
        separate_sources=separate_sources,
        folds=folds,
        out=out,
        picture=picture,
        method=method,
        encoder=encoder,
        init=init,
        seed=seed,
        epochs=epochs,
        overwrite=overwrite,
        device=device,
        precision=precision,
        cache=not no_cache,
    )
    if result.skipped:  # The metrics do not cover all the data.
        raise typer.Exit(1)


@app.command()
def info(model: ModelName, switches: Switches = None, json: o.Json = False) -> None:
    """Describe a model: its size, its cost and whose weights it has."""
    print_record(actline.info(**_merge_options({"model": model}, switches)), json)


@app.command()
def export(
    model: ModelName,
    out: Annotated[Path, Option(metavar="FILE.onnx", description="The file to write.")],
    labels: o.Labels = None,
    level: o.Level = None,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Write a model as ONNX, checked against PyTorch."""
    print_record(
        actline.export(model, out=out, labels=labels, level=level, overwrite=overwrite), json
    )


@app.command()
def cache(
    clear: Annotated[
        bool, Option("--clear", description="Delete cached features and results.")
    ] = False,
    everything: Annotated[
        bool, Option("--everything", description="Delete compiled graphs and checkpoints too.")
    ] = False,
    json: o.Json = False,
) -> None:
    """Show the cache's size, or clear it."""
    print_record(actline.cache(clear=clear, everything=everything), json)


def _run_training_command(
    function: Callable[..., Result], json: bool, switches: list[str] | None = None, **named: object
) -> Any:
    from actline.training.distributed import DistributedEnv

    options = _merge_options(named, switches)
    _disable_malloc_trim()
    if not DistributedEnv.detect().is_main:
        logging.getLogger("actline").setLevel(logging.ERROR)
        return function(**options)
    with show_progress_bars():
        result = function(**options)
    print_record(result, json)
    return result


def _parse_pairs(values: list[str] | None, option: str) -> dict[Any, Any]:
    if invalid := [pair for pair in values or () if "=" not in pair]:
        raise UsageError(f"{option} takes NAME=VALUE, not {invalid[0]!r}")
    return {
        name.replace("-", "_"): value for name, value in (p.split("=", 1) for p in values or ())
    }


def _merge_options(named: Mapping[str, object], switches: list[str] | None) -> dict[str, Any]:
    options = _parse_pairs(switches, "--set")
    values = {name: value for name, value in named.items() if value is not None}
    if conflicts := options.keys() & {*values, "also"}:
        raise UsageError(f"{min(conflicts)} cannot be given through --set")
    return options | values


def _disable_malloc_trim() -> None:
    """glibc returns each large tensor's pages to the system, which can halve training speed."""
    trim_threshold, mmap_max = -1, -4
    if sys.platform == "linux":
        with suppress(AttributeError):  # other C libraries
            ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
            ctypes.CDLL(None).mallopt(mmap_max, 0)
