"""Training a model from labelled data."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from actline.config import check_names
from actline.errors import ActlineError, UsageError
from actline.files import PathLike, to_path
from actline.model_results import Trained
from actline.pipeline.people_options import open_person_finder
from actline.results import Level
from actline.runtime.devices import DeviceConfig
from actline.runtime.model_directory import ModelDirectory, check_destination, save_model
from actline.tasks.registry import get_model_task, get_task
from actline.training.context import TrainingContext
from actline.training.metric_logging import LoggerName, log_trained_model, open_logger
from actline.training.plots import draw_curves

if TYPE_CHECKING:
    from lightning.fabric.loggers.logger import Logger

log = logging.getLogger("actline")


def train(
    task: str,
    data: PathLike,
    *,
    out: PathLike,
    validation: PathLike | None = None,
    also: Mapping[Level, PathLike] | None = None,
    method: str | None = None,
    encoder: str | None = None,
    videos: PathLike | None = None,
    level: Level | None = None,
    init: PathLike | None = None,
    seed: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    people: bool = False,
    detector: PathLike | None = None,
    logger: LoggerName | Logger | None = None,
    log_dir: PathLike | None = None,
    overwrite: bool = False,
    device: str = "auto",
    cache: bool = True,
    **switches: object,
) -> Trained:
    """Train a model on your own labels. After an interruption, the same call resumes.

    An option that is None keeps the method's default, and one that it does not use is rejected.

    Args:
        task: "recognizer", "matcher", "splitter" or "scorer".
        data: A directory for each class, a table, or a benchmark's files.
        out: The model directory to write.
        validation: For a recogniser, data to validate on instead of held-out groups.
        also: For a joint splitter, the data of each additional level.
        method: A preset, such as "probe" or "mqtsformer"; by default the task's best.
        encoder: An encoder's name or a transformers checkpoint; for a splitter, its first stage.
        videos: Where the videos of a list or table are, if not beside it.
        level: For a splitter, what the labels mark: "shot", "event" or "scene".
        init: The initial weights.
        seed: The random seed.
        epochs: Passes over the data.
        batch_size: Items per step and process.
        learning_rate: The peak learning rate.
        people: Whether to learn from a person's crop: the one whom the data names, or else the
            largest. The model then reads people's crops wherever it is used.
        detector: With `people`, a detection checkpoint's Hugging Face id or directory.
        logger: "tensorboard", "csv", "wandb", or a Fabric logger, which gets the metrics.
        log_dir: The directory of a named logger; by default `actline-logs` beside `out`.
        overwrite: Whether existing files may be replaced.
        device: "auto", "cpu", "cuda", "cuda:N", "mps" or "torch-cpu".
        cache: Whether to reuse and keep features.
        **switches: The papers' and the loop's other options, listed in docs/methods.md.

    Returns:
        The model's path, its validation metrics, and the skipped items.
    """
    trainer = get_task(task, "train")
    options = collect_options(
        switches,
        validation=validation,
        also=also,
        method=method,
        encoder=encoder,
        videos=videos,
        level=level,
        init=init,
        seed=seed,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=learning_rate,
    )
    check_destination(out := to_path(out, "out"), overwrite)
    if people and trainer.name == "splitter":
        raise UsageError(
            "a splitter reads whole pictures; `teach --people` learns a person's steps"
        )
    with TrainingContext.open(device, cache) as context, ExitStack() as stack:
        restrict_to_people(context, people, detector)
        if context.distributed.is_main:
            context.logger = stack.enter_context(open_logger(logger, log_dir, out.resolve()))
        try:
            result = trainer.train(context, to_path(data, "data"), **options)
        except KeyboardInterrupt:
            log.warning(context.describe_resumption())
            raise
        if context.distributed.is_main:
            curves = draw_curves(context.curves[-6:]) if context.curves else None
            check_destination(out, overwrite)  # `out` may have been created during training.
            metadata = {"task": trainer.name, **result.metadata} | (
                {"people": True} if people else {}
            )
            save_model(out, metadata, result.arrays, curves)
            if context.logger:
                log_trained_model(context.logger, metadata)
            if not context.device.torch_device:
                compile_model(ModelDirectory.open(out.resolve()), context.device)
    return Trained(
        str(out),
        task,
        result.metadata["method"],
        result.metadata["validation"],
        tuple(context.skipped),
        result.duplicates,
    )


def restrict_to_people(
    context: TrainingContext, people: bool, detector: PathLike | None, model: object = None
) -> None:
    """Make `context` read people's crops, if they are requested or `model` was fitted on them."""
    if finder := open_person_finder(people, detector, context.device, context.cache, model):
        from actline.pipeline.person_examples import crop_examples

        context.prepare_examples = partial(crop_examples, context, finder)


def compile_model(directory: ModelDirectory, device: DeviceConfig) -> None:
    """Compile a new model's graphs into the cache, to speed up its first prediction."""
    with suppress(ActlineError):  # The model is saved, and its first prediction retries.
        get_model_task(directory).compile(directory, device)


def collect_options(switches: Mapping[str, object], **named: object) -> dict[str, Any]:
    """Merge the task options of `train` or `evaluate`, omitting those that are None."""
    check_names(switches.keys() & {"self", "context", "path"}, ())
    # A splitter's `rate=None` is a value: it selects every frame.
    return {k: v for k, v in {**named, **switches}.items() if v is not None or k == "rate"}
