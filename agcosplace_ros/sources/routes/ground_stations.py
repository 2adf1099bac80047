"""QGroundControl's .plan and Mission Planner's .waypoints."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.sources.routes import mission
from agcosplace_ros.sources.routes.mission import MissionItem, trace_mission
from agcosplace_ros.sources.routes.route import AltitudeReference, Plan, Waypoint
from agcosplace_ros.sources.text import parse_number

MAV_TYPE_FIXED_WING_OR_VTOL = (1, *range(19, 26))
WAYPOINT_COLUMNS = 12
_WAYPOINTS_HEADER = re.compile(r"qgc\W+wpl\W+(\d+)", re.IGNORECASE)


def parse_qgc_plan(document: dict[str, Any]) -> Plan:
    content = document["mission"]
    items = [item for entry in content["items"] for item in _expand_plan_item(entry)]
    plan = trace_mission(items, _make_home(content.get("plannedHomePosition") or (0, 0, 0)))
    has_wings = content.get("vehicleType") in MAV_TYPE_FIXED_WING_OR_VTOL
    default_m_s = float(content.get("cruiseSpeed" if has_wings else "hoverSpeed") or 0)
    plan.speed_m_s = plan.speed_m_s or (default_m_s if default_m_s > 0 else None)
    return plan


def _expand_plan_item(entry: dict[str, Any]) -> Iterator[MissionItem]:
    if entry["type"] == "SimpleItem":
        # Older plans keep the position apart from the first four parameters.
        values = [*entry["params"], *entry.get("coordinate", ())]
        parameters = tuple(float(values[index] or 0) for index in range(7))
        yield MissionItem(entry.get("doJumpId"), entry["command"], entry["frame"], parameters)
    elif transects := entry.get("TransectStyleComplexItem", {}).get("Items"):
        for transect in transects:
            yield from _expand_plan_item(transect)
    elif "landCoordinate" in entry:
        frame = mission.FRAME_HOME if entry["altitudesAreRelative"] else mission.FRAME_SEA_LEVEL
        approach = entry.get("landingApproachCoordinate") or entry["loiterCoordinate"]
        radius_m = entry["loiterRadius"] if entry.get("useLoiterToAlt", True) else 0
        for command, position in (
            (mission.LOITER_TO_ALTITUDE, approach),
            (mission.LAND, entry["landCoordinate"]),
        ):
            yield MissionItem(None, command, frame, (0, radius_m, 0, 0, *map(float, position)))
    else:
        raise InputError(
            f"its {str(entry.get('complexItemType'))[:40]} item stores no waypoints. Upload the "
            "plan, download it from the vehicle and save that, or give its ground with --area."
        )


def is_waypoints_text(text: str) -> bool:
    return _WAYPOINTS_HEADER.search(text[:2000]) is not None


def parse_waypoints(text: str) -> Plan:
    header = _WAYPOINTS_HEADER.search(text)
    assert header is not None
    first_line = text.count("\n", 0, header.end()) + 1
    items = [
        _parse_waypoint_row(line, number)
        for number, line in enumerate(text.split("\n")[first_line:], first_line + 1)
        if re.search(r"\w", line) and not line.lstrip().startswith("#")
    ]
    # Version 110 stores home as item 0. Version 120 stores no home.
    if header[1] == "110" and items and items[0].sequence == 0:
        return trace_mission(items[1:], _make_home(items[0].parameters[4:]))
    return trace_mission(items, None)


def _parse_waypoint_row(line: str, line_number: int) -> MissionItem:
    # Commas separate only where nothing else does, since they may be decimal marks.
    for separator in r"[\s;|]+", r"[\s,]+":
        cells = [cell for cell in re.split(separator, line.replace('"', "").lower()) if cell]
        values = [0.0 if cell == "nan" else parse_number(cell) for cell in cells]
        numbers = [value for value in values if value is not None]
        if len(numbers) == len(cells) == WAYPOINT_COLUMNS:
            return MissionItem(
                int(numbers[0]), int(numbers[3]), int(numbers[2]), tuple(numbers[4:11])
            )
    raise InputError(
        f"line {line_number} is not {WAYPOINT_COLUMNS} numbers. "
        "Save it again from the ground station."
    )


def _make_home(position: Sequence[float | None]) -> Waypoint | None:
    """Ground stations write zeros for a home position or altitude that they do not know."""
    latitude, longitude, altitude_m = (float(value or 0) for value in position)
    if not (latitude or longitude):
        return None
    return Waypoint(latitude, longitude, altitude_m or None, AltitudeReference.SEA_LEVEL)
