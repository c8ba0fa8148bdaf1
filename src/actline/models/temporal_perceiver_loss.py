"""Temporal Perceiver's losses: Hungarian matching of proposals, and alignment of the latents."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import cross_entropy

Alignment = Literal["coded", "direct", "none"]

_POSITION_WEIGHT = 5.0
_BACKGROUND_WEIGHT = 0.1
_EPS = 1e-4


class Proposals(NamedTuple):
    logits: Tensor  # [layers, B, Q, 2]; index 0 is "boundary"
    positions: Tensor  # [layers, B, Q], from 0 to 1 across the window
    attention: Tensor  # [B, M, N], of the last encoder layer, averaged over heads


class Losses(NamedTuple):
    total: Tensor
    classes: Tensor  # [layers]
    positions: Tensor  # [layers]
    alignment: Tensor


def sort_boundaries_first(scores: Tensor, valid: Tensor, count: int) -> Tensor:
    """Return each window's top `count` frame indices, then the rest, both in time order."""
    ranking = scores.masked_fill(~valid, -torch.inf).argsort(dim=1, descending=True, stable=True)
    return torch.cat([ranking[:, :count].sort().values, ranking[:, count:].sort().values], dim=1)


def match_proposals(
    logits: Tensor, positions: Tensor, targets: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Run Hungarian matching. Return window indices, proposal indices and target positions."""
    confidence = logits.detach().softmax(-1)[..., 0].float().cpu().numpy()
    proposed = positions.detach().cpu().double().numpy()
    windows, proposals, matched = [], [], []
    for window, target in enumerate(t.cpu().numpy() for t in targets):
        cost = (
            _POSITION_WEIGHT * abs(proposed[window, :, None] - target) - confidence[window, :, None]
        )
        rows, columns = linear_sum_assignment(cost)
        windows += [window] * len(rows)
        proposals += rows.tolist()
        matched += target[columns].tolist()
    index = torch.tensor([windows, proposals], dtype=torch.long, device=logits.device)
    return index[0], index[1], positions.new_tensor(matched)


def alignment_loss(attention: Tensor, valid: Tensor, count: int, form: Alignment) -> Tensor:
    """Align boundary query i with column i of `attention` [B, M, N], in boundary-first order.

    "coded" follows the authors' code, with its second softmax and its constant. "direct" follows
    the paper.
    """
    if form == "none":
        return attention.new_zeros(())
    weights = attention.softmax(1) if form == "coded" else attention
    diagonal = -(weights.diagonal(dim1=1, dim2=2)[:, :count] + _EPS).log() * valid[:, :count]
    if form == "direct":
        return diagonal.sum() / valid[:, :count].sum()
    window = attention.shape[2]
    return (diagonal.sum(1).mean() - (window - count) * math.log(_EPS)) / window


def compute_perceiver_losses(
    output: Proposals,
    targets: Sequence[Tensor],
    scores: Tensor,
    valid: Tensor,
    boundary_queries: int,
    alignment: Alignment = "coded",
    every_layer: bool = True,
) -> Losses:
    """`targets` are each window's boundary positions in [0, 1]; `scores` [B, N] are coherence."""
    order = sort_boundaries_first(scores, valid, boundary_queries)
    attention = output.attention.gather(2, order[:, None].expand_as(output.attention))
    align_loss = alignment_loss(attention, valid.gather(1, order), boundary_queries, alignment)
    class_weights = output.logits.new_tensor([1, _BACKGROUND_WEIGHT])
    classes, distances = [], []
    first = 0 if every_layer else -1
    for logits, positions in zip(output.logits[first:], output.positions[first:], strict=True):
        windows, proposals, matched = match_proposals(logits, positions, targets)
        labels = torch.ones_like(positions, dtype=torch.long)
        labels[windows, proposals] = 0
        classes.append(cross_entropy(logits.flatten(0, 1), labels.flatten(), class_weights))
        distance = (positions[windows, proposals] - matched).abs().sum()
        distances.append(distance / max(1, sum(map(len, targets))))
    cls_loss, loc_loss = torch.stack(classes), torch.stack(distances)
    total = (cls_loss + _POSITION_WEIGHT * loc_loss + align_loss).sum()
    return Losses(total, cls_loss, loc_loss, align_loss)
