"""The estimated and true tracks as GeoJSON and as TUM trajectories."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.replay.score import is_false_fix

POINTS_PER_LINE = 5000
TUM_HEADER = "# stamp x y z qx qy qz qw; metres from {:.3f} E, {:.3f} N, {:.3f} up in UTM {}\n"


def format_seconds(stamp_ns: int) -> str:
    """Format exactly: a float would lose the nanoseconds."""
    seconds, nanoseconds = divmod(abs(stamp_ns), 10**9)
    return f"{'-' if stamp_ns < 0 else ''}{seconds}.{nanoseconds:09}"


def format_tum_line(
    stamp_ns: int, xyz_m: Sequence[float] | Array, grid_heading_deg: float | None
) -> str:
    half_yaw = 0 if grid_heading_deg is None else math.radians(90 - grid_heading_deg) / 2
    position = " ".join(f"{value:.3f}" for value in xyz_m)
    quaternion = f"0 0 {math.sin(half_yaw):.6f} {math.cos(half_yaw):.6f}"
    return f"{format_seconds(stamp_ns)} {position} {quaternion}\n"


def find_runs(present: Array) -> Array:
    """Return the (start, end) indices of each run of True."""
    return np.flatnonzero(np.diff(present, prepend=False, append=False)).reshape(-1, 2)


def write_geojson(path: Path, log: Array) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        for index, feature in enumerate(_generate_features(log)):
            file.write((",\n" if index else "\n") + json.dumps(feature))
        file.write("\n]}\n")


def _generate_features(log: Array) -> Iterator[dict[str, Any]]:
    for track, prefix in (("estimate", ""), ("truth", "true_")):
        for start, end in find_runs(~np.isnan(log[f"{prefix}latitude"])):
            for first in range(start, max(end - 1, start + 1), POINTS_PER_LINE):
                yield _make_feature(
                    log[first : min(first + POINTS_PER_LINE + 1, end)], prefix, track
                )
    for index in np.flatnonzero(is_false_fix(log["error_m"], log["sigma_m"])):
        error_m = round(float(log["error_m"][index]), 1)
        yield _make_feature(log[index : index + 1], "", "false_fix", error_m=error_m)


def _make_feature(records: Array, prefix: str, track: str, **properties: float) -> dict[str, Any]:
    points = np.column_stack([records[f"{prefix}longitude"], records[f"{prefix}latitude"]]).round(8)
    kind, coordinates = ("LineString", points) if len(points) > 1 else ("Point", points[0])
    start_s, end_s = records["time_s"][[0, -1]].round(3).tolist()
    return {
        "type": "Feature",
        "properties": {"track": track, "start_s": start_s, "end_s": end_s, **properties},
        "geometry": {"type": kind, "coordinates": coordinates.tolist()},
    }
