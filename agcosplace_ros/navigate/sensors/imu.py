"""IMU samples: the checks that need no other sensor, and integration between two stamps."""

import math
from itertools import pairwise

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import ImuSample
from agcosplace_ros.navigate.rotations import (
    UP,
    blend_rotations,
    compute_aligning_vector,
    make_rotation,
)
from agcosplace_ros.navigate.sensors.sample_buffer import SampleBuffer
from agcosplace_ros.navigate.steps import BodyAttitude, ImuIncrement

GRAVITY_M_S2 = 9.81
RATES, FORCES = slice(0, 3), slice(3, 6)
CAPACITY = 12_000
"""30 s at 400 Hz: longer than a default track coasts."""
MAX_GAP_S, MAX_EXTRAPOLATION_S = 0.25, 0.12
"""Assumed. The noise grows with the gap; beyond these the step does without the IMU."""
MAX_CLOCK_OFFSET_S = 2.0
MAX_INCREMENT_S = 0.1
"""The integration is of first order in the rotation, so it restarts this often."""
CHECK_WINDOW_S = 1.0
GYRO_NOISE_RAD2_S, ACCELEROMETER_NOISE_M2_S3 = 4e-4**2, 0.02**2
"""Floors, assumed for a MEMS unit in flight. Vibration above them is measured from the samples."""
UNSAMPLED_RATE_RAD_S2, UNSAMPLED_FORCE_M_S3 = 1.0, 10.0
"""Assumed: how fast the readings may change between samples."""
SATURATION_LEVELS = np.repeat([2.1, 15.0], 3)
"""Just under the narrowest ranges in use, 125 degrees per second and 1.6 g."""
SATURATED_SAMPLE_COUNT = 4
"""Noise does not repeat its exact peak this often in a second."""
MAX_RATE_RAD_S, MAX_FORCE_M_S2 = 1e4, 1e6
"""Beyond any unit that a driver might use by mistake."""
REST_TURN_RAD, REST_SPEED_M_S = 0.002, 0.04
"""Assumed: the most that the integrals of an IMU on the ground stray from a line in a second."""
ORIENTATION_TOLERANCE_S = 0.15
ORIENTATION_SIGMA_RAD, FORCE_DIRECTION_SIGMA_RAD = math.radians(2), math.radians(7)
"""Assumed: an attitude filter's tilt, and a second's mean force in flight."""


class ImuBuffer:
    def __init__(self) -> None:
        self.samples = SampleBuffer(6, CAPACITY)
        """Rows of angular velocity and specific force."""
        self._orientations = SampleBuffer(9, CAPACITY)
        self._invalid_count = 0

    def add_sample(self, sample: ImuSample) -> None:
        orientation = sample.R_enu_from_body
        if orientation is not None and abs(np.vdot(orientation, orientation) - 3) < 0.1:
            self._orientations.add_sample(sample.stamp_ns, np.ravel(orientation))
        if sample.angular_velocity_rad_s is None or sample.specific_force_m_s2 is None:
            return
        row = np.concatenate([sample.angular_velocity_rad_s, sample.specific_force_m_s2])
        rate_rad_s, force_m_s2 = math.hypot(*row[RATES]), math.hypot(*row[FORCES])
        if not (rate_rad_s < MAX_RATE_RAD_S and force_m_s2 < MAX_FORCE_M_S2):
            self._invalid_count += 1
        elif force_m_s2:  # A driver that gives only an orientation may leave zeros.
            self.samples.add_sample(sample.stamp_ns, row)
            self._invalid_count = 0

    def find_fault(self, stamp_ns: int) -> str:
        """Return why the samples around `stamp_ns` are wrong; empty if they are right or absent."""
        if self._invalid_count > SATURATED_SAMPLE_COUNT:
            return "its rates or accelerations are not finite. Check its driver"
        if not len(self.samples):
            return ""
        return _find_value_fault(self._get_recent_samples(stamp_ns)[1])

    def find_timing_fault(self, stamp_ns: int) -> str:
        """Return why there is no sample near `stamp_ns`; empty if there is, or none was sent."""
        if not len(self.samples) or self.samples.get_neighbours(stamp_ns, MAX_GAP_S):
            return ""
        if self.samples.stamps_ns[0] > stamp_ns + MAX_CLOCK_OFFSET_S * 1e9:
            return "its stamps are ahead of the camera's. Put both on one clock"
        return "it is silent, late, or stamped behind the camera. Check its driver and its clock"

    def integrate_samples(self, start_ns: int, end_ns: int) -> tuple[ImuIncrement, ...]:
        """Return increments that span the interval; none if the samples do not cover it."""
        times_s, rows = self.samples.get_window(start_ns, end_ns)
        duration_s = (end_ns - start_ns) / 1e9
        if not len(rows) or duration_s <= 0:
            return ()
        uncovered_s = max(times_s[0], duration_s - times_s[-1], 0)
        gap_s = float(np.diff(times_s).max(initial=0))
        if uncovered_s > MAX_EXTRAPOLATION_S or gap_s > MAX_GAP_S:
            return ()
        noise = self._estimate_noise(end_ns, max(gap_s / 2, uncovered_s))
        count = max(round(duration_s / MAX_INCREMENT_S), 1)
        spans_s = pairwise(duration_s * index / count for index in range(count + 1))
        return tuple(_integrate(times_s, rows, *span_s, noise) for span_s in spans_s)

    def get_attitude(self, stamp_ns: int, use_force: bool) -> BodyAttitude | None:
        """Return the IMU's orientation, or with `use_force` the tilt that gravity suggests."""
        if neighbours := self._orientations.get_neighbours(stamp_ns, ORIENTATION_TOLERANCE_S):
            before, after, fraction = neighbours
            rotation = blend_rotations(before.reshape(3, 3), after.reshape(3, 3), fraction)
            return BodyAttitude(rotation, ORIENTATION_SIGMA_RAD, has_heading=True)
        if not use_force:
            return None
        force_m_s2 = self._get_recent_samples(stamp_ns)[1][:, FORCES].mean(axis=0)
        rotation = make_rotation(compute_aligning_vector(force_m_s2, UP))
        return BodyAttitude(rotation, FORCE_DIRECTION_SIGMA_RAD, has_heading=False)

    def is_at_rest(self, stamp_ns: int) -> bool:
        """Integrals are compared, not samples, since spinning rotors shake a parked aircraft."""
        times_s, rows = self._get_recent_samples(stamp_ns)
        if len(rows) < 2:
            return False
        mean = rows.mean(axis=0)
        strays = np.abs(np.cumsum((rows - mean)[1:] * np.diff(times_s)[:, None], axis=0)).max(0)
        is_steady = strays[RATES].max() < REST_TURN_RAD and strays[FORCES].max() < REST_SPEED_M_S
        is_unaccelerated = abs(math.hypot(*mean[FORCES]) - GRAVITY_M_S2) < 0.4
        return bool(is_steady and is_unaccelerated and math.hypot(*mean[RATES]) < 0.03)

    def _get_recent_samples(self, stamp_ns: int) -> tuple[Array, Array]:
        return self.samples.get_window(stamp_ns - round(CHECK_WINDOW_S * 1e9), stamp_ns)

    def _estimate_noise(self, stamp_ns: int, unsampled_s: float) -> tuple[float, float]:
        """Return the noise densities of the gyro and the accelerometer."""
        times_s, rows = self._get_recent_samples(stamp_ns)
        gyro = GYRO_NOISE_RAD2_S + UNSAMPLED_RATE_RAD_S2**2 * unsampled_s**3 / 3
        accelerometer = ACCELEROMETER_NOISE_M2_S3 + UNSAMPLED_FORCE_M_S3**2 * unsampled_s**3 / 3
        if len(rows) < 2:
            return gyro, accelerometer
        changes = rows[1:] - rows[:-1]
        densities = (changes * changes).sum(0) * (times_s[-1] - times_s[0]) / len(changes) ** 2 / 2
        return gyro + densities[RATES].max(), accelerometer + densities[FORCES].max()


def _find_value_fault(rows: Array) -> str:
    force_m_s2 = rows[:, FORCES].mean(axis=0)
    magnitude_m_s2 = math.hypot(*force_m_s2)
    if not 0.3 < magnitude_m_s2 / GRAVITY_M_S2 < 4:
        return f"its mean acceleration is {magnitude_m_s2:.3g}. Publish m/s^2, gravity included"
    if force_m_s2[2] < 0.5 * magnitude_m_s2:
        return "gravity is not along its z axis. Publish it in forward-left-up axes, or give TF"
    magnitudes = np.abs(rows)
    peaks = magnitudes.max(axis=0)
    is_clipped = (magnitudes == peaks).sum(axis=0) >= SATURATED_SAMPLE_COUNT
    if (is_clipped & (peaks > SATURATION_LEVELS)).any():
        return "it is saturated. Widen its range, or damp its vibration"
    return ""


def _integrate(
    times_s: Array, rows: Array, start_s: float, end_s: float, noise: tuple[float, float]
) -> ImuIncrement:
    """Integrate the piecewise linear signal by the midpoint rule."""
    inner_s = times_s[times_s.searchsorted(start_s, "right") : times_s.searchsorted(end_s)]
    edges_s = np.concatenate([[start_s], inner_s, [end_s]])
    middles_s, spans_s = (edges_s[1:] + edges_s[:-1]) / 2, edges_s[1:] - edges_s[:-1]
    values = np.array([np.interp(middles_s, times_s, column) for column in rows.T])
    turns_rad, impulses_m_s = values[RATES] * spans_s, values[FORCES] * spans_s
    angles_rad = turns_rad.cumsum(axis=1) - turns_rad / 2
    remaining_s = end_s - middles_s
    return ImuIncrement(
        end_s - start_s,
        turns_rad.sum(axis=1) + _sum_cross_products(angles_rad, turns_rad) / 2,
        impulses_m_s.sum(axis=1) + _sum_cross_products(angles_rad, impulses_m_s),
        impulses_m_s @ remaining_s + _sum_cross_products(angles_rad, impulses_m_s * remaining_s),
        *noise,
    )


def _sum_cross_products(first: Array, second: Array) -> Array:
    """For two (3, N) arrays."""
    (_, xy, xz), (yx, _, yz), (zx, zy, _) = (first @ second.T).tolist()
    return np.array([yz - zy, zx - xz, xy - yx])
