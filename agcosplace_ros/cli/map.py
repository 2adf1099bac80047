"""Build a map, add to it, check a route on it, or describe it."""

import argparse
import logging
from pathlib import Path

from agcosplace_ros.cli import map_check
from agcosplace_ros.cli.options import add_settings_arguments, load_settings
from agcosplace_ros.core.files import check_inputs_untouched, check_output_file
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.mapping.options import (
    DEFAULT_HEIGHTS_M,
    DEFAULT_MARGIN_M,
    DEFAULT_RASTER_SIGMA_M,
    BuildOptions,
)
from agcosplace_ros.maps.location import get_default_map_path
from agcosplace_ros.sources.recordings.frame_source import RecordingOptions, Remark

DEFAULT_HELP = "(default: agcosplace/map in the ROS home directory, where the node looks)"
BUILD_SETTINGS = (
    *(
        "engine",
        "threads",
        "max_sigma_m",
        "camera.calibration",
        "camera.pitch_deg",
        "camera.gimbal",
    ),
    *("image_", "camera_info_", "gps_", "imu_", "height_"),
    *("flight_log", "log_offset_s", "from_s", "to_s"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    summary = "turn geotagged photos, recordings or georeferenced imagery into a map"
    build = actions.add_parser("build", help=summary, description=summary)
    build.add_argument("-o", "--output", type=Path, metavar="MAP", help=f"the map {DEFAULT_HELP}")
    build.add_argument("--overwrite", action="store_true", help="replace a map that is there")
    _add_source_arguments(build)
    build.set_defaults(run_action=_run_build)
    summary = "put more photos or imagery into a map; new imagery replaces old"
    add = actions.add_parser("add", help=summary, description=summary)
    add.add_argument("output", type=Path, metavar="MAP", help="the map to extend")
    _add_source_arguments(add)
    add.set_defaults(run_action=_run_build, overwrite=True)
    summary = "predict the fixes along a planned route"
    check = actions.add_parser("check", help=summary, description=map_check.__doc__)
    map_check.add_arguments(check)
    check.set_defaults(run_action=map_check.run)
    summary = "describe a map, and check every byte of it"
    info = actions.add_parser("info", help=summary, description=summary)
    info.add_argument("map", type=Path, nargs="?", metavar="MAP", help=f"the map {DEFAULT_HELP}")
    info.add_argument(
        "--picture", type=Path, metavar="PNG", help="draw the coverage, and where fixes will fail"
    )
    info.add_argument("--overwrite", action="store_true", help="replace the image")
    add_settings_arguments(info, Settings, only=("engine", "threads", "model", "max_sigma_m"))
    info.set_defaults(run_action=_run_info)


def _add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a directory, photo, geotag table, KML, bag, video, raster, or the URL of imagery",
    )
    parser.add_argument("--route", metavar="FILE", help="map only the corridor of this mission")
    parser.add_argument(
        "--area", help="map only this: a file with polygons, or WEST,SOUTH,EAST,NORTH in degrees"
    )
    parser.add_argument(
        "--margin-m",
        type=float,
        metavar="N",
        default=DEFAULT_MARGIN_M,
        help="ground to map on each side of what the camera sees on --route (default: %(default)s)",
    )
    parser.add_argument("--dem", metavar="FILE", help="terrain heights under the imagery")
    parser.add_argument(
        "--heights",
        type=float,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="flying heights over imagery, in metres (default: the route's, or {:g} {:g})".format(
            *DEFAULT_HEIGHTS_M
        ),
    )
    parser.add_argument(
        "--raster-sigma-m",
        type=float,
        metavar="N",
        default=DEFAULT_RASTER_SIGMA_M,
        help="georeferencing error of the imagery, one sigma (default: %(default)s)",
    )
    parser.add_argument(
        "--geotags-only", action="store_true", help="skip reconstruction: quicker, less accurate"
    )
    parser.add_argument(
        "--model",
        type=Path,
        metavar="FILE",
        help="trained weights, a CosPlace or EigenPlaces checkpoint, or a TorchScript or .pt2 file",
    )
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    add_settings_arguments(parser, Settings, RecordingOptions, only=BUILD_SETTINGS)


def run(args: argparse.Namespace) -> int:
    return int(args.run_action(args))


def _run_build(args: argparse.Namespace) -> int:
    from agcosplace_ros.mapping.build import add_to_map, build_map
    from agcosplace_ros.maps.store import Map
    from agcosplace_ros.maps.summary import summarize_map

    output = args.output or get_default_map_path()
    options = BuildOptions(
        overwrite=args.overwrite,
        geotags_only=args.geotags_only,
        model=args.model,
        dem=args.dem,
        heights_m=args.heights and tuple(args.heights),
        raster_sigma_m=args.raster_sigma_m,
        settings=load_settings(args, Settings),
        topics=load_settings(args, RecordingOptions),
        route=args.route,
        area=args.area,
        margin_m=args.margin_m,
        scheduler=args.scheduler,
    )
    log = logging.getLogger("agcosplace_ros")
    log.addHandler(handler := logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        if args.action == "add":
            skipped = add_to_map(output, args.sources, options)
        else:
            skipped = build_map(args.sources, output, options)
    finally:
        log.removeHandler(handler)
    for entry in skipped:
        print(
            f"{'Note on' if isinstance(entry, Remark) else 'Skipped'} {entry.name}: {entry.reason}"
        )
    print(summarize_map(Map(output)))
    return 0


def _run_info(args: argparse.Namespace) -> int:
    from agcosplace_ros.maps.store import Map
    from agcosplace_ros.maps.summary import summarize_map

    if args.picture:
        check_output_file(args.picture, args.overwrite)
    site = Map(args.map or get_default_map_path())
    if args.picture:
        check_inputs_untouched([args.picture], site.path.iterdir())
    site.verify_checksums()
    print(summarize_map(site))
    print("Every file is intact.")
    if args.picture:
        from agcosplace_ros.localize.localizer import Localizer
        from agcosplace_ros.mapping.coverage import write_coverage

        localizer = Localizer(site, load_settings(args, Settings))
        print(write_coverage(localizer, args.picture))
    return 0
