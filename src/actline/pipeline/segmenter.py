"""Selecting the model that divides a video, from the options of `analyze` and `watch`."""

from actline.errors import UsageError
from actline.pipeline.repetitions import get_repetition_model_key
from actline.results import SplitLevel
from actline.runtime.model_directory import ModelDirectory
from actline.tasks.recognizer.predict import Recognizer
from actline.tasks.splitter.detector import Detector, SplitterModel, load_splitter
from actline.tasks.steps.predict import StepModel
from actline.tasks.steps.storage import load_step_model


def load_segmenter(
    recognizer: Recognizer,
    level: SplitLevel | None,
    splitter: SplitterModel | None,
    views: str | None,
    device: str,
) -> tuple[Detector | StepModel | None, object]:
    """Return the model that finds the boundaries, or None for repetitions, and its key."""
    if level == "repetition":
        if splitter is not None:
            raise UsageError("`splitter` must be None when `level` is 'repetition'")
        return None, get_repetition_model_key(recognizer.device)
    source = recognizer.source
    # A step model finds its own boundaries, unless others are requested.
    may_use_steps = not (level or splitter)
    if may_use_steps and isinstance(source, ModelDirectory) and (steps := load_step_model(source)):
        if views:
            raise UsageError("a step model reads every frame, so `views` must be None")
        return steps, "steps"
    detector = load_splitter(splitter, level=level, device=device)
    return detector, detector.key
