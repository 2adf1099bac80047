"""The node: messages to the tracker, and its one integrity status to every output.

The executor's thread receives and runs the watchdog. A worker decodes and tracks each frame, and a
third thread publishes what does not wait for the camera: odometry, TF and the failover.
"""

import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from geometry_msgs.msg import PoseWithCovarianceStamped
from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from std_srvs.srv import Trigger

from agcosplace_ros.autopilot.settings import check_gps_topic
from agcosplace_ros.core.errors import FrameError, InputError
from agcosplace_ros.core.records import Frame, Reason, Result
from agcosplace_ros.integrity.status import GpsFix, IntegrityStatus
from agcosplace_ros.integrity.tracker import Tracker
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.messages.adapter import PendingFrame
from agcosplace_ros.messages.diagnostics import DiagnosticReport, report_failover, report_integrity
from agcosplace_ros.messages.outputs import DIAGNOSTICS_TOPIC, FAILOVER_TOPIC
from agcosplace_ros.ros import health
from agcosplace_ros.ros.failover import FailoverRelay
from agcosplace_ros.ros.publishers import OutputPublishers, is_inertial
from agcosplace_ros.ros.sensors import SensorInputs
from agcosplace_ros.ros.settings import NodeSettings
from agcosplace_ros.ros.worker import LatestItemWorker

if TYPE_CHECKING:
    from agcosplace_ros.autopilot.link import AutopilotLink

RESET_SERVICE, INITIAL_POSE_TOPIC = "vpr/reset", "initialpose"
WATCHDOG_PERIOD_S = 0.1
ODOMETRY_PERIOD_S = 1 / 60
"""Leaves a margin above the 50 Hz that is promised."""
REPORT_PERIOD_S = 0.5
STALL_TIMEOUT_S = 2.0
"""The time to alert."""
RESTART_FAILURE_COUNT = 10
"""Assumed: this many exceptions in a row come from the navigator's state, not from the frames."""


class LocalizerNode:
    def __init__(self, node: Node, settings: NodeSettings, localizer: Localizer) -> None:
        self._node, self._settings = node, settings
        self._log, self._health = node.get_logger(), health.HealthMonitor()
        self._publishers = OutputPublishers(node, settings, localizer.map)
        self._relay = FailoverRelay(self._publishers) if settings.gps_topic else None
        self._tracker = Tracker(localizer, background=True, failover=settings.failover)
        self._sensors = SensorInputs(node, settings, self._tracker, self._on_frame, self._on_gps)
        self._check_input_topics()
        self._status = self._tracker.get_status(self._sensors.get_time_ns())
        self._link = self._open_autopilot() if settings.autopilot.url else None
        self._frame_inputs = {"attitude": "none", "height": "none"}
        self._reason: Reason | None = Reason.CAMERA_SILENT
        self._change_log, self._failure_count = health.ChangeLog(self._log), 0
        self._received_s = self._reported_s = time.monotonic()
        self._map_lock = threading.Lock()
        """Held for each frame, so that a result is published against the map that gave it."""
        node.create_service(Trigger, RESET_SERVICE, self._on_reset)
        node.create_subscription(
            PoseWithCovarianceStamped, INITIAL_POSE_TOPIC, self._on_initial_pose, 1
        )
        # Simulated time stops when a bag pauses, but the watchdog must keep running.
        steady_clock = Clock(clock_type=ClockType.STEADY_TIME)
        node.create_timer(WATCHDOG_PERIOD_S, self._run_watchdog, clock=steady_clock)
        self._worker = LatestItemWorker(self._process_frame)
        self._closing = threading.Event()
        self._output_thread = threading.Thread(target=self._run_outputs, name="outputs")
        self._output_thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._link:
            self._link.close()
        self._worker.close()
        self._output_thread.join()
        now_ns = self._sensors.get_arrival_ns()
        self._publishers.publish_position(Result(0, reason=Reason.CAMERA_SILENT), now_ns, False)
        if self._relay:
            no_fix = self._publishers.factory.make_nav_sat_fix(now_ns, None)
            self._publishers.publish(FAILOVER_TOPIC, no_fix)
        self._tracker.close()

    def replace_localizer(self, localizer: Localizer) -> None:
        self._worker.has_pending_item.set()  # Ends any wait for a match on the old map.
        with self._map_lock:
            self._publishers.set_map(localizer.map, self._status.estimate.fix is not None)
            self._tracker.replace_localizer(localizer)
            self._health.set_map_damage("")
        self._log.info(f"The map is now {localizer.map.path}.")

    def _check_input_topics(self) -> None:
        for name, subscription in self._sensors.subscriptions.items():
            topic = subscription.topics[0]
            if self._publishers.publishes_topic(topic):
                raise InputError(f"{name} is {topic}, which this node writes. Name the sensor's.")
            if name == "gps_topic":
                check_gps_topic(topic)

    def _open_autopilot(self) -> "AutopilotLink":
        from agcosplace_ros.autopilot.host import LinkHost
        from agcosplace_ros.autopilot.link import AutopilotLink

        host = LinkHost(
            settings=self._settings,
            get_time_ns=self._sensors.get_time_ns,
            get_status=self._tracker.get_status,
            get_camera_fault=self._health.get_camera_fault,
            contains=lambda *position: self._tracker.localizer.map.contains(*position),
            on_gps=self._sensors.on_autopilot_gps,
            on_imu=self._sensors.on_autopilot_imu,
            on_height=self._sensors.on_autopilot_height,
            on_gimbal=self._sensors.adapter.telemetry.add_gimbal_attitude,
            uses_simulated_time=self._sensors.uses_simulated_time,
        )
        return AutopilotLink(self._settings.autopilot, host)

    @contextmanager
    def report_faults(self) -> Iterator[None]:
        """The aircraft may be flying on this node, so even a bug is reported and survived."""
        try:
            yield
        except InputError as error:
            self._health.set_map_damage(str(error))
            self._log.error(str(error), throttle_duration_sec=health.WINDOW_S)
        except Exception as error:
            self._health.record_fault(f"Internal error, traced in the log: {error!r}")
            self._log.error(traceback.format_exc(), throttle_duration_sec=health.WINDOW_S)

    def _on_frame(self, frame: PendingFrame) -> None:
        self._received_s = time.monotonic()
        self._worker.put((frame, self._received_s))

    def _on_gps(self, fix: GpsFix, msg: Any) -> None:
        assert self._relay
        self._relay.add_gps_message(fix, msg)
        self._tracker.process_gps(fix)
        self._update_status()

    def _on_reset(self, _: Any, response: Any) -> Any:
        self._sensors.reset()
        self._tracker.reset()
        response.success, response.message = True, "The next frame starts a new track."
        return response

    def _on_initial_pose(self, msg: Any) -> None:
        local_frame = self._publishers.factory.local_frame
        try:
            position = local_frame.parse_initial_pose(msg, self._settings.odom_frame_id)
            self._tracker.set_initial_position(*position)
        except InputError as error:
            self._log.warning(f"The initial pose is ignored. {error}")
            return
        if self._link:
            self._link.set_initial_position(*position[:2])
        self._log.info("Initial position {:.7f}, {:.7f}, sigma {:.1f} m.".format(*position))

    def _process_frame(self, item: tuple[PendingFrame, float]) -> None:
        pending, received_s = item
        with self._map_lock, self.report_faults():
            frame, result = self._track_frame(pending)
            self._publishers.publish_position(
                result, pending.source_stamp_ns, not is_inertial(self._status.estimate)
            )
            restamped = replace(result, stamp_ns=pending.source_stamp_ns)
            self._health.record_frame(restamped, frame is None, time.monotonic() - received_s)
            if result.reason is not self._reason:
                self._reason = result.reason
                self._publish_diagnostics()
            if result.note:
                self._log.warning(result.note, throttle_duration_sec=health.WINDOW_S)
            self._publishers.publish_search(result, pending, frame.image if frame else None)

    def _track_frame(self, pending: PendingFrame) -> tuple[Frame | None, Result]:
        with self.report_faults():
            try:
                frame = pending.decode()
            except FrameError as error:
                return None, self._tracker.process_bad_frame(pending.stamp_ns, str(error))
            self._frame_inputs = {
                "attitude": "none" if frame.down_in_camera is None else "used",
                "height": "none" if frame.height_m is None else "used",
            }
            result = self._tracker.process(frame, self._worker.has_pending_item)
            self._failure_count = 0
            return frame, result
        self._failure_count += 1
        if self._failure_count % RESTART_FAILURE_COUNT == 0:
            self._tracker.replace_localizer(self._tracker.localizer)  # This keeps distrust of GPS.
        return None, Result(pending.stamp_ns, reason=Reason.BAD_FRAME)

    def _update_status(self) -> tuple[IntegrityStatus, int]:
        """Evaluate the present, and return it with its stamp on the node's clock."""
        stamp_ns = self._sensors.get_arrival_ns()
        status = self._tracker.get_status(self._sensors.adapter.clocks.get_time_ns(stamp_ns))
        self._status = status
        if self._relay:
            self._relay.publish_status(status, stamp_ns, time.monotonic())
        return status, stamp_ns

    def _run_outputs(self) -> None:
        due_s, previous_ns = time.monotonic(), 0
        while not self._closing.wait(max(due_s - time.monotonic(), 0)):
            with self.report_faults():
                status, stamp_ns = self._update_status()
                if stamp_ns != previous_ns:
                    tree = self._sensors.adapter.transforms
                    self._publishers.publish_estimate(status.estimate, stamp_ns, tree)
                previous_ns = stamp_ns
            is_fast = self._publishers.needs_fast_updates(self._status.estimate)
            period_s = ODOMETRY_PERIOD_S if is_fast else WATCHDOG_PERIOD_S
            due_s = max(due_s + period_s, time.monotonic())

    def _run_watchdog(self) -> None:
        self._sensors.refresh_subscriptions()
        if self._sensors.detect_clock_step():
            self._tracker.reset()
        now_s, busy_s = time.monotonic(), self._worker.get_busy_duration_s()
        if now_s - self._reported_s < REPORT_PERIOD_S - WATCHDOG_PERIOD_S / 2:
            return
        self._reported_s = now_s
        if busy_s > STALL_TIMEOUT_S:
            note = f"One frame has taken {busy_s:.0f} s. Is the CPU overloaded?"
            self._publish_timeout("CPU overloaded", note)
        elif not busy_s and now_s - self._received_s > self._settings.camera_timeout_s:
            state = self._sensors.image_subscription.state
            self._publish_timeout(health.CAMERA_SILENT, f"No frames are arriving: {state}.")
        self._change_log.log_changes(self._publish_diagnostics(), self._list_warnings())

    def _publish_timeout(self, cause: str, note: str) -> None:
        """Publish the dead-reckoned fix, or NO_FIX if nothing but the camera measures motion."""
        status, stamp_ns = self._status, self._sensors.get_arrival_ns()
        age_ns = self._sensors.get_time_ns() - status.stamp_ns
        is_current = is_inertial(status.estimate) and abs(age_ns) < 2e9 * WATCHDOG_PERIOD_S
        fix = status.estimate.fix if is_current else None
        stamp_ns -= age_ns if fix else 0
        result = Result(stamp_ns, fix, None if fix else Reason.CAMERA_SILENT, note=note)
        self._publishers.publish_position(result, stamp_ns, False)
        self._health.record_camera_timeout(result, cause)
        self._reason = result.reason

    def _list_warnings(self) -> list[str]:
        return [*self._sensors.get_warnings().values(), *self._status.estimate.warnings]

    def _publish_diagnostics(self) -> DiagnosticReport:
        localizer, sensors, status = self._tracker.localizer, self._sensors, self._status
        report = self._health.get_status(self._list_warnings())
        is_foreign = "camera" in sensors.adapter.clocks.describe_offsets()
        report.values.update(
            self._frame_inputs,
            lens=sensors.adapter.lens_source,
            extrinsics=sensors.adapter.extrinsics_source,
            dropped_frames=str(self._worker.dropped_count),
            lost_frames=str(sensors.streams.lost_count),
            map=str(localizer.map.path),
            utm_zone=str(localizer.map.zone),
            odom_origin="{:.8f}, {:.8f}, {:.2f}".format(
                *self._publishers.factory.local_frame.origin
            ),
            heading="camera" if self._settings.camera.gimbal else "body",
            stamps="another clock's" if is_foreign else "the node's clock",
            engine=localizer.engine_name,
            **{name: subscription.state for name, subscription in sensors.subscriptions.items()},
        )
        reports = {"localizer": report, "integrity": report_integrity(status)}
        if self._relay:
            reports["failover"] = report_failover(status)
        if self._link:
            values, level = self._link.get_status(), "OK" if self._link.is_healthy else "WARN"
            reports["autopilot"] = DiagnosticReport(level, values["link"], values)
        name = self._node.get_fully_qualified_name().lstrip("/")
        msg = self._publishers.factory.make_diagnostics(
            sensors.get_arrival_ns(), {f"{name}: {part}": entry for part, entry in reports.items()}
        )
        self._publishers.publish(DIAGNOSTICS_TOPIC, msg)
        return report
