import subprocess
import sys
import time

import pytest
from node_support import CAMERA_TOPICS, make_frame_messages, plan_flight

from agcosplace_ros.ros.run import open_ros_node


@pytest.fixture
def doctor(landscape, written_survey):
    """Runs the command while a camera publishes, and gives its exit status and lines by name."""
    frame, pose = next(iter(plan_flight(landscape, written_survey, width_px=320, height_px=240)))
    messages = make_frame_messages(frame, pose)

    def run(*arguments, stamp_ns=None):
        command = [sys.executable, "-m", "agcosplace_ros", "doctor", *map(str, arguments)]
        with open_ros_node("camera") as node:
            publishers = {t: node.create_publisher(type(messages[t]), t, 20) for t in CAMERA_TOPICS}
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                while process.poll() is None:
                    for topic, publisher in publishers.items():
                        publisher.publish(make_frame_messages(frame, pose, stamp_ns)[topic])
                    time.sleep(0.1)
                return process.returncode, {line.split()[1]: line for line in process.stdout}

    return run


def test_a_valid_setup_passes(doctor, survey_map):
    status, lines = doctor("--map", survey_map, "--wait-s", 60)
    assert (status, list(lines)) == (0, ["ROS", "map", "engine", "camera", "lens"])
    assert "320 x 240" in lines["camera"]
    assert "CameraInfo" in lines["lens"]


def test_a_constant_stamp_fails(doctor):
    _, lines = doctor("--wait-s", 60, stamp_ns=1)
    assert lines["camera"].startswith("FAIL")
    assert "same stamp" in lines["camera"]


def test_each_failure_has_its_remedy(doctor):
    status, lines = doctor("--image-topic", "/elsewhere", "--wait-s", 4)
    assert status == 1
    assert lines["map"].startswith("FAIL")
    assert "agcosplace map build" in lines["map"]
    assert "Set image_topic to one of /camera/image_raw" in lines["camera"]
