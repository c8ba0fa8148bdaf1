"""The recogniser's entry in the task registry."""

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


class RecognizerTask(Task):
    name = train_name = evaluate_name = "recognizer"
    image_name = "confusion"

    def train(self, context: TrainingContext, data: Path, **options: Any) -> TrainResult:
        from actline.tasks.recognizer.train import train_recognizer

        return train_recognizer(context, data, **options)

    def evaluate(self, context: TrainingContext, data: Path, **options: Any) -> Evaluation:
        from actline.tasks.recognizer.evaluate import evaluate_recognizer

        return evaluate_recognizer(context, data, **options)

    def compile(self, directory: ModelDirectory, device: DeviceConfig) -> None:
        from actline.runtime.engine import load_engine
        from actline.tasks.recognizer.heads import TrainedHead

        load_engine(TrainedHead(directory, device).extractor.main.model, device)

    def measure_cost(self, directory: ModelDirectory) -> Cost:
        from actline.tasks.recognizer.export import measure_recognizer_cost

        return measure_recognizer_cost(directory)

    def build_export(self, directory: ModelDirectory, level: Level | None) -> ExportSpec:
        from actline.tasks.recognizer.export import build_recognizer_export

        return build_recognizer_export(directory)
