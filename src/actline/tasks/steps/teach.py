"""Reading marked recordings, and training a step model on them and on any earlier ones."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from actline.encoders.registry import get_encoder
from actline.errors import InputError, UsageError
from actline.runtime.cache import hash_key
from actline.runtime.model_directory import ModelDirectory
from actline.tasks.steps.cuts import detect_cuts, get_sample_index
from actline.tasks.steps.features import read_samples
from actline.tasks.steps.predict import StepModel
from actline.tasks.steps.storage import load_encoder, load_recordings
from actline.tasks.steps.train import MarkedSamples
from actline.tasks.steps.validation import has_steps, train_step_model
from actline.training.context import TrainingContext
from actline.training.marks.mark import IGNORED, NONE, Mark
from actline.training.marks.read import MarkData, Recording
from actline.training.tables import normalize_name

log = logging.getLogger("actline")
_MAX_MARKED_HOURS, _MAX_LABELS = 20, 200
_CONTEXT_SECONDS = 30  # read on each side of the marks


class TaughtSteps(NamedTuple):
    model: StepModel
    recordings: list[MarkedSamples]
    metrics: dict[str, Any]  # on held-out marks; empty if there are too few


def teach_steps(
    context: TrainingContext,
    data: MarkData,
    labels: Sequence[str],
    base_model: ModelDirectory,
    encoder: str | None,
) -> TaughtSteps:
    """Learn the steps in `labels` from `data`, and from `base_model` if that is a step model."""
    if len(labels) > _MAX_LABELS:
        raise InputError(data.path, f"has more than the limit of {_MAX_LABELS} labels")
    seconds = sum(max(m.end for m in r.marks) - r.marks[0].start for r in data.recordings)
    if seconds > 3600 * _MAX_MARKED_HOURS:
        raise InputError(data.path, f"marks more than the limit of {_MAX_MARKED_HOURS} hours")
    stored, encoder = [], encoder and get_encoder(encoder).name
    if base_model.task == "steps":  # Its videos may be gone, so its encoder cannot change.
        if encoder and encoder != load_encoder(base_model):
            raise UsageError(f"{base_model.path} was taught without {encoder}; teach a new model")
        stored, encoder = load_recordings(base_model), load_encoder(base_model)
    added = context.read_all(
        data.path, data.recordings, lambda r: read_recording(context, r, labels, encoder)
    )
    recordings = [*_remove_replaced_marks(stored, added), *added]
    if not any(map(has_steps, recordings)):
        raise InputError(data.path, "has no labelled mark in a readable video")
    model, counts = train_step_model(recordings, labels, encoder)
    if counts is None:
        log.warning("There are too few marks to validate the model; mark a few more.")
        return TaughtSteps(model, recordings, {})
    held_out = "recordings" if len(recordings) > 1 else "parts of the one recording"
    return TaughtSteps(model, recordings, counts.get_metrics() | {"held_out": held_out})


def read_recording(
    context: TrainingContext, recording: Recording, labels: Sequence[str], encoder: str | None
) -> MarkedSamples:
    """Read the marked part of `recording`. Marks with other labels than `labels` are ignored."""
    video, person = recording.example.open(for_motion=True), recording.example.person
    start = max(recording.marks[0].start - _CONTEXT_SECONDS, video.start)
    end = min(max(mark.end for mark in recording.marks) + _CONTEXT_SECONDS, video.end)
    clip = video.get_subclip(video.get_frame_range(start, end))
    spec = get_encoder(encoder) if encoder else None
    samples = read_samples(clip, spec, context.device, context.cache)
    cuts = detect_cuts(clip, samples, context.device, context.cache)
    clip.require_intact()
    with open(recording.example.name, "rb") as file:
        file_id = hash_key((video.frame_count, file.read(2**16)))
    is_cropped = video.region[2:] != (video.display.width, video.display.height)
    video_id = hash_key((file_id, video.region[:])) if is_cropped else file_id
    spellings = {normalize_name(label): label for label in (*labels, NONE, IGNORED)}
    marks = [
        Mark(
            "", start - clip.start, end - clip.start, spellings.get(normalize_name(label), IGNORED)
        )
        for start, end, label in (mark[1:4] for mark in recording.marks)
    ]
    return MarkedSamples(
        samples,
        marks,
        cuts=[get_sample_index(clip, cut.time) for cut in cuts],
        group=hash_key(recording.example.group or file_id),
        video_id=hash_key((file_id, "person", person.id)) if person else video_id,
        start=clip.start,
    )


def _remove_replaced_marks(
    stored: Sequence[MarkedSamples], added: Sequence[MarkedSamples]
) -> list[MarkedSamples]:
    """`stored` without the marks whose middle an added mark of the same video covers."""

    def is_replaced(recording: MarkedSamples, mark: Mark) -> bool:
        middle = recording.start + (mark.start + mark.end) / 2
        return any(
            new_mark.start <= middle - other.start < new_mark.end
            for other in added
            if other.video_id == recording.video_id
            for new_mark in other.marks
        )

    remaining = (replace(r, marks=[m for m in r.marks if not is_replaced(r, m)]) for r in stored)
    return [recording for recording in remaining if recording.marks]
