"""Temporal Perceiver (Tan, Wang, Wu and Wang, 2023): a window of features to a few boundaries.

B is the batch, N the window, M the latent queries, Q the proposals and D the width.
"""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, linear

from actline.models.config import COHERENCE_ENCODERS, LevelConfig, PerceiverConfig
from actline.models.layers import build_sine_table, check_shape
from actline.models.normalization import IDENTITY
from actline.models.preprocessing import Preprocessing
from actline.models.temporal_perceiver_loss import Alignment, Proposals, compute_perceiver_losses


class Attention(nn.Module):
    """Multi-head attention that returns its weights before dropout, for the alignment loss."""

    def __init__(self, config: PerceiverConfig) -> None:
        super().__init__()
        self.heads, self.dropout = config.heads, config.dropout
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.out = nn.Linear(config.width, config.width)
        nn.init.zeros_(self.qkv.bias)
        nn.init.zeros_(self.out.bias)

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, valid: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        inputs = zip(
            (queries, keys, values), self.qkv.weight.chunk(3), self.qkv.bias.chunk(3), strict=True
        )
        q, k, v = (linear(*args).unflatten(2, (self.heads, -1)).transpose(1, 2) for args in inputs)
        logits = q * q.shape[-1] ** -0.5 @ k.mT  # [B, heads, queries, keys]
        if valid is not None:
            logits = logits.masked_fill(~valid[:, None, None], -torch.inf)
        weights = logits.softmax(-1)
        mixed = dropout(weights, self.dropout, self.training) @ v
        return self.out(mixed.transpose(1, 2).flatten(2)), weights


class PerceiverLayer(nn.Module):
    def __init__(self, config: PerceiverConfig) -> None:
        super().__init__()
        self.pre_norm = config.pre_norm
        self.self_attn, self.cross_attn = Attention(config), Attention(config)
        self.ffn_in = nn.Linear(config.width, config.ffn)
        self.ffn_out = nn.Linear(config.ffn, config.width)
        self.norm_self, self.norm_cross, self.norm_ffn = (
            nn.LayerNorm(config.width) for _ in range(3)
        )
        self.drop = nn.Dropout(config.dropout)

    def forward(
        self, state: Tensor, queries: Tensor, keys: Tensor, values: Tensor, valid: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        def pre_norm(norm: nn.Module) -> Tensor:
            return norm(state) if self.pre_norm else state

        def add_residual(norm: nn.Module, branch: Tensor) -> Tensor:
            total: Tensor = state + self.drop(branch)
            return total if self.pre_norm else norm(total)

        h = pre_norm(self.norm_self)
        state = add_residual(self.norm_self, self.self_attn(h + queries, h + queries, h)[0])
        update, weights = self.cross_attn(pre_norm(self.norm_cross) + queries, keys, values, valid)
        state = add_residual(self.norm_cross, update)
        hidden = self.drop(self.ffn_in(pre_norm(self.norm_ffn)).relu())
        return add_residual(self.norm_ffn, self.ffn_out(hidden)), weights


class PerceiverStack(nn.Module):
    def __init__(self, config: PerceiverConfig, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(PerceiverLayer(config) for _ in range(depth))
        self.norm = nn.LayerNorm(config.width)
        for parameter in self.parameters():
            if parameter.dim() > 1:
                nn.init.xavier_uniform_(parameter)

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, valid: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Every layer's output [layers, B, queries, D], and the last cross-attention."""
        state = keys.new_zeros(keys.shape[0], *queries.shape)
        states = []
        for layer in self.layers:
            state, weights = layer(state, queries, keys, values, valid)
            states.append(state)
        return self.norm(torch.stack(states)), weights.mean(1)


class Queries(nn.Module):
    """One level's input projection and queries. The first latents are the boundary queries."""

    def __init__(self, config: PerceiverConfig, level: LevelConfig, features: int) -> None:
        super().__init__()
        self.config = level
        self.input = nn.Linear(features, config.width)
        self.latent = nn.Parameter(torch.randn(level.latents, config.width))
        self.proposal = nn.Parameter(torch.randn(level.proposals, config.width))
        # The base is 100 rather than the usual 10,000, as windows are short.
        table = build_sine_table(level.window, config.width, 100, torch.float32)
        learned = config.positions == "learned"
        self.positions = nn.Parameter(table) if learned else nn.Buffer(table, persistent=False)


class TemporalPerceiver(nn.Module):
    """Proposes the boundaries in a window of features. `level` is needed only if it has several.

    Args:
        config: The layers, which all levels share.
        levels: Each level's configuration and input width; by default one of ResNet-50 features.

    Attributes:
        encoders: The first stage of each level, from `attach_encoders`.
        preprocessing: The transform that makes the input of `encode_frames`, for a single level.
    """

    def __init__(
        self,
        config: PerceiverConfig | None = None,
        levels: Mapping[str, tuple[LevelConfig, int]] | None = None,
    ) -> None:
        super().__init__()
        config = config or PerceiverConfig()
        levels = levels or {"shot": (LevelConfig(), COHERENCE_ENCODERS["resnet50"].features)}
        self.encoders = nn.ModuleDict()
        self.preprocessing: Preprocessing | None = None
        width, self.positions_in_values = config.width, config.positions_in_values
        self.queries = nn.ModuleDict(
            {name: Queries(config, *level) for name, level in levels.items()}
        )
        self.encoder = PerceiverStack(config, config.encoder_layers)
        self.decoder = PerceiverStack(config, config.decoder_layers)
        self.class_head = nn.Linear(width, 2)
        self.position_head = nn.Sequential(
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, 1),
        )

    def forward_features(
        self, features: Tensor, valid: Tensor | None = None, level: str | None = None
    ) -> Tensor:
        """Compress `features` [B, N, C] to the latents [B, M, D]."""
        return self._compress(self._get_queries(level), features, valid)[0]

    def forward(
        self, features: Tensor, valid: Tensor | None = None, level: str | None = None
    ) -> Proposals:
        """Predict from `features` [B, N, C]. `valid` [B, N] is False for padding.

        The paper first sorts the frames by coherence score. Attention is invariant to key order, so
        only the alignment loss needs that order, and it sorts its own input.
        """
        queries = self._get_queries(level)
        latents, attention = self._compress(queries, features, valid)
        states, _ = self.decoder(queries.proposal, latents + queries.latent, latents)
        positions = self.position_head(states).squeeze(-1).sigmoid()
        return Proposals(self.class_head(states), positions, attention)

    def decode_boundaries(self, output: Proposals) -> tuple[Tensor, Tensor]:
        """Return the last layer's confidences and its positions in [0, 1], each [B, Q]."""
        return output.logits[-1].softmax(-1)[..., 0], output.positions[-1]

    def compute_loss(
        self,
        output: Proposals,
        boundaries: Sequence[Tensor],
        scores: Tensor | None = None,
        valid: Tensor | None = None,
        level: str | None = None,
        alignment: Alignment = "coded",
        every_layer: bool = True,
    ) -> Tensor:
        """Return the set prediction loss for each window's `boundaries`, which are in [0, 1].

        With the frames' coherence `scores` [B, N], it includes the alignment loss.
        """
        if scores is None:
            scores, alignment = torch.zeros_like(output.attention[:, 0]), "none"
        if valid is None:
            valid = torch.ones_like(scores, dtype=torch.bool)
        count = self._get_queries(level).config.boundary_queries
        return compute_perceiver_losses(
            output, boundaries, scores, valid, count, alignment, every_layer
        ).total

    def attach_encoders(self, encoders: nn.ModuleDict) -> Self:
        """Add the first stage of each level, so that `encode_frames` can compute its features."""
        self.encoders = encoders
        if len(encoders) == 1:
            self.preprocessing = self.get_preprocessing()
        return self

    def get_preprocessing(self, level: str | None = None) -> Preprocessing | None:
        """Return the transform for the first stage of `level`, or None if it reads no pixels."""
        shape = COHERENCE_ENCODERS[self._get_queries(level).config.encoder].sample_shape
        return (
            Preprocessing((shape[0], shape[1]), None, *IDENTITY, None) if len(shape) == 3 else None
        )

    def encode_frames(self, clips: Tensor, level: str | None = None) -> tuple[Tensor, Tensor]:
        """Run the first stage: `clips` [B, 3, N, H, W] -> features [B, N, C] and scores [B, N].

        A first stage that reads no pixels takes its samples, [B, N, width].
        """
        if (name := self._get_level(level)) not in self.encoders:
            raise ValueError("only a trained model has a first stage; pass features to `forward`")
        shape = COHERENCE_ENCODERS[self._get_queries(name).config.encoder].sample_shape
        preprocessing = self.get_preprocessing(name)
        check_shape(
            clips, "clips", ("B", 3, "N", *shape[:2]) if preprocessing else ("B", "N", *shape)
        )
        features, logits = self.encoders[name](
            preprocessing.restore_pixels(clips) if preprocessing else clips
        )
        return features, logits.amax(-1).sigmoid()

    def _compress(
        self, queries: Queries, features: Tensor, valid: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        check_shape(features, "features", ("B", queries.config.window, queries.input.in_features))
        x = queries.input(features)  # [B, N, D]
        embedded = x + queries.positions
        latents, attention = self.encoder(
            queries.latent, embedded, embedded if self.positions_in_values else x, valid
        )
        return latents[-1], attention

    def _get_level(self, level: str | None) -> str:
        names = list(self.queries)
        if level not in names and (level or len(names) > 1):
            raise ValueError(f"`level` must be {' or '.join(names)}, not {level!r}")
        return level or names[0]

    def _get_queries(self, level: str | None) -> Queries:
        queries = self.queries[self._get_level(level)]
        assert isinstance(queries, Queries)
        return queries
