"""The list of tasks. A new task is a package with a `Task` subclass, and an entry here."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

from actline.errors import InputError, UsageError
from actline.tasks.base import Task
from actline.tasks.matcher.task import MatcherTask, TaughtTask
from actline.tasks.recognizer.task import RecognizerTask
from actline.tasks.scorer.task import ScorerTask
from actline.tasks.splitter.task import SplitterTask
from actline.tasks.steps.task import StepsTask
from actline.tasks.tracker.task import TrackerTask

if TYPE_CHECKING:
    from actline.runtime.model_directory import ModelDirectory

# The first entry that matches a model directory handles it.
TASKS = [
    TaughtTask(),
    RecognizerTask(),
    MatcherTask(),
    SplitterTask(),
    ScorerTask(),
    StepsTask(),
    TrackerTask(),
]

Command = Literal["train", "evaluate"]


def list_tasks(command: Command) -> Mapping[str, Task]:
    """The tasks that `command` supports, by the name that it takes."""
    names = (task.train_name if command == "train" else task.evaluate_name for task in TASKS)
    return {name: task for name, task in zip(names, TASKS, strict=True) if name}


def get_task(name: str, command: Command) -> Task:
    tasks = list_tasks(command)
    if not isinstance(name, str) or name not in tasks:
        raise UsageError(f"task must be one of {', '.join(tasks)}, not {name!r}")
    return tasks[name]


def get_model_task(directory: ModelDirectory) -> Task:
    """The task of the model in `directory`."""
    for task in TASKS:
        if task.matches(directory):
            return task
    raise InputError(directory.path, f"has the unknown task {directory.task!r}")
