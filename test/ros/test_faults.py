"""Starting wrongly, and failing inside."""

import shutil
import signal
import sys
import time

import pytest
from node_support import CAMERA_TOPICS, ERROR, make_frame_messages, publish_and_wait, wait_for_fix
from rosgraph_msgs.msg import Clock

from agcosplace_ros.cli.main import main
from agcosplace_ros.ros.tools.harness import make_node_command, start_node_harness
from agcosplace_ros.ros.worker import LatestItemWorker

# The real node, with a tracker that fails or hangs when the frame's first pixel says so.
FAULT_INJECTION_SCRIPT = """
import sys, time
from agcosplace_ros.cli.main import main
from agcosplace_ros.integrity.tracker import Tracker

def process(self, frame, *arguments, real=Tracker.process):
    if list(frame.image[0, 0]) == [1, 2, 3]:
        raise ZeroDivisionError("injected fault")
    if list(frame.image[0, 0]) == [4, 5, 6]:
        time.sleep(3.5)
    return real(self, frame, *arguments)

Tracker.process = process
sys.exit(main())
"""


@pytest.fixture
def run_expecting_error(capfd, monkeypatch):
    """Runs the command in this process, and returns its one line of standard error."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(*arguments):
        capfd.readouterr()
        assert main(["node", *map(str, arguments)]) == 1
        lines = capfd.readouterr().err.splitlines()
        (line,) = [line for line in lines if not line.startswith("[WARN]")]
        return line

    return run


@pytest.mark.parametrize(
    ("parameter", "cause"),
    [
        ("topk:=3", "Did you mean top_k?"),
        ("camera.pitch_deg:=200", "from -180 to 180"),
        ("map:=/nowhere", "agcosplace map build"),
        ("image_topic:=my camera", "not a topic name"),
        ("gps_topic:=/vpr/fix", "which this node writes"),
        ("gps_topic:=/mavros/global_position/global", "raw/fix"),
        ("odometry_topic:=/vpr/odom", "which this node writes"),
        ("autopilot.url:=com3", "com3"),
        ("camera.calibration:=/nowhere.yaml", "/nowhere.yaml"),
    ],
)
def test_a_bad_parameter_stops_it_in_one_line(run_expecting_error, survey_map, parameter, cause):
    assert cause in run_expecting_error("--map", survey_map, "--ros-args", "-p", parameter, "--")


def test_a_bad_file_stops_it_in_one_line(run_expecting_error, tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("/**:\n  ros__parameters:\n    tracking:\n      enable: false\n")
    assert f"{path}: There is no setting" in run_expecting_error(
        "--ros-args", "--params-file", path
    )


def test_a_damaged_map_stops_it_in_one_line(run_expecting_error, survey_map, tmp_path):
    damaged = shutil.copytree(survey_map, tmp_path / "map")
    next(damaged.glob("*.onnx")).write_bytes(b"")
    assert "damaged" in run_expecting_error("--map", damaged)


def test_an_exception_or_a_stall_shows_and_the_node_carries_on(survey_map, frames):
    command = [
        sys.executable,
        "-c",
        FAULT_INJECTION_SCRIPT,
        *make_node_command({"map": survey_map})[3:],
    ]
    with start_node_harness(command) as harness:
        fixes = harness.subscribe("/vpr/fix")
        harness.connect({topic: make_frame_messages(*frames[0])[topic] for topic in CAMERA_TOPICS})
        for marks, symptom in (
            ((4, 5, 6), "One frame has taken"),
            ((1, 2, 3), "ZeroDivisionError"),
        ):
            messages = make_frame_messages(*frames[0])
            for index, mark in enumerate(marks):
                messages[CAMERA_TOPICS[1]].data[index] = mark
            publish_and_wait(harness, messages)
            statuses = harness.wait_until(
                lambda symptom=symptom: [
                    status
                    for received in harness.diagnostics
                    if symptom in (status := harness.get_status(received=received))["message"]
                ]
            )
            assert statuses[0]["level"] == ERROR
        assert "injected fault" in harness.node.log
        wait_for_fix(harness, frames[1:])
        harness.node.process.send_signal(signal.SIGTERM)
        assert harness.node.process.wait(60) == 0
        assert fixes[-1].msg.status.status == -1


def test_a_paused_simulation_still_gets_no_fix_under_remapped_names(survey_map, frames):
    command = make_node_command({"map": survey_map, "use_sim_time": True})
    with start_node_harness([*command, "-r", f"{CAMERA_TOPICS[1]}:=/down/image"]) as harness:
        fixes, clock = harness.subscribe("/vpr/fix"), Clock()
        clock.clock.sec = 1000
        info, image = map(make_frame_messages(*frames[0], 10**12 - 1).get, CAMERA_TOPICS)
        harness.connect({"/clock": clock, "/down/camera_info": info, "/down/image": image})
        harness.wait_until(
            lambda: harness.publish({"/clock": clock}) or (fixes and fixes[-1].stamp_ns == 10**12)
        )
        harness.publish({"/down/image": image})
        harness.wait_until(lambda: harness.get_status()["frames"] == "1")
        harness.wait_until(lambda: harness.get_status()["reason"] == "camera_silent")
        harness.wait_until(
            lambda: (
                harness.publish({"/down/camera_info": info})
                or harness.get_status()["lens"] == "CameraInfo"
            )
        )


def test_a_dead_worker_is_not_silent():
    worker = LatestItemWorker(lambda item: 1 / item)
    worker.put(0)
    deadline_s = time.monotonic() + 30
    with pytest.raises(ZeroDivisionError):
        while time.monotonic() < deadline_s:
            worker.get_busy_duration_s()
            time.sleep(0.01)
    worker.close()
