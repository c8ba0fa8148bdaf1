"""From boundaries to a timeline, and the base of the jobs that write one."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from actline.execution.job import Job
from actline.files import PathLike, compute_fingerprint
from actline.results import Failure, Segment, SplitLevel, Timeline, Transition
from actline.tasks.splitter.predict import Boundary
from actline.video.inputs import Source
from actline.video.pipe import PipeStream
from actline.video.stream import FrameStream

if TYPE_CHECKING:
    from actline.exporters.result_directory import ResultWriter


def build_segment(
    video: FrameStream,
    start_frame: int,
    stop_frame: int,
    transition: Transition | None,
    confidence: float,
) -> Segment:
    start, end = (round(float(video.edges[frame]), 6) for frame in (start_frame, stop_frame))
    return Segment(start, end, start_frame, stop_frame, transition, round(float(confidence), 4))


def iter_segments(video: FrameStream, boundaries: Iterable[Boundary]) -> Iterator[Segment]:
    """Yield each segment once the next of the ascending `boundaries`, or their end, is known.

    A boundary moves to the start of its frame. Of two in one frame, the first is kept.
    """
    start_frame, current = video.span.start, Boundary(video.start, None, 1.0)
    for boundary in boundaries:
        if (
            start_frame
            < (frame := int(video.get_frame_indices_at(boundary.time)))
            < video.span.stop
        ):
            yield build_segment(video, start_frame, frame, current.transition, current.confidence)
            start_frame, current = frame, boundary
    yield build_segment(video, start_frame, video.span.stop, current.transition, current.confidence)


def build_segments(video: FrameStream, boundaries: Iterable[Boundary]) -> list[Segment]:
    return list(iter_segments(video, sorted(boundaries, key=lambda boundary: boundary.time)))


def build_timeline(
    video: FrameStream, level: SplitLevel, segments: Iterable[Segment], model: str | None = None
) -> Timeline:
    segments = tuple(segments)  # A pipe's duration is known only after its last segment.
    is_cropped = tuple(video.region) != (0, 0, video.display.width, video.display.height)
    is_file = video.path and not video.temporary_directory and video.path.is_file()
    return Timeline(
        source=video.name,
        duration=round(video.duration, 6),
        frames=video.frame_count,
        width=video.display.width,
        height=video.display.height,
        frame_rate=video.rate,
        level=level,
        segments=segments,
        path=str(video.path.parent.resolve() / video.path.name)
        if video.path and not video.temporary_directory
        else None,
        timecode=video.timecode,
        reel=video.reel,
        model=model,
        audio_channels=next(iter(video.media.audio_tracks), None) if video.media else None,
        media=video.media,
        player_offset=round(video.clock_start, 6) if video.clock_start > 0 else None,
        crop=video.region[:] if is_cropped else None,
        fingerprint=compute_fingerprint(video.path) if video.path and is_file else None,
    )


class TimelineJob(Job[Timeline]):
    """Writes a result directory for each input, if requested, and resumes from existing ones."""

    _writer: ResultWriter | None = None

    def report_segments(self, video: FrameStream, segments: Iterable[Segment]) -> Iterator[Segment]:
        for segment in segments:
            if self.on_segment and isinstance(video, PipeStream):
                self.on_segment(segment)
            yield segment

    def write_results(
        self,
        out: PathLike | None,
        export: str | Iterable[str],
        clips: bool,
        models: object,
        always: Sequence[str] = (),
    ) -> None:
        """`models` holds plain values that change with everything else that affects a timeline."""
        if not (export or clips) and out is None:
            return  # The exporters' imports are a noticeable part of a short run.
        from actline.exporters.formats import parse_formats
        from actline.exporters.result_directory import ResultWriter

        if (formats := parse_formats(export)) or out is not None or clips:
            self._writer = ResultWriter(
                out, [*always, *formats], clips, self.read_options, models, self.cache
            )

    def lookup(self, source: Source) -> Timeline | None:
        return self._writer.lookup(source) if self._writer else None

    def save(self, result: Timeline) -> Timeline:
        if self._writer:
            self._writer.save(result)
        return result

    def finish(self, failures: list[Failure]) -> None:
        if self._writer:
            self._writer.finish(failures)
