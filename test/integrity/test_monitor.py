"""GPS and vision streams with correlated errors, a map offset and latency."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from integrity_support import (
    GPS_ALTITUDE_M,
    HOME,
    get_position_m,
    make_estimate,
    make_gps_fix,
    make_lost_estimate,
)

from agcosplace_ros.core.records import NavigationState
from agcosplace_ros.integrity.monitor import IntegrityMonitor
from agcosplace_ros.integrity.settings import FailoverSettings
from agcosplace_ros.integrity.status import GpsTrust, Source

SPEED_M_S, TURN_RADIUS_M = 20.0, 150.0
MAP_OFFSET_M = np.array([14.4, -10.8])
GPS, VISION, NONE = Source


def compute_truth(time_s):
    angle = SPEED_M_S * time_s / TURN_RADIUS_M
    cos, sin = math.cos(angle), math.sin(angle)
    return TURN_RADIUS_M * np.array([cos, sin]), SPEED_M_S * np.array([-sin, cos])


def generate_gauss_markov(rng, count, step_s, sigma, correlation_s):
    decay = math.exp(-step_s / correlation_s)
    values = rng.normal(0, sigma, (count, 2))
    for index in range(1, count):
        values[index] = decay * values[index - 1] + math.sqrt(1 - decay**2) * values[index]
    return values


def run_flight(
    duration_s,
    get_gps_error=lambda _: (0, 0),
    sigma_m=0.7,
    frame_s=0.2,
    seed=0,
    gps_s=0.2,
    gps_sigma_m=1.5,
    gps_latency_s=0.0,
    latency_s=0.04,
    origin=HOME,
    edit=lambda _, estimate: estimate,
):
    """Return (time, status) for each frame. `get_gps_error` returns None for no fix."""
    rng, monitor = np.random.default_rng(seed), IntegrityMonitor(FailoverSettings())
    frames_s, fixes_s = np.arange(0, duration_s, frame_s), np.arange(0, duration_s + 2, gps_s)
    errors_m = generate_gauss_markov(rng, len(frames_s), frame_s, sigma_m, 30) + MAP_OFFSET_M
    errors_m_s = generate_gauss_markov(rng, len(frames_s), frame_s, 0.3, 2)
    gps_errors_m = generate_gauss_markov(rng, len(fixes_s), gps_s, gps_sigma_m, 60)
    events = [(time_s + latency_s, "vision", index) for index, time_s in enumerate(frames_s)]
    events += [(time_s, "gps", index) for index, time_s in enumerate(fixes_s)]
    statuses = []
    for now_s, source, index in sorted(events):
        if source == "gps":
            error_m = get_gps_error(now_s)
            position_m = compute_truth(now_s - gps_latency_s)[0] + gps_errors_m[index]
            position_m += error_m or 0
            monitor.process_gps(make_gps_fix(now_s, position_m, origin, has_fix=bool(error_m)))
            continue
        time_s = frames_s[index]
        position_m, velocity = compute_truth(time_s)
        velocity = (*(velocity + errors_m_s[index]), 0)
        estimate = make_estimate(time_s, position_m + errors_m[index], velocity, sigma_m, origin)
        statuses.append((time_s, monitor.evaluate_integrity(edit(time_s, estimate))))
    return statuses


def list_switches(statuses):
    groups = itertools.groupby(statuses, key=lambda item: item[1].source)
    return [(next(group)[0], source) for source, group in groups]


def list_sources(statuses):
    return [source for _, source in list_switches(statuses)]


def compute_errors_m(statuses):
    return np.array(
        [math.dist(get_position_m(s.failover_fix), compute_truth(t)[0]) for t, s in statuses]
    )


def make_ramp(speed_m_s, start_s=20):
    return lambda time_s: (0, speed_m_s * max(time_s - start_s, 0))


def make_fault(start_s, end_s, error_m):
    return lambda time_s: error_m if start_s <= time_s < end_s else (0, 0)


def shift_track(estimate, east_m, **changes):
    position_m = estimate.fix.east_m + east_m, estimate.fix.north_m
    return make_estimate(
        estimate.stamp_ns / 1e9, position_m, estimate.fix.velocity_enu_m_s, **changes
    )


@pytest.mark.parametrize(
    ("sigma_m", "frame_s"), [(1, 1 / 30), (3, 0.2), (5, 0.2), (8, 0.2), (1, 3), (2.5, 2)]
)
def test_ramp_of_two_metres_a_second_is_rejected_before_thirty_metres(sigma_m, frame_s):
    for seed in range(5):
        (_, first), (switch_s, second) = list_switches(
            run_flight(42, make_ramp(2), sigma_m, frame_s, seed)
        )
        assert (first, second) == (GPS, VISION)
        assert 0 < make_ramp(2)(switch_s)[1] < 30


@pytest.mark.parametrize(("speed_m_s", "start_s"), [(1, 8), (1, 40), (0.3, 40)])
def test_ramp_is_not_learnt_as_offset(speed_m_s, start_s):
    statuses = run_flight(start_s + 30 / speed_m_s, make_ramp(speed_m_s, start_s), gps_sigma_m=0)
    assert list_sources(statuses) == [GPS, VISION]
    errors_m = compute_errors_m(statuses)
    assert errors_m.max() < 13 and errors_m[-1] < 3


def test_ramp_too_slow_to_detect_stops_at_the_offset_bound():
    statuses = run_flight(900, make_ramp(-0.08), frame_s=1, gps_s=1, gps_sigma_m=0)
    assert statuses[-1][1].gps_trust is GpsTrust.DISTRUSTED
    assert compute_errors_m(statuses).max() < 60


def test_ramp_followed_by_jamming_is_unlearnt():
    def get_gps_error(time_s):
        return make_ramp(0.7)(time_s) if time_s < 30 else None

    assert compute_errors_m(run_flight(60, get_gps_error, sigma_m=0.2, gps_sigma_m=0))[-1] < 1


@pytest.mark.parametrize(
    "options",
    [
        {"sigma_m": 1},
        {"sigma_m": 4},
        {"sigma_m": 8},
        {"sigma_m": 25},
        {"sigma_m": 8, "frame_s": 4, "gps_s": 4},
        {"sigma_m": 1, "gps_s": 1, "latency_s": 1.2},
        {"gps_latency_s": 0.25},
        {"origin": (-17.0, 179.9999)},
    ],
)
def test_healthy_gps_is_never_dropped(options):
    assert list_sources(run_flight(300, **{"frame_s": 0.5} | options)) == [GPS]


@pytest.mark.parametrize("gps_latency_s", [0, 0.15])
def test_hand_over_has_no_step_in_position_or_altitude(gps_latency_s):
    fault = make_fault(60, math.inf, None)
    statuses = run_flight(80, fault, 0.3, gps_sigma_m=0, gps_latency_s=gps_latency_s)
    after = [(time_s, status) for time_s, status in statuses if time_s > 60]
    assert list_sources(after) == [VISION]
    assert compute_errors_m(after).max() < 1.5
    status = after[0][1]
    assert status.map_offset_m == pytest.approx(-MAP_OFFSET_M, abs=1)
    assert status.vision_fix.altitude_m == GPS_ALTITUDE_M
    assert status.vision_fix.covariance_enu_m2[2, 2] < 4**2
    assert (
        status.protection_level_m
        < 12
        < math.dist(get_position_m(status.estimate.fix), compute_truth(after[0][0])[0])
    )


def test_protection_level_bounds_the_error():
    for seed in range(10):
        statuses = run_flight(80, make_fault(40, math.inf, None), 2, 1, seed, 1)[41:]
        assert (compute_errors_m(statuses) < [s.protection_level_m for _, s in statuses]).all()


def test_lost_gps_hands_over_at_once_and_returns_after_agreeing():
    (_, first), (lost_s, second), (back_s, third) = list_switches(
        run_flight(30, make_fault(10, 20, None))
    )
    assert (first, second, third) == (GPS, VISION, GPS)
    assert (lost_s, back_s) == pytest.approx((10, 25), abs=0.3)


def test_intermittent_gps_does_not_toggle_the_source():
    statuses = run_flight(30, lambda time_s: None if time_s > 5 and time_s % 3 < 1 else (0, 0))
    assert list_sources(statuses) == [GPS, VISION]


@pytest.mark.parametrize("error_m", [15, 300])
def test_spoofing_after_jamming_is_never_forwarded(error_m):
    statuses = run_flight(40, lambda t: (0, 0) if t < 10 else None if t < 20 else (error_m, 0))
    assert list_sources(statuses) == [GPS, VISION]


def test_jump_is_never_forwarded_and_gps_returns_after_it():
    statuses = run_flight(45, make_fault(15, 30, (60, 0)))
    assert list_sources(statuses) == [GPS, VISION, GPS]
    assert compute_errors_m(statuses).max() < 6


def test_step_below_the_jump_limit_is_rejected_within_two_seconds():
    _, (switch_s, _) = list_switches(run_flight(20, make_fault(15, 30, (20, 0))))
    assert 15 < switch_s < 17


def test_distrust_outlasts_vision():
    def edit(time_s, estimate):
        return make_lost_estimate(time_s) if time_s > 35 else estimate

    last = run_flight(60, make_ramp(2), edit=edit)[-1][1]
    assert (last.source, last.gps_trust, last.failover_fix) == (NONE, GpsTrust.DISTRUSTED, None)


@pytest.mark.parametrize(
    "changes",
    [
        {"state": NavigationState.TENTATIVE, "independent_view_count": 9},
        {"independent_view_count": 3},
        {"is_from_initial_position": True, "independent_view_count": 0},
    ],
)
def test_weak_track_neither_overrules_gps_nor_replaces_it(changes):
    statuses = run_flight(
        15, make_fault(10, 20, None), edit=lambda _, estimate: shift_track(estimate, 200, **changes)
    )
    assert list_sources(statuses) == [GPS, NONE]


def test_long_track_overrules_gps_that_was_always_wrong():
    statuses = run_flight(
        10,
        lambda _: (500, 0),
        edit=lambda time_s, estimate: replace(estimate, independent_view_count=time_s),
    )
    (_, first), (switch_s, second) = list_switches(statuses)
    assert (first, second) == (GPS, VISION) and 4 < switch_s < 6


@pytest.mark.parametrize(("cut_s", "source"), [(0, NONE), (5, VISION)])
def test_tentative_track_is_used_only_if_gps_has_agreed_with_it(cut_s, source):
    statuses = run_flight(
        10,
        make_fault(cut_s, 20, None),
        edit=lambda _, estimate: replace(estimate, state=NavigationState.TENTATIVE),
    )
    assert statuses[-1][1].source is source


def test_dead_reckoning_that_drifts_is_withheld_and_gps_stays():
    def edit(time_s, estimate):
        drifted = shift_track(estimate, 3 * (time_s - 10), state=NavigationState.DEAD_RECKONING)
        return drifted if time_s > 10 else estimate

    statuses = run_flight(25, edit=edit)
    assert list_sources(statuses) == [GPS]
    assert statuses[-1][1].vision_fix is None


def test_offset_is_learnt_again_when_a_wrong_track_is_replaced():
    def edit(time_s, estimate):
        return shift_track(estimate, -20) if time_s < 10 else replace(estimate, reset_count=1)

    statuses = run_flight(30, make_fault(25, 40, None), gps_sigma_m=0, edit=edit)
    assert list_switches(statuses)[1] == (pytest.approx(25), VISION)
    assert compute_errors_m(statuses).max() < 3


def test_change_of_the_camera_time_offset_is_not_a_gps_fault():
    def edit(time_s, estimate):
        if time_s < 4:
            return replace(estimate, stamp_ns=estimate.stamp_ns + 600_000_000, time_offset_s=0.6)
        return estimate

    assert list_sources(run_flight(15, gps_sigma_m=0, edit=edit)) == [GPS]


def test_biased_velocity_alone_does_not_overrule_gps():
    def edit(_, estimate):
        velocity = estimate.fix.velocity_enu_m_s + (3, 0, 0)
        return replace(estimate, fix=replace(estimate.fix, velocity_enu_m_s=velocity))

    assert list_sources(run_flight(40, edit=edit)) == [GPS]


@pytest.fixture
def monitor():
    return IntegrityMonitor(FailoverSettings())


def step_monitor(monitor, time_s, gps_m=(0, 0), **gps_changes):
    monitor.process_gps(make_gps_fix(time_s, gps_m, **gps_changes))
    return monitor.evaluate_integrity(make_estimate(time_s, independent_view_count=5))


def test_silent_gps(monitor):
    assert monitor.evaluate_integrity(make_estimate(100)).source_reason == "waiting for GPS"
    status = step_monitor(monitor, 100.5)
    assert (status.source, status.disagreement_m) == (GPS, pytest.approx(0))
    status = monitor.evaluate_integrity(make_estimate(103))
    assert (status.source, status.source_reason) == (VISION, "GPS is silent")
    assert (status.failover_fix, status.failover_stamp_ns) == (status.vision_fix, 103 * 10**9)
    assert monitor.evaluate_integrity(make_lost_estimate(104)).source is NONE


@pytest.mark.parametrize(
    "changes",
    [
        {"latitude": math.nan},
        {"latitude": 0, "longitude": 0},
        {"latitude": 95},
        {"altitude_m": math.inf},
        {"sigma_m": math.nan},
        {"sigma_m": -1},
        {"sigma_m": 80},
    ],
)
def test_invalid_gps_message_is_rejected(changes, monitor):
    assert step_monitor(monitor, 1, **changes).source is VISION


@pytest.mark.parametrize("stamp_error_s", [-1.2, -1.5, -1000, 1000])
@pytest.mark.parametrize(("gps_m", "source"), [((0, 0), GPS), ((100, 0), VISION)])
def test_one_stamp_out_of_order_changes_nothing(stamp_error_s, gps_m, source, monitor):
    for index in range(100):
        time_s = 2000 + index / 5
        status = step_monitor(monitor, time_s, gps_m)
        assert index < 10 or status.source is source
        if index == 30:
            monitor.process_gps(make_gps_fix(time_s + stamp_error_s, gps_m))
            assert monitor.evaluate_integrity(make_estimate(time_s + 0.1)).source is source
        if index == 60:
            monitor.evaluate_integrity(make_estimate(time_s + stamp_error_s))
    assert status.disagreement_m == pytest.approx(gps_m[0], abs=0.1)


def test_new_map_forgets_the_offset_and_keeps_distrust(monitor):
    for time_s in range(10):
        status = step_monitor(monitor, time_s, (10 if time_s < 5 else 200, 0))
    assert status.map_offset_m == pytest.approx((10, 0), abs=0.5)
    monitor.forget_map_offset()
    status = step_monitor(monitor, 10, (200, 0))
    assert (status.map_offset_m, status.gps_trust) == (None, GpsTrust.DISTRUSTED)


def test_new_timeline_keeps_distrust_until_gps_agrees_and_reset_clears_it(monitor):
    for time_s in [*range(100, 105), *range(5)]:
        status = step_monitor(monitor, time_s, (200, 0))
        assert time_s == 100 or status.source is VISION
    sources = [step_monitor(monitor, time_s).source for time_s in range(5, 15)]
    assert (sources[0], sources[-1]) == (VISION, GPS)
    for time_s in range(15, 20):
        step_monitor(monitor, time_s, (200, 0))
    monitor.reset()
    assert step_monitor(monitor, 20).source is GPS
