"""Maps at the size of a region, of generated ground. WORK keeps the inputs and the maps.

build     real builds of squares of each --area-km2: time, peak memory and size
corridor  a real build along a 50 km diagonal route, in 1,260 km2 of imagery
open      a map of --area-km2 whose shards are synthetic but for 1 km2, beside that 1 km2 alone

`open` leaves WORK/land.tif and WORK/region, for `benchmarks/node.py --raster ... --map ...`.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import rasterio
from scaling import time_command
from search import DescriptorSampler

from agcosplace_ros import Frame, Lens, Localizer, Settings, Tracker, build_map
from agcosplace_ros.core.geo import Array, Zone, compute_distance_m, make_enu_from_camera
from agcosplace_ros.core.records import Result
from agcosplace_ros.maps.manifest import ShardRecord, compute_file_checksum
from agcosplace_ros.maps.ortho_layer import STRIDE_PX, TILE_PX
from agcosplace_ros.maps.storage import codecs, shards
from agcosplace_ros.maps.store import Map
from agcosplace_ros.maps.views import ViewTable
from agcosplace_ros.simulate.camera import SimulatedCamera
from agcosplace_ros.simulate.landscape import DEFAULT_CENTRE, write_landscape

TILE_M, PIXEL_M = 1000, 0.5
ZONE = Zone.from_latlon(*DEFAULT_CENTRE)
OPEN_SCRIPT = """
import sys, time
from agcosplace_ros import Localizer
start = time.perf_counter(), time.process_time()
Localizer.open(sys.argv[1])
print(time.perf_counter() - start[0], time.process_time() - start[1])
"""


def ensure_landscape(work: Path, name: str = "land.tif", seed: int = 0) -> Path:
    path = work / name
    return path if path.exists() else write_landscape(path, TILE_M, seed, PIXEL_M)


def write_mosaic(work: Path, side_km: int) -> Path:
    """Write a VRT that repeats the landscape eastward and southward."""
    with rasterio.open(ensure_landscape(work)) as tile:
        size, crs, transform = tile.width, tile.crs, ", ".join(map(str, tile.transform.to_gdal()))
    bands = (
        f'<VRTRasterBand dataType="Byte" band="{band}">'
        + "".join(
            '<SimpleSource><SourceFilename relativeToVRT="1">land.tif</SourceFilename>'
            f'<SourceBand>{band}</SourceBand><SrcRect xOff="0" yOff="0" xSize="{size}" '
            f'ySize="{size}"/><DstRect xOff="{x * size}" yOff="{y * size}" xSize="{size}" '
            f'ySize="{size}"/></SimpleSource>'
            for x, y in np.ndindex(side_km, side_km)
        )
        + "</VRTRasterBand>"
        for band in (1, 2, 3)
    )
    path = work / f"mosaic-{side_km}.vrt"
    path.write_text(
        f'<VRTDataset rasterXSize="{side_km * size}" rasterYSize="{side_km * size}"><SRS>{crs}'
        f"</SRS><GeoTransform>{transform}</GeoTransform>{''.join(bands)}</VRTDataset>"
    )
    return path


def time_build(label: str, source: Path, args: argparse.Namespace, *flags: object) -> None:
    output = args.work / "built"
    flags = (*flags, "--heights", *args.heights, "--threads", args.threads, "--overwrite")
    time_command(label, "map", "build", source, "-o", output, *flags)
    site = Map(output)
    megabytes = sum(record.byte_count for record in site.manifest.shards) / 1e6
    print(f"  {len(site):,} views, {len(site.manifest.shards)} shards, {megabytes:.1f} MB")


def measure_builds(args: argparse.Namespace) -> None:
    for side_km in (round(math.sqrt(area_km2)) for area_km2 in args.area_km2 or (4, 25, 100)):
        time_build(f"map build, {side_km**2} km2", write_mosaic(args.work, side_km), args)


def measure_corridor(args: argparse.Namespace) -> None:
    start_m = np.array(ZONE.to_utm(*DEFAULT_CENTRE))
    ends_m = start_m, start_m + np.array([1, -1]) * 50_000 / math.sqrt(2)
    line = {"type": "LineString", "coordinates": [ZONE.to_latlon(*end)[::-1] for end in ends_m]}
    (route := args.work / "route.geojson").write_text(json.dumps(line))
    # The camera sees 0.86 heights to each side.
    flags = "--route", route, "--margin-m", max(200 - 0.86 * args.heights[1], 0)
    time_build("map build, a 50 km corridor", write_mosaic(args.work, 37), args, *flags)


def write_synthetic_shard(
    directory: Path, cell: shards.Cell, donor: Map, sampler: DescriptorSampler, centre: Array
) -> ShardRecord:
    """Fill a shard with blocks of `donor` and drawn descriptors, at a real map's density."""
    levels_m, side_m = donor.ortho.levels_m, donor.manifest.shard_side_m
    records, tables = [], []
    for level, pixel_m in enumerate(levels_m):
        block_m = codecs.BLOCK_PX * pixel_m
        first = np.ceil(np.array([cell[0], -cell[1] - 1]) * side_m / block_m - 0.5).astype(int)
        end = np.ceil(np.array([cell[0] + 1, -cell[1]]) * side_m / block_m - 0.5).astype(int)
        blocks = first + np.array(list(np.ndindex(*(end - first)))).reshape(-1, 2)
        for kind in codecs.IMAGERY, codecs.FEATURES:
            keys = [key for key in donor.storage.list_keys() if key.startswith(f"{kind}/{level}/")]
            contents = [donor.storage.find_store(key).read_bytes(key) for key in keys]
            for index, block in enumerate(blocks.tolist()):
                records.append((codecs.make_key(kind, level, *block), contents[index % len(keys)]))
        cells = (2 * blocks[:, None] + list(np.ndindex(2, 2))).reshape(-1, 2)
        centres_m, count = (cells + 0.5) * (1, -1) * STRIDE_PX * pixel_m, len(cells)
        tables.append(
            ViewTable(
                np.pad(centres_m, ((0, 0), (0, 1))),
                np.zeros(count, np.float32),
                centres_m,
                np.full(count, TILE_PX * pixel_m, np.float32),
                np.zeros(count, np.int8),
                np.full(count, level, np.int8),
            )
        )
    count = len(views := ViewTable.concatenate(tables))
    descriptors = sampler.draw_descriptors(count)
    group = shards.DescribedViews(views, np.full(count, -1), np.ones(count), descriptors)
    return shards.write_shard(directory, cell, records, [group], centre)


def write_region(work: Path, area_km2: float) -> None:
    """The synthetic ground is another landscape, so that the real square has no exact copy."""
    for name, source in ("small", "land.tif"), ("donor", "other.tif"):
        if not (work / name).exists():
            build_map(ensure_landscape(work, source, seed=int(name == "donor")), work / name)
    site, donor = Map(work / "small"), Map(work / "donor")
    directory, sampler = shutil.copytree(site.path, work / "region"), DescriptorSampler(donor)
    manifest, side_m = site.manifest, site.manifest.shard_side_m
    records, count = list(manifest.shards), math.ceil(area_km2 * 1e6 / side_m**2)
    columns, corner = math.ceil(math.sqrt(count)), np.max([r.cell for r in records], axis=0) + 1
    for index in range(count):
        cell = tuple((corner + divmod(index, columns)).tolist())
        records.append(write_synthetic_shard(directory, cell, donor, sampler, site.index.centre))
    names = [path.name for path in directory.iterdir() if path.name != "map.json"]
    checksums = {name: compute_file_checksum(directory / name) for name in names}
    manifest = manifest.extend_bounds((corner[None] + columns) * side_m)
    replace(manifest, shards=records, checksums=checksums).write(directory)


def measure_flight(path: Path, raster: Path, threads: int) -> dict[str, object]:
    """Each time is given by the wall clock, and as CPU time."""
    lens = Lens.from_focal_length(640, 480, 460, 0.005)
    camera, centre_m = SimulatedCamera(raster, lens), np.array(ZONE.to_utm(*DEFAULT_CENTRE))
    localizer, rng = Localizer.open(path, Settings(threads=threads)), np.random.default_rng(0)

    def time_frame(
        process: Callable[[Frame], Result], position_m: Array, heading_deg: float, stamp_ns: int = 0
    ) -> tuple[float, ...]:
        image = camera.render_image(*position_m, 90, make_enu_from_camera(heading_deg, -90, 0))
        start_s = np.array([time.perf_counter(), time.process_time()])
        fix = process(Frame(image, stamp_ns, lens)).fix
        elapsed_s = np.array([time.perf_counter(), time.process_time()]) - start_s
        truth = ZONE.to_latlon(*position_m)
        return *elapsed_s, compute_distance_m(
            truth, (fix.latitude, fix.longitude)
        ) if fix else np.nan

    positions_m = centre_m + rng.uniform(-400, 400, (20, 2))
    cold = np.array([time_frame(localizer.process, p, rng.uniform(0, 360)) for p in positions_m])
    tracker = Tracker(localizer)
    steps = [(centre_m + (0, 0.4 * tick), 0, tick * 10**9 // 30) for tick in range(300)]
    tracked = np.array([time_frame(tracker.process, *step) for step in steps])
    opening = subprocess.check_output([sys.executable, "-c", OPEN_SCRIPT, path]).split()
    return {
        "views": len(localizer.map),
        "open_s": [round(float(value), 2) for value in opening],
        "cold_fixed": f"{np.isfinite(cold[:, 2]).sum()} of {len(cold)}",
        "cold_median_s": np.median(cold[:, :2], axis=0).round(3).tolist(),
        "cold_worst_s": cold[:, :2].max(axis=0).round(3).tolist(),
        "tracked_mean_ms": (1000 * tracked[30:, :2].mean(axis=0)).round(2).tolist(),
        "tracked_fixed": f"{np.isfinite(tracked[:, 2]).sum()} of {len(tracked)}",
        "worst_error_m": round(np.nanmax([*cold[:, 2], *tracked[:, 2]]), 1),
    }


def measure_opening(args: argparse.Namespace) -> None:
    if not (args.work / "region").exists():
        write_region(args.work, (args.area_km2 or [1000])[0])
    for name in "small", "region":
        figures = measure_flight(args.work / name, args.work / "land.tif", args.threads)
        print(name, json.dumps(figures))


def main() -> None:
    cases = {"build": measure_builds, "corridor": measure_corridor, "open": measure_opening}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("case", choices=cases)
    parser.add_argument("--area-km2", type=float, nargs="+")
    parser.add_argument("--heights", type=float, nargs=2, default=(60, 150))
    parser.add_argument("--threads", type=int, default=0)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    cases[args.case](args)


if __name__ == "__main__":
    main()
