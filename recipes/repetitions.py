"""Train the built-in repetition network on synthetic scenes.

python -m recipes.repetitions DATA
"""

import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from actline.models.repetition_config import BLOCK_SIZE, FEATURE_WIDTHS, PERIODS
from actline.models.repetition_network import RepetitionLogits, RepetitionNetwork
from actline.runtime.devices import has_bfloat16
from actline.runtime.model_directory import save_model
from actline.tasks.repetitions.features import compute_motion_features
from actline.tasks.repetitions.predict import MODEL_DIRECTORY
from recipes.repetition_scenes import Clip, read_clips, render_scene, sample_log_uniform

_SEQUENCE_LENGTH, _BATCH_SIZE = 2 * BLOCK_SIZE, 3
_LEARNING_RATE = 4e-3
_SCENE_COUNT, _SWAY_SCENE_COUNT, _STEP_COUNT = 2000, 400, 2850


class Example(NamedTuple):
    features: np.ndarray  # [T, D]
    cycles: np.ndarray  # [repetitions, 2], the start and end in samples


def _render_example(index: int, clips: list[Clip]) -> Example:
    must_sway = index >= _SCENE_COUNT
    has_set = index % 5 == 0 if must_sway else index % 5 > 0
    frames, cycles = render_scene(np.random.default_rng((0, index)), clips, has_set, must_sway)
    features = compute_motion_features(np.concatenate([frames[:1], frames]).astype(np.float32))
    return Example(features.astype(np.float16), cycles)


def _retime(random: Generator, example: Example) -> Example:
    """Change the speed, and sometimes repeat frames as a frame rate converter does."""
    features, cycles = example.features.astype(np.float32), example.cycles
    stretch, hold = 1.0, random.choice([1.2, 1.25, 2, 3]) if random.random() < 0.1 else 1
    if random.random() < 0.4:
        stretch = sample_log_uniform(random, 0.55, 1.5 if random.random() < 0.7 else 3.2)
    if len(cycles):
        durations = np.diff(cycles)
        stretch = np.clip(stretch, 4 * hold / durations.min(), PERIODS[-1] / durations.max())
    if stretch != 1 or hold != 1:
        times = np.arange(int(len(features) * stretch)) // hold * hold / stretch
        indices = times.astype(int)
        remainder = (1 - times + indices).astype(np.float32)[:, None]
        totals = features.cumsum(0)[indices] - remainder * features[indices]
        features, cycles = np.diff(totals, axis=0), cycles * stretch
    if random.random() < 0.5:
        features, cycles = features[::-1], len(features) - cycles[::-1, ::-1]
    return Example(features * sample_log_uniform(random, 0.5, 1.6), cycles)


def _lengthen(random: Generator, example: Example) -> Example:
    """Loop some consecutive repetitions, since rendered sets have at most 20."""
    features, cycles = example
    first = random.integers(len(cycles) - 1)
    last = random.integers(first + 1, len(cycles))
    start, stop = cycles[[first, last], 0].round().astype(int)
    copies = int(random.uniform(150, 800) / (stop - start)) + 1
    shifts = (stop - start) * np.arange(copies)
    looped = (cycles[first:last] + shift for shift in shifts)
    return Example(
        np.concatenate([features[:start], *[features[start:stop]] * copies, features[stop:]]),
        np.concatenate([cycles[:first], *looped, cycles[last:] + shifts[-1]]),
    )


def _displace(random: Generator, example: Example) -> None:
    """Shift the feature grids in place from one repetition to the next, as if the subject moved."""
    grids = np.split(example.features, np.cumsum(FEATURE_WIDTHS), 1)[:3]
    for start, end in example.cycles.round().astype(int).clip(0):
        shift, fraction = random.integers(-1, 2, 2), random.uniform(0.3, 1)
        for grid, scale in zip(grids, (2, 1, 1), strict=True):
            if (cells := grid[start:end]).size:
                images = cells.reshape(-1, 6 * scale, 8 * scale)
                cells += fraction * (np.roll(images, scale * shift, (1, 2)) - images).reshape(
                    cells.shape
                )


def _augment(random: Generator, examples: list[Example]) -> Example:
    example = examples[random.integers(len(examples))]
    if len(example.cycles) > 5 and random.random() < 0.22:
        example = _lengthen(random, example)
    features, cycles = _retime(random, example)
    if random.random() < 0.25:
        _displace(random, Example(features, cycles))
    if len(cycles) > 3 and random.random() < 0.3:  # The recording stops within a repetition.
        features = features[: int(random.uniform(*cycles[-1]))]
    if random.random() < 0.45:  # Add the motion of a scene without repetitions.
        while len((other := examples[random.integers(len(examples))]).cycles):
            pass
        clutter = other.features[: len(features)].astype(np.float32)
        gain = random.uniform(0.2, 1.4) * min(1.5, features.std() / (clutter.std() + 1e-6))
        offset = random.integers(len(features) - len(clutter) + 1)
        features[offset : offset + len(clutter)] += gain * clutter
    return Example(features, cycles)


def _compose_sequence(random: Generator, examples: list[Example]) -> tuple[np.ndarray, ...]:
    """Join scenes with rests and cuts. Return features and the three targets of each sample."""
    parts, all_cycles, length = [], [], 0
    features, cycles = _augment(random, examples)
    while length < _SEQUENCE_LENGTH + 60:
        rest = np.zeros(
            (random.choice([1, random.integers(1, 130)]), features.shape[1]), np.float32
        )
        if random.random() < 0.3:
            rest += random.uniform(0, 0.01) * random.standard_normal(rest.shape, np.float32)
        if random.random() < 0.3:  # a cut that the shot splitter missed
            rest[random.choice([0, -1])] = 4 * features[random.integers(len(features))]
        parts += [features, rest]
        all_cycles += [(start, end, length + len(features)) for start, end in cycles + length]
        length += len(features) + len(rest)
        # An identical set follows at times, and must not count as one long repetition.
        if not len(cycles) or random.random() < 0.8:
            features, cycles = _augment(random, examples)
    times = np.arange(_SEQUENCE_LENGTH) + random.integers(60)
    active, boundary, log_period = np.zeros((3, _SEQUENCE_LENGTH), np.float32)
    for start, end, limit in all_cycles:
        is_inside = (times + 0.5 >= start) & (times + 0.5 < min(end, limit))
        active[is_inside], log_period[is_inside] = 1, np.log2(end - start)
        for edge in (start, end) if end < limit + 2 else (start,):
            peak = np.exp(-0.5 * ((times - edge) / (0.4 + 0.06 * (end - start))) ** 2)
            np.maximum(boundary, peak, out=boundary)
    return np.concatenate(parts)[times].astype(np.float32), active, boundary, log_period


def _compute_losses(
    logits: RepetitionLogits, active: Tensor, boundary: Tensor, log_period: Tensor
) -> Tensor:
    distances = log_period[..., None] - torch.tensor(np.log2(PERIODS), dtype=torch.float32)
    targets = (-0.5 * (distances / 0.1) ** 2).softmax(-1)
    period_loss = -(targets * logits.period.float().log_softmax(-1)).sum(-1)
    return torch.stack(
        [
            binary_cross_entropy_with_logits(logits.active.float(), active),
            2 * binary_cross_entropy_with_logits(logits.boundary.float(), boundary),
            0.5 * (period_loss * active).mean(),
        ]
    )


def train_network(
    network: RepetitionNetwork, examples: list[Example], schedule: Iterable[float], seed: int
) -> None:
    """Take a step for each item of `schedule`, which is the completed fraction of the training."""
    parameters = dict(network.named_parameters())
    hidden = {n for n, p in parameters.items() if p.dim() == 2 and min(p.shape) >= 64}
    optimizers = (
        torch.optim.Muon(
            [parameters[n] for n in sorted(hidden)],
            _LEARNING_RATE,
            0.05,
            adjust_lr_fn="match_rms_adamw",
        ),
        torch.optim.AdamW(
            [p for n, p in parameters.items() if n not in hidden], _LEARNING_RATE, fused=True
        ),
    )
    history = []
    for step, progress in enumerate(schedule):
        random = np.random.default_rng((seed, step))
        sequences = [_compose_sequence(random, examples) for _ in range(_BATCH_SIZE)]
        features, *targets = (
            torch.from_numpy(np.stack(part)) for part in zip(*sequences, strict=True)
        )
        with torch.autocast("cpu", enabled=has_bfloat16("cpu")):
            logits = network(features)
        losses = _compute_losses(logits, *targets)
        losses.sum().backward()
        torch.nn.utils.clip_grad_norm_(parameters.values(), 1)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(
                (step + 1) / 30, 1, 1.6 * (1 - progress)
            )
            optimizer.step()
            optimizer.zero_grad()
        history.append(losses.detach())
        if (step + 1) % 100 == 0:
            print(
                f"step {step + 1}: losses {torch.stack(history[-100:]).mean(0).numpy().round(3)}",
                flush=True,
            )


def save_network(network: RepetitionNetwork) -> None:
    """Replace the built-in model."""
    metadata = {
        "task": "repetitions",
        "origin": "trained by the actline project on loops made from UCF101, JHMDB, KTH and "
        "Kinetics-400",
        "licence": "MIT; the training data has its own terms",
    }
    shutil.rmtree(MODEL_DIRECTORY, ignore_errors=True)
    save_model(MODEL_DIRECTORY, metadata, network.state_dict())


def main(data: Path) -> None:
    clips = [clip for clip in read_clips(data) if not clip.is_validation]
    examples = [_render_example(index, clips) for index in range(_SCENE_COUNT + _SWAY_SCENE_COUNT)]
    torch.manual_seed(0)
    network = RepetitionNetwork()
    train_network(network, examples, np.arange(_STEP_COUNT) / _STEP_COUNT, seed=0)
    save_network(network)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
