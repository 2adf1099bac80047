"""Consistency checks of the geotags and headings of unreconstructed photos, by their overlaps."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.parallel import map_in_parallel
from agcosplace_ros.localize.photos.keypoints import match_keypoints
from agcosplace_ros.localize.photos.place_recognition import (
    SHIFT_UNCERTAINTY_FLOOR,
    compute_scene_shift,
)
from agcosplace_ros.localize.pose_solver import Correspondences, estimate_pose_ransac
from agcosplace_ros.mapping.photos.georeference import TYPICAL_GEOTAG_SIGMA_M
from agcosplace_ros.mapping.photos.landmarks import register_on_flat_ground
from agcosplace_ros.mapping.photos.survey_images import SurveyImage, SurveyImages

NEIGHBOUR_COUNT = 6
MATCHED_KEYPOINT_COUNT = 1200
"""These two bound the cost for each photo; the check needs only an overlap, not a precise pose."""
ASSUMED_HEIGHT_M = 100.0
"""A typical survey height, for photos that log none and have too few overlaps."""
MIN_PAIR_COUNT = 5
"""Assumed: the fewest overlaps that give a usable median."""
CONTRADICTION_RATIO = 2.5
"""Assumed: heights and tilts within one survey vary by less than this factor."""
CONFIRMED_HEADING_DEG, WRONG_HEADING_DEG = 30, 60
"""Wrong logged headings are typically off by a multiple of 90 degrees."""
MIN_DISPLACEMENT_M = 8.0
"""The direction of a shorter displacement is lost in the geotags' errors."""


@dataclass(frozen=True)
class GeotagAssessment:
    radius_m: float
    """See `Manifest.overlap_reach_m`."""
    sigma_m: float
    contradicted: set[int]
    heading_errors_deg: dict[int, float]
    """The estimated error of each logged heading that an overlapping photo can check."""

    def confirms_heading(self, index: int) -> bool:
        return self.heading_errors_deg.get(index, math.inf) < CONFIRMED_HEADING_DEG

    def refutes_heading(self, index: int) -> bool:
        """A photo that could not be checked takes the median error of the others."""
        return self.heading_errors_deg.get(index, self._median_error_deg) > WRONG_HEADING_DEG

    @cached_property
    def _median_error_deg(self) -> float:
        return float(np.median(list(self.heading_errors_deg.values()) or 0))


class _Overlap(NamedTuple):
    radius_m: float
    displacements_m: dict[int, tuple[complex, complex]]
    """For each projected photo, the displacement to the other: from pixels, and from geotags."""


def check_geotags(
    images: SurveyImages, positions_m: Array, indices: Sequence[int]
) -> GeotagAssessment:
    """Compare the geotags of `indices` with the camera displacements that overlaps show."""
    unregistered = set(indices)
    pairs = sorted(
        {(min(a, b), max(a, b)) for a in indices for b in images.neighbours[a][:NEIGHBOUR_COUNT]}
    )
    compare_pair = partial(_measure_overlap, images, positions_m, unregistered)
    measured = zip(
        pairs, map_in_parallel(compare_pair, pairs, images.threads, "geotags"), strict=True
    )
    overlaps = {pair: overlap for pair, overlap in measured if overlap}
    logged_m = _estimate_logged_radius_m(images)
    typical_m = logged_m or 1.5 * ASSUMED_HEIGHT_M
    if len(overlaps) >= MIN_PAIR_COUNT and not logged_m:
        typical_m = float(np.median([overlap.radius_m for overlap in overlaps.values()]))
    plausible = {p for p, o in overlaps.items() if o.radius_m <= CONTRADICTION_RATIO * typical_m}
    # With one consistent neighbour it is perceptual aliasing: keep it, so that both are found.
    contradicted = unregistered & (set().union(*overlaps) - set().union(*plausible))
    kept = [overlap for pair, overlap in overlaps.items() if contradicted.isdisjoint(pair)]
    radius_m = typical_m
    if len(kept) >= MIN_PAIR_COUNT:
        radius_m = float(np.percentile([overlap.radius_m for overlap in kept], 90))
    displacements_m = [
        (index, *steps) for overlap in kept for index, steps in overlap.displacements_m.items()
    ]
    heading_errors_deg = _compute_heading_errors_deg(displacements_m)
    sigma_m = math.hypot(
        TYPICAL_GEOTAG_SIGMA_M, _estimate_scatter_m(displacements_m, heading_errors_deg)
    )
    return GeotagAssessment(radius_m, sigma_m, contradicted, heading_errors_deg)


def _estimate_scatter_m(
    displacements_m: Sequence[tuple[int, complex, complex]], heading_errors_deg: dict[int, float]
) -> float:
    """A wrong heading is no error of the geotag: there, only the lengths are compared."""
    residuals_m = [
        math.sqrt(2) * abs(abs(observed_m) - abs(geotagged_m))
        if heading_errors_deg.get(index, 0) > WRONG_HEADING_DEG
        else abs(observed_m - geotagged_m)
        for index, observed_m, geotagged_m in displacements_m
    ]
    # Two geotags' errors add, and three quarters of the residuals lie within 2.35 sigmas of one.
    return float(np.percentile(residuals_m, 75)) / 2.35 if residuals_m else 0.0


def _measure_overlap(
    images: SurveyImages, positions_m: Array, unregistered: set[int], pair: tuple[int, int]
) -> _Overlap | None:
    a, b = (images.read_keypoints(index) for index in pair)
    matches = match_keypoints(a, b, MATCHED_KEYPOINT_COUNT)
    if (shift := compute_scene_shift(a, b, matches)) is None:
        return None
    pixels = dict(zip(pair, (a.pixels[matches[:, 0]], b.pixels[matches[:, 1]]), strict=True))
    displacements_m: dict[int, tuple[complex, complex]] = {}
    for flat, other in pair, pair[::-1]:
        geotagged_m = complex(*(positions_m[other] - positions_m[flat])[:2])
        if flat in unregistered:
            observed_m = _estimate_displacement_m(
                images[flat], pixels[flat], images[other].lens.unproject_pixels(pixels[other])
            )
            if observed_m is not None:
                displacements_m[flat] = observed_m, geotagged_m
    return _Overlap(abs(geotagged_m) / (shift + SHIFT_UNCERTAINTY_FLOOR), displacements_m)


def _estimate_displacement_m(
    image: SurveyImage, pixels: Array, other_rays: Array
) -> complex | None:
    """Return the other camera's offset as east + i north, with `image` on flat ground."""
    if not (flat := register_on_flat_ground(image, image.lens)) or not flat.pose:
        return None
    points_m = flat.pose.intersect_level_ground(
        image.lens.unproject_pixels(pixels), flat.ground_altitude_m
    )
    correspondences = Correspondences(
        other_rays, points_m, np.full(len(pixels), 1.5 / image.lens.fx_px)
    )
    pose = estimate_pose_ransac(correspondences[np.isfinite(points_m[:, 0])])
    return complex(*(pose.position_m - image.position_m)[:2]) if pose else None


def _compute_heading_errors_deg(
    displacements_m: Sequence[tuple[int, complex, complex]],
) -> dict[int, float]:
    errors_deg = defaultdict(list)
    for index, observed_m, geotagged_m in displacements_m:
        if min(abs(observed_m), abs(geotagged_m)) > MIN_DISPLACEMENT_M:
            errors_deg[index].append(abs(np.angle(observed_m / geotagged_m, deg=True)))
    return {index: float(np.median(errors)) for index, errors in errors_deg.items()}


def _estimate_logged_radius_m(images: SurveyImages) -> float | None:
    """Return the median ground length of an image diagonal, at nadir from the logged height."""
    spans_m = [
        image.height_agl_m * np.hypot(image.lens.width_px, image.lens.height_px) / image.lens.fx_px
        for image in map(images.__getitem__, range(len(images)))
        if image.height_agl_m and image.height_agl_m > 0
    ]
    return float(np.median(spans_m)) if spans_m else None
