"""A recording's stream of frames and sensor samples: clocks, video codecs, TF and tables."""

from fractions import Fraction

import av
import numpy as np
import pytest
from rosbags.typesys import get_types_from_msg
from sample_files import (
    START_NS,
    BagBuilder,
    compute_error_m,
    make_flight_bag,
    make_image,
    make_time_tags,
    offset_position,
    write_photo,
)

from agcosplace_ros.core import geo
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.records import ImuSample, OdometrySample
from agcosplace_ros.integrity.status import GpsFix
from agcosplace_ros.messages.video import VIDEO_DEFINITIONS
from agcosplace_ros.sources.recordings.recording import (
    RecordedFrame,
    RecordingOptions,
    open_recording,
)

SECOND_NS, PERIOD_NS = 10**9, 10**8


def read_events(path, kind=RecordedFrame, **options):
    with open_recording(path, RecordingOptions(**options)) as recording:
        return [event for event in recording.read_events() if isinstance(event, kind)], recording


def make_message(bag, name, *values):
    return bag.store.types[name.replace("/", "/msg/")](*values)


def make_header(bag, stamp_ns, frame_id):
    stamp = make_message(bag, "builtin_interfaces/Time", *divmod(stamp_ns, SECOND_NS))
    return make_message(bag, "std_msgs/Header", stamp, frame_id)


def write_timed_bag(directory, camera_ahead_s=0, gps_ahead_s=0, log_speed=1, latency_s=0):
    """Twenty frames, 2 m apart."""
    bag = BagBuilder("mcap")
    for index in range(20):
        true_ns, logged_ns = (START_NS + round(index * PERIOD_NS * k) for k in (1, log_speed))
        gps_ns, camera_ns = (true_ns + round(s * 1e9) for s in (gps_ahead_s, camera_ahead_s))
        bag.add_gps(gps_ns, offset_position(2 * index), logged_ns=logged_ns)
        bag.add_image(camera_ns, make_image(0, 8, 8), logged_ns=logged_ns + round(latency_s * 1e9))
    bag.messages.sort(key=lambda entry: entry[1])
    return bag.write(directory)


@pytest.mark.parametrize(
    ("clocks", "reported"),
    [
        ({"camera_ahead_s": 37}, "camera stamps are 37.0 s ahead"),
        ({"gps_ahead_s": 18}, "gps stamps are 18.0 s ahead"),
        ({"camera_ahead_s": -1_699_999_000}, "camera stamps are 1699999000.0 s behind"),
        ({"camera_ahead_s": -1_699_999_000, "gps_ahead_s": 18}, "gps stamps are 18.0 s ahead"),
        ({"latency_s": 0.4}, ""),
        ({"camera_ahead_s": -5000, "gps_ahead_s": -5000, "latency_s": 0.4}, ""),
        ({"log_speed": 0.01}, ""),
        ({"log_speed": 10}, ""),
    ],
)
def test_each_frame_meets_the_gps_of_its_exposure(tmp_path, clocks, reported):
    events, recording = read_events(write_timed_bag(tmp_path, **clocks), RecordedFrame | GpsFix)
    frames, fixes = ([e for e in events if isinstance(e, kind)] for kind in (RecordedFrame, GpsFix))
    for index, (recorded, fix) in enumerate(zip(frames, fixes, strict=True)):
        truth = recording.gps.interpolate_geotag(recorded.stamp_ns)
        assert compute_error_m(truth, offset_position(2 * index)) < 0.01
        assert recorded.stamp_ns == fix.stamp_ns
    assert frames[0].source_stamp_ns == START_NS + clocks.get("camera_ahead_s", 0) * SECOND_NS
    assert len(recording.warnings) == bool(reported)
    assert reported in "".join(recording.warnings)


@pytest.mark.parametrize(("status", "sample_count"), [(-2, 1), (-1, 0)])
def test_status_unknown_is_a_fix_and_no_fix_is_named(tmp_path, status, sample_count):
    bag = BagBuilder("mcap")
    bag.add_image(START_NS, make_image())
    bag.add_gps(START_NS, offset_position(), status=status)
    _, recording = read_events(bag.write(tmp_path))
    assert len(recording.gps.samples) == sample_count
    assert ("NO_FIX" in "".join(recording.warnings)) == (not sample_count)


def test_a_raw_imu_is_used_and_odometry_only_by_name(tmp_path):
    bag = make_flight_bag("mcap", 2)
    bag.add_imu(START_NS + PERIOD_NS, 0, "/imu/data_raw", variance=-1)
    point = make_message(bag, "geometry_msgs/Point", 1, 2, 3)
    pose = make_message(
        bag, "geometry_msgs/Pose", point, make_message(bag, "geometry_msgs/Quaternion", 0, 0, 0, 1)
    )
    zero = make_message(bag, "geometry_msgs/Vector3", 0, 0, 0)
    twist = make_message(bag, "geometry_msgs/Twist", zero, zero)
    odometry = make_message(
        bag,
        "nav_msgs/Odometry",
        make_header(bag, START_NS + PERIOD_NS, "odom"),
        "base_link",
        make_message(bag, "geometry_msgs/PoseWithCovariance", pose, np.zeros(36)),
        make_message(bag, "geometry_msgs/TwistWithCovariance", twist, np.zeros(36)),
    )
    bag.messages.append(("/vio", START_NS + PERIOD_NS, odometry))
    path, kinds = bag.write(tmp_path), ImuSample | OdometrySample
    (sample,), _ = read_events(path, kinds)
    assert (sample.R_enu_from_body, sample.angular_velocity_rad_s.shape) == (None, (3,))
    (sample,), _ = read_events(path, kinds, imu_topic="none", odometry_topic="/vio")
    assert sample.position_m.tolist() == [1, 2, 3]


def test_extrinsics_come_from_tf(tmp_path):
    bag = BagBuilder("mcap")
    # Looks straight down with its top edge forward, from 0.3 m ahead.
    rotation = make_message(bag, "geometry_msgs/Quaternion", 0.5**0.5, -(0.5**0.5), 0, 0)
    translation = make_message(bag, "geometry_msgs/Vector3", 0.3, 0, 0)
    transform = make_message(bag, "geometry_msgs/Transform", translation, rotation)
    header = make_header(bag, 0, "body")
    stamped = make_message(bag, "geometry_msgs/TransformStamped", header, "optical", transform)
    bag.messages.append(
        ("/tf_static", START_NS, make_message(bag, "tf2_msgs/TFMessage", [stamped]))
    )
    bag.add_image(START_NS + PERIOD_NS, make_image(), frame_id="optical")
    (recorded,), recording = read_events(bag.write(tmp_path), frame_id="body")
    assert recorded.frame.R_body_from_camera == pytest.approx(geo.make_body_from_camera())
    assert recorded.frame.camera_in_body_m == pytest.approx([0.3, 0, 0])
    assert "TF" in recording.notes[0]


@pytest.mark.parametrize(("encoder", "label"), [("libx264", "h264"), ("libx265", "h265")])
def test_a_video_topic_is_decoded_even_from_the_middle(tmp_path, encoder, label):
    if encoder not in av.codecs_available:
        pytest.skip(f"needs PyAV's {encoder} encoder")
    codec, bag = av.CodecContext.create(encoder, "w"), BagBuilder("sqlite3")
    codec.width, codec.height, codec.pix_fmt, codec.time_base = 96, 72, "yuv420p", Fraction(1, 10)
    codec.options = {"tune": "zerolatency", "crf": "12"}
    name = "foxglove_msgs/msg/CompressedVideo"
    bag.store.register(get_types_from_msg(VIDEO_DEFINITIONS[name], name))
    images = [np.roll(make_image(), 6 * index, axis=1) for index in range(6)]
    for index, image in enumerate(images):
        (packet,) = codec.encode(av.VideoFrame.from_ndarray(image, format="rgb24"))
        stamp_ns, data = START_NS + index * PERIOD_NS, np.frombuffer(bytes(packet), np.uint8)
        message = bag.store.types[name](make_header(bag, stamp_ns, "").stamp, "", data, label)
        bag.messages.append(("/camera/video", stamp_ns, message))
    frames, _ = read_events(bag.write(tmp_path), from_s=0.3)
    assert [recorded.stamp_ns for recorded in frames] == [
        START_NS + i * PERIOD_NS for i in (3, 4, 5)
    ]
    for recorded, image in zip(frames, images[3:], strict=True):
        assert np.abs(recorded.frame.image.astype(int) - image).mean() < 8


def test_telemetry_in_the_videos_subtitle_track(tmp_path):
    with av.open(tmp_path / "a.mp4", "w") as container:
        video = container.add_stream("mpeg4", 10, width=96, height=72)
        track = container.add_stream("mov_text")
        track.time_base, track.codec_context.subtitle_header = Fraction(1, 10), b"[Script Info]\n"
        for index in range(5):
            container.mux(
                video.encode(av.VideoFrame.from_ndarray(make_image(index), format="rgb24"))
            )
            text = '<font size="28">[latitude: {:.7f}]\n[longitude: {:.7f}] [rel_alt: 50]</font>'
            body = text.format(*offset_position(3 * index)).encode()
            packet = av.Packet(len(body).to_bytes(2, "big") + body)
            packet.stream, packet.time_base = track, Fraction(1, 10)
            packet.pts, packet.dts, packet.duration = index, index, 1
            container.mux(packet)
        container.mux(video.encode())
    frames, recording = read_events(tmp_path / "a.mp4")
    assert (len(frames), recording.warnings) == (5, [])
    for index, recorded in enumerate(frames):
        truth = recording.gps.interpolate_geotag(recorded.stamp_ns)
        assert compute_error_m(truth, offset_position(3 * index)) < 0.02
        assert recorded.frame.height_m == 50


def test_photos_take_their_truth_from_the_table_beside_them(tmp_path):
    for index in range(3):
        write_photo(tmp_path / f"{index}.jpg", tags=make_time_tags(f"2024:05:01 10:00:0{index}"))
    rows = ["{}.jpg,{},{}".format(index, *offset_position(9 * index)) for index in range(2)]
    (tmp_path / "geotags.csv").write_text("\n".join(["image,latitude,longitude", *rows]))
    fixes, recording = read_events(tmp_path, GpsFix)
    assert [compute_error_m(fix, offset_position()) for fix in fixes] == pytest.approx(
        [0, 9], abs=0.01
    )
    assert recording.notes[0].startswith("No truth for 1 of the photos")
    fixes, recording = read_events(tmp_path, GpsFix, gps_topic="none")
    assert (fixes, recording.gps.samples) == ([], [])


def test_an_interval_after_the_last_frame_is_named(tmp_path):
    with pytest.raises(InputError, match=r"--from-s 5 is after the last frame, at 0\.9 s"):
        read_events(make_flight_bag("mcap").write(tmp_path), from_s=5)


def test_elapsed_time_ignores_a_late_frame_and_runs_on_through_a_loop(tmp_path):
    bag = BagBuilder("mcap")
    for index in (0, 1, 2, 0, 3, 4, 0, 1, 2):
        bag.add_image(START_NS + index * PERIOD_NS, make_image(0, 8, 8))
    times_s = [recorded.time_s for recorded in read_events(bag.write(tmp_path))[0]]
    assert times_s == pytest.approx([0, 0.1, 0.2, 0.2, 0.3, 0.4, 0.4, 0.5, 0.6])
