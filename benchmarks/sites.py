"""Accuracy on real sites, and that nothing from elsewhere gets a fix.

python benchmarks/sites.py WORK SITE...      (each SITE holds survey/ and flight/)

A flight photo gives the localizer its pixels and its lens, and nothing else. Its GPS tag is the
truth. Maps are kept in WORK and reused.
"""

import json
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from agcosplace_ros import Frame, Localizer, build_map
from agcosplace_ros.core import geo
from agcosplace_ros.replay.score import Summary, compute_accuracy
from agcosplace_ros.sources.photos.reader import find_photos, read_frame, read_geotag
from agcosplace_ros.sources.rasters.discovery import find_imagery
from agcosplace_ros.sources.rasters.raster import Raster, bounds_overlap

Flight = Sequence[tuple[Frame, tuple[float, float]]]

FOOTPRINT_RADIUS_M = 70


def read_flight(directory: Path) -> Flight:
    frames, tags = zip(
        *((read_frame(p), read_geotag(p)) for p in find_photos([directory])), strict=True
    )
    pairs = zip(frames, tags, strict=True)
    return [(Frame(f.image, lens=f.lens), (tag.latitude, tag.longitude)) for f, tag in pairs]


def score_flight(localizer: Localizer, flight: Flight) -> Summary:
    fixes = [(localizer.process(frame).fix, truth) for frame, truth in flight]
    error_m = [
        geo.compute_distance_m(t, (f.latitude, f.longitude)) if f else math.nan for f, t in fixes
    ]
    sigma_m = [fix.sigma_m if fix else math.nan for fix, _ in fixes]
    return compute_accuracy(np.array(error_m), np.array(sigma_m), np.ones(len(fixes), bool))


def generate_non_ground_frames() -> list[Frame]:
    """Blank, noise and cloudy sky."""
    rng, shape = np.random.default_rng(0), (480, 640, 3)
    images = [np.full(shape, grey, np.uint8) for grey in (0, 128, 255)]
    images += [rng.integers(0, 256, shape, np.uint8) for _ in range(3)]
    for _ in range(4):
        cloud = sum(cv2.resize(rng.random((n, n)), (640, 480)) / n for n in (3, 6, 12, 24, 48))
        images.append((np.array([90, 140, 210]) + cloud[..., None] * (250, 170, 60)).astype("u1"))
    return [Frame(image) for image in images]


def open_or_build_map(sources: Sequence[Path], path: Path) -> Localizer:
    if not path.exists():
        build_map(sources, path)
    return Localizer.open(path)


def select_unmapped_frames(tiles: list[Raster], flight: Flight, path: Path) -> list[Frame]:
    """The frames that see none of the ground of a map of every second tile."""
    zone = open_or_build_map([tile.path for tile in tiles[::2]], path).map.zone
    kept = [tile.get_bounds(zone) for tile in tiles[::2]]
    radius_m = FOOTPRINT_RADIUS_M * np.array([-1, -1, 1, 1])
    return [
        frame
        for frame, truth in flight
        if not any(
            bounds_overlap(tuple(np.tile(zone.to_utm(*truth), 2) + radius_m), box) for box in kept
        )
    ]


def main() -> None:
    work_directory, *sites = map(Path, sys.argv[1:])
    flights = {site: read_flight(site / "flight") for site in sites}

    def print_figures(test: str, figures: object) -> None:
        print(site.name, test, json.dumps(figures), flush=True)

    def count_fixes(test: str, localizer: Localizer, frames: list[Frame]) -> None:
        fixes = sum(localizer.process(frame).fix is not None for frame in frames)
        print_figures(test, {"frames": len(frames), "fixes": fixes})

    for site, flight in flights.items():
        localizer = open_or_build_map([site / "survey"], work_directory / site.name)
        print_figures("lens", score_flight(localizer, flight))
        print_figures(
            "no lens", score_flight(localizer, [(Frame(f.image), truth) for f, truth in flight])
        )
        count_fixes(
            "mirrored", localizer, [replace(f, image=f.image[:, ::-1].copy()) for f, _ in flight]
        )
        count_fixes("not ground", localizer, generate_non_ground_frames())
        count_fixes(
            "other sites", localizer, [f for s in sites if s != site for f, _ in flights[s]]
        )
        if tiles := find_imagery([site / "survey"]).rasters:
            half = work_directory / f"{site.name}-half"
            frames = select_unmapped_frames(tiles, flight, half)
            count_fixes("over removed tiles", Localizer.open(half), frames)


if __name__ == "__main__":
    main()
