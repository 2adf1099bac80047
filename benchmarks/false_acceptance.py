"""How often an orthophoto map gives a fix for ground that it does not hold.

    python benchmarks/false_acceptance.py WORK --map TILE... --frames TILE... --count 3000

Frames are rendered from one set of tiles, at any heading, and localized in a map of another.
With the same ground in both sets (from other years), it scores the true locations instead.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from scipy.stats import beta

from agcosplace_ros.core import geo
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.records import Frame
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.mapping.build import build_map
from agcosplace_ros.simulate.camera import SimulatedCamera

LENS = Lens.from_focal_length(320, 240, 230)
HEIGHTS_M = (50, 85)
TILT_SIGMA_DEG = 5
MARGIN_M = 65


def render_frame(
    camera: SimulatedCamera, rng: np.random.Generator
) -> tuple[Frame, tuple[float, float]]:
    west, south, east, north = camera.raster.get_bounds(camera.zone)
    for _ in range(100):
        position_m = rng.uniform(
            (west + MARGIN_M, south + MARGIN_M), (east - MARGIN_M, north - MARGIN_M)
        )
        attitude = geo.make_enu_from_body(rng.uniform(0, 360), *rng.normal(0, TILT_SIGMA_DEG, 2))
        image = camera.render_image(
            *position_m, rng.uniform(*HEIGHTS_M), attitude @ geo.make_body_from_camera()
        )
        if image.any(axis=2).mean() > 0.98:
            break
    return Frame(image, lens=LENS), camera.zone.to_latlon(*position_m)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path, help="the map is kept here, and reused")
    parser.add_argument("--map", type=Path, nargs="+", required=True)
    parser.add_argument("--frames", type=Path, nargs="+", required=True)
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=0)
    args = parser.parse_args()
    if not args.work_directory.exists():
        build_map(args.map, args.work_directory)
    localizer = Localizer.open(args.work_directory, Settings(threads=args.threads))
    rng, scores, errors_m, false_fixes = np.random.default_rng(args.seed), [], [], 0
    for path, fraction in zip(
        args.frames, np.array_split(range(args.count), len(args.frames)), strict=True
    ):
        camera = SimulatedCamera(path, LENS)
        for _ in fraction:
            frame, truth = render_frame(camera, rng)
            result = localizer.process(frame)
            scores.append(result.agreement)
            if fix := result.fix:
                errors_m.append(geo.compute_distance_m(truth, (fix.latitude, fix.longitude)))
                false_fixes += errors_m[-1] > min(100, max(25, 3.5 * fix.sigma_m))
    figures = {
        "frames": args.count,
        "fixes": len(errors_m),
        "within_25m": 100 * sum(error_m < 25 for error_m in errors_m) / args.count,
        "median_m": float(np.median(errors_m)) if errors_m else None,
        "false_fixes": false_fixes,
        "false_percent_at_most": 100 * beta.ppf(0.95, false_fixes + 1, args.count - false_fixes),
        "score_percentiles": {
            p: round(np.percentile(scores, p), 3) for p in (5, 10, 25, 50, 90, 99, 99.9, 100)
        },
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
