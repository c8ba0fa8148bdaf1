"""SALDL training. All variants and validation folds train as one batched ensemble."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from actline.errors import InputError
from actline.models import saldl
from actline.models.config import ScorerConfig
from actline.models.feature_groups import Floats
from actline.models.i3d import I3D
from actline.runtime.state_dicts import load_i3d_weights
from actline.tasks.scorer.config import ScorerTrainConfig, get_branch_widths
from actline.tasks.scorer.data import ScoreData
from actline.tasks.scorer.fit_scale import check_scores, fit_scale
from actline.tasks.scorer.linear_start import LinearModel
from actline.tasks.scorer.predict import compute_mean_appearance, read_i3d_clips
from actline.tasks.scorer.scale import Calibration, FloatArray, decode_bins
from actline.training.context import TrainingContext
from actline.training.grouping import find_groups
from actline.training.loop import Stage, fit
from actline.training.splits import Rows, assign_group_folds, sample_held_out_groups
from actline.video.source import get_file_version

_COVERAGE = 0.9
_MAX_STRETCH = 2.0
_MAX_EMBEDDINGS = 1000
_BATCH_SIZE = 64  # for prediction


@dataclass(frozen=True)
class AttemptFeatures:
    """Scored attempts with their durations and features."""

    data: ScoreData
    seconds: FloatArray
    features: Floats  # [N, S, C]; for I3D, which decodes on demand, a few thumbnails
    config: ScorerTrainConfig
    init: Path | None
    arrays: dict[str, Floats]  # the patch `filters` and the stage `template`, if they are used

    def select_rows(self, rows: Rows) -> Self:
        return replace(
            self,
            data=self.data.select_rows(rows),
            seconds=self.seconds[rows],
            features=self.features[rows],
        )

    def get_inputs(self, row: int, rng: Generator | None = None) -> NDArray[Any]:
        """Return the network input for attempt `row`, augmented if `rng` is given."""
        if self.config.backbone != "i3d":
            return np.asarray(self.features[row])
        pixels = read_i3d_clips(self.data.attempts[row].open(), self.config, rng)
        return (
            pixels[..., ::-1, :].copy()
            if rng and self.config.flip and rng.random() < 0.5
            else pixels
        )

    def get_groups(self, by_column: bool = True) -> list[str]:
        """Return group IDs. Without a `group` column, only duplicate videos share a group."""
        attempts = self.data.attempts
        if not by_column or len({attempt.group for attempt in attempts} - {None}) < 2:
            attempts = [replace(attempt, group=None, part=None) for attempt in attempts]
        labels = np.unique(self.features.mean(1), axis=0, return_inverse=True)[1]
        repeated = np.flatnonzero(np.bincount(labels) > 1)
        copies = (np.flatnonzero(labels == label).tolist() for label in repeated)
        return find_groups(attempts, copies=copies)


class _Variant(NamedTuple):
    """The settings among which validation selects."""

    shape: saldl.Shape
    sigma: float
    attention: str


class _Candidate(NamedTuple):
    """A variant's index and calibration, with their held-out mean squared error."""

    error: float
    variant: int
    calibration: Calibration
    scores: FloatArray  # predicted for the held-out rows


class ScorerStage(Stage):
    """Trains members indexed [variant, split].

    The first splits each hold out one fold; the last `config.members` are kept. With I3D, all
    members share the encoder and therefore one split.
    """

    def __init__(
        self, attempts: AttemptFeatures, groups: Sequence[str], context: TrainingContext
    ) -> None:
        data, config = attempts.data, attempts.config
        check_scores(data)
        if len(set(groups)) < 2:
            raise InputError(data.path, "contains only duplicates of one video")
        self._attempts = attempts
        self._config = config
        self._context = context
        self._groups = np.array(groups)
        self.scale, parts = fit_scale(data, config.bins)
        self._positions = self.scale.to_bins(parts)
        self._scores = data.get_column("score")
        frozen = config.backbone != "i3d"
        if frozen:
            folds = assign_group_folds(
                groups, min(config.validation_folds, len(set(groups))), config.seed
            )
            self._val_mask = folds == np.unique(folds)[:, None]  # [folds, N]
            self._train_mask = ~np.pad(self._val_mask, ((0, config.members), (0, 0)))
        else:
            held_out = sample_held_out_groups(groups, config.validation_share, config.seed)
            self._val_mask = np.isin(groups, list(held_out))[None]
            self._train_mask = np.repeat(~self._val_mask, config.members, 0)
        sigmas = config.sigmas or ((self.scale.bins - 1) / 12, (self.scale.bins - 1) / 6)
        labels = list(product(config.shapes, sigmas))[: 1 if config.regression else None]
        attentions = ("none", "pnta") if config.attention == "auto" else (config.attention,)
        self._variants = [_Variant(*label, a) for a, label in product(attentions, labels)]
        width = attempts.features.shape[2] if frozen else I3D.features
        model_config = replace(
            config.extract_subset(ScorerConfig),
            features=width,
            branches=get_branch_widths(config) if frozen else (),
            parts=parts.shape[1],
            bins=self.scale.bins,
        )
        torch.manual_seed(config.seed)
        self.network = saldl.SALDL(model_config, len(self._variants) * len(self._train_mask))
        self.metrics: dict[str, Any] = {}
        self.held_out_scores: FloatArray = np.zeros(0)  # set by `train`
        if pnta := self.network.head.pnta:
            gates = torch.tensor([variant.attention != "none" for variant in self._variants])
            pnta.gates[:, 0, 0] = gates.repeat_interleave(len(self._train_mask))
        # Each member's linear prediction [E, N, J], which never depends on that row's score
        self._starts = np.zeros((self.network.head.members, *parts.shape), np.float32)
        if frozen:
            self._init_linear()
        elif attempts.init and self.network.tower:
            load_i3d_weights(self.network.tower, attempts.init)
        self._rows = np.flatnonzero(self._train_mask.any(0))
        super().__init__(
            name="SALDL",
            model=self.network,
            data=(data.attempts, groups, attempts.init and get_file_version(attempts.init)),
            measure="R2",
            epochs=config.epochs,
            steps_per_epoch=max(
                config.min_steps,
                math.ceil(len(self._rows) / config.batch_size / context.distributed.world_size),
            ),
            learning_rate=config.learning_rate,
            quiet=frozen,
        )

    def train(self) -> Calibration:
        """Fit all members, then reduce `network` to those that are kept."""
        self.metrics["epoch"] = fit(self, self._config, self._context).selected_epoch
        _, index, calibration, self.held_out_scores = self._select_best()
        shape, sigma, attention = self._variants[index]
        if not self._config.regression:
            self.metrics |= {"shape": shape, "sigma": round(sigma, 3)}
        selected = {"decoding": calibration.decoding, "attention": attention}
        self.metrics |= selected
        if attention == "none":
            self.metrics.pop("attention_overlap", None)
        stop, member_count = (index + 1) * len(self._train_mask), self.network.head.members
        shared = ("head.centre", "tower.")
        state = {
            name: tensor
            if name.startswith(shared) or len(tensor) < member_count
            else tensor[stop - self._config.members : stop]
            for name, tensor in self.network.state_dict().items()
            if attention != "none" or not name.startswith("head.pnta.")
        }
        config = self.network.config.override(selected)
        self.network = saldl.SALDL(config).to(self._context.torch_device).eval()
        self.network.load_state_dict(state)
        return calibration

    def sample_batch(self, rng: Generator) -> tuple[Tensor, ...]:
        rows = rng.permutation(self._rows)[: self._config.batch_size]
        inputs = np.stack([self._attempts.get_inputs(row, rng) for row in rows.tolist()])
        mask = np.tile(self._train_mask[:, rows], (len(self._variants), 1))
        positions = self._positions[rows].astype(np.float32)
        return tuple(map(torch.from_numpy, (inputs, positions, mask, self._starts[:, rows])))

    def compute_loss(self, batch: tuple[Tensor, ...]) -> Tensor:
        (inputs, positions, mask, starts), bins = batch, self.scale.bins
        logits, outputs, _ = self.network.head(self._encode(inputs), start=starts)
        if self._config.regression:
            losses = (logits[..., 0].float() - positions / (bins - 1)).square().sum(2)
        else:
            targets = [saldl.build_soft_labels(positions, bins, *v[:2]) for v in self._variants]
            labels = torch.stack(targets).repeat_interleave(len(self._train_mask), 0)
            losses = saldl.distribution_loss(logits.float(), labels)
        if self._config.has_pnta_loss:
            losses = losses + self._config.pnta_weight * saldl.pnta_loss(outputs.float())
        return torch.sum((losses * mask).sum(1) / mask.sum(1).clamp_min(1))

    def validate(self) -> list[float]:
        return [1 - self._select_best().error / self._scores.var()]

    @torch.no_grad()
    def extract_features(self, attempts: AttemptFeatures, rows: Rows) -> Floats:
        context = self._context
        inputs = (
            torch.from_numpy(attempts.get_inputs(row))[None]
            for row in context.distributed.get_shard(rows.tolist())
        )
        features = (self._encode(x.to(context.torch_device))[0] for x in inputs)
        return np.stack(context.distributed.gather(x.float().cpu().numpy() for x in features))

    @torch.no_grad()
    def predict_distributions(self, features: Floats, starts: Floats | None = None) -> Floats:
        """Return each member's distributions, [E, N, J, m]. See `ScoreHead` for `starts`."""
        head, device, chunks = self.network.head, self._context.torch_device, []
        for index in range(0, len(features), _BATCH_SIZE):
            rows = slice(index, index + _BATCH_SIZE)
            start = None if starts is None else torch.from_numpy(starts[:, rows]).to(device)
            logits, _, attention = head(torch.from_numpy(features[rows]).to(device), start=start)
            chunks.append(head.to_distributions(logits.float()).cpu().numpy())
            if head.config.attention_heads > 1:
                overlap = float(saldl.compute_attention_overlap(attention))
                self.metrics["attention_overlap"] = round(overlap, 3)
        return np.concatenate(chunks, 1)

    def fit_known_range(self) -> dict[str, NDArray[Any]]:
        """Return the training embeddings and the similarity and duration limits of `known`."""
        rows = np.random.default_rng(0).permutation(len(self._groups))[:_MAX_EMBEDDINGS]
        seconds = self._attempts.seconds
        embeddings = compute_mean_appearance(
            self.extract_features(self._attempts, rows), self._config
        )
        groups = self._groups[rows]
        nearest = np.where(groups[:, None] != groups, embeddings @ embeddings.T, -1).max(1)
        gap = 1 - np.percentile(nearest, 5)
        return {
            "known.floor": np.array([1 - gap - min(gap + 0.02, 0.1)], np.float32),
            "known.seconds": np.array([seconds.min() / 2, seconds.max() * 2], np.float32),
            "known.looks": np.array(embeddings, np.float32),
        }

    def _encode(self, inputs: Tensor) -> Tensor:
        tower = self.network.tower
        return self.network.forward_features(tower.normalize_pixels(inputs) if tower else inputs)

    def _init_linear(self) -> None:
        config, head = self._config, self.network.head
        model = LinearModel(self._attempts.features, config)
        head.centre.copy_(torch.from_numpy(model.centre if config.stages else model.centre[0]))
        head.projection.copy_(torch.from_numpy(model.fit_projection(config.width)))
        if not config.linear_start:
            return
        fits = [model.fit(self._positions, m) for m in self._train_mask[: len(self._val_mask) + 1]]
        fits += fits[-1:] * (config.members - 1)
        # In-sample predictions are nearly exact, and would leave the heads nothing to learn.
        self._starts[:] = [each.predictions for each in fits] * len(self._variants)
        weight, bias, predictions, self.metrics["cues"] = fits[-1]
        head.start_weight.copy_(torch.from_numpy(weight if config.stages else weight.sum(0)))
        head.start_bias.copy_(torch.from_numpy(bias))
        rmse = np.sqrt(np.mean((predictions - self._positions) ** 2, 0))
        # Values below 0.5 would quantize to the bins.
        head.start_spread.copy_(torch.from_numpy(rmse.clip(0.5)[:, None]))

    def _select_best(self) -> _Candidate:
        rows, config = np.flatnonzero(self._val_mask.any(0)), self._config
        features = self.extract_features(self._attempts, rows)
        outputs = self.predict_distributions(features, self._starts[:, rows])
        outputs = outputs.reshape(len(self._variants), -1, *outputs.shape[1:])
        held_out = outputs[:, self._val_mask.argmax(0)[rows], np.arange(len(rows))]
        supported = ["expectation"] if config.regression else ["expectation", "argmax"]
        decodings = [config.decoding] if config.decoding else supported
        candidates = (
            self._calibrate(variant, decoding, held_out[variant], rows)
            for variant, decoding in product(range(len(held_out)), decodings)
        )
        return min(candidates, key=lambda choice: choice.error)

    def _calibrate(
        self, variant: int, decoding: str, distributions: Floats, rows: Rows
    ) -> _Candidate:
        predicted, actual = decode_bins(distributions, decoding), self._positions[rows]
        means, stretch = np.zeros((2, actual.shape[1])), 1.0
        if self._config.calibrate:
            means = np.array([predicted.mean(0), actual.mean(0)])
            x, y = (predicted - means[0]).sum(1), (actual - means[1]).sum(1)
            stretch = float(np.clip(x @ y / (x @ x + 1e-9), 1, _MAX_STRETCH))
        calibration = Calibration(decoding, means[0].tolist(), means[1].tolist(), stretch, 0.0)
        difficulty = self._attempts.data.get_column("difficulty")[rows]
        scores = self.scale.compute_score(calibration.decode_positions(distributions), difficulty)
        errors = np.abs(scores - self._scores[rows])
        spreads = self.scale.compute_spread(distributions, difficulty) + 1e-9
        # The Weibull quantile has the finite-sample correction of conformal prediction.
        factor = np.quantile(errors / spreads, _COVERAGE, method="weibull")
        spread = float(spreads.mean())
        calibration = replace(calibration, half_width=float(factor * spread), spread=spread)
        return _Candidate(float(np.mean(errors**2)), variant, calibration, scores)
