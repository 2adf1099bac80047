"""Run the ROS 2 node: camera images in, /vpr/fix out. Settings may be flags or ROS parameters."""

import argparse

from agcosplace_ros.cli.options import add_settings_arguments, get_flag_values
from agcosplace_ros.ros.presence import require_ros
from agcosplace_ros.ros.settings import NodeSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [settings] [--ros-args -p map:=MAP ...]"
    add_settings_arguments(parser, NodeSettings)
    parser.add_argument(
        "--ros-args",
        nargs=argparse.REMAINDER,
        default=[],
        help="Everything after this is for ROS: -p NAME:=VALUE, --params-file FILE, -r FROM:=TO.",
    )
    # ROS's arguments may end in "--", where argparse stops collecting them.
    parser.add_argument("more", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    require_ros()
    from agcosplace_ros.ros.run import run_node

    files = ["--params-file", str(args.params_file)] if args.params_file else []
    ros_args = [word for word in args.ros_args + args.more if word not in ("--", "--ros-args")]
    run_node(files + ros_args, get_flag_values(args))
    return 0
