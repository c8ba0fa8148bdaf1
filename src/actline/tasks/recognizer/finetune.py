"""Training MQTSformer or MAPFormer."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from actline.errors import InputError, UsageError
from actline.models.feature_groups import Floats
from actline.models.mapformer import MapEncoder
from actline.models.mqtsformer import MqtsEncoder
from actline.parallel import get_input_worker_count, map_concurrently
from actline.progress import track_progress
from actline.runtime.devices import has_bfloat16
from actline.runtime.engine import load_engine
from actline.runtime.spec import Graph
from actline.runtime.state_dicts import get_trainable_state, read_weights
from actline.tasks.recognizer.data import DecodedClips, RecognizerBatchSampler, StoredTokens
from actline.tasks.recognizer.network import (
    build_partial_backbone_spec,
    build_recognizer_network,
    load_distilled_weights,
    load_pretrained,
)
from actline.tasks.recognizer.probe import Linear
from actline.training.context import TrainingContext
from actline.training.disk_array import DiskArray
from actline.training.loop import Stage
from actline.training.splits import Rows, Split
from actline.video.source import get_file_version

log = logging.getLogger("actline")

_MAX_STORED_BYTES = 2**33  # Above this, clips are decoded for every batch.
_MIN_STEPS = 10


class RecognizerStage(Stage):
    """`teacher` is probabilities [N, classes] to distil, and `init` PoolFormer's weights."""

    def __init__(
        self,
        clips: DecodedClips,
        class_ids: Rows,
        split: Split,
        teacher: Floats | None,
        init: Path | None,
        context: TrainingContext,
    ) -> None:
        config, class_count = clips.config, int(class_ids.max()) + 1
        training, self._validation = split
        self._clips = clips
        self._class_ids = class_ids
        self._context = context
        pretrained = load_pretrained(config)
        torch.manual_seed(config.seed)
        self.network = build_recognizer_network(config, class_count, pretrained).to(
            context.torch_device
        )
        if init:
            self._load_initial_weights(init)
        elif config.starts_distilled:
            self.network.tower.load_state_dict(load_distilled_weights())
        self._source = self._store_tokens(set(training.tolist())) or clips
        self._batches = RecognizerBatchSampler(
            self._source, training, class_ids, class_count, teacher, config
        )
        trains_encoder = any(p.requires_grad for p in self.network.tower.parameters())
        self.network.head.requires_grad_(not (config.probe_start and trains_encoder))
        super().__init__(
            name="MAPFormer" if config.network == "mapformer" else "MQTSformer",
            model=self.network,
            data=(
                clips.examples,
                training.tolist(),
                self._validation.tolist(),
                init and get_file_version(init),
            ),
            measure="top-1",
            epochs=config.epochs,
            steps_per_epoch=max(
                _MIN_STEPS,
                math.ceil(len(training) / config.batch_size / context.distributed.world_size),
            ),
            learning_rate=config.learning_rate,
        )

    def sample_batch(self, rng: Generator) -> tuple[Tensor, Tensor]:
        return self._batches(rng)

    def compute_loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        logits = self.network.head.compute_logits(*self._encode(batch[0]))
        return self.network.compute_loss(logits, batch[1], self._clips.config.label_smoothing)

    def validate(self) -> list[float]:
        rows, device = self._validation, self._context.torch_device
        features = (
            torch.from_numpy(array).flatten(0, 1).to(device)
            for array in self.extract_features(rows)
        )
        logits = self.network.head.compute_logits(*features).unflatten(0, (len(rows), -1))
        return list(logits.softmax(2).mean(1).argmax(1).cpu().numpy() == self._class_ids[rows])

    def set_head(self, head: Linear) -> None:
        weight, bias = map(torch.from_numpy, head)
        self.network.head.load_state_dict({"weight": weight, "bias": bias})

    def extract_features(self, rows: Rows) -> tuple[Floats, Floats]:
        """The encoder's output for the V fixed views: clips [N, V, D] and frames [N, V, T, D]."""
        config = self._clips.config
        device = torch.device(self._context.torch_device)
        distributed = self._context.distributed
        uses_autocast, outputs = config.mixed_precision and has_bfloat16(device.type), []
        # Sharding whole batches keeps the outputs independent of the number of processes.
        size = max(1, config.batch_size // len(self._clips.views))
        for batch in distributed.get_shard(np.split(rows, range(size, len(rows), size))):
            inputs = np.concatenate([self._source.read_fixed_views(row) for row in batch])
            with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, uses_autocast):
                encoded = self._encode(torch.from_numpy(inputs).to(device))
            outputs.append(
                [out.unflatten(0, (len(batch), -1)).float().cpu().numpy() for out in encoded]
            )
        clips, frames = zip(*distributed.gather(outputs), strict=True)
        return np.concatenate(clips), np.concatenate(frames)

    def get_weights(self) -> dict[str, Any]:
        self.network.head.requires_grad_(True)
        return get_trainable_state(self.network)

    def _encode(self, inputs: Tensor) -> tuple[Tensor, ...]:
        tower = self.network.tower
        if isinstance(self._source, StoredTokens) and isinstance(tower, MqtsEncoder):
            return tower.forward_from(inputs.float(), self._source.depth)[:2]
        return tuple(tower(inputs)[:2])

    def _load_initial_weights(self, weights: Path) -> None:
        if not isinstance(tower := self.network.tower, MapEncoder):
            raise UsageError("init takes PoolFormer's weights, for the method mapformer")
        stored = read_weights(weights)
        if len(skipped := tower.load_poolformer_weights(stored)) == len(stored):
            raise InputError(weights, "holds none of the weights of timm's PoolFormer")
        log.info(f"Loaded {len(stored) - len(skipped)} tensors; skipped {', '.join(skipped)}.")

    def _store_tokens(self, training: set[int]) -> StoredTokens | None:
        """Precompute each view's tokens for the frozen layers below the added ones."""
        clips, config, tower = self._clips, self._clips.config, self.network.tower
        if not (isinstance(tower, MqtsEncoder) and config.encoder and config.frozen) or config.lfam:
            return None
        depth = len(tower.host.layers) - config.added_layers
        view_bytes = 2 * config.frames * tower.host.tokens_per_frame * tower.host.width
        views = min(config.stored_views, _MAX_STORED_BYTES // view_bytes // len(self._class_ids))
        if depth <= 0 or config.mixup or config.cutmix or views < len(clips.views):
            return None
        engine = load_engine(
            build_partial_backbone_spec(config.encoder, depth), self._context.device
        )

        def store(row: int) -> DiskArray:
            rng = np.random.default_rng(row)
            random_view_count = views - len(clips.views) if row in training else 0
            view_pixels = [
                *clips.read_fixed_views(row),
                *(clips.read_random_view(row, rng) for _ in range(random_view_count)),
            ]
            tokens = (
                engine.run(Graph.VIDEO, pixels)[0][None].astype(np.float16)
                for pixels in view_pixels
            )
            return DiskArray.write(self._context.scratch, tokens)

        stored = map_concurrently(store, range(len(self._class_ids)), get_input_worker_count())
        return StoredTokens(
            list(track_progress(stored, len(self._class_ids), "Storing tokens")),
            len(clips.views),
            depth,
        )
