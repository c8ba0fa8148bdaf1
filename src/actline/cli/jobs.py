"""The commands that produce one result per input."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import actline
from actline.cli import options as o
from actline.cli.printing import find_unused_image_path, run_job
from actline.encoders.names import ENCODER_CHOICES
from actline.exporters.text import sanitize_text

app = typer.Typer()


@app.command()
@o.add_shared_options
def analyze(
    shared: o.SharedOptions,
    level: o.SplitLevel = None,
    labels: o.Labels = None,
    model: o.Model = None,
    splitter: o.Splitter = None,
    scorer: Annotated[
        str | None, Option(metavar="M", description="Score each segment with it.")
    ] = None,
    difficulty: o.Difficulty = None,
    top: o.Top = 5,
    threshold: o.Threshold = None,
    views: o.Views = None,
    people: o.People = False,
    detector: o.PersonDetector = None,
    max_people: o.MaxPeople = None,
    export: o.Export = "",
    clips: o.Clips = False,
    out: o.Out = None,
    precision: o.Precision = None,
) -> None:
    """Split videos, name the action in each segment, and write a report."""
    export = export if shared.json else f"json,{export}"  # Interactive use writes files by default.
    run_job(
        actline.analyze,
        shared,
        level=level,
        labels=labels,
        model=model,
        splitter=splitter,
        scorer=scorer,
        difficulty=difficulty,
        top=top,
        threshold=threshold,
        views=views,
        people=people,
        detector=detector,
        max_people=max_people,
        export=export,
        clips=clips,
        out=out,
        precision=precision,
    )


@app.command()
@o.add_shared_options
def split(
    shared: o.SharedOptions,
    level: o.SplitLevel = None,
    model: o.Splitter = None,
    people: o.People = False,
    detector: o.PersonDetector = None,
    export: o.Export = "",
    clips: o.Clips = False,
    out: o.Out = None,
) -> None:
    """Split videos into shots, events, scenes or repetitions."""
    run_job(
        actline.split,
        shared,
        level=level,
        model=model,
        people=people,
        detector=detector,
        export=export,
        clips=clips,
        out=out,
    )


@app.command()
@o.add_shared_options
def recognize(
    shared: o.SharedOptions,
    labels: o.Labels = None,
    model: o.Model = None,
    top: o.Top = 5,
    threshold: o.Threshold = None,
    views: o.Views = None,
    explain: Annotated[
        Path | None, Option(metavar="PICTURE", description="Draw which tokens each frame kept.")
    ] = None,
    overwrite: o.Overwrite = False,
    precision: o.Precision = None,
) -> None:
    """Name the action in each clip or still."""
    run_job(
        actline.recognize,
        shared,
        labels=labels,
        model=model,
        top=top,
        threshold=threshold,
        views=views,
        explain=explain,
        overwrite=overwrite,
        precision=precision,
    )


@app.command()
@o.add_shared_options
def find(
    shared: o.SharedOptions,
    text: Annotated[str | None, Option(description="What to look for, in words.")] = None,
    like: Annotated[
        list[str] | None,
        Option(metavar="CLIP", description="An example or a directory of them; repeatable."),
    ] = None,
    model: Annotated[
        str | None,
        Option(metavar="M", description="A taught model, one of whose classes --text names."),
    ] = None,
    top: Annotated[
        int | None,
        Option(
            description="How many ranges to list; with --json, for each input.",
            show_default="5, or all of a step",
        ),
    ] = None,
    export: Annotated[
        str,
        Option(
            description="The ranges as one timeline: csv, otio, edl, fcpxml, xml.",
            show_default=False,
        ),
    ] = "",
    clips: Annotated[
        bool, Option("--clips", description="Write each range as a video file.")
    ] = False,
    out: o.Out = None,
    precision: o.Precision = None,
) -> None:
    """Search videos for a text, or for what example clips show."""
    run_job(
        actline.find,
        shared,
        text=text,
        like=like,
        model=model,
        top=top,
        export=export,
        clips=clips,
        out=out,
        precision=precision,
        best_only=not shared.json,
    )


@app.command()
@o.add_shared_options
def score(
    shared: o.SharedOptions,
    model: Annotated[str, Option(metavar="M", description="A directory from `train scorer`.")],
    difficulty: o.Difficulty = None,
    people: o.People = False,
    detector: o.PersonDetector = None,
    picture: Annotated[
        Path | None,
        Option(
            "--picture",
            "--explain",
            metavar="FILE",
            description="Plot the distributions and the most influential moments here.",
            show_default="actline-results/score.png",
        ),
    ] = None,
    overwrite: o.Overwrite = False,
    precision: o.Precision = None,
) -> None:
    """Grade each attempt, with an interval and a part for each judge or criterion."""
    picture = picture or (None if shared.json else find_unused_image_path("score"))
    run_job(
        actline.score,
        shared,
        model=model,
        difficulty=difficulty,
        people=people,
        detector=detector,
        picture=picture,
        overwrite=overwrite,
        precision=precision,
    )


@app.command()
@o.add_shared_options
def embed(
    shared: o.SharedOptions,
    level: Annotated[
        str | None, Option(metavar="shot", description="One embedding per shot.")
    ] = None,
    text: Annotated[
        str | None, Option(description="Embed these words, in the space of the shots.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="FILE", description="A .npz, .npy, .safetensors, .json(l), .csv or .parquet."
        ),
    ] = None,
    overwrite: o.Overwrite = False,
    model: Annotated[
        str | None,
        Option(
            metavar="M",
            description=f"A model directory, {ENCODER_CHOICES}.",
            show_default="built in",
        ),
    ] = None,
    precision: o.Precision = None,
) -> None:
    """Compute each clip's or shot's embedding, for search or clustering elsewhere."""
    run_job(
        actline.embed,
        shared,
        level=level,
        text=text,
        out=out,
        overwrite=overwrite,
        model=model,
        precision=precision,
        quiet=out is not None,
    )
    if out and not shared.json:
        print(sanitize_text(f"Wrote {out}"))
