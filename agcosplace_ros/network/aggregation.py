"""From a feature map to one unit descriptor: L2, GeM, linear, L2."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class L2Norm(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return functional.normalize(features.float(), dim=1)


class GeM(nn.Module):
    """Generalised mean over the cells, with a learned exponent. (B, C, H, W) to (B, C, 1, 1)."""

    def __init__(self) -> None:
        super().__init__()
        self.p = nn.Parameter(torch.full((1,), 3.0))

    def forward(self, features: Tensor) -> Tensor:
        powers = features.clamp(min=1e-6).pow(self.p)
        return powers.mean(dim=(2, 3), keepdim=True).pow(1 / self.p)


def build_aggregation(channels: int, descriptor_width: int) -> nn.Sequential:
    """The result must run in fp32: cubes of unit-vector entries underflow in fp16."""
    return nn.Sequential(
        L2Norm(), GeM(), nn.Flatten(), nn.Linear(channels, descriptor_width), L2Norm()
    )
