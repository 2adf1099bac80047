"""Makes the filter's steps from the sensors, leaving out a source while it is at fault."""

import math
from dataclasses import replace

import numpy as np

from agcosplace_ros.core.geo import Array, make_body_from_camera
from agcosplace_ros.core.records import Frame, Propagation
from agcosplace_ros.core.settings import CameraSettings
from agcosplace_ros.navigate.sensors.extrinsics_check import ExtrinsicsCheck, format_mounting
from agcosplace_ros.navigate.sensors.gyro_check import GyroCheck, GyroDiagnosis
from agcosplace_ros.navigate.sensors.imu import ImuBuffer
from agcosplace_ros.navigate.sensors.odometry import OdometryBuffer
from agcosplace_ros.navigate.steps import CameraGeometry, Step

MAX_CONFLICT_SCORE, CONFLICT_MEMORY_S = 2.5, 20.0
"""A source is left out once map matches have decided three recent conflicts against it."""
EXCLUSION_S = 60.0
"""Assumed. It is then tried again, on probation."""
GIMBAL_MOVEMENT_RAD = math.radians(0.5)
"""Extrinsics that change by more between frames are a gimbal's."""
MIN_REPORTED_OFFSET_S = 0.1
"""Smaller offsets are usual for a USB camera, and the filter handles them."""


class SensorSuite:
    def __init__(self, settings: CameraSettings) -> None:
        self.imu, self.odometry = ImuBuffer(), OdometryBuffer()
        self.extrinsics_check = ExtrinsicsCheck()
        self.time_offset_s = settings.time_offset_s
        """Added to a frame's stamp, it gives the IMU's clock."""
        self._settings = settings
        self.camera = CameraGeometry(
            make_body_from_camera(settings.yaw_deg, settings.pitch_deg, settings.roll_deg),
            np.array([settings.x_m, settings.y_m, settings.z_m]),
            settings.gimbal,
        )
        self._first_mounting: Array | None = None
        self._gyro_check = GyroCheck()
        self._gyro_fault = self._imu_fault = ""
        self._conflicts: dict[Propagation, tuple[int, float]] = {}
        self._excluded_until_ns: dict[Propagation, int] = {}
        self._stamp_ns = 0

    @property
    def is_stated_gimbal(self) -> bool:
        """Whether the settings alone give a gimbal's angles, which are then from the horizon."""
        return self._settings.gimbal and self._first_mounting is None

    def to_imu_clock(self, frame_stamp_ns: int) -> int:
        return frame_stamp_ns + round(self.time_offset_s * 1e9)

    def make_frame_step(self, frame: Frame, start_ns: int | None) -> Step:
        """Return the step from `start_ns` to the frame's exposure, without image motion."""
        self._update_camera(frame)
        self._stamp_ns = stamp_ns = self.to_imu_clock(frame.stamp_ns)
        self._imu_fault = self.imu.find_timing_fault(stamp_ns) or self.imu.find_fault(stamp_ns)
        step = self.make_blind_step(stamp_ns if start_ns is None else start_ns, stamp_ns)
        has_imu = self._is_imu_admitted(stamp_ns) and not self._imu_fault
        attitude = self.imu.get_attitude(stamp_ns, use_force=False)
        attitude = attitude or self.odometry.get_attitude(stamp_ns)
        down_in_camera = frame.down_in_camera
        if down_in_camera is None and self.is_stated_gimbal:
            down_in_camera = -self.camera.R_body_from_camera[2]
        elif down_in_camera is None and attitude:
            down_in_camera = -attitude.R_enu_from_body[2] @ self.camera.R_body_from_camera
        is_imu_wrong = self._gyro_fault or self._is_excluded(Propagation.IMU, stamp_ns)
        if is_imu_wrong and not self.camera.is_gimbal:
            down_in_camera = None  # It rests on the same axes and the same clock.
        return replace(
            step,
            attitude=attitude or self.imu.get_attitude(stamp_ns, use_force=has_imu),
            down_in_camera=down_in_camera,
            height_m=frame.height_m,
            has_imu=has_imu,
        )

    def make_blind_step(self, start_ns: int, end_ns: int) -> Step:
        """Return a step that holds only the best inertial source that covers the interval."""
        step = Step(end_ns, self.time_offset_s, self.camera)
        is_usable = self._is_imu_admitted(end_ns) and not self.imu.find_fault(end_ns)
        if is_usable and (imu := self.imu.integrate_samples(start_ns, end_ns)):
            return replace(step, imu=imu)
        if self._is_excluded(Propagation.ODOMETRY, end_ns):
            return step
        return replace(step, odometry=self.odometry.compute_increment(start_ns, end_ns))

    def get_covered_stamp_ns(self, stamp_ns: int) -> int:
        """Return the latest time up to `stamp_ns` for which an inertial source has samples."""
        buffers = [self.odometry.samples, self.imu.samples][: 1 + self._is_imu_admitted(stamp_ns)]
        newest_ns = [int(buffer.stamps_ns[-1]) for buffer in buffers if len(buffer)]
        return min(max(newest_ns, default=stamp_ns), stamp_ns)

    def report_conflict(self, source: Propagation, weight: float) -> None:
        """Count a conflict between `source` and the images that was decided against `source`."""
        last_ns, score = self._conflicts.get(source, (self._stamp_ns, 0.0))
        score = score * math.exp(-abs(self._stamp_ns - last_ns) / 1e9 / CONFLICT_MEMORY_S) + weight
        self._conflicts[source] = self._stamp_ns, score
        if score > MAX_CONFLICT_SCORE:
            self._excluded_until_ns[source] = self._stamp_ns + round(EXCLUSION_S * 1e9)

    def check_gyro(self, start_ns: int, end_ns: int, rotation_in_camera_rad: Array) -> float | None:
        """Take the rotation between two frame stamps. Return a new time offset if one is found."""
        if self.camera.is_gimbal or not len(self.imu.samples):
            return None
        rotation_rad = self.camera.R_body_from_camera @ rotation_in_camera_rad
        self._gyro_check.add_rotation(start_ns, end_ns, rotation_rad)
        diagnosis = self._gyro_check.diagnose_gyro(self.imu.samples, self.time_offset_s)
        if diagnosis is None:
            return None
        self._gyro_fault = self._describe_gyro_fault(diagnosis)
        if diagnosis.time_offset_s is not None:
            self._conflicts.pop(Propagation.IMU, None)
            self._excluded_until_ns.pop(Propagation.IMU, None)
        return diagnosis.time_offset_s

    def get_warnings(self) -> list[str]:
        warnings = [self.extrinsics_check.warning]
        disagreement = "it keeps contradicting the images and the map. Check its axes and stamps"
        imu_fault = self._imu_fault or self._gyro_fault
        if imu_fault or self._is_excluded(Propagation.IMU, self._stamp_ns):
            warnings.append(f"The IMU is left out: {imu_fault or disagreement}.")
        if self._is_excluded(Propagation.ODOMETRY, self._stamp_ns):
            warnings.append(f"The odometry is left out: {disagreement}.")
        if abs(self.time_offset_s - self._settings.time_offset_s) > MIN_REPORTED_OFFSET_S:
            direction = "behind" if self.time_offset_s > 0 else "ahead of"
            warnings.append(
                f"The camera's stamps are {abs(self.time_offset_s):.1f} s {direction} the IMU's, "
                "and are corrected. Stamp each image at its exposure, or set camera.time_offset_s."
            )
        return list(filter(None, warnings))

    def _is_excluded(self, source: Propagation, stamp_ns: int) -> bool:
        return stamp_ns < self._excluded_until_ns.get(source, stamp_ns)

    def _is_imu_admitted(self, stamp_ns: int) -> bool:
        if self._gyro_fault or self._is_excluded(Propagation.IMU, stamp_ns):
            return False
        return len(self.imu.samples) > 0

    def _update_camera(self, frame: Frame) -> None:
        camera, mounting, lever_arm_m = (
            self.camera,
            frame.R_body_from_camera,
            frame.camera_in_body_m,
        )
        if mounting is not None and np.isfinite(mounting).all():
            if self._first_mounting is None:
                self._first_mounting = mounting
            has_moved = bool(np.abs(mounting - self._first_mounting).max() > GIMBAL_MOVEMENT_RAD)
            camera = replace(
                camera, R_body_from_camera=mounting, is_gimbal=camera.is_gimbal or has_moved
            )
        if lever_arm_m is not None and np.isfinite(lever_arm_m).all():
            camera = replace(camera, camera_in_body_m=lever_arm_m)
        if lens := frame.lens:
            side = math.sqrt(lens.width_px * lens.height_px / (lens.fx_px * lens.fy_px))
            camera = replace(camera, footprint_per_range=side, focal_sigma=lens.focal_sigma)
        self.camera = camera

    def _describe_gyro_fault(self, diagnosis: GyroDiagnosis) -> str:
        if diagnosis.scale is not None:
            unit = ", as degrees per second would be" if 35 < diagnosis.scale < 90 else ""
            return f"its rates are {diagnosis.scale:.2g} times the images'{unit}. Publish rad/s"
        if (axes := diagnosis.R_gyro_from_body) is None:
            return ""
        remedy = "Publish it in forward-left-up axes"
        if diagnosis.is_rotation_complete and np.linalg.det(axes) > 0:
            remedy += f", or set {format_mounting(axes @ self.camera.R_body_from_camera)}"
        return f"its axes do not match the camera's mounting. {remedy}"
