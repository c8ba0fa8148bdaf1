"""Extra encoders as PyTorch modules, for export."""

from typing import Any

import torch
from torch import Tensor, nn

from actline.encoders.sampling import ClipSampler, spread_positions
from actline.encoders.spec import EncoderSpec
from actline.runtime.graphs import build_batched_encoder


def resample_clips(pixels: Tensor, sampler: ClipSampler) -> Tensor:
    """Resample `pixels` [B, T, H, W, 3] to the frame count and image size of `sampler`."""
    if pixels.shape[1] != sampler.frames:
        pixels = pixels[:, spread_positions(pixels.shape[1], sampler.frames)]
    if pixels.shape[2] == sampler.side:
        return pixels
    images, size = pixels.flatten(0, 1).permute(0, 3, 1, 2).float(), (sampler.side, sampler.side)
    images = nn.functional.interpolate(images, size, mode="bilinear", antialias=True)
    return torch.unflatten(images.permute(0, 2, 3, 1), 0, pixels.shape[:2])


class ResampledEncoder(nn.Module):
    """An encoder that takes its own frames from a clip that several encoders share."""

    def __init__(self, encoder: nn.Module, sampler: ClipSampler) -> None:
        super().__init__()
        self.encoder, self.sampler = encoder, sampler

    def forward(self, pixels: Tensor) -> Any:
        return self.encoder(resample_clips(pixels, self.sampler))


class ExtraEncoder(ResampledEncoder):
    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(build_batched_encoder(spec.model).requires_grad_(False), spec.sampler)

    def forward(self, pixels: Tensor) -> Any:
        """[B, T, H, W, 3] -> [B, D]."""
        return super().forward(pixels)[0]
