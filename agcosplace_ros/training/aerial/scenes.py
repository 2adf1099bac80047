"""Training scenes: regions of imagery, each with one or more acquisition dates."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array, Zone, compute_camera_heading_deg, make_axis_rotation
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.records import SurveyPhoto
from agcosplace_ros.sources.rasters.raster import Grid, Raster

FINEST_PIXEL_M = 0.24
"""Finer rasters are downsampled, to bound the memory per square kilometre."""
SCENE_PX = 2048
"""Larger rasters are split, so that one part can be held out and each is aligned separately."""
MIN_SCENE_PX = 128
"""A smaller scene holds too few distinct views."""
MAX_YEAR_SHIFT_PX = 8
"""A larger shift between dates is assumed to be a failure of phase correlation."""
BYTES_PER_PIXEL = 10
"""Three colours and a mask, and four bands in the atlas with a third more for its pyramid."""
MIN_VIEW_PX = 72
"""Views of less ground are upsampled more than 2.4 times, and hold too little detail (assumed)."""

PHOTO_PX = 512
"""About three times the network's input side, which leaves room for the zoom."""
PHOTO_MAX_ZOOM = 2.2
"""A flight sees about as much ground as its survey did, so views of a photo stay large."""
DEFAULT_HEIGHT_M = 80.0
"""Assumed for a photo without a height tag."""
NADIR_COSINE = 0.9
"""A tilt of 26 degrees."""
NADIR_UNCERTAINTY_SIDES = 0.1
"""Assumed position error of a nadir photo's pixels, as a fraction of its longer side."""


@dataclass
class Scene:
    region: str
    """Scenes of one region look alike, so they are each other's hard negatives."""
    images: list[Array]
    """One per acquisition date, all aligned: RGB, or RGB and near-infrared."""
    valid: Array
    pixel_m: float
    corner_utm_m: tuple[float, float]
    heading_deg: float = 0.0
    """Of the image's top edge."""
    uncertainty_m: float = 0.0
    """Maximum error of `to_utm_m`."""
    min_view_px: float = MIN_VIEW_PX

    @property
    def utm_from_scene(self) -> Array:
        """The 2 x 3 affine transform of pixels."""
        rotation = make_axis_rotation(2, -self.heading_deg)[:2, :2]
        return np.column_stack([rotation * (self.pixel_m, -self.pixel_m), self.corner_utm_m])

    def to_utm_m(self, point_px: Array) -> Array:
        return self.utm_from_scene @ (*point_px, 1)

    @property
    def centre_utm_m(self) -> Array:
        return self.to_utm_m(np.array(self.valid.shape[::-1]) / 2)

    @property
    def area_m2(self) -> float:
        return float(np.count_nonzero(self.valid)) * self.pixel_m**2


def estimate_memory_bytes(rasters: Sequence[Raster], photo_count: int, image_pixels: int) -> int:
    """Return an upper bound on the size of the scenes and their atlas, without reading pixels."""
    pixels = sum(grid.width_px * grid.height_px for grid in map(_make_training_grid, rasters))
    return BYTES_PER_PIXEL * (pixels + photo_count * PHOTO_PX**2 + image_pixels)


def compute_digest(scenes: Sequence[Scene]) -> str:
    digest = hashlib.sha256()
    for scene in scenes:
        for image in scene.images:
            digest.update(np.ascontiguousarray(image).data)
    return digest.hexdigest()


def read_photo_scene(photo: SurveyPhoto, zone: Zone) -> Scene | None:
    """Project `photo` onto flat ground, only to exclude overlapping views from the negatives."""
    image, geotag = photo.load(PHOTO_PX), photo.geotag
    height_px, width_px = image.shape[:2]
    if min(width_px, height_px) < MIN_SCENE_PX:
        return None
    lens = (photo.lens or Lens.from_image_size(width_px, height_px)).resize_to(width_px, height_px)
    height_m = geotag.height_agl_m or 0
    known_height = height_m > 1
    pixel_m = (height_m if known_height else DEFAULT_HEIGHT_M) / lens.fx_px
    attitude = geotag.R_enu_from_camera
    is_pose_known = known_height and attitude is not None and -attitude[2, 2] > NADIR_COSINE
    scene = Scene(
        _make_region_key(geotag.latitude, geotag.longitude),
        [image],
        np.ones((height_px, width_px), bool),
        pixel_m,
        (0.0, 0.0),
        heading_deg=0.0 if attitude is None else compute_camera_heading_deg(attitude),
        uncertainty_m=(NADIR_UNCERTAINTY_SIDES if is_pose_known else 0.5)
        * max(width_px, height_px)
        * pixel_m,
        min_view_px=max(min(width_px, height_px) / PHOTO_MAX_ZOOM, MIN_VIEW_PX),
    )
    east_m, north_m = zone.to_utm(geotag.latitude, geotag.longitude) - scene.centre_utm_m
    return replace(scene, corner_utm_m=(east_m, north_m))


def split_scene(scene: Scene) -> list[Scene]:
    """Split `scene` across its longer side, dropping a half with too few valid pixels."""
    axis = int(np.argmax(scene.valid.shape))
    size = scene.valid.shape[axis]
    parts = []
    for rows in np.arange(size // 2), np.arange(size // 2, size):
        east_m, north_m = scene.to_utm_m(np.array([axis, 1 - axis]) * rows[0])
        images = [image.take(rows, axis) for image in scene.images]
        valid = scene.valid.take(rows, axis)
        parts.append(replace(scene, images=images, valid=valid, corner_utm_m=(east_m, north_m)))
    return [part for part in parts if _is_usable(part.valid)]


def read_raster_scenes(all_rasters: Sequence[Raster]) -> list[Scene]:
    """Rasters with equal bounds become the acquisition dates of one scene."""
    rasters_by_bounds: dict[tuple[int, ...], list[Raster]] = defaultdict(list)
    for raster in all_rasters:
        bounds = (round(edge_m / 10) for edge_m in raster.get_bounds(raster.zone))
        rasters_by_bounds[(raster.zone.epsg, *bounds)].append(raster)
    return [
        scene
        for rasters in rasters_by_bounds.values()
        for grid in _split_grid(_make_training_grid(rasters[0]))
        if (scene := _read_scene(rasters, grid))
    ]


def _make_training_grid(raster: Raster) -> Grid:
    return raster.make_grid(max(raster.pixel_m, FINEST_PIXEL_M))


def _make_region_key(latitude: float, longitude: float) -> str:
    return f"{latitude:.0f},{longitude:.0f}"


def _is_usable(valid: Array) -> bool:
    return bool(valid.mean() >= 0.3) and min(valid.shape) >= MIN_SCENE_PX


def _split_grid(grid: Grid) -> list[Grid]:
    columns, rows = -(-grid.width_px // SCENE_PX), -(-grid.height_px // SCENE_PX)
    width_px, height_px = grid.width_px // columns, grid.height_px // rows
    return [
        replace(
            grid,
            west_m=grid.west_m + column * width_px * grid.pixel_m,
            north_m=grid.north_m - row * height_px * grid.pixel_m,
            width_px=width_px,
            height_px=height_px,
        )
        for row in range(rows)
        for column in range(columns)
    ]


def _read_scene(rasters: list[Raster], grid: Grid) -> Scene | None:
    images, masks = zip(*(raster.read_rgb(grid) for raster in rasters), strict=True)
    valid = np.logical_and.reduce(masks)
    if not _is_usable(valid):
        return None
    aligned = [images[0], *(_align_image(image, images[0]) for image in images[1:])]
    region = _make_region_key(rasters[0].latitude, rasters[0].longitude)
    return Scene(
        region,
        aligned,
        valid,
        grid.pixel_m,
        (grid.west_m, grid.north_m),
    )


def _align_image(image: Array, reference: Array) -> Array:
    """Acquisitions are registered to a metre or two, which would blur every local feature."""
    grey = [cv2.cvtColor(x, cv2.COLOR_RGB2GRAY).astype(np.float32) for x in (image, reference)]
    size = image.shape[1::-1]
    (dx, dy), _ = cv2.phaseCorrelate(grey[0], grey[1], cv2.createHanningWindow(size, cv2.CV_32F))
    if max(abs(dx), abs(dy)) > MAX_YEAR_SHIFT_PX:
        return image
    shift = np.array([[1, 0, dx], [0, 1, dy]])
    return cv2.warpAffine(image, shift, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
