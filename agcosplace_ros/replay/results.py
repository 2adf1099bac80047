"""A replay's results: rows are written frame by frame, and the report last."""

import csv
import json
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from agcosplace_ros.core import tables
from agcosplace_ros.core.configuration import flatten_settings
from agcosplace_ros.core.geo import Array, compute_distance_m
from agcosplace_ros.core.records import Geotag, Result
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.integrity.status import IntegrityStatus
from agcosplace_ros.maps.store import Map
from agcosplace_ros.replay import integrity_log, score, tracks
from agcosplace_ros.replay.assessment import assess_replay
from agcosplace_ros.replay.output_directory import check_output_directory, publish_outputs
from agcosplace_ros.replay.phases import compute_heights_m, score_phases
from agcosplace_ros.replay.report.page import render_report
from agcosplace_ros.replay.report.worst_frames import ExampleFrame, WorstFrames
from agcosplace_ros.replay.score import FrameLog, Summary
from agcosplace_ros.replay.survey_detection import SurveyDetector

__all__ = ["FrameDetails", "ReplayResults", "check_output_directory"]

CSV_COLUMNS = (
    *tables.RESULT_COLUMNS,
    *("stamp_s", "error_m", "true_latitude", "true_longitude"),
    *integrity_log.CSV_COLUMNS,
)
MAX_NOTES = 12
"""Keeps the report short; fixes.csv has every note."""
MAX_COVERAGE_SAMPLES = 100
"""Gives `over_map` to one percent."""


@dataclass(frozen=True)
class FrameDetails:
    """What a replay knows of a frame, and an observer of the node's topics does not."""

    time_s: float
    stamp_ns: int
    """As recorded."""
    height_m: float | None = None
    status: IntegrityStatus | None = None
    status_truth: Geotag | None = None
    """The true position at the stamp of `status`."""


class ReplayResults:
    """A context manager. Earlier results stay intact until `write_outputs` replaces them."""

    def __init__(
        self,
        output_directory: Path,
        site_map: Map,
        settings: Settings,
        title: str,
        overwrite: bool = False,
        integrity: integrity_log.IntegrityOptions | None = None,
    ) -> None:
        check_output_directory(output_directory, overwrite)
        self._output_directory, self._site_map = output_directory, site_map
        self._settings, self._title = settings, title
        self._integrity = integrity_log.IntegrityLog(integrity) if integrity else None
        self._started_s = time.perf_counter()
        self.frame_count = self._first_stamp_ns = 0
        self._statuses: Counter[str] = Counter()
        self._stages_ms: dict[str, float] = defaultdict(float)
        self._stage_counts: Counter[str] = Counter()
        self._notes: dict[str, Summary] = {}
        self._worst_frames, self._survey = WorstFrames(), SurveyDetector(site_map)

    def __enter__(self) -> "ReplayResults":
        self._output_directory.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            staging = tempfile.TemporaryDirectory(prefix=".partial-", dir=self._output_directory)
            self.staging_directory = Path(stack.enter_context(staging))
            self._log = stack.enter_context(closing(FrameLog(self.staging_directory)))
            self._streams = stack.enter_context(ExitStack())
            self._table = csv.DictWriter(self._open_stream("fixes.csv"), CSV_COLUMNS)
            self._table.writeheader()
            self._estimate_file = self._open_stream("estimate.tum")
            self._truth_file = self._open_stream("truth.tum")
            header = tracks.TUM_HEADER.format(*self._site_map.origin_utm_m, self._site_map.zone)
            self._estimate_file.write(header)
            self._truth_file.write(header)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def add_frame(
        self,
        name: str,
        result: Result,
        truth: Geotag | None,
        image: Array | None = None,
        latency_ms: float | None = None,
        details: FrameDetails | None = None,
    ) -> None:
        if not self.frame_count:
            self._first_stamp_ns = result.stamp_ns
        self.frame_count += 1
        elapsed_s = (result.stamp_ns - self._first_stamp_ns) / 1e9
        details = details or FrameDetails(elapsed_s, result.stamp_ns)
        row = tables.format_result_row(name, result)
        row["stamp_s"] = tracks.format_seconds(details.stamp_ns)
        values = {"time_s": details.time_s, "latency_ms": latency_ms}
        values["sensor_height_m"] = details.height_m
        values["reason"] = score.REASONS.index(result.reason) if result.reason else None
        values |= self._add_fix(details.stamp_ns, result) | self._add_truth(details.stamp_ns, truth)
        if truth:
            row["true_latitude"] = f"{truth.latitude:.8f}"
            row["true_longitude"] = f"{truth.longitude:.8f}"
        if truth and (fix := result.fix):
            error_m = compute_distance_m(
                (truth.latitude, truth.longitude), (fix.latitude, fix.longitude)
            )
            values["error_m"], row["error_m"] = error_m, f"{error_m:.3f}"
        if self._integrity and details.status:
            cells, integrity_values = self._integrity.add_status(
                details.time_s, details.status, details.status_truth
            )
            row, values = row | cells, values | integrity_values
        self._table.writerow(row)
        self._log.append(values)
        self._count_outcome(name, details.time_s, result)
        if image is not None:
            example = ExampleFrame(name, details.time_s, result, values.get("error_m"), image)
            self._worst_frames.add_candidate(example)
            if result.fix:
                self._survey.add_frame(image, result.fix)

    def write_outputs(
        self,
        limits: Mapping[str, float] | None = None,
        warnings: Sequence[str] = (),
        interrupted: bool = False,
        **metadata: Any,
    ) -> Summary:
        """Write everything, once at least one frame was added. `metadata` joins the summary."""
        self._streams.close()
        log, directory = self._log.read_records(), self.staging_directory
        heights_m = compute_heights_m(log, self._site_map)
        summary = self._summarize(log, heights_m) | metadata
        summary.update(interrupted=interrupted, warnings=list(warnings))
        summary["limits"] = score.check_limits(summary, limits or {})
        assessment = assess_replay(summary)
        summary["verdict"] = {"level": assessment.level, "headline": assessment.headline}
        tracks.write_geojson(directory / "track.geojson", log)
        examples = self._worst_frames.select_examples(self._statuses)
        page = render_report(summary, log, heights_m, self._site_map, examples)
        (directory / "report.html").write_text(page, "utf-8", "backslashreplace")
        summary["time_s"] = {
            "localizer": float(np.nansum(log["latency_ms"])) / 1000,
            "total": time.perf_counter() - self._started_s,
        }
        (directory / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
        if not summary["frames_with_truth"]:
            (directory / "truth.tum").unlink()
        publish_outputs(directory, self._output_directory)
        return summary

    def _open_stream(self, name: str) -> TextIO:
        file = (self.staging_directory / name).open("w", encoding="utf-8", newline="")
        return self._streams.enter_context(file)

    def _add_fix(self, stamp_ns: int, result: Result) -> dict[str, float | None]:
        if not (fix := result.fix):
            return {}
        heading_deg = fix.heading_deg
        if heading_deg is not None:
            heading_deg -= self._site_map.zone.compute_convergence_deg(fix.latitude, fix.longitude)
        xyz_m = np.subtract((fix.east_m, fix.north_m, fix.altitude_m), self._site_map.origin_utm_m)
        self._estimate_file.write(tracks.format_tum_line(stamp_ns, xyz_m, heading_deg))
        names = "latitude", "longitude", "altitude_m", "east_m", "north_m", "sigma_m", "heading_deg"
        return {name: getattr(fix, name) for name in names}

    def _add_truth(self, stamp_ns: int, truth: Geotag | None) -> dict[str, float | None]:
        if not truth:
            return {}
        names = "latitude", "longitude", "altitude_m"
        values = {f"true_{name}": getattr(truth, name) for name in names}
        # A position past UTM's latitudes still counts against a fix, though it cannot be drawn.
        with suppress(ValueError):
            east_m, north_m = self._site_map.zone.to_utm(truth.latitude, truth.longitude)
            values.update(true_east_m=east_m, true_north_m=north_m)
            origin_m = self._site_map.origin_utm_m
            altitude_m = origin_m[2] if truth.altitude_m is None else truth.altitude_m
            xyz_m = np.subtract((east_m, north_m, altitude_m), origin_m)
            self._truth_file.write(tracks.format_tum_line(stamp_ns, xyz_m, None))
        return values

    def _count_outcome(self, name: str, time_s: float, result: Result) -> None:
        self._statuses[result.status] += 1
        self._stage_counts.update(result.stage_ms.keys())
        for stage, spent_ms in result.stage_ms.items():
            self._stages_ms[stage] += spent_ms
        if result.note in self._notes or (result.note and len(self._notes) < MAX_NOTES):
            first = {"note": result.note, "frames": 0, "first_image": name, "first_s": time_s}
            self._notes.setdefault(result.note, first)["frames"] += 1

    def _summarize(self, log: Array, heights_m: Array) -> Summary:
        with_truth = np.flatnonzero(~np.isnan(log["true_latitude"]))
        sampled = log[with_truth[:: len(with_truth) // MAX_COVERAGE_SAMPLES + 1]]
        inside = map(self._site_map.contains, sampled["true_latitude"], sampled["true_longitude"])
        stages = {
            stage: {"frames": count, "mean_ms": self._stages_ms[stage] / count}
            for stage, count in self._stage_counts.items()
        }
        integrity = dict.fromkeys(("integrity", "autopilot_fixed", "autopilot", "failover"))
        return {
            **score.score_frame_log(log),
            "over_map": score.compute_percent(sum(inside), len(sampled)),
            "phases": score_phases(log, heights_m),
            "offset": score.estimate_constant_offset(log),
            "frames_in_map": len(self._survey.identical_views),
            "statuses": dict(self._statuses.most_common()),
            "notes": list(self._notes.values()),
            "stages": stages,
            **(self._integrity.summarize(log) if self._integrity else integrity),
            "title": self._title,
            # Names only: a report is shared, and full paths would disclose private directories.
            "map": self._site_map.path.resolve().name,
            "settings": flatten_settings(self._settings),
        }
