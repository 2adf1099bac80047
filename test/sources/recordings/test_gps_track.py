import math

import pytest
from sample_files import compute_error_m, offset_position

from agcosplace_ros.core.records import Geotag
from agcosplace_ros.sources.recordings.gps_track import GpsTrack

SECOND_NS = 10**9


def make_track(*samples):
    return GpsTrack((round(at_s * SECOND_NS), Geotag(*position)) for at_s, position in samples)


def test_interpolates_but_not_across_gaps_or_past_the_ends():
    gps = make_track((1, offset_position(0)), (2, offset_position(10)), (9, offset_position(80)))
    assert compute_error_m(gps.interpolate_geotag(SECOND_NS * 5 // 4), offset_position(2.5)) < 0.001
    assert compute_error_m(gps.interpolate_geotag(9 * SECOND_NS), offset_position(80)) == 0
    assert [gps.interpolate_geotag(at_s * SECOND_NS) for at_s in (0, 5, 10)] == [None] * 3
    assert GpsTrack().interpolate_geotag(0) is None


def test_samples_without_a_fix_are_ignored():
    gps = make_track(
        (1, offset_position(0)), (1.5, (0, 0)), (1.6, (math.nan, 1)), (2, offset_position(10))
    )
    assert compute_error_m(gps.interpolate_geotag(SECOND_NS * 3 // 2), offset_position(5)) < 0.001


def test_across_the_date_line():
    gps = make_track((1, (10, 179.9999)), (2, (10, -179.9997)))
    assert gps.interpolate_geotag(SECOND_NS * 3 // 2).longitude == pytest.approx(-179.9999)


def test_a_loop_has_a_truth_but_a_restarted_clock_has_none():
    loop = [(at_s, offset_position(10 * at_s)) for at_s in range(5)]
    assert (
        compute_error_m(
            make_track(*loop, *loop).interpolate_geotag(SECOND_NS // 2), offset_position(5)
        )
        < 0.001
    )
    elsewhere = [(at_s, offset_position(0, 500)) for at_s in range(5)]
    assert make_track(*loop, *elsewhere).interpolate_geotag(SECOND_NS // 2) is None
