"""A model's architecture and its serialized form. This module does not import torch."""

import json
from dataclasses import dataclass
from typing import Any

MAX_DESCRIPTOR_WIDTH = 16_384
"""Bounds the memory that a file can request; published CosPlace models use at most 2048."""
MAX_FEATURE_WIDTH = 1024
"""Bounds the memory that a file can request (assumed)."""
IMAGE_PX_BOUNDS = (32, 2048)
"""The backbones have a stride of up to 32; the upper bound limits memory (assumed)."""
MAX_ASPECT_RATIO = 4
"""Frames with a larger aspect ratio are rejected in preprocessing."""
ATTENTION_HEAD_COUNT = 4
"""Gives the head width of 128 in the paper's equation 3, for 512 channels."""
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
"""The normalization of RGB in [0, 1] with which the backbones were pretrained."""
INPUT_STEP_PX = 16
"""`LocalHead` concatenates feature maps of stride 8 and 16, so input sizes are multiples of 16."""


@dataclass(frozen=True)
class FeatureLayout:
    """The layout of the dense local features.

    Weights files that store no layout get these defaults, so the defaults must not change.
    """

    cell_px: int = 8
    """The stride. Cell (row, column) is centred on pixel `cell_px * (row, column)`."""
    invariant_width: int = 32
    """The leading, rotation-invariant components of a coarse feature."""
    equivariant_width: int = 32
    """The complex components (real parts first) whose phase follows the image's rotation.

    With them, one forward pass matches at any heading and also estimates that heading.
    """
    fine_width: int = 64
    temperature: float = 0.06
    """The softmax temperature of the matching loss, also used for subpixel refinement."""

    @property
    def coarse_width(self) -> int:
        return self.invariant_width + 2 * self.equivariant_width

    def to_dict(self) -> dict[str, Any]:
        return {
            "cell_px": self.cell_px,
            "invariant_width": self.invariant_width,
            "equivariant_width": self.equivariant_width,
            "fine_width": self.fine_width,
            "temperature": self.temperature,
        }


@dataclass(frozen=True)
class Architecture:
    backbone: str = "resnet18"
    attention: bool = True
    position_encoding: bool = False
    descriptor_width: int = 512
    local_features: bool = False
    image_px: int = 512
    """Frames are scaled to the area of a square with this side."""
    keep_aspect: bool = False
    """The paper resizes frames to a square; a rotation-invariant descriptor needs their aspect."""
    feature_layout: FeatureLayout = FeatureLayout()

    def to_dict(self) -> dict[str, Any]:
        """Return the stored keys. The default layout is omitted, as version 0.1.0 expects."""
        stored: dict[str, Any] = {
            "backbone": self.backbone,
            "attention": self.attention,
            "position_encoding": self.position_encoding,
            "descriptor_width": self.descriptor_width,
            "local_features": self.local_features,
            "image_px": self.image_px,
            "keep_aspect": self.keep_aspect,
        }
        if self.feature_layout != FeatureLayout():
            stored["feature_layout"] = self.feature_layout.to_dict()
        return stored

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    @classmethod
    def from_json(cls, text: str | bytes) -> "Architecture":
        """Raise `ValueError` for an unknown key or a value out of range."""
        try:
            stored = dict(json.loads(text))
            layout = FeatureLayout(**stored.pop("feature_layout", {}))
            architecture = cls(**stored, feature_layout=layout)
            widths = layout.invariant_width, layout.equivariant_width, layout.fine_width
            is_valid = (
                architecture.descriptor_width in range(1, MAX_DESCRIPTOR_WIDTH + 1)
                and architecture.image_px in range(IMAGE_PX_BOUNDS[0], IMAGE_PX_BOUNDS[1] + 1)
                and all(width in range(1, MAX_FEATURE_WIDTH + 1) for width in widths)
                and layout.cell_px == FeatureLayout.cell_px
                and layout.temperature > 0
            )
        except TypeError as error:
            raise ValueError(f"invalid architecture: {error}") from error
        if not is_valid:
            raise ValueError(f"architecture out of range: {architecture}")
        return architecture

    def compute_input_size(self, width_px: int, height_px: int) -> tuple[int, int]:
        """Return the network's input (width, height) for a frame of the given size."""
        if not self.keep_aspect:
            return self.image_px, self.image_px
        stretch = min(max(width_px / height_px, 1 / MAX_ASPECT_RATIO), MAX_ASPECT_RATIO) ** 0.5
        return (
            INPUT_STEP_PX * round(self.image_px * stretch / INPUT_STEP_PX),
            INPUT_STEP_PX * round(self.image_px / stretch / INPUT_STEP_PX),
        )
