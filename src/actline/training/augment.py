"""Random augmentation of clips with torchvision. All frames of a clip share its parameters."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode
from torchvision.transforms import v2
from torchvision.tv_tensors import Video

from actline.encoders.sampling import ClipSampler
from actline.training.config import AugmentConfig
from actline.video.render import Pixels, Region
from actline.video.source import VideoSource

_SAMPLERS = {"rand", "randint", "uniform_", "normal_", "_sample_dirichlet"}
_DIRECTIONS = re.compile(
    r"left|right|clockwise|\b(c?cw|l|r|east|west|port|starboard|forehand|backhand|links|rechts"
    r"|gauche|droite|izquierda|derecha|sinistra|destra)\b"
)


class _ThreadSeed(TorchFunctionMode):
    """Seeds torchvision in this thread. It uses the global generator, which all threads share."""

    def __init__(self, random: Generator) -> None:
        self._generator = torch.Generator().manual_seed(int(random.integers(2**63)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        seeded = {"generator": self._generator} if func.__name__ in _SAMPLERS else {}
        return func(*args, **(kwargs or {}) | seeded)


def may_name_directions(labels: Iterable[str]) -> bool:
    """Return whether a flip may change a label. Numeric and non-ASCII labels are assumed to."""
    words = [re.sub(r"(?<=[a-z])(?=[A-Z])|[_\d]", " ", label).lower().strip() for label in labels]
    return any(not word or not word.isascii() or _DIRECTIONS.search(word) for word in words)


def sample_region(whole: Region, min_area: float, random: Generator) -> Region:
    image = torch.empty(1, whole.height, whole.width, device="meta")
    with _ThreadSeed(random):
        crop = v2.RandomResizedCrop(1, scale=(min_area, 1)).make_params([image])
    return Region(whole.x + crop["left"], whole.y + crop["top"], crop["width"], crop["height"])


def sample_view(
    video: VideoSource, sampler: ClipSampler, options: AugmentConfig, random: Generator
) -> Pixels:
    """Return a clip [T, H, W, 3] after temporal jitter, crop, flip, RandAugment and erasing."""
    indices = sampler.get_frame_indices(
        video, (video.start, video.end), random.random(sampler.frames)
    )
    pixels = sampler.read_pixels(
        video, indices, sample_region(video.region, options.min_area, random)
    )
    # As in the papers' recipes, each operation has probability 0.5 and a noisy magnitude.
    levels = random.normal(10 * options.magnitude, 5, random.binomial(options.randaugment, 0.5))
    transforms = [
        v2.RandomHorizontalFlip(0.5 if options.flip else 0),
        *(v2.RandAugment(1, round(n), 101, "bilinear", fill=128) for n in levels.clip(0, 100)),
        v2.RandomErasing(options.erasing, value=128),
    ]
    with _ThreadSeed(random):
        clip = v2.Compose(transforms)(Video(pixels.transpose(0, 3, 1, 2)))
    return np.ascontiguousarray(clip.permute(0, 2, 3, 1).numpy())


def mix_batch(
    pixels: Pixels, targets: NDArray[np.float32], options: AugmentConfig, random: Generator
) -> tuple[Pixels, NDArray[np.float32]]:
    """Apply MixUp or CutMix to a batch [B, T, H, W, 3] and its targets [B, C]."""
    alphas = {v2.MixUp: options.mixup, v2.CutMix: options.cutmix}
    if not (transforms := [kind(alpha=alpha) for kind, alpha in alphas.items() if alpha]):
        return pixels, targets
    order = random.permutation(len(pixels))  # Neighbours are mixed, and may be copies of one clip.
    clips = Video(pixels[order].transpose(0, 1, 4, 2, 3), dtype=torch.float32)
    with _ThreadSeed(random):
        transform = transforms[random.integers(len(transforms))]
        clips, mixed_targets = transform(clips, torch.from_numpy(targets[order]))
    return clips.round().byte().permute(0, 1, 3, 4, 2).contiguous().numpy(), mixed_targets.numpy()
