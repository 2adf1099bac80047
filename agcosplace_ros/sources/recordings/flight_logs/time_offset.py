"""The offset between a camera's clock and a flight log's, from the motion that both record.

For each trial offset the log predicts the shift and rotation between consecutive frames. Their
correlation with the measured ones does not depend on the focal length, the height of the ground
or the camera's rotation about its axis, none of which need be known.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from agcosplace_ros.core import geo
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.settings import CameraSettings
from agcosplace_ros.sources.recordings.flight_logs.image_motion import ImageMotion
from agcosplace_ros.sources.recordings.flight_logs.log import (
    MAX_POSITION_GAP_S,
    FlightLog,
    interpolate_table,
)

GRID_STEP_S = 0.01
COARSE_STRIDE = 10
"""The coarse search steps by 0.1 s, under half of the shortest interval between frames."""
PAIRS_PER_ATTEMPT = 300
"""75 s of video. If that decides, the rest of the recording is not decoded."""
MIN_PAIR_COUNT = 15
PEAK_RADIUS_S = 1.0
"""The best offset must beat every offset that is further from it than this."""
MIN_SCORE, MIN_SCORE_MARGIN = 2.0, 0.8
"""In nats for each pair of frames. On simulated flights the true offset scored 3.0 or more, and led
by 1.7 or more; another flight's log scored up to 1.3, and led by up to 0.6."""
MIN_TOTAL_MARGIN = 25.0
"""Raises the margin for fewer than 30 pairs, which agree by chance more easily; assumed."""
MIN_MOTION = 0.002
"""Half a pixel, in focal lengths or radians. Less variation than this is noise."""
MIN_HEIGHT_M, MIN_DESCENT = 3.0, 0.2
"""Bound the predicted shift on the ground and for a camera that looks at the horizon."""


@dataclass(frozen=True)
class _CameraPath:
    """The log's camera poses every `GRID_STEP_S`, NaN where unknown."""

    R_enu_from_camera: Array
    position_m: Array
    centre_m: Array
    """Where the optical axis meets the ground."""

    @classmethod
    def from_log(cls, log: FlightLog, camera: CameraSettings) -> "_CameraPath":
        times_s = np.arange(0, log.duration_s, GRID_STEP_S)
        rotations = log.interpolate_camera_attitudes(times_s, camera)
        position_m = np.zeros((len(times_s), 3))
        if len(fixes := log.gps[np.isfinite(log.gps[:, 1:3]).all(axis=1)]):
            positions = fixes[:, 1:3].tolist()
            offsets_m = [geo.compute_offset_m(positions[0], position) for position in positions]
            table = np.column_stack([fixes[:, 0], offsets_m])
            position_m[:, :2] = interpolate_table(table, times_s, MAX_POSITION_GAP_S)
        position_m[:, 2] = np.fmax(log.interpolate_heights_m(times_s), MIN_HEIGHT_M)
        axes = rotations[:, :, 2]
        descent: Array = np.maximum(-axes[:, 2:], MIN_DESCENT)
        centre_m: Array = position_m + axes * position_m[:, 2:] / descent
        return cls(*(values.astype(np.float32) for values in (rotations, position_m, centre_m)))

    def predict_motion(self, starts: Array, ends: Array) -> tuple[Array, Array]:
        """Return `ImageMotion.shift` and `.rotation_sine` between two arrays of grid indices."""
        first, second = self.R_enu_from_camera[starts], self.R_enu_from_camera[ends]
        rays = np.einsum("nij,ni->nj", second, self.centre_m[starts] - self.position_m[ends])
        shifts = (rays[:, 0] + 1j * rays[:, 1]) * (1 / np.maximum(rays[:, 2], 1))
        sines = second[:, :, 1] * first[:, :, 0] - second[:, :, 0] * first[:, :, 1]
        return shifts, sines.sum(axis=1) / 2


def estimate_time_offset_s(
    motions: Iterable[ImageMotion], first_stamp_ns: int, log: FlightLog, camera: CameraSettings
) -> float | None:
    """Return the log's time at `first_stamp_ns`, or None if no offset is clearly the best."""
    path, batch = _CameraPath.from_log(log, camera), list[ImageMotion]()
    for motion in motions:
        batch.append(motion)
        if len(batch) == PAIRS_PER_ATTEMPT:
            if (offset_s := _search_offsets(batch, first_stamp_ns, path)) is not None:
                return offset_s
            # Consecutive attempts overlap, so that a turn is never split between two.
            del batch[: PAIRS_PER_ATTEMPT * 2 // 3]
    return _search_offsets(batch, first_stamp_ns, path) if len(batch) >= MIN_PAIR_COUNT else None


def _search_offsets(
    motions: Sequence[ImageMotion], first_stamp_ns: int, path: _CameraPath
) -> float | None:
    stamps_ns = np.array([(motion.start_ns, motion.end_ns) for motion in motions]) - first_stamp_ns
    indices = np.rint(stamps_ns / 1e9 / GRID_STEP_S).astype(int)
    # The log may begin after the first of these frames, or end before the last.
    offsets = np.arange(0, len(path.position_m), COARSE_STRIDE) - int(np.median(indices))
    scores = _score_offsets(motions, indices, offsets, path)
    best = offsets[scores.argmax()]
    fine_offsets = best + np.arange(-COARSE_STRIDE, COARSE_STRIDE + 1)
    fine_scores = _score_offsets(motions, indices, fine_offsets, path)
    runner_up = scores[np.abs(offsets - best) * GRID_STEP_S > PEAK_RADIUS_S].max(initial=0)
    min_margin = max(MIN_SCORE_MARGIN, MIN_TOTAL_MARGIN / len(motions))
    if scores.max() < MIN_SCORE or scores.max() - runner_up < min_margin:
        return None
    return float(fine_offsets[fine_scores.argmax()] * GRID_STEP_S)


def _score_offsets(
    motions: Sequence[ImageMotion], indices: Array, offsets: Array, path: _CameraPath
) -> Array:
    """Return the mutual information of measured and predicted motion, for each of `offsets`."""
    measured = np.array([(motion.shift, motion.rotation_sine) for motion in motions])
    # Clipping limits the weight of a wrong image match or a GPS glitch.
    limits = np.maximum(2 * np.percentile(np.abs(measured), 95, axis=0), 10 * MIN_MOTION)
    measured = _clip_magnitudes(measured, limits)
    counts, sums = np.zeros(len(offsets)), np.zeros((5, len(offsets), 2), complex)
    for (start, end), actual in zip(indices, measured, strict=True):
        rows = np.flatnonzero(
            (offsets >= -min(start, end)) & (offsets < len(path.position_m) - max(start, end))
        )
        predicted = np.column_stack(path.predict_motion(start + offsets[rows], end + offsets[rows]))
        is_known = np.isfinite(predicted).all(axis=1)
        rows, predicted = rows[is_known], _clip_magnitudes(predicted[is_known], limits)
        counts[rows] += 1
        terms = actual, predicted, abs(actual) ** 2, abs(predicted) ** 2, actual * predicted.conj()
        for total, term in zip(sums, terms, strict=True):
            total[rows] += term
    mean_a, mean_p, square_a, square_p, product = sums / np.maximum(counts, 1)[:, None]
    variances = [
        square.real - abs(mean) ** 2 + MIN_MOTION**2 / 4
        for square, mean in ((square_a, mean_a), (square_p, mean_p))
    ]
    correlations = (product - mean_a * mean_p.conj()) / np.sqrt(variances[0] * variances[1])
    # The shift has two dimensions and the rotation one.
    shift_information = -np.log1p(-(abs(correlations[:, 0]) ** 2))
    rotation_information = -np.log1p(-(np.maximum(correlations[:, 1].real, 0) ** 2)) / 2
    is_overlapping = counts >= len(motions) / 2
    return (shift_information + rotation_information) * is_overlapping * counts / len(motions)


def _clip_magnitudes(values: Array, limits: Array) -> Array:
    return values * (limits / np.maximum(np.abs(values), limits))
