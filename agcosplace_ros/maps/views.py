"""The stored records of each view. Positions are UTM east, north and altitude.

The keys of each `to_block` are part of the map format.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.maps.storage.blocks import Block

NO_LEVEL = -1


class RegistrationMethod(IntEnum):
    """How a view's pixels were georeferenced. The integers are stored."""

    ORTHOPHOTO = 0
    RECONSTRUCTED = 1
    NEIGHBOURS = 2
    LOGGED_ATTITUDE = 3
    GEOTAG_ONLY = 4


@dataclass(frozen=True)
class ViewTable:
    """One row for each view."""

    position_m: Array
    """(N, 3): a photo's camera, or a tile's centre."""
    grid_heading_deg: Array
    """NaN if unknown."""
    footprint_centre_m: Array
    """(N, 2): the centre of the ground that the view shows."""
    footprint_side_m: Array
    """The side of a square with the footprint's area."""
    registration: Array
    """`RegistrationMethod` values."""
    level: Array
    """A tile's level in the image pyramid; `NO_LEVEL` for a photo."""

    def __post_init__(self) -> None:
        shapes = [column.shape for column in self.to_block().values()]
        count = len(self)
        if shapes != [(count, 3), (count,), (count, 2), (count,), (count,), (count,)]:
            raise ValueError(f"the columns of a view table have shapes {shapes}")

    def __len__(self) -> int:
        return self.level.size

    def select_rows(self, rows: Array) -> "ViewTable":
        return self.from_block({key: column[rows] for key, column in self.to_block().items()})

    @classmethod
    def from_block(cls, block: Block) -> "ViewTable":
        return cls(
            position_m=block["position_m"],
            grid_heading_deg=block["grid_heading_deg"],
            footprint_centre_m=block["seen_centre_m"],
            footprint_side_m=block["seen_side_m"],
            registration=block["placement"],
            level=block["level"],
        )

    def to_block(self) -> Block:
        return {
            "position_m": self.position_m,
            "grid_heading_deg": self.grid_heading_deg,
            "seen_centre_m": self.footprint_centre_m,
            "seen_side_m": self.footprint_side_m,
            "placement": self.registration,
            "level": self.level,
        }

    @classmethod
    def concatenate(cls, tables: Sequence["ViewTable"]) -> "ViewTable":
        blocks = [table.to_block() for table in tables]
        return cls.from_block({key: np.concatenate([b[key] for b in blocks]) for key in blocks[0]})


@dataclass(frozen=True)
class Keypoints:
    """SIFT features, largest first, so that a prefix is a coarse subsample."""

    pixels: Array
    angles_deg: Array
    descriptors: Array
    """(N, 128) uint8 RootSIFT."""
    size_px: Array
    """The width and height of the image."""

    def __len__(self) -> int:
        return len(self.pixels)

    @classmethod
    def from_block(cls, block: Block) -> "Keypoints":
        return cls(block["pixels"], block["angles_deg"], block["descriptors"], block["size_px"])

    def to_block(self) -> Block:
        return {
            "pixels": self.pixels,
            "angles_deg": self.angles_deg,
            "descriptors": self.descriptors,
            "size_px": self.size_px,
        }


@dataclass(frozen=True)
class Landmarks:
    """The 3D point of each keypoint of a photo, and the uncertainty of the map there."""

    camera_m: Array
    offsets_m: Array
    """(N, 3), from `camera_m`; NaN where the keypoint has no depth."""
    depth_sigmas: Array
    """(N,): relative standard deviation of each depth."""
    submap_id: int
    """Photos of one submap share a consistent frame, so their points can be combined."""
    sigma_m: float
    """Standard deviation of the map's horizontal error at `camera_m`."""
    drift_rate: float
    """Growth of `sigma_m`, in metres for each metre from `camera_m`."""
    altitude_sigma_m: float

    @classmethod
    def from_block(cls, block: Block) -> "Landmarks":
        return cls(
            camera_m=block["camera_m"],
            offsets_m=block["offsets_m"],
            depth_sigmas=block["depth_sigmas"],
            submap_id=block["part"].item(),
            sigma_m=block["sigma_m"].item(),
            drift_rate=block["drift"].item(),
            altitude_sigma_m=block["altitude_sigma_m"].item(),
        )

    def to_block(self) -> Block:
        return {
            "camera_m": self.camera_m,
            "offsets_m": self.offsets_m,
            "depth_sigmas": self.depth_sigmas,
            "part": np.array(self.submap_id),
            "sigma_m": np.array(self.sigma_m),
            "drift": np.array(self.drift_rate),
            "altitude_sigma_m": np.array(self.altitude_sigma_m),
        }
