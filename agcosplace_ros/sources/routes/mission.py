"""The path that a sequence of MAVLink mission items flies."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import apply_offset_m
from agcosplace_ros.sources.routes.route import MAX_WAYPOINTS, AltitudeReference, Plan, Waypoint

# MAV_CMD and MAV_FRAME values of MAVLink's common.xml.
WAYPOINT, RETURN_TO_LAUNCH, LAND, LOITER_TO_ALTITUDE = 16, 20, 21, 31
DO_JUMP, DO_CHANGE_SPEED, JUMP_TAG, DO_JUMP_TAG = 177, 178, 600, 601
LANDINGS = (LAND, 85, 94)
RADIUS_PARAMETER_BY_LOITER = {17: 2, 18: 2, 19: 2, LOITER_TO_ALTITUDE: 1}
NAVIGATION_COMMANDS = (WAYPOINT, 22, 36, 82, 84, *LANDINGS, *RADIUS_PARAMETER_BY_LOITER)
FRAME_SEA_LEVEL, FRAME_HOME = 0, 3
REFERENCE_BY_FRAME = {
    **dict.fromkeys((FRAME_SEA_LEVEL, 5), AltitudeReference.SEA_LEVEL),
    **dict.fromkeys((FRAME_HOME, 6), AltitudeReference.HOME),
    **dict.fromkeys((10, 11), AltitudeReference.TERRAIN),
}
CIRCLE_SEGMENTS = 12
"""The polygon is then within 3.5% of the loiter radius."""


@dataclass(frozen=True)
class MissionItem:
    sequence: int | None
    """The number by which DO_JUMP names this item."""
    command: int
    frame: int
    parameters: tuple[float, ...]
    """MAVLink's seven. Unset values are 0."""


def trace_mission(items: Sequence[MissionItem], home: Waypoint | None) -> Plan:
    plan = Plan([], home)
    for item in _follow_jumps(items):
        previous = plan.waypoints[-1] if plan.waypoints else None
        if item.command == DO_CHANGE_SPEED and item.parameters[0] < 2 and item.parameters[1] > 0:
            plan.speed_m_s = min(plan.speed_m_s or math.inf, item.parameters[1])
        elif item.command == RETURN_TO_LAUNCH and previous:
            start = home or plan.waypoints[0]
            plan.waypoints.append(
                replace(previous, latitude=start.latitude, longitude=start.longitude)
            )
        elif item.command in NAVIGATION_COMMANDS and (
            waypoint := _resolve_waypoint(item, previous, home)
        ):
            radius_index = RADIUS_PARAMETER_BY_LOITER.get(item.command)
            radius_m = abs(item.parameters[radius_index]) if radius_index else 0
            plan.waypoints += _make_circle(waypoint, radius_m) if radius_m else [waypoint]
    return plan


def _follow_jumps(items: Sequence[MissionItem]) -> Iterator[MissionItem]:
    """Yield items in execution order. An endless loop is repeated once."""
    targets = {(DO_JUMP, item.sequence or 0.0): index for index, item in enumerate(items)} | {
        (DO_JUMP_TAG, item.parameters[0]): index
        for index, item in enumerate(items)
        if item.command == JUMP_TAG
    }
    jumps_left: dict[int, float] = {}
    index = 0
    for _ in range(MAX_WAYPOINTS):
        if index == len(items):
            return
        item = items[index]
        if item.command in (DO_JUMP, DO_JUMP_TAG):
            target, repeat_count = item.parameters[:2]
            if (item.command, target) not in targets:
                raise InputError(
                    f"item {item.sequence} jumps to {target:g}, which does not exist. Correct it."
                )
            if jumps_left.setdefault(index, 1 if repeat_count < 0 else repeat_count) > 0:
                jumps_left[index] -= 1
                index = targets[item.command, target]
                continue
        yield item
        index += 1
    raise InputError(f"runs over the limit of {MAX_WAYPOINTS:,} items. Lower its repeat counts.")


def _resolve_waypoint(
    item: MissionItem, previous: Waypoint | None, home: Waypoint | None
) -> Waypoint | None:
    """A zero position or altitude means the current one."""
    latitude, longitude, altitude_m = item.parameters[4:]
    if item.frame not in REFERENCE_BY_FRAME:
        if not (latitude or longitude):
            return None
        raise InputError(
            f"item {item.sequence} is in MAV_FRAME {item.frame}, which has no latitude and "
            "longitude. Use a relative, absolute or terrain altitude frame."
        )
    if not (latitude or longitude):
        if not (current := previous or home):
            return None
        latitude, longitude = current.latitude, current.longitude
    if previous and (item.command in LANDINGS or not altitude_m):
        return replace(previous, latitude=latitude, longitude=longitude)
    return Waypoint(latitude, longitude, altitude_m, REFERENCE_BY_FRAME[item.frame])


def _make_circle(centre: Waypoint, radius_m: float) -> list[Waypoint]:
    origin = centre.latitude, centre.longitude
    angles = (math.tau * step / CIRCLE_SEGMENTS for step in range(CIRCLE_SEGMENTS + 1))
    return [
        Waypoint(
            *apply_offset_m(origin, radius_m * math.sin(angle), radius_m * math.cos(angle)),
            centre.altitude_m,
            centre.reference,
        )
        for angle in angles
    ]
