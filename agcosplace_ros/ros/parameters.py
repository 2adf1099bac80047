"""The node's settings as ROS parameters."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rcl_interfaces.msg import ParameterDescriptor
from rclpy.node import Node
from rclpy.parameter import Parameter

from agcosplace_ros.core import configuration
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.ros.settings import (
    MAP_PARAMETER,
    NodeSettings,
    read_params_file,
    remove_builtin_parameters,
)

_USE_SIM_TIME = configuration.Declaration("use_sim_time", False, "", None, None)


def split_params_files(ros_args: Sequence[str]) -> tuple[list[str], list[Path]]:
    """Take parameter files from ROS, whose parser is stricter about form and laxer about names."""
    kept, files, remaining = [], [], iter(ros_args)
    for argument in remaining:
        if argument != "--params-file":
            kept.append(argument)
        elif path := next(remaining, ""):
            files.append(Path(path))
        else:
            raise InputError("--params-file has nothing after it. Name a YAML file.")
    return kept, files


def read_settings(node: Node, files: Sequence[Path], flags: Mapping[str, Any]) -> NodeSettings:
    """Later files override earlier ones, flags override files, and `-p` overrides all.

    `node` must have declared its overrides automatically, which is how unknown names show.
    """
    values: dict[str, Any] = {}
    for path in files:
        values |= read_params_file(path, node.get_name())
    if _USE_SIM_TIME.parse(values.get("use_sim_time", False)):
        node.set_parameters([Parameter("use_sim_time", value=True)])
    names = remove_builtin_parameters(node.get_parameters_by_prefix(""))
    overrides = {name: node.get_parameter(name).value for name in names}
    settings = configuration.build_settings(
        NodeSettings, remove_builtin_parameters(values) | dict(flags) | overrides
    )
    for name in overrides:
        node.undeclare_parameter(name)
    for declared in configuration.list_declarations(settings):
        descriptor = ParameterDescriptor(
            description=declared.help,
            additional_constraints=declared.allowed,
            read_only=declared.name != MAP_PARAMETER,
        )
        node.declare_parameter(declared.name, declared.default, descriptor, ignore_override=True)
    return settings
