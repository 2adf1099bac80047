"""The autopilot checks of `agcosplace doctor`. They only read: no position is sent."""

import time
from contextlib import closing
from typing import NoReturn

from agcosplace_ros.autopilot.feed import CYCLE_PERIOD_S, Feed
from agcosplace_ros.autopilot.host import LinkHost
from agcosplace_ros.autopilot.mavlink.connection import Connection, read_signing_key
from agcosplace_ros.autopilot.mavlink.transport import parse_url
from agcosplace_ros.autopilot.settings import AutopilotSettings
from agcosplace_ros.core.settings import Settings

TIMEOUT_S = 12.0
"""Covers a heartbeat, a repeated request for the version, and every attempt for a parameter."""
MIN_LISTENING_S = 3.0
"""Long enough to receive the hold script's report, or a second vehicle's heartbeat."""


def inspect_autopilot(autopilot: AutopilotSettings, settings: Settings) -> list[tuple[bool, str]]:
    """Return (is_ok, description) for the link, the firmware and each wrong parameter."""
    address, key = parse_url(autopilot.url), read_signing_key(autopilot.signing_key_file)
    feed = Feed(autopilot, _make_passive_host(settings))
    try:
        with closing(Connection(address, autopilot.system_id, key)) as connection:
            now_s = _read_configuration(feed, connection)
            warning = connection.get_warning(now_s)
    except OSError as error:
        remedy = "Check the cable and the address, and stop the node if it is using them."
        return [(False, f"{autopilot.url}: {error.strerror or error}. {remedy}")]
    faults = [f"{autopilot.url}: {fault}" for fault in (feed.get_fault(now_s), warning) if fault]
    if feed.get_fault(now_s):
        return [(False, fault) for fault in faults]
    version = feed.telemetry.get_version()
    if version is None:
        return [(False, "the autopilot does not answer. Check its RX wire and the signing key.")]
    requirements, values = feed.firmware.list_requirements(), feed.parameters.values
    for each in feed.parameters.list_unmet(requirements):
        actual = f"is {values[each.name]:.10g}" if each.name in values else "is missing"
        correction = each.get_correction(values.get(each.name))
        faults.append(f"{each.name} {actual}: set it to {correction:.0f}, so that {each.purpose}")
    faults += feed.firmware.list_setup_faults(now_s)
    if requirements and not feed.parameters.is_complete(requirements):
        faults.append("some parameters were not received. Check the link and run this again.")
    lines = [(True, f"{autopilot.kind} {'.'.join(map(str, version))} on {autopilot.url}")]
    return lines + ([(False, fault) for fault in faults] or [(True, "the parameters are right")])


def _read_configuration(feed: Feed, connection: Connection) -> float:
    """Return the time at which it finished."""
    start_s = now_s = time.monotonic()
    while now_s - start_s < TIMEOUT_S:
        messages = connection.read_messages(CYCLE_PERIOD_S, now_s)
        now_s = time.monotonic()
        for message in messages:
            feed.receive_message(message, now_s)
        if requests := feed.make_requests(now_s):
            connection.send_messages(requests)
        is_complete = feed.parameters.is_complete(feed.firmware.list_requirements())
        if is_complete and now_s - start_s >= MIN_LISTENING_S:
            break
    return now_s


def _make_passive_host(settings: Settings) -> LinkHost:
    def ignore(*_: object) -> None:
        return None

    def refuse(*_: object) -> NoReturn:
        raise AssertionError("an inspection runs no cycle")

    return LinkHost(settings, time.time_ns, refuse, refuse, refuse, ignore, ignore, ignore, ignore)
