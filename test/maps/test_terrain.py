import numpy as np
import pytest

from agcosplace_ros.maps.terrain import GridTerrain, Terrain

WEST_M, NORTH_M, PIXEL_M = 500_000.0, 5_000_000.0, 4.0
CENTRE_M = np.array([WEST_M + 4000, NORTH_M - 4000])


def compute_hills_m(east_m, north_m):
    return 600 + 40 * np.sin((east_m - WEST_M) / 130) + 25 * np.cos((north_m - NORTH_M) / 90)


def make_terrain(compute_altitudes_m):
    offsets_m = (np.arange(2000) + 0.5) * PIXEL_M
    altitudes_m = compute_altitudes_m(*np.meshgrid(WEST_M + offsets_m, NORTH_M - offsets_m))
    return GridTerrain.from_array(altitudes_m, WEST_M, NORTH_M, PIXEL_M)


@pytest.fixture(scope="module")
def hills():
    return make_terrain(compute_hills_m)


def test_flat_terrain_rejects_rays_that_graze_rise_or_start_underground():
    directions = np.array([[1, 0, -1], [0, 2, -4], [1, 0, -0.01], [0, 0, 1], [np.nan] * 3])
    points_m = Terrain(10).intersect_rays(np.array([0, 0, 110.0]), directions)
    assert points_m[:2] == pytest.approx(np.array([[100, 0, 10], [0, 50, 10]]))
    assert np.isnan(points_m[2:]).all()
    assert np.isnan(Terrain(10).intersect_rays(np.zeros(3), directions)).all()


def test_altitudes_are_interpolated_however_many_and_widely_spread(hills):
    points_m = CENTRE_M + np.random.default_rng(0).uniform(-3900, 3900, (40_000, 2))
    assert np.abs(hills.sample_altitudes_m(points_m) - compute_hills_m(*points_m.T)).max() < 0.1


def test_points_outside_the_dem_are_unmapped_and_take_its_median(hills):
    points_m = CENTRE_M + [[0, 0], [9000, 0], [np.nan, 0]]
    assert hills.is_mapped(points_m).tolist() == [True, False, False]
    assert hills.sample_altitudes_m(points_m)[1:] == pytest.approx([600, np.nan], 0.01, nan_ok=True)


@pytest.mark.parametrize("seed", range(4))
def test_rays_end_on_the_ground(seed, hills):
    rng = np.random.default_rng(seed)
    position_m = CENTRE_M + rng.uniform(-500, 500, 2)
    origin_m = np.append(position_m, compute_hills_m(*position_m) + rng.uniform(30, 200))
    directions = np.column_stack([rng.uniform(-2, 2, (200, 2)), -np.ones(200)])
    points_m = hills.intersect_rays(origin_m, directions)
    assert np.abs(points_m[:, 2] - compute_hills_m(*points_m.T[:2])).max() < 0.5
    assert np.cross(points_m - origin_m, directions) == pytest.approx(0, abs=1e-6)


def test_a_ridge_hides_the_ground_behind_it():
    ridge = make_terrain(lambda east_m, _: 60.0 * (np.abs(east_m - CENTRE_M[0] - 130) < 30))
    point_m = ridge.intersect_rays(np.append(CENTRE_M, 100), np.array([[2.0, 0, -1]]))[0]
    assert point_m[0] - CENTRE_M[0] == pytest.approx(100, abs=4)
