"""Rendering synthetic repetitions, with their labels, from real clips.

A scene has a background, a subject and a camera. The subject is an excerpt of a clip or an
articulated figure. Its pose follows a closed trajectory that varies with each repetition.
"""

import re
import zlib
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from scipy.interpolate import CubicSpline
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate

from actline.tasks.repetitions.features import HEIGHT, WIDTH, compute_motion_features
from actline.video.inputs import find_media, open_video

_DIRECTORIES = "ucf101/train", "jhmdb/train", "kth/train", "kinetics"
# Only these classes play at length, since the others hold unlabelled repetitions.
_APERIODIC_CLASSES = """Archery BalanceBeam BaseballPitch Basketball BasketballDunk catch golf jump
    kick_ball pick pour shoot_ball shoot_bow shoot_gun sit stand swing_baseball throw drop_kicking
    dunking_basketball javelin_throw using_segway""".split()
_POSE_WIDTH, _TRAJECTORY_LENGTH = 32, 64
_Y, _X = torch.meshgrid(torch.linspace(-1, 1, HEIGHT), torch.linspace(-1, 1, WIDTH), indexing="ij")


@dataclass(frozen=True)
class Clip:
    frames: np.ndarray  # grey [T, 2 * HEIGHT, 2 * WIDTH]
    energy: np.ndarray  # [T - 1, 6, 8], the change without camera motion
    is_aperiodic: bool
    is_validation: bool


class Scene(NamedTuple):
    frames: np.ndarray  # grey [T, HEIGHT, WIDTH]
    cycles: np.ndarray  # [repetitions, 2], the start and end in frames


def read_clips(data: Path) -> list[Clip]:
    """Read the start of each clip. An eighth of the source videos is held out for validation."""
    clips = []
    for file in (file for name in _DIRECTORIES for file in find_media(data / name)):
        batches = islice(open_video(file).iter_low_res_batches(2 * WIDTH, 2 * HEIGHT), 2)
        frames = np.concatenate([batch[..., 1] for _, batch in batches])
        small = frames.reshape(-1, HEIGHT, 2, WIDTH, 2).mean((2, 4), dtype=np.float32)
        energy = compute_motion_features(small)[:, 288:336].reshape(-1, 6, 8)
        group = re.search(r"g\d+|person\d+|$", file.stem)[0] or file.stem
        is_validation = zlib.crc32(f"{file.parent.name}/{group}".encode()) % 8 == 0
        clips.append(Clip(frames, energy, file.parent.name in _APERIODIC_CLASSES, is_validation))
    return clips


def sample_log_uniform(random: Generator, low: float, high: float) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def _sample_noise(random: Generator, length: int, width: int, interval: float) -> np.ndarray:
    """Smooth noise [length, width] of about unit variance, with irregularly spaced knots."""
    knots = np.cumsum(interval * random.uniform(0.4, 1.8, int(length / interval / 0.4) + 4))
    knots = knots[: np.searchsorted(knots, length + 4 * interval) + 2] - 2 * interval
    values = random.normal(0, 1, (len(knots), width))
    return CubicSpline(knots, values, bc_type="natural")(np.arange(length))


def _sample_drift(random: Generator, length: int, width: int, interval: float) -> np.ndarray:
    """Noise at three time scales, of which `interval` is the shortest."""
    return sum(
        0.15 * 2.5**n * _sample_noise(random, length, width, interval * 3**n) for n in range(3)
    )


def _sample_cycles(random: Generator, period: float, count: int) -> np.ndarray:
    pace = np.cumsum(random.normal(0, random.uniform(0, 0.07), count))
    jitter = random.normal(0, random.uniform(0, 0.2) * random.random() ** 0.5, count)
    durations = (period * np.exp(pace - pace.mean() + jitter)).clip(4)
    pause_probability = random.choice([0, 0, 0, 0.15, 0.5, 1])
    pauses = period * random.uniform(0.2, random.uniform(0.6, 2.5), count)
    pauses *= random.random(count) < pause_probability
    pauses[0] = random.choice([0, random.uniform(0, 50 + period)])
    ends = np.cumsum(durations + pauses)
    return np.stack([ends - durations, ends], 1)


def _compute_phase(random: Generator, cycles: np.ndarray, length: int) -> np.ndarray:
    """The fraction of the current repetition at each frame, with holds and uneven speed."""
    fractions = np.array([0, 0.03, 0.25, 0.48, 0.52, 0.75, 0.97, 1])
    shares = np.diff(fractions) * np.exp(random.normal(0, 0.25, 7))
    shares[[0, 3, 6]] += random.uniform(0, [0.2, 0.3, 0.2]) * (random.random(3) < 0.25)
    shares = shares * np.exp(random.normal(0, random.uniform(0, 0.25), (len(cycles), 7)))
    knots = np.pad(shares.cumsum(1) / shares.sum(1, keepdims=True), ((0, 0), (1, 0)))
    times = cycles[:, :1] + knots * np.diff(cycles)
    phases = np.arange(len(cycles))[:, None] + fractions
    return np.interp(np.arange(length), times.ravel(), phases.ravel()) % 1


def _sample_trajectory(random: Generator) -> np.ndarray:
    """A closed path [_TRAJECTORY_LENGTH + 1, _POSE_WIDTH] from its slowest point, which is 0."""
    angles = np.linspace(0, 2 * np.pi, _TRAJECTORY_LENGTH, endpoint=False)[:, None]
    gains = np.array([1, random.choice([0.1, 0.3, 0.8]), random.uniform(0, 0.25)])
    weights = random.normal(0, 1, (2, 3, _POSE_WIDTH)) * gains[:, None]
    weights[1] *= random.choice([0, 0.2, 1])  # Without sines, the path returns the way it came.
    harmonics = angles * [1, 2, 3]
    path = np.cos(harmonics) @ weights[0] + np.sin(harmonics) @ weights[1]
    if random.random() < 0.25:  # Pairs of limbs alternate.
        path[:, 12:18] = np.roll(path[:, 6:12], _TRAJECTORY_LENGTH // 2, 0)
    speed = np.linalg.norm(np.roll(path, 1, 0) - np.roll(path, -1, 0), axis=1)
    path = np.roll(path, -speed.argmin(), 0)
    return np.vstack([path, path[:1]]) - path[0]


def _compute_pose(
    random: Generator, phase: np.ndarray, cycles: np.ndarray, period: float
) -> Tensor:
    length = len(phase)
    trajectory = _sample_trajectory(random)
    pose = CubicSpline(np.linspace(0, 1, len(trajectory)), trajectory)(phase)
    variation = random.uniform(0, 0.45) * random.choice([0.2, 1, 1])
    pose *= 1 + variation * _sample_noise(random, length, _POSE_WIDTH, period)
    pose += 1.5 * variation * _sample_drift(random, length, _POSE_WIDTH, period / 3)
    # Outside the set, the subject may do something else.
    times = np.arange(length)[:, None]
    distance = np.maximum(cycles[0, 0] - times, times - cycles[-1, 1])
    activity = (distance / 20).clip(0, 1) * random.choice([0, 0.3, 1.2])
    pose += activity * _sample_drift(random, length, _POSE_WIDTH, random.uniform(5, 25))
    return torch.tensor(pose, dtype=torch.float32)[..., None, None]


def _resample(frames: Tensor, x: Tensor, y: Tensor) -> Tensor:
    grid = torch.stack(torch.broadcast_tensors(x, y), -1)
    frames = frames[:, None].expand(len(grid), -1, -1, -1)
    return grid_sample(frames, grid, padding_mode="reflection", align_corners=False)[:, 0]


def _interpolate_frames(frames: np.ndarray, positions: np.ndarray) -> Tensor:
    positions = positions.clip(0, len(frames) - 1.001)
    indices = positions.astype(int)
    weights = torch.tensor(positions - indices, dtype=torch.float32)[:, None, None]
    before, after = (torch.from_numpy(frames[i]).float() for i in (indices, indices + 1))
    return before.lerp_(after, weights)


def _draw_figure(random: Generator, canvas: Tensor, pose: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """A body with up to three jointed limbs, drawn as textured ellipses around x = y = 0."""
    size, amplitude = sample_log_uniform(random, 0.13, 0.6), sample_log_uniform(random, 0.15, 0.8)
    limb_count = random.choice([0, 1, 2, 2, 3])
    body_gain = size * amplitude * (random.choice([0.05, 0.3, 1]) if limb_count else 1.5)
    body = body_gain * pose[:, 0], body_gain * pose[:, 1]
    parts = [(*body, random.uniform(0, 6) + body_gain * pose[:, 2], size, random.uniform(0.4, 1))]
    limb_angle = random.uniform(0, 6)
    for limb in range(limb_count):
        joint_x, joint_y = (axis + size * random.normal(0, 0.4) for axis in body)
        angle = limb_angle + random.normal(0, 0.8)
        for segment in range(random.integers(1, 3)):
            angle = angle + amplitude * pose[:, 6 + 6 * limb + segment]
            radius = size * random.uniform(0.4, 0.8)
            dx, dy = radius * angle.cos(), radius * angle.sin()
            parts.append((joint_x + dx, joint_y + dy, angle, radius, random.uniform(0.2, 0.5)))
            joint_x, joint_y = joint_x + 2 * dx, joint_y + 2 * dy
    level, contrast = random.uniform(20, 235), sample_log_uniform(random, 8, 60)
    for center_x, center_y, angle, radius, aspect in parts:
        dx, dy, cos, sin = x - center_x, y - center_y, angle.cos() / radius, angle.sin() / radius
        u, v = dx * cos + dy * sin, (dy * cos - dx * sin) / aspect
        alpha = ((1 - u * u - v * v) * (10 * radius * aspect + 0.5) + 0.5).clamp_(0, 1)
        a, b, c, d = random.normal(0, 1 + 7 * radius, 4)
        texture = (a * u + b * aspect * v + c).sin_() * (c * u + d * aspect * v + a).sin_()
        canvas = canvas.lerp(level + contrast * (random.normal(0, 0.7) + texture), alpha)
    return canvas


def _draw_excerpt(
    random: Generator,
    canvas: Tensor,
    clip: Clip,
    phase: np.ndarray,
    pose: Tensor,
    x: Tensor,
    y: Tensor,
) -> Tensor:
    """Loop the part of `clip` that moves most, forwards and back or through a crossfade."""
    span = int(random.integers(4, min(len(clip.energy) // 2, 30 if clip.is_aperiodic else 8) + 1))
    starts = random.integers(0, len(clip.energy) - 2 * span + 1, 3)
    energies = [clip.energy[start : start + span].mean(0) ** 2 for start in starts]
    best = np.argmax([energy.sum() - 40 * np.median(energy) for energy in energies])
    start, energy = starts[best], energies[best] ** 2 + 1e-12
    # Each repetition turns at other frames, so that none is an exact copy.
    jitter = random.uniform(0, 0.25) * _sample_noise(random, len(phase), 2, len(phase) / 6).T
    if random.random() < 0.75:
        positions = (1 - np.cos(2 * np.pi * phase)) / 2 * (1 + jitter[0]) + 0.5 * jitter[1]
        frames = _interpolate_frames(clip.frames, start + span * positions)
    else:
        positions = start + span * (phase + 0.5 * jitter[0] + 0.3)
        fade = torch.tensor((phase / 0.3 - 0.7 / 0.3).clip(0), dtype=torch.float32)[:, None, None]
        frames = _interpolate_frames(clip.frames, positions)
        frames.lerp_(_interpolate_frames(clip.frames, positions - span), fade)
    center_y, center_x = (
        np.average((np.arange(len(profile)) + 0.5) / len(profile) * 2 - 1, weights=profile)
        for profile in (energy.sum(1), energy.sum(0))
    )
    warp = interpolate(pose[:, :24].reshape(-1, 2, 3, 4), (HEIGHT, WIDTH), mode="bilinear")
    warp = warp * sample_log_uniform(random, 0.008, 0.06)
    zoom = random.uniform(0.7, 1.5)
    x, y = zoom * x + warp[:, 0], zoom * y + warp[:, 1]
    alpha = (3 - 3 * (x * x + y * y) / random.uniform(0.4, 1.3) ** 2).clamp_(0, 1)
    return canvas.lerp(_resample(frames, x + center_x, y + center_y), alpha)


def _sample_camera(random: Generator, length: int, must_sway: bool) -> Tensor:
    """x, y, zoom and roll [4, T, 1, 1] of a camera that may drift, sway, shake and pan."""
    camera, times = np.zeros((length, 4)), np.arange(length)[:, None]
    if random.random() < (0.2 if must_sway else 0.45):
        camera += sample_log_uniform(random, 0.01, 0.15) * _sample_drift(
            random, length, 4, random.uniform(3, 15)
        )
    if random.random() < 0.2 or must_sway:
        period = sample_log_uniform(random, 5, 100)
        angles = 2 * np.pi * times / period * random.choice([1, 1, 1, 0.7, 2], 4) + random.uniform(
            0, 7, 4
        )
        camera += (
            min(sample_log_uniform(random, 0.01, 0.2), period / 80)
            * random.normal(0, 1, 4)
            * np.sin(angles)
        )
    if random.random() < 0.1:
        camera += random.normal(0, random.uniform(0.003, 0.03), (length, 4))
    camera[:, 2:] *= random.choice([0, 0.3])
    return torch.tensor(camera.T, dtype=torch.float32)[..., None, None]


def _draw_background(
    random: Generator, clips: list[Clip], x: Tensor, y: Tensor, is_busy: bool
) -> Tensor:
    length = len(x)
    if is_busy:
        clip = random.choice([clip for clip in clips if clip.is_aperiodic])
        last = len(clip.frames) - 1
        # It plays forwards and back at most once.
        positions = np.arange(length) * min(1, 2 * last / length) * random.uniform(0.5, 1)
        frames = _interpolate_frames(clip.frames, last - np.abs(positions - last))
    else:
        frames = torch.from_numpy(clips[random.integers(len(clips))].frames[-1:]).float()
    if random.random() < 0.12:  # The camera follows a subject that travels.
        speed = random.normal(0, 0.015) * (1 + 0.3 * _sample_noise(random, length, 1, 40))
        x = x + torch.tensor(speed.cumsum(), dtype=torch.float32)[:, None, None]
    zoom = random.uniform(0.75, 1)
    canvas = _resample(frames, zoom * x, zoom * y)
    canvas = canvas.lerp(canvas.mean(), random.choice([0, 0, 0, 0, 0, 0.5, 0.8, 1]))
    if random.random() < 0.12:  # Water or foliage
        ripples = _sample_drift(random, length, 12 * 16, random.uniform(1.5, 6))
        ripples = torch.tensor(ripples, dtype=torch.float32).view(-1, 1, 12, 16)
        canvas += (
            random.uniform(2, 20) * interpolate(ripples, (HEIGHT, WIDTH), mode="bilinear")[:, 0]
        )
    return canvas


def _degrade(random: Generator, frames: Tensor) -> np.ndarray:
    """Add flicker, sensor noise and the noise that an encoder renews at each key frame."""
    length, times = len(frames), torch.arange(len(frames))[:, None, None]
    frames = frames * min(1, random.uniform(0.25, 3))
    if random.random() < 0.25:
        bands = random.choice([0, 0, random.uniform(1, 9)]) * _Y
        wave = (2 * np.pi / sample_log_uniform(random, 2, 60) * times + bands).sin()
        lamp = (-random.choice([0, 2]) * ((_X - random.uniform(-1, 1)) ** 2 + _Y**2)).exp()
        base = frames if random.random() < 0.6 else 128
        frames = frames + sample_log_uniform(random, 0.02, 0.3) * wave * lamp * base
    noise = torch.from_numpy(random.standard_normal((length, HEIGHT, WIDTH), np.float32))
    if random.random() < 0.3:
        interval = round(sample_log_uniform(random, 8, 100))
        frames = frames + random.uniform(0.2, 1.5) * noise[times.flatten() // interval]
    frames = frames + sample_log_uniform(random, 0.1, 3) * random.choice([0, 1, 1]) * noise
    return frames.round().clamp(0, 255).byte().numpy()


def render_scene(
    random: Generator, clips: list[Clip], has_set: bool, must_sway: bool = False
) -> Scene:
    """Render one set, or without `has_set` a scene in which no movement occurs twice.

    With `must_sway` the camera moves periodically, and a scene without a set is often still.
    """
    period = sample_log_uniform(random, 5.5, 110)
    count = int(random.integers(3, np.clip(300 / period, 5, 20))) if has_set else 1
    cycles = _sample_cycles(random, period, count)
    if has_set:
        length = int(cycles[-1, 1] + random.choice([0, random.uniform(0, 50 + period)])) + 1
    else:
        length = int(random.integers(100, 300))
        cycles += random.uniform(-length, length)
    phase = _compute_phase(random, cycles, length)
    pose = _compute_pose(random, phase, cycles, period)
    camera_x, camera_y, zoom, roll = _sample_camera(random, length, must_sway)
    is_still = must_sway and not has_set and random.random() < 0.7
    if random.random() < 0.15:  # The camera follows the movement.
        gain = sample_log_uniform(random, 0.005, 0.06)
        camera_x, camera_y = camera_x + gain * pose[:, 0], camera_y + gain * pose[:, 1]
    x = (1 + zoom) * _X + roll * _Y + camera_x
    y = (1 + zoom) * _Y - roll * _X + camera_y
    is_busy = random.random() < (0.25 if has_set else 0.45) and not is_still
    canvas = _draw_background(random, clips, x, y, is_busy)
    if random.random() < 0.2:  # A bystander
        other = torch.tensor(_sample_drift(random, length, _POSE_WIDTH, random.uniform(6, 30)))
        other = other.float()[..., None, None]
        canvas = _draw_figure(random, canvas, other, 1.5 * x + random.uniform(-1.5, 1.5), 1.5 * y)
    travel = random.choice([0, 0, 0.1, 0.35]) * _sample_noise(random, length, 2, 4 * period + 30)
    offset_x, offset_y = (
        torch.tensor(travel + random.uniform(-0.35, 0.35, 2)).float().T[..., None, None]
    )
    x, y, kind = x + offset_x, y + offset_y, random.random() * (1 if has_set else 1.6) + is_still
    if kind < 0.5:
        canvas = _draw_figure(random, canvas, pose, x, y)
    elif kind < 1:
        canvas = _draw_excerpt(
            random, canvas, clips[random.integers(len(clips))], phase, pose, x, y
        )
    return Scene(_degrade(random, canvas), cycles if has_set else cycles[:0])
