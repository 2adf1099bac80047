"""The offset from the map to GPS, as a Gaussian process over delayed samples.

A sample counts only after `COMMIT_DELAY_S`, so a drifting receiver is compared with where it was
before the drift, and the samples that the drift has touched can be discarded.
"""

import math
import statistics
from dataclasses import dataclass

import numpy as np

from agcosplace_ros.core.geo import Array, compute_worst_axis_sigma
from agcosplace_ros.core.records import Estimate

SAMPLE_PERIOD_S = 1.0
"""Faster samples add nothing: their errors are correlated."""
COMMIT_DELAY_S = 20.0
"""A drift of 0.4 m/s passes the default limit of 8 m before any of it is committed."""
EARLY_DELAY_FRACTION = 0.6
"""Early in a flight the delay is this fraction of the time so far, to reduce the uncertainty."""
ANCHOR_SAMPLE_COUNT = 3
"""The first samples are committed at once, since there is nothing to compare with until then."""
MAX_SAMPLE_COUNT = 64
"""Bounds the cost of a fit. Old samples are thinned, so the whole flight stays represented."""
ALTITUDE_SAMPLE_COUNT = 9
"""The datum is the median of the newest samples, since GPS altitude drifts (assumed)."""

VARIATION_SIGMA_M, VARIATION_LENGTH_M, VARIATION_TIME_S = 2.0, 1000.0, 600.0
"""The map's distortion over distance, and a healthy receiver's drift over time (assumed)."""
GPS_NOISE_M = 0.5
"""A healthy receiver's short-term noise (assumed). A faulty one could overstate its own."""
GPS_LATENCY_SIGMA_S = 0.1
"""Receivers deliver a fix 0.1 to 0.2 s late, and many drivers stamp it on arrival."""
VISION_CORRELATION_S = 5.0
"""Consecutive matches share most of their ground, and so their error (assumed)."""
FORWARD_BIAS_FRACTION = 0.7
"""The part of vision's own sigma that may persist along the line of sight (assumed)."""


@dataclass(frozen=True)
class OffsetQuery:
    """The conditions on which the difference between GPS and vision depends."""

    time_s: float
    position_m: Array
    velocity_m_s: Array
    forward: Array
    """The heading as an (east, north) unit vector, or zero if unknown."""
    relative_covariance_m2: Array
    """2 x 2, of vision relative to the map."""
    sigma_m: float
    """Along the worst axis of `relative_covariance_m2`."""
    map_sigma_m: float
    time_offset_s: float

    @classmethod
    def from_estimate(cls, estimate: Estimate, time_s: float) -> "OffsetQuery":
        fix = estimate.fix
        assert fix is not None
        covariance = fix.covariance_enu_m2[:2, :2]
        smallest_variance = np.trace(covariance) - fix.sigma_m**2
        map_variance = min(estimate.map_sigma_m**2, smallest_variance)
        relative = covariance - map_variance * np.eye(2)
        forward = np.zeros(2)
        if fix.heading_deg is not None:
            heading_rad = math.radians(fix.heading_deg)
            forward = np.array([math.sin(heading_rad), math.cos(heading_rad)])
        return cls(
            time_s,
            np.array([fix.east_m, fix.north_m]),
            np.zeros(2) if fix.velocity_enu_m_s is None else fix.velocity_enu_m_s[:2],
            forward,
            relative,
            compute_worst_axis_sigma(relative + 1e-9 * np.eye(2)),
            estimate.map_sigma_m,
            estimate.time_offset_s,
        )


@dataclass(frozen=True)
class OffsetSample:
    query: OffsetQuery
    difference_m: Array
    """(east, north) from vision to GPS."""
    altitude_difference_m: float | None


@dataclass(frozen=True)
class OffsetPrediction:
    offset_m: Array
    covariance_m2: Array


class MapOffset:
    def __init__(self, prior_sigma_m: float) -> None:
        self._prior_variance = prior_sigma_m**2
        self._samples: list[OffsetSample] = []
        self._committed_count = 0
        self._features = np.empty((0, 0))
        self._precision = self._weights = self._velocity_weights = self._shift_weights = np.empty(0)

    @property
    def is_known(self) -> bool:
        return self._committed_count > 0

    def add_sample(self, sample: OffsetSample) -> None:
        time_s = sample.query.time_s
        if not self._samples or time_s - self._samples[-1].query.time_s >= SAMPLE_PERIOD_S:
            self._samples.append(sample)
            self.commit_samples(time_s)

    def commit_samples(self, time_s: float) -> None:
        if not self._samples:
            return
        delay_s = min(
            COMMIT_DELAY_S, EARLY_DELAY_FRACTION * (time_s - self._samples[0].query.time_s)
        )
        count = sum(time_s - sample.query.time_s >= delay_s for sample in self._samples)
        count = max(count, min(len(self._samples), ANCHOR_SAMPLE_COUNT))
        if count <= self._committed_count:
            return
        while count > MAX_SAMPLE_COUNT:
            times_s = np.array([sample.query.time_s for sample in self._samples[:count]])
            relative_gaps = (times_s[2:] - times_s[:-2]) / (time_s - times_s[1:-1])
            del self._samples[1 + int(relative_gaps.argmin())]
            count -= 1
        self._committed_count = count
        self._fit_samples()

    def roll_back(self, faulty: OffsetSample) -> None:
        """Discard the pending samples, and those after the onset of a ramp to `faulty`."""
        if not self.is_known:
            return
        samples = [*self._samples, faulty]
        times_s = np.array([sample.query.time_s for sample in samples])
        differences_m = np.array([sample.difference_m for sample in samples])
        # Least squares of a constant followed by a ramp, for each possible onset.
        ramps = np.maximum(times_s - times_s[:-1, None], 0)
        ramps -= ramps.mean(axis=1, keepdims=True)
        explained = ((ramps @ differences_m) ** 2).sum(axis=1) / ((ramps**2).sum(axis=1) + 1e-9)
        self._committed_count = min(self._committed_count, int(explained.argmax()) + 1)
        del self._samples[self._committed_count :]
        self._fit_samples()

    def predict_offset(self, query: OffsetQuery, include_latency: bool) -> OffsetPrediction:
        """Predict GPS minus vision with `include_latency`, and truth minus vision without it."""
        features = _make_features([query])
        if not include_latency:
            features[:, _VELOCITY] = 0
        cross = self._compute_kernel(features, self._features)
        # Samples taken with another camera time offset are converted to the present one.
        weights = self._weights + query.time_offset_s * self._velocity_weights - self._shift_weights
        covariance = self._compute_kernel(features, features) - cross @ self._precision @ cross.T
        return OffsetPrediction(cross @ weights, covariance)

    def get_altitude_offset_m(self) -> float | None:
        samples = self._samples[: self._committed_count][-ALTITUDE_SAMPLE_COUNT:]
        known_m = [s.altitude_difference_m for s in samples if s.altitude_difference_m is not None]
        return statistics.median(known_m) if known_m else None

    def _fit_samples(self) -> None:
        samples = self._samples[: self._committed_count]
        self._features = features = _make_features([sample.query for sample in samples])
        times_s, sigmas_m = features[:, _TIME], features[:, _SIGMA]
        correlation = np.exp(-np.abs(times_s[:, None] - times_s) / VISION_CORRELATION_S)
        noise = np.outer(sigmas_m, sigmas_m) * correlation + GPS_NOISE_M**2 * np.eye(len(samples))
        kernel = self._compute_kernel(features, features) + np.kron(noise, np.eye(2))
        self._precision = np.linalg.inv(kernel)
        time_offsets_s = np.array([[sample.query.time_offset_s] for sample in samples])
        self._weights = self._precision @ np.concatenate([s.difference_m for s in samples])
        self._velocity_weights = self._precision @ features[:, _VELOCITY].ravel()
        self._shift_weights = self._precision @ (features[:, _VELOCITY] * time_offsets_s).ravel()

    def _compute_kernel(self, first: Array, second: Array) -> Array:
        """Return the covariance of interleaved (east, north) offsets at two sets of features."""
        steps = first[:, None, :3] - second[:, :3]
        separation = np.hypot(steps[..., 1], steps[..., 2]) / VARIATION_LENGTH_M
        separation += np.abs(steps[..., _TIME]) / VARIATION_TIME_S
        # The map's sigma differs between a track from an initial position and one from matches.
        isotropic = first[:, _MAP_SIGMA, None] * second[:, _MAP_SIGMA] + self._prior_variance
        isotropic += VARIATION_SIGMA_M**2 * np.exp(-separation)
        kernel = first[:, _VELOCITY].reshape(-1, 1) * second[:, _VELOCITY].ravel()
        kernel *= GPS_LATENCY_SIGMA_S**2
        kernel += first[:, _FORWARD].reshape(-1, 1) * second[:, _FORWARD].ravel()
        kernel[::2, ::2] += isotropic
        kernel[1::2, 1::2] += isotropic
        return kernel


_TIME, _SIGMA, _MAP_SIGMA, _VELOCITY, _FORWARD = 0, 3, 4, slice(5, 7), slice(7, 9)


def _make_features(queries: list[OffsetQuery]) -> Array:
    return np.array(
        [
            [
                query.time_s,
                *query.position_m,
                query.sigma_m,
                query.map_sigma_m,
                *query.velocity_m_s,
                *(FORWARD_BIAS_FRACTION * query.sigma_m * query.forward),
            ]
            for query in queries
        ]
    )
