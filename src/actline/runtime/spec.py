"""Descriptions of models, from which either engine can build them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from actline.runtime.cache import hash_key
from actline.runtime.devices import DeviceConfig
from actline.runtime.pretrained import PretrainedWeights

if TYPE_CHECKING:
    from torch import Tensor, nn

# Increment when a change to a model, its input or the compiler changes outputs, and then run
# `python -m recipes.templates`.
GRAPH_VERSION = 6


class Graph(StrEnum):
    """The parts of a model that run at different times."""

    VIDEO = auto()  # one clip's pixels to its features
    TEXT = auto()  # tokens to embeddings
    POOL = auto()  # the features of frames to that of their clip
    HEAD = auto()  # features to predictions
    SCORES = auto()  # a splitter's first stage
    PROPOSALS = auto()  # and its second
    DESCRIBE = auto()  # the methods of these names in a matcher
    EMBED = auto()
    COMPARE = auto()
    WEIGH = auto()
    DETECT = auto()  # one image's pixels to its people's scores and boxes


@dataclass(frozen=True)
class GraphSpec:
    """A module that runs as one graph. Its `forward` takes tensors and returns a tuple of them."""

    module: nn.Module
    example: tuple[Tensor, ...]
    dynamic_axes: dict[int, tuple[int, ...]] = field(default_factory=dict)  # by input position
    # For int8: the submodule whose linear layers may be quantized, and its calibration inputs.
    quantizable: nn.Module | None = None
    calibration: Iterable[tuple[Tensor, ...]] = ()
    resnet: nn.Module | None = None  # with `quantizable`: a submodule for `quantize_resnet`
    is_capturable: bool = False  # as a CUDA graph: it never reads a value back from the device


Graphs = dict[Graph, GraphSpec]
Outputs = list[NDArray[Any]]


@dataclass(frozen=True)
class ModelSpec:
    """A model that has not been built yet. It can be pickled, to be built in another process.

    Attributes:
        name: A short name for its kind.
        revision: Plain values that change with its weights and its shape.
        title: Its display name in messages.
        build: A module-level function, or a partial of one, that returns its graphs.
        tokenizer: The weights whose `tokenizer.json` its text graph needs.
    """

    name: str
    revision: Hashable
    title: str = field(compare=False)
    build: Callable[[], Graphs] = field(compare=False)
    tokenizer: PretrainedWeights | None = None

    def get_cache_key(self, device: DeviceConfig) -> str:
        """Return a cache key. Engines with equal keys compute equal outputs."""
        return hash_key((GRAPH_VERSION, self.name, self.revision, device.key))


class Engine(ABC):
    """Runs a model's graphs on arrays, from any thread."""

    @abstractmethod
    def run(self, graph: Graph, *inputs: NDArray[Any]) -> Outputs: ...

    def run_batch(self, clips: Sequence[NDArray[Any]]) -> list[Outputs]:
        """The outputs of `Graph.VIDEO` for each clip, which do not depend on the other clips."""
        # One call for each clip, since int8 takes its scale from the whole input.
        return [self.run(Graph.VIDEO, clip) for clip in clips]

    @abstractmethod
    def get_tokenizer_path(self) -> Path: ...

    def compile(self) -> None:  # noqa: B027
        """Compile the graphs, unless they are cached on this machine."""

    def preload(self) -> None:  # noqa: B027
        """Start loading the graphs in the background."""

    def release(self, graph: Graph) -> None:  # noqa: B027
        """Free a graph's memory until it is next needed."""
