"""MQTSformer (Liu, Zeng and Chen, 2026): three modules for temporal modelling in an image ViT.

Shapes: B clips of T frames, each with P = S x S patches and one class token of width C.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear, pad, scaled_dot_product_attention
from transformers.activations import QuickGELUActivation

from actline.models.backbone import Backbone, build_random_backbone
from actline.models.classifier import Classifier, LinearHead
from actline.models.config import MqtsConfig
from actline.models.layers import drop_path, zero_init
from actline.models.preprocessing import Preprocessing


class Depthwise3d(nn.Conv3d):
    """Depthwise 3 x 3 x 3 convolution on [B, T, P, C], as three 2D ones, which is faster on CPU."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, padding=1, groups=channels)

    def forward(self, patches: Tensor) -> Tensor:
        size = math.isqrt(patches.shape[2])
        maps = patches.reshape(-1, size, size, self.groups).permute(0, 3, 1, 2)
        past, present, future = (
            conv2d(maps, kernel, self.bias if tap == 1 else None, padding=1, groups=self.groups)
            .permute(0, 2, 3, 1)
            .reshape(patches.shape)
            for tap, kernel in enumerate(self.weight.unbind(2))
        )
        pad_start, pad_end = (0, 0, 0, 0, 1, 0), (0, 0, 0, 0, 0, 1)
        return present + pad(past[:, :-1], pad_start) + pad(future[:, 1:], pad_end)


class LocalMixer(nn.Module):
    """HSPM's local attention, whose learned affinity is a depthwise kernel."""

    def __init__(self, width: int, reduction: float) -> None:
        super().__init__()
        self.narrow = int(width / reduction)
        self.norm = nn.BatchNorm1d(width)
        self.down = nn.Linear(width, self.narrow)
        self.mix = Depthwise3d(self.narrow)
        self.up = zero_init(nn.Linear(self.narrow, width))

    def forward(self, state: Tensor) -> Tensor:
        """Return the residual update of `state`, which is zero for class tokens."""
        patches = state[:, :, 1:]
        normed = self.norm(patches.flatten(0, 2)).view(patches.shape)
        return pad(self.up(self.apply_gate(self.mix(self.down(normed)))), (0, 0, 1, 0))

    def apply_gate(self, mixed: Tensor) -> Tensor:
        return mixed


class Sfam(LocalMixer):
    """An LFAM block: `LocalMixer` with a channel gate followed by a spatial gate."""

    def __init__(self, width: int, reduction: float) -> None:
        super().__init__(width, reduction)
        hidden = max(1, self.narrow // 16)
        self.by_channel = nn.Sequential(
            nn.Linear(self.narrow, hidden), nn.ReLU(), nn.Linear(hidden, self.narrow), nn.Sigmoid()
        )
        self.by_place = nn.Conv2d(2, 1, 7, padding=3, bias=False)

    def apply_gate(self, mixed: Tensor) -> Tensor:
        mixed = mixed * self.by_channel(mixed.mean((1, 2), keepdim=True))
        size = math.isqrt(mixed.shape[2])
        summary = torch.stack([mixed.mean(3), mixed.amax(3)], 2).reshape(-1, 2, size, size)
        weights: Tensor = self.by_place(summary).sigmoid()
        return torch.mul(mixed, weights.reshape(*mixed.shape[:3], 1))


def select_tokens(scores: Tensor, fraction: float, per_frame: bool) -> Tensor:
    """Map scores [B, T, P] to the top tokens' flat indices [B, K]. Lower indices win ties."""
    _, frames, patches = scores.shape
    rows = scores if per_frame else scores.flatten(1)[:, None]
    count = max(1, round(fraction * rows.shape[2]))
    if torch.compiler.is_exporting():  # ONNX's TopK is stable, and PyTorch's is not.
        indices = rows.topk(count).indices
    else:
        indices = rows.sort(dim=2, descending=True, stable=True).indices[..., :count]
    offsets = patches * torch.arange(frames if per_frame else 1, device=scores.device)
    return (indices + offsets[:, None]).flatten(1)


class Tammqts(nn.Module):
    """Cross-attention from one query per clip to the top-scoring patches of all its frames."""

    def __init__(self, width: int, heads: int, config: MqtsConfig) -> None:
        super().__init__()
        self.heads, self.config = heads, config
        self.position = Depthwise3d(width)
        self.token_norm, self.query_norm, self.ffn_norm = (nn.LayerNorm(width) for _ in range(3))
        self.score = nn.Linear(width, 1)
        if config.history:
            self.history = nn.Parameter(torch.randn(config.history, width))
            self.recall = nn.MultiheadAttention(width, heads, batch_first=True)
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.out = zero_init(nn.Linear(width, width))
        self.expand = nn.Linear(width, 4 * width)
        self.activation = nn.Sequential(QuickGELUActivation(), nn.Dropout(config.side_dropout))
        self.contract = zero_init(nn.Linear(4 * width, width))
        for layer in (self.query, self.key, self.value, self.expand):
            nn.init.xavier_uniform_(layer.weight)
        assert self.position.bias is not None
        nn.init.zeros_(self.position.bias)

    def forward(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the residual update of every token [B, C] and the selected indices [B, K]."""
        query, patches = state[:, :, 0].mean(1), state[:, :, 1:]
        tokens = self.token_norm(patches + self.position(patches))
        scores = self.score_tokens(tokens)
        selected = select_tokens(scores, self.config.keep, self.config.select_in == "frame")
        return self.attend_selected(query, tokens, scores, selected), selected

    def score_tokens(self, tokens: Tensor) -> Tensor:
        """Return [B, T, P]. A single history token, as in the paper, would add only a constant."""
        if self.config.history:
            history = self.history.expand(len(tokens), -1, -1)
            recalled = self.recall(tokens.flatten(1, 2), history, history, need_weights=False)[0]
            tokens = tokens + recalled.view(tokens.shape)
        return (tokens * self.score.weight[0]).sum(3) + self.score.bias

    def attend_selected(
        self, query: Tensor, tokens: Tensor, scores: Tensor, selected: Tensor
    ) -> Tensor:
        keys = tokens.flatten(1, 2).gather(1, selected[..., None].expand(-1, -1, tokens.shape[3]))
        if self.config.gate and self.training:
            # Straight-through gate: its value is 1, and it is the scorer's only gradient path.
            gate = scores.flatten(1).gather(1, selected).sigmoid()
            keys = keys * (1 + (gate - gate.detach()))[..., None]
        queries = self.query(self.query_norm(query)).unflatten(1, (self.heads, -1))  # [B, H, C / H]
        attend = self._attend_unprojected if self.config.shortcut else self._attend
        output: Tensor = self.out(attend(queries, keys))
        refined: Tensor = self.contract(self.activation(self.expand(self.ffn_norm(query + output))))
        return output + refined

    def _attend(self, queries: Tensor, tokens: Tensor) -> Tensor:
        keys, values = (
            linear(tokens, layer.weight, layer.bias).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for layer in (self.key, self.value)
        )
        return scaled_dot_product_attention(queries[:, :, None], keys, values).flatten(1)

    def _attend_unprojected(self, queries: Tensor, tokens: Tensor) -> Tensor:
        """Equivalent to `_attend`, but projects the single query and the result, not the tokens."""
        to_keys, to_values = (
            layer.weight.unflatten(0, (self.heads, -1)) for layer in (self.key, self.value)
        )
        projected = torch.einsum("bhd,hdc->bhc", queries, to_keys) / queries.shape[2] ** 0.5
        gathered = (projected @ tokens.mT).softmax(2) @ tokens  # [B, H, C]
        return torch.einsum("bhc,hdc->bhd", gathered, to_values).flatten(1) + self.value.bias


class MqtsEncoder(nn.Module):
    """A backbone (the paper's "host") with the added modules, initialized as the identity."""

    def __init__(self, host: Backbone, config: MqtsConfig) -> None:
        super().__init__()
        self.host, self.config = host, config
        width, depth = host.width, len(host.layers)
        self.lfam = nn.ModuleList(Sfam(width, config.reduction) for _ in range(config.lfam))
        added = range(max(0, depth - config.added_layers), depth)
        self.hspm = nn.ModuleDict(
            {str(i): LocalMixer(width, config.reduction) for i in added if config.hspm}
        )
        self.tammqts = nn.ModuleDict(
            {str(i): Tammqts(width, host.heads, config) for i in added if config.tammqts}
        )

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Map uint8 [B, T, H, W, 3] to the outputs of `forward_from`."""
        state = self.host.forward_hidden(pixels, 0)
        for block in self.lfam:
            state = state + block(state)
        return self.forward_from(state, 0)

    def forward_from(self, state: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor]:
        """Run the layers from index `first` on the hidden `state`.

        Returns clip features [B, D], frame features [B, T, D], and the fraction of TAMMQTS layers
        that selected each patch [B, T, P].
        """
        config, depth = self.config, len(self.host.layers)
        usage = torch.zeros_like(state[:, :, 1:, 0]).flatten(1)
        for index in range(first, depth):
            name, ramp = str(index), index / max(1, depth - 1)
            rate = ramp * config.drop_path
            if name in self.hspm:
                state = state + drop_path(self.hspm[name](state), rate, self.training)
            mixed = self.host.forward_layer(index, state)
            use_drop_path = self.training and rate
            state = state + drop_path(mixed - state, rate, True) if use_drop_path else mixed
            if name in self.tammqts:
                update, selected = self.tammqts[name](state)
                update = drop_path(update, ramp * config.side_drop_path, self.training)
                update = update[:, None, None]
                if config.fuse_into == "class":
                    update = pad(update, (0, 0, 0, state.shape[2] - 1))
                state = state + update
                usage = usage + torch.zeros_like(usage).scatter(1, selected, 1 / len(self.tammqts))
        usage = usage.unflatten(1, (state.shape[1], -1))
        return *self.host.readout(self.host, state[:, :, 0]), usage


class MQTSformer(Classifier):
    """A video classifier for clips [B, 3, T, H, W] at its backbone's image size.

    Args:
        num_classes: With 0, `forward` returns the pooled features.
        config: The added modules. The default is the paper's for Kinetics.
        backbone: The image ViT; by default CLIP B/16 with random weights.
        frames: The frame count of `preprocessing`.
        head: Replaces the paper's head, a linear layer on the clip's features.
    """

    tower: MqtsEncoder

    def __init__(
        self,
        num_classes: int = 400,
        config: MqtsConfig | None = None,
        backbone: Backbone | None = None,
        frames: int = 8,
        head: LinearHead | None = None,
    ) -> None:
        backbone = backbone or build_random_backbone()
        super().__init__(
            MqtsEncoder(backbone, config or MqtsConfig()),
            head or LinearHead(backbone.features, num_classes),
            Preprocessing(backbone.image_size, frames, *backbone.standardize.normalization),
        )

    def get_input_shape(self) -> tuple[int | str, ...]:
        shape = super().get_input_shape()
        if self.tower.host.frame_count or self.head.motion_cues or self.extras:
            return shape
        return "B", 3, "T", *shape[-2:]
