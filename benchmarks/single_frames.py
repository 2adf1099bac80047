"""Single simulated frames against a map of the same raster, blurred to 0.6 m and recoloured.

Frames are taken from 50 to 200 m, at any heading, tilted up to 20 degrees, with shifted colours.
The localizer gets the lens, but no attitude, height or order. Of every four frames, two look
anywhere, one at a corner where map tiles meet, and one at the edge of the imagery, so that up to
half of it is black.
"""

import argparse
import json
import math
import sys
import time
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from degraded_map import apply_gamma, build_degraded_map
from tqdm import tqdm

from agcosplace_ros.core.geo import (
    Array,
    compute_distance_m,
    make_axis_rotation,
    make_enu_from_camera,
)
from agcosplace_ros.core.lens import CALIBRATED_FOCAL_SIGMA, Lens
from agcosplace_ros.core.records import Frame
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.maps.store import Map
from agcosplace_ros.replay.score import compute_accuracy
from agcosplace_ros.simulate.camera import SimulatedCamera
from agcosplace_ros.simulate.route import ClearanceMap

LENS = Lens.from_focal_length(1280, 720, 640 / math.tan(math.radians(35)), CALIBRATED_FOCAL_SIGMA)
HEIGHTS_M, MAX_TILT_DEG = (50, 200), 20
LOCATIONS = ("anywhere", "seam", "anywhere", "edge")


class FrameGenerator:
    def __init__(self, raster: Path, site: Map, seed: int) -> None:
        self._camera, self._rng = SimulatedCamera(raster, LENS), np.random.default_rng(seed)
        self._clearance = ClearanceMap(self._camera.raster)
        self._ground_m = self._clearance.list_clear_points(1)
        self._corners_m = (
            site.views.footprint_centre_m[:, :2] + site.views.footprint_side_m[:, None] / 2
        )

    def render_frame(self, location: str) -> tuple[Array, tuple[float, float], float]:
        """An image, with the true position and height of its camera."""
        rng = self._rng
        for _ in range(200):
            height_m = rng.uniform(*HEIGHTS_M)
            tilt_direction = make_axis_rotation(2, rng.uniform(0, 360))
            tilt = (
                tilt_direction
                @ make_axis_rotation(0, rng.uniform(0, MAX_TILT_DEG))
                @ tilt_direction.T
            )
            attitude = tilt @ make_enu_from_camera(rng.uniform(0, 360), -90, 0)
            if len(targets_m := self._list_targets_m(location, height_m * LENS.cy_px / LENS.fy_px)):
                axis = attitude[:, 2]
                east_m, north_m = rng.choice(targets_m) + axis[:2] / axis[2] * height_m
                image = self._camera.render_image(east_m, north_m, height_m, attitude)
                if image.any(axis=2).mean() >= 0.5:
                    return (
                        self._recolour(image),
                        self._camera.zone.to_latlon(east_m, north_m),
                        height_m,
                    )
        raise SystemExit("The raster has too little imagery for these frames.")

    def _list_targets_m(self, location: str, half_side_m: float) -> Array:
        points_m = self._corners_m if location == "seam" else self._ground_m
        inside = self._clearance.get_clearance_m(points_m) >= half_side_m
        return points_m[~inside if location == "edge" else inside]

    def _recolour(self, image: Array) -> Array:
        gains = self._rng.uniform(0.8, 1.15) * self._rng.uniform(0.85, 1.15, 3)
        image = apply_gamma(cv2.transform(image, np.diag(gains)), self._rng.uniform(0.75, 1.3))
        noise = 3 * self._rng.standard_normal(image.shape, np.float32)
        return np.clip(image + noise, 0, 255).astype(np.uint8)


def summarize_rows(rows: list[dict[str, Any]]) -> dict[str, Any]:
    error_m, sigma_m = (np.array([row[key] for row in rows]) for key in ("error_m", "sigma_m"))
    scored = compute_accuracy(error_m, sigma_m, np.ones(len(rows), bool))
    scored["median_ms"] = float(np.median([row["ms"] for row in rows]))
    rounded = {k: v and round(v, 2) for k, v in scored.items() if "truth" not in k}
    return rounded | {"statuses": Counter(row["status"] for row in rows)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("raster", type=Path)
    parser.add_argument(
        "work_directory", type=Path, help="The degraded raster and map are kept here."
    )
    parser.add_argument("--frames", type=int, default=400, help="(default: 400)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with redirect_stdout(sys.stderr):
        localizer = Localizer.open(build_degraded_map(args.raster, args.work_directory))
    generator = FrameGenerator(args.raster, localizer.map, args.seed)
    groups: dict[str, list[dict[str, Any]]] = {}
    for index in tqdm(range(args.frames), unit="frame", disable=None):
        location = LOCATIONS[index % len(LOCATIONS)]
        image, truth, height_m = generator.render_frame(location)
        started_s = time.perf_counter()
        result = localizer.process(Frame(image, lens=LENS))
        fix = result.fix
        row = {
            "ms": 1000 * (time.perf_counter() - started_s),
            "status": result.status,
            "error_m": compute_distance_m(truth, (fix.latitude, fix.longitude))
            if fix
            else math.nan,
            "sigma_m": fix.sigma_m if fix else math.nan,
        }
        lowest_m = 50 * int(height_m // 50)
        for group in ("all", location, f"from_{lowest_m:03}_to_{lowest_m + 50}_m"):
            groups.setdefault(group, []).append(row)
    results = {group: summarize_rows(rows) for group, rows in sorted(groups.items())}
    print(json.dumps({"simulated": True, "seed": args.seed} | results, indent=2))


if __name__ == "__main__":
    main()
