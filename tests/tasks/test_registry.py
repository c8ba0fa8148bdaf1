"""A new task needs only a `Task` subclass and a registry entry."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import actline
from actline.exporters.onnx_model import ExportSpec
from actline.models.layers import FunctionModule
from actline.runtime.graphs import Cost
from actline.runtime.model_directory import ModelDirectory, save_model
from actline.runtime.sessions import open_session
from actline.tasks import registry
from actline.tasks.base import Task
from actline.training.train_result import TrainResult, build_provenance


class SignTask(Task):
    """Classifies a number by its side of the training mean."""

    name = train_name = evaluate_name = "sign"

    def train(self, context, data, *, offset=0):
        metadata = {"method": "mean", "labels": ["low", "high"], "validation": {}}
        mean = np.loadtxt(data, np.float32)[:, 0].mean(keepdims=True) + offset
        return TrainResult(metadata | build_provenance(data, pretrained=None), {"mean": mean})

    def evaluate(self, context, data, *, out, model):
        values, targets = np.loadtxt(data).T
        predictions = values > ModelDirectory.open(model).read_arrays("")["mean"]
        return actline.Evaluation(self.name, len(values), accuracy=np.mean(predictions == targets))

    def measure_cost(self, directory):
        return Cost(directory.read_arrays("")["mean"].size, 0.0)

    def build_export(self, directory, level):
        mean = torch.from_numpy(directory.read_arrays("")["mean"])
        module = FunctionModule(lambda mean, values: (values - mean,), mean)
        return ExportSpec(
            module, {"values": torch.rand(2, 1)}, ["logits"], {}, directory.get_labels()
        )


def test_registered_task_trains_evaluates_describes_and_exports(monkeypatch):
    monkeypatch.setattr(registry, "TASKS", [*registry.TASKS, SignTask()])
    np.savetxt("numbers.txt", [[1, 0], [2, 0], [4, 1], [9, 1]])
    assert actline.train("sign", "numbers.txt", out="model", offset=1).method == "mean"
    assert actline.evaluate("sign", "numbers.txt", model="model").accuracy == 0.75
    info = actline.info("model")
    assert (info.task, info.parameters, info.labels) == ("sign", 1, ("low", "high"))
    actline.export("model", out="model.onnx")
    session = open_session(Path("model.onnx"), 1)
    assert session.run(None, {"values": np.float32([[2], [7]])})[0].tolist() == [[-3], [2]]
    assert json.loads(session.get_modelmeta().custom_metadata_map["labels"]) == ["low", "high"]


def test_unknown_task_is_named_in_error():
    with pytest.raises(actline.UsageError, match="scorer, not 'timeline'"):
        actline.train("timeline", "data", out="model")
    with pytest.raises(actline.UsageError, match=r"timeline.*, not 'sign'"):
        actline.evaluate("sign", "data")
    save_model(Path("model"), {"task": "sign"}, {})
    with pytest.raises(actline.InputError, match="unknown task 'sign'"):
        actline.info("model")
