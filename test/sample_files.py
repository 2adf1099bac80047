"""Small photos, bags and videos, in the formats that real devices write."""

import random
from contextlib import suppress

import cv2
import numpy as np
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from agcosplace_ros.core import geo
from agcosplace_ros.core.errors import InputError

HOME = (47.25, 11.5)
START_NS = 1_700_000_000 * 10**9
BAG_KINDS = ("mcap", "sqlite3", "ros1")


def offset_position(east_m=0.0, north_m=0.0, origin=HOME):
    degrees_per_m = np.degrees(1 / geo.EARTH_RADIUS_M)
    east_deg = east_m * degrees_per_m / np.cos(np.radians(origin[0]))
    return float(origin[0] + north_m * degrees_per_m), float(origin[1] + east_deg)


def compute_error_m(geotag, position):
    return geo.compute_distance_m((geotag.latitude, geotag.longitude), position)


def make_image(seed=0, width=96, height=72):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def make_xmp_packet(values):
    attributes = " ".join(f'{key}="{value}"' for key, value in values.items())
    return f"<x:xmpmeta><rdf:Description {attributes}/></x:xmpmeta>".encode()


def write_photo(path, position=None, image=None, main=None, tags=None, gps=None, xmp=b""):
    exif = Image.Exif()
    exif.update(main or {})
    exif.get_ifd(IFD.Exif).update(tags or {})
    if position:
        latitude, longitude = position
        exif.get_ifd(IFD.GPSInfo).update(
            {
                GPS.GPSLatitudeRef: "N" if latitude >= 0 else "S",
                GPS.GPSLatitude: _to_sexagesimal(latitude),
                GPS.GPSLongitudeRef: "E" if longitude >= 0 else "W",
                GPS.GPSLongitude: _to_sexagesimal(longitude),
                GPS.GPSAltitude: 600.0,
                **(gps or {}),
            }
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    pillow_image = Image.fromarray(make_image() if image is None else np.ascontiguousarray(image))
    pillow_image.save(path, exif=exif.tobytes(), xmp=xmp)
    return path


def make_time_tags(text, fraction=""):
    return {Base.DateTimeOriginal: text, Base.SubsecTimeOriginal: fraction}


def _to_sexagesimal(degrees):
    minutes, seconds = divmod(abs(degrees) * 3600, 60)
    return minutes // 60, minutes % 60, round(seconds, 5)


class BagBuilder:
    """Collects messages and writes them in insertion order."""

    def __init__(self, kind):
        self.kind = kind
        self.store = get_typestore(Stores.ROS1_NOETIC if kind == "ros1" else Stores.ROS2_JAZZY)
        self.messages = []

    def _make_message(self, kind, /, *values, **fields):
        return self.store.types[kind.replace("/", "/msg/")](*values, **fields)

    def _add_message(self, topic, kind, stamp_ns, logged_ns=None, frame_id="", **fields):
        stamp = self._make_message("builtin_interfaces/Time", *divmod(stamp_ns, 10**9))
        header = self._make_message(
            "std_msgs/Header", *[0] * (self.kind == "ros1"), stamp, frame_id
        )
        self.messages.append(
            (topic, logged_ns or stamp_ns, self._make_message(kind, header, **fields))
        )

    def add_image(self, stamp_ns, rgb, topic="/camera/image_raw", encoding="rgb8", **options):
        height, width = rgb.shape[:2]
        size = {"height": height, "width": width, "step": 3 * width, "is_bigendian": 0}
        data = rgb.ravel()
        self._add_message(
            topic, "sensor_msgs/Image", stamp_ns, encoding=encoding, data=data, **size, **options
        )

    def add_jpeg(self, stamp_ns, data, topic="/camera/image_raw/compressed"):
        data = np.frombuffer(data, np.uint8)
        self._add_message(topic, "sensor_msgs/CompressedImage", stamp_ns, format="jpeg", data=data)

    def add_camera_info(self, stamp_ns, lens, topic="/camera/camera_info"):
        matrices = {"d": np.zeros(5), "k": lens.matrix.ravel(), "r": np.zeros(9), "p": np.zeros(12)}
        self._add_message(
            topic,
            "sensor_msgs/CameraInfo",
            stamp_ns,
            height=lens.height_px,
            width=lens.width_px,
            distortion_model="plumb_bob",
            binning_x=0,
            binning_y=0,
            roi=self._make_message("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False),
            **{k.upper() if self.kind == "ros1" else k: v for k, v in matrices.items()},
        )

    def add_gps(self, stamp_ns, position, topic="/gps/fix", status=0, **options):
        self._add_message(
            topic,
            "sensor_msgs/NavSatFix",
            stamp_ns,
            status=self._make_message("sensor_msgs/NavSatStatus", status, 1),
            latitude=position[0],
            longitude=position[1],
            altitude=600.0,
            position_covariance=np.zeros(9),
            position_covariance_type=0,
            **options,
        )

    def add_imu(self, stamp_ns, roll_deg, topic="/imu/data", variance=0.01, **options):
        half = np.radians(roll_deg) / 2
        zero_vector = self._make_message("geometry_msgs/Vector3", 0, 0, 0)
        self._add_message(
            topic,
            "sensor_msgs/Imu",
            stamp_ns,
            orientation=self._make_message(
                "geometry_msgs/Quaternion", np.sin(half), 0, 0, np.cos(half)
            ),
            orientation_covariance=np.full(9, float(variance)),
            angular_velocity=zero_vector,
            angular_velocity_covariance=np.zeros(9),
            linear_acceleration=zero_vector,
            linear_acceleration_covariance=np.zeros(9),
            **options,
        )

    def add_float(self, stamp_ns, value, topic="/rel_alt"):
        self.messages.append((topic, stamp_ns, self._make_message("std_msgs/Float64", value)))

    def write(self, directory, compression=None):
        """Return the directory of a ROS 2 bag or the file of a ROS 1 bag."""
        directory.mkdir(parents=True, exist_ok=True)
        if self.kind == "ros1":
            path, serialize = directory / "flight.bag", self.store.serialize_ros1
            writer = rosbag1.Writer(path)
            writer.chunk_threshold = 100_000
            if compression:
                writer.set_compression(writer.CompressionFormat[compression])
        else:
            path, serialize = directory / "flight", self.store.serialize_cdr
            plugin = rosbag2.StoragePlugin[self.kind.upper()]
            writer = rosbag2.Writer(path, version=9, storage_plugin=plugin)
            if compression:
                mode = rosbag2.CompressionMode[compression]
                writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
        connections = {}
        with writer:
            for topic, logged_ns, message in self.messages:
                kind = message.__msgtype__
                if topic not in connections:
                    connections[topic] = writer.add_connection(topic, kind, typestore=self.store)
                writer.write(connections[topic], logged_ns, serialize(message, kind))
        return path


def make_flight_bag(kind, frames=10, step_m=2.0, width=96, height=72):
    """Ten frames a second, flying east."""
    bag = BagBuilder(kind)
    for index in range(frames):
        stamp_ns = START_NS + index * 10**8
        bag.add_image(stamp_ns, make_image(index, width, height))
        bag.add_gps(stamp_ns, offset_position(index * step_m))
    return bag


def find_bag_file(path):
    return path if path.is_file() else next(f for f in path.iterdir() if f.suffix != ".yaml")


def write_video(path, frames=30, step_m=1.0, height_m=50.0):
    """Ten frames a second, flying east, with subtitles as a Mavic 3 writes them."""
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 10, (128, 72))
    cues = []
    for index in range(frames):
        writer.write(make_image(index, 128, 72)[..., ::-1].copy())
        start, end = (f"{offset // 10:02},{offset % 10}00" for offset in (index, index + 1))
        latitude, longitude = offset_position(index * step_m)
        cues.append(
            f"{index + 1}\n00:00:{start} --> 00:00:{end}\n2024-05-01 10:00:{start}\n"
            f"[focal_len: 24.00] [latitude: {latitude:.7f}] [longitude: {longitude:.7f}] "
            f"[rel_alt: {height_m} abs_alt: 650.0] [gb_yaw: 90.0 gb_pitch: -90.0 gb_roll: 0.0]\n"
        )
    writer.release()
    path.with_suffix(".SRT").write_text("\n".join(cues))
    return path


def fuzz_reader(path, read, iterations=150, seed=0):
    """Corrupt the file `iterations` times. `read` may raise only `InputError`."""
    original, rng, accepted = path.read_bytes(), random.Random(seed), 0
    tokens = [
        b",",
        b";",
        b'"',
        b"\n",
        b"-",
        b"nan",
        b"1e999",
        b"9" * 30,
        b"\0",
        b"\xff",
        b"[",
        b"<",
    ]
    for _ in range(iterations):
        data = bytearray(original)
        for _ in range(rng.randint(1, 4)):
            offset, source = rng.randrange(len(data) + 1), rng.randrange(len(original))
            kind = rng.randrange(10)
            if kind < 4:
                data[offset : offset + 1] = rng.randbytes(1)
            elif kind < 7:
                data[offset : offset + rng.randrange(3)] = rng.choice(tokens)
            elif kind < 9:
                data[offset : offset + rng.randrange(20)] = original[
                    source : source + rng.randrange(20)
                ]
            else:
                del data[offset:]
        path.write_bytes(data)
        with suppress(InputError):
            read(path)
            accepted += 1
    assert 0 < accepted < iterations
