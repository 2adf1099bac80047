"""Real drone photos against an orthophoto map.

python benchmarks/mosaics.py WORK SITE...      (each SITE holds survey/ and flight/)

The survey's photos are laid flat into a rough mosaic, which is blurred to 0.6 m a pixel and
recoloured. So the camera, its tilt and the relief are real, but the shadows are the same day's.
"""

import json
import sys
from pathlib import Path

import rasterio
from degraded_map import build_degraded_map
from sites import open_or_build_map, read_flight, score_flight

from agcosplace_ros import Localizer
from agcosplace_ros.maps.backdrop import draw_backdrop
from agcosplace_ros.maps.store import Map

PIXEL_M = 0.3


def write_mosaic(site: Map, path: Path) -> None:
    pixels, valid = draw_backdrop(site, site.bounds_m, PIXEL_M)
    west, _, _, north = site.bounds_m
    transform = rasterio.Affine(PIXEL_M, 0, west, 0, -PIXEL_M, north)
    with rasterio.open(
        path, "w", "GTiff", *valid.shape[::-1], 3, f"EPSG:{site.zone.epsg}", transform, "uint8"
    ) as file:
        file.write(pixels.transpose(2, 0, 1))
        file.write_mask(valid)


def main() -> None:
    work_directory, *sites = map(Path, sys.argv[1:])
    for site in sites:
        on_photos = open_or_build_map([site / "survey"], work_directory / site.name)
        if not (mosaic := work_directory / f"{site.name}-mosaic.tif").exists():
            write_mosaic(on_photos.map, mosaic)
        on_mosaic, flight = (
            Localizer.open(build_degraded_map(mosaic, work_directory)),
            read_flight(site / "flight"),
        )
        # The photo map shares the mosaic's georeference, so it leaves out the geotags' errors.
        fixes = [(frame, on_photos.process(frame).fix) for frame, _ in flight]
        by_photos = [(frame, (fix.latitude, fix.longitude)) for frame, fix in fixes if fix]
        for truth, frames in ("geotags", flight), ("the photo map's fixes", by_photos):
            print(
                site.name, "against", truth, json.dumps(score_flight(on_mosaic, frames)), flush=True
            )


if __name__ == "__main__":
    main()
