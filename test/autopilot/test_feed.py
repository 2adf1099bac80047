"""The feed and the real integrity monitor on a simulated clock, through real MAVLink bytes."""

import itertools
import math

import numpy as np
import pytest
from autopilot_peer import (
    HOME_MSL_M,
    PARAMETERS,
    AutopilotPeer,
    convert_to_offset_m,
    get_gps_unix_time_s,
    is_gps_rate_healthy,
)
from integrity_support import HOME, make_estimate, make_lost_estimate
from pymavlink.dialects.v20 import common

from agcosplace_ros.autopilot.feed import CYCLE_PERIOD_S, Feed
from agcosplace_ros.autopilot.host import LinkHost
from agcosplace_ros.autopilot.mavlink.sensors import GPS_LATENCY_NS
from agcosplace_ros.autopilot.settings import AutopilotSettings
from agcosplace_ros.core.geo import make_body_from_camera
from agcosplace_ros.core.records import NavigationState
from agcosplace_ros.core.settings import CameraSettings, InitialPositionSettings, Settings
from agcosplace_ros.integrity.monitor import IntegrityMonitor
from agcosplace_ros.integrity.settings import FailoverSettings

UNIX_S = 1_800_000_000.0
VELOCITY_M_S = np.array([12.0, -5.0, 1.0])
MAP_OFFSET_M = np.array([6.4, 4.8])
NO_FIX, HAND_BACK, STANDBY, EXCLUDING, HOLDING = (1, 0), (2, 6), (3, 6), (6, 99), (1, 99)
"""(fix type, satellite count) of GPS_INPUT."""


def compute_position_m(time_s):
    return VELOCITY_M_S[:2] * time_s


def compute_gps_m(time_s):
    return tuple(compute_position_m(time_s - GPS_LATENCY_NS / 1e9))


def make_flight_estimate(time_s, **changes):
    return make_estimate(time_s, compute_position_m(time_s) + MAP_OFFSET_M, VELOCITY_M_S, **changes)


def make_spoofer(start_s):
    return lambda time_s: tuple(np.add(compute_gps_m(time_s), (0, 2 * (time_s - start_s))))


class FeedHarness:
    def __init__(self, kind="ardupilot", in_map=True, settings=None, options=None, **state):
        self.peer = AutopilotPeer(kind, **state)
        self.monitor = IntegrityMonitor(FailoverSettings())
        self.imu_samples, self.heights_m, self.gimbal_rotations = [], [], []
        self.now_s, self.camera_fault, self.get_estimate = 0.0, "", make_lost_estimate
        self.is_peer_reading, self.unread = True, b""
        host = LinkHost(
            settings or Settings(),
            lambda: round(self.now_s * 1e9),
            lambda stamp_ns: self.monitor.evaluate_integrity(self.get_estimate(stamp_ns / 1e9)),
            lambda: self.camera_fault,
            lambda *_: in_map,
            self.monitor.process_gps,
            self.imu_samples.append,
            lambda _, height_m: self.heights_m.append(height_m),
            lambda _, rotation: self.gimbal_rotations.append(rotation),
        )
        self.feed = Feed(AutopilotSettings(kind=kind, **options or {}), host)
        self.codec = common.MAVLink(None, 1, 197)

    def run_cycles(self, duration_s, get_estimate=make_flight_estimate, get_gps_m=compute_gps_m):
        """Return the start time."""
        start_s, self.get_estimate = self.now_s, get_estimate
        for _ in range(round(duration_s / CYCLE_PERIOD_S)):
            self.peer.gps_m = get_gps_m(self.now_s)
            self.receive_bytes(self.peer.encode_telemetry(self.now_s))
            for message in self.feed.run_cycle(self.now_s, UNIX_S + self.now_s):
                self.unread += message.pack(self.codec)
            if self.is_peer_reading:
                self.peer.receive_bytes(self.unread, self.now_s)
                self.unread = b""
            self.now_s = round(self.now_s + CYCLE_PERIOD_S, 3)
        self.peer.check_protocol()
        return start_s

    def run_on_ground(self, duration_s, gps_m=(30, 40)):
        return self.run_cycles(duration_s, make_lost_estimate, lambda _: gps_m)

    def receive_bytes(self, data):
        for message in self.codec.parse_buffer(data) or ():
            self.feed.receive_message(message, self.now_s)

    def get_gps_inputs(self, since_s=0.0):
        return [message for _, message in self.peer.get_messages("GPS_INPUT", since_s)]

    def list_modes(self, since_s=0.0):
        modes = [(m.fix_type, m.satellites_visible) for m in self.get_gps_inputs(since_s)]
        return [mode for mode, _ in itertools.groupby(modes)]

    def list_position_times_s(self):
        sent = [t for t, message in self.peer.get_messages("GPS_INPUT") if message.fix_type > 1]
        for name in "GLOBAL_POSITION_SENSOR", "VISION_POSITION_ESTIMATE":
            sent += [time_s for time_s, _ in self.peer.get_messages(name)]
        return sent

    def get_status(self):
        return self.feed.get_status(self.now_s)


@pytest.fixture
def flying():
    """Armed, with the map's offset learnt."""
    harness = FeedHarness(armed=True, height_m=70, options={"override_channel": 7})
    harness.run_cycles(5)
    return harness


def test_standby_is_a_healthy_receiver_at_the_offset_corrected_position(flying):
    sent = flying.peer.get_messages("GPS_INPUT", flying.run_cycles(5))
    assert is_gps_rate_healthy([time_s for time_s, _ in sent])
    assert flying.list_modes() == [STANDBY]
    for time_s, message in sent:
        position_m = convert_to_offset_m(message.lat, message.lon)
        assert position_m == pytest.approx(compute_position_m(time_s), abs=0.4)
        assert (message.ve, message.vn, message.alt, message.yaw) == (12, -5, HOME_MSL_M + 70, 9000)
        assert get_gps_unix_time_s(message) == pytest.approx(UNIX_S + time_s, abs=0.002)
    assert flying.peer.get_texts() == ["VPR: vision fix, GPS backup ready"]


def test_spoofed_gps_is_excluded_and_returns_only_after_agreeing(flying):
    start_s = flying.run_cycles(8, get_gps_m=make_spoofer(flying.now_s))
    assert flying.list_modes() == [STANDBY, EXCLUDING]
    _, warning = flying.peer.get_messages("STATUSTEXT", start_s)[0]
    assert warning.text.startswith("VPR: GPS is wrong, using vision (1")
    assert warning.severity == common.MAV_SEVERITY_CRITICAL
    assert flying.get_status()["gps_disagrees"] == flying.get_status()["gps_excluded"] == "yes"
    assert flying.list_modes(flying.run_cycles(4)) == [EXCLUDING]
    assert flying.list_modes(flying.run_cycles(12)) == [EXCLUDING, HAND_BACK, STANDBY]
    assert flying.peer.get_texts()[-1] == "VPR: using GPS again, checked by vision"


def test_jammed_gps_stays_excluded_through_its_false_fixes(flying):
    rng = np.random.default_rng(0)
    flying.run_cycles(1, get_gps_m=lambda _: None)
    start_s = flying.run_cycles(
        20, get_gps_m=lambda _: tuple(rng.normal(0, 200, 2)) if rng.random() < 0.9 else None
    )
    assert flying.list_modes(start_s) == [EXCLUDING]


def test_gps_that_returns_wrong_is_never_used(flying):
    start_s = flying.run_cycles(3, get_gps_m=lambda _: None)
    flying.run_cycles(12, get_gps_m=lambda time_s: tuple(compute_position_m(time_s) + (100, 0)))
    assert flying.list_modes(start_s) == [EXCLUDING]


def test_repeated_gps_message_is_a_lost_receiver_and_not_a_wrong_one(flying):
    flying.peer.is_gps_unplugged = True
    start_s = flying.run_cycles(4)
    assert flying.peer.get_texts(start_s) == ["VPR: GPS lost, using vision"]
    flying.peer.is_gps_unplugged = False
    flying.run_cycles(7)
    assert flying.list_modes() == [STANDBY, EXCLUDING, HAND_BACK, STANDBY]


@pytest.mark.parametrize(
    ("has_script", "text"), [(True, "and no vision"), (False, "but still in use")]
)
def test_wrong_gps_is_held_out_while_vision_is_lost(has_script, text, flying):
    flying.peer.has_script, spoofer = has_script, make_spoofer(flying.now_s)
    flying.run_cycles(8, get_gps_m=spoofer)
    start_s = flying.run_cycles(5, make_lost_estimate, spoofer)
    assert flying.list_modes(start_s) == [HOLDING]
    assert any(f"GPS is wrong, {text}" in sent for sent in flying.peer.get_texts(start_s))
    final, text = flying.feed.make_final_messages("node stopped", flying.now_s)
    assert (final.fix_type, final.satellites_visible) == NO_FIX
    assert text.text == "VPR: no fix: node stopped"


def test_lost_gps_is_not_held_out_when_it_returns_without_vision(flying):
    flying.run_cycles(2, get_gps_m=lambda _: None)
    flying.run_cycles(2, make_lost_estimate, lambda _: None)
    assert flying.list_modes(flying.run_cycles(3, make_lost_estimate)) == [NO_FIX]
    assert "VPR: using GPS again, unchecked" in flying.peer.get_texts()


def test_pilot_overrules_either_way(flying):
    flying.peer.switch_pwm_us = 1900
    start_s = flying.run_cycles(3)
    assert flying.list_modes(start_s) == [EXCLUDING]
    assert flying.peer.get_texts(start_s) == ["VPR: pilot's choice, using vision"]
    flying.peer.switch_pwm_us = 1500
    start_s = flying.run_cycles(10, get_gps_m=make_spoofer(flying.now_s))
    assert flying.list_modes(start_s) == [HAND_BACK, STANDBY]
    assert "pilot selected GPS, which is wrong" in flying.peer.get_texts()[-1]
    flying.peer.switch_pwm_us = 0
    assert flying.list_modes(flying.run_cycles(1)) == [EXCLUDING]


@pytest.mark.parametrize("kind", ["ardupilot", "px4"])
@pytest.mark.parametrize(
    "changes",
    [
        {"state": NavigationState.TENTATIVE, "reset_count": 1},
        {"sigma_m": 15.1},
        {"sigma_m": math.nan},
        {"fix_changes": {"velocity_enu_m_s": None}},
        {"fix_changes": {"velocity_enu_m_s": np.array([math.nan, 0, 0])}},
        {"fix_changes": {"velocity_sigma_m_s": 2.1}},
    ],
)
def test_only_a_confirmed_certain_position_and_velocity_are_sent(kind, changes):
    harness = FeedHarness(kind, armed=True)
    harness.run_cycles(2)
    start_s = harness.run_cycles(2, lambda t: make_flight_estimate(t, **changes), lambda _: None)
    assert 0 < max(harness.list_position_times_s()) < start_s
    assert harness.get_status()["sending"].startswith("no fix: ")


def test_pilot_is_told_the_true_cause_of_no_fix(flying):
    flying.camera_fault = "map is damaged"
    start_s = flying.run_cycles(1, make_lost_estimate)
    assert flying.peer.get_texts(start_s) == ["VPR: no fix: map is damaged"]


@pytest.mark.parametrize("kind", ["ardupilot", "px4"])
@pytest.mark.parametrize("gps_m", [(0, 0), None])
def test_recording_from_elsewhere_does_not_reach_the_vehicle(kind, gps_m):
    def make_recorded_estimate(time_s):
        return make_estimate(time_s, (1000, 0), independent_view_count=20)

    harness = FeedHarness(kind, armed=True)
    harness.run_cycles(40, make_recorded_estimate, lambda _: gps_m)
    assert not harness.list_position_times_s()
    assert set(harness.list_modes()) <= {NO_FIX}
    assert not any("ready" in text for text in harness.peer.get_texts())
    bench = FeedHarness(kind, armed=True, options={"bench_test": True})
    bench.run_cycles(2, make_recorded_estimate, lambda _: gps_m)
    assert bench.list_position_times_s()


def test_initial_position_gives_a_fix_on_the_ground_without_gps():
    settings = Settings(initial_position=InitialPositionSettings(*HOME, 1))
    harness = FeedHarness(settings=settings)
    harness.run_cycles(5, make_estimate, lambda _: None)
    assert harness.list_modes() == [EXCLUDING]
    assert harness.get_status()["setup"] == "set ARMING_CHECK to 1044470"


def test_values_that_the_script_holds_are_not_reported_as_wrong():
    harness = FeedHarness(options={"override_channel": 7}, switch_pwm_us=1900)
    harness.run_cycles(0.2)
    harness.peer.parameters |= {"GPS_AUTO_SWITCH": 0, "GPS_PRIMARY": 1}
    harness.run_cycles(12)
    assert harness.get_status()["setup"] == ""


def test_backup_is_ready_only_if_the_autopilot_echoes_our_position():
    harness = FeedHarness(armed=True, parameters=PARAMETERS | {"GPS2_TYPE": 0})
    harness.run_cycles(5)
    assert harness.peer.get_texts() == ["VPR: no backup: the autopilot ignores GPS 2"]


def test_vehicle_set_up_for_version_0_1_0_is_told_what_to_change():
    harness = FeedHarness(parameters=PARAMETERS | {"GPS_AUTO_SWITCH": 4}, has_script=False)
    harness.run_on_ground(4)
    assert harness.list_modes() == [STANDBY]
    assert harness.peer.get_texts()[-1] == "VPR: set GPS_AUTO_SWITCH to 1"
    harness.peer.parameters["GPS_AUTO_SWITCH"] = 1
    harness.run_on_ground(10)
    assert harness.peer.get_texts()[-1] == "VPR: install agcosplace_gps_hold.lua"


def test_peer_that_stops_reading_gets_one_second_of_positions_and_then_no_fix(flying):
    flying.is_peer_reading = False
    flying.run_cycles(8)
    assert flying.get_status()["link"] == "stalled"
    flying.is_peer_reading = True
    start_s = flying.run_cycles(0.1)
    fix_types = [message.fix_type for message in flying.get_gps_inputs(start_s)]
    assert fix_types.count(3) <= 10 and set(fix_types[10:]) == {1}
    flying.run_cycles(1)
    assert flying.list_modes()[-1] == STANDBY


def test_gps_is_mirrored_on_the_ground_until_arming():
    harness = FeedHarness()
    harness.run_on_ground(4, (48, -20))
    assert harness.list_modes() == [STANDBY]
    mirrored = harness.get_gps_inputs()[-1]
    assert convert_to_offset_m(mirrored.lat, mirrored.lon) == pytest.approx((48, -20), abs=0.02)
    assert (mirrored.alt, mirrored.yaw) == (583, 0)
    assert (mirrored.ve, mirrored.horiz_accuracy) == pytest.approx((0.1, 0.9))
    harness.peer.armed = True
    assert harness.list_modes(harness.run_cycles(3, make_lost_estimate)) == [NO_FIX]
    assert harness.list_modes(harness.run_cycles(3)) == [STANDBY]
    assert harness.peer.get_texts() == [
        "VPR: mirroring GPS until armed",
        "VPR: no fix: no match",
        "VPR: vision fix, GPS backup ready",
    ]


@pytest.mark.parametrize(
    ("state", "gps_m", "camera_fault", "reason"),
    [
        ({"in_map": False}, (0, 0), "", "outside the map"),
        ({}, None, "", "no GPS"),
        ({"muted": {"GPS_RAW_INT"}}, (0, 0), "", "no GPS"),
        ({}, (0, 0), "camera frozen", "camera frozen"),
    ],
)
def test_arming_is_blocked_when_vision_could_not_take_over(state, gps_m, camera_fault, reason):
    harness = FeedHarness(**state)
    harness.camera_fault = camera_fault
    harness.run_on_ground(2, gps_m)
    assert harness.list_modes() == [NO_FIX]
    assert reason in harness.peer.get_texts()[-1]


def test_mirroring_stops_when_the_armed_state_is_unknown():
    harness = FeedHarness()
    harness.run_on_ground(2)
    harness.peer.muted = {"HEARTBEAT"}
    muted_s = harness.run_on_ground(6)
    assert max(harness.list_position_times_s()) < muted_s + 3


def test_own_position_reported_as_the_first_receiver_is_not_gps(flying):
    sent = flying.get_gps_inputs()[-1]
    echo = flying.peer.codec.gps_raw_int_encode(1, 3, sent.lat, sent.lon, 0, 0, 0, 0, 0, 6)
    assert flying.feed.firmware.is_echo(echo)
    echo.satellites_visible = 12
    assert not flying.feed.firmware.is_echo(echo)


def test_missing_altitude_gives_no_fix_and_its_stream_is_requested():
    harness = FeedHarness(armed=True, muted={"GLOBAL_POSITION_INT"})
    harness.run_cycles(3)
    assert harness.list_modes() == [NO_FIX]
    requests = {(m.param1, m.param2) for _, m in harness.peer.get_messages("COMMAND_LONG")}
    assert (common.MAVLINK_MSG_ID_GLOBAL_POSITION_INT, 200_000) in requests
    assert (common.MAVLINK_MSG_ID_GPS_RAW_INT, 200_000) not in requests


def test_denied_imu_rate_is_requested_again_at_a_rate_that_plane_allows(flying):
    commands = [message for _, message in flying.peer.get_messages("COMMAND_LONG")]
    intervals_us = [m.param2 for m in commands if m.param1 == common.MAVLINK_MSG_ID_RAW_IMU]
    assert intervals_us == [20_000, 25_000]


def test_unset_clock_gives_way_to_the_autopilots():
    harness = FeedHarness(unix_s=UNIX_S + 1e6)
    harness.run_on_ground(0.1)
    assert get_gps_unix_time_s(harness.get_gps_inputs()[0]) == pytest.approx(
        UNIX_S + 1e6, abs=0.002
    )


@pytest.mark.parametrize(
    ("gimbal", "fix_changes", "yaw_cdeg"),
    [
        (False, {"heading_deg": 359.999}, 36_000),
        (True, {}, 0),
        (False, {"heading_sigma_deg": 20}, 0),
    ],
)
def test_yaw_is_sent_only_if_it_is_the_bodys_and_certain(gimbal, fix_changes, yaw_cdeg):
    harness = FeedHarness(armed=True, settings=Settings(camera=CameraSettings(gimbal=gimbal)))
    harness.run_cycles(1, lambda time_s: make_flight_estimate(time_s, fix_changes=fix_changes))
    assert {(m.fix_type, m.yaw) for m in harness.get_gps_inputs()} == {(3, yaw_cdeg)}


def test_px4_1_18_gets_an_auxiliary_global_position():
    harness = FeedHarness("px4", armed=True, height_m=70)
    harness.run_cycles(5)
    sent = harness.peer.get_messages("GLOBAL_POSITION_SENSOR", harness.run_cycles(4))
    assert len(sent) == 20 and not harness.peer.get_messages("VISION_POSITION_ESTIMATE")
    for time_s, message in sent:
        position_m = convert_to_offset_m(message.lat, message.lon)
        assert position_m == pytest.approx(compute_position_m(time_s), abs=0.4)
        assert message.alt == HOME_MSL_M + 70 and math.isnan(message.alt_ellipsoid)
    assert harness.get_status()["setup"] == ""


@pytest.mark.parametrize("minor", [15, 16, 17])
def test_older_px4_gets_a_local_position_at_ten_hertz(minor):
    harness = FeedHarness("px4", armed=True, version=(1, minor), height_m=70)
    harness.run_cycles(5)
    sent = harness.peer.get_messages("VISION_POSITION_ESTIMATE", harness.run_cycles(4))
    assert len(sent) == 40 and not harness.peer.get_messages("GLOBAL_POSITION_SENSOR")
    for time_s, message in sent:
        assert (message.y, message.x) == pytest.approx(compute_position_m(time_s), abs=0.4)
        assert message.z == -70


@pytest.mark.parametrize(
    ("state", "sigma_m", "reason"),
    [
        ({"muted": {"AUTOPILOT_VERSION"}}, 1, "version is unknown"),
        ({"version": (1, 14)}, 1, "older than 1.15"),
        ({"version": (1, 16), "muted": {"GPS_GLOBAL_ORIGIN"}}, 1, "no global origin"),
        ({}, 10.5, "too uncertain"),
    ],
)
def test_px4_gets_nothing_that_it_would_misread_or_that_trips_its_failsafe(state, sigma_m, reason):
    harness = FeedHarness("px4", armed=True, **state)
    harness.run_cycles(3, lambda time_s: make_flight_estimate(time_s, sigma_m=sigma_m))
    assert not harness.list_position_times_s()
    assert reason in harness.get_status()["sending"]


def test_px4_pilot_is_told_of_a_spoofer():
    harness = FeedHarness("px4", armed=True)
    harness.run_cycles(5)
    harness.run_cycles(8, get_gps_m=make_spoofer(5))
    assert harness.peer.get_texts()[-1].startswith("VPR: GPS and vision disagree (")


@pytest.mark.parametrize("kind", ["ardupilot", "px4"])
def test_tilt_and_barometric_height_are_read(kind):
    harness = FeedHarness(kind)
    harness.run_on_ground(1)
    harness.peer.armed, harness.peer.height_m, harness.peer.pitch_deg = True, 80, 30
    harness.run_on_ground(1)
    assert harness.heights_m[-1] == pytest.approx(80, abs=0.1)
    up = harness.imu_samples[-1].R_enu_from_body[2]
    assert up == pytest.approx((0.5, 0, math.sqrt(0.75)), abs=1e-6)
    harness.peer.pitch_deg, harness.peer.roll_deg = 0, 30
    harness.run_on_ground(1)
    up = harness.imu_samples[-1].R_enu_from_body[2]
    assert up == pytest.approx((0, 0.5, math.sqrt(0.75)), abs=1e-6)


def test_px4_gives_no_height_if_it_was_never_disarmed():
    harness = FeedHarness("px4", armed=True, height_m=80)
    harness.run_cycles(1)
    assert not harness.heights_m


def test_imu_is_converted_to_si_units_and_stamped_by_boot_time_despite_delays(flying):
    codec, start_s, rng = flying.peer.codec, flying.now_s, np.random.default_rng(0)
    flying.imu_samples.clear()
    for index in range(500):
        # Delays of up to 30 ms, and a burst after a stall of 4 s.
        time_s = start_s + index / 50
        arrival_s = start_s + 7 if 150 < index < 350 else time_s + rng.uniform(0, 0.03)
        flying.now_s = max(flying.now_s, arrival_s)
        imu = codec.raw_imu_encode(round((time_s + 10) * 1e6), 100, 200, -1000, 1, 2, 3, 0, 0, 0)
        flying.receive_bytes(codec.heartbeat_encode(2, 3, 0, 0, 4).pack(codec) + imu.pack(codec))
    stamps_s = np.array([sample.stamp_ns for sample in flying.imu_samples]) / 1e9
    assert stamps_s == pytest.approx(start_s + np.arange(500) / 50, abs=0.01)
    sample = flying.imu_samples[-1]
    assert sample.specific_force_m_s2 == pytest.approx((0.981, -1.961, 9.807), abs=1e-3)
    assert sample.angular_velocity_rad_s == pytest.approx((0.001, -0.002, -0.003))


@pytest.mark.parametrize("pitch_deg", [-90, -45])
@pytest.mark.parametrize(
    ("flags", "yaw_deg"),
    [
        (common.GIMBAL_DEVICE_FLAGS_YAW_IN_VEHICLE_FRAME | common.GIMBAL_DEVICE_FLAGS_YAW_LOCK, 20),
        (common.GIMBAL_DEVICE_FLAGS_YAW_IN_EARTH_FRAME, 97),
    ],
)
def test_gimbal_attitude_becomes_extrinsics(pitch_deg, flags, yaw_deg):
    harness = FeedHarness(settings=Settings(camera=CameraSettings(gimbal=True)), pitch_deg=0)
    harness.run_on_ground(1)
    yaw, pitch = math.radians(yaw_deg) / 2, math.radians(pitch_deg) / 2
    quaternion = np.outer([math.cos(yaw), math.sin(yaw)], [math.cos(pitch), math.sin(pitch)])
    (w, y), (z, x) = quaternion
    codec = common.MAVLink(None, 1, common.MAV_COMP_ID_GIMBAL)
    status = codec.gimbal_device_attitude_status_encode(0, 0, 0, flags, [w, -x, y, z], 0, 0, 0, 0)
    harness.receive_bytes(status.pack(codec))
    expected = make_body_from_camera(20, pitch_deg, 0)
    assert harness.gimbal_rotations[-1] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("state", "remedy"), [({"kind": "px4"}, "autopilot.kind"), ({"system_id": 7}, "system 7")]
)
def test_another_firmware_or_vehicle_gets_only_heartbeats(state, remedy):
    harness = FeedHarness()
    harness.peer = AutopilotPeer(**state)
    harness.peer.system_id = 1
    harness.run_cycles(3)
    assert {message.get_type() for _, message in harness.peer.received} == {"HEARTBEAT"}
    assert remedy in harness.get_status()["link"]
    assert not harness.imu_samples


def test_two_vehicles_behind_one_router_are_named(flying):
    other = AutopilotPeer()
    for _ in range(4):
        flying.receive_bytes(other.encode_telemetry(flying.now_s))
        flying.run_cycles(0.1)
    assert "two vehicles" in flying.get_status()["link"]
