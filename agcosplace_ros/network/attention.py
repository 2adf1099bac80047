"""The attentional GNN layer (section 3.2 of the paper) and its optional position encoding."""

import math

import torch
from torch import Tensor, nn

from agcosplace_ros.network.architecture import ATTENTION_HEAD_COUNT


class AttentionalLayer(nn.Module):
    """Self-attention over a feature map's cells, then an MLP. (B, C, H, W) in and out."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.head_width = channels // ATTENTION_HEAD_COUNT
        self.query, self.key, self.value, self.merge = (
            nn.Conv2d(channels, channels, 1) for _ in range(4)
        )
        last = nn.Conv2d(2 * channels, channels, 1)
        # The layer is initialised to the identity, so training starts from pretrained descriptors.
        for parameter in last.parameters():
            nn.init.zeros_(parameter)
        self.mlp = nn.Sequential(
            nn.Conv2d(2 * channels, 2 * channels, 1), nn.BatchNorm2d(2 * channels), nn.ReLU(), last
        )

    def forward(self, features: Tensor) -> Tensor:
        query, key, value = (
            layer(features).reshape(features.shape[0], ATTENTION_HEAD_COUNT, self.head_width, -1)
            for layer in (self.query, self.key, self.value)
        )
        weights = (query.transpose(2, 3) @ key / math.sqrt(self.head_width)).softmax(dim=3)
        message = self.merge((value @ weights.transpose(2, 3)).reshape(features.shape))
        return features + self.mlp(torch.cat([features, message], dim=1))


class PositionEncoding(nn.Module):
    """Adds sinusoids: a quarter of the channels each for sin and cos of the row and the column."""

    frequencies: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        steps = torch.arange(channels // 4) / (channels // 4)
        self.register_buffer("frequencies", (10_000.0**-steps).view(1, -1, 1, 1), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        ones = torch.ones_like(features[:1, :1])
        rows, columns = ((ones.cumsum(axis) - 1) * self.frequencies for axis in (2, 3))
        return features + torch.cat([rows.sin(), rows.cos(), columns.sin(), columns.cos()], dim=1)
