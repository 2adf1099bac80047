"""A simulated flight: the frames of a fixed camera, an IMU's samples, and the true poses."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array, make_body_from_camera, make_enu_from_body
from agcosplace_ros.core.lens import CALIBRATED_FOCAL_SIGMA, Lens
from agcosplace_ros.core.records import Frame, ImuSample
from agcosplace_ros.simulate.camera import HAZE_RGB, SimulatedCamera, compute_utm_scale
from agcosplace_ros.simulate.imu import generate_imu_samples
from agcosplace_ros.simulate.options import FlightOptions
from agcosplace_ros.simulate.route import STEP_S, ClearanceMap, RouteGenerator
from agcosplace_ros.sources.rasters.raster import Bounds

START_NS = 1_750_000_000 * 10**9
GUST_DEG = 1.5  # Assumed, for a multirotor in light wind.
MAX_CLIMB_GRADIENT = 0.2  # Assumed: 2.4 m/s at the default speed.
NOISE_MARGIN_PX = 256  # 65,536 offsets of the noise field, so that frames rarely share one.


@dataclass(frozen=True)
class TruePose:
    """The simulated ground is at altitude zero, so the height is the altitude too."""

    time_s: float
    latitude: float
    longitude: float
    east_m: float
    north_m: float
    """In the raster's UTM zone."""
    height_agl_m: float
    velocity_enu_m_s: Array
    heading_deg: float
    """Clockwise from true north."""
    pitch_deg: float
    roll_deg: float
    blind: bool
    camera_pitch_deg: float = -90

    @property
    def stamp_ns(self) -> int:
        return START_NS + round(self.time_s * 1e9)

    @cached_property
    def R_enu_from_body(self) -> Array:
        return make_enu_from_body(self.heading_deg, self.pitch_deg, self.roll_deg)

    @property
    def R_body_from_camera(self) -> Array:
        return make_body_from_camera(pitch_deg=self.camera_pitch_deg)

    @property
    def R_enu_from_camera(self) -> Array:
        return self.R_enu_from_body @ self.R_body_from_camera


class _SmoothSignal:
    """A smooth seeded signal between -1 and 1, whose RMS is `RMS`."""

    RMS = 1 / math.sqrt(6)

    def __init__(self, rng: np.random.Generator, shortest_period_s: float) -> None:
        self._frequencies_rad_s = 2 * math.pi / (shortest_period_s * rng.uniform(1, 3, 3))
        self._phases = rng.uniform(0, 2 * math.pi, 3)

    def __call__(self, time_s: float) -> float:
        return float(np.sin(self._frequencies_rad_s * time_s + self._phases).mean())

    def compute_rate(self, time_s: float) -> float:
        return float(
            (
                self._frequencies_rad_s * np.cos(self._frequencies_rad_s * time_s + self._phases)
            ).mean()
        )


class Flight:
    """Iterates over (Frame, TruePose). `compute_pose` gives the truth without rendering.

    `blind_s` holds the (start, end) of intervals in cloud. At `jump_at_s` the aircraft is moved
    to the furthest valid position. `bounds_m` keeps the view inside a part of the raster.
    """

    def __init__(
        self,
        raster_path: Path,
        options: FlightOptions,
        blind_s: Sequence[tuple[float, float]] = (),
        jump_at_s: float | None = None,
        bounds_m: Bounds | None = None,
    ) -> None:
        self.options, self._blind_s, self._jump_at_s = options, blind_s, jump_at_s
        focal_px = options.width_px / 2 / math.tan(math.radians(options.field_of_view_deg) / 2)
        self.lens = Lens.from_focal_length(
            options.width_px, options.height_px, focal_px, CALIBRATED_FOCAL_SIGMA
        )
        self.camera = SimulatedCamera(raster_path, self.lens)
        rng = np.random.default_rng(options.seed)
        self._height_amplitude_m = options.height_m * options.height_change
        climb_s = 2 * math.pi * self._height_amplitude_m / (MAX_CLIMB_GRADIENT * options.speed_m_s)
        self._height = _SmoothSignal(rng, max(climb_s, 20))
        self._gusts = [_SmoothSignal(rng, 2) for _ in range(2)]
        self._exposure, self._blur = _SmoothSignal(rng, 6), _SmoothSignal(rng, 1)
        self._sensor_errors = [_SmoothSignal(rng, 10) for _ in range(3)]
        max_height_m = options.height_m + self._height_amplitude_m
        view_radius_m = (
            max_height_m * math.hypot(options.width_px, options.height_px) / 2 / focal_px
        )
        clearance_map, bank = (
            ClearanceMap(self.camera.raster, bounds_m),
            math.radians(options.max_bank_deg),
        )
        look_ahead_m = max_height_m * math.tan(math.radians(90 + options.camera_pitch_deg))
        generator = RouteGenerator(
            clearance_map, options.speed_m_s, bank, max_height_m, view_radius_m, look_ahead_m, rng
        )
        self._routes = [(0.0, generator.generate_route(options.duration_s))]
        if jump_at_s is not None and jump_at_s < options.duration_s:
            departure_m = self._routes[0][1][int(jump_at_s / STEP_S), :2]
            self._routes.append(
                (jump_at_s, generator.generate_route(options.duration_s - jump_at_s, departure_m))
            )

    def __len__(self) -> int:
        return max(round(self.options.duration_s * self.options.rate_hz), 1)

    def __iter__(self) -> Iterator[tuple[Frame, TruePose]]:
        rng = np.random.default_rng([self.options.seed, 1])
        # New noise for each frame would cost more than rendering it, so one field is shifted.
        shape = self.lens.height_px + NOISE_MARGIN_PX, self.lens.width_px + NOISE_MARGIN_PX, 3
        noise = 128.5 + self.options.noise * rng.standard_normal(shape, np.float32)
        noise_field = np.clip(noise, 0, 255).astype(np.uint8)
        for index in range(len(self)):
            pose = self.compute_pose(index / self.options.rate_hz)
            x, y = rng.integers(NOISE_MARGIN_PX, size=2)
            image = self._render_frame(
                pose, noise_field[y : y + self.lens.height_px, x : x + self.lens.width_px]
            )
            yield Frame(image, pose.stamp_ns, self.lens, *self._simulate_sensors(pose, rng)), pose

    def generate_imu_samples(self) -> Iterator[ImuSample]:
        if not self.options.imu_rate_hz:
            return iter(())
        return generate_imu_samples(
            self.compute_pose, self._measure_attitude, self.options, self._jump_at_s
        )

    def generate_events(self) -> Iterator[ImuSample | tuple[Frame, TruePose]]:
        """Yield IMU samples and frames in time order. A sample precedes a frame of its stamp."""

        def get_stamp_ns(event: ImuSample | tuple[Frame, TruePose]) -> int:
            return (event[0] if isinstance(event, tuple) else event).stamp_ns

        streams: list[Iterator[ImuSample | tuple[Frame, TruePose]]]
        streams = [self.generate_imu_samples(), iter(self)]
        return iter(heapq.merge(*streams, key=get_stamp_ns))

    def compute_pose(self, time_s: float) -> TruePose:
        start_s, route = [entry for entry in self._routes if entry[0] <= time_s][-1]
        step, fraction = divmod((time_s - start_s) / STEP_S, 1)
        state = route[int(step)] * (1 - fraction) + route[int(step) + 1] * fraction
        east_m, north_m, grid_heading, bank = state.tolist()
        zone = self.camera.zone
        latitude, longitude = zone.to_latlon(east_m, north_m)
        heading = grid_heading + math.radians(zone.compute_convergence_deg(latitude, longitude))
        speed_m_s = self.options.speed_m_s / compute_utm_scale(east_m)
        climb_m_s = self._height_amplitude_m * self._height.compute_rate(time_s)
        return TruePose(
            time_s,
            latitude,
            longitude,
            east_m,
            north_m,
            self.options.height_m + self._height_amplitude_m * self._height(time_s),
            np.array([speed_m_s * math.sin(heading), speed_m_s * math.cos(heading), climb_m_s]),
            math.degrees(heading) % 360,
            math.degrees(math.atan2(climb_m_s, speed_m_s)) + GUST_DEG * self._gusts[0](time_s),
            math.degrees(bank) + GUST_DEG * self._gusts[1](time_s),
            any(start <= time_s < end for start, end in self._blind_s),
            self.options.camera_pitch_deg,
        )

    def _render_frame(self, pose: TruePose, noise: Array) -> Array:
        if pose.blind:
            image: Array = np.full(noise.shape, HAZE_RGB, np.uint8)
        else:
            position_m = pose.east_m, pose.north_m, pose.height_agl_m
            image = self.camera.render_image(*position_m, pose.R_enu_from_camera)
        if blur_px := self.options.blur_px * (1 + self._blur(pose.time_s) / 2):
            size = 2 * math.ceil(2 * blur_px) + 1
            image = cv2.GaussianBlur(image, (size, size), blur_px)
        gain = 1 + self.options.exposure_change * self._exposure(pose.time_s)
        return cv2.addWeighted(image, gain, noise, 1, -128)

    def _simulate_sensors(self, pose: TruePose, rng: np.random.Generator) -> tuple[Array, float]:
        """Return the measured direction of gravity in the camera, and the measured height."""
        errors = self._sample_sensor_errors(pose, rng)
        attitude = self._perturb_attitude(pose, errors)
        down_in_camera = -(attitude @ pose.R_body_from_camera)[2]
        return down_in_camera, pose.height_agl_m + errors[2] * self.options.height_noise_m

    def _sample_sensor_errors(self, pose: TruePose, rng: np.random.Generator) -> list[float]:
        """Return unit errors of pitch, roll and height. Most of each is correlated in time."""
        drifts = np.array([drift(pose.time_s) for drift in self._sensor_errors]) / _SmoothSignal.RMS
        return list((0.8 * drifts + 0.6 * rng.standard_normal(3)).tolist())

    def _perturb_attitude(self, pose: TruePose, errors: Sequence[float]) -> Array:
        return make_enu_from_body(
            pose.heading_deg,
            pose.pitch_deg + errors[0] * self.options.attitude_noise_deg,
            pose.roll_deg + errors[1] * self.options.attitude_noise_deg,
        )

    def _measure_attitude(self, pose: TruePose, rng: np.random.Generator) -> Array:
        if not self.options.attitude_noise_deg:
            return pose.R_enu_from_body
        return self._perturb_attitude(pose, self._sample_sensor_errors(pose, rng))
