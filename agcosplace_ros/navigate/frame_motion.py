"""Adds a frame's image motion to its step, and recognises frames that say nothing of motion."""

import math
import zlib
from dataclasses import dataclass, replace

from agcosplace_ros.core.records import Frame, Reason
from agcosplace_ros.localize.preprocessing import is_blank
from agcosplace_ros.maps.terrain import Terrain
from agcosplace_ros.navigate.filter.estimator import is_motion_contradicted
from agcosplace_ros.navigate.filter.ground import MIN_HEIGHT_M
from agcosplace_ros.navigate.filter.state import VELOCITY, FilterState
from agcosplace_ros.navigate.sensors.optical_flow import OpticalFlow, is_sensor_noise
from agcosplace_ros.navigate.steps import Step

MAX_LINK_S = 4.5
"""Two frame intervals at 0.5 Hz. Over longer, the ground in view has mostly changed."""
MAX_PASSED_OVER_S = 0.25
"""A keyframe this young survives one frame that cannot be linked, which may be corrupt."""
MOVING_FLOW_RAD, UNKNOWN_SPEED_SIGMA_M_S = 0.005, 10.0
"""About one pixel at the working size; and half the sigma of a velocity not yet measured."""


@dataclass(frozen=True)
class FrameMotion:
    step: Step
    fault: Reason | None = None
    """`NO_TEXTURE` or `FROZEN_CAMERA`: the frame must not be matched either."""
    key_stamp_ns: int = 0
    """On the camera's clock, if `step` has motion."""


class MotionDetector:
    def __init__(self, terrain: Terrain) -> None:
        self.flow = OpticalFlow()
        self._terrain = terrain
        self._checksum: int | None = None
        self._is_frozen = self._has_passed_over = False

    def add_motion(self, frame: Frame, step: Step, state: FilterState | None) -> FrameMotion:
        """`state` is the track before `step`, which tells a hover from a frozen image."""
        checksum, previous_checksum = zlib.crc32(frame.image[::8].tobytes()), self._checksum
        self._checksum = checksum
        if is_blank(frame.image) or is_sensor_noise(frame.image):
            return FrameMotion(step, Reason.NO_TEXTURE)
        if checksum == previous_checksum:
            return FrameMotion(step, Reason.FROZEN_CAMERA)
        assert frame.lens is not None
        key_ns = self.flow.keyframe.stamp_ns if self.flow.keyframe else frame.stamp_ns
        gap_s, is_moving = (frame.stamp_ns - key_ns) / 1e9, False
        if state:
            distance_m = math.hypot(*state.mean[VELOCITY]) * gap_s
            is_moving = distance_m > MOVING_FLOW_RAD * max(state.height_m, MIN_HEIGHT_M)
            is_moving |= state.variances[VELOCITY].max() > UNKNOWN_SPEED_SIGMA_M_S**2
            # A track that the map no longer confirms may have locked on to what stands still.
            is_moving |= state.has_map_pose and state.surface_noise_m2_s3 > 0
        motion, keyframe = self.flow.measure_motion(
            frame.image, frame.lens, frame.stamp_ns, is_moving
        )
        if motion is None or not motion.is_still:
            self._is_frozen = False
        elif state and not self._is_frozen and not state.is_before_take_off:
            # It stays frozen while it stays still, since the gate widens as the track coasts.
            still_step = replace(step, motion=motion)
            self._is_frozen = is_motion_contradicted(state, still_step, self._terrain)
        if self._is_frozen:
            return FrameMotion(step, Reason.FROZEN_CAMERA)
        motion = motion if gap_s <= MAX_LINK_S else None
        is_young = 0 < gap_s < MAX_PASSED_OVER_S
        self._has_passed_over = motion is None and is_young and not self._has_passed_over
        if not self._has_passed_over:
            self.flow.adopt_keyframe(keyframe)
        step = replace(step, motion=motion, is_keyframe=not self._has_passed_over)
        return FrameMotion(step, None, key_ns)
