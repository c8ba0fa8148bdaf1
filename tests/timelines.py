"""Timelines for the tests of outputs."""

from dataclasses import replace
from fractions import Fraction
from itertools import pairwise

from actline import Action, Segment, Timeline
from actline.exporters.formats import parse_formats
from actline.exporters.result_directory import ResultWriter
from actline.results import Person
from actline.video.preview import encode_jpeg
from actline.video.stream import ReadOptions
from videos import make_three_shots


def build_timeline(labels=("run", None, "jump"), frames=(0, 50, 100, 150), rate=25, **fields):
    """A label of None makes an unknown segment, whose ranking must never be displayed."""
    segments = tuple(
        Segment(
            start=round(float(first / rate), 6),
            end=round(float(stop / rate), 6),
            start_frame=first,
            end_frame=stop,
            transition="cut" if first else None,
            confidence=1.0,
            actions=(Action(label or "wild guess", 0.75),),
            known=label is not None,
            thumbnail=encode_jpeg(make_three_shots()[first % 150]),
        )
        for label, (first, stop) in zip(labels, pairwise(frames), strict=True)
    )
    fields = {
        "source": "match.mp4",
        "path": "/videos/match.mp4",
        "level": "shot",
        "model": "m",
    } | fields
    size = {"duration": segments[-1].end, "frames": frames[-1], "width": 160, "height": 120}
    return Timeline(**size, frame_rate=Fraction(rate), segments=segments, **fields)


def build_person(person_id, labels=("walk", "fall"), frames=(20, 60, 100), y=10, **fields):
    """Their box is 20 by 40 pixels, and its x is the frame number."""
    segments = tuple(
        replace(segment, transition=None, thumbnail=None)
        for segment in build_timeline(labels, frames).segments
    )
    keyframes = tuple((frame, frame, y, 20, 40) for frame in sorted({frames[0], frames[-1] - 1}))
    fields = {"keyframes": keyframes} | fields
    return Person(person_id, segments[0].start, segments[-1].end, segments, **fields)


def save_timeline(result, export="", clips=False):
    """Write the result directory as a run with `out="out"` does."""
    ResultWriter("out", parse_formats(export), clips, ReadOptions(), None, True).save(result)
