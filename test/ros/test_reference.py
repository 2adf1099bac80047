import json
import re

import pytest
import yaml

from agcosplace_ros.core import configuration
from agcosplace_ros.messages.outputs import ODOM_TOPIC, TOPIC_TYPES
from agcosplace_ros.ros.run import open_ros_node
from agcosplace_ros.ros.settings import NodeSettings, read_params_file
from agcosplace_ros.ros.tools.reference import FILES


@pytest.mark.parametrize("name", FILES)
def test_generated_files_are_current(pytestconfig, name):
    assert (pytestconfig.rootpath / name).read_text("utf-8") == FILES[name](), "run make settings"


def test_we_and_ros_read_the_defaults_from_the_file(pytestconfig):
    path = pytestconfig.rootpath / "config/localize.yaml"
    assert configuration.build_settings(NodeSettings, read_params_file(path)) == NodeSettings()
    arguments, defaults = (
        ["--params-file", str(path)],
        configuration.flatten_settings(NodeSettings()),
    )
    with open_ros_node(
        "any", arguments, automatically_declare_parameters_from_overrides=True
    ) as node:
        assert {name: node.get_parameter(name).value for name in defaults} == defaults


def test_the_examples_name_only_our_topics(pytestconfig):
    config = pytestconfig.rootpath / "config"
    layout = json.loads((config / "localize.foxglove.json").read_text())
    assert set(re.findall(r"\w+!\w+", json.dumps(layout["layout"]))) == set(layout["configById"])
    ekf = yaml.safe_load((config / "robot_localization.yaml").read_text())
    topics = set(re.findall(r"/vpr/\w+", json.dumps([layout, ekf])))
    assert ODOM_TOPIC in topics <= {*TOPIC_TYPES, "/vpr/debug_image"}
    assert ekf["ekf_filter_node"]["ros__parameters"]["map_frame"] == NodeSettings().odom_frame_id


def test_rviz_looks_at_our_frame_and_topics(pytestconfig):
    layout = yaml.safe_load((pytestconfig.rootpath / "config/localize.rviz").read_text())
    manager = layout["Visualization Manager"]
    assert manager["Global Options"]["Fixed Frame"] == NodeSettings().odom_frame_id
    topics = {display["Topic"]["Value"] for display in manager["Displays"] if "Topic" in display}
    assert topics == {ODOM_TOPIC, "/vpr/debug_image"}
