"""Which tokens of a clip a recogniser kept, or attended to."""

import numpy as np

from actline.encoders.registry import VIDEO_ENCODER, find_encoder
from actline.encoders.sampling import split_into_clips
from actline.errors import UsageError
from actline.exporters.figures import KeptTokens
from actline.results import Recognition
from actline.runtime.engine import load_engine
from actline.runtime.spec import Graph
from actline.tasks.recognizer.heads import TrainedHead
from actline.tasks.recognizer.predict import Recognizer
from actline.video.source import VideoSource

_SELECTION_CAPTION = (
    "Bright patches are the tokens that TAMMQTS kept; the brighter, the more layers did."
)
_ATTENTION_CAPTION = (
    "This model keeps every token. Bright patches are the half that its last layer attends to most."
)


def explain_tokens(
    recognizer: Recognizer, video: VideoSource, recognition: Recognition, cache: bool
) -> KeptTokens:
    """For the middle window of `video`."""
    extractor = (head := recognizer.get_head(video)).extractor
    model_name = extractor.main.model.name
    windows = split_into_clips(video, recognizer.max_seconds)
    video = video.get_subclip(video.get_frame_range(*windows[len(windows) // 2]))
    title = f"{recognition.source}: {recognition.label or 'no known action'}"
    pixels = extractor.main.sampler.read_centre_view(video)
    if isinstance(head, TrainedHead):
        config = head.config
        if config.network == "mqtsformer" and config.tammqts:
            return KeptTokens(
                title,
                _SELECTION_CAPTION,
                pixels,
                extractor.extract_clip(video, cache)[model_name].context,
            )
    encoder = find_encoder(model_name)
    if not (encoder and encoder.backbone_builder):
        raise UsageError(
            f"explain needs {VIDEO_ENCODER.title} or an MQTSformer with TAMMQTS; "
            f"for a still, use {VIDEO_ENCODER.name}"
        )
    from actline.tasks.recognizer.network import build_partial_backbone_spec

    engine = load_engine(
        build_partial_backbone_spec(encoder.with_frames(len(pixels)), None), extractor.device
    )
    (attention,) = engine.run(Graph.VIDEO, pixels)
    return KeptTokens(
        title,
        _ATTENTION_CAPTION,
        pixels,
        np.float32(1) * (attention > np.median(attention, 1, keepdims=True)),
    )
