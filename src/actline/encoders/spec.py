"""The description of a pretrained encoder."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

from actline.encoders.sampling import CENTRE, ClipSampler, View
from actline.errors import UsageError
from actline.models.normalization import IMAGENET, Normalization
from actline.runtime.pretrained import PretrainedWeights
from actline.runtime.spec import Graph, Graphs, ModelSpec

if TYPE_CHECKING:
    from actline.models.backbone import Backbone


class TextSpec(NamedTuple):
    """How an encoder's text tower is used. In a prompt, {} stands for a label."""

    max_tokens: int
    label_prompt: str
    # Whether a text's embedding is the weights and bias of an image's logit, so there is no `HEAD`.
    is_linear: bool = False
    direction_prompts: tuple[str, ...] = ()  # averaged for search and for the probe
    pad_id: int | None = None  # if it was trained on padded texts, without an attention mask


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """A pretrained network that computes features for a clip and for each of its frames.

    An encoder's module imports torch only within functions, so that prediction runs without it.

    Attributes:
        name: Its name in options.
        aliases: Its other names, in commands and in stored models.
        title: Its display name in messages.
        trained_on: Its authors' training data.
        model_type: Its architecture, by the name in transformers.
        weights: Its pretrained weights.
        sampler: The frame count, image size and crop of its input.
        normalization: The mean and standard deviation of its input.
        any_frame_count: Whether it can read another number of frames than the sampler's.
        width: The feature dimension.
        graph_builder: Builds its `VIDEO` graph, and any `TEXT` and `HEAD`.
        graph_revision: Incremented when those graphs change, like `GRAPH_VERSION` for all models.
        text: None if it has no text tower.
        labels: The classes of its own classifier, if it has one. That is its `HEAD`.
        backbone_builder: Loads its layers for MQTSformer; None if they are incompatible.
        matcher_views: The views whose features a matcher averages.
        matcher_threshold: The least cosine similarity of a clip to a large taught class's centroid.
    """

    name: str
    aliases: tuple[str, ...] = ()
    title: str
    trained_on: str
    model_type: str
    weights: PretrainedWeights
    sampler: ClipSampler
    normalization: Normalization = IMAGENET
    any_frame_count: bool = False
    width: int
    graph_builder: Callable[[EncoderSpec], Graphs]
    graph_revision: int = 1
    text: TextSpec | None = None
    labels: tuple[str, ...] = ()
    backbone_builder: Callable[[EncoderSpec], Backbone] | None = None
    matcher_views: tuple[View, ...] = (CENTRE,)
    matcher_threshold: float = 0.52

    @property
    def is_built_in(self) -> bool:
        """Only a built-in encoder runs in int8, since no other's error has been measured."""
        return self.weights.directory is None

    @property
    def model(self) -> ModelSpec:
        """Its graphs other than the text tower."""
        revision = self.weights.revision, self.graph_revision, self.sampler
        return ModelSpec(self.name, revision, self.title, partial(self._build_graphs, text=False))

    @property
    def text_model(self) -> ModelSpec:
        """Its text tower, which is compiled only when a new text must be embedded."""
        title, build = f"the text tower of {self.title}", partial(self._build_graphs, text=True)
        return ModelSpec(f"{self.name}-text", self.weights.revision, title, build, self.weights)

    def _build_graphs(self, text: bool) -> Graphs:
        graphs = self.graph_builder(self)
        return {
            name: graph if self.is_built_in else replace(graph, quantizable=None)
            for name, graph in graphs.items()
            if (name == Graph.TEXT) == text
        }

    def load_backbone(self) -> Backbone:
        if not self.backbone_builder:
            raise UsageError(f"{self.title} cannot be the backbone of MQTSformer")
        return self.backbone_builder(self)

    def with_frames(self, frames: int) -> Self:
        if frames != self.sampler.frames and not self.any_frame_count:
            raise UsageError(f"{self.title} reads {self.sampler.frames} frames, not {frames}")
        return replace(self, sampler=replace(self.sampler, frames=frames))
