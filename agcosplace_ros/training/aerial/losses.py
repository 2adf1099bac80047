"""Contrastive losses for the descriptor and the two kinds of local feature."""

import torch
from torch import Tensor
from torch.nn import functional

from agcosplace_ros.network.architecture import FeatureLayout

DESCRIPTOR_TEMPERATURE = 0.06
"""Assumed: within the usual range of 0.05 to 0.1 for InfoNCE."""
CELLS_PER_PAIR = 160
"""Query cells sampled from each pair, which bounds the size of the score matrix."""


def compute_descriptor_loss(tiles: Tensor, frames: Tensor, same_ground: Tensor) -> Tensor:
    """InfoNCE over all views. Pairs marked in `same_ground` (B, B) are not negatives."""
    views = torch.cat([tiles, frames])
    indices = torch.arange(len(views), device=views.device)
    positives = indices.roll(len(tiles))
    ignored = same_ground.repeat(2, 2) & (indices != positives[:, None])
    logits = (views @ views.T / DESCRIPTOR_TEMPERATURE).masked_fill(ignored, -torch.inf)
    return functional.cross_entropy(logits, positives)


def compute_local_loss(
    tiles: Tensor,
    frames: Tensor,
    targets: Tensor,
    rotations_rad: Tensor | None,
    layout: FeatureLayout,
) -> Tensor:
    """InfoNCE of each frame cell against the cells of its own tile and of one other tile.

    Features are (B, C, H, W); `targets` is (B, H * W, 2), in cells, NaN where unseen. The target
    is interpolated between the four nearest cells, so that a softmax gives positions within a cell.
    Coarse features pass `rotations_rad`: negatives score at their best rotation, the positive
    at that angle only.
    """
    visible = ~targets[..., 0].isnan()
    priorities = visible + torch.rand(visible.shape, device=visible.device)
    sampled = priorities.topk(min(CELLS_PER_PAIR, visible.shape[1])).indices
    rows = torch.arange(len(sampled), device=visible.device)[:, None]
    queries = frames.flatten(2).transpose(1, 2)[rows, sampled]
    sample_grid = targets[rows, sampled].nan_to_num()[:, None] / (tiles.shape[-1] - 1) * 2 - 1
    matches = functional.grid_sample(tiles, sample_grid, align_corners=True)
    matches = matches[:, :, 0].transpose(1, 2)
    negatives = torch.cat([tiles, tiles.roll(2, 0)], dim=2).flatten(2)
    if rotations_rad is None:
        scores = queries @ negatives
    else:
        scores = _compute_best_rotation_scores(queries, negatives, layout)
        queries = _rotate_features(queries, rotations_rad[rows, sampled, None], layout)
    losses = (scores / layout.temperature).logsumexp(2)
    losses = losses - (queries * matches).sum(2) / layout.temperature
    weights = visible[rows, sampled]
    return (losses * weights).sum() / weights.sum().clamp(min=1)


def _split_channels(features: Tensor, layout: FeatureLayout) -> tuple[Tensor, ...]:
    """Return the invariant channels, and the real and imaginary equivariant ones."""
    return features.split([layout.invariant_width, *[layout.equivariant_width] * 2], -1)


def _rotate_features(features: Tensor, angles_rad: Tensor, layout: FeatureLayout) -> Tensor:
    invariant, real, imaginary = _split_channels(features, layout)
    cos, sin = angles_rad.cos(), angles_rad.sin()
    return torch.cat([invariant, cos * real - sin * imaginary, sin * real + cos * imaginary], -1)


def _compute_best_rotation_scores(
    queries: Tensor, negatives: Tensor, layout: FeatureLayout
) -> Tensor:
    invariant, real, imaginary = _split_channels(queries, layout)
    equivariant = negatives[:, layout.invariant_width :]
    along = torch.cat([real, imaginary], -1) @ equivariant
    across = torch.cat([-imaginary, real], -1) @ equivariant
    return invariant @ negatives[:, : layout.invariant_width] + (along**2 + across**2 + 1e-8).sqrt()
