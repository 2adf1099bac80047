"""Play a ROS 2 bag into the live node, on simulated time. Takes localize.launch.py's arguments."""

from pathlib import Path

import yaml
from launch import LaunchContext, LaunchDescription
from launch.actions import (
    DeclareLaunchArgument,
    ExecuteProcess,
    IncludeLaunchDescription,
    OpaqueFunction,
    Shutdown,
)
from launch.launch_description_sources import PythonLaunchDescriptionSource


def make_topic_filter(context: LaunchContext, bag: Path) -> list[str]:
    """Leave out the outputs of an earlier run, which would mix with the new ones."""
    if context.environment.get("ROS_DISTRO") != "humble":
        return ["--exclude-regex", "^(.*/)?vpr/.*"]
    # Humble's player cannot exclude topics, so it is given the others.
    metadata = (bag if bag.is_dir() else bag.parent) / "metadata.yaml"
    topics = yaml.safe_load(metadata.read_text("utf-8"))["rosbag2_bagfile_information"]
    names = [topic["topic_metadata"]["name"] for topic in topics["topics_with_message_count"]]
    return ["--topics", *(name for name in names if "/vpr/" not in name)]


def create_player_action(context: LaunchContext) -> list[ExecuteProcess]:
    bag, rate, delay = (context.launch_configurations[name] for name in ("bag", "rate", "delay"))
    command = ["ros2", "bag", "play", bag, "--clock", "100", "--rate", rate, "--delay", delay]
    command += make_topic_filter(context, Path(bag))
    return [ExecuteProcess(cmd=command, output="screen", on_exit=Shutdown())]


def generate_launch_description() -> LaunchDescription:
    localize = PythonLaunchDescriptionSource(str(Path(__file__).with_name("localize.launch.py")))
    return LaunchDescription(
        [
            DeclareLaunchArgument("bag", description="The bag to play."),
            DeclareLaunchArgument("rate", default_value="1.0", description="The speed of play."),
            DeclareLaunchArgument(
                "delay", default_value="3.0", description="Seconds for the node to start."
            ),
            IncludeLaunchDescription(localize, launch_arguments=[("use_sim_time", "true")]),
            OpaqueFunction(function=create_player_action),
        ]
    )
