"""Measuring a recogniser, or cross-validating its training."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path

import numpy as np

from actline.encoders.text import normalize_label
from actline.errors import InputError, UsageError
from actline.exporters.figures import write_image
from actline.exporters.text import write_json_lines
from actline.files import PathLike
from actline.model_results import Evaluation
from actline.results import Recognition
from actline.runtime.model_directory import save_model
from actline.tasks.labels import Labels
from actline.tasks.recognizer.config import choose_recognizer_config
from actline.tasks.recognizer.predict import Model, Recognizer, open_model
from actline.training.class_labels import read_classes
from actline.training.context import TrainingContext
from actline.training.examples import Example, ExampleSet, list_labels
from actline.training.plots import draw_confusion
from actline.training.splits import assign_folds, iter_fold_splits

log = logging.getLogger("actline")

_MAX_MISTAKES = 10
_Predictions = list[tuple[Example, Recognition]]


def evaluate_recognizer(
    context: TrainingContext,
    path: PathLike,
    out: Path | None,
    picture: Path | None,
    *,
    model: Model | None = None,
    labels: Labels | None = None,
    views: str | None = None,
    videos: PathLike | None = None,
    folds: int | str | None = None,
    method: str | None = None,
    init: PathLike | None = None,
    **options: object,
) -> Evaluation:
    """The recogniser's part of `actline.evaluate`, which describes the parameters."""
    if folds is None and (method or init or options):
        raise UsageError("without folds nothing is trained, so training options do not apply")
    data = read_classes(path, videos, context.prepare_examples)
    device = (
        ("auto", None)
        if isinstance(model, Recognizer)
        else (context.device.name, context.device.precision)
    )
    if folds is None:
        examples, recognizer = data.for_evaluation(), open_model(model, labels, views, *device)
        if labels is None and not isinstance(model, Recognizer) and recognizer.is_zero_shot:
            recognizer = open_model(model, list_labels(examples), views, *device)
        _check_labels(recognizer, data.path, examples)
        predictions = _predict_examples(context, data.path, examples, recognizer)
        return _compute_evaluation(predictions, out, picture)

    from actline.tasks.recognizer.train import RecognizerTrainer, read_grouped

    method, predictions = method or "auto", []
    config = choose_recognizer_config(method, data.are_stills, options, context.device)
    (examples, *_), groups, _ = read_grouped(
        context, ExampleSet(data.path, data.subset(None, "train", "val")), config
    )
    assigned = assign_folds(
        groups, [e.fold for e in examples], folds, config.seed, [e.label for e in examples]
    )
    for fold, (training, test_rows) in enumerate(iter_fold_splits(assigned), 1):
        training_set = ExampleSet(
            data.path, [replace(examples[row], subset=None) for row in training]
        )
        result = RecognizerTrainer(context, training_set, method, init, options).run()
        directory = context.scratch / f"fold-{fold}"
        save_model(directory, {"task": "recognizer", **result.metadata}, result.arrays)
        predictions += _predict_examples(
            context,
            data.path,
            [examples[row] for row in test_rows],
            open_model(directory, labels, views, *device),
        )
    return _compute_evaluation(predictions, out, picture)


def _check_labels(recognizer: Recognizer, source: Path, examples: Sequence[Example]) -> None:
    known, data_labels = set(map(normalize_label, recognizer.labels)), list_labels(examples)
    missing = [label for label in data_labels if normalize_label(label) not in known]
    if len(missing) == len(data_labels):
        raise InputError(
            source, f"none of its classes, such as {missing[0]!r}, is among the labels"
        )
    if missing:
        log.warning(f"Not among the labels, so always wrong: {', '.join(missing[:10])}.")


def _predict_examples(
    context: TrainingContext, source: Path, examples: Sequence[Example], recognizer: Recognizer
) -> _Predictions:
    def predict(example: Example) -> tuple[Example, Recognition]:
        recognition = recognizer.recognize(video := example.open(), 5, context.cache)
        video.require_intact()
        return example, replace(recognition, source=example.name)

    return context.read_all(source, examples, predict)


def _compute_evaluation(
    predictions: _Predictions, out: Path | None, picture: Path | None
) -> Evaluation:
    from sklearn.metrics import confusion_matrix

    classes = list_labels(example for example, _ in predictions)
    targets = [example.label for example, _ in predictions]
    spelling = {normalize_label(label): label for label in classes}
    ranked = [
        [spelling.get(normalize_label(a.label), a.label) for a in r.actions] for _, r in predictions
    ]
    top_labels = [labels[0] for labels in ranked]
    columns = list(dict.fromkeys(classes + top_labels))
    counts = confusion_matrix(targets, top_labels, labels=columns)[: len(classes)]
    per_class = counts.diagonal() / counts.sum(1)
    mistakes = [
        {"source": example.name, "truth": example.label} | recognition.actions[0].to_dict()
        for (example, recognition), label in zip(predictions, top_labels, strict=True)
        if label != example.label
    ]
    mistakes.sort(key=itemgetter("probability"), reverse=True)
    write_json_lines(out, (r.to_dict() | {"truth": e.label} for e, r in predictions))
    if picture:
        write_image(picture, draw_confusion(counts, classes, columns))
    return Evaluation(
        "recognizer",
        len(predictions),
        top1=round(1 - len(mistakes) / len(predictions), 4),
        top5=round(float(np.mean(list(map(list.__contains__, ranked, targets, strict=True)))), 4),
        mean_per_class=round(float(per_class.mean()), 4),
        known=round(float(np.mean([recognition.known for _, recognition in predictions])), 4),
        per_class=dict(zip(classes, per_class.round(4).tolist(), strict=True)),
        mistakes=tuple(mistakes[:_MAX_MISTAKES]),
    )
