"""The default map directory."""

import os
from pathlib import Path


def get_default_map_path() -> Path:
    return Path(os.environ.get("ROS_HOME") or "~/.ros").expanduser() / "agcosplace" / "map"
