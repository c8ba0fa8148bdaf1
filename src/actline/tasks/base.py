"""The interface through which `train`, `evaluate`, `info` and `export` reach a task."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from actline.errors import UsageError
from actline.results import Level

if TYPE_CHECKING:
    from actline.exporters.onnx_model import ExportSpec
    from actline.model_results import Evaluation
    from actline.runtime.devices import DeviceConfig
    from actline.runtime.graphs import Cost
    from actline.runtime.model_directory import ModelDirectory
    from actline.training.context import TrainingContext
    from actline.training.train_result import TrainResult


class Task:
    """One kind of model. `actline --help` imports every subclass, so methods import lazily."""

    name: ClassVar[str]  # the value of `task` in model.json
    train_name: ClassVar[str | None] = None  # the argument of `train`, if it supports the task
    evaluate_name: ClassVar[str | None] = None  # the same for `evaluate`
    image_name: ClassVar[str | None] = None  # the file stem of the plot that `evaluate` draws
    has_levels: ClassVar[bool] = False
    has_precision: ClassVar[bool] = True

    def matches(self, directory: ModelDirectory) -> bool:
        """Whether the model in `directory` belongs to this task."""
        return directory.task == self.name

    def train(self, context: TrainingContext, data: Path, **options: Any) -> TrainResult:
        raise NotImplementedError

    def evaluate(self, context: TrainingContext, data: Path, **options: Any) -> Evaluation:
        """`options` includes `out`, and `picture` if the task has an `image_name`."""
        raise NotImplementedError

    def compile(self, directory: ModelDirectory, device: DeviceConfig) -> None:
        """Compile the graphs of a newly trained model into the cache."""

    def get_labels(self, directory: ModelDirectory) -> tuple[str, ...]:
        return directory.get_labels()

    def measure_cost(self, directory: ModelDirectory) -> Cost:
        raise NotImplementedError

    def build_export(self, directory: ModelDirectory, level: Level | None) -> ExportSpec:
        """`level` is None unless the task `has_levels`."""
        raise UsageError(f"{directory.path} is a {self.name} model, which has no ONNX export")
