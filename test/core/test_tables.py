import numpy as np
import pytest

from agcosplace_ros.core.records import Fix, FixKind, Reason, Result
from agcosplace_ros.core.tables import RESULT_COLUMNS, format_result_row


def test_a_fix_fills_its_row():
    fix = Fix(FixKind.POSE, -33.5, -70.25, 512.0, 1.0, 2.0, np.diag([4.0, 9, 1]), 359.999)
    row = format_result_row("a.jpg", Result(0, fix))
    assert tuple(row) == RESULT_COLUMNS
    assert (row["status"], row["latitude"], row["sigma_m"]) == ("pose", "-33.50000000", "3.000")
    assert row["heading_deg"] == "0.00"


def test_no_fix_leaves_the_position_empty():
    row = format_result_row("a.jpg", Result(0, reason=Reason.NO_MATCH))
    assert {key: value for key, value in row.items() if value} == {
        "image": "a.jpg",
        "status": "no_match",
    }


@pytest.mark.parametrize("name", ["=1+1.jpg", "+a.jpg", "-a.jpg", "@1@2@.jpg", " =a", "\ta"])
def test_names_stay_text_in_a_spreadsheet(name):
    assert format_result_row(name, Result(0, reason=Reason.NO_MATCH))["image"] == f"'{name}"


def test_a_name_that_is_not_utf8_can_be_written():
    row = format_result_row("caf\udce9.jpg", Result(0, reason=Reason.NO_MATCH))
    assert row["image"].encode().startswith(b"caf")
