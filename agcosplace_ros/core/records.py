"""Records passed between the layers: sensor samples, survey photos, results and estimates."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum

from agcosplace_ros.core.geo import Array, compute_worst_axis_sigma
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.text import escape_control_characters

SIGMAS_FOR_95_PERCENT = 2.45
"""The radius, in sigmas, of the circle that holds 95% of a two-dimensional normal error."""


@dataclass(frozen=True)
class Frame:
    """One camera image with its calibration, tilt and height. It never holds a position."""

    image: Array
    """(height, width, 3) uint8 RGB."""
    stamp_ns: int = 0
    lens: Lens | None = None
    """For this image, or for the same view at another size."""
    down_in_camera: Array | None = None
    """Gravity's unit direction in the optical frame. Yaw is left out: our fixes can steer it."""
    height_m: float | None = None
    """Above the ground or the take-off point, so only a hint."""
    R_body_from_camera: Array | None = None
    """At the exposure, from TF or a gimbal. None takes the `camera` settings."""
    camera_in_body_m: Array | None = None
    """The lever arm: forward, left and up. None takes the `camera` settings."""


@dataclass(frozen=True)
class ImuSample:
    """In the body's forward-left-up axes. A field is None if the sensor does not give it."""

    stamp_ns: int
    angular_velocity_rad_s: Array | None = None
    specific_force_m_s2: Array | None = None
    """(0, 0, 9.81) when level and at rest."""
    R_enu_from_body: Array | None = None


@dataclass(frozen=True)
class OdometrySample:
    """The body's pose in a frame that has z up and any origin and heading."""

    stamp_ns: int
    position_m: Array
    R_odom_from_body: Array


@dataclass(frozen=True)
class Geotag:
    latitude: float
    longitude: float
    altitude_m: float | None = None
    """In whatever datum the source used."""
    height_agl_m: float | None = None
    """Above the ground or the take-off point."""
    R_enu_from_camera: Array | None = None
    """The logged attitude, for the upright image, with true north."""


@dataclass(frozen=True)
class SurveyPhoto:
    name: str
    """Unique within one survey."""
    geotag: Geotag
    lens: Lens | None
    load: Callable[[int], Array]
    """Return the upright RGB image, limited to the given side in pixels. Raises `FrameError`."""


@dataclass(frozen=True)
class Skipped:
    name: str
    reason: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", escape_control_characters(self.name))
        object.__setattr__(self, "reason", escape_control_characters(self.reason))


class FixKind(str, Enum):
    POSE = "pose"
    PLACE = "place"
    TRACKED = "tracked"
    UNVERIFIED = "unverified"
    """The best match's geotag, as in the paper. For offline evaluation only."""


class Reason(str, Enum):
    """Why a frame has no fix."""

    BAD_FRAME = "bad_frame"
    NO_TEXTURE = "no_texture"
    NO_MATCH = "no_match"
    AMBIGUOUS = "ambiguous"
    WEAK_GEOMETRY = "weak_geometry"
    TOO_UNCERTAIN = "too_uncertain"
    CONTRADICTS_TRACK = "contradicts_track"
    FROZEN_CAMERA = "frozen_camera"
    CAMERA_SILENT = "camera_silent"

    @property
    def explanation(self) -> str:
        return _EXPLANATIONS[self]


_EXPLANATIONS = {
    Reason.BAD_FRAME: "The image could not be read or used.",
    Reason.NO_TEXTURE: "The image is blank, dark or too blurred to match.",
    Reason.NO_MATCH: "Nothing in the map matched: the ground is outside it, bare or changed.",
    Reason.AMBIGUOUS: "More than one place in the map looks like this.",
    Reason.WEAK_GEOMETRY: "The place matched, but the matches do not settle where the camera is.",
    Reason.TOO_UNCERTAIN: "The position's uncertainty is past the limit.",
    Reason.CONTRADICTS_TRACK: "The match disagrees with the track, and no other supports it yet.",
    Reason.FROZEN_CAMERA: "The camera is repeating one image.",
    Reason.CAMERA_SILENT: "No frames are arriving.",
}


@dataclass(frozen=True)
class Fix:
    kind: FixKind
    latitude: float
    longitude: float
    altitude_m: float
    """Always finite, in the map's datum; its variance covers an unknown datum or terrain."""
    east_m: float
    north_m: float
    """In the map's UTM zone."""
    covariance_enu_m2: Array
    """3 x 3, about true east and north."""
    heading_deg: float | None = None
    """Clockwise from true north: the body's, or the camera's when `camera.gimbal` is set."""
    heading_sigma_deg: float | None = None
    velocity_enu_m_s: Array | None = None
    """(3,), about true east and north; only on a track."""
    velocity_sigma_m_s: float | None = None
    confirmations: int = 1
    """How many map matches agree on this position or on the track that led to it."""

    @property
    def sigma_m(self) -> float:
        """The standard deviation along the worst horizontal axis."""
        return compute_worst_axis_sigma(self.covariance_enu_m2)


@dataclass(frozen=True)
class Candidate:
    """A retrieved view, not yet verified."""

    view: int
    similarity: float
    east_m: float
    north_m: float
    altitude_m: float
    grid_heading_deg: float | None


@dataclass(frozen=True)
class Match:
    """Verified correspondences, as (N, 2) fractions of each image's width and height."""

    view: int
    in_frame: Array
    in_view: Array


@dataclass(frozen=True)
class Result:
    """A fix, or the reason for none."""

    stamp_ns: int
    fix: Fix | None = None
    reason: Reason | None = None
    candidates: tuple[Candidate, ...] = ()
    """Best first. Empty when this frame was not matched against the map."""
    match: Match | None = None
    stage_ms: dict[str, float] = field(default_factory=dict)
    agreement: float = 0.0
    """On an orthophoto: the inlier fraction of the best pose candidate."""
    note: str = ""
    """A message for the user, such as a track restart or the cause of `BAD_FRAME`."""
    match_stamp_ns: int | None = None
    """From a `Tracker`: the stamp of the frame that `candidates` and `match` belong to."""

    @property
    def status(self) -> str:
        """The kind of fix, or the reason for none."""
        outcome = self.fix.kind if self.fix else self.reason
        assert outcome is not None
        return str(outcome.value)


class NavigationState(str, Enum):
    INITIALIZING = "initializing"
    TENTATIVE = "tentative"
    CONFIRMED = "confirmed"
    DEAD_RECKONING = "dead_reckoning"
    """A confirmed track with no recent map match."""
    LOST = "lost"


class Propagation(str, Enum):
    """What carries the estimate from one frame to the next."""

    IMU = "imu"
    ODOMETRY = "odometry"
    MOTION_MODEL = "motion_model"


@dataclass(frozen=True)
class Estimate:
    """The navigator's answer at one instant. GPS has no part in it."""

    stamp_ns: int
    """On the clock of the IMU and GPS: a frame's stamp plus `time_offset_s`."""
    state: NavigationState
    fix: Fix | None = None
    """None exactly in `INITIALIZING` and `LOST`. Its covariance includes the map's offset."""
    reason: Reason | None = None
    """Why `fix` is None."""
    map_sigma_m: float = 0.0
    """The part of each horizontal axis's error that is the map's offset."""
    altitude_datum_sigma_m: float = 0.0
    """Likewise for the altitude."""
    match_age_s: float = math.inf
    independent_view_count: float = 0.0
    """Map matches discounted by their overlap: one, plus the footprints flown while matching."""
    is_from_initial_position: bool = False
    reset_count: int = 0
    """Increases whenever another track takes over, so that the position may have stepped."""
    propagation: Propagation = Propagation.MOTION_MODEL
    time_offset_s: float = 0.0
    focal_scale: float = 1.0
    """The estimated focal length over the stated one."""
    R_enu_from_body: Array | None = None
    warnings: tuple[str, ...] = ()
    """The sensor and calibration faults in force, each as one line with its remedy."""
