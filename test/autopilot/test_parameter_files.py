from pathlib import Path

import pytest
from pymavlink import mavparm

from agcosplace_ros.autopilot.firmware.ardupilot import (
    EXCLUDING_SATELLITE_COUNT,
    HOLD_SCRIPT,
    HOLD_SCRIPT_VALUE,
    list_ardupilot_requirements,
)
from agcosplace_ros.autopilot.firmware.px4 import list_px4_requirements

CONFIG = Path(__file__).resolve().parents[2] / "config"
ARDUPILOT = list_ardupilot_requirements((4, 6), without_gps=False)


def test_mission_planner_file_has_the_required_values():
    values = mavparm.MAVParmDict()
    values.load(str(CONFIG / "ardupilot.param"), use_excludes=False)
    assert values == {requirement.name: requirement.value for requirement in ARDUPILOT}


@pytest.mark.parametrize(
    ("name", "requirements"),
    [
        ("ardupilot.params", ARDUPILOT),
        ("px4-1.15.params", list_px4_requirements((1, 15))),
        ("px4-1.18.params", list_px4_requirements((1, 18))),
    ],
)
def test_qgroundcontrol_file_has_the_required_values(name, requirements):
    lines = (CONFIG / name).read_text().splitlines()
    rows = [line.split("\t") for line in lines if not line.startswith("#")]
    values = {parameter: float(value) for _, _, parameter, value, _ in rows}
    # The failsafe's limit is the user's choice, and its default is sufficient.
    assert values == {r.name: r.value for r in requirements if r.name != "COM_POS_FS_EPH"}


def test_hold_script_uses_the_links_constants():
    script = (CONFIG / HOLD_SCRIPT).read_text()
    assert f"HOLD_SATELLITE_COUNT = {EXCLUDING_SATELLITE_COUNT} " in script
    assert f'"{HOLD_SCRIPT_VALUE}"' in script
