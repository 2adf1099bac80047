"""Visual positioning for drones. See docs/python.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agcosplace_ros.autopilot.settings import AutopilotSettings as AutopilotSettings
    from agcosplace_ros.core.errors import InputError as InputError
    from agcosplace_ros.core.lens import Lens as Lens
    from agcosplace_ros.core.records import Fix as Fix
    from agcosplace_ros.core.records import Frame as Frame
    from agcosplace_ros.core.records import ImuSample as ImuSample
    from agcosplace_ros.core.records import OdometrySample as OdometrySample
    from agcosplace_ros.core.records import Result as Result
    from agcosplace_ros.core.settings import CameraSettings as CameraSettings
    from agcosplace_ros.core.settings import InitialPositionSettings as InitialPositionSettings
    from agcosplace_ros.core.settings import Settings as Settings
    from agcosplace_ros.core.settings import TrackingSettings as TrackingSettings
    from agcosplace_ros.integrity.status import GpsFix as GpsFix
    from agcosplace_ros.integrity.status import IntegrityStatus as IntegrityStatus
    from agcosplace_ros.integrity.tracker import Tracker as Tracker
    from agcosplace_ros.localize.localizer import Localizer as Localizer
    from agcosplace_ros.mapping.build import add_to_map as add_to_map
    from agcosplace_ros.mapping.build import build_map as build_map
    from agcosplace_ros.mapping.options import BuildOptions as BuildOptions
    from agcosplace_ros.replay.calibration.result import Calibration as Calibration
    from agcosplace_ros.replay.calibration.run import calibrate as calibrate
    from agcosplace_ros.replay.options import GpsFault as GpsFault
    from agcosplace_ros.replay.route_check.options import RouteCheckOptions as RouteCheckOptions
    from agcosplace_ros.replay.route_check.run import check_route as check_route
    from agcosplace_ros.replay.run import ReplayOptions as ReplayOptions
    from agcosplace_ros.replay.run import replay_recording as replay_recording
    from agcosplace_ros.sources.photos.reader import read_frame as read_frame
    from agcosplace_ros.sources.recordings.frame_source import RecordingOptions as RecordingOptions

# Resolved on first use, so that importing the package loads no heavy library.
_MODULES = {
    "AutopilotSettings": "autopilot.settings",
    "BuildOptions": "mapping.options",
    "Calibration": "replay.calibration.result",
    "CameraSettings": "core.settings",
    "Fix": "core.records",
    "Frame": "core.records",
    "GpsFault": "replay.options",
    "GpsFix": "integrity.status",
    "ImuSample": "core.records",
    "InitialPositionSettings": "core.settings",
    "InputError": "core.errors",
    "IntegrityStatus": "integrity.status",
    "Lens": "core.lens",
    "Localizer": "localize.localizer",
    "OdometrySample": "core.records",
    "RecordingOptions": "sources.recordings.frame_source",
    "ReplayOptions": "replay.run",
    "Result": "core.records",
    "RouteCheckOptions": "replay.route_check.options",
    "Settings": "core.settings",
    "Tracker": "integrity.tracker",
    "TrackingSettings": "core.settings",
    "add_to_map": "mapping.build",
    "build_map": "mapping.build",
    "calibrate": "replay.calibration.run",
    "check_route": "replay.route_check.run",
    "read_frame": "sources.photos.reader",
    "replay_recording": "replay.run",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
