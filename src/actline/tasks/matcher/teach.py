"""Building a recogniser from a few examples: the cues' gains, and a threshold for each class."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from actline.encoders.sampling import CENTRE
from actline.encoders.spec import EncoderSpec
from actline.errors import InputError, UsageError
from actline.models.feature_groups import Floats, l2_normalize
from actline.runtime.cache import Arrays
from actline.runtime.model_directory import ModelDirectory
from actline.runtime.spec import Graph
from actline.tasks.matcher.config import MatcherConfig, get_default_matcher_name
from actline.tasks.matcher.predict import EmbeddedSupport, Matcher, SupportFeatures
from actline.tasks.matcher.prototypes import compute_held_out_logits, fit_prototypes, select_scales
from actline.tasks.prediction import sum_by_class
from actline.training.context import TrainingContext
from actline.training.examples import ExampleSet, list_labels, read_features
from actline.training.grouping import find_duplicates
from actline.training.splits import Rows
from actline.training.tables import normalize_name
from actline.training.train_result import TrainResult
from actline.video.inputs import get_natural_sort_key

log = logging.getLogger("actline")

_MAX_EXAMPLES = 2000
_MAX_HELD_OUT = 400
_MAX_CONFUSIONS = 10
_INHERITED_KEYS = "options", "encoder", "extra_encoder", "extra_encoders", "licence", "origin"


def select_matcher(
    encoder: EncoderSpec, directory: ModelDirectory, is_user_model: bool
) -> tuple[ModelDirectory, EncoderSpec | None]:
    """The matcher for `teach --encoder`, and `encoder` if it must be added as a second one."""
    if MatcherConfig.from_directory(directory).encoder == encoder:
        return directory, None
    if encoder.weights.reference in directory.metadata.get("extra_encoders", ()):
        return directory, None
    if is_user_model:
        raise UsageError(f"{directory.path} does not read {encoder.name}")
    for built_in in (
        ModelDirectory.open(get_default_matcher_name(stills)) for stills in (False, True)
    ):
        if MatcherConfig.from_directory(built_in).encoder == encoder:
            return built_in, None
    return directory, encoder


def teach_classes(
    context: TrainingContext,
    data: ExampleSet,
    directory: ModelDirectory,
    extra_encoder: EncoderSpec | None = None,
) -> TrainResult:
    """Combine the matcher in `directory`, any examples that it has, and those of `data`.

    With a second encoder, leave-one-out selects either encoder or their union.
    """
    matcher = Matcher(directory, context.device)
    head = matcher.load_head()
    metadata = {
        key: directory.metadata[key] for key in _INHERITED_KEYS if key in directory.metadata
    }
    if head:
        names = [directory.get_labels()[index] for index in head.examples.classes]
        extra_encoder = head.extra_encoder
    else:
        names = []
        metadata["origin"] = f"taught from examples, with a matcher {metadata['origin']}"
        if extra_encoder:
            weights = extra_encoder.weights
            metadata |= {"extra_encoder": extra_encoder.name, "extra_encoders": [weights.reference]}
            metadata["origin"] += f", and {weights.repository}"
            metadata["licence"] += f"; {weights.repository} is {weights.licence}"
    if len(names) + len(data.examples) > _MAX_EXAMPLES:
        raise InputError(
            data.path,
            f"would make more than {_MAX_EXAMPLES:,} examples; use `actline train recognizer`",
        )
    extractor = matcher.build_extractor(extra_encoder) if extra_encoder else matcher.extractor
    views = (CENTRE,) if extra_encoder else matcher.config.views
    usable, clips, frames, durations, by_encoder = read_features(context, data, extractor, views)
    if missing := set(list_labels(data.examples)) - set(list_labels(usable)) - set(names):
        raise InputError(data.path, f"has no usable example of {min(missing)!r}")
    spelling = {normalize_name(name): name for name in names}
    names += [spelling.get(normalize_name(example.label), example.label) for example in usable]
    arrays: dict[str, np.ndarray] = {"clips": clips, "frames": frames}
    if extra_encoder:
        arrays["extra_clips"] = by_encoder[extra_encoder.name]
    if head:
        arrays = {key: np.concatenate([head.arrays[key], new]) for key, new in arrays.items()}
    rows = _find_distinct_rows(names, arrays["frames"])
    labels = sorted(set(names), key=lambda label: (get_natural_sort_key(label), label))
    arrays = {key: array[rows] for key, array in arrays.items()}
    arrays["classes"] = np.array([labels.index(names[row]) for row in rows])
    examples = SupportFeatures(arrays["clips"], arrays["frames"], arrays["classes"])
    fitted, metrics = _fit_leave_one_out(matcher, examples, arrays.get("extra_clips"), labels)
    arrays.update(fitted, floors=_compute_thresholds(matcher, examples))
    metadata |= {
        "task": "recognizer",
        "method": "trx",
        "labels": labels,
        "validation": {"leave_one_out": metrics},
        "longest_example": round(max(*durations, directory.metadata.get("longest_example", 0)), 3),
    }
    if extra_encoder:
        is_used = arrays["gains"].any(), arrays["extra_weight"].any()
        selected = list(compress(extractor.inputs, is_used))
        metadata["validation"]["selected"] = {"encoders": selected}
        log.info(f"Leave-one-out selected {' and '.join(selected)}.")
    return TrainResult(metadata, matcher.weights | {f"known.{key}": a for key, a in arrays.items()})


def _find_distinct_rows(names: list[str], frames: Floats) -> list[int]:
    """Drop duplicates within a class, which would inflate the leave-one-out accuracy."""
    duplicates = set()
    for rows in find_duplicates(frames, 0.9995):
        first = {names[row]: row for row in reversed(rows)}
        duplicates |= set(rows) - set(first.values())
        if len(first) > 1:
            log.warning(f"One example is in several classes: {', '.join(sorted(first))}.")
    return [row for row in range(len(names)) if row not in duplicates]


def _fit_leave_one_out(
    matcher: Matcher, examples: SupportFeatures, extra_clips: Floats | None, labels: Sequence[str]
) -> tuple[Arrays, dict[str, Any]]:
    """The cues' gains with any prototypes, and the leave-one-out metrics."""
    rows = np.sort(np.random.default_rng(0).permutation(len(examples.classes))[:_MAX_HELD_OUT])
    targets = examples.classes[rows]
    cue_logits = EmbeddedSupport(matcher, examples).compare(
        examples.clips[rows], examples.frames[rows], rows
    )
    mask = (np.bincount(examples.classes)[targets] > 1) & (len(labels) > 1)
    one_hot = (targets[:, None] == np.arange(len(labels))).astype(np.float32)
    (gains,) = matcher.engine.run(Graph.WEIGH, cue_logits, one_hot, mask.astype(np.float32))
    arrays, logits, targets = {"gains": gains}, (cue_logits @ gains)[mask], targets[mask]
    if extra_clips is not None:
        extra_logits = compute_held_out_logits(extra_clips, examples.classes, rows[mask])
        scale, extra_scale = select_scales(logits, extra_logits, targets)
        weight, bias = fit_prototypes(extra_clips, examples.classes, extra_scale)
        arrays = {"gains": scale * gains, "extra_weight": weight, "extra_bias": bias}
        logits = scale * logits + extra_scale * extra_logits
    return arrays, _compute_metrics(logits.argmax(1), targets, labels)


def _compute_metrics(predictions: Rows, targets: Rows, labels: Sequence[str]) -> dict[str, Any]:
    errors = Counter(pair for pair in zip(targets, predictions, strict=True) if pair[0] != pair[1])
    return {
        "accuracy": round(float(np.mean(predictions == targets)), 4) if len(targets) else None,
        "count": len(targets),
        "confusions": [
            {"truth": labels[target], "label": labels[prediction], "count": count}
            for (target, prediction), count in errors.most_common(_MAX_CONFUSIONS)
        ],
    }


def _compute_thresholds(matcher: Matcher, examples: SupportFeatures) -> Floats:
    """For each class, the cosine to its centroid below which a clip is not of that class.

    docs/benchmarks.md says how the constants were chosen.
    """
    appearances, _ = matcher.describe(examples.clips, examples.frames)
    classes, sizes = examples.classes, np.bincount(examples.classes)
    other_centroids = l2_normalize(sum_by_class(appearances, classes)[classes] - appearances, 1e-3)
    mean_cosines = np.bincount(classes, (appearances * other_centroids).sum(1)) / sizes
    # A centroid of more examples has a higher cosine to every clip.
    baseline = matcher.config.class_threshold - 0.19 / sizes**0.5
    return np.asarray(np.maximum(baseline, 0.6 * mean_cosines), np.float32)
