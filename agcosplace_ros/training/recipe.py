"""The interface between a preset and the training loop."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor, nn

from agcosplace_ros.network.model import AGCosPlace, Normalize


class Recipe(nn.Module, ABC):
    """A model with its data, loss and optimizer."""

    summary: str
    """A description of the data. It is stored in `state.pt` and compared on resume."""
    data_digest: str
    """A run resumes only if this digest is unchanged."""
    has_unused_parameters = False
    """Whether a step leaves parameters without a gradient, such as other groups' classifiers."""
    saves_half_precision = False
    max_gradient_norm: float | None = None

    def __init__(self, model: AGCosPlace, frozen_layers: int) -> None:
        super().__init__()
        self.model = model
        self.normalize = Normalize()
        self._frozen = list(model.backbone)[:frozen_layers]
        for layer in self._frozen:
            layer.requires_grad_(False)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def make_autocast_context(self) -> torch.autocast:
        """fp16 on CUDA. bf16 doubles the speed of CPUs that have it, and slows the rest."""
        enabled = self.device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
        return torch.autocast(self.device.type, enabled=enabled)

    def train(self, mode: bool = True) -> "Recipe":
        """Frozen layers keep their batch-norm statistics too."""
        super().train(mode)
        for layer in self._frozen:
            layer.eval()
        return self

    def compute_rate_factor(self, step: int) -> float:
        return 1.0

    @abstractmethod
    def make_optimizer(self) -> torch.optim.Optimizer: ...

    @abstractmethod
    def load_batch(self, step: int, size: int, rng: Generator) -> Any:
        """Runs on a prefetch thread, so the result must depend only on the arguments."""

    @abstractmethod
    def forward(self, batch: Any) -> Tensor:
        """Return the loss."""

    @abstractmethod
    def validate(self) -> dict[str, float]:
        """Return recalls in percent, by name. "R@1" selects the best checkpoint."""
