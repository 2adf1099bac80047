"""Searches of a region, as the navigator runs them."""

from dataclasses import replace

import numpy as np
import pytest

from agcosplace_ros.core.records import Reason
from agcosplace_ros.localize.candidates import SearchRegion

OFFSET_M = np.array([23, -17])


@pytest.fixture
def frame(localizer, scene):
    return localizer.preprocess(scene.render_frame(OFFSET_M, heading_deg=70, roll_deg=8)[0])


@pytest.fixture
def reference(localizer, frame, scene):
    """The candidate of a global search."""
    candidate = localizer.match_frame(frame).pose_candidates[0]
    assert candidate.position_m[:2] == pytest.approx(scene.centre_m + OFFSET_M, abs=3)
    return candidate


def test_a_region_finds_the_pose_only_if_it_holds_it(localizer, frame, reference):
    position_m, rotation = reference.position_m, reference.R_map_from_camera
    for region in (
        SearchRegion(position_m + (2, -2, 1), 2, rotation),
        SearchRegion(position_m + (40, 0, 0), 25, rotation),
        SearchRegion(position_m + (0, 40, 500), 25),
    ):
        match = localizer.match_frame(frame, [region])
        (candidate,) = [each for each in match.pose_candidates if each.is_accepted]
        assert match.reason is None
        assert candidate.position_m == pytest.approx(position_m, abs=2)
        assert candidate.match.view in [each.view for each in match.retrieved]
        assert match.detection_probability > 0
    for region in (
        SearchRegion(position_m + (70, 0, 0), 2, rotation),
        SearchRegion(position_m + (70, 0, 0), 5),
        SearchRegion(position_m + (5000, 0, 0), 5),
    ):
        match = localizer.match_frame(frame, [region])
        assert (match.reason, match.pose_candidates) == (Reason.NO_MATCH, ())
    assert match.detection_probability == 0


def test_a_predicted_pose_needs_no_retrieval_and_merges_with_other_searches(
    localizer, frame, reference
):
    near = SearchRegion(reference.position_m, 1, reference.R_map_from_camera)
    assert "describe" not in localizer.match_frame(replace(frame), [near]).stage_ms
    far = replace(near, position_m=near.position_m + (80, 0, 0))
    match = localizer.match_frame(frame, [far, near], search_globally=True)
    assert match.reason is None
    assert sum(candidate.is_accepted for candidate in match.pose_candidates) == 1


def test_a_stated_attitude_or_height_does_not_enter_a_candidate(localizer, frame, reference):
    down = -reference.R_map_from_camera[2] + (0.03, 0, 0)
    stated = localizer.preprocess(replace(frame, down_in_camera=down, height_m=70))
    candidate = localizer.match_frame(stated).pose_candidates[0]
    assert candidate.position_m == pytest.approx(reference.position_m, abs=1)
    assert candidate.sigma_m == pytest.approx(reference.sigma_m, rel=0.3)


def test_a_blank_frame_is_no_evidence_against_a_location(localizer, frame, reference):
    blank = replace(frame, image=np.full_like(frame.image, 200))
    assert localizer.estimate_detection_probability(frame, reference.ground_point_m) > 0.1
    assert localizer.estimate_detection_probability(blank, reference.ground_point_m) == 0
