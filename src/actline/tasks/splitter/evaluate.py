"""Evaluation and cross-validation of a splitter."""

import logging
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from actline.config import check_names
from actline.errors import UsageError
from actline.exporters.text import write_json_lines
from actline.files import PathLike
from actline.model_results import Evaluation
from actline.results import Level
from actline.runtime.model_directory import ModelDirectory
from actline.tasks.splitter.annotations import BoundaryData, read_boundaries, resolve_level
from actline.tasks.splitter.config import DEFAULT_METHOD, SplitterTrainConfig, read_splitter_config
from actline.tasks.splitter.data import LabelledSequence, SequenceReader
from actline.tasks.splitter.detector import load_splitter
from actline.tasks.splitter.predict import Splitter
from actline.tasks.splitter.validation import BoundaryMetric, SplitterOutput
from actline.training.context import TrainingContext
from actline.training.splits import assign_folds, iter_fold_splits

log = logging.getLogger("actline")

_INFERENCE_OPTIONS = {"tolerance", "blend", "threshold"}


def evaluate_splitter(
    context: TrainingContext,
    path: PathLike,
    out: Path | None,
    *,
    model: PathLike | None = None,
    level: Level | None = None,
    folds: int | str | None = None,
    method: str = DEFAULT_METHOD,
    init: PathLike | None = None,
    **options: object,
) -> Evaluation:
    """Evaluate a splitter. See `actline.evaluate` for the parameters."""
    check_names(options, SplitterTrainConfig.get_field_names(), " for a splitter")
    data = read_boundaries(path)
    if folds is not None:
        from actline.tasks.splitter.stages import build_splitter
        from actline.tasks.splitter.train import (
            add_event_timing,
            fit_splitter,
            open_initial_model,
            resolve_config,
            split_sequences,
        )

        level, outputs = resolve_level(data, level), []
        initial = open_initial_model([level], method, init, options)
        config = resolve_config(
            level, method, initial, add_event_timing(data, level, method, options)
        )
        sequences = SequenceReader(level, config, context).read_all(data)
        groups = [s.item.group for s in sequences]
        fold_ids = assign_folds(groups, [s.item.fold for s in sequences], folds, config.seed)
        for train_rows, test_rows in iter_fold_splits(fold_ids):
            level_data = split_sequences(data, level, config, (sequences[i] for i in train_rows))
            network, _ = fit_splitter(context, [level_data], initial)
            splitter = build_splitter(network, level, context)
            outputs += _predict(splitter, (sequences[i] for i in test_rows))
    elif init or method != DEFAULT_METHOD or options.keys() - _INFERENCE_OPTIONS:
        raise UsageError("options other than `tolerance`, `blend` and `threshold` require `folds`")
    else:
        if model is not None:
            levels = read_splitter_config(directory := ModelDirectory.open(model))[1]
            level = level or (data.level if data.level in levels else next(iter(levels)))
            with directory.parse_metadata("splitter") as metadata:
                if training := metadata.get("training", {}).get(level):
                    options = {"tolerance": training["tolerance"]} | options
        level = resolve_level(data, level)
        detector = load_splitter(model, level=level, device=context.device.name)
        config = SplitterTrainConfig(**asdict(detector.splitter.config)).override(options)
        reader = SequenceReader(level, config, context, detector.shots)
        sequences = reader.read_all(_select_subset(data))
        outputs = _predict(replace(detector.splitter, config=config), sequences)
    write_json_lines(out, map(_to_record, outputs))
    metric = BoundaryMetric(level, config.tolerance, data.benchmark)
    metrics: dict[str, Any] = metric.compute_metrics(outputs)
    return Evaluation("splitter", len(outputs), level=level, **metrics)


def _select_subset(data: BoundaryData) -> BoundaryData:
    """Keep only the `test` subset, or else the `val` subset, if the data set has one."""
    for subset in ("test", "val"):
        if items := [item for item in data.items if item.subset == subset]:
            log.info(f"Using the {len(items)} videos of the {subset} subset.")
            return replace(data, items=items)
    return data


def _predict(splitter: Splitter, sequences: Iterable[LabelledSequence]) -> list[SplitterOutput]:
    return [
        SplitterOutput.from_evidence(
            s, splitter.level, splitter.config, splitter.compute_evidence(s.samples.iter_batches())
        )
        for s in sequences
    ]


def _to_record(output: SplitterOutput) -> dict[str, object]:
    sequence = output.sequence
    return {
        "source": sequence.item.name,
        "unit": "shots" if output.level == "scene" else "seconds",
        "boundaries": [boundary._asdict() for boundary in output.get_boundaries()],
        "truth": sequence.raters[sequence.item.trusted_rater],
    }
