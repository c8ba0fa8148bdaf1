"""The shot stage: the windows in which a stream is read, planned while its cuts are found."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from operator import call
from typing import NamedTuple

import numpy as np

from actline.encoders.extractor import FeatureExtractor
from actline.encoders.sampling import ClipSampler, split_evenly
from actline.parallel import map_concurrently, prefetch_items
from actline.runtime.cache import ArrayCache
from actline.tasks.recognizer.predict import MAX_CLIP_SECONDS
from actline.tasks.splitter.detector import (
    STREAMING_CHUNK_SIZE,
    Detector,
    SettledBoundaries,
    compute_boundary_lag,
    stream_boundaries,
)
from actline.tasks.splitter.predict import Boundary
from actline.video.frame_buffer import FrameBuffer, buffer_frames
from actline.video.render import Pixels
from actline.video.source import VideoSource
from actline.video.stream import FrameStream, Span

_WINDOW_SECONDS = 2.0
_MARGIN_SECONDS = 4.0  # of a long shot that are left for its next part, so that none is tiny
_MIN_PART_SECONDS = MAX_CLIP_SECONDS - 2 * _MARGIN_SECONDS  # so that the buffer holds any part
_SIGNATURE_SIZE, _SIGNATURE_SAMPLER = (48, 27), ClipSampler(frames=4)
_STATIC_TOLERANCE = 10  # pixel levels, above sensor noise at the size of a signature
_SIGNATURES = ArrayCache("motion")


class Window(NamedTuple):
    span: Span
    cut: Boundary | None = None  # set if it begins a shot
    ends_shot: bool = False
    is_static: bool = False  # whether nothing has changed since the previous window began


class _ShotPart(NamedTuple):
    """The part of a shot that one step reads. `shot` ends where it is known to, so far."""

    shot: Span
    cut: Boundary
    start: float
    end: float

    @property
    def is_long(self) -> bool:
        return self.start > self.shot[0] or self.shot[1] - self.shot[0] > MAX_CLIP_SECONDS


def map_windows[Output](
    function: Callable[[VideoSource, list[Span]], Iterable[Output]],
    video: FrameStream,
    detector: Detector,
    extractor: FeatureExtractor,
    *,
    cache: bool,
    can_skip: Callable[[Output, Output, int], bool] | None = None,
) -> Iterator[tuple[Window, Output]]:
    """Yield each window as soon as it is final, with what `function` gives for its span.

    `function` reads a buffer that is sized for `extractor`, while the next step is decoded. It is
    not called for a static window, which repeats the previous output. So do the windows of a long
    shot between two outputs for which `can_skip(before, after, window_count)` holds.
    """
    # A first run compiles the splitter and the encoders in parallel.
    list(map_concurrently(call, [lambda: extractor.engines, detector.splitter.engine.compile], 2))
    source, boundaries = _stream_cuts(video, detector, extractor, cache)
    steps = plan_windows(source, boundaries)
    if isinstance(source, FrameBuffer):
        steps = _mark_static_windows(source, steps, cache)
    else:
        can_skip = None  # A file would be decoded again for each window that cannot be skipped.
    yield from map_steps(partial(function, source), prefetch_items(steps), can_skip)


def map_steps[Output](
    function: Callable[[list[Span]], Iterable[Output]],
    steps: Iterable[list[Window]],
    can_skip: Callable[[Output, Output, int], bool] | None,
) -> Iterator[tuple[Window, Output]]:
    """Pair each window with its output. With `can_skip`, a long shot is read by bisection."""

    def fill_gap(before: Output, gap: list[Window], after: Output) -> list[Output]:
        if not gap or (can_skip and can_skip(before, after, len(gap))):
            return [before] * len(gap)
        middle = len(gap) // 2
        (output,) = function([gap[middle].span])
        return [
            *fill_gap(before, gap[:middle], output),
            output,
            *fill_gap(output, gap[middle + 1 :], after),
        ]

    latest: list[Output] = []
    for windows in steps:
        optional = _find_optional_windows(windows) if can_skip else set()
        required = [row for row in range(len(windows)) if row not in optional]
        outputs = iter(function([windows[r].span for r in required if not windows[r].is_static]))
        for previous_row, row in pairwise([-1, *required]):
            output = latest[0] if windows[row].is_static else next(outputs)
            if gap := windows[previous_row + 1 : row]:
                yield from zip(gap, fill_gap(latest[0], gap, output), strict=True)
            yield windows[row], output
            latest = [output]


def _find_optional_windows(windows: list[Window]) -> set[int]:
    """The rows inside a shot and a step whose output no static window repeats."""
    return {
        row
        for row, (window, following) in enumerate(pairwise(windows))
        if not (window.cut or window.ends_shot or window.is_static or following.is_static)
    }


def _stream_cuts(
    video: FrameStream, detector: Detector, extractor: FeatureExtractor, cache: bool
) -> tuple[VideoSource, Iterable[SettledBoundaries]]:
    """The frames to encode and the boundaries, where possible from one decoding pass."""
    if detector.is_streaming:
        splitter = replace(detector.splitter, max_chunk=STREAMING_CHUNK_SIZE)
        region = extractor.build_request(video, (0, 0)).region
        assert not isinstance(region, list)
        renderer = video.create_renderer(*extractor.get_image_size(region), region)
        seconds, frame_count = compute_boundary_lag(
            video, splitter, chunk_count=2
        )  # one read, one planned
        video = buffer_frames(video, renderer, seconds + MAX_CLIP_SECONDS, frame_count)
        if isinstance(video, FrameBuffer):
            return video, stream_boundaries(video, splitter, cache)
    assert isinstance(video, VideoSource)
    return video, [SettledBoundaries(detector.detect(video, cache))]


def plan_windows(video: VideoSource, steps: Iterable[SettledBoundaries]) -> Iterator[list[Window]]:
    """A shot is one window, unless it is long. It is then divided into windows of about 2 s."""
    cut, position = Boundary(video.start, None, 1.0), video.start
    for cuts, until in steps:
        parts = []
        for next_cut in [*cuts, None] if until == math.inf else cuts:
            end = video.edges[video.get_frame_indices_at(next_cut.time)] if next_cut else video.end
            if (end := float(end)) > cut.time:
                parts.append(_ShotPart((cut.time, end), cut, position, end))
                cut, position = (next_cut or cut)._replace(time=end), end
        ongoing = _ShotPart((cut.time, until), cut, position, until - _MARGIN_SECONDS)
        if until < math.inf and ongoing.is_long and ongoing.end - position > _MIN_PART_SECONDS:
            parts.append(ongoing)
            position = ongoing.end
        windows = []
        for part in parts:
            count = round((part.end - part.start) / _WINDOW_SECONDS)
            for span in split_evenly(video, part.start, part.end, count if part.is_long else 1):
                begins_shot, ends_shot = span[0] == part.shot[0], span[1] == part.shot[1]
                windows.append(Window(span, part.cut if begins_shot else None, ends_shot))
        yield windows


def _mark_static_windows(
    video: VideoSource, steps: Iterable[list[Window]], cache: bool
) -> Iterator[list[Window]]:
    """Compare each window of a long shot with the last one that was encoded."""
    reference = None
    for windows in steps:
        rows = [row for row, window in enumerate(windows) if not (window.cut and window.ends_shot)]
        signatures = compute_signatures(video, [windows[row].span for row in rows], cache)
        for row, signature in zip(rows, signatures, strict=True):
            if windows[row].cut or has_changed(reference, signature):
                reference = signature
            else:
                windows[row] = windows[row]._replace(is_static=True)
        yield windows


def has_changed(reference: Pixels | None, signature: Pixels) -> bool:
    """Whether any pixel varies by more than noise within two results of `compute_signatures`."""
    if reference is None:
        return True
    return bool(np.ptp(np.concatenate([reference, signature]), axis=0).max() > _STATIC_TOLERANCE)


def compute_signatures(video: VideoSource, spans: list[Span], cache: bool) -> Iterable[Pixels]:
    """[spans, T, H, W]: the green channel of a few tiny frames of each span."""
    if not spans:
        return []

    def compute() -> dict[str, Pixels]:
        indices = [_SIGNATURE_SAMPLER.get_frame_indices(video, span) for span in spans]
        batches = video.iter_low_res_batches(*_SIGNATURE_SIZE, video.edges[np.ravel(indices)])
        green = np.concatenate([images[..., 1] for _, images in batches])
        return {"signatures": green.reshape(len(spans), -1, *green.shape[1:])}

    key = "signatures", video.low_res_identity, video.region, spans
    return _SIGNATURES.get_or_compute(key, compute, video, cache)["signatures"]
