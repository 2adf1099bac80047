"""Verifying a frame against survey photos: SIFT matches to their ground points, then a pose."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import Match
from agcosplace_ros.localize.candidates import (
    ACCEPTANCE_LOG_LIKELIHOOD_RATIO,
    MapError,
    PoseCandidate,
)
from agcosplace_ros.localize.photos import place_recognition as place
from agcosplace_ros.localize.photos.keypoints import find_nearest_keypoints, match_keypoints
from agcosplace_ros.localize.pose import Pose
from agcosplace_ros.localize.pose_solver import (
    Correspondences,
    PosePriors,
    PoseSolution,
    estimate_pose_ransac,
    refine_pose,
)
from agcosplace_ros.maps.views import Keypoints, Landmarks

KEYPOINT_SIGMA_DIAGONALS = 1.1e-3
"""0.9 px at 640 x 480; assumed for SIFT plus the landmark's error."""
MIN_SEED_INLIERS = 7
"""One more than a pose fit needs."""
GUIDED_SIGMAS = 5.0
"""About 4 px: a wrong nearest neighbour falls this near to its prediction once in 5,000."""
MIN_INLIERS = 25
"""Acceptance threshold on distinct inliers. Unrelated ground reaches about half of this, and a
real, identical building reached 22."""
FULL_AREA_FRACTION = 0.2
"""On a campus of like buildings, the matches that were 10 m or more off spanned under 0.1."""
MIN_WEAK_INLIERS = 14
NATS_PER_INLIER = 0.5
"""Assumed; a wrong location rarely has an inlier count with a positive ratio."""
# Assumed limits on the work for one frame; they affect recall and time, not acceptance.
SUFFICIENT_INLIERS = 50
MAX_NEIGHBOUR_VIEWS = 4
MAX_BLENDED_GEOTAGS = 3
PREFILTER_KEYPOINTS = 330
PREFILTER_MATCHES = 6


@dataclass(frozen=True)
class _LandmarkMatches:
    """Matches from the frame to ground points. `ids` holds (frame keypoint, view, its keypoint)."""

    ids: Array
    points_m: Array
    depth_errors_m: Array
    """(N, 3): one sigma of each point's depth, along the ray that its photo saw it on."""

    def __getitem__(self, mask: Array) -> "_LandmarkMatches":
        return _LandmarkMatches(self.ids[mask], self.points_m[mask], self.depth_errors_m[mask])

    def __add__(self, other: "_LandmarkMatches") -> "_LandmarkMatches":
        return _LandmarkMatches(
            *map(np.vstack, zip(vars(self).values(), vars(other).values(), strict=True))
        )


class PhotoMatcher:
    """One frame's keypoints against any photos. `read_features` loads a view."""

    def __init__(
        self,
        keypoints: Keypoints,
        priors: PosePriors,
        read_features: Callable[[int], tuple[Keypoints, Landmarks]],
        limit: int | None = None,
    ) -> None:
        self._keypoints, self._priors = keypoints, priors
        self._read_features, self._limit = read_features, limit
        self._rays = priors.lens.unproject_pixels(keypoints.pixels)
        self._sigma = KEYPOINT_SIGMA_DIAGONALS * np.hypot(*keypoints.size_px) / priors.lens.fx_px
        self._pairs: dict[int, tuple[Array, Array]] = {}
        self.inlier_points = np.zeros(0, int), np.zeros((0, 3))
        """Inlier keypoint indices and ground points of the last pose."""

    def estimate_pose(
        self, view: int, find_neighbours: Callable[[Array], Sequence[int]]
    ) -> PoseCandidate | None:
        """Estimate a pose from `view`, and refine it with the views from `find_neighbours`."""
        matches = self._attach_landmarks(view, self.match_view(view))
        solution = self._solve_pose(matches, None)
        if solution is None or solution.inlier_count < MIN_SEED_INLIERS:
            return None
        submap_id = self._read_features(view)[1].submap_id
        neighbours = find_neighbours(self._compute_footprint_centre_m(solution))
        for other in dict.fromkeys([view, *neighbours[: MAX_NEIGHBOUR_VIEWS + 1]]):
            if self._read_features(other)[1].submap_id != submap_id:
                continue
            merged = matches + self._find_guided_matches(other, solution.pose)
            if other != view:
                merged += self._attach_landmarks(other, self.match_view(other))
            refined = self._solve_pose(merged, solution.pose)
            if refined and refined.inlier_count > solution.inlier_count:
                matches, solution = merged, refined
            if self._count_effective_inliers(matches, solution) >= SUFFICIENT_INLIERS:
                break
        score = self._count_effective_inliers(matches, solution)
        if score < MIN_WEAK_INLIERS:
            return None
        self.inlier_points = matches.ids[solution.inliers, 0], matches.points_m[solution.inliers]
        return self._make_candidate(matches, solution, score)

    def recognise_place(self, radius_m: float) -> PoseCandidate | None:
        """A `place` fix from those of the photos tried so far that show the same scene."""
        shifts: dict[int, float] = {}
        for view in self._pairs:
            shift = place.compute_scene_shift(
                self._keypoints, self._read_features(view)[0], self.match_view(view)
            )
            if shift is not None and shift < place.MAX_SHIFT:
                shifts[view] = shift
        if not shifts:
            return None
        nearest = sorted(shifts, key=shifts.__getitem__)[:MAX_BLENDED_GEOTAGS]
        landmarks = [self._read_features(view)[1] for view in nearest]
        position_m, sigma_m = place.blend_geotags(
            np.array([each.camera_m for each in landmarks]), [shifts[v] for v in nearest], radius_m
        )
        return PoseCandidate(
            position_m,
            None,
            np.zeros((6, 6)),
            math.hypot(sigma_m, landmarks[0].sigma_m),
            math.hypot(sigma_m, landmarks[0].altitude_sigma_m),
            position_m,
            place.MIN_INLIERS,
            ACCEPTANCE_LOG_LIKELIHOOD_RATIO,
            landmarks[0].submap_id,
            match=self._make_match(nearest[0], self.match_view(nearest[0])),
        )

    def passes_prefilter(self, view: int) -> bool:
        """Return whether a keypoint subsample has at least `PREFILTER_MATCHES` in `view`."""
        return (
            len(match_keypoints(self._sample, self._read_features(view)[0], self._limit))
            >= PREFILTER_MATCHES
        )

    @cached_property
    def _sample(self) -> Keypoints:
        frame_keypoints, step = self._keypoints, len(self._keypoints) // PREFILTER_KEYPOINTS + 1
        return Keypoints(
            frame_keypoints.pixels[::step],
            frame_keypoints.angles_deg[::step],
            frame_keypoints.descriptors[::step],
            frame_keypoints.size_px,
        )

    def match_view(self, view: int) -> Array:
        """Return the distinctive (frame keypoint, view keypoint) pairs."""
        return self._find_pairs(view)[0]

    def _find_pairs(self, view: int) -> tuple[Array, Array]:
        if view not in self._pairs:
            view_keypoints = self._read_features(view)[0]
            self._pairs[view] = find_nearest_keypoints(self._keypoints, view_keypoints, self._limit)
        return self._pairs[view]

    def _find_guided_matches(self, view: int, pose: Pose) -> _LandmarkMatches:
        """Return the nearest neighbours that failed the ratio test, but agree with `pose`."""
        matches = self._attach_landmarks(view, self._find_pairs(view)[1])
        return matches[self._make_correspondences(matches, pose).find_inliers(pose, GUIDED_SIGMAS)]

    def _attach_landmarks(self, view: int, pairs: Array) -> _LandmarkMatches:
        landmarks = self._read_features(view)[1]
        pairs = pairs[np.isfinite(landmarks.offsets_m[pairs[:, 1], 0])]
        offsets_m = landmarks.offsets_m[pairs[:, 1]]
        return _LandmarkMatches(
            np.insert(pairs, 1, view, axis=1),
            landmarks.camera_m + offsets_m,
            offsets_m * landmarks.depth_sigmas[pairs[:, 1], None],
        )

    def _make_correspondences(
        self, matches: _LandmarkMatches, pose: Pose | None
    ) -> Correspondences:
        sigmas = np.full(len(matches.ids), self._sigma)
        if pose:
            moved = pose.project_points(
                matches.points_m + matches.depth_errors_m
            ) - pose.project_points(matches.points_m)
            parallax = np.nan_to_num(np.linalg.norm(moved, axis=1))
            # Capped, or a point of unknown depth would always be an inlier.
            sigmas = np.hypot(sigmas, np.minimum(parallax, 1.5 * self._sigma))
        return Correspondences(self._rays[matches.ids[:, 0]], matches.points_m, sigmas)

    def _solve_pose(self, matches: _LandmarkMatches, pose: Pose | None) -> PoseSolution | None:
        if len(matches.ids) < MIN_SEED_INLIERS:
            return None
        pose = pose or estimate_pose_ransac(self._make_correspondences(matches, None))
        solution = pose and refine_pose(
            pose, self._make_correspondences(matches, pose), self._priors
        )
        if not solution:
            return None
        # Count a keypoint once even if it matches several photos.
        inliers = np.flatnonzero(solution.inliers)
        positions = np.round(self._keypoints.pixels[matches.ids[inliers, 0]]) @ (1, 1e5)
        first = inliers[np.unique(positions, return_index=True)[1]]
        return replace(solution, inliers=np.isin(np.arange(len(matches.ids)), first))

    def _count_effective_inliers(self, matches: _LandmarkMatches, solution: PoseSolution) -> float:
        """Discount inliers that span little of the frame: they may be one repeated building."""
        positions = self._keypoints.pixels[matches.ids[solution.inliers, 0]]
        fraction = cv2.contourArea(cv2.convexHull(positions)) / self._keypoints.size_px.prod()
        return solution.inlier_count * min(float(fraction) / FULL_AREA_FRACTION, 1)

    def _compute_footprint_centre_m(self, solution: PoseSolution) -> Array:
        pose = solution.pose
        centre_m = pose.intersect_level_ground(np.zeros((1, 2)), solution.ground_point_m[2])[0]
        return centre_m if np.isfinite(centre_m).all() else pose.position_m

    def _make_candidate(
        self, matches: _LandmarkMatches, solution: PoseSolution, score: float
    ) -> PoseCandidate:
        ids = matches.ids[solution.inliers]
        view = int(np.bincount(ids[:, 1]).argmax())
        landmarks = self._read_features(view)[1]
        drift_m = landmarks.drift_rate * math.dist(solution.pose.position_m, landmarks.camera_m)
        map_error = MapError(
            math.hypot(landmarks.sigma_m, drift_m),
            math.hypot(landmarks.altitude_sigma_m, drift_m),
            math.degrees(landmarks.drift_rate),
            landmarks.submap_id,
        )
        candidate = PoseCandidate.from_solution(
            solution,
            self._make_correspondences(matches, solution.pose),
            self._priors,
            map_error,
            score,
            ACCEPTANCE_LOG_LIKELIHOOD_RATIO + NATS_PER_INLIER * (score - MIN_INLIERS),
        )
        return replace(candidate, match=self._make_match(view, ids[ids[:, 1] == view][:, [0, 2]]))

    def _make_match(self, view: int, pairs: Array) -> Match:
        frame_keypoints, view_keypoints = self._keypoints, self._read_features(view)[0]
        return Match(
            view,
            frame_keypoints.pixels[pairs[:, 0]] / frame_keypoints.size_px,
            view_keypoints.pixels[pairs[:, 1]] / view_keypoints.size_px,
        )
