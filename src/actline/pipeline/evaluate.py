"""Measuring a model on labelled data."""

from dataclasses import replace
from typing import Literal

from actline.errors import UsageError
from actline.exporters.figures import IMAGE_SUFFIXES
from actline.files import PathLike, check_output, to_path
from actline.model_results import Evaluation
from actline.pipeline.evaluate_people import evaluate_people
from actline.pipeline.evaluate_timeline import evaluate_timeline
from actline.pipeline.train import collect_options, restrict_to_people
from actline.results import Level
from actline.tasks.labels import Labels
from actline.tasks.recognizer.predict import Model
from actline.tasks.registry import get_task
from actline.training.context import TrainingContext


def evaluate(
    task: str,
    data: PathLike,
    *,
    model: Model | None = None,
    labels: Labels | None = None,
    views: str | None = None,
    way: int | None = None,
    shot: int | None = None,
    episodes: int | None = None,
    separate_sources: bool | None = None,
    folds: int | Literal["group"] | None = None,
    out: PathLike | None = None,
    picture: PathLike | None = None,
    precision: str | None = None,
    method: str | None = None,
    encoder: str | None = None,
    videos: PathLike | None = None,
    people: bool = False,
    detector: PathLike | None = None,
    tier: str | None = None,
    fps: float | None = None,
    level: Level | None = None,
    init: PathLike | None = None,
    seed: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    overwrite: bool = False,
    device: str = "auto",
    cache: bool = True,
    **switches: object,
) -> Evaluation:
    """Measure a model against labels, or with `folds` cross-validate the training of one.

    Args:
        task: "recognizer", "matcher", "splitter", "scorer", "timeline" for `analyze` on marks,
            or "people" for tracks and their labels on a table of boxes.
        data: A directory for each class, a table, or a benchmark's files.
        model: A model directory; by default the built-in one, or for a scorer cross-validation.
        labels: For a recogniser, the labels to choose among; by default the data's classes.
        views: How many samplings and crops to average, such as "4x3".
        way: For a matcher, the classes in an episode; 5 by default.
        shot: For a matcher, the examples of each class; 5 by default.
        episodes: For a matcher, the number of episodes; 10,000 by default.
        separate_sources: For a matcher, keeps one video from being both support and query.
        folds: The fold count, or "group" for one per group. The options of `train` then apply.
        out: The JSON Lines file to write, with one line per prediction.
        picture: The path of the confusion matrix or other plot; by default beside `out`.
        precision: "int8", "bfloat16" or "float32"; by default the device's fastest.
        method: A preset, such as "probe" or "mqtsformer"; by default the task's best.
        encoder: A pretrained encoder's name; for a splitter, its first stage.
        videos: Where the videos of a list or table are, if not beside it.
        people: Whether to read each person's crop, as a model that was fitted with it does.
        detector: For people, a transformers detector's id or directory.
        tier: For a timeline, the tier of the marks to read, as for `teach`.
        fps: For a timeline, the rate at which the marks count frames.
        level: For a splitter, what the labels mark: "shot", "event" or "scene".
        init: The initial weights.
        seed: The random seed.
        epochs: Passes over the data.
        batch_size: Items per step and process.
        learning_rate: The peak learning rate.
        overwrite: Whether existing files may be replaced.
        device: "auto", "cpu", "cuda", "cuda:N", "mps" or "torch-cpu".
        cache: Whether to reuse and keep features.
        **switches: As for `train`, and a splitter's `tolerance`, `blend` and `threshold`.

    Returns:
        The metrics and the skipped items.
    """
    evaluator = get_task(task, "evaluate")
    options = collect_options(
        switches,
        model=model,
        labels=labels,
        views=views,
        way=way,
        shot=shot,
        episodes=episodes,
        separate_sources=separate_sources,
        folds=folds,
        method=method,
        encoder=encoder,
        videos=videos,
        people=people or None,
        detector=detector,
        tier=tier,
        fps=fps,
        level=level,
        init=init,
        seed=seed,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
    )
    if folds is not None and model is not None:
        raise UsageError("folds trains a model for each fold, so give a model or folds, not both")
    if picture and not evaluator.image_name:
        raise UsageError(f"there is no picture of a {evaluator.name}'s evaluation")
    if precision and not evaluator.has_precision:
        raise UsageError(f"a {task} always runs in float32")
    data, out = to_path(data, "data"), None if out is None else check_output(out, overwrite)
    if out and evaluator.image_name and not picture:
        picture = out.with_name(f"{out.stem}-{evaluator.image_name}.png")
    picture = check_output(picture, overwrite, *IMAGE_SUFFIXES) if picture else None
    with TrainingContext.open(device, cache, precision) as context:
        if not context.distributed.is_main:
            out = picture = None
        options |= {"out": out, "picture": picture} if evaluator.image_name else {"out": out}
        if task == "timeline":  # These run `analyze`, which `tasks/` must not import.
            result = evaluate_timeline(context, data, **options)
        elif task == "people":
            result = evaluate_people(context, data, **options)
        else:
            if task != "splitter":
                options = {k: v for k, v in options.items() if k not in ("people", "detector")}
                restrict_to_people(context, people, detector, model)
            result = evaluator.evaluate(context, data, **options)
    return replace(
        result,
        picture=str(picture) if picture else None,
        skipped=tuple(dict.fromkeys(context.skipped)),
    )
