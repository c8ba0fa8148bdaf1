"""An encoder with a linear head: the base of MAPFormer and MQTSformer, and a linear probe."""

import torch
from torch import Tensor, nn

from actline.models.feature_groups import build_head_input
from actline.models.layers import check_shape
from actline.models.preprocessing import Preprocessing


class LinearHead(nn.Linear):
    """Reads clip features, optionally the motion cues of their frames, and any extra features."""

    def __init__(
        self,
        features: int,
        num_classes: int,
        frames: int = 1,
        motion_cues: bool = False,
        extra_features: int = 0,
        dropout: float = 0.0,
    ) -> None:
        example = torch.ones(1, frames, features)
        width = build_head_input(torch, example[:, 0], example, motion_cues).shape[1]
        super().__init__(width + extra_features, num_classes)
        self.motion_cues, self.dropout = motion_cues, nn.Dropout(dropout)

    def reset_parameters(self) -> None:
        nn.init.trunc_normal_(self.weight, std=0.02)
        nn.init.zeros_(self.bias)

    def build_input(self, clip: Tensor, frames: Tensor, *extra: Tensor) -> Tensor:
        """[B, D], [B, T, D] and any [B, E] -> [B, in_features]."""
        # Small differences between frames would not survive 16 bits.
        with _disable_autocast(clip):
            clip, frames = clip.to(self.weight.dtype), frames.to(self.weight.dtype)
            return torch.cat([build_head_input(torch, clip, frames, self.motion_cues), *extra], 1)

    def forward(self, inputs: Tensor) -> Tensor:
        with _disable_autocast(inputs):
            return super().forward(self.dropout(inputs.to(self.weight.dtype)))

    def compute_logits(self, clip: Tensor, frames: Tensor, *extra: Tensor) -> Tensor:
        return self.forward(self.build_input(clip, frames, *extra))


def _disable_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast(tensor.device.type.replace("meta", "cpu"), enabled=False)


class Classifier(nn.Module):
    """Maps normalized clips [B, 3, T, H, W], or images [B, 3, H, W], to logits [B, num_classes].

    Attributes:
        tower: The encoder. It maps pixels [B, T, H, W, 3] to clip [B, D] and frames [B, T, D].
        head: The linear layer.
        extras: Other encoders, whose clip features the head also reads.
        preprocessing: The transform that makes the input.
        labels: The class names of a trained model.
    """

    def __init__(self, tower: nn.Module, head: LinearHead, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.tower, self.head, self.extras = tower, head, nn.ModuleList()
        self.preprocessing = preprocessing
        self.labels: tuple[str, ...] = ()

    @property
    def num_classes(self) -> int:
        return self.head.out_features

    def reset_classifier(self, num_classes: int) -> None:
        """Reinitialize the head. With 0 classes, `forward` returns the pooled features."""
        head, self.labels = self.head, ()
        head.weight = nn.Parameter(head.weight.new_empty(num_classes, head.in_features))
        head.bias, head.out_features = nn.Parameter(head.bias.new_empty(num_classes)), num_classes
        head.reset_parameters()

    def get_input_shape(self) -> tuple[int | str, ...]:
        """Return the shape that `forward` takes, with a letter for an axis of any size."""
        size, frames = self.preprocessing.image_size, self.preprocessing.frames
        assert isinstance(size, int)
        return ("B", 3, frames, size, size) if frames else ("B", 3, size, size)

    def forward_features(self, inputs: Tensor) -> Tensor:
        """Return the head's input, [B, head.in_features]."""
        check_shape(inputs, "inputs", self.get_input_shape())
        pixels = self.preprocessing.restore_pixels(
            inputs[:, :, None] if inputs.dim() == 4 else inputs
        )
        clip, frame_features, *_ = self.tower(pixels)
        return self.head.build_input(clip, frame_features, *(each(pixels) for each in self.extras))

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        return features if pre_logits or not self.num_classes else self.head.forward(features)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(inputs))

    def compute_loss(self, logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
        """Return the cross-entropy with class indices [B] or probabilities [B, num_classes]."""
        return nn.functional.cross_entropy(logits, targets, label_smoothing=label_smoothing)
