"""A short flight over the generated landscape, with exact inertial samples, to corrupt in tests."""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache

import cv2
import numpy as np
from ground_support import LENS, Scene, add_noise

from agcosplace_ros.core import geo
from agcosplace_ros.core.records import Frame, ImuSample, OdometrySample, Result
from agcosplace_ros.integrity.status import GpsFix, IntegrityStatus
from agcosplace_ros.integrity.tracker import Tracker
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.navigate.rotations import compute_rotation_vector

SMALL_LENS = LENS.resize_to(320, 240)
START_NS, FRAME_HZ, IMU_HZ, HEIGHT_M = 10**15, 10, 100, 90.0
VELOCITY_M_S = np.array([16.0, 12.0, 0.0])
START_M = np.array([-90.0, -70.0, HEIGHT_M])
MOUNTING = geo.make_body_from_camera()


def to_stamp_ns(time_s):
    return START_NS + round(time_s * 1e9)


def compute_position_m(time_s):
    """From the landscape's centre, in map axes."""
    return START_M + VELOCITY_M_S * time_s + np.sin(time_s * np.array([0.9, 1.3, 0.7]))


def compute_attitude(time_s):
    angles_deg = 4 * np.sin(time_s * np.array([1.1, 2.3, 1.7]) + (0, 1, 2))
    return geo.make_enu_from_body(*(angles_deg + (53, 0, 0)))


@cache
def make_imu_sample(index):
    time_s, step_s, rng = index / IMU_HZ, 1e-2, np.random.default_rng(abs(index))
    before_m, position_m, after_m = (compute_position_m(time_s + k * step_s) for k in (-1, 0, 1))
    force_m_s2 = (before_m - 2 * position_m + after_m) / step_s**2 + (0, 0, 9.81)
    turn = compute_attitude(time_s - step_s).T @ compute_attitude(time_s + step_s)
    return ImuSample(
        to_stamp_ns(time_s),
        compute_rotation_vector(turn) / (2 * step_s) + 0.002 + rng.normal(0, 0.003, 3),
        force_m_s2 @ compute_attitude(time_s) + 0.04 + rng.normal(0, 0.1, 3),
        compute_attitude(time_s),
    )


def make_odometry_sample(index):
    """In a frame with another origin and heading, and a scale error of 2%."""
    time_s, to_odom = index / IMU_HZ, geo.make_axis_rotation(2, 70)
    position_m = 1.02 * to_odom @ compute_position_m(time_s)
    return OdometrySample(to_stamp_ns(time_s), position_m, to_odom @ compute_attitude(time_s))


@dataclass(frozen=True)
class FrameRecord:
    time_s: float
    result: Result
    status: IntegrityStatus
    error_m: float
    """NaN without a fix."""


class SyntheticFlight:
    def __init__(self, landscape):
        self._scene = Scene(landscape, SMALL_LENS)
        self.zone, self.origin_m = self._scene.camera.zone, np.append(self._scene.centre_m, 0)
        convergence_deg = self.zone.compute_convergence_deg(
            *self.zone.to_latlon(*self.origin_m[:2])
        )
        self._R_enu_from_map = geo.make_axis_rotation(2, -convergence_deg)
        self.render_frame = cache(self._render_frame)
        noise = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32)
        self._fog = cv2.normalize(
            cv2.GaussianBlur(noise, (0, 0), 2), None, 120, 250, cv2.NORM_MINMAX
        )

    def get_latlon(self, time_s):
        return self.zone.to_latlon(*(self.origin_m + compute_position_m(time_s))[:2])

    def compute_error_m(self, fix, time_s, offset_m=(0, 0)):
        truth_m = (self.origin_m + compute_position_m(time_s))[:2] + offset_m
        return math.dist((fix.east_m, fix.north_m), truth_m) if fix else math.nan

    def make_frame(self, time_s, image):
        return Frame(add_noise(image, round(1000 * time_s)), to_stamp_ns(time_s), SMALL_LENS)

    def make_blank_frame(self, time_s):
        return Frame(np.full((240, 320, 3), 200, np.uint8), to_stamp_ns(time_s), SMALL_LENS)

    def render_fog(self, time_s, wind_m_s):
        """A level, textured sheet that drifts with the wind just above the ground."""
        east_m, north_m, height_m = compute_position_m(time_s) - np.append(wind_m_s, 0) * time_s
        to_ground = np.array([[height_m, 0, -east_m], [0, height_m, -north_m], [0, 0, -0.5]])
        to_ground = (
            to_ground @ compute_attitude(time_s) @ MOUNTING @ np.linalg.inv(SMALL_LENS.matrix)
        )
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        grey = cv2.warpPerspective(self._fog, to_ground, (320, 240), None, flags, cv2.BORDER_WRAP)
        return self.make_frame(time_s, np.dstack([grey.astype(np.uint8)] * 3))

    def run_tracker(
        self, tracker, duration_s, make_frame=None, make_sample=make_imu_sample, hz=FRAME_HZ
    ):
        """Feed `tracker` with healthy GPS, and close it. `make_sample` takes a sample's index."""
        records, make_frame = [], make_frame or self.render_frame
        with closing(tracker):
            for index in range(round(duration_s * IMU_HZ)):
                sample, time_s = make_sample and make_sample(index), index / IMU_HZ
                if isinstance(sample, ImuSample):
                    tracker.process_imu(sample)
                elif sample:
                    tracker.process_odometry(sample)
                if index % (IMU_HZ // 5) == 0:
                    tracker.process_gps(GpsFix(to_stamp_ns(time_s), *self.get_latlon(time_s)))
                if index % round(IMU_HZ / hz) == 0:
                    result = tracker.process(make_frame(time_s))
                    error_m = self.compute_error_m(result.fix, time_s)
                    records.append(FrameRecord(time_s, result, tracker.get_status(), error_m))
        return records

    def _render_frame(self, time_s, offset_m=(0, 0), mounting_deg=()):
        position_m = self.origin_m + compute_position_m(time_s) + (*offset_m, 0)
        attitude = compute_attitude(time_s) @ geo.make_body_from_camera(*mounting_deg)
        image = self._scene.camera.render_image(*position_m, self._R_enu_from_map @ attitude)
        return self.make_frame(time_s, image)


def make_tracker(localizer, background=False, match_latency_s=0.0, **settings):
    if settings:
        localizer = Localizer(localizer.map, replace(localizer.settings, **settings))
    return Tracker(localizer, background, match_latency_s=match_latency_s)


def assert_errors_bounded(records):
    """Every fix must lie within 3.5 sigma, the sigma being relative to the map, which is exact."""
    for record in records:
        if fix := record.result.fix:
            variance_m2 = fix.sigma_m**2 - record.status.estimate.map_sigma_m**2
            limit_m = 3.5 * math.sqrt(variance_m2) + 1
            assert record.error_m < limit_m, f"{record.error_m:.1f} m off at {record.time_s} s"


def assert_all_fixed(records, tolerance_m):
    assert not [(each.time_s, each.result.status) for each in records if not each.result.fix]
    assert max(record.error_m for record in records) < tolerance_m
    assert_errors_bounded(records)
