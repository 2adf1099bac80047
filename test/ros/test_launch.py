"""The launch files, under the real `ros2 launch`."""

import subprocess
import sys

import pytest
from node_support import CAMERA_TOPICS, make_frame_messages, wait_for_fix

from agcosplace_ros.ros.tools.harness import start_node_harness

pytest.importorskip("launch_ros", reason="needs ROS 2's launch_ros, which pip cannot install")

PARENT_LAUNCH_FILE = """
from launch import LaunchDescription, actions

def generate_launch_description():
    include = actions.IncludeLaunchDescription("{}/launch/localize.launch.py")
    return LaunchDescription([actions.DeclareLaunchArgument("maps"), include])
"""


@pytest.fixture(scope="module")
def launch(tmp_path_factory, pytestconfig):
    """`ros2 launch` of this checkout's files, whether or not a workspace has been built."""
    prefix, root = tmp_path_factory.mktemp("prefix"), pytestconfig.rootpath
    for path, target in {
        "share/ament_index/resource_index/packages/agcosplace_ros": "resource/agcosplace_ros",
        "lib/agcosplace_ros/agcosplace": "resource/agcosplace",
    }.items():
        (prefix / path).parent.mkdir(parents=True, exist_ok=True)
        (prefix / path).symlink_to(root / target)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AMENT_PREFIX_PATH", str(prefix), prepend=":")
        patch.setenv("PATH", sys.executable.rpartition("/")[0], prepend=":")
        yield lambda name, *arguments: ["ros2", "launch", root / "launch" / name, *arguments]


def test_arguments_override_the_file(launch, survey_map, frames, tmp_path):
    (tmp_path / "mine.yaml").write_text("frame_id: belly\nimage_topic: /unused\n")
    arguments = f"map:={survey_map}", f"params_file:={tmp_path}/mine.yaml", "namespace:=uav1"
    arguments += "camera.gimbal:=true", "gps_topic:=/gps/fix"
    command = launch("localize.launch.py", *arguments, f"image_topic:={CAMERA_TOPICS[1]}")
    with start_node_harness(command) as harness:
        harness.received["/vpr/fix"] = harness.subscribe("/uav1/vpr/fix")
        harness.connect({topic: make_frame_messages(*frames[0])[topic] for topic in CAMERA_TOPICS})
        assert wait_for_fix(harness, frames)[0].header.frame_id == "belly"
        assert harness.get_status()["heading"] == "camera"
        assert harness.get_status("failover")


@pytest.mark.parametrize(
    ("argument", "intended"),
    [("mpa", "map"), ("yaw_deg", "camera.yaw_deg"), ("autopilot_url", "autopilot.url")],
)
def test_a_near_miss_is_refused(launch, argument, intended):
    command = launch("localize.launch.py", f"{argument}:=1")
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode
    assert f"Did you mean {intended}?" in done.stdout + done.stderr


def test_the_arguments_of_a_parent_pass(launch, pytestconfig, tmp_path):
    parent = tmp_path / "robot.launch.py"
    parent.write_text(PARENT_LAUNCH_FILE.format(pytestconfig.rootpath))
    command = launch(parent, "maps:=1", "map:=/nowhere")
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "/nowhere" in done.stdout + done.stderr
    assert "Did you mean" not in done.stdout + done.stderr


def test_launch_fails_with_the_node(launch):
    done = subprocess.run(launch("localize.launch.py"), capture_output=True, text=True, timeout=120)
    assert done.returncode
    assert "agcosplace map build" in done.stdout + done.stderr


def test_replay_takes_a_bag_and_the_same_arguments(launch):
    shown = subprocess.check_output(launch("replay.launch.py", "--show-args"), text=True)
    assert all(
        f"'{name}'" in shown for name in ("bag", "rate", "map", "image_topic", "params_file")
    )
