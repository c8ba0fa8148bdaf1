"""The entries of matchers and taught recognisers in the task registry."""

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


class MatcherTask(Task):
    name = train_name = evaluate_name = "matcher"

    def train(self, context: TrainingContext, data: Path, **options: Any) -> TrainResult:
        from actline.tasks.matcher.train import train_matcher

        return train_matcher(context, data, **options)

    def evaluate(self, context: TrainingContext, data: Path, **options: Any) -> Evaluation:
        from actline.tasks.matcher.evaluate import evaluate_matcher

        return evaluate_matcher(context, data, **options)

    def compile(self, directory: ModelDirectory, device: DeviceConfig) -> None:
        from actline.tasks.matcher.predict import Matcher

        Matcher(directory, device).engine.compile()

    def measure_cost(self, directory: ModelDirectory) -> Cost:
        from actline.tasks.matcher.export import measure_matcher_cost

        return measure_matcher_cost(directory)

    def build_export(self, directory: ModelDirectory, level: Level | None) -> ExportSpec:
        from actline.tasks.matcher.export import build_matcher_export

        return build_matcher_export(directory)


class TaughtTask(Task):
    """A recogniser that `teach` builds from a matcher and a support set."""

    name = "recognizer"

    def matches(self, directory: ModelDirectory) -> bool:
        return directory.is_taught

    def measure_cost(self, directory: ModelDirectory) -> Cost:
        from actline.tasks.matcher.export import measure_taught_cost

        return measure_taught_cost(directory)

    def build_export(self, directory: ModelDirectory, level: Level | None) -> ExportSpec:
        from actline.tasks.matcher.export import build_taught_export

        return build_taught_export(directory)
