"""The step model's entry in the task registry."""

from dataclasses import replace
from typing import TYPE_CHECKING

from actline.results import Level
from actline.tasks.base import Task

if TYPE_CHECKING:
    from actline.exporters.onnx_model import ExportSpec
    from actline.runtime.graphs import Cost
    from actline.runtime.model_directory import ModelDirectory


class StepsTask(Task):
    """`teach` trains it. Its evaluation runs `analyze`, so it is in `pipeline/`."""

    name = "steps"
    evaluate_name = image_name = "timeline"

    def measure_cost(self, directory: ModelDirectory) -> Cost:
        """The cost of one sample, which uses each weight once. Excludes the clip classifier."""
        from actline.runtime.graphs import Cost
        from actline.tasks.steps.storage import load_step_model

        model = load_step_model(directory)
        assert model is not None
        parts = model.arrays, model.vectorizer.arrays, model.novelty.arrays
        weight_count = sum(array.size for part in parts for array in part.values())
        return Cost(weight_count, round(weight_count / 1e9, 6))

    def build_export(self, directory: ModelDirectory, level: Level | None) -> ExportSpec:
        """The clip classifier, with the metadata of a recogniser, whose interface it has."""
        from actline.tasks.matcher.export import build_taught_export

        spec = build_taught_export(directory.get_clip_classifier())
        return replace(spec, overrides={"task": "recognizer", "method": "trx"})
