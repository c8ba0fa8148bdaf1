"""Teaching from the reviewed segments, and relabelling the others."""

import os
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

import actline
from actline.errors import InputError, UsageError
from actline.exporters.people import get_person_timeline, list_all_segments
from actline.exporters.stored_result import StoredResult
from actline.model_results import TeachResult
from actline.pipeline.people_options import reads_crops
from actline.results import Segment, Timeline
from actline.review_app.background import BackgroundTask
from actline.review_app.document import Document
from actline.review_app.edits import NO_MODEL, keep_reviewed
from actline.review_app.people_edits import edit_segments
from actline.review_app.workspace import Workspace
from actline.runtime.model_directory import METADATA_NAME, ModelDirectory

MODEL_DIRECTORY, PEOPLE_MODEL_DIRECTORY = "review-model", "review-people-model"
_NO_MARKS_MESSAGE = "confirm or name a few segments first"


def teach_and_relabel(workspace: Workspace, task: BackgroundTask) -> dict[str, Any]:
    """Add the reviewed segments to the model that made the timelines, and apply the new model.

    The scene's segments and the people's teach separate models, since one reads whole pictures and
    the other crops.

    Returns:
        The last `model` directory, the number of videos that it `relabelled`, a `message` for the
        page, and the `errors` of the videos that were skipped.
    """
    open_count = len(workspace.documents)
    workspace.open_other_results()
    loaded, errors = workspace.load_timelines()
    timelines: dict[Document, Timeline] = {}
    for index, timeline in loaded.items():
        document = workspace.documents[index]
        try:
            timelines[document] = replace(timeline, path=str(document.open_video().path))
        except InputError as error:
            errors.append(str(error))
    results = [
        _teach_and_relabel(workspace, task, dict(timelines), open_count, for_people, errors)
        for for_people in (False, True)
        if any(
            s.reviewed and s.label
            for t in timelines.values()
            for s in _list_segments(t, for_people)
        )
    ]
    if not results:
        raise UsageError(". ".join([_NO_MARKS_MESSAGE, *errors[:1]]))
    message = " ".join(result["message"] for result in results)
    return results[-1] | {"message": message, "errors": list(dict.fromkeys(errors))}


def _teach_and_relabel(
    workspace: Workspace,
    task: BackgroundTask,
    timelines: dict[Document, Timeline],
    open_count: int,
    for_people: bool,
    errors: list[str],
) -> dict[str, Any]:
    """Teach one model. The videos that are skipped are appended to `errors`."""
    model = workspace.directory / (PEOPLE_MODEL_DIRECTORY if for_people else MODEL_DIRECTORY)
    base_models = {
        document: path
        for document, timeline in timelines.items()
        if (path := _find_base_model(document.result, timeline))
        and (reads_crops(path) == for_people or not path.exists())
    }
    # The page's own model derives from the others, so it conflicts with none.
    base_models = {d: p for d, p in base_models.items() if p != model.resolve()} or base_models
    base_model = _choose_base_model(base_models, timelines, workspace.documents[:open_count])
    for document in [d for d, path in base_models.items() if path != base_model]:
        errors.append(f"{document.result.file}: was made by another model; review it separately")
        del timelines[document]
    segments = {d: _list_segments(timeline, for_people) for d, timeline in timelines.items()}
    reviewed = [t for d, t in timelines.items() if any(s.reviewed for s in segments[d])]
    if not any(s.reviewed and s.label for group in segments.values() for s in group):
        raise UsageError(". ".join([_NO_MARKS_MESSAGE, *errors[:1]]))

    result, relabelled = _teach(reviewed, base_model, model, for_people), 0
    has_steps = ModelDirectory.open(model).task == "steps"
    unfinished = {d: t for d, t in timelines.items() if not all(s.reviewed for s in segments[d])}
    for number, (document, timeline) in enumerate(unfinished.items(), 1):
        task.step, task.progress = f"Relabelling video {number} of {len(unfinished)}", None
        options = get_analyze_options(timeline, reviewed, has_steps)
        if for_people:  # The stored tracks are relabelled, so that merges and splits stay.
            options |= {
                "people": timeline.people,
                "max_people": timeline.max_people or len(timeline.people or ()),
                "level": "repetition" if timeline.level == "repetition" else None,
            }
        merge = merge_people_prediction if for_people else merge_prediction
        try:
            predicted = actline.analyze(timeline.path, model=model, **options)
            # This applies to the current revision, because edits continue meanwhile.
            document.apply_edit(partial(merge, predicted=predicted, labels=result.examples))
        except InputError as error:
            errors.append(str(error))
        else:
            relabelled += 1
            workspace.schedule_export()
    videos = f"{'the people of ' * for_people}{relabelled} video{'s' * (relabelled != 1)}"
    message = f"Saved {model} and relabelled {videos}. "
    message += _describe_validation(result)
    return {"model": str(model), "relabelled": relabelled, "message": message}


def _list_segments(timeline: Timeline, for_people: bool) -> Sequence[Segment]:
    if not for_people:
        return timeline.segments
    return [segment for person in timeline.people or () for segment in person.segments]


def get_analyze_options(
    timeline: Timeline, reviewed: Iterable[Timeline], has_steps: bool
) -> dict[str, Any]:
    """The options with which `analyze` covers the same frames and region as `timeline`.

    A step model finds its own boundaries, unless the user reviewed whole shots. The reviewed
    segments of `timeline` decide that, or if it has none, those of all `reviewed` timelines.
    """
    first, last = timeline.segments[0], timeline.segments[-1]
    keeps_level = not has_steps or timeline.level in ("scene", "repetition")
    cut_count = sum(bool(segment.transition) for segment in timeline.segments)
    if timeline.level == "shot" and cut_count > 1:  # A single one may be a false detection.
        is_cut = _classify_boundaries([timeline]) or _classify_boundaries(reviewed)
        # A tie is decided by all the boundaries of the timeline.
        balance = 2 * sum(is_cut) - len(is_cut)
        keeps_level |= (balance or 2 * cut_count - len(timeline.segments)) > 0
    options = {
        "start": first.start,
        "end": last.end_frame < timeline.frames and last.end,
        "crop": timeline.crop,
        "level": keeps_level and timeline.level,
        "fps": os.path.isdir(timeline.path or "") and float(timeline.frame_rate),
    }
    return {name: value for name, value in options.items() if value}


def merge_prediction(current: Timeline, predicted: Timeline, labels: Collection[str]) -> Timeline:
    """Apply `predicted` to the segments of `current` that are not reviewed.

    A segment whose label is not among the new model's `labels` also stays, unless that model
    recognises at least half of it: "unknown" is no evidence against a label that it never learned.
    """
    frames = [predicted.segments[0].start_frame, *(s.end_frame for s in predicted.segments)]
    lengths = np.diff(frames) * [segment.label is not None for segment in predicted.segments]
    known_frames = np.append(0, lengths.cumsum())
    retained = set()
    for segment in current.segments:
        if segment.label and segment.label not in labels and not segment.reviewed:
            low, high = np.interp([segment.start_frame, segment.end_frame], frames, known_frames)
            if 2 * (high - low) < segment.end_frame - segment.start_frame:
                retained.add(segment.start_frame)

    def set_reviewed(timeline: Timeline, value: bool | None) -> Timeline:
        segments = (
            replace(s, reviewed=value) if s.start_frame in retained else s
            for s in timeline.segments
        )
        return replace(timeline, segments=tuple(segments))

    return set_reviewed(keep_reviewed(set_reviewed(current, True), predicted), None)


def merge_people_prediction(
    current: Timeline, predicted: Timeline, labels: Collection[str]
) -> Timeline:
    """Apply `merge_prediction` to each person whose track is still the predicted one."""
    predictions = {(person.id, person.keyframes): person for person in predicted.people or ()}
    for person in current.people or ():
        if prediction := predictions.get((person.id, person.keyframes)):
            view = get_person_timeline(predicted, prediction)
            merge = partial(merge_prediction, predicted=view, labels=labels)
            current = edit_segments(current, person.id, merge)
    # The scene's labels and tags still come from the previous model.
    names = [*(current.model or NO_MODEL).split(" and "), predicted.model]
    model = " and ".join(dict.fromkeys(name for name in names if name and name != NO_MODEL))
    return replace(current, model=model)


def _classify_boundaries(timelines: Iterable[Timeline]) -> list[bool]:
    """For each boundary of a reviewed segment, whether it is a transition between shots."""
    pairs = (pair for timeline in timelines for pair in pairwise(timeline.segments))
    return [bool(after.transition) for before, after in pairs if before.reviewed or after.reviewed]


def _find_base_model(result: StoredResult, timeline: Timeline) -> Path | None:
    """The taught model that made `timeline`, before any teaching from the page.

    A model that has been moved or deleted is returned too, so that it is not silently dropped.
    """
    metadata, directory = result.load_manifest().metadata, result.directory.resolve()
    recorded = [directory / path for path in metadata.get("model", ()) if path]
    # Up to version 0.3.2 only a path relative to the working directory was stored.
    parents = () if "model" in metadata else (Path(), *directory.parents)
    for path in (*recorded, *(parent / (timeline.model or NO_MODEL) for parent in parents)):
        if os.path.isfile(path / METADATA_NAME):
            return (
                path.resolve()
                if ModelDirectory.open(path).get_clip_classifier().is_taught
                else None
            )
    return next(iter(recorded), None)


def _choose_base_model(
    base_models: Mapping[Document, Path],
    timelines: Mapping[Document, Timeline],
    opened: Collection[Document],
) -> Path | None:
    """That of the most recently saved timeline, preferring those `opened` and reviewed."""

    def get_priority(document: Document) -> tuple[bool, bool, float]:
        is_reviewed = any(segment.reviewed for segment in list_all_segments(timelines[document]))
        return document in opened, is_reviewed, document.result.file.stat().st_mtime

    return base_models[max(base_models, key=get_priority)] if base_models else None


def _teach(
    timelines: Iterable[Timeline], base_model: Path | None, out: Path, people: bool
) -> TeachResult:
    """Teach from a snapshot of `timelines`, which has the current paths of their videos."""
    if base_model and not base_model.exists():
        raise InputError(
            base_model, "made these timelines and is missing; restore it, or run `actline teach`"
        )
    with tempfile.TemporaryDirectory() as directory:
        for index, timeline in enumerate(timelines):
            timeline.save(Path(directory, str(index), "timeline.json"))
        try:
            return actline.teach(
                directory, out=out, model=base_model, people=people, overwrite=True
            )
        except InputError as error:
            if not error.source.startswith(directory):
                raise
            raise InputError(out.parent, error.cause) from error


def _describe_validation(result: TeachResult) -> str:
    if result.frame_accuracy is not None:
        return f"Frame accuracy on held-out {result.held_out}: {result.frame_accuracy:.0%}."
    if result.accuracy is not None:
        return f"Leave-one-out accuracy on {result.count} examples: {result.accuracy:.0%}."
    return "There are too few reviewed segments to measure its accuracy."
