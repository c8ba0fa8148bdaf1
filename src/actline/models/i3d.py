"""Inception-v1 I3D (Carreira and Zisserman, 2017), with SALDL's Attention-Inc.

Layer names match the common PyTorch port, so that its Kinetics weights load unchanged.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool3d, pad

from actline.models.layers import IMAGENET, Standardize, zero_init

Triple = tuple[int, int, int]

INCEPTION_WIDTHS = {
    "3b": (64, 96, 128, 16, 32, 32),
    "3c": (128, 128, 192, 32, 96, 64),
    "4b": (192, 96, 208, 16, 48, 64),
    "4c": (160, 112, 224, 24, 64, 64),
    "4d": (128, 128, 256, 24, 64, 64),
    "4e": (112, 144, 288, 32, 64, 64),
    "4f": (256, 160, 320, 32, 128, 128),
    "5b": (256, 160, 320, 32, 128, 128),
    "5c": (384, 192, 384, 48, 128, 128),
}
_POOL_AFTER = {"3c": 3, "4f": 2}
_TOKEN_DIM = 64


def _pad_same(maps: Tensor, kernel: Sequence[int], stride: Sequence[int]) -> Tensor:
    """Apply TensorFlow's "same" padding, in which an odd remainder goes at the end."""
    padding: list[int] = []
    for size, kernel_size, step in zip(maps.shape[2:], kernel, stride, strict=True):
        total = max(kernel_size - (size % step or step), 0)
        padding = [total // 2, total - total // 2, *padding]
    return pad(maps, padding) if any(padding) else maps


def _max_pool(maps: Tensor, kernel: Triple, stride: Triple) -> Tensor:
    return max_pool3d(_pad_same(maps, kernel, stride), kernel, stride)


class ConvUnit(nn.Module):
    def __init__(self, in_dim: int, out_dim: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv3d = nn.Conv3d(in_dim, out_dim, kernel, stride, bias=False)
        self.bn = nn.BatchNorm3d(out_dim, eps=1e-3, momentum=0.01)

    def forward(self, maps: Tensor) -> Tensor:
        padded = _pad_same(maps, self.conv3d.kernel_size, self.conv3d.stride)
        return torch.relu(self.bn(self.conv3d(padded)))


class AttentionInc(nn.Module):
    """Self-attention over the four branches of an Inception module, one token per branch."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        self.read = nn.ModuleList(nn.Linear(width, _TOKEN_DIM) for width in widths)
        self.mix = nn.TransformerEncoderLayer(
            _TOKEN_DIM, 2, 2 * _TOKEN_DIM, dropout=0, batch_first=True, norm_first=True
        )
        self.write = nn.ModuleList(zero_init(nn.Linear(_TOKEN_DIM, width)) for width in widths)

    def forward(self, branches: list[Tensor]) -> list[Tensor]:
        tokens = [
            read(branch.mean((2, 3, 4))) for read, branch in zip(self.read, branches, strict=True)
        ]
        mixed = self.mix(torch.stack(tokens, 1)).unbind(1)
        return [
            branch + write(token)[..., None, None, None]
            for branch, write, token in zip(branches, self.write, mixed, strict=True)
        ]


class Inception(nn.Module):
    def __init__(self, in_dim: int, widths: Sequence[int], use_attention: bool) -> None:
        super().__init__()
        a, b, c, d, e, f = widths
        self.b0, self.b3b = ConvUnit(in_dim, a), ConvUnit(in_dim, f)
        self.b1a, self.b1b = ConvUnit(in_dim, b), ConvUnit(b, c, 3)
        self.b2a, self.b2b = ConvUnit(in_dim, d), ConvUnit(d, e, 3)
        self.attention = AttentionInc((a, c, e, f)) if use_attention else nn.Identity()
        self.width = a + c + e + f

    def forward(self, maps: Tensor) -> Tensor:
        pooled = _max_pool(maps, (3, 3, 3), (1, 1, 1))
        branches = [self.b0(maps), self.b1b(self.b1a(maps)), self.b2b(self.b2a(maps))]
        return torch.cat(self.attention([*branches, self.b3b(pooled)]), 1)


class I3D(nn.Module):
    features = 1024

    def __init__(self, attention_at: Collection[str] = ()) -> None:
        super().__init__()
        self.standardize = Standardize(*IMAGENET)
        self.Conv3d_1a_7x7 = ConvUnit(3, 64, 7, 2)
        self.Conv3d_2b_1x1, self.Conv3d_2c_3x3 = ConvUnit(64, 64), ConvUnit(64, 192, 3)
        in_dim = 192
        for name, widths in INCEPTION_WIDTHS.items():
            module = Inception(in_dim, widths, name in attention_at)
            self.add_module(f"Mixed_{name}", module)
            in_dim = module.width

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 [B, T, H, W, 3] -> the clip [B, 1024], and temporal features [B, T / 8, 1024]."""
        features = self.forward_features(self.normalize_pixels(pixels))
        return features.mean(1), features

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Map uint8 [..., T, H, W, 3] to the normalized [..., 3, T, H, W]."""
        images: Tensor = self.standardize(pixels.flatten(0, -4))
        return torch.unflatten(images, 0, pixels.shape[:-3]).transpose(-4, -3)

    def forward_features(self, maps: Tensor) -> Tensor:
        """Map normalized clips [B, 3, T, H, W] to temporal features [B, T / 8, 1024]."""
        maps = _max_pool(self.Conv3d_1a_7x7(maps), (1, 3, 3), (1, 2, 2))
        maps = _max_pool(self.Conv3d_2c_3x3(self.Conv3d_2b_1x1(maps)), (1, 3, 3), (1, 2, 2))
        for name in INCEPTION_WIDTHS:
            maps = self.get_submodule(f"Mixed_{name}")(maps)
            if kernel_size := _POOL_AFTER.get(name):
                maps = _max_pool(maps, (kernel_size, kernel_size, kernel_size), (2, 2, 2))
        return maps.mean((3, 4)).mT
