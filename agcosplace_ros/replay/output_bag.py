"""The node's output topics, written to a bag."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from agcosplace_ros.core.configuration import NODE_NAME
from agcosplace_ros.core.records import Result
from agcosplace_ros.integrity.status import IntegrityStatus, Source
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.messages.diagnostics import DiagnosticReport, report_failover, report_integrity
from agcosplace_ros.messages.outputs import DIAGNOSTICS_TOPIC, FAILOVER_TOPIC, OutputMessageFactory
from agcosplace_ros.simulate.bag_writer import BagWriter


class OutputBag:
    def __init__(self, path: Path, localizer: Localizer, has_failover: bool) -> None:
        site_map = localizer.map
        self._bag, self._zone, self._has_failover = BagWriter(path), site_map.zone, has_failover
        self._outputs = OutputMessageFactory(
            self._bag.get_message_class,
            site_map.zone,
            site_map.origin_utm_m,
            gimbal=localizer.settings.camera.gimbal,
            map_span_m=math.dist(site_map.bounds_m[:2], site_map.bounds_m[2:]),
        )
        self._failover_stamp_ns: int | None = None

    def write_frame(self, stamp_ns: int, result: Result, status: IntegrityStatus) -> None:
        """`stamp_ns` is the frame's stamp as recorded, which the node's outputs carry."""
        searched_ns = (result.match_stamp_ns or result.stamp_ns) + stamp_ns - result.stamp_ns
        shift_ns, result = stamp_ns - result.stamp_ns, replace(result, stamp_ns=stamp_ns)
        messages = [
            *self._outputs.make_result_messages(result).items(),
            *self._outputs.make_candidate_messages(result, searched_ns),
            (DIAGNOSTICS_TOPIC, self._make_diagnostics(result, status)),
        ]
        if self._has_failover and status.failover_stamp_ns != self._failover_stamp_ns:
            self._failover_stamp_ns = status.failover_stamp_ns
            message = self._make_failover_fix(max(status.failover_stamp_ns + shift_ns, 0), status)
            messages.append((FAILOVER_TOPIC, message))
        for topic, message in messages:
            self._bag.write(topic, stamp_ns, message)

    def close(self) -> None:
        self._bag.close()

    def _make_diagnostics(self, result: Result, status: IntegrityStatus) -> Any:
        level, text = ("WARN", result.reason.explanation) if result.reason else ("OK", "Fixed.")
        values = {
            "status": result.status,
            "note": result.note.encode(errors="replace").decode(),
            "utm_zone": str(self._zone),
        }
        reports = {"localizer": DiagnosticReport(level, text, values)}
        reports["integrity"] = report_integrity(status)
        if self._has_failover:
            reports["failover"] = report_failover(status)
        statuses = {f"{NODE_NAME}: {name}": report for name, report in reports.items()}
        return self._outputs.make_diagnostics(result.stamp_ns, statuses)

    def _make_failover_fix(self, stamp_ns: int, status: IntegrityStatus) -> Any:
        vision_fix = status.vision_fix if status.source is Source.VISION else None
        message = self._outputs.make_nav_sat_fix(stamp_ns, vision_fix)
        if status.source is Source.GPS and (gps := status.gps_fix):
            message.status.status, message.status.service = 0, message.status.SERVICE_GPS
            message.latitude, message.longitude = gps.latitude, gps.longitude
            message.altitude = math.nan if gps.altitude_m is None else gps.altitude_m
        return message
