"""The person tracker's entry in the task registry."""

from typing import TYPE_CHECKING

from actline.tasks.base import Task

if TYPE_CHECKING:
    from actline.runtime.model_directory import ModelDirectory


class TrackerTask(Task):
    """Its evaluation runs `analyze`, so it is in `pipeline/`."""

    name, evaluate_name = "tracker", "people"

    def matches(self, directory: ModelDirectory) -> bool:
        """A detector is a transformers checkpoint, never a model directory."""
        return False
