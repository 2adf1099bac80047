"""The node with everything attached, on simulated time, so that a busy machine changes nothing."""

import signal
import socket
import time
from types import SimpleNamespace

import numpy as np
import pytest
from node_support import (
    CAMERA_TOPICS,
    call_service,
    compute_error_m,
    plan_flight,
    wait_for_response,
)
from pymavlink.dialects.v20 import common as mavlink
from rosgraph_msgs.msg import Clock
from std_srvs.srv import Trigger

from agcosplace_ros.core.geo import compute_distance_m
from agcosplace_ros.core.records import ImuSample
from agcosplace_ros.messages.inputs import get_stamp_ns
from agcosplace_ros.ros.tools.harness import (
    make_message_constructor,
    make_node_command,
    start_node_harness,
)
from agcosplace_ros.simulate.options import SIMULATED_GPS_TOPIC as GPS
from agcosplace_ros.simulate.sensor_messages import HEIGHT_TOPIC, IMU_TOPIC, SensorMessages

INFO, IMAGE = CAMERA_TOPICS
FIX, FAILOVER, ODOM = (f"/uav1/vpr/{name}" for name in ("fix", "failover_fix", "odom"))
LATENCY_NS = 251_000_000
"""A period, and a little more so that no timeout message has the stamp of a frame."""
SETTINGS = f"""\ufeffOur survey drone
agcosplace:\r
\tros__parameters:\r
\t\tFrame_ID: gps_link\r
\t\timu_topic: {IMU_TOPIC}
\t\theight_topic: {HEIGHT_TOPIC}
\t\tgps_topic: {GPS}
\t\tcamera_timeout_s: 30
\t\tfailover: {{hold_s: '0,5', recover_s: 1}}
\t\ttop_k: 3
"""


def delay_frames(events):
    """Yield each frame one period late, so that its IMU samples arrive first despite the burst."""
    pending = None
    for event in events:
        if isinstance(event, ImuSample):
            yield event
            continue
        if pending:
            yield pending
        pending = event


class SimulatedAircraft:
    """Publishes a flight and /clock, and waits for each frame's answer before going on."""

    def __init__(self, harness, flight):
        self.harness, self.pose, self.messages = harness, None, {}
        self._events = delay_frames(flight.generate_events())
        self._sensors = SensorMessages(make_message_constructor, "rgb8")
        self.fixes = harness.subscribe(FIX)

    def connect(self, flight, topics):
        frame, pose = next(iter(flight))
        messages = self._sensors.make_frame_messages(frame, pose)
        self.harness.connect({"/clock": Clock()} | {topic: messages[topic] for topic in topics})
        self.harness.wait_until(
            lambda: self.set_clock(frame.stamp_ns + 1) or self.harness.diagnostics[-1].stamp_ns
        )

    def set_clock(self, stamp_ns):
        clock = Clock()
        clock.clock.sec, clock.clock.nanosec = divmod(stamp_ns, 10**9)
        self.harness.publish({"/clock": clock})

    def fly_until(self, condition, change=lambda messages: None):
        for event in self._events:
            ((stamp_ns, messages),) = self._sensors.make_flight_messages([event])
            if isinstance(event, ImuSample):
                self.harness.publish(messages)
                continue
            del messages[IMU_TOPIC]
            self.pose, self.messages = event[1], messages
            change(messages)
            # Diagnostics follow the wall clock, and the flight must not end between two of them.
            time.sleep(0.1)
            self.set_clock(stamp_ns + LATENCY_NS)
            self.harness.publish(messages)
            if IMAGE in messages:
                fix = wait_for_response(self.harness, stamp_ns, FIX)
                assert fix.status.status < 0 or compute_error_m(fix, self.pose) < 10
            if condition():
                return
        parts = ("localizer", "integrity", "failover", "autopilot")
        pytest.fail(f"the flight ended first: {list(map(self.harness.get_status, parts))}")


@pytest.fixture(scope="module")
def flight(landscape, written_survey):
    """Rendered on demand, since the tests stop early."""
    return plan_flight(landscape, written_survey, duration_s=40, rate_hz=4, imu_rate_hz=100)


def make_command(survey_map, **settings):
    command = make_node_command({"map": survey_map, "use_sim_time": True} | settings)
    return [*command, "-r", "__ns:=/uav1"]


def test_the_failover_follows_gps_until_it_is_lost_or_wrong(survey_map, flight, tmp_path):
    (tmp_path / "drone.yaml").write_text(SETTINGS, "utf-8")
    command = [*make_command(survey_map, top_k=5), "--params-file", tmp_path / "drone.yaml"]
    with start_node_harness(command) as harness:
        aircraft = SimulatedAircraft(harness, flight)
        chosen, odometry = harness.subscribe(FAILOVER), harness.subscribe(ODOM)
        candidates = harness.subscribe("/uav1/vpr/candidates")
        aircraft.connect(flight, [INFO, IMAGE, IMU_TOPIC, HEIGHT_TOPIC, GPS])

        def fly_until_source(frame_id, reason, **gps_changes):
            def change(messages):
                for name, change_field in gps_changes.items():
                    setattr(messages[GPS], name, change_field(getattr(messages[GPS], name)))

            def has_switched():
                is_named = reason in harness.get_status("failover")["reason"]
                return is_named and chosen and chosen[-1].msg.header.frame_id == frame_id

            aircraft.fly_until(has_switched, change)
            assert compute_error_m(chosen[-1].msg, aircraft.pose) < 15

        aircraft.fly_until(lambda: harness.get_status("integrity")["state"] == "confirmed")
        assert float(harness.get_status("integrity")["protection_level_m"]) > 0
        fly_until_source("base_link", "healthy")
        fly_until_source("gps_link", "GPS", altitude=lambda _: np.inf)
        fly_until_source("base_link", "healthy")
        fly_until_source("gps_link", "disagrees", latitude=lambda degrees: degrees + 0.001)
        switched_count = len(chosen)

        def make_late(messages):
            messages[GPS].latitude += 0.001
            if len(chosen) < switched_count + 2:
                messages[GPS].header.stamp.sec -= 2

        late_s = aircraft.pose.time_s
        aircraft.messages[IMAGE].header.stamp.sec -= 2
        harness.publish({IMAGE: aircraft.messages[IMAGE]})
        aircraft.fly_until(lambda: aircraft.pose.time_s > late_s + 2, make_late)
        assert {entry.msg.header.frame_id for entry in chosen[switched_count:]} == {"gps_link"}

        stamps = [(c.stamp_ns, c.msg.header.frame_id) for c in chosen if c.msg.status.status >= 0]
        assert len(set(stamps)) == len(stamps)
        assert all(np.isfinite(c.msg.altitude) for c in chosen if c.msg.status.status >= 0)
        assert 0 < len(candidates[0].msg.poses) <= 6
        statuses = [harness.get_status(received=entry) for entry in harness.diagnostics]
        assert ("used", "used") in [(status["attitude"], status["height"]) for status in statuses]
        assert harness.diagnostics[-1].msg.status[0].name == "uav1/agcosplace: localizer"

        # With no frame at all, odometry follows the clock on the IMU.
        stamp_ns = get_stamp_ns(aircraft.messages[INFO]) + LATENCY_NS
        for step_ns in range(2 * 10**7, 10**8, 2 * 10**7):
            harness.wait_until(
                lambda at=stamp_ns + step_ns: aircraft.set_clock(at) or odometry[-1].stamp_ns == at
            )

        assert harness.get_status("integrity")["gps"] == "distrusted"
        call_service(harness, Trigger, "/uav1/vpr/reset", Trigger.Request())
        harness.wait_until(lambda: harness.get_status("integrity")["gps"] != "distrusted")
        assert "Traceback" not in harness.node.log


def test_an_autopilot_gets_fixes_and_a_last_no_fix_on_sighup(survey_map, flight):
    _, start = next(iter(flight))
    with socket.socket(type=socket.SOCK_DGRAM) as autopilot:
        autopilot.bind(("127.0.0.1", 0))
        settings = {
            "autopilot.url": f"udpout:127.0.0.1:{autopilot.getsockname()[1]}",
            "initial_position.latitude": start.latitude,
            "initial_position.longitude": start.longitude,
            "camera_timeout_s": 30,
            "gps_topic": "/silent",
            "imu_topic": IMU_TOPIC,
        }
        with start_node_harness(make_command(survey_map, **settings)) as harness:
            aircraft = SimulatedAircraft(harness, flight)
            chosen = harness.subscribe(FAILOVER)
            aircraft.connect(flight, [INFO, IMAGE, IMU_TOPIC])
            autopilot.settimeout(60)
            autopilot.connect(autopilot.recvfrom(2048)[1])
            autopilot.setblocking(False)
            codec, sent = mavlink.MAVLink(SimpleNamespace(write=autopilot.send), 1, 1), []

            def has_fix_arrived():
                codec.heartbeat_send(2, mavlink.MAV_AUTOPILOT_ARDUPILOTMEGA, 128, 0, 4)
                codec.global_position_int_send(0, 0, 0, 60_000, 60_000, 0, 0, 0, 0)
                position = round(aircraft.pose.latitude * 1e7), round(aircraft.pose.longitude * 1e7)
                time_us = round(aircraft.pose.time_s * 1e6) + 1
                codec.gps_raw_int_send(time_us, 3, *position, 60_000, 80, 80, 1200, 0, 14)
                sent.extend(read_gps_inputs(autopilot, codec))
                return sent and sent[-1].fix_type >= 2 and harness.get_status()["height"] == "used"

            def is_forwarding_gps():
                is_gps = harness.get_status("failover")["source"] == "gps"
                return is_gps and chosen and chosen[-1].msg.status.status >= 0

            aircraft.fly_until(lambda: has_fix_arrived() and is_forwarding_gps())
            truth = aircraft.pose.latitude, aircraft.pose.longitude
            assert compute_distance_m(truth, (sent[-1].lat / 1e7, sent[-1].lon / 1e7)) < 15
            harness.node.process.send_signal(signal.SIGHUP)
            assert harness.node.process.wait(60) == 0
            assert list(read_gps_inputs(autopilot, codec))[-1].fix_type <= 1


def read_gps_inputs(connection, codec):
    try:
        while True:
            messages = codec.parse_buffer(connection.recv(2048)) or ()
            yield from (message for message in messages if message.get_type() == "GPS_INPUT")
    except BlockingIOError:
        return
