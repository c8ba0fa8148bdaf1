"""Measuring people's tracks, and their labels, against a table of boxes."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from actline.config import check_names
from actline.encoders.registry import resolve_encoder_name
from actline.encoders.text import normalize_label
from actline.errors import UsageError
from actline.exporters.text import write_json_lines
from actline.files import PathLike
from actline.model_results import Evaluation
from actline.pipeline.analyze import AnalyzeJob
from actline.pipeline.people import PersonFinder, build_person, build_track_segment
from actline.results import Person
from actline.tasks.labels import Labels
from actline.tasks.recognizer.predict import Model, Recognizer
from actline.tasks.tracker.metrics import BoxTable, TrackingCounts, compare_tracks, pool_metrics
from actline.training.context import TrainingContext
from actline.training.examples import Example
from actline.training.marks.boxes import read_box_tracks
from actline.training.marks.mark import MarkOptions
from actline.training.marks.videos import VideoFinder
from actline.training.subjects import Box
from actline.training.tables import TableRow, wrap_label_errors
from actline.video.source import VideoSource

log = logging.getLogger("actline")
_IGNORED_NAME = "ignored.csv"


class _BoxRow(NamedTuple):
    frame: int
    track_id: int
    box: Box
    source: TableRow


class AnnotatedVideo(NamedTuple):
    example: Example
    targets: list[_BoxRow]
    ignored: list[_BoxRow]

    def compare_boxes(self, predictions: BoxTable) -> TrackingCounts:
        return compare_tracks(_build_table(self.targets), predictions, _build_table(self.ignored))

    def open(self) -> VideoSource:
        """Open the video, and check that the targets fit it."""
        video, last = self.example.open(), max(self.targets, key=lambda row: row.frame)
        if last.frame >= video.frame_count:
            raise last.source.build_error(
                f"frame {last.frame} is past the last frame of {video.name}, which is "
                f"{video.frame_count - 1}; frames count from 0"
            )
        if max(max(row.box) for row in self.targets) <= 1:
            raise last.source.build_error("the boxes must be in pixels, not in fractions")
        return video


def read_annotated_videos(path: Path, videos: PathLike | None = None) -> list[AnnotatedVideo]:
    """Read a table of boxes, and the ignored.csv beside it. A test or val split is preferred."""
    with wrap_label_errors(path, "boxes"):
        finder = VideoFinder(path, MarkOptions(videos=videos))
        targets, ignored_path = _read_rows(path, finder), path.with_name(_IGNORED_NAME)
        has_ignored = ignored_path != path and ignored_path.is_file()
        ignored = _read_rows(ignored_path, finder) if has_ignored else {}
    if has_ignored:
        log.info(f"A box that matches one in {ignored_path} does not count as false.")
    subsets: dict[str | None, list[AnnotatedVideo]] = {}
    for example, rows in targets.items():
        annotated = AnnotatedVideo(example, rows, ignored.get(example, []))
        subsets.setdefault(rows[0].source.get_subset(), []).append(annotated)
    return subsets.get("test") or subsets.get("val") or [v for s in subsets.values() for v in s]


def _read_rows(path: Path, finder: VideoFinder) -> dict[Example, list[_BoxRow]]:
    tracks = read_box_tracks(path)
    paths = finder.find_all((name, path) for name, _ in tracks)
    rows: dict[Example, list[_BoxRow]] = {}
    track_ids: dict[tuple[Example, str], int] = {}
    for (name, track), by_frame in tracks.items():
        example = Example(str(paths[name, path] or name), paths[name, path])
        track_id = track_ids.setdefault((example, track), len(track_ids))
        rows.setdefault(example, []).extend(
            _BoxRow(frame, track_id, box, row) for frame, (row, box) in by_frame.items()
        )
    return rows


def _build_table(rows: Iterable[_BoxRow]) -> BoxTable:
    return BoxTable.from_rows(
        [(*row[:3], normalize_label(row.source.get_text("label"))) for row in rows]
    )


def tabulate_people(people: Iterable[Person]) -> BoxTable:
    """The rows of boxes.csv."""
    rows = []
    for person in people:
        for segment in person.segments:
            frames = range(segment.start_frame, segment.end_frame)
            label, boxes = normalize_label(segment.label or ""), person.get_boxes(frames).tolist()
            rows += [(i, person.id, box, label) for i, box in zip(frames, boxes, strict=True)]
    return BoxTable.from_rows(rows)


def evaluate_people(
    context: TrainingContext,
    path: Path,
    out: Path | None,
    *,
    model: Model | None = None,
    labels: Labels | None = None,
    detector: PathLike | None = None,
    videos: PathLike | None = None,
    **options: Any,
) -> Evaluation:
    """The people's part of `actline.evaluate`, which describes the parameters."""
    check_names(options, ("people",), " for people")
    annotated_videos = read_annotated_videos(path, videos)
    texts = (row.source.get_text("label") for each in annotated_videos for row in each.targets)
    spellings = {normalize_label(text): text for text in dict.fromkeys(texts) if text}
    finder, job = PersonFinder(True, detector, context.device, context.cache), None
    if spellings:
        if labels is None and (model is None or resolve_encoder_name(model)):
            labels = list(spellings.values())
        device: dict[str, Any] = {
            "device": context.device.name,
            "precision": context.device.precision,
        }
        job = AnalyzeJob(
            model=model,
            labels=labels,
            people=(),  # The tracks are passed to it below.
            cache=context.cache,
            **({} if isinstance(model, Recognizer) else device),
        )
    elif model or labels:
        raise UsageError(f"`model` and `labels` require a label column, and {path} has no labels")

    def compare_video(annotated: AnnotatedVideo) -> tuple[str, TrackingCounts]:
        video = annotated.open()
        tracks = finder.find_tracks(video)
        if job:
            segments = {
                t: result.segments for t, result in job.analyze_tracks(video, tracks).items()
            }
        else:
            segments = {track: [build_track_segment(video, track)] for track in tracks}
        people = [build_person(video, track, segments[track]) for track in tracks]
        video.require_intact()
        return video.name, annotated.compare_boxes(tabulate_people(people))

    rows = context.read_all(path, annotated_videos, compare_video)
    write_json_lines(out, ({"source": name, **pool_metrics([counts])} for name, counts in rows))
    return Evaluation("people", len(rows), **pool_metrics([counts for _, counts in rows]))
