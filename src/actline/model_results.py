"""The results of the commands that make, measure and describe models."""

from dataclasses import dataclass
from typing import Any

from actline.results import Level
from actline.serialization import Result


@dataclass(frozen=True)
class Trained(Result):
    """A saved model, its validation metrics by level or by method, and the skipped items."""

    model: str
    task: str
    method: str
    validation: dict[Any, dict[str, Any]]
    skipped: tuple[str, ...]
    duplicates: tuple[str, ...] | None = None


@dataclass(frozen=True)
class TeachResult(Result):
    """A taught model, and its leave-one-out accuracy over `count` examples."""

    model: str
    examples: dict[str, int]  # of each class
    accuracy: float | None  # None without two classes, one of them with two examples
    count: int
    confusions: list[dict[str, Any]]
    skipped: tuple[str, ...]
    # From marks, where `accuracy` is the frame accuracy, on the `held_out` recordings or parts.
    frame_accuracy: float | None = None
    edit: float | None = None
    f1: float | None = None
    held_out: str | None = None


@dataclass(frozen=True)
class Evaluation(Result):
    """Metrics over `count` items, as fractions. Those of other tasks are None."""

    task: str
    count: int
    # Splitters. The last three belong to particular benchmarks.
    level: Level | None = None
    f1: float | None = None
    precision: float | None = None
    recall: float | None = None
    ap: float | None = None
    miou: float | None = None
    mean_f1: float | None = None
    map: float | None = None
    # Timelines, whose `f1` is at an IoU of 0.5
    frame_accuracy: float | None = None
    edit: float | None = None
    labels: dict[str, dict[str, float | None]] | None = None  # detection metrics by label
    # People, who also have `frame_accuracy` if their boxes are labelled
    hota: float | None = None
    idf1: float | None = None
    mota: float | None = None
    # Recognisers
    top1: float | None = None
    top5: float | None = None
    mean_per_class: float | None = None
    known: float | None = None
    per_class: dict[str, float] | None = None
    mistakes: tuple[dict[str, Any], ...] | None = None  # the most confident ones
    # Matchers, whose count is of episodes
    way: int | None = None
    shot: int | None = None
    accuracy: float | None = None
    ci95: float | None = None
    # Scorers. The first is the mean over folds, and stays None where no fold defines it.
    spearman: float | None = None
    spearman_fisher_z: float | None = None
    spearman_pooled: float | None = None
    spearman_by_fold: dict[str, float | None] | None = None
    mae: float | None = None
    coverage: float | None = None
    # All
    baselines: dict[str, dict[str, float | None]] | None = None
    picture: str | None = None
    skipped: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        if self.task == "scorer":  # An undefined correlation is written as null.
            values |= {"spearman": self.spearman, "spearman_pooled": self.spearman_pooled}
        return values


@dataclass(frozen=True)
class ModelInfo(Result):
    """`gmacs` is for one view of one input, and a splitter's `labels` are its levels."""

    model: str
    task: str
    method: str
    parameters: int
    gmacs: float
    labels: tuple[str, ...]
    origin: str
    licence: str
    validation: dict[str, Any] | None = None


@dataclass(frozen=True)
class Exported(Result):
    """`difference` is the largest error between the file's outputs and PyTorch's, relative to 1."""

    model: str
    out: str
    inputs: dict[str, str]
    outputs: dict[str, str]
    megabytes: float
    difference: float


@dataclass(frozen=True)
class CacheInfo(Result):
    folder: str
    megabytes: float
    by_kind: dict[str, float]
    freed: float | None = None
