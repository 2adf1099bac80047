"""Descriptor search for one frame, in the whole map or in a region."""

from dataclasses import dataclass, field
from functools import cached_property

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.timing import time_stage
from agcosplace_ros.inference.engines import Descriptor
from agcosplace_ros.maps.store import Map


@dataclass
class FrameDescriptors:
    """The descriptors of one frame, each computed on first use."""

    descriptor: Descriptor
    image: Array
    stage_ms: dict[str, float] = field(default_factory=dict)

    @cached_property
    def upright(self) -> Array:
        with time_stage(self.stage_ms, "describe"):
            return self.descriptor.describe_images([self.image])[0]

    @cached_property
    def rotated(self) -> Array:
        """The mean of `upright` and the descriptor of the frame rotated by 180 degrees."""
        total = self.upright + self.descriptor.describe_images([cv2.flip(self.image, -1)])[0]
        return total / np.linalg.norm(total)


@dataclass
class Retriever:
    site: Map
    descriptors: FrameDescriptors
    top_k: int
    views: Array | None = None
    """Limits the search to these views."""

    @cached_property
    def top_views(self) -> list[tuple[int, float]]:
        """The `top_k` views and their similarities, best first."""
        upright = self.descriptors.upright
        with time_stage(self.descriptors.stage_ms, "retrieve"):
            return self.site.index.search(upright, self.top_k, self.views)

    def search_frame(self, count: int) -> list[int]:
        return self._search(self.descriptors.upright, count)

    def search_image(self, image: Array, count: int) -> list[int]:
        """Search for another `image`, such as a rectified copy of the frame."""
        return self._search(self.descriptors.descriptor.describe_images([image])[0], count)

    def search_rotations(self, count: int) -> list[int]:
        """Search with the mean descriptor of two rotations, which is less noisy."""
        return self._search(self.descriptors.rotated, count)

    def _search(self, descriptor: Array, count: int) -> list[int]:
        return [view for view, _ in self.site.index.search(descriptor, count, self.views)]
