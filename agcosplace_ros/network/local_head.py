"""Dense local features from ResNet18's middle layers, for matching against orthophotos."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from agcosplace_ros.network.architecture import FeatureLayout


def _build_block(
    channels_in: int, channels_out: int, kernel: int, stride: int = 1
) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels_in, channels_out, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(channels_out),
        nn.ReLU(),
    )


class LocalHead(nn.Module):
    """Two maps of unit features at an eighth of the input size, which must be a multiple of 16.

    Coarse features have a large receptive field and match at any heading. Fine features have a
    small one and match only between aligned images, so they are precise and rarely match falsely.
    """

    def __init__(self, layout: FeatureLayout) -> None:
        super().__init__()
        self.context = _build_block(256, 192, 1)
        self.detail = _build_block(64, 32, 3, stride=2)
        self.coarse = nn.Sequential(
            _build_block(128 + 192, 128, 1),
            _build_block(128, 128, 3),
            nn.Conv2d(128, layout.coarse_width, 1),
        )
        self.fine = nn.Sequential(
            _build_block(128 + 32, 96, 3), nn.Conv2d(96, layout.fine_width, 1)
        )

    def forward(self, layer1: Tensor, layer2: Tensor, layer3: Tensor) -> tuple[Tensor, Tensor]:
        context = functional.interpolate(self.context(layer3), scale_factor=2.0)
        coarse = self.coarse(torch.cat([layer2, context], dim=1))
        fine = self.fine(torch.cat([layer2, self.detail(layer1)], dim=1))
        return functional.normalize(coarse.float()), functional.normalize(fine.float())
