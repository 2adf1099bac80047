"""Search order and acceptance of matches to survey photos."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.records import Reason
from agcosplace_ros.localize.candidates import MatchResult, PoseCandidate, SearchRegion
from agcosplace_ros.localize.photos.keypoints import detect_keypoints
from agcosplace_ros.localize.photos.matcher import MAX_NEIGHBOUR_VIEWS, PhotoMatcher
from agcosplace_ros.localize.pose_solver import PosePriors
from agcosplace_ros.maps.store import Map
from agcosplace_ros.maps.views import Keypoints


@dataclass(frozen=True)
class _SearchPass:
    side_px: int
    keypoint_count: int
    view_keypoint_count: int | None
    view_count: int
    unfiltered_view_count: int
    """Later views must pass the prefilter."""
    good_sigma_m: float
    """A sigma below this, or below half the map's own error, ends the search."""


# Assumed limits on the work for one frame.
QUICK = _SearchPass(352, 700, 1200, 3, 3, 1.0)
LOW_FLIGHT = _SearchPass(352, 700, None, 6, 6, 1.5)
"""The frame's large keypoints against the photos' small ones, for a flight below the survey."""
THOROUGH = _SearchPass(640, 1600, None, 200, 3, 2.0)
MAX_POSES = 4
MAX_ALTERNATIVES = 2
CONFIDENT_INLIERS = 36
"""Assumed. A weaker match may be a look-alike, so the search for the true location goes on."""
ALTERNATIVE_SCORE_RATIO = 0.6
"""Assumed: another location with this fraction of the inliers is ambiguous, even if it is weak."""
ALTERNATIVE_SIMILARITY_MARGIN = 0.15
"""A distant view this close in similarity to the best may be perceptually aliased."""
SAME_POSITION_M, SAME_POSITION_SIGMAS = 20.0, 4.0
"""Assumed: nearer poses are one location, seen through different photos."""


class PhotoSearch:
    """One frame against the photo layer. Its keypoints are detected on first use, and kept."""

    def __init__(self, site: Map, image: Array, lens: Lens) -> None:
        self._map, self._image, self._lens = site, image, lens
        self._keypoints: dict[int, Keypoints] = {}
        self._matchers: dict[_SearchPass, PhotoMatcher] = {}

    def match_near(self, ground_point_m: Array, region: SearchRegion) -> MatchResult:
        """Try only the `QUICK` pass, on the photos of `ground_point_m`."""
        views = self._map.photos.find_nearest_views(ground_point_m, QUICK.view_count)
        found = []
        for candidate in self._estimate_poses(QUICK, views, region):
            found.append(candidate)
            if candidate.is_accepted:
                break
        return _make_result(found)

    def search_views(
        self, retrieved: Sequence[tuple[int, float]], region: SearchRegion | None
    ) -> MatchResult:
        """Try ever more costly passes on (view, similarity) pairs."""
        found: list[PoseCandidate] = []
        for search_pass in QUICK, LOW_FLIGHT, THOROUGH:
            matcher = self._get_matcher(search_pass)
            # A view that has matched already is the likeliest to match better.
            matched = [each.match.view for each in found if each.match]
            ordered = list(dict.fromkeys(matched + [view for view, _ in retrieved]))
            views = (
                view
                for rank, view in enumerate(ordered[: search_pass.view_count])
                if rank < search_pass.unfiltered_view_count or matcher.passes_prefilter(view)
            )
            for candidate in self._estimate_poses(search_pass, views, region):
                found.append(candidate)
                if not candidate.is_accepted:
                    continue
                limit_m = max(search_pass.good_sigma_m, candidate.map_sigma_m / 2)
                is_final = candidate.sigma_m < limit_m and candidate.score >= CONFIDENT_INLIERS
                if is_final or sum(each.is_accepted for each in found) >= MAX_POSES:
                    alternatives = self._find_alternative_views(retrieved, candidate)
                    found += self._estimate_poses(search_pass, alternatives, region)
                    return _make_result(found)
                if search_pass is not THOROUGH:
                    break
        if not any(each.is_accepted for each in found):
            place = matcher.recognise_place(self._map.manifest.overlap_reach_m)
            if place and (
                not region or region.contains_position(place.position_m, place.map_sigma_m)
            ):
                found = [place]
        return _make_result(found)

    def estimate_ground_altitude_m(self, position_m: Array, radius_m: float) -> float:
        """Return the median altitude of the nearest photo's landmarks, or NaN."""
        for view in self._map.photos.find_views_within(position_m, radius_m)[:1].tolist():
            landmarks = self._map.photos.read_features(view)[1]
            drops_m = landmarks.offsets_m[np.isfinite(landmarks.offsets_m[:, 2]), 2]
            if len(drops_m):
                return float(landmarks.camera_m[2] + np.median(drops_m))
        return math.nan

    def _get_matcher(self, search_pass: _SearchPass) -> PhotoMatcher:
        side_px, count = search_pass.side_px, search_pass.keypoint_count
        if side_px not in self._keypoints:
            grey = cv2.cvtColor(self._image, cv2.COLOR_RGB2GRAY)
            self._keypoints[side_px] = detect_keypoints(grey, side_px, count)
        if search_pass not in self._matchers:
            self._matchers[search_pass] = PhotoMatcher(
                self._keypoints[side_px],
                PosePriors(self._lens),
                self._map.photos.read_features,
                search_pass.view_keypoint_count,
            )
        return self._matchers[search_pass]

    def _estimate_poses(
        self, search_pass: _SearchPass, views: Iterable[int], region: SearchRegion | None
    ) -> Iterator[PoseCandidate]:
        def find_neighbours(point_m: Array) -> list[int]:
            return self._map.photos.find_nearest_views(point_m, MAX_NEIGHBOUR_VIEWS + 1)

        for view in views:
            candidate = self._get_matcher(search_pass).estimate_pose(view, find_neighbours)
            if candidate and (
                not region
                or region.contains_position(candidate.position_m, _compute_total_sigma_m(candidate))
            ):
                yield candidate

    def _find_alternative_views(
        self, retrieved: Sequence[tuple[int, float]], candidate: PoseCandidate
    ) -> list[int]:
        """Return the best distant views whose similarity is near that of the top view."""
        assert candidate.match is not None
        views = self._map.views
        centre_m = views.footprint_centre_m[candidate.match.view]
        return [
            view
            for view, similarity in retrieved
            if similarity > retrieved[0][1] - ALTERNATIVE_SIMILARITY_MARGIN
            and math.dist(views.footprint_centre_m[view], centre_m)
            > 0.7 * views.footprint_side_m[view]
        ][:MAX_ALTERNATIVES]


def _compute_total_sigma_m(candidate: PoseCandidate) -> float:
    return math.hypot(candidate.sigma_m, candidate.map_sigma_m)


def _make_result(found: Sequence[PoseCandidate]) -> MatchResult:
    """Keep the most precise candidate of each location. Two accepted locations are ambiguous."""
    distinct: list[PoseCandidate] = []
    for candidate in sorted(found, key=lambda c: (not c.is_accepted, _compute_total_sigma_m(c))):
        if not any(_is_same_position(candidate, other) for other in distinct):
            distinct.append(candidate)
    distinct.sort(key=lambda candidate: -candidate.score)
    accepted_count = sum(candidate.is_accepted for candidate in distinct)
    has_runner_up = (
        len(distinct) > 1 and distinct[1].score > ALTERNATIVE_SCORE_RATIO * distinct[0].score
    )
    if accepted_count > 1 or (accepted_count and has_runner_up):
        aliased = tuple(replace(candidate, is_aliased=True) for candidate in distinct)
        return MatchResult(pose_candidates=aliased, reason=Reason.AMBIGUOUS)
    reason = None if accepted_count else Reason.NO_MATCH
    return MatchResult(pose_candidates=tuple(distinct), reason=reason)


def _is_same_position(first: PoseCandidate, second: PoseCandidate) -> bool:
    sigma_m = math.hypot(_compute_total_sigma_m(first), _compute_total_sigma_m(second))
    distance_m = math.dist(first.position_m[:2], second.position_m[:2])
    return distance_m < max(SAME_POSITION_M, SAME_POSITION_SIGMAS * sigma_m)
