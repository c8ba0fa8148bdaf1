"""The splitter's entry in the task registry."""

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


class SplitterTask(Task):
    name = train_name = evaluate_name = "splitter"
    has_levels = True
    has_precision = False

    def train(self, context: TrainingContext, data: Path, **options: Any) -> TrainResult:
        from actline.tasks.splitter.train import train_splitter

        return train_splitter(context, data, **options)

    def evaluate(self, context: TrainingContext, data: Path, **options: Any) -> Evaluation:
        from actline.tasks.splitter.evaluate import evaluate_splitter

        return evaluate_splitter(context, data, **options)

    def compile(self, directory: ModelDirectory, device: DeviceConfig) -> None:
        from actline.tasks.splitter.config import read_splitter_config
        from actline.tasks.splitter.predict import Splitter

        for level in read_splitter_config(directory)[1]:
            Splitter.load(directory.path, level, device)

    def get_labels(self, directory: ModelDirectory) -> tuple[str, ...]:
        with directory.parse_metadata(self.name) as metadata:
            return tuple(metadata["levels"])

    def measure_cost(self, directory: ModelDirectory) -> Cost:
        from actline.tasks.splitter.export import measure_splitter_cost

        return measure_splitter_cost(directory)

    def build_export(self, directory: ModelDirectory, level: Level | None) -> ExportSpec:
        from actline.tasks.splitter.export import build_splitter_export

        return build_splitter_export(directory, level)
