"""Analysing live sources: the stages of `analyze`, with events as their results."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from actline.errors import UsageError
from actline.exporters.formats import parse_formats
from actline.exporters.live_result import LiveResultWriter
from actline.files import DEFAULT_OUTPUT_DIRECTORY, PathLike, require_writable, to_path
from actline.pipeline.live.models import LiveModels
from actline.pipeline.live.outputs import create_outputs
from actline.pipeline.live.session import Session
from actline.pipeline.live.watcher import Watcher
from actline.pipeline.people_options import reads_crops
from actline.pipeline.segmenter import load_segmenter
from actline.results import SplitLevel
from actline.tasks.labels import Labels
from actline.tasks.recognizer.predict import Model, check_top, open_model
from actline.tasks.repetitions.predict import RepetitionCounter
from actline.tasks.splitter.detector import Detector, SplitterModel
from actline.tasks.splitter.predict import Splitter
from actline.video.inputs import is_path
from actline.video.live.consumer import Consumer
from actline.video.live.sources import LiveSource, create_source
from actline.video.stream import ReadOptions

WatchSource = PathLike | BinaryIO


def watch(
    source: WatchSource | Iterable[WatchSource],
    /,
    *,
    level: SplitLevel | None = None,
    splitter: SplitterModel | None = None,
    labels: Labels | None = None,
    model: Model | None = None,
    threshold: float | None = None,
    top: int = 5,
    views: str | None = None,
    people: bool = False,
    detector: PathLike | None = None,
    max_people: int | None = None,
    crop: tuple[int, int, int, int] | None = None,
    out: PathLike | None = None,
    export: str | Iterable[str] = (),
    record: Labels | None = None,
    record_limit: float | None = None,
    webhook: str | None = None,
    show: bool = False,
    port: int = 0,
    browser: bool = True,
    consumers: Iterable[Consumer] = (),
    timeout: float | None = None,
    device: str = "auto",
    precision: str | None = None,
) -> Watcher:
    """Analyse live video, and yield an event whenever a label is recognised or a segment is final.

    Args:
        source: "-" for standard input, a FIFO, a file that may be growing, "camera:N", an RTSP,
            HLS or HTTP address, or a file open in binary mode. A list of them shares the models.
        level: "shot" or "repetition"; by default "shot", or the steps of a step model.
        splitter: A shot splitter's directory or the result of `load_splitter`.
        labels: The actions to choose among: a list, a comma-separated text, or a file.
        model: A model directory, a built-in name, or a model from `load_model`.
        threshold: The probability from which a label is shown; 0 always shows the best.
        top: How many actions to list.
        views: How many samplings and crops to average, such as "4x3".
        people: Whether to track people and give each their own events.
        detector: With `people`, a detection checkpoint's Hugging Face id or directory.
        max_people: How many people to classify at a time, largest first; by default 8.
        crop: The region to analyze, as x, y, width and height in pixels.
        out: The output directory, which gets a subdirectory for each source and hour.
        export: Formats to write there besides JSON, CSV, WebVTT and the report.
        record: Labels of whose events to save clips, in the `clips` directory of `out`.
        record_limit: The gigabytes of clips beyond which the oldest are deleted; by default 5.
        webhook: An address to which each event is posted as JSON.
        show: Whether to serve a local page with the picture and the events. Its address is
            printed to standard error.
        port: The page's port on 127.0.0.1; by default a free one.
        browser: Whether to open that page in the default browser.
        consumers: Objects that receive every packet, frame and event.
        timeout: The seconds without data after which a connection is opened again, a file has
            ended, or a source that was never reached has failed. By default 10 or 30.
        device: "auto", "cpu", "cuda", "cuda:N", "mps" or "torch-cpu".
        precision: "int8", "bfloat16" or "float32"; by default the device's fastest.

    Returns:
        A `Watcher`, which is an iterator of `Event`.
    """
    check_top(top)
    if timeout is not None and not 1 <= timeout < math.inf:
        raise UsageError(f"`timeout` must be finite and at least 1 second, got {timeout}")
    sources, options = _create_sources(source, timeout), ReadOptions(crop=crop)
    formats = ["csv", "vtt", "html", *parse_formats(export)]
    if unsupported := {"mp4", "parquet"} & set(formats):
        raise UsageError(f"`export` cannot include {min(unsupported)} for a live source")
    if out is not None or export:
        require_writable(out := to_path(DEFAULT_OUTPUT_DIRECTORY if out is None else out, "`out`"))
    recognizer = open_model(model, labels, views, device, precision, threshold)
    segmenter, _ = load_segmenter(recognizer, level, splitter, views, device)
    if not isinstance(segmenter, Detector):
        shot_splitter = Splitter.load(None, "shot", recognizer.device)
        divider = segmenter or RepetitionCounter.load(recognizer.device)
        models = LiveModels(recognizer, shot_splitter, divider, top)
    elif segmenter.is_streaming:
        models = LiveModels(recognizer, segmenter.splitter, None, top)
    else:
        raise UsageError(
            "`watch` divides a stream into shots, repetitions or taught steps; "
            f"this splitter's {segmenter.splitter.level}s require `analyze`"
        )
    if people or reads_crops(recognizer.source):
        models = models.add_people(detector, max_people)
    elif detector is not None or max_people is not None:
        raise UsageError("`detector` and `max_people` require `people`")
    outputs = create_outputs(
        recognizer.labels,
        out=out,
        record=record,
        record_limit=record_limit,
        webhook=webhook,
        show=show,
        port=port,
        browser=browser,
    )
    consumers, sessions = [*consumers, *outputs], []
    for each in sources:
        writer = None if out is None else LiveResultWriter(Path(out), each.name, formats)
        sessions.append(Session(each, options, models, consumers, writer))
    return Watcher(sessions, consumers)


def _create_sources(value: object, timeout: float | None) -> list[LiveSource]:
    """Validate one source or several, and number those whose names are equal."""
    is_single = is_path(value) or hasattr(value, "read") or not isinstance(value, Iterable)
    values = [value] if is_single else list(value)  # type: ignore[call-overload]
    if not values:
        raise UsageError("`source` is required: -, a file, camera:N or an address")
    if values.count("-") > 1:
        raise UsageError("standard input can be only one of the sources")
    sources, counts = [create_source(each, timeout) for each in values], Counter[str]()
    for source in sources:
        counts[source.name] += 1
        if (number := counts[source.name]) > 1:
            source.name += f" ({number})"
    return sources
