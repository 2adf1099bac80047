"""Flags made from settings, and settings made from flags and the node's parameter file."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from agcosplace_ros.core import configuration
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.ros.settings import NodeSettings, read_params_file

T = TypeVar("T")

_DEST = "setting:"


def add_settings_arguments(
    parser: argparse.ArgumentParser, *classes: type, only: tuple[str, ...] = ("",)
) -> None:
    """Add a flag for each setting whose name starts with one of `only`."""
    group = parser.add_argument_group("settings")
    if any(issubclass(cls, Settings) or _get_group_prefix(cls) for cls in classes):
        group.add_argument(
            "--params-file", type=Path, metavar="FILE", help="The node's YAML; flags override it."
        )
    for cls in classes:
        for declared in configuration.list_declarations(cls(), _get_group_prefix(cls)):
            if declared.name.startswith(only):
                flag = "--" + declared.name.replace(".", "-").replace("_", "-")
                group.add_argument(
                    flag, dest=_DEST + declared.name, **_make_argument_options(declared)
                )


def load_settings(args: argparse.Namespace, cls: type[T]) -> T:
    prefix, path = _get_group_prefix(cls), getattr(args, "params_file", None)
    given = (read_params_file(path) if path else {}) | get_flag_values(args)
    names = [name for name in configuration.flatten_settings(cls()) if prefix + name in given]
    return configuration.build_settings(cls, {name: given[prefix + name] for name in names})


def get_flag_values(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given as flags, unchecked."""
    return {
        name.removeprefix(_DEST): value
        for name, value in vars(args).items()
        if name.startswith(_DEST) and value is not None
    }


def _get_group_prefix(cls: type) -> str:
    """A group of the node's settings has the same name in flags as in the file."""
    return next((f"{field.name}." for field in fields(NodeSettings) if field.type is cls), "")


def _make_argument_options(declared: configuration.Declaration) -> dict[str, Any]:
    help = declared.help.replace("%", "%%")
    if isinstance(declared.default, bool):
        state = "on" if declared.default else "off"
        return {"action": argparse.BooleanOptionalAction, "help": f"{help} (default: {state})"}
    if declared.default != "":
        help += f" (default: {declared.default})"
    if declared.choices:
        return {"metavar": "{" + ",".join(declared.choices) + "}", "help": help}
    return {"metavar": "TEXT" if isinstance(declared.default, str) else "N", "help": help}
