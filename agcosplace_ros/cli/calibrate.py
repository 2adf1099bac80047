"""Find the camera's focal length, mounting angles and time offset from an ordinary flight with
GPS, and write them as a parameter file for the node."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from agcosplace_ros.cli.options import add_settings_arguments, load_settings
from agcosplace_ros.cli.replay import load_recording_options
from agcosplace_ros.core.files import check_inputs_untouched
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.ros.settings import NodeSettings
from agcosplace_ros.sources.recordings.frame_source import RecordingOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("map", type=Path, metavar="MAP", help="A directory from `agcosplace map build`.")
    add("recording", type=Path, metavar="RECORDING", help="Any recording that `replay` takes.")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="The parameter file to write. The lens goes beside it, as NAME-camera.yaml.",
    )
    add("--overwrite", action="store_true", help="Replace those files.")
    only = (*vars(RecordingOptions()), "camera.", "engine", "threads", "model")
    add_settings_arguments(parser, Settings, RecordingOptions, only=only)


def run(args: argparse.Namespace) -> int:
    from agcosplace_ros.replay.calibration.run import calibrate

    if args.output and args.params_file:
        check_inputs_untouched([args.output], [args.params_file])
    calibration = calibrate(
        args.map,
        args.recording,
        args.output,
        _load_node_settings(args),
        load_recording_options(args),
        args.overwrite,
    )
    print(calibration.format_summary())
    if args.output:
        print(f"Parameters: {args.output}")
    return 0


def _load_node_settings(args: argparse.Namespace) -> NodeSettings:
    """The output keeps these. The node turns a topic off with "", where a flag says "none"."""
    settings = load_settings(args, NodeSettings)
    topics: dict[str, Any] = {
        name: "" for name, value in vars(settings).items() if str(value).lower() == "none"
    }
    return replace(settings, **topics)
