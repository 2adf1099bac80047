"""The likelihood ratio between hypotheses, on a straight flight with exact odometry."""

from dataclasses import replace

import numpy as np

from agcosplace_ros.core.geo import make_body_from_camera
from agcosplace_ros.localize.candidates import ACCEPTANCE_LOG_LIKELIHOOD_RATIO, PoseCandidate
from agcosplace_ros.maps.terrain import Terrain
from agcosplace_ros.navigate.filter.estimator import advance_state
from agcosplace_ros.navigate.filter.ground import compute_view_centre_m
from agcosplace_ros.navigate.filter.match_update import MatchMeasurement
from agcosplace_ros.navigate.filter.state import POSITION
from agcosplace_ros.navigate.hypotheses.association import AssociationContext
from agcosplace_ros.navigate.hypotheses.evidence import weigh_outcome
from agcosplace_ros.navigate.hypotheses.hypothesis import list_rivals
from agcosplace_ros.navigate.hypotheses.search import Observation, SearchOutcome, SearchRequest
from agcosplace_ros.navigate.steps import CameraGeometry, OdometryIncrement, Step

FLAT, CAMERA = Terrain(), CameraGeometry(make_body_from_camera(), np.zeros(3), False, 1.25)
HEIGHT_M, STEP_M = 80.0, 30.0
"""The footprint is 100 m."""
TRUE, COPY = 0.0, 300.0
"""North of the flight line, in metres."""


class Sequence:
    def __init__(self):
        self.hypotheses, self._steps = (), []

    @property
    def track_north_m(self):
        return round(self.hypotheses[0].state.mean[POSITION][1], -2)

    def fly(self, step_count, *norths_m, ratio=20.0, probability=0.8):
        """Each step matches at `norths_m`. `probability` is of detecting the track's ground."""
        for _ in range(step_count):
            odometry = OdometryIncrement(np.zeros(3), np.array([STEP_M, 0, 0]))
            step = Step(len(self._steps) * 10**9, 0, CAMERA, odometry=odometry)
            self._steps.append(step)
            moved = tuple(
                replace(h, state=advance_state(h.state, step, FLAT)) for h in self.hypotheses
            )
            centres_m = tuple(compute_view_centre_m(hypothesis.state) for hypothesis in moved)
            request = SearchRequest(None, step, 0, (), centres_m, True, True)
            is_global, is_aliased = ratio >= ACCEPTANCE_LOG_LIKELIHOOD_RATIO, len(norths_m) > 1
            observations = tuple(
                Observation(self._make_match(step, north_m, ratio), is_global, is_aliased)
                for north_m in norths_m
            )
            outcome = SearchOutcome(request, None, observations, (probability,) * len(moved), True)
            context = AssociationContext(FLAT, 60, self._steps)
            self.hypotheses = weigh_outcome(moved, outcome, context).hypotheses
        return self

    def _make_match(self, step, north_m, ratio):
        point_m = np.array([STEP_M * len(self._steps), north_m, 0])
        covariance = np.diag(np.repeat([0.004, 0.4], 3) ** 2)
        position_m, rotation = point_m + (0, 0, HEIGHT_M), CAMERA.R_body_from_camera
        candidate = PoseCandidate(position_m, rotation, covariance, 5, 1500, point_m, 1, ratio)
        return MatchMeasurement(candidate, step, 0.0)


def test_confirmation_takes_about_one_further_footprint():
    sequence = Sequence().fly(3, TRUE)
    assert sequence.hypotheses[0].is_established
    assert not sequence.hypotheses[0].is_confirmed
    assert sequence.fly(1, TRUE).hypotheses[0].is_confirmed


def test_aliases_give_no_fix_until_the_ground_separates_them():
    sequence = Sequence().fly(8, COPY, TRUE)
    assert [hypothesis.is_established for hypothesis in sequence.hypotheses] == [False, False]
    assert sequence.fly(1, TRUE).hypotheses[0].is_established
    assert sequence.track_north_m == TRUE
    assert not list_rivals(sequence.hypotheses)


def test_look_alike_outside_the_map_must_persist_to_challenge_the_track():
    sequence = Sequence().fly(5, TRUE).fly(7, COPY, probability=0)
    assert (sequence.track_north_m, list_rivals(sequence.hypotheses)) == (TRUE, [])
    assert list_rivals(sequence.fly(4, COPY, probability=0).hypotheses)
    assert sequence.track_north_m == TRUE
    assert sequence.fly(7, COPY, probability=0).track_north_m == COPY


def test_missed_detections_on_textured_ground_hasten_the_change_of_track():
    assert Sequence().fly(5, COPY).fly(11, TRUE).track_north_m == TRUE


def test_misses_count_by_the_probability_of_detection():
    assert Sequence().fly(1, TRUE).fly(10, probability=0).hypotheses[0].is_established
    assert not any(each.is_established for each in Sequence().fly(1, TRUE).fly(10).hypotheses)


def test_weak_matches_accumulate_over_a_sequence():
    ratio = 0.8 * ACCEPTANCE_LOG_LIKELIHOOD_RATIO
    sequence = Sequence().fly(4, TRUE, ratio=ratio)
    assert not sequence.hypotheses[0].is_established
    assert sequence.fly(5, TRUE, ratio=ratio).hypotheses[0].is_established
