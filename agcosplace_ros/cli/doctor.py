"""Check ROS, the map, the engine, the camera and the autopilot, and print each remedy."""

import argparse
import time
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from agcosplace_ros.cli.options import add_settings_arguments, load_settings
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.ros.presence import describe_ros
from agcosplace_ros.ros.settings import NodeSettings

if TYPE_CHECKING:
    from agcosplace_ros.ros.tools.probe import CameraSample

CHECKED_SETTINGS = (
    *("map", "engine", "threads", "model", "image_topic", "camera", "frame_id"),
    *("autopilot", "initial_position"),
)
NOT_CAMERA_FAULTS = ("calibration", "clocks")
"""The first is the lens's check, and the second is corrected."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--wait-s",
        type=float,
        default=5,
        metavar="N",
        help="How long to wait for a frame. (default: %(default)s)",
    )
    add_settings_arguments(parser, NodeSettings, only=CHECKED_SETTINGS)


def run(args: argparse.Namespace) -> int:
    settings = load_settings(args, NodeSettings)
    checks = SetupChecks(settings, args.wait_s)
    ros = run_check("ROS", describe_ros)
    passed = [ros, run_check("map", checks.check_map), run_check("engine", checks.check_engine)]
    passed.append(
        ros and run_check("camera", checks.check_camera) and run_check("lens", checks.check_lens)
    )
    if settings.autopilot.url:
        passed.append(checks.check_autopilot())
    return 0 if all(passed) else 1


def run_check(name: str, check: Callable[[], str]) -> bool:
    try:
        passed, text = True, check()
    except (InputError, OSError) as error:
        passed, text = False, str(error)
    except ImportError as error:
        passed, text = False, f"{error}. Install the package again, as docs/install.md shows."
    print_finding(name, passed, text)
    return passed


def print_finding(name: str, passed: bool, text: str) -> None:
    print(f"{'ok' if passed else 'FAIL':4}  {name:9}  {text}", flush=True)


class SetupChecks:
    """Each says what it found, or raises `InputError` with the remedy."""

    def __init__(self, settings: NodeSettings, wait_s: float) -> None:
        self._settings, self._wait_s = settings, wait_s

    def check_map(self) -> str:
        from agcosplace_ros.localize.localizer import Localizer

        site_map = Localizer.open(self._settings.map_path, self._settings).map
        site_map.verify_checksums()
        return (
            f"{site_map.path}: {len(site_map)} views in UTM zone {site_map.zone}, every file intact"
        )

    def check_engine(self) -> str:
        import numpy as np

        from agcosplace_ros.inference.engines import open_stored_descriptor
        from agcosplace_ros.inference.shipped import get_shipped_weights_path

        weights = get_shipped_weights_path()
        if not weights.is_file():
            raise InputError(f"{weights}: the shipped model is missing. Install the package again.")
        descriptor = open_stored_descriptor(weights.with_name, weights.name, self._settings)
        times_s = []
        for _ in range(5):
            start_s = time.perf_counter()
            descriptor.describe_images([np.zeros((480, 640, 3), np.uint8)])
            times_s.append(time.perf_counter() - start_s)
        return f"{descriptor.engine.name} describes a frame in {min(times_s) * 1e3:.0f} ms"

    def check_camera(self) -> str:
        sample = self._camera_sample
        height, width = sample.frame.image.shape[:2]
        found = f"{sample.publisher_info}: {width} x {height} at about {sample.rate_hz:.0f} Hz"
        faults = [text for kind, text in sample.warnings.items() if kind not in NOT_CAMERA_FAULTS]
        if faults:
            raise InputError(" ".join([f"{found}.", *faults]))
        return ". ".join(filter(None, [found, sample.warnings.get("clocks")]))

    def check_lens(self) -> str:
        from agcosplace_ros.localize.preprocessing import preprocess_frame

        sample = self._camera_sample
        if "calibration" in sample.warnings:
            raise InputError(sample.warnings["calibration"])
        preprocess_frame(sample.frame, [])
        if sample.frame.lens:
            return f"from the {sample.lens_source}; extrinsics from {sample.extrinsics_source}"
        return "unknown; with CameraInfo or camera.calibration, fixes are tighter"

    def check_autopilot(self) -> bool:
        """Print a line for the link, the firmware and each wrong parameter."""
        from agcosplace_ros.autopilot.inspection import inspect_autopilot

        try:
            findings = inspect_autopilot(self._settings.autopilot, self._settings)
        except InputError as error:
            findings = [(False, str(error))]
        for passed, text in findings:
            print_finding("autopilot", passed, text)
        return all(passed for passed, _ in findings)

    @cached_property
    def _camera_sample(self) -> "CameraSample":
        from agcosplace_ros.ros.tools.probe import sample_camera

        return sample_camera(self._settings, self._wait_s)
