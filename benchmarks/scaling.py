"""Time and peak memory of each command on small and large generated inputs.

python benchmarks/scaling.py [photos] [raster] [bag] [large-photos] [large-raster]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio
from rasterio.windows import Window

from agcosplace_ros.simulate.landscape import write_landscape
from agcosplace_ros.simulate.survey import write_survey

USAGE_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_maxrss, usage.ru_utime + usage.ru_stime)
"""


def time_command(label: str, *arguments: object) -> None:
    command = [sys.executable, "-m", "agcosplace_ros", *map(str, arguments)]
    start = time.perf_counter()
    # Through a small intermediate process, whose peak memory does not start from this process's.
    report = subprocess.check_output([sys.executable, "-c", USAGE_SCRIPT, *command])
    elapsed_s, (peak_kb, cpu_s) = time.perf_counter() - start, map(float, report.split())
    print(f"{label:44}{elapsed_s:7.1f} s{cpu_s:7.1f} CPU s{peak_kb / 1000:7.0f} MB", flush=True)


def measure_photos(work: Path) -> None:
    land = write_landscape(work / "land.tif", size_m=1000)
    for line_count, per_line in (2, 5), (10, 10):
        directory = work / f"photos-{line_count}"
        write_survey(land, directory, line_count=line_count, photos_per_line=per_line)
        time_command(
            f"map build, {line_count * per_line} photos",
            "map",
            "build",
            directory,
            "-o",
            f"{directory}.map",
        )
        time_command(
            f"locate, {line_count * per_line} photos", "locate", f"{directory}.map", directory
        )


def measure_raster(work: Path) -> None:
    for size_m in 300, 950:
        land = write_landscape(work / f"{size_m}.tif", size_m=size_m)
        time_command(f"map build, {size_m} m square", "map", "build", land, "-o", f"{land}.map")


def measure_bag(work: Path) -> None:
    land = write_landscape(work / "land.tif")
    time_command("map build, 500 m square", "map", "build", land, "-o", work / "map")
    for duration_s in 6, 60:
        path = work / f"bag-{duration_s}"
        time_command(
            f"simulate, {duration_s} s", "simulate", land, "-o", path, "--duration-s", duration_s
        )
        time_command(
            f"replay, {duration_s} s", "replay", work / "map", path, "-o", f"{path}.report"
        )


def measure_large_photos(work: Path) -> None:
    land = write_landscape(work / "land.tif")
    write_survey(land, work / "photos", line_count=2, photos_per_line=5, width_px=5200)
    time_command(
        "map build, 10 photos of 20 MP", "map", "build", work / "photos", "-o", work / "map"
    )
    time_command("locate, 10 photos of 20 MP", "locate", work / "map", work / "photos")


def measure_large_raster(work: Path) -> None:
    """500 m at 1.6 cm a pixel, uncompressed and with no overviews: 3 GB."""
    zoom = 16
    with rasterio.open(write_landscape(work / "land.tif")) as small:
        shape = {"width": zoom * small.width, "height": zoom * small.height, "count": 3}
        georeference = {
            "crs": small.crs,
            "transform": small.transform * rasterio.Affine.scale(1 / zoom),
        }
        with rasterio.open(
            work / "large.tif", "w", dtype="uint8", tiled=True, **shape, **georeference
        ) as large:
            for top in range(0, small.height, 16):
                strip = small.read([1, 2, 3], window=Window(0, top, small.width, 16))
                strip = np.repeat(np.repeat(strip, zoom, 1), zoom, 2)
                large.write(strip, window=Window(0, zoom * top, *strip.shape[:0:-1]))
    label = f"map build, a raster of {(work / 'large.tif').stat().st_size / 1e9:.1f} GB"
    time_command(label, "map", "build", work / "large.tif", "-o", work / "map")


def main() -> None:
    cases = {
        case.__name__.removeprefix("measure_").replace("_", "-"): case
        for case in (
            measure_photos,
            measure_raster,
            measure_bag,
            measure_large_photos,
            measure_large_raster,
        )
    }
    for name in sys.argv[1:] or cases:
        with tempfile.TemporaryDirectory() as work:
            cases[name](Path(work))


if __name__ == "__main__":
    main()
