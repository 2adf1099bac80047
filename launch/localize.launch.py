"""The node. Every setting is an argument; an empty one keeps params_file's value, or the default.

`ros2 launch` runs this in ROS's own Python, which may lack the package's libraries. The settings'
names therefore come from a file that `make settings` generates.
"""

import difflib
import json
from pathlib import Path

from launch import Action, LaunchContext, LaunchDescription
from launch.actions import DeclareLaunchArgument, LogInfo, OpaqueFunction, SetEnvironmentVariable
from launch.events.process import ProcessExited
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

CONFIG_DIRECTORY = Path(__file__).resolve().parents[1] / "config"
ARGUMENTS = {
    "params_file": "A YAML file of settings, such as config/localize.yaml.",
    "namespace": "The node's namespace, which its /vpr topics follow.",
    "use_sim_time": "true to take the time from /clock.",
} | json.loads((CONFIG_DIRECTORY / "launch_arguments.json").read_text("utf-8"))
PROFILE_VARIABLES = ("FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE")
MIN_NAME_SIMILARITY = 0.75
"""One wrong letter in four."""


def find_intended_name(name: str) -> str | None:
    """Return the argument of which `name` is a misspelling, if there is one."""
    name = name.lower().replace("-", "_")
    for known in ARGUMENTS:
        if sorted(name) == sorted(known) or known.endswith(f".{name}"):
            return known
    is_in_group = "." in name and any(known.startswith(name.split(".")[0]) for known in ARGUMENTS)
    cutoff = 0 if is_in_group else MIN_NAME_SIMILARITY
    return next(iter(difflib.get_close_matches(name, ARGUMENTS, 1, cutoff)), None)


def check_argument_names(context: LaunchContext) -> list[Action]:
    """Refuse a near miss, unless some launch file of this run declares that name as its own."""
    root = getattr(context.locals.event, "launch_description", LaunchDescription())
    declared = {argument.name for argument in root.get_launch_arguments()} | ARGUMENTS.keys()
    typed = {word.partition(":=")[0] for word in context.argv}
    notes: list[Action] = []
    for name in sorted(context.launch_configurations.keys() - declared):
        if intended := find_intended_name(name):
            raise RuntimeError(f"there is no launch argument {name!r}. Did you mean {intended}?")
        if name in typed and not name.startswith("launch-prefix"):
            notes.append(LogInfo(msg=f"agcosplace has no setting {name!r}, and ignores it."))
    return notes


def apply_dds_profile(context: LaunchContext) -> list[Action]:
    """For a camera or bag player that this launch starts later.

    Only the publisher's segment size matters. The node would gain nothing, and use 70 MB more.
    """
    if any(name in context.environment for name in PROFILE_VARIABLES):
        return []
    profile = str(CONFIG_DIRECTORY / "fastdds_large_images.xml")
    return [SetEnvironmentVariable(PROFILE_VARIABLES[0], profile)]


def propagate_node_failure(event: ProcessExited, context: LaunchContext) -> None:
    if event.returncode and not context.is_shutdown:
        raise RuntimeError("the node stopped, for the reason above")


def create_node_action(context: LaunchContext) -> list[Node]:
    given = {name: value for name in ARGUMENTS if (value := context.launch_configurations[name])}
    # Passed as a plain argument, since `parameters` skips a missing file with only a warning.
    file = ["--params-file", given.pop("params_file")] if "params_file" in given else []
    # Absolute, so that a parent which has pushed the same namespace does not double it.
    namespace = "/" + given.pop("namespace").strip("/") if "namespace" in given else None
    values = {name: ParameterValue(value, value_type=str) for name, value in given.items()}
    return [
        Node(
            package="agcosplace_ros",
            executable="agcosplace",
            namespace=namespace,
            arguments=["node", *file],
            parameters=[values] if values else [],
            output="screen",
            on_exit=propagate_node_failure,
        )
    ]


def generate_launch_description() -> LaunchDescription:
    arguments = [
        DeclareLaunchArgument(name, default_value="", description=text)
        for name, text in ARGUMENTS.items()
    ]
    steps = (check_argument_names, create_node_action, apply_dds_profile)
    return LaunchDescription([*arguments, *(OpaqueFunction(function=step) for step in steps)])
