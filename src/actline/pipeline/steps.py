"""A step model's predictions as segments."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from actline.encoders.dense_motion import SAMPLE_RATE
from actline.encoders.registry import get_encoder
from actline.encoders.text import normalize_label
from actline.pipeline.segments import build_segment, build_segments
from actline.results import Action, Segment
from actline.runtime.devices import DeviceConfig
from actline.tasks.steps.cuts import detect_cuts, get_sample_index
from actline.tasks.steps.features import read_samples
from actline.tasks.steps.predict import Step, StepModel
from actline.video.preview import encode_thumbnail
from actline.video.source import VideoSource


def detect_step_segments(
    video: VideoSource,
    model: StepModel,
    device: DeviceConfig,
    cache: bool,
    top: int = 1,
    threshold: float | None = None,
) -> list[Segment]:
    """Segments that tile `video` and cross no cut.

    A segment is `known` if its label's probability reaches `threshold`, or the model's default.
    """
    samples = read_samples(
        video, get_encoder(model.encoder) if model.encoder else None, device, cache
    )
    segments = []
    for shot in build_segments(video, detect_cuts(video, samples, device, cache)):
        # A shot that is shorter than the sampling interval borrows the nearest sample.
        offset = min(get_sample_index(video, shot.start), len(samples) - 1)
        shot_samples = samples[offset : max(get_sample_index(video, shot.end), offset + 1)]
        first_step, *other_steps = model.segment_shot(shot_samples, threshold)
        steps = {shot.start_frame: first_step}  # by start frame; a slow video's steps can share one
        for step in other_steps:
            steps[
                int(video.get_frame_indices_at(video.start + (offset + step.start) / SAMPLE_RATE))
            ] = step
        for start, stop in pairwise([*steps, shot.end_frame]):
            step, is_cut = steps[start], start == shot.start_frame and shot.transition
            segment = (
                build_segment(video, start, stop, shot.transition, shot.confidence)
                if is_cut
                else build_segment(video, start, stop, None, step.confidence)
            )
            segments.append(label_segment(segment, model, step, top))
    return segments


def label_segment(segment: Segment, model: StepModel, step: Step, top: int) -> Segment:
    actions = _rank_actions(model.labels, step)[:top]
    return replace(segment, actions=actions, known=step.known, label_probability=step.probability)


def restrict_labels(segment: Segment, labels: Sequence[str], top: int) -> Segment:
    """Keep the `top` actions among `labels`, spelled as there. Any other step is not `known`."""
    spellings = {normalize_label(label): label for label in labels}
    requested = [
        replace(action, label=spellings[normalized])
        for action in segment.actions or ()
        if (normalized := normalize_label(action.label)) in spellings
    ]
    if segment.actions and normalize_label(segment.actions[0].label) not in spellings:
        segment = replace(segment, known=False, label_probability=None)
    return replace(segment, actions=tuple(requested[:top]))


def _rank_actions(labels: Sequence[str], step: Step) -> tuple[Action, ...]:
    """The decoder's label comes first, since it also accounts for order and duration."""
    scores = step.scores.clip(0, max(step.scores[step.label_index], 0))
    probabilities = scores / max(1, float(scores.sum()))
    ranking = sorted(range(len(labels)), key=lambda n: (n != step.label_index, -step.scores[n]))
    return tuple(Action(labels[n], round(float(probabilities[n]), 6)) for n in ranking)


def add_thumbnails(video: VideoSource, segments: Sequence[Segment]) -> list[Segment]:
    frames = video.get_frames_at([(s.start_frame + s.end_frame) // 2 for s in segments])
    return [
        replace(segment, thumbnail=encode_thumbnail(video, frame))
        for segment, frame in zip(segments, frames, strict=True)
    ]
