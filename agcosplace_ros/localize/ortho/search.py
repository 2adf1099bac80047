"""Search order and acceptance of orthophoto alignments."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import Reason
from agcosplace_ros.inference.metadata import MatchThresholds
from agcosplace_ros.localize.candidates import (
    ACCEPTANCE_LOG_LIKELIHOOD_RATIO,
    TRUE_DENSITY_NATS,
    MatchResult,
    PoseCandidate,
    SearchRegion,
)
from agcosplace_ros.localize.ortho.frame_views import FrameViews, make_camera_from_nadir
from agcosplace_ros.localize.ortho.matcher import Alignment, OrthoMatcher
from agcosplace_ros.localize.ortho.periodicity import find_periods
from agcosplace_ros.localize.ortho.proposals import Proposal, propose_poses
from agcosplace_ros.localize.ortho.stages import (
    generate_proposals,
    propose_look_alikes,
    select_distinct_tiles,
)
from agcosplace_ros.localize.pose import Pose
from agcosplace_ros.localize.retrieval import Retriever
from agcosplace_ros.maps.store import Map

# Assumed limits on the work for one frame; they affect recall and time, not acceptance.
MAX_REFINEMENTS = 4
MAX_ALTERNATIVES = 3
MAX_FINAL_PROPOSALS = 2
MAX_PERIODS = 2
MIRROR_TILE_COUNT = 3
MIRROR_PROPOSAL_RATIO = 0.8
# Assumed: how near to the best an alternative must be to be evaluated, and to be ambiguous.
ALTERNATIVE_PROPOSAL_RATIO = 0.6
ALTERNATIVE_SCORE_RATIO = 0.7
SAME_LOCATION_PX = 18
"""About the margin of a rendering, within which two proposals converge."""
SAME_PERIOD_PX = 5
"""Just above the inlier threshold, so that short periods stay distinct."""
SAME_CAMERA_RANGES = 0.15
"""In radians and heights: two poses this near converge to one alignment."""
CONVERGED_PX = 6.0
"""Under one cell."""
PROPOSAL_SIGMA_RANGES = 0.12
"""The error of a proposal's position, as a fraction of its height."""
PERIODIC_CORRELATION = 0.6
"""Assumed: where no shifted pose was aligned, this much self-similarity counts as aliasing."""
SUFFICIENT_SCORE_RATIO = 0.8
"""Of `confident_score`; a match this good ends the search, though it is still verified."""
ZOOM_SCORE_RATIO = 1.25
"""Of `retry_score`; a weaker match could not be accepted, so it is not verified."""
UNVERIFIED_SCORE_RATIO = 0.7
"""What verification at a higher zoom typically leaves of a wrong location's score."""
MIRROR_NOTE = "the image matches the map better when flipped; turn off the camera's mirroring"


class OrthoSearch:
    """One frame's search, in the whole map or in `region`."""

    def __init__(
        self,
        site: Map,
        views: FrameViews,
        thresholds: MatchThresholds,
        region: SearchRegion | None = None,
    ) -> None:
        self._map, self._views, self._thresholds, self._region = site, views, thresholds, region
        self._matcher = OrthoMatcher(site, views)
        self._alignments: list[Alignment] = []
        """Best first."""
        self._periodic: list[Alignment] = []
        """Alignments one period away from another."""
        self._evaluated: list[Pose] = []
        self._best_fraction = 0.0
        self._sufficient_score = SUFFICIENT_SCORE_RATIO * thresholds.confident_score

    def match_pose(self, pose: Pose) -> MatchResult:
        """Align at a predicted `pose` alone."""
        self._evaluate_pose(pose)
        return self._make_result(self._score, 1)

    def search_tiles(
        self, retriever: Retriever, stated_down: Array | None, view_count: int
    ) -> MatchResult:
        """Search until a match is sufficient, or else through every stage."""
        pending: list[Proposal] = []
        for proposals in generate_proposals(self._map, self._views, retriever, stated_down):
            pending += proposals
            self._evaluate_proposals(proposals, 1)
            if self._is_sufficient:
                pending += propose_look_alikes(self._map, self._views, retriever, pending)
                break
        self._best_fraction = max((proposal.fraction for proposal in pending), default=0.0)
        limit = ALTERNATIVE_PROPOSAL_RATIO * self._best_fraction
        count = MAX_ALTERNATIVES if self._is_sufficient else MAX_FINAL_PROPOSALS
        self._evaluate_proposals([p for p in pending if p.fraction >= limit], count)
        score = self._verify_score()
        is_plausible = self._compute_log_ratio(score, view_count) > 0
        if is_plausible and (mirror_score := self._score_mirrored(retriever)) > self._score:
            result = MatchResult(
                reason=Reason.NO_MATCH, agreement=score, searched_view_count=view_count
            )
            if mirror_score < self._thresholds.confident_score:
                return result
            return replace(result, reason=Reason.AMBIGUOUS, note=MIRROR_NOTE)
        return self._make_result(score, view_count)

    @property
    def _score(self) -> float:
        return self._alignments[0].score if self._alignments else 0.0

    @property
    def _is_sufficient(self) -> bool:
        return self._score >= self._sufficient_score

    def _compute_log_ratio(self, score: float, view_count: int) -> float:
        return self._thresholds.compute_log_odds(score, view_count) - TRUE_DENSITY_NATS

    def _verify_score(self) -> float:
        """Combine a weak score with that of a zoomed copy: look-alikes share no fine detail."""
        if self._score >= self._thresholds.confident_score:
            return self._score
        if self._score < ZOOM_SCORE_RATIO * self._thresholds.retry_score:
            return UNVERIFIED_SCORE_RATIO * self._score
        zoomed = self._matcher.align_view(self._views.zoomed, [self._alignments[0].pose])[0]
        return math.sqrt(self._score * zoomed.score) if zoomed else 0.0

    def _evaluate_proposals(self, proposals: Sequence[Proposal], count: int) -> None:
        """Evaluate the best `count` proposals that are new and inside the region."""
        for proposal in sorted(proposals, key=lambda each: -each.fraction):
            if count == 0:
                return
            if self._is_settled(proposal):
                continue
            pose = proposal.estimate_pose(self._map, self._views.lens)
            height_m = (
                pose.position_m[2] - self._map.terrain.sample_altitudes_m(proposal.points_m[:1])[0]
            )
            if self._region and not self._region.contains_position(
                pose.position_m, PROPOSAL_SIGMA_RANGES * height_m
            ):
                continue
            if not any(_is_same_camera(pose, other, height_m) for other in self._evaluated):
                self._evaluate_pose(pose)
                count -= 1

    def _is_settled(self, proposal: Proposal) -> bool:
        """Return whether the proposal's location has been aligned well, or twice. After one weak
        alignment, another tilt there may do better."""
        points_m = proposal.points_m[proposal.inliers]
        points_m = np.column_stack([points_m, self._map.terrain.sample_altitudes_m(points_m)])
        rays = proposal.view.cell_rays[proposal.cells[proposal.inliers]]
        limit = SAME_LOCATION_PX * self._views.original.ray_step
        scores = [
            each.score
            for each in self._alignments
            if np.mean(np.linalg.norm(each.pose.project_points(points_m) - rays, axis=1) < limit)
            > 0.5
        ]
        return len(scores) > 1 or any(score >= self._sufficient_score for score in scores)

    def _evaluate_pose(self, pose: Pose) -> None:
        """Align until convergence."""
        self._evaluated.append(pose)
        view = self._views.original
        best = self._matcher.align_view(view, [pose])[0]
        for _ in range(MAX_REFINEMENTS):
            if not best or best.score < self._thresholds.retry_score:
                break
            if best.moved_px < CONVERGED_PX:
                break
            refined = self._matcher.align_view(view, [best.pose])[0]
            if refined is None or refined.score < 0.95 * best.score:
                break
            best, previous = refined, best
            if best.score < 1.05 * previous.score:
                break
        if best:
            self._evaluated.append(best.pose)
            self._alignments = sorted([*self._alignments, best], key=lambda each: -each.score)

    def _score_mirrored(self, retriever: Retriever) -> float:
        """Streets and roofs are symmetric enough for a mirrored image to match, a little off."""
        if self._score >= self._thresholds.mirror_check_score:
            return 0.0
        site, views, best = self._map, self._views.mirrored, self._alignments[0]
        found = retriever.search_image(views.image, 4 * MIRROR_TILE_COUNT)
        tiles = select_distinct_tiles(site, found, MIRROR_TILE_COUNT)
        tiles += self._find_nearest_tile(best.solution.ground_point_m, best.range_m)
        down = -best.pose.R_map_from_camera[2] * (-1, 1, 1)
        proposals = propose_poses(site, views.original, tiles, [make_camera_from_nadir(down)])
        limit = MIRROR_PROPOSAL_RATIO * self._best_fraction
        mirror = OrthoSearch(site, views, self._thresholds)
        mirror._evaluate_proposals([p for p in proposals if p.fraction > limit], 2)
        return mirror._score

    def _evaluate_periods(self) -> bool:
        """Align one period each way from the best, and return whether the ground is periodic."""
        best = self._alignments[0]
        periods = find_periods(self._map, best.solution.ground_point_m, best.range_m)
        shifts_m = [
            sign * np.append(shift_m, 0) for shift_m, _ in periods[:MAX_PERIODS] for sign in (1, -1)
        ]
        poses = [
            replace(best.pose, position_m=best.pose.position_m + shift_m)
            for shift_m in shifts_m
            if not self._region or np.linalg.norm(shift_m) < 2 * self._region.radius_m
        ]
        self._periodic = list(filter(None, self._matcher.align_view(self._views.original, poses)))
        if self._periodic:
            return False
        return any(correlation > PERIODIC_CORRELATION for _, correlation in periods)

    def _make_result(self, score: float, view_count: int) -> MatchResult:
        """`score` replaces that of the best alignment, and the others are scaled with it."""
        result = MatchResult(
            reason=Reason.NO_MATCH, agreement=score, searched_view_count=view_count
        )
        if not self._alignments or self._compute_log_ratio(score, view_count) <= 0:
            return result
        is_periodic, scale = self._evaluate_periods(), score / self._score
        candidates: list[PoseCandidate] = []
        for alignment, repeats in self._group_alignments():
            log_ratio = self._compute_log_ratio(scale * alignment.score, view_count)
            if log_ratio > 0 or alignment.score > ALTERNATIVE_SCORE_RATIO * self._score:
                candidate = self._make_candidate(alignment, repeats, scale, log_ratio)
                if candidate is None and not candidates:
                    is_strong = log_ratio >= ACCEPTANCE_LOG_LIKELIHOOD_RATIO
                    return replace(result, reason=Reason.WEAK_GEOMETRY) if is_strong else result
                candidates += filter(None, [candidate])
        if region := self._region:
            candidates = [
                c for c in candidates if region.contains_position(c.position_m, c.sigma_m)
            ]
        if not candidates:
            return result
        limit = ALTERNATIVE_SCORE_RATIO * candidates[0].score
        is_ambiguous = len(candidates) > 1 and candidates[1].score > limit
        if is_ambiguous or is_periodic:
            candidates = [replace(candidate, is_aliased=True) for candidate in candidates]
        if candidates[0].is_accepted:
            result = replace(result, reason=Reason.AMBIGUOUS if is_ambiguous else None)
        return replace(result, pose_candidates=tuple(candidates))

    def _group_alignments(self) -> list[tuple[Alignment, list[Alignment]]]:
        """Return the best alignment of each location, best first, with the others there."""
        groups: list[tuple[Alignment, list[Alignment]]] = []
        ray_step = self._views.original.ray_step
        for alignment in sorted(self._alignments + self._periodic, key=lambda each: -each.score):
            for leader, repeats in groups:
                is_periodic = any(each is p for each in (leader, alignment) for p in self._periodic)
                limit_px = SAME_PERIOD_PX if is_periodic else SAME_LOCATION_PX
                if leader.compute_displacement(alignment.pose) < limit_px * ray_step:
                    repeats.append(alignment)
                    break
            else:
                groups.append((alignment, []))
        return groups

    def _make_candidate(
        self, alignment: Alignment, repeats: Sequence[Alignment], scale: float, log_ratio: float
    ) -> PoseCandidate | None:
        candidate = self._matcher.make_candidate(alignment, scale * alignment.score, log_ratio)
        if candidate is None:
            return None
        covariance = candidate.covariance
        # The same ground may fit another tilt nearly as well, from another position.
        competing = [
            each for each in repeats if each.score > ALTERNATIVE_SCORE_RATIO * alignment.score
        ]
        for other in competing:
            difference = alignment.pose.compute_error_to(other.pose)
            covariance = covariance + np.outer(difference, difference) / (4 * len(competing))
        tiles = self._find_nearest_tile(candidate.ground_point_m, alignment.range_m)
        match = self._matcher.make_match(candidate, tiles[0]) if tiles else None
        return replace(candidate, covariance=covariance, match=match)

    def _find_nearest_tile(self, point_m: Array, side_m: float) -> list[int]:
        """Return a list of at most one tile, near `point_m` and with a side near `side_m`."""
        views, tiles = self._map.views, self._map.ortho.find_views_within(point_m, side_m)
        distances_m = np.linalg.norm(views.footprint_centre_m[tiles] - point_m[:2], axis=1)
        costs = distances_m / side_m + np.abs(np.log(views.footprint_side_m[tiles] / side_m))
        return tiles[np.argsort(costs)[:1]].tolist()


def _is_same_camera(first: Pose, second: Pose, height_m: float) -> bool:
    error = first.compute_error_to(second)
    return max(math.hypot(*error[:3]), math.hypot(*error[3:]) / height_m) < SAME_CAMERA_RANGES
