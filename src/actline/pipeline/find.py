"""Searching video for a text, or for what example clips show."""

import sys
from collections.abc import Iterable
from heapq import nlargest
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Unpack

import numpy as np

from actline.encoders.text import normalize_label
from actline.errors import UsageError
from actline.execution.job import Job, JobFunction, RunOptions
from actline.exporters.formats import EDIT_FORMATS, parse_formats
from actline.exporters.match_clips import save_match_clips
from actline.exporters.selects import write_selects
from actline.files import DEFAULT_OUTPUT_DIRECTORY, PathLike, require_writable
from actline.pipeline.queries import ClassQuery, ExampleQuery, TextQuery
from actline.pipeline.search_index import Indexer, find_best_ranges
from actline.pipeline.segments import build_segment, build_timeline
from actline.pipeline.steps import detect_step_segments
from actline.results import Failure, Match, Matches, Timeline, rank_matches
from actline.runtime.cache import Arrays
from actline.runtime.devices import DeviceConfig
from actline.runtime.model_directory import ModelDirectory
from actline.tasks.matcher.predict import Matcher
from actline.tasks.recognizer.predict import check_top
from actline.tasks.steps.predict import StepModel
from actline.tasks.steps.storage import load_step_model
from actline.video.inputs import (
    Source,
    expand_directories,
    get_source_identity,
    get_source_name,
    open_video,
    to_sources,
)
from actline.video.source import VideoSource
from actline.video.stream import ReadOptions


class FindJob(Job[Matches]):
    """Find the ranges of a video that show a text, or that are like some clips.

    Args:
        text: What to look for. With a taught `model`, it names one of its classes.
        like: An example clip, a list of them, or a directory of them.
        model: A taught model, or the matcher that compares with `like`.
        top: How many ranges to list for each input, and to export from all of them together;
            by default 5, or every occurrence of a step.
        export: Formats for the best ranges as one timeline: "csv", "otio", "edl", "fcpxml", "xml".
        clips: Whether to write each range as a video file.
        best_only: Whether to write clips only for the `top` ranges of all inputs together.
        out: The directory that gets those files.
        precision: "int8", "bfloat16" or "float32"; by default the device's fastest.

    Returns:
        The `Matches`, best first. None crosses a cut.
    """

    def __init__(
        self,
        *,
        text: str | None = None,
        like: Source | Iterable[Source] | None = None,
        model: PathLike | None = None,
        top: int | None = None,
        export: str | Iterable[str] = (),
        clips: bool = False,
        best_only: bool = False,
        out: PathLike | None = None,
        precision: str | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        super().__init__(options)
        device = self._device = DeviceConfig.from_options(self.device, precision)
        examples = [] if like is None else expand_directories(to_sources(like), ReadOptions())
        if not isinstance(text, str | None):
            raise UsageError(f"`text` must be a string, not {type(text).__name__}")
        self._text = text = text if text and normalize_label(text) else ""
        if (examples and text) or not (examples or text or model):
            raise UsageError("give either `text` or `like`, the example clips")
        self._query: TextQuery | ExampleQuery = TextQuery(text, device)
        self._steps: StepModel | None = None
        if examples or model:
            matcher = Matcher(directory := ModelDirectory.open(model or "trx"), device)
            if examples:
                self._query = ExampleQuery.from_examples(matcher, examples, self.cache)
            else:
                self._query, self._steps = (ClassQuery(matcher, text), load_step_model(directory))
        self.top = top if top is not None else sys.maxsize if self._steps else 5
        check_top(self.top)
        self._indexer = Indexer(self._query.columns, self.read_options)
        self._formats = parse_formats(export, ("csv", *EDIT_FORMATS))
        self._clips, self._best_only = clips or (out is not None and not self._formats), best_only
        self._out = Path(DEFAULT_OUTPUT_DIRECTORY if out is None else out)
        self._results: list[Matches] = []
        if self._clips or self._formats:
            require_writable(self._out)

    def lookup(self, source: Source) -> Matches | None:
        if self._steps:
            return None
        index = self._indexer.load(
            self.cache and get_source_identity(source), self._query.column_names
        )
        return self._search(get_source_name(source), index) if index else None

    def process(self, video: VideoSource) -> Matches:
        if not self._steps:
            return self._search(video.name, self._indexer.build(video, self.cache))
        matches = [
            Match(segment.start, segment.end, round(segment.action.probability, 4))
            for segment in detect_step_segments(video, self._steps, self._device, self.cache)
            if segment.action
            and normalize_label(segment.action.label) == normalize_label(self._text)
        ]
        return Matches(video.name, tuple(nlargest(self.top, matches, attrgetter("similarity"))))

    def save(self, result: Matches) -> Matches:
        self._results.append(result)
        if self._clips and result.matches and not self._best_only:
            return save_match_clips(result, self._out, self.read_options)
        return result

    def finish(self, failures: list[Failure]) -> None:
        best = rank_matches(self._results, self.top)
        for result in self._results if self._clips and self._best_only else ():
            if kept := tuple(match for source, match in best if source == result.source):
                save_match_clips(Matches(result.source, kept), self._out, self.read_options)
        if self._formats and best:
            videos = {name: open_video(name, self.read_options) for name, _ in best}
            selects = [(_to_timeline(videos[name], match), match) for name, match in best]
            write_selects(self._out, self._text or "like the examples", selects, self._formats)

    def _search(self, name: str, index: Arrays) -> Matches:
        query, edges = self._query, index["edges"].tolist()
        similarities = np.where(index["blank"], -1, query.compute_similarities(index))
        ranges = find_best_ranges(
            similarities, index["opens_shot"], query.max_background, query.min_similarity
        )
        best = islice(ranges, self.top)
        return Matches(name, tuple(Match(edges[a], edges[b], round(s, 4)) for a, b, s in best))


def _to_timeline(video: VideoSource, match: Match) -> Timeline:
    frames = video.get_frame_range(match.start, match.end)
    return build_timeline(
        video, "shot", [build_segment(video, frames.start, frames.stop, "cut", 1)]
    )


find = JobFunction(FindJob)
