import math
from dataclasses import replace

import numpy as np
import pytest
from rosbags.typesys import Stores, get_typestore
from sensor_msgs.msg import CameraInfo, Range, RegionOfInterest
from std_msgs.msg import Float64

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.settings import CameraSettings
from agcosplace_ros.messages.camera_info import parse_camera_info
from agcosplace_ros.messages.inputs import TelemetryBuffer

SECOND = 10**9
IMAGE = np.zeros((2, 2, 3), np.uint8)
K = [1000.0, 0, 959.5, 0, 1010, 539.5, 0, 0, 1]
PLAIN = Lens(1920, 1080, 1000, 1010, 959.5, 539.5)


def make_camera_info(**fields):
    return CameraInfo(**{"width": 1920, "height": 1080, "k": np.array(K)} | fields)


def test_an_uncalibrated_camera_has_no_lens():
    assert parse_camera_info(CameraInfo(width=640, height=480)) is None


def test_cropping_comes_before_binning():
    roi = RegionOfInterest(x_offset=560, y_offset=140, width=800, height=600)
    lens = parse_camera_info(make_camera_info(roi=roi, binning_x=2, binning_y=2))
    assert lens == Lens(400, 300, 500, 505, 199.5, 199.5)


def test_distortion_models():
    fisheye = parse_camera_info(make_camera_info(distortion_model="equidistant", d=[0.0] * 4))
    assert fisheye.unproject_pixels([[1959.5, 539.5]])[0] == pytest.approx([math.tan(1), 0])
    rational = make_camera_info(distortion_model="rational_polynomial", d=[0.1] * 8 + [0.0] * 6)
    assert parse_camera_info(rational).distortion == (0.1,) * 8
    with pytest.raises(InputError, match="double_sphere"):
        parse_camera_info(make_camera_info(distortion_model="double_sphere", d=[0.1, 0.2]))
    with pytest.raises(InputError, match="Invalid CameraInfo"):
        parse_camera_info(make_camera_info(width=0))


def test_rectified_images_use_the_projection():
    p = np.array([900.0, 0, 950, 0, 0, 900, 530, 0, 0, 0, 1, 0])
    lens = parse_camera_info(make_camera_info(p=p, d=[-0.3, 0.1, 0.0, 0.0, 0.0]), rectified=True)
    assert lens == replace(PLAIN, fx_px=900, fy_px=900, cx_px=950, cy_px=530)


def test_ros_1_camera_info():
    message = get_typestore(Stores.ROS1_NOETIC).types["sensor_msgs/msg/CameraInfo"]
    msg = message(None, 1080, 1920, "", [], K, [0] * 9, [0] * 12, 0, 0, RegionOfInterest())
    assert parse_camera_info(msg) == PLAIN


@pytest.mark.parametrize("scale", [0.5, 2 / 3, 0.8, 1.5, 2])
def test_intrinsics_of_another_size_are_refused(scale):
    with pytest.raises(InputError, match="principal point"):
        parse_camera_info(make_camera_info(k=np.array(K) * scale))


@pytest.mark.parametrize(("size_scale", "k_scale"), [(1, 1), (1, 0.5), (0.5, 1)])
def test_binning_is_applied_once(size_scale, k_scale):
    size = {"width": int(1920 * size_scale), "height": int(1080 * size_scale)}
    lens = parse_camera_info(
        make_camera_info(k=np.array(K) * k_scale, binning_x=2, binning_y=2, **size)
    )
    assert (lens.width_px, lens.fx_px, lens.cx_px) == pytest.approx((960, 500, 479.5), abs=0.3)


def test_heights_are_interpolated_go_stale_and_start_afresh_when_a_bag_loops():
    telemetry = TelemetryBuffer(CameraSettings())
    telemetry.add_height_message(Float64(data=80.0), 10 * SECOND)
    telemetry.add_height_message(Range(range=90.0, max_range=120.0), 11 * SECOND)
    telemetry.add_height_message(Range(range=120.0, max_range=120.0), 12 * SECOND)
    heights = [
        telemetry.make_frame(IMAGE, int(s * SECOND), None).height_m for s in (10.25, 11.9, 13)
    ]
    assert heights == [82.5, 90, None]
    telemetry.add_height(SECOND, 30)
    assert [telemetry.get_height_m(s * SECOND) for s in (1, 10)] == [None, 80]
    for offset_ns in (1, 2):
        telemetry.add_height(SECOND + offset_ns, 30)
    assert [telemetry.get_height_m(s * SECOND) for s in (1, 10)] == [30, None]
