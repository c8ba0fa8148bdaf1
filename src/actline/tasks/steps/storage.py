"""A step model's directory: the model, its training recordings, and a classifier for clips."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from actline.encoders.dense_motion import APPEARANCE, STABILIZED_WIDTH
from actline.encoders.registry import get_encoder
from actline.errors import InputError
from actline.runtime.model_directory import ModelDirectory
from actline.tasks.steps.features import FEATURE_SETS, Samples, Vectorizer
from actline.tasks.steps.novelty import NoveltyDetector
from actline.tasks.steps.predict import PHASE_COUNT, StepModel
from actline.tasks.steps.train import FitOptions, MarkedSamples, fit_step_model
from actline.tasks.steps.validation import train_step_model
from actline.training.marks.mark import Mark
from actline.training.train_result import TrainResult

_VERSION = 2  # of the `steps` entry in model.json
_THUMBNAIL_STD = 46  # of `APPEARANCE`, which is pooled from frames with a deviation of 50


def load_step_model(directory: ModelDirectory) -> StepModel | None:
    """Return None if `directory` holds a model of another task."""
    if directory.task != "steps":
        return None
    with directory.parse_metadata("steps") as metadata:
        options, labels, encoder = (
            metadata["steps"],
            directory.get_labels(),
            load_encoder(directory),
        )
        if "version" not in options:  # The first version's features are gone, so it is refitted.
            recordings = load_recordings(directory)
            if encoder:  # Its weight was not stored, and validation chooses it again.
                return train_step_model(recordings, labels, encoder)[0]
            return fit_step_model(recordings, labels, None, FitOptions())
        model = StepModel(
            labels,
            encoder,
            float(options["time_scale"]),
            int(options["stride"]),
            float(options["calibration_slope"]),
            Vectorizer(options["feature_set"], directory.read_arrays("vectorizer.")),
            NoveltyDetector(directory.read_arrays("novelty.")),
            directory.read_arrays("steps."),
        )
        if len(model.arrays["priors"]) != PHASE_COUNT * len(labels) + 1:
            raise ValueError(f"its states do not match its {len(labels)} labels")
        if options["feature_set"] not in FEATURE_SETS or not (
            0 < model.time_scale < 9 and 0 < model.stride < 999
        ):
            raise ValueError("`feature_set`, `time_scale` or `stride` is out of range")
        return model


def load_encoder(directory: ModelDirectory) -> str | None:
    """The name of the encoder whose features join the motion features, if there is one."""
    with directory.parse_metadata("steps") as metadata:
        encoder: str | None = metadata["steps"]["encoder"]
        if _get_encoder_reference(encoder) != metadata["steps"]["encoder_weights"]:
            raise InputError(directory.path, f"was not taught with this release's {encoder}")
        return encoder


def _get_encoder_reference(encoder: str | None) -> object:
    return encoder and get_encoder(encoder).weights.reference


def load_recordings(directory: ModelDirectory) -> list[MarkedSamples]:
    """The features and marks of the training recordings."""
    with directory.parse_metadata("steps") as metadata:
        entries = metadata["steps"]["recordings"]
        if "version" in metadata["steps"]:
            arrays = directory.read_arrays("recordings.")
            samples = [arrays[str(index)] for index in range(len(entries))]
        else:
            arrays = directory.read_arrays("known.recordings.")
            samples = [_migrate_samples(arrays[entry["key"]]) for entry in entries]
            entries = list(map(_migrate_entry, entries))
        return [
            MarkedSamples(array, **entry | {"marks": [Mark("", *m) for m in entry["marks"]]})
            for array, entry in zip(samples, entries, strict=True)
        ]


def _migrate_entry(entry: Mapping[str, Any]) -> dict[str, Any]:
    video_id, milliseconds = entry["key"].split("-")
    position = {"video_id": video_id[:32], "start": int(milliseconds) / 1000}
    return {"marks": entry["marks"], "group": entry["group"], **position}


def _migrate_samples(samples: Samples) -> Samples:
    """The first version stored raw dense features, which are those of a static camera."""
    images = samples[:, APPEARANCE].astype(np.float32)
    images -= images.mean(1, keepdims=True)
    images *= _THUMBNAIL_STD / np.sqrt(images.var(1, keepdims=True) + 16)
    migrated = np.insert(samples, [APPEARANCE.stop] * (STABILIZED_WIDTH - APPEARANCE.stop), 0, 1)
    migrated[:, APPEARANCE] = images
    return migrated


def serialize_step_model(
    model: StepModel,
    recordings: Sequence[MarkedSamples],
    validation: Mapping[str, Any],
    classifier: TrainResult,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The contents of `model.json` and of `weights.safetensors`."""
    options = {
        "version": _VERSION,
        "feature_set": model.vectorizer.feature_set,
        "time_scale": model.time_scale,
        "stride": model.stride,
        "calibration_slope": model.calibration_slope,
        "encoder": model.encoder,
        "encoder_weights": _get_encoder_reference(model.encoder),
        "recordings": [
            {name: getattr(recording, name) for name in ("video_id", "start", "group", "cuts")}
            | {"marks": [mark[1:4] for mark in recording.marks]}
            for recording in recordings
        ],
    }
    metadata = {
        "task": "steps",
        "method": "kernel-ridge",
        "labels": list(model.labels),
        "origin": classifier.metadata["origin"],
        "licence": classifier.metadata["licence"],
        "validation": classifier.metadata["validation"] | {"timeline": validation},
        "clip_classifier": {"card": classifier.metadata, "prefix": "clip_classifier."},
        "steps": options,
    }
    parts = {
        "steps": model.arrays,
        "vectorizer": model.vectorizer.arrays,
        "novelty": model.novelty.arrays,
        "recordings": {str(index): r.samples for index, r in enumerate(recordings)},
        "clip_classifier": classifier.arrays,
    }
    arrays = {f"{prefix}.{name}": part[name] for prefix, part in parts.items() for name in part}
    return metadata, arrays
