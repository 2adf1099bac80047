import numpy as np
import pytest

from agcosplace_ros.messages.clocks import ClockAligner

SECOND = 10**9
START = 1_750_000_000 * SECOND
TICK = SECOND // 10


def align_stream(aligner, source, ticks, offset_ns, latency_ns=0):
    """Return each message's aligned stamp less its true time."""
    errors_ns = []
    for tick in ticks:
        true_ns = START + tick * TICK
        aligned_ns = aligner.align_stamp(source, true_ns + offset_ns, true_ns + latency_ns)
        errors_ns.append(aligned_ns - aligner.get_time_ns(true_ns))
    return np.array(errors_ns) / SECOND


@pytest.mark.parametrize("offset_s", [37, 18, -18, -37, 0.9, 650 - START // SECOND, -604_800])
def test_another_clock_is_aligned_by_arrival_and_reported(offset_s):
    aligner, rng = ClockAligner(), np.random.default_rng(0)
    for tick in range(100):
        align_stream(aligner, "imu", [tick], 0)
        latency_ns = int(rng.uniform(0.02, 0.2) * SECOND)
        (error_s,) = align_stream(aligner, "camera", [tick], int(offset_s * SECOND), latency_ns)
    assert 0 < error_s < 0.04
    assert aligner.describe_offsets().startswith("camera stamps are")
    assert ("ahead" in aligner.describe_offsets()) == (offset_s > 0)


@pytest.mark.parametrize("latency_s", [0, 0.3, 5])
def test_latency_is_not_taken_for_an_offset(latency_s):
    aligner = ClockAligner()
    assert not align_stream(aligner, "camera", range(30), 0, int(latency_s * SECOND)).any()
    assert aligner.get_latency_s("camera") == latency_s
    assert not aligner.describe_offsets()


def test_sources_on_one_foreign_clock_keep_their_relative_timing():
    aligner = ClockAligner()
    for tick in range(20):
        imu_s = align_stream(aligner, "imu", [tick], -START // 2, SECOND // 200)
        camera_s = align_stream(aligner, "camera", [tick], -START // 2, 3 * TICK)
    assert camera_s == pytest.approx(imu_s, abs=1e-4)


@pytest.mark.parametrize("stall_s", [10, 100])
def test_frames_after_a_stall_are_still_old(stall_s):
    aligner, offset_ns = ClockAligner(), 650 * SECOND - START
    align_stream(aligner, "camera", range(20), offset_ns)
    for tick in range(20, 35):
        latency_ns = stall_s * SECOND - (tick - 20) * (TICK - 10**6)
        assert abs(align_stream(aligner, "camera", [tick], offset_ns, latency_ns)) < 0.03


@pytest.mark.parametrize("offset_s", [0, 37])
@pytest.mark.parametrize("outlier_s", [-1000, -1.5, 5, 1000])
def test_one_outlier_changes_no_offset(offset_s, outlier_s):
    aligner = ClockAligner()
    align_stream(aligner, "gps", range(10), offset_s * SECOND)
    (error_s,) = align_stream(aligner, "gps", [10], int((offset_s + outlier_s) * SECOND))
    assert error_s == pytest.approx(min(outlier_s, 0), abs=1e-3)
    assert np.abs(align_stream(aligner, "gps", range(11, 30), offset_s * SECOND)).max() < 1e-3
    assert aligner.get_time_ns(START) - START < 10**6


@pytest.mark.parametrize("step_s", [-1000, -20, 37, 1000])
def test_a_step_of_the_sensor_clock_is_learnt_within_a_second(step_s):
    aligner = ClockAligner()
    for tick in range(40):
        align_stream(aligner, "imu", [tick], 0)
        error_s = align_stream(aligner, "camera", [tick], step_s * SECOND * (tick >= 10))
        assert tick < 20 or abs(error_s) < 1e-3


@pytest.mark.parametrize("period_ns", [TICK, 5 * SECOND, 300 * SECOND])
def test_fast_playback_keeps_the_recorded_intervals(period_ns):
    aligner = ClockAligner()
    stamps_ns = [
        aligner.align_stamp("camera", i * period_ns + 1, START + i * 10**7) for i in range(50)
    ]
    assert set(np.diff(stamps_ns)) == {period_ns}
    assert aligner.get_time_ns(START + 49 * 10**7) == stamps_ns[-1]
