"""Making a recogniser from a few clips, or from marked recordings."""

from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from actline.encoders.registry import get_encoder, get_encoder_for_device
from actline.errors import InputError, UsageError
from actline.files import PathLike, to_path
from actline.model_results import TeachResult
from actline.pipeline.people_options import open_person_finder, reads_crops
from actline.runtime.model_directory import (
    METADATA_NAME,
    ModelDirectory,
    check_destination,
    save_model,
)
from actline.tasks.matcher.config import get_default_matcher_name
from actline.tasks.matcher.teach import select_matcher, teach_classes
from actline.training.class_labels import list_subdirectories, read_classes
from actline.training.context import TrainingContext
from actline.training.examples import Example, ExampleSet
from actline.training.marks.mark import MarkOptions
from actline.training.marks.read import MarkData, read_marks
from actline.training.tables import TimeRange
from actline.video.inputs import find_media

# A step model's clip classifier costs an encoder pass for each clip, which dominates teaching time.
_CLIP_BUDGET, _MIN_CLIPS_PER_LABEL, _MAX_CLIPS_PER_LABEL = 40, 2, 10


def teach(
    data: PathLike,
    *,
    out: PathLike,
    model: PathLike | None = None,
    add: bool = False,
    encoder: str | None = None,
    videos: PathLike | None = None,
    tier: str | None = None,
    fps: float | None = None,
    people: bool = False,
    detector: PathLike | None = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str | None = None,
    cache: bool = True,
) -> TeachResult:
    """Make a model from a few clips or stills of each action, or from marked recordings.

    Args:
        data: A directory for each class, one class's directory, a table, an annotation tool's
            file, or reviewed results.
        out: The model directory to write.
        model: A matcher, or a taught model to add to.
        add: Whether to add to the model at `out` itself.
        encoder: A pretrained encoder's name. For clips, leave-one-out may join it with the default
            encoder; for marks, it joins the motion features.
        videos: The directory that holds the videos, or the one video that is marked.
        tier: The ELAN tier, BORIS subject or VIA attribute to read, or "all".
        fps: The rate at which the marks count frames.
        people: Whether to learn from a person's crop: the one whom the data names, or else the
            largest. The model then reads people's crops wherever it is used.
        detector: With `people`, a detection checkpoint's Hugging Face id or directory.
        overwrite: Whether existing files may be replaced.
        device: "auto", "cpu", "cuda", "cuda:N", "mps" or "torch-cpu".
        precision: "int8", "bfloat16" or "float32"; by default the device's fastest.
        cache: Whether to reuse and keep features.

    Returns:
        The number of examples of each class, and the metrics on held-out examples.
    """
    if add and model is not None:
        raise UsageError("`add` extends the model at `out`, so give `add` or `model`, not both")
    path, out = to_path(data, "data"), to_path(out, "out")
    extended = ModelDirectory.open(model or out) if add or model else None
    if (
        people
        and extended
        and extended.get_clip_classifier().is_taught
        and not reads_crops(extended)
    ):
        raise UsageError(f"{extended.path} was taught on whole pictures; teach a new model")
    people = people or reads_crops(extended)
    if marks := read_marks(path, MarkOptions(videos, tier, fps, people)):
        marks = MarkData(path, marks.select_subsets(None, "train") or marks.recordings)
    elif tier or fps:
        raise UsageError(f"`tier` and `fps` apply to marks, and {path} has none")
    dataset = _build_clip_examples(marks) if marks else _read_clips(path, videos)
    base_model = extended or ModelDirectory.open(
        get_default_matcher_name(all(e.is_still for e in dataset.examples))
    )
    classifier = base_model.get_clip_classifier()
    in_place = classifier.is_taught and base_model.path.resolve() == out.resolve()
    if add and not in_place:
        raise InputError(out, "was not made by `teach`, so no examples can be added to it")
    if (out / METADATA_NAME).exists() and not (in_place or overwrite):
        raise InputError(out, "already exists; pass --add to add to it, or --overwrite")
    check_destination(out, overwrite or in_place)
    if base_model.task == "steps" and not marks:
        raise InputError(base_model.path, "was taught from marks, so only marks can be added to it")
    with TrainingContext.open(device, cache, precision) as context:
        if finder := open_person_finder(people, detector, context.device, cache):
            from actline.pipeline.person_examples import crop_examples, crop_marks

            if marks:
                dataset = _build_clip_examples(marks := crop_marks(context, finder, marks))
            else:
                dataset = ExampleSet(path, crop_examples(context, finder, dataset.examples))
        # One mark in each video shows no boundary, so such marks are taught as clips.
        has_order = marks and any(len(recording.marks) > 1 for recording in marks.recordings)
        has_steps = base_model.task == "steps" or (has_order and not base_model.is_taught)
        if encoder and not classifier.is_taught:
            encoder = get_encoder_for_device(encoder, context.device).name
        extra_encoder = None
        if encoder and not has_steps:
            is_user_model = bool(add or model)
            classifier, extra_encoder = select_matcher(
                get_encoder(encoder), classifier, is_user_model
            )
        examples = _subsample_examples(dataset) if has_steps else dataset
        result = teach_classes(context, examples, classifier, extra_encoder)
        metadata, arrays = result.metadata, dict(result.arrays)
        labels, metrics = metadata["labels"], metadata["validation"]["leave_one_out"]
        counts = dict(zip(labels, np.bincount(arrays["known.classes"]).tolist(), strict=True))
        if marks and has_steps:
            from actline.tasks.steps.storage import serialize_step_model
            from actline.tasks.steps.teach import teach_steps

            step_model, recordings, timeline_metrics = teach_steps(
                context, marks, labels, base_model, encoder
            )
            metadata, arrays = serialize_step_model(
                step_model, recordings, timeline_metrics, result
            )
            mark_counts = Counter(mark.label for r in recordings for mark in r.marks)
            counts = {label: mark_counts[label] for label in labels}
            metrics = {
                "accuracy": timeline_metrics.get("frame_accuracy"),
                "count": sum(counts.values()),
                "confusions": [],
                **timeline_metrics,
            }
        save_model(out, metadata | ({"people": True} if people else {}), arrays)
    return TeachResult(str(out), counts, **metrics, skipped=tuple(dict.fromkeys(context.skipped)))


def _read_clips(path: Path, videos: PathLike | None) -> ExampleSet:
    if path.is_dir() and not list_subdirectories(path) and (media := find_media(path)):
        return ExampleSet(path, [Example(str(file), file, path.resolve().name) for file in media])
    data = read_classes(path, videos)
    return ExampleSet(path, data.subset(None, "train") or data.examples)


def _build_clip_examples(marks: MarkData) -> ExampleSet:
    examples = [
        replace(
            r.example,
            name=f"{r.example.name} [{m.start:g}-{m.end:g}]",
            label=m.label,
            part=TimeRange(m.start, m.end),
            may_overrun=True,
        )
        for r in marks.recordings
        for m in r.steps
    ]
    if not examples:
        raise InputError(marks.path, "has no mark with a label")
    return ExampleSet(marks.path, examples)


def _subsample_examples(data: ExampleSet) -> ExampleSet:
    """Evenly spaced clips of each label, within `_CLIP_BUDGET`."""
    by_label, selected = defaultdict(list), []
    for example in data.examples:
        by_label[example.label].append(example)
    limit = np.clip(_CLIP_BUDGET // len(by_label), _MIN_CLIPS_PER_LABEL, _MAX_CLIPS_PER_LABEL)
    for examples in by_label.values():
        examples = [example for example in examples if example.media] or examples
        indices = np.linspace(0, len(examples) - 1, min(limit, len(examples))).round()
        selected += [examples[int(index)] for index in indices]
    return replace(data, examples=selected)
