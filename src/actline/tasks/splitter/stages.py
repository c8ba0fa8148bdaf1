"""The splitter's two stages of training: each level's coherence scores, then the Perceiver."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from actline.models.coherence import MotionEncoder
from actline.progress import track_progress
from actline.results import Level
from actline.runtime.devices import DeviceConfig
from actline.runtime.torch_engine import TorchEngine
from actline.tasks.splitter.batches import (
    ClipBatch,
    ClipBatchSampler,
    WindowBatch,
    WindowBatchSampler,
)
from actline.tasks.splitter.config import SplitterTrainConfig
from actline.tasks.splitter.data import LabelledSequence
from actline.tasks.splitter.network import SplitterNetwork, build_level_graphs
from actline.tasks.splitter.peaks import BoundaryEvidence
from actline.tasks.splitter.predict import Splitter
from actline.tasks.splitter.validation import BoundaryMetric, SplitterOutput
from actline.training.context import TrainingContext
from actline.training.disk_array import DiskArray
from actline.training.loop import Stage
from actline.video.source import get_file_version


@dataclass(frozen=True)
class LevelData:
    """One level's training and validation sequences."""

    metric: BoundaryMetric
    config: SplitterTrainConfig
    training: list[LabelledSequence]
    validation: list[LabelledSequence]

    @property
    def level(self) -> Level:
        return self.metric.level

    @property
    def fingerprint(self) -> object:
        splits = self.training, self.validation
        return self.config, [
            [(s.item, s.item.media and get_file_version(s.item.media)) for s in rows]
            for rows in splits
        ]


def build_splitter(network: SplitterNetwork, level: Level, context: TrainingContext) -> Splitter:
    """Wrap `network` in a `Splitter` for inference with its current weights."""
    engine = TorchEngine(
        build_level_graphs(network, level), DeviceConfig(context.torch_device, "float32")
    )
    return Splitter(engine, level, network.levels[level])


class CoherenceStage(Stage):
    def __init__(
        self, network: SplitterNetwork, data: LevelData, revision: object, context: TrainingContext
    ) -> None:
        config = data.config
        self._level_data = data
        self._splitter = build_splitter(network, data.level, context)
        self._sampler = ClipBatchSampler(data.training, data.level, config)
        if config.freeze_stem and isinstance(
            encoder := network.encoders[data.level], MotionEncoder
        ):
            encoder.stem.requires_grad_(False)
        super().__init__(
            name=f"Coherence scores for {data.level}s",
            model=network.encoders[data.level],
            data=(data.fingerprint, revision),
            measure="AP",
            epochs=config.epochs,
            steps_per_epoch=max(
                sum(map(len, data.training)) // (config.batch_size * config.clip_length),
                config.min_steps,
            ),
            learning_rate=config.learning_rate,
        )

    def sample_batch(self, rng: Generator) -> ClipBatch:
        return self._sampler(rng)

    def compute_loss(self, batch: ClipBatch) -> Tensor:
        logits = self.model(batch.samples)[1]
        weight = logits.new_tensor(self._level_data.config.positive_weight)
        losses = binary_cross_entropy_with_logits(
            logits, batch.targets, reduction="none", pos_weight=weight
        )
        return losses[batch.mask].sum(1).mean()

    def validate(self) -> list[float]:
        data, splitter, outputs = self._level_data, self._splitter, []
        for sequence in data.validation:
            scores = np.concatenate(
                [chunk for _, chunk in splitter.score_samples(sequence.samples.iter_batches())]
            )
            evidence = BoundaryEvidence(scores, np.zeros(0), np.zeros(0))
            output = SplitterOutput.from_evidence(sequence, data.level, splitter.config, evidence)
            outputs.append(output.with_config(blend=0.0))
        return [data.metric.compute_ap(outputs)]


class PerceiverStage(Stage):
    """Trains the Perceiver on precomputed first-stage features and scores."""

    def __init__(
        self,
        network: SplitterNetwork,
        levels: Sequence[LevelData],
        revision: object,
        context: TrainingContext,
    ) -> None:
        self._levels = {data.level: data for data in levels}
        self._config = config = levels[0].config
        self._scratch = context.scratch
        self._splitters = {level: build_splitter(network, level, context) for level in self._levels}
        self._encoded = {data.level: self._encode(data.level, data.validation) for data in levels}
        self._samplers = [
            WindowBatchSampler(
                data.training, self._encode(data.level, data.training), data.level, data.config
            )
            for data in levels
            if config.perceiver_epochs
        ]
        self._perceiver = network.perceiver
        network.perceiver.requires_grad_(not config.queries_only).queries.requires_grad_(True)
        window_count = sum(
            len(sequence) / data.config.window for data in levels for sequence in data.training
        )
        super().__init__(
            name="Perceiver",
            model=network.perceiver,
            data=([data.fingerprint for data in levels], revision),
            measure="AP",
            epochs=config.perceiver_epochs,
            steps_per_epoch=max(
                int(window_count / config.perceiver_batch_size), config.perceiver_min_steps
            ),
            learning_rate=config.perceiver_learning_rate,
        )

    def sample_batch(self, rng: Generator) -> WindowBatch:
        return self._samplers[rng.integers(len(self._samplers))](rng)

    def compute_loss(self, batch: WindowBatch) -> Tensor:
        output, config = self._perceiver(batch.features, batch.valid, batch.level), self._config
        return self._perceiver.compute_loss(
            output,
            batch.targets,
            batch.scores,
            batch.valid,
            batch.level,
            config.alignment,
            config.every_layer_loss,
        )

    def validate(self) -> list[float]:
        """Return each level's AP from the proposals alone, which are all this stage changes."""
        return [
            data.metric.compute_ap([o.with_config(blend=1.0) for o in self.predict(level)])
            for level, data in self._levels.items()
        ]

    def predict(self, level: Level) -> list[SplitterOutput]:
        """Run the Perceiver on the validation sequences of `level`."""
        splitter, outputs = self._splitters[level], []
        for sequence, encoded in zip(
            self._levels[level].validation, self._encoded[level], strict=True
        ):
            evidence = splitter.propose_boundaries(
                (rows[:, :-2], rows[:, -2:]) for rows in encoded.iter_batches()
            )
            outputs.append(SplitterOutput.from_evidence(sequence, level, splitter.config, evidence))
        return outputs

    def _encode(self, level: Level, sequences: list[LabelledSequence]) -> list[DiskArray]:
        scored = (
            self._splitters[level].score_samples(s.samples.iter_batches())
            for s in track_progress(sequences, len(sequences), f"Scoring {level}s")
        )
        return [DiskArray.write(self._scratch, map(np.hstack, chunks)) for chunks in scored]
