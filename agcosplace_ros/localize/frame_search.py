"""One frame's searches: which layers and views to try, and the merging of their results."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import Candidate, Frame, Reason
from agcosplace_ros.inference.engines import Descriptor, LocalFeatureExtractor
from agcosplace_ros.localize.candidates import MatchResult, PoseCandidate, SearchRegion
from agcosplace_ros.localize.ortho.frame_views import FrameViews
from agcosplace_ros.localize.ortho.search import OrthoSearch
from agcosplace_ros.localize.photos.search import PhotoSearch
from agcosplace_ros.localize.pose import Pose
from agcosplace_ros.localize.preprocessing import is_monochrome
from agcosplace_ros.localize.retrieval import FrameDescriptors, Retriever
from agcosplace_ros.maps.ortho_layer import TILE_PX
from agcosplace_ros.maps.store import Map

MAX_CANDIDATES = 8
CAPTURE_RANGES = 0.15
"""An alignment converges from about this fraction of the range to the ground: 24 px."""
ALIAS_RANGES = 0.4
"""Repeats nearer than this are found as periods; farther ones need a search of the tiles."""
UNKNOWN_RANGE_M = 250.0
"""How far from the camera its view is sought when nothing predicts the attitude."""
MIN_REGION_VIEW_COUNT = 8
"""A search of tiles tries several poses even in the smallest region."""
MAX_DETECTION_PROBABILITY = 0.8
"""Assumed, and below the measured recall, so that a miss is never overrated."""
SAME_POSITION_SIGMAS = 2.0
"""Assumed: two searches of one frame share most of their error."""


class FrameSearch:
    """Holds the features of a preprocessed `frame`, for any number of searches."""

    def __init__(
        self,
        site: Map,
        frame: Frame,
        descriptor: Descriptor,
        extractor: LocalFeatureExtractor | None,
        top_k: int,
    ) -> None:
        assert frame.lens is not None
        self.frame, self._map, self._extractor, self._top_k = frame, site, extractor, top_k
        self._descriptors = FrameDescriptors(descriptor, frame.image)
        self.stage_ms = self._descriptors.stage_ms
        self._retriever = Retriever(site, self._descriptors, top_k)
        self._views = extractor and FrameViews(frame.image, frame.lens, extractor)
        self._photos = PhotoSearch(site, frame.image, frame.lens)

    def retrieve_candidates(self) -> tuple[Candidate, ...]:
        return self._make_candidates(self._retriever.top_views)

    def search(self, region: SearchRegion | None) -> MatchResult:
        """Search `region`, or with None the whole map."""
        result = self._search_region(region) if region else self._search_map()
        if result.reason is not Reason.NO_MATCH or not (negative := self._negative_search):
            return result
        second = negative._search_region(region) if region else negative._search_map()
        return merge_results(sorted([result, second], key=lambda each: -each.agreement))

    @cached_property
    def _negative_search(self) -> "FrameSearch | None":
        """Vegetation is bright in the near infrared and dark in an orthophoto, and thermal cameras
        have either polarity. So a monochrome frame is also tried as a negative."""
        if not (self._extractor and is_monochrome(self.frame.image)):
            return None
        frame = replace(self.frame, image=255 - self.frame.image)
        descriptor = self._descriptors.descriptor
        return FrameSearch(self._map, frame, descriptor, self._extractor, self._top_k)

    def _search_map(self) -> MatchResult:
        start_s = time.perf_counter()
        result = self._search_layers(self._retriever, None, len(self._map.ortho))
        result = replace(result, detection_probability=MAX_DETECTION_PROBABILITY / 2)
        return self._finish_result(result, start_s)

    def _search_region(self, region: SearchRegion) -> MatchResult:
        start_s, site = time.perf_counter(), self._map
        centre_m, range_m = region.position_m, UNKNOWN_RANGE_M
        result, margin_m = None, UNKNOWN_RANGE_M
        if region.R_map_from_camera is not None:
            pose = Pose(region.R_map_from_camera, region.position_m)
            if (ground_m := self._predict_ground_point_m(pose)) is not None:
                centre_m, range_m = ground_m, math.dist(ground_m, pose.position_m)
                result, margin_m = (
                    self._match_prediction(region, pose, centre_m, range_m),
                    range_m / 2,
                )
        if result is None:
            radius_m = region.radius_m + margin_m
            views = np.concatenate([x.find_views_within(centre_m, radius_m) for x in site.layers])
            view_count = len(site.ortho.find_views_within(centre_m, region.radius_m))
            result = MatchResult(reason=Reason.NO_MATCH)
            if len(views):
                retriever = Retriever(site, self._descriptors, self._top_k, views)
                result = self._search_layers(retriever, region, view_count + MIN_REGION_VIEW_COUNT)
        probability = estimate_detection_probability(site, self.frame, centre_m)
        return self._finish_result(replace(result, detection_probability=probability), start_s)

    def _match_prediction(
        self, region: SearchRegion, pose: Pose, centre_m: Array, range_m: float
    ) -> MatchResult | None:
        """Match without retrieval. Return None if the region has to be searched after all."""
        if region.radius_m > ALIAS_RANGES * range_m:
            return None
        has_photos = bool(self._map.photos.find_nearest_views(centre_m, 1))
        if has_photos and not (result := self._photos.match_near(centre_m, region)).reason:
            return result
        if self._extractor and self._views:
            search = OrthoSearch(self._map, self._views, self._extractor.thresholds, region)
            result = search.match_pose(pose)
            is_captured = region.radius_m < CAPTURE_RANGES * range_m and not has_photos
            if is_captured or result.reason in (None, Reason.AMBIGUOUS):
                return result
        return None

    def _search_layers(
        self, retriever: Retriever, region: SearchRegion | None, tile_count: int
    ) -> MatchResult:
        """Search each layer, in order of its best retrieved view, until one gives a pose."""
        site, results = self._map, []
        down = self.frame.down_in_camera
        if region and region.R_map_from_camera is not None:
            down = -region.R_map_from_camera[2]
        for is_photo in dict.fromkeys(view in site.photos for view, _ in retriever.top_views):
            if is_photo:
                photos = [entry for entry in retriever.top_views if entry[0] in site.photos]
                results.append(self._photos.search_views(photos, region))
            elif self._extractor and self._views:
                search = OrthoSearch(site, self._views, self._extractor.thresholds, region)
                results.append(search.search_tiles(retriever, down, tile_count))
            if results and _is_conclusive(results[-1]):
                results = results[-1:]
                break
        result = merge_results(results or [MatchResult(reason=Reason.NO_MATCH)])
        return replace(result, retrieved=self._make_candidates(retriever.top_views))

    def _predict_ground_point_m(self, pose: Pose) -> Array | None:
        """Return the ground at the image centre, or beside it if that is near the horizon."""
        site, rays = self._map, np.array([[0, 0], [0, 0.3], [0, -0.3], [0.3, 0], [-0.3, 0]])
        if site.ortho:
            directions = pose.compute_ray_directions(rays)
            points_m = site.terrain.intersect_rays(pose.position_m, directions, 15)
        else:
            altitude_m = self._photos.estimate_ground_altitude_m(pose.position_m, UNKNOWN_RANGE_M)
            if not altitude_m < pose.position_m[2]:
                return None
            points_m = pose.intersect_level_ground(rays, altitude_m, 15)
        return next((point_m for point_m in points_m if np.isfinite(point_m).all()), None)

    def _finish_result(self, result: MatchResult, start_s: float) -> MatchResult:
        """Add the stamp and timings, and list the matched view among the retrieved ones."""
        stage_ms = self.stage_ms.copy()
        self.stage_ms.clear()
        stage_ms["verify"] = 1000 * (time.perf_counter() - start_s) - sum(stage_ms.values())
        retrieved = result.retrieved
        match = result.pose_candidates[0].match if result.pose_candidates else None
        if match and not result.reason and all(match.view != each.view for each in retrieved):
            similarity = retrieved[-1].similarity if retrieved else 0.0
            retrieved = retrieved[: self._top_k - 1]
            retrieved += self._make_candidates([(match.view, similarity)])
        return replace(result, stamp_ns=self.frame.stamp_ns, retrieved=retrieved, stage_ms=stage_ms)

    def _make_candidates(self, entries: Sequence[tuple[int, float]]) -> tuple[Candidate, ...]:
        views, candidates = self._map.views, []
        for view, similarity in entries:
            east_m, north_m, altitude_m = views.position_m[view].tolist()
            heading_deg = float(views.grid_heading_deg[view])
            known_deg = None if math.isnan(heading_deg) else heading_deg
            candidates.append(Candidate(view, similarity, east_m, north_m, altitude_m, known_deg))
        return tuple(candidates)


def merge_results(results: Sequence[MatchResult]) -> MatchResult:
    """Combine the searches of one frame. A location keeps its highest likelihood ratio."""
    if len(results) == 1:
        return results[0]
    candidates: list[PoseCandidate] = []
    found = [candidate for result in results for candidate in result.pose_candidates]
    for candidate in sorted(found, key=lambda each: (-each.log_likelihood_ratio, -each.score)):
        if not any(_is_same_position(candidate, other) for other in candidates):
            candidates.append(candidate)
    reasons, accepted_count = [r.reason for r in results], sum(c.is_accepted for c in candidates)
    reason = None if None in reasons else reasons[0]
    if accepted_count > 1 or Reason.AMBIGUOUS in reasons:
        reason = Reason.AMBIGUOUS
        candidates = [replace(candidate, is_aliased=True) for candidate in candidates]
    strongest = max(results, key=lambda result: result.agreement)
    stages = dict.fromkeys(name for result in results for name in result.stage_ms)
    return replace(
        results[0],
        pose_candidates=tuple(candidates[:MAX_CANDIDATES]),
        retrieved=max((result.retrieved for result in results), key=len),
        reason=reason,
        note=max(result.note for result in results),
        agreement=strongest.agreement,
        searched_view_count=strongest.searched_view_count,
        stage_ms={name: sum(r.stage_ms.get(name, 0) for r in results) for name in stages},
    )


def estimate_detection_probability(site: Map, frame: Frame, ground_point_m: Array) -> float:
    quality = 0.0
    if site.ortho:
        quality = site.ortho.get_texture(ground_point_m)
        # From below a quarter of the finest tile's side, a frame shows too little to match.
        if frame.height_m is not None:
            ratio = frame.height_m / (TILE_PX * site.ortho.levels_m[site.manifest.first_view_level])
            quality *= float(np.interp(ratio, (0.25, 0.75), (0, 1)))
    for view in site.photos.find_nearest_views(ground_point_m, 1):
        distance_m = math.dist(site.views.footprint_centre_m[view], ground_point_m[:2])
        quality = max(quality, 1 - distance_m / float(site.views.footprint_side_m[view]))
    return MAX_DETECTION_PROBABILITY * quality


def _is_conclusive(result: MatchResult) -> bool:
    if result.reason:
        return result.reason is Reason.AMBIGUOUS
    return result.pose_candidates[0].R_map_from_camera is not None


def _is_same_position(first: PoseCandidate, second: PoseCandidate) -> bool:
    sigma_m = math.hypot(first.sigma_m, second.sigma_m)
    if first.submap_id != second.submap_id:
        sigma_m = math.hypot(sigma_m, first.map_sigma_m, second.map_sigma_m)
    return math.dist(first.position_m[:2], second.position_m[:2]) < SAME_POSITION_SIGMAS * sigma_m
