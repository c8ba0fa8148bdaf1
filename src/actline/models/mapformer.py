"""MAPFormer (Lu and Zhi): PoolFormer with max and average pooling and separable embeddings."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, max_pool2d

from actline.models.classifier import Classifier, LinearHead
from actline.models.config import MapConfig, Mixer
from actline.models.layers import Standardize, check_shape, drop_path
from actline.models.normalization import IMAGENET
from actline.models.preprocessing import Preprocessing

WIDTHS = (64, 128, 320, 512)


def _avg_pool(maps: Tensor) -> Tensor:
    return avg_pool2d(maps, 3, 1, 1, count_include_pad=False)


def _max_pool(maps: Tensor) -> Tensor:
    return max_pool2d(maps, 3, 1, 1)


def mix_tokens(maps: Tensor, mixer: Mixer, subtract: bool = True) -> Tensor:
    """Apply the parameter-free token mixer to [B, C, H, W]."""
    match mixer:
        case "average":
            pooled = _avg_pool(maps)
        case "max":
            pooled = _max_pool(maps)
        case "serial":
            pooled = _max_pool(_avg_pool(maps))
        case _:
            pooled = (_avg_pool(maps) + _max_pool(maps)) / 2
    return pooled - maps if subtract else pooled


def build_separable_conv(in_dim: int, out_dim: int) -> nn.Sequential:
    """Build DsConvPE, a depthwise separable embedding with stride 2."""
    return nn.Sequential(
        nn.Conv2d(in_dim, in_dim, 3, 2, 1, groups=in_dim, bias=False), nn.Conv2d(in_dim, out_dim, 1)
    )


class Block(nn.Module):
    def __init__(self, width: int, rate: float, config: MapConfig) -> None:
        super().__init__()
        self.rate, self.config = rate, config
        if config.mixer != "none":
            self.norm1 = nn.GroupNorm(1, width)
            self.scale1 = nn.Parameter(torch.full((width,), config.layer_scale))
        self.norm2 = nn.GroupNorm(1, width)
        self.scale2 = nn.Parameter(torch.full((width,), config.layer_scale))
        self.fc1, self.fc2 = nn.Conv2d(width, 4 * width, 1), nn.Conv2d(4 * width, width, 1)
        for layer in (self.fc1, self.fc2):
            assert layer.bias is not None
            nn.init.trunc_normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)

    def forward(self, maps: Tensor) -> Tensor:
        if self.config.mixer != "none":
            mixed = mix_tokens(self.norm1(maps), self.config.mixer, self.config.subtract)
            maps = maps + drop_path(mixed * self.scale1[:, None, None], self.rate, self.training)
        expanded = self.fc2(nn.functional.gelu(self.fc1(self.norm2(maps))))
        return maps + drop_path(expanded * self.scale2[:, None, None], self.rate, self.training)


class MapEncoder(nn.Module):
    """MAPFormer without its head."""

    features = WIDTHS[-1]

    def __init__(self, config: MapConfig) -> None:
        super().__init__()
        self.standardize = Standardize(*IMAGENET)
        rates = iter(torch.linspace(0, config.drop_path, sum(config.depths), device="cpu").tolist())
        embeddings: list[nn.Module] = [nn.Conv2d(3, WIDTHS[0], 7, 4, 2)]
        conv = partial(nn.Conv2d, kernel_size=3, stride=2, padding=1)
        downsample = conv if config.embedding == "ordinary" else build_separable_conv
        embeddings += [downsample(*dims) for dims in pairwise(WIDTHS)]
        self.stages = nn.Sequential()
        for embedding, width, depth in zip(embeddings, WIDTHS, config.depths, strict=True):
            blocks = nn.Sequential(*(Block(width, next(rates), config) for _ in range(depth)))
            self.stages.append(nn.Sequential(OrderedDict(embedding=embedding, blocks=blocks)))
        self.norm = nn.GroupNorm(1, self.features)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Images as clips [B, T, H, W, 3] -> the mean over frames [B, D], and frames [B, T, D]."""
        maps = self.compute_maps(self.standardize(pixels.flatten(0, 1)))
        frames = maps.mean((2, 3)).unflatten(0, pixels.shape[:2])
        return frames.mean(1), frames

    def compute_maps(self, images: Tensor) -> Tensor:
        """Normalized images [N, 3, H, W] -> the last stage's maps [N, D, H / 32, W / 32]."""
        maps: Tensor = self.norm(self.stages(images))
        return maps

    def load_poolformer_weights(self, poolformer: Mapping[str, Tensor]) -> list[str]:
        """Load the matching tensors of a timm PoolFormer and return the names of the others."""
        renames = {
            r"^stem\.conv": "stages.0.embedding",
            r"downsample\.conv": "embedding",
            r"layer_scale(\d)\.scale": r"scale\1",
            r"mlp\.": "",
            r"^head\.norm": "norm",
        }
        state, matched, skipped = self.state_dict(), {}, []
        for source_name, tensor in poolformer.items():
            name = source_name
            for pattern, replacement in renames.items():
                name = re.sub(pattern, replacement, name)
            if name in state and state[name].shape == tensor.shape:
                matched[name] = tensor
            else:
                skipped.append(source_name)
        self.load_state_dict(matched, strict=False)
        return skipped


class MAPFormer(Classifier):
    """An image classifier for any input size. The maps of a clip's frames are averaged.

    Args:
        num_classes: With 0, `forward` returns the pooled features.
        config: The architecture. The default is the paper's S12.
        head_dropout: The dropout rate before the head.
    """

    tower: MapEncoder

    def __init__(
        self, num_classes: int = 1000, config: MapConfig | None = None, head_dropout: float = 0.0
    ) -> None:
        tower = MapEncoder(config or MapConfig())
        head = LinearHead(tower.features, num_classes, dropout=head_dropout)
        super().__init__(tower, head, Preprocessing(crop=0.9))

    def get_input_shape(self) -> tuple[int | str, ...]:
        return "B", 3, "H", "W"

    def forward_features(self, inputs: Tensor) -> Tensor:
        """Map [B, 3, H, W] or [B, 3, T, H, W] to unpooled features [B, 512, H / 32, W / 32]."""
        is_clip = inputs.dim() == 5
        check_shape(
            inputs, "inputs", ("B", 3, "T", "H", "W") if is_clip else self.get_input_shape()
        )
        if not is_clip:
            return self.tower.compute_maps(inputs)
        maps = self.tower.compute_maps(inputs.transpose(1, 2).flatten(0, 1))
        return torch.unflatten(maps, 0, (len(inputs), -1)).mean(1)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        return super().forward_head(features.mean((2, 3)), pre_logits)


class PlainViT(nn.Module):
    """The ablation's attention baseline: a transformers ViT of about MAPFormer's size."""

    features = 256

    def __init__(self, image_size: int) -> None:
        from transformers import ViTConfig, ViTModel

        super().__init__()
        config = ViTConfig(
            hidden_size=self.features,
            num_attention_heads=4,
            intermediate_size=4 * self.features,
            image_size=image_size,
        )
        self.standardize = Standardize(*IMAGENET)
        self.vit = ViTModel(config, add_pooling_layer=False)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self.vit(self.standardize(pixels.flatten(0, 1))).last_hidden_state
        frames = tokens[:, 0].unflatten(0, pixels.shape[:2])
        return frames.mean(1), frames
