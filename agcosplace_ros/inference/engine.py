"""The interface of an inference engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from agcosplace_ros.core.geo import Array


class Engine(ABC):
    name: str
    is_gpu = False

    @abstractmethod
    def __call__(self, pixels: Array) -> list[Array]:
        """(B, H, W, 3) uint8 RGB to the graph's float32 outputs."""

    def run_kernel(self, kernel: Callable[..., Any], *arrays: Array) -> Array:
        """Run `kernel`, which must accept numpy arrays and torch tensors, on this device."""
        return kernel(*arrays)
