import math
from dataclasses import replace

import cv2
import numpy as np
import pytest
import rasterio
from rasterio import warp

from agcosplace_ros.cli.main import main
from agcosplace_ros.core import geo
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.simulate.camera import HAZE_RGB, SimulatedCamera
from agcosplace_ros.simulate.flight import Flight
from agcosplace_ros.simulate.landscape import write_landscape
from agcosplace_ros.simulate.options import FlightOptions
from agcosplace_ros.sources.photos.reader import read_frame, read_geotag
from agcosplace_ros.sources.recordings.recording import open_recording

SMALL = FlightOptions(duration_s=2, rate_hz=5, width_px=160, height_px=96)
SMALL_FLAGS = ["--duration-s", "2", "--rate-hz", "5", "--width-px", "160", "--height-px", "96"]
PINHOLE = Lens.from_focal_length(400, 300, 330)


def write_raster(path, pixels, crs, transform, **options):
    height, width = pixels.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, 1, crs, transform, "uint8", **options
    ) as f:
        f.write(pixels, 1)
    return path


@pytest.mark.parametrize(
    "lens",
    [
        PINHOLE,
        replace(PINHOLE, distortion=(-0.2, 0.05, 0.002, -0.001, 0)),
        replace(PINHOLE, distortion=(0.02, -0.01, 0, 0), fisheye=True),
    ],
)
@pytest.mark.parametrize("position", [(60.0, 11.9), (-33.0, -71.9)])
def test_a_marker_is_drawn_where_an_independent_projection_puts_it(tmp_path, lens, position):
    """The truth comes from PROJ's own local frame, in which north is true north."""
    (x,), (y,) = warp.transform("EPSG:4326", "EPSG:3857", [position[1]], [position[0]])
    squares = ((np.indices((801, 801)) - 400) ** 2).sum(axis=0)
    transform = rasterio.Affine(0.25, 0, x - 100.125, 0, -0.25, y + 100.125)
    marker = (255 * np.exp(-squares / 32)).astype(np.uint8)
    camera = SimulatedCamera(write_raster(tmp_path / "a.tif", marker, "EPSG:3857", transform), lens)
    rng = np.random.default_rng(0)
    for _ in range(5):
        east_m, north_m = camera.zone.to_utm(*position) + rng.uniform(-14, 14, 2)
        attitude = geo.make_enu_from_camera(rng.uniform(0, 360), rng.uniform(-90, -85), 3)
        image = camera.render_image(east_m, north_m, 90, attitude)[..., 0].astype(float)
        local = "+proj=aeqd +lat_0={} +lon_0={} +datum=WGS84"
        local = local.format(*camera.zone.to_latlon(east_m, north_m))
        (east,), (north,) = warp.transform("EPSG:4326", local, [position[1]], [position[0]])
        ray = attitude.T @ (east, north, -90)
        moments = cv2.moments(image)
        drawn = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
        assert drawn == pytest.approx(lens.project_rays(ray[None, :2] / ray[2])[0], abs=0.15)


def test_fine_stripes_blend_and_the_sky_is_haze(tmp_path):
    stripes = np.tile(np.uint8([20, 220]), (1200, 600))
    transform = rasterio.Affine(0.1, 0, 500_000, 0, -0.1, 5_000_000)
    camera = SimulatedCamera(
        write_raster(tmp_path / "a.tif", stripes, "EPSG:32632", transform),
        Lens.from_focal_length(80, 60, 90),
    )
    assert (
        camera.render_image(500_060, 4_999_940, 70, geo.make_enu_from_camera(20, -90, 0)).std() < 12
    )
    level = camera.render_image(500_060, 4_999_900, 10, geo.make_enu_from_camera(0, -10, 0))
    assert (level[0] == HAZE_RGB).all()
    assert level[-1].mean() == pytest.approx(120, abs=10)


def test_the_landscape_follows_its_seed(tmp_path):
    def generate_pixels(name, seed):
        with rasterio.open(write_landscape(tmp_path / name, size_m=80, seed=seed)) as file:
            return file.read()

    assert np.array_equal(generate_pixels("a.tif", 1), generate_pixels("b.tif", 1))
    assert not np.array_equal(generate_pixels("c.tif", 2), generate_pixels("d.tif", 1))


def test_survey_tags_match_the_true_poses(written_survey):
    assert len(written_survey.truth) == 20
    for path, truth in written_survey.truth.items():
        tag = read_geotag(path)
        assert (
            geo.compute_distance_m((tag.latitude, tag.longitude), (truth.latitude, truth.longitude))
            < 2
        )
        assert tag.height_agl_m == pytest.approx(truth.height_agl_m, abs=0.01)
        assert tag.R_enu_from_camera == pytest.approx(truth.R_enu_from_camera, abs=1e-3)
    assert read_frame(path).lens.fx_px == pytest.approx(written_survey.lens.fx_px, rel=0.005)


@pytest.mark.parametrize("seed", range(3))
def test_velocity_heading_and_bank_agree_with_the_path(landscape, seed):
    flight = Flight(landscape, replace(SMALL, duration_s=61, seed=seed))
    banks = []
    for time_s in np.arange(0.1, 60, 0.7):
        before, now, after = (flight.compute_pose(time_s + step) for step in (-0.1, 0, 0.1))
        moved = geo.compute_offset_m(
            (before.latitude, before.longitude), (after.latitude, after.longitude)
        )
        moved = np.array([*moved, after.height_agl_m - before.height_agl_m])
        assert moved / 0.2 == pytest.approx(now.velocity_enu_m_s, abs=0.06)
        assert now.heading_deg == pytest.approx(geo.compute_heading_deg(now.velocity_enu_m_s))
        turn = math.radians(math.remainder(after.heading_deg - before.heading_deg, 360)) / 0.2
        assert now.roll_deg == pytest.approx(math.degrees(math.atan(12 * turn / 9.81)), abs=1.7)
        banks.append(abs(now.roll_deg))
    assert min(banks) < 2 and max(banks) > 10


@pytest.mark.parametrize("seed", range(3))
def test_the_view_stays_over_valid_imagery(tmp_path, seed):
    ground = np.full((300, 300), 150, np.uint8)
    ground[:170, 130:] = 0
    transform = rasterio.Affine(3, 0, 500_000, 0, -3, 5_000_000)
    path = write_raster(tmp_path / "ell.tif", ground, "EPSG:32632", transform, nodata=0)
    options = replace(SMALL, duration_s=400, rate_hz=0.5, seed=seed)
    assert min((frame.image > 50).mean() for frame, _ in Flight(path, options)) > 0.97


def test_blind_intervals_jumps_and_sensor_noise(landscape):
    options = replace(SMALL, duration_s=60, rate_hz=2, attitude_noise_deg=2, height_noise_m=3)
    flight_frames = list(Flight(landscape, options, blind_s=[(1, 2)], jump_at_s=5))
    assert [i for i, (frame, _) in enumerate(flight_frames) if frame.image[..., 0].std() < 5] == [
        2,
        3,
    ]
    steps_m = np.linalg.norm(
        np.diff([(p.east_m, p.north_m) for _, p in flight_frames], axis=0), axis=1
    )
    assert steps_m[9] > 100
    assert np.delete(steps_m, 9) == pytest.approx(6, abs=0.05)
    assert np.std([f.height_m - p.height_agl_m for f, p in flight_frames]) == pytest.approx(
        3, rel=0.3
    )
    tilts = [math.acos(-f.down_in_camera @ p.R_enu_from_camera[2]) for f, p in flight_frames]
    assert 1.5 < math.degrees(np.mean(tilts)) < 3.5


def test_too_small_a_raster_is_named(landscape):
    with pytest.raises(InputError, match=r"landscape\.tif.*Fly lower"):
        Flight(landscape, replace(SMALL, height_m=400))


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("mcap", ["--encoding", "png"]),
        ("sqlite", ["--storage", "sqlite3", "--encoding", "rgb8"]),
        ("ros1.bag", ["--encoding", "png"]),
    ],
)
def test_a_bag_reads_back_as_the_flight(landscape, tmp_path, name, flags):
    flags = [*flags, *SMALL_FLAGS, "--attitude-noise-deg", "3", "--imu-rate-hz", "0"]
    assert main(["simulate", str(landscape), "-o", str(tmp_path / name), *flags]) == 0
    flight = Flight(landscape, replace(SMALL, attitude_noise_deg=3))
    with open_recording(tmp_path / name) as recording:
        for recorded, (frame, pose) in zip(recording, flight, strict=True):
            assert np.array_equal(recorded.frame.image, frame.image)
            assert recorded.frame.lens.matrix == pytest.approx(frame.lens.matrix)
            assert recorded.frame.down_in_camera == pytest.approx(frame.down_in_camera)
            assert recorded.frame.height_m == pytest.approx(frame.height_m)
            gps = recording.gps.interpolate_geotag(pose.stamp_ns)
            assert (gps.latitude, gps.longitude) == (pose.latitude, pose.longitude)


def test_only_a_bag_is_overwritten_and_only_when_asked(landscape, tmp_path, capsys):
    command = ["simulate", str(landscape), "-o", str(tmp_path / "bag"), *SMALL_FLAGS]
    assert [main(command), main(command), main([*command, "--overwrite"])] == [0, 1, 0]
    assert "--overwrite" in capsys.readouterr().err
    (tmp_path / "bag" / "notes.txt").write_text("mine")
    assert main([*command, "--overwrite"]) == 1
    assert (tmp_path / "bag" / "notes.txt").read_text() == "mine"
    assert [path.name for path in tmp_path.iterdir()] == ["bag"]


@pytest.mark.parametrize("flags", [["--blind", "1.5", "1"], ["--jump-at-s", "9"], ["--noise", "x"]])
def test_bad_flags_are_named(landscape, tmp_path, capsys, flags):
    assert (
        main(["simulate", str(landscape), "-o", str(tmp_path / "bag"), *SMALL_FLAGS, *flags]) == 1
    )
    assert flags[0].lstrip("-") in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
