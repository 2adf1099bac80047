"""A simulated inertial measurement unit, derived from a flight's true poses."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import ImuSample
from agcosplace_ros.simulate.options import FlightOptions
from agcosplace_ros.simulate.route import GRAVITY_M_S2

if TYPE_CHECKING:
    from agcosplace_ros.simulate.flight import TruePose

# Assumed for a consumer MEMS unit. Rows: the gyroscope in rad/s and the accelerometer in m/s2.
BIAS_SIGMAS = np.array([[0.002], [0.05]])
NOISE_DENSITIES = np.array([[2e-4], [7e-3]])
BIAS_RANDOM_WALKS = np.array([[2e-5], [1e-3]])


def generate_imu_samples(
    compute_pose: Callable[[float], "TruePose"],
    measure_attitude: Callable[["TruePose", np.random.Generator], Array],
    options: FlightOptions,
    jump_at_s: float | None,
) -> Iterator[ImuSample]:
    """Each sample is the mean over one period centred on its stamp. A jump is not sensed."""
    rng, period_s = np.random.default_rng([options.seed, 2]), 1 / options.imu_rate_hz
    biases: Array = BIAS_SIGMAS * rng.standard_normal((2, 3))
    before, exact = compute_pose(0), np.array([[0, 0, 0], [0, 0, GRAVITY_M_S2]])
    for index in range(math.ceil(options.duration_s * options.imu_rate_hz - 1e-6)):
        pose = compute_pose(index * period_s)
        after = compute_pose(min((index + 0.5) * period_s, options.duration_s))
        if jump_at_s is None or not before.time_s < jump_at_s <= after.time_s:
            exact = _differentiate_poses(before, pose, after)
        biases = biases + BIAS_RANDOM_WALKS * math.sqrt(period_s) * rng.standard_normal((2, 3))
        noise: Array = NOISE_DENSITIES / math.sqrt(period_s) * rng.standard_normal((2, 3))
        rate, force = exact + options.imu_noise * (biases + noise)
        yield ImuSample(pose.stamp_ns, rate, force, measure_attitude(pose, rng))
        before = after


def _differentiate_poses(before: "TruePose", pose: "TruePose", after: "TruePose") -> Array:
    """Return the angular velocity and the specific force at `pose`, as rows in body axes."""
    interval_s = after.time_s - before.time_s
    step = before.R_enu_from_body.T @ after.R_enu_from_body
    # For so small a rotation, the antisymmetric part is the rotation vector.
    rate = (step - step.T)[[2, 0, 1], [1, 2, 0]] / (2 * interval_s)
    acceleration = (after.velocity_enu_m_s - before.velocity_enu_m_s) / interval_s
    return np.array([rate, pose.R_enu_from_body.T @ (acceleration + (0, 0, GRAVITY_M_S2))])
