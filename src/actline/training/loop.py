"""The one training loop, on Lightning Fabric. A method supplies a `Stage`."""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.fabric.strategies.ddp import DDPStrategy
from lightning.fabric.strategies.single_device import SingleDeviceStrategy
from numpy.random import Generator
from torch import Tensor, nn

from actline.errors import ActlineError
from actline.files import write_atomically
from actline.models.layers import FunctionModule
from actline.parallel import get_input_worker_count, map_concurrently
from actline.progress import report_progress
from actline.runtime.devices import has_bfloat16
from actline.runtime.state_dicts import get_trainable_state
from actline.runtime.torch_engine import translate_memory_error
from actline.training.config import LoopConfig
from actline.training.context import TrainingContext
from actline.training.distributed import DistributedEnv
from actline.training.metric_logging import build_metric_name
from actline.training.plots import Curves

log = logging.getLogger("actline")

_CHECKPOINT_INTERVAL_FACTOR = 20  # times the duration of saving one
_LOG_INTERVAL = 50  # batches
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
_OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": partial(torch.optim.AdamW, fused=True),
    "adam": partial(torch.optim.Adam, fused=True),
    "sgd": torch.optim.SGD,
    "rmsprop": torch.optim.RMSprop,
    "adagrad": torch.optim.Adagrad,
}


@dataclass(kw_only=True)
class Stage(ABC):
    """Something to train. Only the parameters of `model` that require a gradient change.

    Attributes:
        data: Plain values that identify the training and validation items and their files.
            A stopped run resumes only if they are the same.
        measure: The name of the metric that `validate` returns.
        quiet: Whether to log no line for each epoch.
    """

    name: str
    model: nn.Module
    data: object
    measure: str
    epochs: int
    steps_per_epoch: int
    learning_rate: float
    quiet: bool = False

    @abstractmethod
    def sample_batch(self, rng: Generator) -> Any:
        """Draw one batch, on any thread."""

    @abstractmethod
    def compute_loss(self, batch: Any) -> Tensor: ...

    @abstractmethod
    def validate(self) -> Sequence[float]:
        """A score for each validation item, or one for all of them. Higher is better."""


def fit(stage: Stage, config: LoopConfig, context: TrainingContext) -> Curves:
    """Train, or resume from a checkpoint of the same training.

    Args:
        stage: What to train. Its model is left with the weights of the epoch that is kept.
        config: The optimiser, its schedule and the seed.
        context: The device and the other processes.

    Returns:
        The loss and the validation scores of every epoch.
    """
    with translate_memory_error("lower batch_size and raise accumulate"):
        loop = _Loop(stage, config, context)
        loop.run()
    stage.model.load_state_dict(loop.best, strict=False)
    stage.model.eval()
    if stage.epochs:
        context.curves.append(loop.curves)
    return loop.curves


def _launch(device: torch.device, distributed: DistributedEnv) -> Fabric:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    # Named environments, since Lightning would take a batch script's SLURM_NTASKS for a cluster.
    if distributed.world_size == 1:
        single, plugins = SingleDeviceStrategy(device), LightningEnvironment()
        fabric = Fabric(accelerator=device.type, strategy=single, devices=1, plugins=plugins)
    else:
        distributed.join()
        devices = [device] * distributed.per_node
        nodes = distributed.world_size // distributed.per_node
        strategy = DDPStrategy(
            parallel_devices=devices,
            cluster_environment=TorchElasticEnvironment(),
            find_unused_parameters=True,
        )
        fabric = Fabric(
            accelerator=device.type, strategy=strategy, devices=len(devices), num_nodes=nodes
        )
    fabric.launch()
    return fabric


class _Loop:
    def __init__(self, stage: Stage, config: LoopConfig, context: TrainingContext) -> None:
        self._stage, self._config, self._device = stage, config, torch.device(context.torch_device)
        self._checkpoint = context.allocate_checkpoint_path((stage.name, stage.data, config))
        self._fabric = _launch(self._device, context.distributed)
        repeat_count = sum(curves.name == stage.name for curves in context.curves)
        self._log_prefix = f"{stage.name} {repeat_count + 1}" if repeat_count else stage.name
        self._logger = context.logger if stage.epochs else None
        self.curves = Curves(stage.name, stage.measure, config.keep_epoch == "last")
        self.best: dict[str, Tensor] = {}
        trained = [p for p in stage.model.to(self._device).parameters() if p.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in trained if p.dim() > 1]},
            {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
        ]
        self._optimizer = _OPTIMIZERS[config.optimizer](
            groups, stage.learning_rate, weight_decay=config.weight_decay
        )
        self._uses_autocast = config.mixed_precision and has_bfloat16(self._device.type)

    def run(self) -> None:
        stage, curves, next_save_time = self._stage, self.curves, time.monotonic() + 1
        if not self._resume():
            self._validate()
        for epoch in range(len(curves.scores)):  # A resumed run logs its earlier epochs again.
            self._log_epoch(epoch)
        # The loss is the forward pass of what DDP wraps, which is how it sees the gradients.
        model = self._fabric.setup_module(
            FunctionModule(lambda _, batch: stage.compute_loss(batch), stage.model)
        )
        for epoch in range(len(curves.losses), stage.epochs):
            curves.losses.append(float(np.mean(list(self._train_epoch(model, epoch)))))
            self._validate()
            if self._fabric.is_global_zero and (save_start := time.monotonic()) >= next_save_time:
                self._save()
                next_save_time = time.monotonic() + max(
                    1, _CHECKPOINT_INTERVAL_FACTOR * (time.monotonic() - save_start)
                )
            self._log_epoch(epoch + 1)
            if not stage.quiet:
                log.info(
                    f"{stage.name}, epoch {epoch + 1} of {stage.epochs}: "
                    f"loss {curves.losses[-1]:.4f}, "
                    f"validation {stage.measure} {curves.mean_scores[-1]:.3f}"
                )

    def _log_epoch(self, epoch: int) -> None:
        """Epoch 0 is the validation before training."""
        score = float(np.mean(self.curves.scores[epoch]))
        metrics = {"epoch": epoch, f"validation {self._stage.measure}": score}
        metrics |= {"loss": self.curves.losses[epoch - 1]} if epoch else {}
        self._log_metrics(metrics, epoch * self._stage.steps_per_epoch)

    def _log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        if self._logger:
            prefix = self._log_prefix
            self._logger.log_metrics(
                {build_metric_name(prefix, n): v for n, v in metrics.items()}, step
            )
            self._logger.save()

    def _train_epoch(self, model: Any, epoch: int) -> Iterator[float]:
        stage, config, fabric = self._stage, self._config, self._fabric
        steps = stage.steps_per_epoch
        # Batches and dropout depend only on the epoch and step, as resuming needs.
        seed, rank = config.seed, fabric.global_rank
        torch.manual_seed(int(np.random.default_rng((seed, epoch, rank)).integers(2**63)))
        rngs = (np.random.default_rng((seed, epoch, step, rank)) for step in range(steps))
        threads = config.loaders or (get_input_worker_count() if self._device.type == "cuda" else 0)
        batches = (
            map_concurrently(stage.sample_batch, rngs, threads)
            if threads
            else map(stage.sample_batch, rngs)
        )
        for module in stage.model.train().modules():
            if config.frozen_batch_norm and isinstance(module, _BATCH_NORMS):
                module.eval()
        for step, batch in enumerate(batches, 1):
            accumulating = bool(step % config.accumulate) and step < steps
            with fabric.no_backward_sync(model, accumulating):
                with torch.autocast(self._device.type, torch.bfloat16, self._uses_autocast):
                    (loss,) = model(fabric.to_device(batch))
                if not loss.isfinite():
                    raise ActlineError(
                        f"training diverged in {stage.name}; lower its learning rate"
                    )
                fabric.backward(loss / config.accumulate)
            if not accumulating:
                per_epoch = math.ceil(steps / config.accumulate)
                self._update(
                    (epoch + math.ceil(step / config.accumulate) / per_epoch) / stage.epochs
                )
            report_progress(stage.name, (epoch + step / steps) / stage.epochs)
            if step == steps or not step % _LOG_INTERVAL:
                rate = self._optimizer.param_groups[0]["lr"]
                self._log_metrics(
                    {"batch loss": loss.item(), "learning rate": rate}, epoch * steps + step
                )
            yield loss.item()

    def _update(self, progress: float) -> None:
        """One step of the optimiser, after which the fraction `progress` of training is done."""
        config, final_rate = self._config, self._config.final_rate
        cosine = final_rate + (1 - final_rate) * (1 + math.cos(math.pi * progress)) / 2
        factor = min(progress / config.warm_up if config.warm_up else 1, cosine)
        for group in self._optimizer.param_groups:
            group["lr"] = self._stage.learning_rate * (factor if config.schedule == "cosine" else 1)
        if config.gradient_clip:
            nn.utils.clip_grad_norm_(self._stage.model.parameters(), config.gradient_clip)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _validate(self) -> None:
        model = self._stage.model.eval()
        # Batch normalization statistics differ between processes.
        for buffer in model.buffers() if self._fabric.world_size > 1 else ():
            torch.distributed.broadcast(buffer, 0)
        with (
            torch.no_grad(),
            torch.autocast(self._device.type, torch.bfloat16, self._uses_autocast),
        ):
            self.curves.scores.append(list(map(float, self._stage.validate())))
        if self.curves.selected_epoch == len(self.curves.scores) - 1:
            self.best = get_trainable_state(model)

    def _save(self) -> None:
        weights = get_trainable_state(self._stage.model), self._optimizer.state_dict(), self.best
        with (
            write_atomically(self._checkpoint) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            torch.save((*weights, self.curves.losses, self.curves.scores), file)

    def _resume(self) -> bool:
        try:
            stored = torch.load(self._checkpoint, "cpu", weights_only=True)
            model, optimizer, self.best, self.curves.losses, self.curves.scores = stored
        except Exception:  # A missing or damaged checkpoint only costs time.
            return False
        self._stage.model.load_state_dict(model, strict=False)
        self._optimizer.load_state_dict(optimizer)
        log.info(f"{self._stage.name}: resuming after epoch {len(self.curves.losses)}.")
        return True
