"""Measuring `analyze` against marks."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from actline.config import check_names
from actline.encoders.registry import resolve_encoder_name
from actline.encoders.text import normalize_label
from actline.errors import InputError
from actline.exporters.figures import MAX_ROWS, write_image
from actline.exporters.text import write_json_lines
from actline.files import PathLike
from actline.model_results import Evaluation
from actline.parallel import get_input_worker_count
from actline.pipeline.analyze import AnalyzeJob
from actline.pipeline.people_options import open_person_finder
from actline.tasks.labels import Labels
from actline.tasks.recognizer.predict import Model, Recognizer
from actline.tasks.steps.metrics import TimelineCounts, compare_timelines, compute_label_metrics
from actline.training.context import TrainingContext
from actline.training.marks.mark import Mark, MarkOptions
from actline.training.marks.read import MarkData, Recording, read_marks
from actline.training.plots import draw_timelines

if TYPE_CHECKING:
    from actline.pipeline.person_examples import TrackCrops


def evaluate_timeline(
    context: TrainingContext,
    path: Path,
    out: Path | None,
    picture: Path | None,
    *,
    model: Model | None = None,
    labels: Labels | None = None,
    people: bool = False,
    detector: PathLike | None = None,
    **options: Any,
) -> Evaluation:
    """The timeline's part of `actline.evaluate`, which describes the parameters."""
    check_names(options, ("videos", "tier", "fps"), " for a timeline")
    finder = open_person_finder(people, detector, context.device, context.cache, model)
    if not (data := read_marks(path, MarkOptions(**options, people=bool(finder)))):
        raise InputError(path, "holds no marks; give a table with path, start, end and label")
    recordings = data.select_subsets("test") or data.select_subsets("val") or data.recordings
    if finder:
        from actline.pipeline.person_examples import crop_marks

        recordings = crop_marks(context, finder, MarkData(path, recordings)).recordings
    spellings = {normalize_label(mark.label): mark.label for r in recordings for mark in r.steps}
    if labels is None and (model is None or resolve_encoder_name(model)):
        labels = list(spellings.values())
    device: dict[str, Any] = {"device": context.device.name, "precision": context.device.precision}
    job = AnalyzeJob(
        model=model,
        labels=labels,
        people=() if finder else False,  # The marks' tracks are passed to it below.
        cache=context.cache,
        **({} if isinstance(model, Recognizer) else device),
    )

    analyze_tracks = lru_cache(get_input_worker_count())(
        lambda example, tracks: job.analyze_tracks(example.open(), tracks)
    )

    def predict(recording: Recording) -> tuple[str, list[Mark], list[Mark]]:
        example = replace(recording.example, person=None, group=None, subset=None)
        video, person = example.open(), cast("TrackCrops | None", recording.example.person)
        name = f"{video.name}, person {person.id}" if person else video.name
        if person:
            segments = analyze_tracks(example, tuple(person.tracks))[person.track].segments
        else:
            segments = job.process(video).segments
        video.require_intact()
        predictions = [
            Mark("", s.start, s.end, spellings.get(normalize_label(s.label), s.label))
            for s in segments
            if s.label
        ]
        return name, predictions, recording.marks

    rows = context.read_all(path, recordings, predict)
    timelines = [row[1:] for row in rows]
    counts = [compare_timelines(*timeline) for timeline in timelines]
    lines = (
        {"source": name, "segments": [mark[1:4] for mark in predictions], **count.get_metrics()}
        for (name, predictions, _), count in zip(rows, counts, strict=True)
    )
    write_json_lines(out, lines)
    if picture:
        write_image(picture, draw_timelines(rows[:MAX_ROWS]))
    metrics = TimelineCounts.sum_counts(counts).get_metrics()
    return Evaluation("timeline", len(rows), labels=compute_label_metrics(timelines), **metrics)
