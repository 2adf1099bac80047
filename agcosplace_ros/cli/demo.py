"""Survey a generated landscape, build its map, and fly a simulated camera into the real node."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from agcosplace_ros.core import configuration
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.ros.presence import require_ros
from agcosplace_ros.simulate.options import FlightOptions

MAX_DURATION_S = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("demo-output"),
        metavar="DIR",
        help="Where the map and the report go. (default: %(default)s)",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="Replace an earlier demo's output."
    )
    parser.add_argument(
        "--duration-s", default=15, metavar="N", help="How long to fly. (default: %(default)s)"
    )


def run(args: argparse.Namespace) -> int:
    require_ros()
    from agcosplace_ros.mapping.build import BuildOptions, build_map
    from agcosplace_ros.maps.store import Map
    from agcosplace_ros.replay.results import ReplayResults, check_output_directory
    from agcosplace_ros.ros.tools.demo import fly_demo
    from agcosplace_ros.ros.tools.harness import isolate_dds
    from agcosplace_ros.simulate.flight import Flight
    from agcosplace_ros.simulate.landscape import write_landscape
    from agcosplace_ros.simulate.survey import write_survey

    duration = configuration.Declaration("--duration-s", 0.0, "", (1, MAX_DURATION_S), None)
    options = FlightOptions(duration_s=float(duration.parse(args.duration_s)), height_m=60)
    check_output_directory(args.output, args.overwrite)
    isolate_dds()
    print_line = partial(print, flush=True)
    with tempfile.TemporaryDirectory(prefix="agcosplace-demo-") as scratch:
        print_line("1. Generating a landscape, and photographing it from 120 m.")
        landscape = write_landscape(Path(scratch) / "landscape.tif")
        survey = write_survey(landscape, Path(scratch) / "survey")
        print_line(f"2. Building a map of the {len(survey.truth)} photos.")
        map_path = args.output / "map"
        build_map([Path(scratch) / "survey"], map_path, BuildOptions(overwrite=args.overwrite))
        site_map = Map(map_path)
        print_line(f"3. Flying over it at {options.height_m:.0f} m, with no GPS. From /vpr/fix:")
        flight = Flight(landscape, options, bounds_m=survey.bounds_m)
        responses = fly_demo(flight, site_map, print_line)
    with ReplayResults(
        args.output, site_map, Settings(), "Simulated flight", args.overwrite
    ) as results:
        for number, response in enumerate(responses):
            truth, image = response.sent.truth, response.sent.thumbnail
            results.add_frame(f"frame {number}", response.result, truth, image, response.latency_ms)
        summary = results.write_outputs(simulated=True)
    print_line(
        f"4. The node answered {len(responses)} of {len(flight)} frames, fixing {summary['fixes']}."
    )
    if summary["fixes"]:
        print_line(
            f"   Median error {summary['median_m']:.1f} m, {summary['false_fixes']} false fixes."
        )
    print_line(f"   {summary['verdict']['headline']}\n   Report: {args.output / 'report.html'}")
    return 0 if summary["fixes"] and not summary["false_fixes"] else 1
