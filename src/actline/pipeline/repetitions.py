"""Building the timeline of a video's sets and repetitions."""

from dataclasses import replace

from actline.pipeline.segments import build_segments, build_timeline
from actline.results import Timeline
from actline.runtime.devices import DeviceConfig
from actline.tasks.repetitions.numbering import renumber_repetitions
from actline.tasks.repetitions.predict import RepetitionCounter
from actline.tasks.splitter.predict import Boundary
from actline.video.source import VideoSource


def get_repetition_model_key(device: DeviceConfig) -> object:
    """Return plain values that change with the models of `build_repetition_timeline`."""
    return RepetitionCounter.load(device).key


def build_repetition_timeline(video: VideoSource, device: DeviceConfig, cache: bool) -> Timeline:
    """Return a numbered segment for each repetition, and unnumbered segments between them."""
    cuts, repetitions = RepetitionCounter.load(device).detect(video, cache)
    starts = [Boundary(r.start, None, r.confidence) for r in repetitions]
    ends = [Boundary(r.end, None, r.confidence) for r in repetitions if r.end < video.end]
    set_by_frame = {int(video.get_frame_indices_at(r.start)): r.set for r in repetitions}
    segments = [
        replace(segment, repetition=1, set=set_by_frame[segment.start_frame])
        if segment.start_frame in set_by_frame
        else segment
        for segment in build_segments(video, [*cuts, *starts, *ends])
    ]
    return renumber_repetitions(build_timeline(video, "repetition", segments))
