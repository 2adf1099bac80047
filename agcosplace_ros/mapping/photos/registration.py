"""Registration of each survey photo by the most accurate method that passes its checks.

In order: by reconstruction, by matching it to registered neighbours, by its logged attitude over
flat ground, or by its geotag alone.
"""

import logging
import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.parallel import map_in_parallel
from agcosplace_ros.core.records import Skipped
from agcosplace_ros.localize.ortho.matcher import TERRAIN_DATUM_SIGMA_M, UNKNOWN_TERRAIN_SIGMA_M
from agcosplace_ros.localize.photos.matcher import PhotoMatcher
from agcosplace_ros.localize.pose_solver import PosePriors
from agcosplace_ros.mapping.models import MapModel
from agcosplace_ros.mapping.photos.georeference import Submap
from agcosplace_ros.mapping.photos.geotag_check import check_geotags
from agcosplace_ros.mapping.photos.landmarks import (
    PosedPhoto,
    Registration,
    compute_flat_depths,
    interpolate_depths,
    register_on_flat_ground,
)
from agcosplace_ros.mapping.photos.submap_cache import deserialize_submaps, serialize_submaps
from agcosplace_ros.mapping.photos.survey_images import SurveyImages
from agcosplace_ros.mapping.workers import Workers
from agcosplace_ros.maps.storage.blocks import Block, BlockStore
from agcosplace_ros.maps.views import Keypoints, Landmarks, RegistrationMethod

MAX_CHUNK_PHOTOS = 150
"""Larger surveys are reconstructed in chunks, so that time grows linearly."""
MAX_NEIGHBOUR_HOPS = 3
"""Errors accumulate with each hop from a reconstructed photo."""
MAX_NEIGHBOUR_SIGMA_M = 6.0
"""Twice a typical geotag's sigma; past it, the geotag is the better position."""
MAX_GEOTAG_RESIDUAL_M = 20.0
"""Assumed bound on the error of a valid consumer geotag."""
NEIGHBOUR_SIGMA_FACTOR = 2.0
NEIGHBOUR_DRIFT_RATE = 0.2
"""Assumed: reconstruction rejected such a photo, and its depths are mostly extrapolated."""
FLAT_DRIFT_RATE = 0.2
"""Logged headings and heights are each off by about a tenth."""
UNCONFIRMED_DRIFT_RATE = 0.6
"""Real cameras have logged headings 180 degrees off, which moves a fix by twice its distance."""

log = logging.getLogger(__name__)


class MapUncertainty(NamedTuple):
    """The last four fields of `Landmarks`."""

    submap_id: int
    sigma_m: float
    drift_rate: float
    altitude_sigma_m: float


class SurveyRegistration:
    def __init__(self, images: SurveyImages, cache: BlockStore, last_submap_id: int) -> None:
        self._images, self._cache, self._last_submap_id = images, cache, last_submap_id
        self.registrations: dict[int, Registration] = {}
        self.lenses: dict[Lens, Lens] = {}
        """From a camera's tagged lens to the most certain estimate of any submap."""
        self.skipped: list[Skipped] = []
        self.overlap_radius_m = 0.0

    def register_photos(self, workers: Workers | None) -> None:
        """Without `workers`, nothing is reconstructed."""
        if workers:
            for submap in self._reconstruct_chunks(workers):
                self._add_submap(submap)
            self._register_by_neighbours()
        self.overlap_radius_m = self._register_by_geotags()

    def read_landmarks(self, index: int) -> Landmarks:
        return Landmarks.from_block(self._cache[f"landmarks/{index}"])

    def _list_unregistered(self) -> list[int]:
        return [index for index in range(len(self._images)) if index not in self.registrations]

    def _reconstruct_chunks(self, workers: Workers) -> Iterator[Submap]:
        images = self._images
        chunks = {
            f"submaps/{members[0]}": members
            for members in _split_into_chunks(images.positions_m, np.arange(len(images)))
        }
        pending = {key: members for key, members in chunks.items() if key not in self._cache}
        make_task = partial(images.select_images, threads=max(images.threads // len(chunks), 1))
        blocks = workers.run_tasks(_reconstruct_chunk, make_task, [*pending.values()], "submaps")
        for key, block in zip(pending, blocks, strict=True):
            self._cache.write_blocks({key: block})
        for key in chunks:
            yield from deserialize_submaps(self._cache[key])

    def _add_submap(self, submap: Submap) -> None:
        log.info(
            f"Reconstructed {len(submap.photos)} photos; their geotags scatter by "
            f"{submap.scatter_m:.1f} m."
        )
        self._last_submap_id += 1
        for photo, sigma_m in zip(submap.photos, submap.sigmas_m, strict=True):
            tagged_lens = self._images[photo.image_index].tagged_lens
            if photo.lens.focal_sigma < self.lenses.setdefault(tagged_lens, photo.lens).focal_sigma:
                self.lenses[tagged_lens] = photo.lens
            datum_sigma_m = self._get_datum_sigma_m(photo.image_index)
            altitude_sigma_m = math.hypot(submap.altitude_sigma_m, datum_sigma_m)
            uncertainty = MapUncertainty(
                self._last_submap_id, sigma_m, submap.drift_rate, altitude_sigma_m
            )
            self._store_posed_photo(photo, RegistrationMethod.RECONSTRUCTED, uncertainty)

    def _register_by_neighbours(self) -> None:
        frontier = set(self.registrations)
        for _ in range(MAX_NEIGHBOUR_HOPS):
            pending = [
                index
                for index in self._list_unregistered()
                if frontier.intersection(self._images.neighbours[index])
            ]
            match_photo = partial(self._match_neighbours, set(self.registrations))
            posed = list(filter(None, map_in_parallel(match_photo, pending, self._images.threads)))
            for photo, uncertainty in posed:
                self._store_posed_photo(photo, RegistrationMethod.NEIGHBOURS, uncertainty)
            frontier = {photo.image_index for photo, _ in posed}

    def _match_neighbours(
        self, registered: set[int], index: int
    ) -> tuple[PosedPhoto, MapUncertainty] | None:
        image, keypoints = self._images[index], self._images.read_keypoints(index)
        lens = self.lenses.get(image.tagged_lens, image.lens)
        neighbours = [other for other in self._images.neighbours[index] if other in registered]
        matcher = PhotoMatcher(keypoints, PosePriors(lens), self._read_features)
        for other in sorted(neighbours, key=lambda other: -len(matcher.match_view(other)))[:3]:
            candidate = matcher.estimate_pose(other, lambda _: neighbours)
            if not (candidate and candidate.is_accepted):
                continue
            sigma_m = math.hypot(NEIGHBOUR_SIGMA_FACTOR * candidate.sigma_m, candidate.map_sigma_m)
            residual_m = np.linalg.norm((candidate.position_m - image.position_m)[:2])
            if (
                residual_m < max(4 * sigma_m, MAX_GEOTAG_RESIDUAL_M)
                and candidate.sigma_m < MAX_NEIGHBOUR_SIGMA_M
            ):
                landmarks = self.read_landmarks(other)
                drift_rate = landmarks.drift_rate + NEIGHBOUR_DRIFT_RATE
                uncertainty = MapUncertainty(
                    landmarks.submap_id, sigma_m, drift_rate, candidate.map_altitude_sigma_m
                )
                return PosedPhoto(index, candidate.pose, lens, *matcher.inlier_points), uncertainty
        return None

    def _register_by_geotags(self) -> float:
        """Register the remaining photos, and return the survey's overlap radius."""
        remaining = self._list_unregistered()
        positions_m = self._images.positions_m.copy()
        for index, registration in self.registrations.items():
            positions_m[index] = registration.position_m
        assessment, refuted_count = check_geotags(self._images, positions_m, remaining), 0
        for index in remaining:
            image = self._images[index]
            if index in assessment.contradicted:
                reason = "shows the same ground as photos tagged far away, so its geotag is wrong"
                self.skipped.append(Skipped(image.name, reason))
                continue
            self._last_submap_id += 1
            is_confirmed = assessment.confirms_heading(index)
            drift_rate = FLAT_DRIFT_RATE if is_confirmed else UNCONFIRMED_DRIFT_RATE
            uncertainty = MapUncertainty(
                self._last_submap_id, assessment.sigma_m, drift_rate, self._get_datum_sigma_m(index)
            )
            flat = register_on_flat_ground(image, self.lenses.get(image.tagged_lens, image.lens))
            if flat and assessment.refutes_heading(index):
                flat, refuted_count = None, refuted_count + 1
            registration = flat or Registration(RegistrationMethod.GEOTAG_ONLY, image.position_m)
            depths = compute_flat_depths(registration, self._images.read_keypoints(index))
            self._store_registration(index, registration, depths, uncertainty)
        if refuted_count:
            log.info(f"Ignored the logged attitude of {refuted_count} photos: overlaps refute it.")
        return assessment.radius_m

    def _store_posed_photo(
        self, photo: PosedPhoto, method: RegistrationMethod, uncertainty: MapUncertainty
    ) -> None:
        depths = interpolate_depths(photo, self._images.read_keypoints(photo.image_index))
        ground_m = float(np.median(photo.points_m[:, 2]))
        registration = Registration(method, photo.pose.position_m, photo.pose, photo.lens, ground_m)
        self._store_registration(photo.image_index, registration, depths, uncertainty)

    def _store_registration(
        self,
        index: int,
        registration: Registration,
        depths: tuple[Array, Array],
        uncertainty: MapUncertainty,
    ) -> None:
        self.registrations[index] = registration
        landmarks = Landmarks(registration.position_m, depths[0], depths[1], *uncertainty)
        self._cache.write_blocks({f"landmarks/{index}": landmarks.to_block()})

    def _read_features(self, index: int) -> tuple[Keypoints, Landmarks]:
        return self._images.read_keypoints(index), self.read_landmarks(index)

    def _get_datum_sigma_m(self, index: int) -> float:
        """Geotags do not say whether altitude is above sea level or the ellipsoid."""
        is_known = self._images[index].altitude_known
        return TERRAIN_DATUM_SIGMA_M if is_known else UNKNOWN_TERRAIN_SIGMA_M


def _reconstruct_chunk(_: MapModel, images: SurveyImages) -> Block:
    # Imported here because pycolmap has no Arm wheel.
    from agcosplace_ros.mapping.photos.submaps import reconstruct_valid_submaps

    return serialize_submaps(reconstruct_valid_submaps(images, list(images.images)))


def _split_into_chunks(positions_m: Array, members: Array) -> Iterator[list[int]]:
    if len(members) <= MAX_CHUNK_PHOTOS:
        yield sorted(members.tolist())
        return
    members_m = positions_m[members, :2]
    order = np.argsort(members_m[:, np.ptp(members_m, axis=0).argmax()])
    for half in np.array_split(members[order], 2):
        yield from _split_into_chunks(positions_m, half)
