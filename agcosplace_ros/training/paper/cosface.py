"""The large-margin cosine classifier (equations 9 to 11 of the paper)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

# The paper does not give these. They are the defaults of CosPlace, which it extends.
SCALE = 30.0
MARGIN = 0.4


class CosFace(nn.Module):
    """Mean loss of (B, width) descriptors and (B,) labels, with a margin on the true class."""

    def __init__(self, descriptor_width: int, classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(classes, descriptor_width)))

    def forward(self, descriptors: Tensor, labels: Tensor) -> Tensor:
        cosines = functional.normalize(descriptors) @ functional.normalize(self.weight).T
        margins = MARGIN * functional.one_hot(labels, len(self.weight))
        return functional.cross_entropy(SCALE * (cosines - margins), labels)
