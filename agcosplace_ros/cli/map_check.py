"""Render a planned flight from the map's imagery, and report where fixes will be good, weak,
ambiguous or absent. The exit status is the verdict: 0 good, 4 caution, 3 bad."""

import argparse
from pathlib import Path

from agcosplace_ros.autopilot.settings import AutopilotSettings
from agcosplace_ros.cli.options import add_settings_arguments, load_settings
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.replay.route_check.options import RouteCheckOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("map", type=Path, nargs="?", metavar="MAP", help="The map; by default, the node's.")
    add(
        "--route",
        type=Path,
        required=True,
        metavar="FILE",
        help="A .plan, .waypoints, KML, KMZ, GPX or GeoJSON file.",
    )
    add("-o", "--output", type=Path, metavar="DIR", help="For check.html and check.json.")
    add("--overwrite", action="store_true", help="Replace an earlier check in that directory.")
    selected = ("camera.", "tracking.max_coast_s", "autopilot.max_sigma_m", "max_sigma_m")
    only = (*vars(RouteCheckOptions()), "engine", "threads", "model", *selected)
    add_settings_arguments(parser, RouteCheckOptions, Settings, AutopilotSettings, only=only)


def run(args: argparse.Namespace) -> int:
    from agcosplace_ros.replay.route_check.assessment import EXIT_STATUS_BY_VERDICT
    from agcosplace_ros.replay.route_check.page import HEADLINES
    from agcosplace_ros.replay.route_check.run import PAGE_FILE, check_route

    summary = check_route(
        args.map,
        args.route,
        args.output,
        load_settings(args, Settings),
        load_settings(args, RouteCheckOptions),
        load_settings(args, AutopilotSettings),
        args.overwrite,
    )
    percentages = ", ".join(f"{value:.0f}% {name}" for name, value in summary["percent"].items())
    figures = f"{summary['length_m']:,.0f} m, simulated: {percentages}."
    print(HEADLINES[summary["verdict"]], figures, *summary["findings"], sep="\n  ")
    if args.output:
        print(f"Report: {args.output / PAGE_FILE}")
    return EXIT_STATUS_BY_VERDICT[summary["verdict"]]
