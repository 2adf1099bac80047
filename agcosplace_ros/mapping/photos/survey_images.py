"""Survey photos, read once: their descriptors, keypoints and geotags in the map's frame."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import cv2
import faiss
import numpy as np
from scipy.spatial import cKDTree

from agcosplace_ros.core.errors import FrameError
from agcosplace_ros.core.geo import Array, Zone, make_axis_rotation
from agcosplace_ros.core.images import downscale_image, encode_jpeg
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.parallel import map_in_parallel
from agcosplace_ros.core.records import Frame, Skipped, SurveyPhoto
from agcosplace_ros.inference.augmentation import describe_photos
from agcosplace_ros.inference.engines import Descriptor
from agcosplace_ros.localize.photos.keypoints import detect_keypoints
from agcosplace_ros.localize.preprocessing import WORKING_SIDE_PX, is_blank, preprocess_frame
from agcosplace_ros.mapping.workspace import Workspace
from agcosplace_ros.maps.storage.blocks import Block
from agcosplace_ros.maps.store import Map
from agcosplace_ros.maps.views import Keypoints

KEYPOINT_COUNT = 2400
"""One and a half times a frame's, since a map photo is detected once and matched often."""
THUMBNAIL_SIDE_PX = 400
"""Thumbnails are for display and coverage probes; matching uses the keypoints."""
SPATIAL_NEIGHBOUR_COUNT = 8
"""The adjacent photos of a grid survey."""
RETRIEVED_NEIGHBOUR_COUNT = 4
"""Assumed. Finds overlaps that wrong geotags or oblique views hide from the spatial search."""
CACHED_PHOTO_COUNT = 256
"""90 MB of keypoints: one chunk of a reconstruction, and its neighbours."""


@dataclass(frozen=True)
class SurveyImage:
    name: str
    cache_key: str
    position_m: Array
    altitude_known: bool
    height_agl_m: float | None
    R_map_from_camera: Array | None
    lens: Lens
    """At the working size, as the localizer would assume it for a frame with these tags."""
    tagged_lens: Lens
    """As the tags state it, which identifies the camera."""


@dataclass(frozen=True)
class SurveyImages:
    images: Mapping[int, SurveyImage]
    positions_m: Array
    neighbours: Mapping[int, list[int]]
    """For each photo, its overlap candidates: by descriptor, then by distance."""
    read_keypoints: Callable[[int], Keypoints]
    threads: int

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> SurveyImage:
        return self.images[index]

    def select_images(self, indices: Sequence[int], threads: int) -> "SurveyImages":
        """Return a picklable subset, with the same indices and its keypoints in memory."""
        return SurveyImages(
            {index: self.images[index] for index in indices},
            self.positions_m,
            {index: self.neighbours[index] for index in indices},
            {index: self.read_keypoints(index) for index in indices}.__getitem__,
            threads,
        )


def read_survey_images(
    photos: Sequence[SurveyPhoto], zone: Zone, descriptor: Descriptor, workspace: Workspace
) -> tuple[SurveyImages, list[Skipped]]:
    store, threads = workspace.store, workspace.thread_count

    def extract_or_skip(photo: SurveyPhoto) -> Block | Skipped:
        try:
            extract = partial(_extract_features, photo, descriptor)
            return store.get_or_compute(f"photo/{photo.name}", extract)
        except FrameError as error:
            return Skipped(photo.name, str(error).split(": ", 1)[-1])

    images, descriptors, skipped = [], [], []
    blocks = map_in_parallel(extract_or_skip, photos, threads, "photos")
    for photo, block in zip(photos, blocks, strict=True):
        if isinstance(block, Skipped):
            skipped.append(block)
        elif workspace.base and _is_in_map(workspace.base, block):
            skipped.append(Skipped(photo.name, "is already in the map"))
        else:
            images.append(_make_survey_image(photo, zone, *block["size_px"].tolist()))
            descriptors.append(block["place_descriptors"][0].copy())

    @lru_cache(CACHED_PHOTO_COUNT)
    def read_keypoints(index: int) -> Keypoints:
        return Keypoints.from_block(store[images[index].cache_key])

    positions_m = np.array([image.position_m for image in images])
    neighbours = _find_neighbours(positions_m, np.array(descriptors, np.float32)) if images else {}
    return SurveyImages(
        dict(enumerate(images)), positions_m, neighbours, read_keypoints, threads
    ), skipped


def _is_in_map(site: Map, block: Block) -> bool:
    view = site.index.search(block["place_descriptors"][0], 1)[0][0]
    return view in site.photos and np.array_equal(
        site.photos.read_features(view)[0].pixels, block["pixels"]
    )


def _find_neighbours(positions_m: Array, descriptors: Array) -> dict[int, list[int]]:
    count = len(positions_m)
    _, retrieved = faiss.knn(descriptors, descriptors, min(RETRIEVED_NEIGHBOUR_COUNT + 1, count))
    ranks = list(range(1, min(SPATIAL_NEIGHBOUR_COUNT + 1, count) + 1))
    _, nearest = cKDTree(positions_m[:, :2]).query(positions_m[:, :2], ranks)
    return {
        index: [other for other in dict.fromkeys(row) if other != index]
        for index, row in enumerate(np.hstack([retrieved, nearest]).tolist())
    }


def _extract_features(photo: SurveyPhoto, descriptor: Descriptor) -> Block:
    image = preprocess_frame(Frame(photo.load(2 * WORKING_SIDE_PX), lens=photo.lens), []).image
    if is_blank(image):
        raise FrameError("is blank")
    keypoints = detect_keypoints(
        cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), WORKING_SIDE_PX, KEYPOINT_COUNT
    )
    descriptors = describe_photos(descriptor, [image])
    return keypoints.to_block() | {
        "place_descriptors": descriptors[:, 0],
        "jpeg": encode_jpeg(downscale_image(image, THUMBNAIL_SIDE_PX), 80),
    }


def _make_survey_image(
    photo: SurveyPhoto, zone: Zone, width_px: int, height_px: int
) -> SurveyImage:
    geotag = photo.geotag
    altitude_m = geotag.altitude_m if geotag.altitude_m is not None else geotag.height_agl_m
    R_map_from_enu = make_axis_rotation(
        2, zone.compute_convergence_deg(geotag.latitude, geotag.longitude)
    )
    blank = np.zeros((height_px, width_px, 3), np.uint8)
    lens = preprocess_frame(Frame(blank, lens=photo.lens), []).lens
    assert lens is not None
    return SurveyImage(
        photo.name,
        f"photo/{photo.name}",
        np.array([*zone.to_utm(geotag.latitude, geotag.longitude), altitude_m or 0.0]),
        geotag.altitude_m is not None,
        geotag.height_agl_m,
        None if geotag.R_enu_from_camera is None else R_map_from_enu @ geotag.R_enu_from_camera,
        lens,
        photo.lens.resize_to(width_px, height_px) if photo.lens else lens,
    )
