from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from agcosplace_ros import CameraSettings, InputError, Settings, calibrate
from agcosplace_ros.cli.main import main
from agcosplace_ros.core import configuration, geo
from agcosplace_ros.core.records import ImuSample
from agcosplace_ros.replay.calibration.result import compute_extrinsic_angles
from agcosplace_ros.simulate.bag_writer import create_bag
from agcosplace_ros.simulate.flight import Flight
from agcosplace_ros.simulate.options import FlightOptions
from agcosplace_ros.simulate.sensor_messages import SensorMessages
from agcosplace_ros.sources.photos.calibration import read_calibration

OPTIONS = FlightOptions(
    duration_s=40, rate_hz=1, width_px=480, height_px=360, height_change=0.3, imu_rate_hz=50
)
FOCAL_ERROR, CLOCK_LAG_NS = 1.12, 150_000_000


def write_miscalibrated_bag(path, flight):
    """The stated focal length is too long, and the camera's stamps are early."""
    with create_bag(path) as bag:
        sensors = SensorMessages(bag.get_message_class)
        for sample in flight.generate_events():
            if isinstance(sample, ImuSample):
                stamp_ns, messages = next(sensors.make_flight_messages([sample]))
            else:
                (frame, pose), stamp_ns = sample, sample[0].stamp_ns
                focal_px = frame.lens.fx_px * FOCAL_ERROR
                lens = replace(frame.lens, fx_px=focal_px, fy_px=focal_px)
                stated = replace(frame, lens=lens, stamp_ns=stamp_ns - CLOCK_LAG_NS)
                messages = {
                    topic: message
                    for source, prefix in ((frame, "/sim/gps"), (stated, "/camera"))
                    for topic, message in sensors.make_frame_messages(source, pose).items()
                    if topic.startswith(prefix)
                }
            for topic, message in messages.items():
                bag.write(topic, stamp_ns, message)
    return path


def test_a_flight_corrects_a_wrong_lens_mounting_and_clock(landscape, raster_map, tmp_path, capsys):
    flight = Flight(landscape, replace(OPTIONS, camera_pitch_deg=-75))
    bag, output = write_miscalibrated_bag(tmp_path / "bag", flight), tmp_path / "aircraft.yaml"
    arguments = ["calibrate", raster_map, bag, "-o", output, "--camera-yaw-deg", 90]
    assert main(list(map(str, arguments))) == 0
    camera = configuration.build_settings(Settings, configuration.read_settings_file(output)).camera
    true_lens = next(iter(flight))[0].lens
    lens = read_calibration(tmp_path / camera.calibration)
    assert lens.fx_px == pytest.approx(true_lens.fx_px, rel=0.01), capsys.readouterr().out
    estimated = geo.make_body_from_camera(camera.yaw_deg, camera.pitch_deg, camera.roll_deg)
    error = Rotation.from_matrix(estimated @ geo.make_body_from_camera(0, -75, 0).T)
    assert np.degrees(error.magnitude()) < 0.5
    assert camera.time_offset_s == pytest.approx(CLOCK_LAG_NS / 1e9, abs=0.01)
    assert main(list(map(str, arguments))) == 1
    assert "--overwrite" in capsys.readouterr().err


def test_a_level_survey_with_no_imu_says_what_it_cannot_determine(survey, raster_map):
    calibration = calibrate(str(raster_map), str(survey))
    assert calibration.yaw_deg is None
    assert calibration.pitch_deg == pytest.approx(-90, abs=2)
    assert "With no attitude, yaw is unknown" in calibration.format_summary()


def test_an_input_is_never_overwritten(survey, raster_map, tmp_path):
    settings = Settings(camera=CameraSettings(calibration=str(tmp_path / "a-camera.yaml")))
    with pytest.raises(InputError, match="would overwrite the input"):
        calibrate(raster_map, survey, tmp_path / "a.yaml", settings, overwrite=True)


def test_extrinsic_angles_reproduce_the_rotation():
    rng = np.random.default_rng(0)
    for angles_deg in rng.uniform((-180, -110, -180), (180, 20, 180), (200, 3)):
        rotation = geo.make_body_from_camera(*angles_deg)
        recovered = geo.make_body_from_camera(*compute_extrinsic_angles(rotation, 0))
        assert recovered == pytest.approx(rotation, abs=1e-9)


def test_an_insignificant_sideways_tilt_at_nadir_gives_no_roll():
    rotation = geo.make_axis_rotation(0, 0.1) @ geo.make_body_from_camera(30, -91, 0)
    assert compute_extrinsic_angles(rotation, 0.1) == pytest.approx((30, -91, 0), abs=0.1)
