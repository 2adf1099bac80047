"""Run a recording through the node's own navigator, compare its fixes with the recorded GPS, and
write report.html, summary.json, fixes.csv and the tracks. No ROS is needed."""

import argparse
import math
import sys
from pathlib import Path

from agcosplace_ros.autopilot.settings import AutopilotSettings
from agcosplace_ros.cli.options import add_settings_arguments, get_flag_values, load_settings
from agcosplace_ros.core.configuration import Declaration, build_settings, flatten_settings
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.integrity.settings import FailoverSettings
from agcosplace_ros.replay.options import LIMITS, GpsFault
from agcosplace_ros.ros.settings import NodeSettings
from agcosplace_ros.sources.recordings.frame_source import BESIDE_IMAGE_TOPIC, RecordingOptions

FAILED_STATUS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("map", type=Path, metavar="MAP", help="A directory from `agcosplace map build`.")
    add(
        "input",
        type=Path,
        metavar="INPUT",
        help="A ROS 2 or ROS 1 bag, a video, or a directory of photos.",
    )
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="Where the results go.")
    add("--overwrite", action="store_true", help="Replace earlier results in that directory.")
    add("--bag", action="store_true", help="Also write the node's output topics to DIR/outputs.")
    description = (
        f"Exit with status {FAILED_STATUS} if one is not met or cannot be measured. "
        "With no limit, a verdict of bad gives that status."
    )
    add = parser.add_argument_group("limits", description).add_argument
    for limit in LIMITS:
        bound = f"at {'most' if limit.is_maximum else 'least'} N {limit.unit}".strip()
        add(limit.flag, metavar="N", help=f"{limit.label}: {bound}.".replace("%", "%%"))
    description = "Times count from the recording's first frame; scoring keeps the recorded GPS."
    add = parser.add_argument_group("GPS faults", description).add_argument
    add("--gps-cut-at-s", metavar="N", help="The receiver falls silent at this time.")
    add("--gps-drift-at-s", metavar="N", help="The receiver starts to drift east at this time.")
    speed = GpsFault.drift_m_s
    add("--gps-drift-m-s", metavar="N", default=speed, help=f"How fast. (default: {speed})")
    add_settings_arguments(parser, Settings, RecordingOptions, FailoverSettings, AutopilotSettings)


def run(args: argparse.Namespace) -> int:
    from agcosplace_ros.core.files import check_inputs_untouched
    from agcosplace_ros.core.signals import INTERRUPTED_STATUS
    from agcosplace_ros.core.text import escape_control_characters
    from agcosplace_ros.replay.assessment import assess_replay
    from agcosplace_ros.replay.output_directory import list_earlier_outputs
    from agcosplace_ros.replay.run import InterruptedReplayError, ReplayOptions, replay_recording

    limit_bounds = {limit.name: 100 if limit.unit == "%" else math.inf for limit in LIMITS}
    faults = _parse_number_flags(args, {f"gps_{name}": math.inf for name in GpsFault().to_json()})
    fault = GpsFault(**{name.removeprefix("gps_"): value for name, value in faults.items()})
    node = load_settings(args, NodeSettings) if args.params_file else None
    has_receiver = not node or bool(node.gps_topic or node.autopilot.url)
    options = ReplayOptions(
        load_settings(args, Settings),
        load_recording_options(args),
        load_settings(args, FailoverSettings),
        load_settings(args, AutopilotSettings),
        fault,
        _parse_number_flags(args, limit_bounds),
        args.bag,
        args.overwrite,
        use_gps_in_failover=has_receiver or fault.start_s is not None,
    )
    check_inputs_untouched(list_earlier_outputs(args.output), filter(None, [args.params_file]))
    try:
        summary = replay_recording(args.map, args.input, args.output, options)
    except InterruptedReplayError as interruption:
        print(escape_control_characters(f"interrupted. {interruption}"), file=sys.stderr)
        return INTERRUPTED_STATUS
    assessment = assess_replay(summary)
    lines = assessment.headline, *assessment.findings, *assessment.concerns, *summary["remarks"]
    print(*map(escape_control_characters, lines), sep="\n  ")
    print(escape_control_characters(f"Report: {args.output / 'report.html'}"))
    if summary["interrupted"]:
        return INTERRUPTED_STATUS
    if summary["limits"]:
        return 0 if all(check["met"] for check in summary["limits"]) else FAILED_STATUS
    return FAILED_STATUS if assessment.level == "bad" else 0


def load_recording_options(args: argparse.Namespace) -> RecordingOptions:
    """With `--params-file`, select the topics that the node would subscribe to, and no others."""
    options = load_settings(args, RecordingOptions)
    if not args.params_file:
        return options
    node = load_settings(args, NodeSettings)
    # A MAVLink link gives the node an IMU and a height, for which a bag's topics stand in.
    unset = "" if node.autopilot.url else "none"
    node_inputs = {
        "image_topic": node.image_topic,
        "camera_info_topic": node.camera_info_topic or BESIDE_IMAGE_TOPIC,
        "imu_topic": node.imu_topic or unset,
        "height_topic": node.height_topic or unset,
    }
    flags = get_flag_values(args)
    node_inputs = {name: topic for name, topic in node_inputs.items() if name not in flags}
    return build_settings(RecordingOptions, flatten_settings(options) | node_inputs)


def _parse_number_flags(
    args: argparse.Namespace, upper_bounds: dict[str, float]
) -> dict[str, float]:
    """Return those of these flags that were given, checked as settings are."""
    numbers = {}
    for name, high in upper_bounds.items():
        if (text := getattr(args, name)) is not None:
            declared = Declaration(f"--{name.replace('_', '-')}", 0.0, "", (0, high), None)
            numbers[name] = float(declared.parse(str(text).rstrip("%") if high == 100 else text))
    return numbers
