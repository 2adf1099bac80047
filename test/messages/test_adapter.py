import math
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pytest
from geometry_msgs.msg import Point, Quaternion, Transform, TransformStamped, Vector3
from nav_msgs.msg import Odometry
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scipy.spatial.transform import Rotation
from sensor_msgs.msg import CameraInfo, CompressedImage, Image, Imu, NavSatFix
from std_msgs.msg import Header

from agcosplace_ros.core import geo
from agcosplace_ros.core.errors import FrameError
from agcosplace_ros.core.settings import CameraSettings
from agcosplace_ros.messages.adapter import SensorAdapter
from agcosplace_ros.messages.video import VIDEO_DEFINITIONS

SECOND = 10**9
START = 1_750_000_000 * SECOND
TICK = SECOND // 10


def make_header(stamp_ns, frame_id="camera_optical"):
    header = Header(frame_id=frame_id)
    header.stamp.sec, header.stamp.nanosec = divmod(stamp_ns, SECOND)
    return header


def make_image(stamp_ns, frame_id="camera_optical"):
    layout = {"width": 8, "height": 6, "step": 8, "encoding": "mono8"}
    return Image(header=make_header(stamp_ns, frame_id), data=bytes(48), **layout)


def make_quaternion(rotation):
    return Quaternion(**dict(zip("xyzw", Rotation.from_matrix(rotation).as_quat(), strict=True)))


def add_transform(adapter, parent, child, rotation, offset_m=(0.0, 0.0, 0.0), stamp_ns=0):
    """Static unless it has a stamp."""
    translation = Vector3(**dict(zip("xyz", offset_m, strict=True)))
    transform = TransformStamped(
        header=make_header(stamp_ns, parent),
        child_frame_id=child,
        transform=Transform(translation=translation, rotation=make_quaternion(rotation)),
    )
    adapter.add_transforms(SimpleNamespace(transforms=[transform]), stamp_ns, not stamp_ns)


def decode_frame(adapter, stamp_ns=START, frame_id="camera_optical"):
    return adapter.convert_image(make_image(stamp_ns, frame_id), stamp_ns).decode()


@pytest.fixture
def adapter():
    return SensorAdapter(CameraSettings())


def test_imu_and_mavlink_attitude_give_gravity_in_the_camera():
    for heading, pitch, roll, *extrinsics in np.random.default_rng(0).uniform(-80, 80, (20, 6)):
        body = geo.make_enu_from_body(heading, pitch, roll)
        expected = (body @ geo.make_body_from_camera(*extrinsics)).T @ [0, 0, -1]
        from_imu, from_link = (SensorAdapter(CameraSettings("", *extrinsics)) for _ in range(2))
        imu = Imu(header=make_header(START, "base_link"), orientation=make_quaternion(body))
        assert from_imu.convert_imu(imu, START).R_enu_from_body == pytest.approx(body)
        from_link.telemetry.add_attitude(START, -body[2])
        for adapter in (from_imu, from_link):
            assert decode_frame(adapter).down_in_camera == pytest.approx(expected)


def test_absent_parts_of_an_imu_are_none(adapter):
    imu = Imu(header=make_header(START), linear_acceleration=Vector3(z=9.8))
    imu.angular_velocity_covariance[0] = -1
    sample = adapter.convert_imu(imu, START)
    assert sample.angular_velocity_rad_s is sample.R_enu_from_body is None
    assert list(sample.specific_force_m_s2) == [0, 0, 9.8]


def test_a_gimbal_attitude_is_used_only_for_a_camera_on_a_gimbal(adapter):
    gimbal, rotation = SensorAdapter(CameraSettings(gimbal=True)), geo.make_body_from_camera(0, -30)
    gimbal.telemetry.add_attitude(START, np.array([0.0, 0, -1]))
    assert decode_frame(gimbal).down_in_camera is None
    for target in (adapter, gimbal):
        target.telemetry.add_gimbal_attitude(START, rotation)
    assert decode_frame(gimbal).down_in_camera[2] == pytest.approx(0.5)
    assert decode_frame(adapter).R_body_from_camera is None


@pytest.mark.parametrize("angles_deg", [(0, -90, 0), (90, -45, 0), (0, -90, 90), (30, -5, 0)])
@pytest.mark.parametrize("frame_id", ["camera_optical", "camera", "camera_link"])
def test_tf_gives_the_extrinsics_in_either_convention(adapter, angles_deg, frame_id):
    expected = geo.make_body_from_camera(*angles_deg)
    link = expected @ geo.make_body_from_camera(0, 0, 0).T
    add_transform(adapter, "base_link", "mast", np.eye(3), (0.5, 0.0, 0.0))
    add_transform(
        adapter, "mast", frame_id, link if "link" in frame_id else expected, (0.0, 0.0, -1.0)
    )
    frame = decode_frame(adapter, frame_id=frame_id)
    assert frame.R_body_from_camera == pytest.approx(expected)
    assert frame.camera_in_body_m == pytest.approx([0.5, 0, -1])


def test_a_placeholder_or_a_loop_in_tf_leaves_the_settings(adapter):
    add_transform(adapter, "base_link", "camera", np.eye(3))
    assert decode_frame(adapter, frame_id="camera").R_body_from_camera is None
    add_transform(adapter, "other", "camera", geo.make_body_from_camera())
    add_transform(adapter, "camera", "other", np.eye(3))
    assert decode_frame(adapter, frame_id="camera").R_body_from_camera is None


def test_a_gimbal_in_tf_is_interpolated_and_times_out(adapter):
    for tick, pitch_deg in ((0, -90), (2, -50)):
        rotation = geo.make_body_from_camera(0, pitch_deg)
        add_transform(
            adapter, "base_link", "camera_optical", rotation, stamp_ns=START + tick * TICK
        )
    frame = decode_frame(adapter, START + TICK)
    assert frame.R_body_from_camera == pytest.approx(geo.make_body_from_camera(0, -70))
    with pytest.raises(FrameError, match="TF from base_link"):
        decode_frame(adapter, START + SECOND)


def test_the_published_transform_ends_at_the_root_below_the_map(adapter):
    def lookup_root():
        return adapter.transforms.lookup_root("base_link", "map", START)

    assert lookup_root()[0] == "base_link"
    add_transform(adapter, "odom", "base_link", np.eye(3), (1.0, 2.0, 3.0), START)
    add_transform(adapter, "map", "odom", np.eye(3), (9.0, 9.0, 9.0), START)
    root, odom_from_body = lookup_root()
    assert (root, list(odom_from_body[:3, 3])) == ("odom", [1, 2, 3])


def test_imu_and_odometry_are_moved_to_the_body_by_tf(adapter):
    flipped, body = geo.make_axis_rotation(0, 180), geo.make_enu_from_body(0, 0, 0)
    add_transform(adapter, "base_link", "sensor", flipped, (1.0, 0.0, 0.0))
    imu = Imu(header=make_header(START, "sensor"), linear_acceleration=Vector3(z=-9.8))
    imu.orientation = make_quaternion(body @ flipped)
    sample = adapter.convert_imu(imu, START)
    assert sample.specific_force_m_s2 == pytest.approx([0, 0, 9.8])
    assert sample.R_enu_from_body == pytest.approx(body)
    odometry = Odometry(header=make_header(START, "odom"), child_frame_id="sensor")
    odometry.pose.pose.position, odometry.pose.pose.orientation = Point(y=5.0), imu.orientation
    assert adapter.convert_odometry(odometry, START).position_m == pytest.approx([0, 4, 0])
    odometry.pose.pose.position.x = math.nan
    assert adapter.convert_odometry(odometry, START) is None


def test_gps_values_reach_the_monitor_unchecked(adapter):
    msg = NavSatFix(header=make_header(START), latitude=1.0, altitude=math.nan)
    fix = adapter.convert_gps(msg, START)
    assert (fix.altitude_m, fix.sigma_m, fix.has_fix) == (None, None, True)
    msg.altitude, msg.position_covariance[4], msg.status.status = math.inf, math.nan, -1
    fix = adapter.convert_gps(msg, START)
    assert (fix.altitude_m, math.isnan(fix.sigma_m), fix.has_fix) == (math.inf, True, False)


@pytest.mark.parametrize("stamp_ns", [0, START])
def test_a_constant_stamp_is_named_and_replaced(adapter, stamp_ns):
    frames = [adapter.convert_image(make_image(stamp_ns), START + i * TICK) for i in range(5)]
    assert frames[-1].stamp_ns == frames[-1].source_stamp_ns == START + 4 * TICK
    assert "same stamp" in adapter.get_warnings()["camera_stamp"]


@pytest.mark.parametrize("period_ns", [TICK, 4 * SECOND])
def test_the_first_of_two_cameras_is_kept(adapter, period_ns):
    def is_accepted(tick, name):
        stamp_ns = START + tick * period_ns // 2
        return adapter.convert_image(make_image(stamp_ns, name), stamp_ns) is not None

    accepted = [is_accepted(tick, ("down", "rear")[tick % 2]) for tick in range(10)]
    assert accepted[2:] == [True, False] * 4
    assert "'rear' is ignored" in adapter.get_warnings()["cameras"]
    assert not any(is_accepted(tick, "rear") for tick in range(10, 60))


def test_a_camera_may_come_back_under_another_name(adapter):
    for index in range(4):
        assert decode_frame(adapter, START + 20 * index * SECOND, ("old", "new")[index % 2])
    assert not adapter.get_warnings()


@pytest.mark.parametrize(("height", "cx"), [(480, 159.5), (360, 319.5)])
def test_a_calibration_for_another_mode_is_named_and_not_used(adapter, height, cx):
    k = np.array([500, 0, cx, 0, 500, height / 2, 0, 0, 1])
    adapter.add_camera_info(CameraInfo(width=640, height=height, k=k))
    assert decode_frame(adapter).lens is None
    assert "CameraInfo is not used" in adapter.get_warnings()["calibration"]


@pytest.mark.parametrize(("label", "encoder"), [("h264", "libx264"), ("H265", "libx265")])
def test_video_frames_keep_their_own_stamps(adapter, label, encoder):
    context = av.CodecContext.create(encoder, "w")
    context.width, context.height, context.pix_fmt = 64, 64, "yuv420p"
    context.time_base, context.options = Fraction(1, 10), {"preset": "veryfast"}
    packets = []
    for index in range(12):
        frame = av.VideoFrame.from_ndarray(np.full((64, 64, 3), 20 * index, np.uint8), "rgb24")
        frame.pts = index
        packets += context.encode(frame)
    levels = {}
    for index, packet in enumerate(packets + context.encode()):
        header = make_header(START + packet.pts * TICK)
        msg = CompressedImage(header=header, format=label, data=bytes(packet))
        if pending := adapter.convert_image(msg, START + (index + 3) * TICK):
            levels[(pending.stamp_ns - START) // TICK] = pending.decode().image.mean()
    assert len(levels) >= 9
    assert levels == {index: pytest.approx(20 * index, abs=4) for index in range(len(levels))}
    msg.data = bytes(range(200))
    with pytest.raises(FrameError, match="damaged"):
        adapter.convert_image(msg, START + 2 * SECOND).decode()


@pytest.mark.parametrize("type_name", VIDEO_DEFINITIONS)
def test_the_video_message_types_are_decoded(adapter, type_name):
    context = av.CodecContext.create("libx264", "w")
    context.width, context.height, context.pix_fmt = 64, 64, "yuv420p"
    context.time_base, context.options = Fraction(1, 10), {"tune": "zerolatency"}
    (packet,) = context.encode(av.VideoFrame.from_ndarray(np.full((64, 64, 3), 99, np.uint8)))
    store, header = get_typestore(Stores.ROS2_JAZZY), make_header(START)
    store.register(get_types_from_msg(VIDEO_DEFINITIONS[type_name], type_name))
    data = np.frombuffer(bytes(packet), np.uint8)
    if type_name.endswith("CompressedVideo"):
        msg = store.types[type_name](header.stamp, header.frame_id, data, "h264")
    else:
        msg = store.types[type_name](header, 64, 64, "libx264", 0, 1, False, data)
    pending = adapter.convert_image(msg, START)
    assert pending.source_stamp_ns == START
    assert pending.decode().image.mean() == pytest.approx(99, abs=3)
