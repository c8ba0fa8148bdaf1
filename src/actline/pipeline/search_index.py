"""A video's windows as one cache entry, and the best ranges in a row of similarities."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from actline.encoders.extractor import Clip, FeatureExtractor, is_blank
from actline.models.feature_groups import Floats
from actline.pipeline.windows import map_windows
from actline.runtime.cache import ArrayCache, Arrays
from actline.tasks.splitter.detector import Detector, load_splitter
from actline.tasks.splitter.peaks import expand_peak
from actline.version import __version__
from actline.video.inputs import get_source_identity
from actline.video.source import VideoSource
from actline.video.stream import ReadOptions, Span

_PEAK_DROP = 0.45  # A range extends down this fraction of the way from its peak to the background.
_SEARCH = ArrayCache("search")

IndexRow = dict[str, ArrayLike]


class IndexColumns(Protocol):
    """What an index holds for each window."""

    extractor: FeatureExtractor

    @property
    def key(self) -> object: ...

    def compute_rows(self, clips: list[Clip]) -> list[IndexRow]: ...


@dataclass(frozen=True)
class Indexer:
    """Reads the same windows as `analyze`, so that each finds the other's features cached.

    An index has `edges` [N + 1] in seconds, and `opens_shot`, `blank` and the `columns` [N, ...].
    """

    columns: IndexColumns
    options: ReadOptions

    @cached_property
    def _detector(self) -> Detector:
        return load_splitter(device=self.columns.extractor.device.name)

    @cached_property
    def _key(self) -> object:
        return __version__, self.columns.key, self.options

    def load(self, identity: object, names: Sequence[str]) -> Arrays | None:
        """The windows' times, and only the columns with these `names`."""
        layout = "edges", "opens_shot", "blank"
        return _SEARCH.get((self._key, identity), [*layout, *names]) if identity else None

    def build(self, video: VideoSource, cache: bool) -> Arrays:
        identity = cache and video.identity and video.path and get_source_identity(video.path)
        extractor, columns = self.columns.extractor, defaultdict(list)

        def compute_rows(clips: list[Clip]) -> list[IndexRow]:
            pairs = zip(self.columns.compute_rows(clips), clips, strict=True)
            return [row | {"blank": is_blank(clip.features)} for row, clip in pairs]

        def index_spans(source: VideoSource, spans: list[Span]) -> Iterator[IndexRow]:
            requests = [extractor.build_request(source, span) for span in spans]
            return extractor.map_clips(compute_rows, source, requests, cache)

        for window, row in map_windows(index_spans, video, self._detector, extractor, cache=cache):
            timing: IndexRow = {"edges": window.span[0], "opens_shot": window.cut is not None}
            for name, value in (row | timing).items():
                columns[name].append(value)
        frame_indices = video.get_frame_indices_at(np.array(columns["edges"]))
        start_frames, rows = np.unique(frame_indices, return_index=True)
        index = {name: np.array(values)[rows] for name, values in columns.items()}
        index["edges"] = video.edges[[*start_frames, video.span.stop]].round(6)
        if identity and not video.damage:
            self.store(identity, index)
        return index

    def store(self, identity: object, index: Arrays) -> None:
        _SEARCH.put((self._key, identity), index)


def find_best_ranges(
    similarities: Floats,
    opens_shot: NDArray[np.bool_],
    max_background: float,
    min_similarity: float,
) -> Iterator[tuple[int, int, float]]:
    """Yield (start, stop, peak) of each range above `min_similarity` within a shot, best first.

    `max_background` caps the background similarity, for a video that matches throughout.
    """
    values = similarities.astype(float)
    background = min(float(np.median(similarities)), max_background)
    edges = [0, *(np.flatnonzero(opens_shot[1:]) + 1).tolist(), len(values)]
    visited = np.zeros(len(values), bool)
    for index in np.argsort(-values, kind="stable").tolist():
        if (peak := values[index].item()) < min_similarity:
            return
        if visited[index]:
            continue
        shot = range(edges[(edge := bisect(edges, index)) - 1], edges[edge])
        start, stop = expand_peak(values, visited, index, peak, shot)
        # A plateau next to a higher value is the slope of a better range, not a match.
        if all(values[row] <= peak for row in (start - 1, stop) if row in shot):
            threshold = peak - _PEAK_DROP * max(0, peak - background)
            start, stop = expand_peak(values, visited, index, threshold, shot)
            yield start, stop, peak
        visited[start:stop] = True
