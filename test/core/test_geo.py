import math

import numpy as np
import pytest
from rasterio.warp import transform

from agcosplace_ros.core import geo


def sample_positions(count=60):
    return np.random.default_rng(0).uniform((-79, -180), (83, 180), (count, 2)).tolist()


def test_utm_agrees_with_proj_and_round_trips_past_the_zones_border():
    for latitude, longitude in sample_positions():
        zone = geo.Zone.from_latlon(latitude, longitude + 1)
        east_m, north_m = zone.to_utm(latitude, longitude)
        expected = transform("EPSG:4326", f"EPSG:{zone.epsg}", [longitude], [latitude])
        assert (east_m, north_m) == pytest.approx(np.ravel(expected), abs=0.05)
        assert geo.compute_distance_m((latitude, longitude), zone.to_latlon(east_m, north_m)) < 0.1


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((47, 11.9999), (47, 12.0001)),
        ((0.0001, 30), (-0.0001, 30)),
        ((51.5, -0.0001), (51.5, 0.0001)),
        ((-17, 179.9999), (-17, -179.9999)),
        ((60, 2.9999), (60, 3.0001)),
    ],
    ids=["zone border", "equator", "Greenwich", "date line", "Norway's wide zone"],
)
def test_coordinates_are_continuous_across_boundaries(a, b):
    for zone in geo.Zone.from_latlon(*a), geo.Zone.from_latlon(*b):
        distance_m = math.dist(zone.to_utm(*a), zone.to_utm(*b))
        assert distance_m == pytest.approx(geo.compute_distance_m(a, b), rel=0.01)
        assert distance_m < 25
        for position in a, b:
            assert zone.to_latlon(*zone.to_utm(*position)) == pytest.approx(position, abs=1e-6)
        assert zone.compute_convergence_deg(*a) == pytest.approx(
            zone.compute_convergence_deg(*b), abs=0.001
        )


def test_zones_south_and_west():
    assert (str(zone := geo.Zone.from_latlon(-33.4, -70.6)), zone.epsg) == ("19S", 32719)
    assert geo.Zone.from_latlon(0, 180) == geo.Zone.from_latlon(0, -180) == geo.Zone(1, True)


def test_convergence_turns_the_grid_bearing_of_true_north_into_zero():
    for latitude, longitude in sample_positions():
        zone = geo.Zone.from_latlon(latitude, longitude)
        origin, north = (zone.to_utm(latitude + step, longitude) for step in (0, 1e-4))
        true_deg = geo.compute_heading_deg(
            np.subtract(north, origin)
        ) + zone.compute_convergence_deg(latitude, longitude)
        assert math.remainder(true_deg, 360) == pytest.approx(0, abs=0.01)


def test_aviation_angles():
    nose, left, _ = geo.make_enu_from_body(90, 0, 0).T
    assert (*nose, *left) == pytest.approx((1, 0, 0, 0, 1, 0))
    assert geo.make_enu_from_body(0, 30, 0)[:, 0] == pytest.approx((0, 0.75**0.5, 0.5))
    assert geo.make_enu_from_body(0, 0, 30)[:, 1] == pytest.approx((-(0.75**0.5), 0, 0.5))


def test_the_default_camera_looks_down_with_its_top_forward():
    assert (
        pytest.approx(np.array([[0, -1, 0], [-1, 0, 0], [0, 0, -1]]))
        == geo.make_body_from_camera().T
    )
    assert geo.make_body_from_camera(90, 0, 0)[:, 2] == pytest.approx((0, -1, 0))


def test_a_cameras_heading_holds_from_level_to_straight_down():
    for heading_deg, pitch_deg in np.random.default_rng(0).uniform((1, -100), (359, 20), (50, 2)):
        attitude = geo.make_enu_from_camera(heading_deg, pitch_deg, 0)
        assert attitude @ attitude.T == pytest.approx(np.eye(3))
        assert np.linalg.det(attitude) == pytest.approx(1)
        assert geo.compute_camera_heading_deg(attitude) == pytest.approx(heading_deg)
