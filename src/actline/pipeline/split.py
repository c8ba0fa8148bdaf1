"""Splitting video into shots, events, scenes or repetitions."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Unpack

from actline.errors import UsageError
from actline.execution.job import JobFunction, RunOptions
from actline.files import PathLike
from actline.pipeline.people_options import People, open_person_finder
from actline.pipeline.segments import TimelineJob, build_segments, build_timeline, iter_segments
from actline.results import Segment, SplitLevel, Timeline
from actline.runtime.devices import DeviceConfig
from actline.tasks.splitter.detector import (
    STREAMING_CHUNK_SIZE,
    SplitterModel,
    load_splitter,
    stream_boundaries,
)
from actline.video.source import VideoSource
from actline.video.stream import FrameStream


class SplitJob(TimelineJob):
    """Split a video into shots, events, scenes or repetitions.

    Args:
        level: "shot", "event", "scene" or "repetition"; by default the splitter's.
        model: A model directory or the result of `load_splitter`; by default the built-in model.
        people: Whether to track people, and to find each one's events or repetitions.
        detector: With `people`, a detection checkpoint's Hugging Face id or directory.
        export: Formats to write: csv, vtt, otio, edl, fcpxml, xml, eaf, html, mp4 or parquet.
        clips: Whether to write each segment as a video file.
        out: The output directory, which gets a subdirectory for each input.

    Returns:
        A `Timeline`.
    """

    def __init__(
        self,
        *,
        level: SplitLevel | None = None,
        model: SplitterModel | None = None,
        people: People = False,
        detector: PathLike | None = None,
        export: str | Iterable[str] = (),
        clips: bool = False,
        out: PathLike | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        super().__init__(options)
        if level == "repetition" and model is not None:
            raise UsageError("`model` must be None when `level` is 'repetition'")
        self._detector = (
            None if level == "repetition" else load_splitter(model, level=level, device=self.device)
        )
        self._device = DeviceConfig.from_options(self.device)
        self._finder = open_person_finder(people, detector, self._device, self.cache)
        is_streaming = self._detector and self._detector.is_streaming
        self.reads_streams = bool(is_streaming and not self._finder)
        if self._detector:
            key = self._detector.key
        else:  # Its imports would add a tenth to the time of splitting a short clip.
            from actline.pipeline.repetitions import get_repetition_model_key

            key = get_repetition_model_key(self._device)
        self.write_results(out, export, clips, (key, self._finder.key) if self._finder else key)

    def process(self, video: FrameStream) -> Timeline:
        timeline = self._split_video(video)
        if not self._finder:
            return timeline
        from actline.pipeline.people import TrackResult, build_track_segment
        from actline.pipeline.person_repetitions import count_repetitions
        from actline.tasks.people.crops import open_motion_crop

        assert isinstance(video, VideoSource)
        results = {}
        for track in self._finder.find_tracks(video):
            if timeline.level == "repetition":
                counted = count_repetitions(
                    open_motion_crop(video, track), self._device, self.cache
                )
                results[track] = TrackResult(counted.segments, counted.sets)
            elif timeline.level == "event":
                events = self._split_video(open_motion_crop(video, track))
                results[track] = TrackResult(events.segments)
            else:
                results[track] = TrackResult([build_track_segment(video, track)])
        return self._finder.add_people(video, timeline, results)

    def _split_video(self, video: FrameStream) -> Timeline:
        if isinstance(video, VideoSource):
            if not self._detector:
                from actline.pipeline.repetitions import build_repetition_timeline

                return build_repetition_timeline(video, self._device, self.cache)
            segments: Iterable[Segment] = build_segments(
                video, self._detector.detect(video, self.cache)
            )
        else:
            assert self._detector
            splitter = replace(self._detector.splitter, max_chunk=STREAMING_CHUNK_SIZE)
            steps = stream_boundaries(video, splitter, self.cache)
            segments = iter_segments(video, (cut for step in steps for cut in step.boundaries))
        level = self._detector.splitter.level
        return build_timeline(video, level, self.report_segments(video, segments))


split = JobFunction(SplitJob)
