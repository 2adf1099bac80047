"""Writes the settings page and the files in config/ from the settings' declarations."""

import json
from pathlib import Path

from agcosplace_ros.core.configuration import MAX_FILE_BYTES, list_declarations
from agcosplace_ros.ros.settings import NodeSettings

PAGE = f"""\
# Settings

`make settings` writes this page and [config/localize.yaml](../config/localize.yaml) from the code.

A setting has one name everywhere. Lower rows override higher ones.

| As | Example |
|---|---|
| A file | `--params-file my.yaml`, or `params_file:=my.yaml` for `ros2 launch` |
| A flag | `--camera-pitch-deg -45`, `--no-tracking-enabled` |
| A launch argument | `ros2 launch agcosplace_ros localize.launch.py camera.pitch_deg:=-45` |
| A ROS parameter | `agcosplace node --ros-args -p camera.pitch_deg:=-45` |

`locate`, `replay` and `doctor` read the node's file too, and take from it what applies to them.
The file is a ROS parameter file headed `/**` or `agcosplace`, or just `name: value` lines, in UTF-8
and up to {MAX_FILE_BYTES // 1024} KB. Letter case, tabs, a title line and decimal commas make no \
difference.

An unknown name, a name set twice or a value out of range stops the command with one line that says
which. Only `map` can be set while the node runs: restart it to change another.

| Name | Default | Allowed | Meaning |
|---|---|---|---|
"""


def render_settings_page() -> str:
    return PAGE + "".join(
        f"| `{entry.name}` | `{json.dumps(entry.default)}` | {entry.allowed} | {entry.help} |\n"
        for entry in list_declarations(NodeSettings())
    )


def render_parameter_file() -> str:
    heading = "# Every setting at its default, written by `make settings`. Edit a copy.\n"
    return f"{heading}/**:\n  ros__parameters:\n" + "\n".join(
        f"    # {entry.help}\n    {entry.name}: {json.dumps(entry.default)}  # {entry.allowed}\n"
        for entry in list_declarations(NodeSettings())
    )


def render_launch_arguments() -> str:
    descriptions = {
        entry.name: f"{entry.help} Takes {entry.allowed}; unset is {json.dumps(entry.default)}."
        for entry in list_declarations(NodeSettings())
    }
    return json.dumps(descriptions, indent=2) + "\n"


FILES = {
    "docs/settings.md": render_settings_page,
    "config/localize.yaml": render_parameter_file,
    "config/launch_arguments.json": render_launch_arguments,
}

if __name__ == "__main__":
    for name, text in FILES.items():
        Path(name).write_text(text(), "utf-8")
