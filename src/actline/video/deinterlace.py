"""Deinterlacing, with FFmpeg's filters."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import groupby

import av
import av.filter


def _get_layout(frame: av.VideoFrame) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name


def _build_filter_graph(frame: av.VideoFrame, name: str, arguments: str) -> av.filter.Graph:
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1, 1000)
    )
    graph.link_nodes(source, graph.add(name, arguments), graph.add("buffersink")).configure()
    return graph


class TopFieldFilter:
    """Extracts the top field of an interlaced frame, without a copy. That suffices for a model."""

    def __init__(self) -> None:
        self._graphs: dict[tuple[int, int, str], av.filter.Graph] = {}

    def __call__(self, frame: av.VideoFrame) -> av.VideoFrame:
        if not frame.interlaced_frame:
            return frame
        if (layout := _get_layout(frame)) not in self._graphs:
            self._graphs[layout] = _build_filter_graph(frame, "field", "top")
        self._graphs[layout].vpush(frame)
        return self._graphs[layout].vpull()


def deinterlace_frames(
    frames: Iterable[tuple[float, av.VideoFrame]],
) -> Iterator[tuple[float, av.VideoFrame]]:
    """Deinterlace at full height, for playback.

    Args:
        frames: Consecutive frames of one shot, each with its time.

    Returns:
        A progressive frame for each, with the same time.
    """
    for (interlaced, _), group in groupby(
        frames, lambda f: (f[1].interlaced_frame, _get_layout(f[1]))
    ):
        yield from (_apply_bwdif if interlaced else iter)(group)


def _apply_bwdif(
    frames: Iterable[tuple[float, av.VideoFrame]],
) -> Iterator[tuple[float, av.VideoFrame]]:
    graph, pending_times = None, []
    for time, frame in frames:
        graph = graph or _build_filter_graph(frame, "bwdif", "send_frame")
        graph.vpush(frame)
        pending_times.append(time)
        with suppress(av.BlockingIOError):  # The filter has a delay of one frame.
            filtered = graph.vpull()
            yield pending_times.pop(0), filtered
    if graph:
        graph.vpush(None)
        yield from ((time, graph.vpull()) for time in pending_times)
