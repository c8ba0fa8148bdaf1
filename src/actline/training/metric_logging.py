"""Logging a training run's metrics through one of Fabric's loggers."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args

from actline.errors import ActlineError, UsageError
from actline.files import PathLike, require_writable, to_path
from actline.runtime.hub import summarize_error

if TYPE_CHECKING:
    from lightning.fabric.loggers.logger import Logger

log = logging.getLogger("actline")

LoggerName = Literal["tensorboard", "csv", "wandb"]
_DEFAULT_DIRECTORY = "actline-logs"


@contextmanager
def open_logger(
    logger: LoggerName | Logger | None, log_dir: PathLike | None, out: Path
) -> Iterator[Any]:
    """Yield the Fabric logger of the run that writes the model directory `out`, or None."""
    if log_dir is not None and not isinstance(logger, str):
        raise UsageError("`log_dir` requires the name of a `logger`")
    if logger is None:
        yield None
        return
    if isinstance(logger, str):
        directory = to_path(log_dir or out.parent / _DEFAULT_DIRECTORY, "log_dir")
        if (directory / out.name).resolve().is_relative_to(out):
            raise UsageError(
                "`log_dir` would put the logs inside `out`, which holds only the model"
            )
        instance = _create_logger(logger, directory, out.name)
    elif hasattr(logger, "log_metrics"):
        instance = logger
    else:
        raise UsageError(f"`logger` must be a name or a Fabric logger, not {type(logger).__name__}")
    status = "failed"
    try:
        yield instance
        status = "success"
    finally:
        instance.finalize(status)
        if logger == "wandb":
            instance.experiment.finish(int(status != "success"))


def _create_logger(kind: str, directory: Path, name: str) -> Any:
    if kind not in get_args(LoggerName):
        raise UsageError(f"`logger` must be {' or '.join(get_args(LoggerName))}, not {kind!r}")
    require_writable(directory / name)
    from lightning.fabric.loggers.csv_logs import CSVLogger
    from lightning.fabric.loggers.tensorboard import TensorBoardLogger

    try:
        if kind == "wandb":
            return _start_wandb_run(directory, name)
        logger = (CSVLogger if kind == "csv" else TensorBoardLogger)(directory, name)
    except ModuleNotFoundError as error:
        raise UsageError(f"the {kind} logger needs `pip install 'actline[{kind}]'`") from error
    _ = logger.experiment  # Claims the version's directory before a concurrent run does.
    log.info(f"Logging to {logger.log_dir}.")
    return logger


def _start_wandb_run(directory: Path, name: str) -> Any:
    os.environ.setdefault(
        "WANDB_ERROR_REPORTING", "false"
    )  # The user chose metrics, not telemetry.
    import wandb
    from lightning.pytorch.loggers import WandbLogger

    directory.mkdir(parents=True, exist_ok=True)
    project = os.environ.get("WANDB_PROJECT", "actline")
    logger = WandbLogger(
        os.environ.get("WANDB_NAME", name), directory, project=project, resume=None
    )
    try:
        _ = logger.experiment  # A missing login must fail before training starts.
    except wandb.Error as error:
        raise ActlineError(
            f"wandb could not start a run ({summarize_error(error)}); "
            "run `wandb login`, or set WANDB_MODE=offline"
        ) from error
    return logger


def build_metric_name(*parts: str) -> str:
    """Join `parts` with slashes, in lower case and without spaces."""
    return "/".join(re.sub(r"\W+", "_", part.lower()) for part in parts)


def log_trained_model(logger: Logger, metadata: Mapping[str, Any]) -> None:
    """Log a model's options and final validation metrics. A probe has no others."""
    options = {"method": metadata["method"], **metadata.get("options", {})}
    with suppress(NotImplementedError):  # Fabric's CSV logger stores none.
        logger.log_hyperparams(options | metadata.get("training", {}))
    logger.log_metrics(dict(_flatten_numbers(metadata["validation"], "validation")), 0)


def _flatten_numbers(value: object, *path: str) -> Iterator[tuple[str, float]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten_numbers(item, *path, str(key))
    elif isinstance(value, int | float):
        yield build_metric_name(*path), float(value)
