import pytest

from agcosplace_ros.core.time_series import interpolate_samples

SAMPLES = [(0, 10.0), (2, 20.0), (10, 0.0)]


@pytest.mark.parametrize(
    ("time", "expected"),
    [(0, 10), (1, 15), (2, 20), (2.4, 20), (6, None), (9.5, 0), (-0.5, 10), (-1, None), (11, None)],
)
def test_blends_within_max_gap_and_holds_within_max_extrapolation(time, expected):
    assert interpolate_samples(SAMPLES, time, max_gap=2, max_extrapolation=0.5) == expected


def test_no_samples_give_none():
    assert interpolate_samples([], 0, max_gap=2, max_extrapolation=0.5) is None
