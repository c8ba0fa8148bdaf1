"""The transform from decoded frames to the input of a network."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from actline.models.normalization import IMAGENET, Colour


@dataclass(frozen=True)
class Preprocessing:
    """Uniform frame sampling, a centre crop, resizing and normalization.

    Attributes:
        image_size: The output's side, or its height and width.
        frames: The frame count of a clip. None keeps every frame.
        mean: Of pixel values in [0, 1].
        std: Their standard deviation.
        crop: The crop's side as a fraction of the shorter side. None resizes the whole image.
        clips: The number of consecutive clips into which a video is divided, if any.
    """

    image_size: int | tuple[int, int] = 224
    frames: int | None = None
    mean: Colour = IMAGENET[0]
    std: Colour = IMAGENET[1]
    crop: float | None = 1.0
    clips: int | None = None

    def __call__(self, pixels: Tensor) -> Tensor:
        """Transform one image or one video, which is uint8 or has float values in [0, 1].

        An image [3, H, W] gives [3, h, w], or a static clip if `frames` is set. A video
        [T, 3, H, W] gives [3, frames, h, w], or [clips, 3, frames, h, w].
        """
        if pixels.dim() not in (3, 4) or pixels.shape[-3] != 3 or not pixels.numel():
            raise ValueError(f"`pixels` must be [3, H, W] or [T, 3, H, W], not {[*pixels.shape]}")
        images = pixels.reshape(-1, *pixels.shape[-3:])
        if self.frames:
            count = self.frames * (self.clips or 1)
            images = images[(2 * torch.arange(count) + 1) * len(images) // (2 * count)]
        if self.crop:
            side = max(1, round(self.crop * min(images.shape[2:])))
            top, left = ((size - side) // 2 for size in images.shape[2:])
            images = images[:, :, top : top + side, left : left + side]
        images = images.float() if images.is_floating_point() else images / 255
        images = interpolate(images, self.image_size, mode="bilinear", antialias=True)
        mean, std = (images.new_tensor(each)[:, None, None] for each in (self.mean, self.std))
        images = (images - mean) / std
        if pixels.dim() == 3 and not self.frames:
            return images[0]
        if self.clips:
            images = torch.unflatten(images, 0, (self.clips, -1))
        return images.transpose(-4, -3).contiguous()

    def restore_pixels(self, clips: Tensor) -> Tensor:
        """Map normalized `clips` [..., 3, T, H, W] to values in [0, 255], as [..., T, H, W, 3].

        That is the input of every encoder, since inference graphs take decoded frames and a model
        may hold encoders with different normalizations.
        """
        mean, std = (255 * clips.new_tensor(each) for each in (self.mean, self.std))
        return clips.movedim(-4, -1) * std + mean
