"""Fly a simulated camera over a GeoTIFF, and write a bag with images, CameraInfo,
an IMU, height and exact GPS. The ground is flat, at altitude zero."""

import argparse
from pathlib import Path

from agcosplace_ros.cli.options import add_settings_arguments, load_settings
from agcosplace_ros.core.configuration import Declaration
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.simulate.options import FlightOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("raster", type=Path, metavar="RASTER", help="A GeoTIFF or VRT.")
    add(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="BAG",
        help="A directory for a ROS 2 bag, or a file ending in .bag for ROS 1.",
    )
    add("--overwrite", action="store_true", help="Replace the bag if it exists.")
    add(
        "--storage",
        choices=("mcap", "sqlite3"),
        default="mcap",
        help="Of a ROS 2 bag. (default: mcap)",
    )
    add(
        "--encoding",
        choices=("jpeg", "png", "rgb8"),
        default="jpeg",
        help="Of the images; rgb8 takes 5 GB a minute at 1280 x 720. (default: jpeg)",
    )
    add(
        "--blind",
        nargs=2,
        action="append",
        default=[],
        metavar=("START_S", "END_S"),
        help="Fly through cloud between these times. May be repeated.",
    )
    add("--jump-at-s", metavar="N", help="Move to a far part of the raster at this time.")
    add_settings_arguments(parser, FlightOptions)


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from agcosplace_ros.core.files import check_inputs_untouched
    from agcosplace_ros.core.signals import INTERRUPTED_STATUS, handle_shutdown_signals
    from agcosplace_ros.simulate.bag_writer import create_bag
    from agcosplace_ros.simulate.flight import Flight
    from agcosplace_ros.simulate.sensor_messages import CAMERA_INFO_TOPIC, SensorMessages

    options = load_settings(args, FlightOptions)

    def parse_time_s(flag: str, text: str) -> float:
        return float(Declaration(flag, 0.0, "", (0, options.duration_s), None).parse(text))

    blind_s = [
        (parse_time_s("--blind", start), parse_time_s("--blind", end)) for start, end in args.blind
    ]
    if any(start >= end for start, end in blind_s):
        raise InputError("--blind ends before it starts. Give the start time, then the end time.")
    jump_at_s = None if args.jump_at_s is None else parse_time_s("--jump-at-s", args.jump_at_s)
    check_inputs_untouched([args.output], [args.raster])
    flight = Flight(args.raster, options, blind_s, jump_at_s)
    frame_count = 0
    with (
        handle_shutdown_signals() as stop,
        create_bag(args.output, args.storage, args.overwrite) as bag,
        tqdm(total=len(flight), unit="frame", disable=None) as progress,
    ):
        sensors = SensorMessages(bag.get_message_class, args.encoding)
        for stamp_ns, messages in sensors.make_flight_messages(flight.generate_events()):
            for topic, message in messages.items():
                bag.write(topic, stamp_ns, message)
            if CAMERA_INFO_TOPIC in messages:
                frame_count += 1
                progress.update()
                if stop.is_set():
                    break
        if stop.is_set() and args.output.exists():
            # An incomplete flight must not replace the earlier bag.
            raise KeyboardInterrupt
    duration_s = frame_count / options.rate_hz
    print(f"Wrote {frame_count} simulated frames ({duration_s:.1f} s) to {args.output}")
    return INTERRUPTED_STATUS if stop.is_set() else 0
