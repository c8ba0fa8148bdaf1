"""The scorer's entry in the task registry."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from actline.results import Level
from actline.tasks.base import Task

if TYPE_CHECKING:
    from actline.exporters.onnx_model import ExportSpec
    from actline.model_results import Evaluation
    from actline.runtime.devices import DeviceConfig
    from actline.runtime.graphs import Cost
    from actline.runtime.model_directory import ModelDirectory
    from actline.training.context import TrainingContext
    from actline.training.train_result import TrainResult


class ScorerTask(Task):
    name = train_name = evaluate_name = "scorer"
    image_name = "scatter"

    def train(self, context: TrainingContext, data: Path, **options: Any) -> TrainResult:
        from actline.tasks.scorer.train import train_scorer

        return train_scorer(context, data, **options)

    def evaluate(self, context: TrainingContext, data: Path, **options: Any) -> Evaluation:
        from actline.tasks.scorer.evaluate import evaluate_scorer

        return evaluate_scorer(context, data, **options)

    def compile(self, directory: ModelDirectory, device: DeviceConfig) -> None:
        from actline.tasks.scorer.predict import Scorer

        Scorer(directory, device).engine.compile()

    def measure_cost(self, directory: ModelDirectory) -> Cost:
        from actline.tasks.scorer.export import measure_scorer_cost

        return measure_scorer_cost(directory)

    def build_export(self, directory: ModelDirectory, level: Level | None) -> ExportSpec:
        from actline.tasks.scorer.export import build_scorer_export

        return build_scorer_export(directory)
