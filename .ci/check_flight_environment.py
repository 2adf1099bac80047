"""Locate the stored test frames with the flight libraries alone, and import the node's core."""

import importlib
import json
import pkgutil
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
FIXTURE = ROOT / "test/maps/format_1"
FLIGHT_PACKAGES = ("navigate", "integrity", "messages", "autopilot")
MAX_ERROR_M = 8.0
"""The bound that test/maps/test_store.py sets on the same frames."""


def main() -> None:
    sys.path.insert(0, str(ROOT))
    from agcosplace_ros import Localizer, Settings, read_frame
    from agcosplace_ros.core.geo import compute_distance_m

    for package in FLIGHT_PACKAGES:
        for module in pkgutil.walk_packages([str(ROOT / "agcosplace_ros" / package)]):
            importlib.import_module(f"agcosplace_ros.{package}.{module.name}")
    localizer = Localizer.open(FIXTURE / "map", Settings(engine="onnx"))
    for name, truth in json.loads((FIXTURE / "truth.json").read_text()).items():
        result = localizer.process(read_frame(FIXTURE / name))
        assert result.fix, f"{name}: {result.status}"
        error_m = compute_distance_m(truth, (result.fix.latitude, result.fix.longitude))
        assert error_m < MAX_ERROR_M, f"{name}: {error_m:.1f} m off"
        print(f"Python {sys.version.split()[0]}, numpy {np.__version__}: {name} {error_m:.1f} m")


if __name__ == "__main__":
    main()
