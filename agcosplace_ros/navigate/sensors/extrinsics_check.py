"""Detects stated extrinsics that map matches keep contradicting, and suggests the true ones."""

import math
from collections import deque

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.navigate.rotations import align_heading, compute_rotation_vector, make_rotation
from agcosplace_ros.navigate.steps import Step

MATCH_COUNT, MIN_MATCH_COUNT = 15, 6
"""About as many seconds; assumed to outlast a manoeuvre."""
MAX_TILT_ERROR_RAD, MAX_HEADING_ERROR_RAD = math.radians(8), math.radians(25)
"""Assumed: more than a disturbed compass, and than the 6 degrees of real oblique matches."""
MAX_FLIGHT_TILT_RAD = math.radians(28)
"""With no attitude the body is taken as level, and it may really lean this far for long."""
MAX_SCATTER = 0.3
"""A wrong mounting gives the same error in every match. Hills and manoeuvres do not."""


class ExtrinsicsCheck:
    def __init__(self) -> None:
        self._errors: deque[Array] = deque(maxlen=MATCH_COUNT)
        self.warning = ""

    def add_match(self, R_map_from_camera: Array, step: Step, is_stated_gimbal: bool) -> None:
        """`is_stated_gimbal` says that the mounting is a gimbal's angles from the horizon."""
        if step.camera.is_gimbal and not is_stated_gimbal:
            return
        mounting, attitude = step.camera.R_body_from_camera, step.attitude
        attitude = None if is_stated_gimbal else attitude
        R_map_from_body = attitude.R_enu_from_body if attitude else np.eye(3)
        if not (attitude and attitude.has_heading):
            R_map_from_body = align_heading(R_map_from_body, R_map_from_camera @ mounting.T)
        error = R_map_from_body.T @ R_map_from_camera @ mounting.T
        errors = self._errors
        errors.append(error)
        if len(errors) < MIN_MATCH_COUNT:
            return
        # Deviations from the newest are averaged, since an error near 180 degrees has no one sign.
        deviations_rad = np.array([compute_rotation_vector(each @ error.T) for each in errors])
        median_rad = np.median(deviations_rad, axis=0)
        scatter_rad = float(np.median(np.linalg.norm(deviations_rad - median_rad, axis=1)))
        error = make_rotation(median_rad) @ error
        tilt_rad = math.acos(min(max(error[2, 2], -1), 1))
        heading_rad = abs(math.atan2(error[1, 0] - error[0, 1], error[0, 0] + error[1, 1]))
        max_tilt_rad = MAX_FLIGHT_TILT_RAD
        if is_stated_gimbal or attitude:
            max_tilt_rad = max(MAX_TILT_ERROR_RAD, 3 * attitude.tilt_sigma_rad if attitude else 0)
        is_wrong = tilt_rad > max_tilt_rad or heading_rad > MAX_HEADING_ERROR_RAD
        self.warning = ""
        if is_wrong and scatter_rad < MAX_SCATTER * max(tilt_rad, heading_rad):
            self.warning = (
                "Map matches contradict the camera's mounting. They suggest "
                f"{format_mounting(error @ mounting)}; `agcosplace calibrate` measures it."
            )


def format_mounting(R_body_from_camera: Array) -> str:
    """Return the `camera` settings for a rotation: the inverse of `make_body_from_camera`."""
    right, down, axis = R_body_from_camera.T
    if abs(right[2]) < math.sin(math.radians(4)):
        # Looking down, yaw and roll are one rotation; users state it as yaw.
        yaw_rad, roll_rad = math.atan2(-right[0], -right[1]), 0.0
        pitch_rad = math.atan2(axis[2], -down[2])
    else:
        yaw_rad, roll_rad = math.atan2(-axis[1], axis[0]), math.atan2(-right[2], -down[2])
        pitch_rad = math.atan2(axis[2], math.hypot(*axis[:2]))
    yaw, pitch, roll = (round(math.degrees(angle)) for angle in (yaw_rad, pitch_rad, roll_rad))
    return f"camera.yaw_deg {yaw}, camera.pitch_deg {pitch} and camera.roll_deg {roll}"
