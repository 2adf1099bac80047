"""A recording through the node's own tracker. The recorded GPS never reaches the navigator."""

import os
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event

from tqdm import tqdm

from agcosplace_ros.autopilot.settings import AutopilotSettings
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.records import ImuSample, OdometrySample
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.core.signals import handle_shutdown_signals
from agcosplace_ros.integrity.settings import FailoverSettings
from agcosplace_ros.integrity.status import GpsFix
from agcosplace_ros.integrity.tracker import REPLAY_MATCH_LATENCY_S, Tracker
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.replay.integrity_log import IntegrityOptions
from agcosplace_ros.replay.options import GpsFault, check_limit_names
from agcosplace_ros.replay.output_bag import OutputBag
from agcosplace_ros.replay.output_directory import (
    BAG_NAME,
    check_output_directory,
    list_earlier_outputs,
)
from agcosplace_ros.replay.results import FrameDetails, ReplayResults
from agcosplace_ros.replay.score import Summary
from agcosplace_ros.simulate.options import SIMULATED_NAMESPACE
from agcosplace_ros.sources.recordings.recording import (
    RecordedFrame,
    Recording,
    RecordingOptions,
    open_recording,
)


@dataclass(frozen=True)
class ReplayOptions:
    settings: Settings = field(default_factory=Settings)
    recording: RecordingOptions = field(default_factory=RecordingOptions)
    failover: FailoverSettings = field(default_factory=FailoverSettings)
    autopilot: AutopilotSettings = field(default_factory=AutopilotSettings)
    """Decides which fixes the autopilot would get. No link is opened."""
    fault: GpsFault = field(default_factory=GpsFault)
    limits: Mapping[str, float] = field(default_factory=dict)
    """Bounds by the names in `options.LIMITS`."""
    write_bag: bool = False
    overwrite: bool = False
    use_gps_in_failover: bool = True
    """False for a node that is given no receiver. The recorded GPS is still the truth."""


class InterruptedReplayError(KeyboardInterrupt):
    """Ctrl-C came while there were earlier results, which an incomplete run must not replace."""


def replay_recording(
    map_path: str | os.PathLike[str],
    recording: str | os.PathLike[str],
    output_directory: str | os.PathLike[str],
    options: ReplayOptions | None = None,
) -> Summary:
    """Write the results into `output_directory`, and return what summary.json holds."""
    options = options or ReplayOptions()
    site_path, path, directory = (
        Path(value).expanduser() for value in (map_path, recording, output_directory)
    )
    settings = options.settings
    check_limit_names(options.limits)
    named = settings.camera.calibration, settings.model, options.recording.flight_log
    inputs = [site_path, path, *(Path(name).expanduser() for name in named if name)]
    check_output_directory(directory, options.overwrite, inputs, options.write_bag)
    with open_recording(path, options.recording, settings.camera) as opened:
        has_gps = bool(opened.gps.samples) and options.use_gps_in_failover
        if not has_gps and options.fault.start_s is not None:
            raise InputError(f"{path}: has no GPS to cut or drift. Leave that flag out.")
        integrity = IntegrityOptions(options.failover, options.autopilot, options.fault, has_gps)
        localizer, title = Localizer.open(site_path, settings), path.resolve().name
        results = ReplayResults(directory, localizer.map, settings, title, True, integrity)
        with handle_shutdown_signals() as stop, results:
            is_complete = _process_recording(opened, localizer, results, options, stop)
            if not is_complete and list_earlier_outputs(directory):
                raise InterruptedReplayError(f"The earlier results in {directory} are unchanged.")
            if not results.frame_count:
                causes = " ".join(opened.warnings) or "Check the recording."
                raise InputError(f"{path}: holds no readable frame. {causes}")
            return results.write_outputs(
                options.limits,
                opened.warnings,
                interrupted=not is_complete,
                remarks=opened.notes,
                topics=opened.topics,
                simulated=any(t.startswith(SIMULATED_NAMESPACE) for t in opened.topics.values()),
                engine=localizer.engine_name,
                match_latency_s=REPLAY_MATCH_LATENCY_S,
            )


def _process_recording(
    recording: Recording,
    localizer: Localizer,
    results: ReplayResults,
    options: ReplayOptions,
    stop: Event,
) -> bool:
    """Return whether every frame was processed."""
    with ExitStack() as stack:
        tracker = Tracker(
            localizer, failover=options.failover, match_latency_s=REPLAY_MATCH_LATENCY_S
        )
        stack.callback(tracker.close)
        bag = None
        if options.write_bag:
            has_failover = bool(recording.gps.samples) and options.use_gps_in_failover
            bag = OutputBag(results.staging_directory / BAG_NAME, localizer, has_failover)
            stack.enter_context(closing(bag))
        progress = stack.enter_context(
            tqdm(total=recording.frame_count, unit="frame", disable=None)
        )
        previous: RecordedFrame | None = None
        for event in recording.read_events():
            if isinstance(event, ImuSample):
                tracker.process_imu(event)
            elif isinstance(event, OdometrySample):
                tracker.process_odometry(event)
            elif isinstance(event, GpsFix):
                time_s = options.recording.from_s
                if previous:
                    time_s = previous.time_s + (event.stamp_ns - previous.stamp_ns) / 1e9
                if options.use_gps_in_failover and (fix := options.fault.apply_to(event, time_s)):
                    tracker.process_gps(fix)
            elif previous and stop.is_set():
                return False
            else:
                _process_frame(event, tracker, recording, results, bag)
                previous = event
                progress.update()
    return True


def _process_frame(
    recorded: RecordedFrame,
    tracker: Tracker,
    recording: Recording,
    results: ReplayResults,
    bag: OutputBag | None,
) -> None:
    frame, started_s = recorded.frame, time.perf_counter()
    if frame is None:
        result, latency_ms = tracker.process_bad_frame(recorded.stamp_ns, recorded.error), None
    else:
        result = tracker.process(frame)
        latency_ms = 1000 * (time.perf_counter() - started_s)
    status = tracker.get_status()
    truth = recording.gps.interpolate_geotag(recorded.stamp_ns)
    # The status is for the exposure as the navigator has timed it, or for an earlier frame.
    status_truth = recording.gps.interpolate_geotag(status.stamp_ns)
    if result.fix:
        truth = status_truth = status_truth or truth
    image, height_m = (frame.image, frame.height_m) if frame else (None, None)
    details = FrameDetails(
        recorded.time_s, recorded.source_stamp_ns, height_m, status, status_truth
    )
    results.add_frame(recorded.name, result, truth, image, latency_ms, details)
    if bag:
        bag.write_frame(recorded.source_stamp_ns, result, status)
