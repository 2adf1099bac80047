"""report.html: one file, with its images inside it and no script."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.images import downscale_image
from agcosplace_ros.core.records import SIGMAS_FOR_95_PERCENT, NavigationState, Reason
from agcosplace_ros.integrity.status import Source
from agcosplace_ros.localize.drawing import draw_match
from agcosplace_ros.maps.store import Map
from agcosplace_ros.replay import assessment
from agcosplace_ros.replay.options import LIMITS_BY_FLAG
from agcosplace_ros.replay.report import charts
from agcosplace_ros.replay.report.charts import HeightAxis, LogDistanceAxis, TimeAxis
from agcosplace_ros.replay.report.rendering import encode_data_url, render_template
from agcosplace_ros.replay.report.track_plot import make_track_plot
from agcosplace_ros.replay.report.worst_frames import ExampleFrame
from agcosplace_ros.replay.score import Summary, is_false_fix

EXAMPLE_PX = 900
"""Twice the width at which the page shows an example, for dense displays."""


def render_report(
    summary: Summary, log: Array, heights_m: Array, site_map: Map, examples: Sequence[ExampleFrame]
) -> str:
    times, failover = TimeAxis(log["time_s"]), summary["failover"]
    has_events = failover and (failover["fault"] or failover["changes"])
    drawings = [draw_match(example.image, example.result, site_map) for example in examples]
    return render_template(
        "report.html",
        summary=summary,
        assessment=assessment.assess_replay(summary),
        limits=LIMITS_BY_FLAG,
        explanations={reason.value: reason.explanation for reason in Reason},
        plan=make_track_plot(log, site_map),
        times=times,
        errors=_make_error_chart(log, times) if summary["fixes"] else None,
        heights=_make_height_chart(log, heights_m, summary["phases"], times),
        integrity=_make_integrity_chart(log, times) if summary["integrity"] else None,
        handover=_make_handover_chart(log, times) if has_events else None,
        handover_text=assessment.describe_handover(failover) if failover else "",
        examples=[
            (example, encode_data_url(downscale_image(drawing, EXAMPLE_PX)))
            for example, drawing in zip(examples, drawings, strict=True)
        ],
        sigmas_95=SIGMAS_FOR_95_PERCENT,
    )


def _make_error_chart(log: Array, times: TimeAxis) -> dict[str, Any]:
    """Each bin shows its worst frame, with that frame's own bound."""
    error_m, sigma_m = log["error_m"], log["sigma_m"]
    false = is_false_fix(error_m, sigma_m)
    # False fixes outrank other errors, which outrank fixes that have no truth.
    shown = times.find_bin_maxima(np.where(np.isnan(error_m), -1 / sigma_m, error_m + 1e8 * false))
    error_m, bound_m = error_m[shown], SIGMAS_FOR_95_PERCENT * sigma_m[shown]
    distance_axis = LogDistanceAxis.from_series(error_m, bound_m)
    draw = charts.make_dot_path if times.is_sparse else charts.make_line_path
    return {
        "ticks": distance_axis.ticks,
        "no_fix": times.make_band_path(np.isnan(sigma_m)),
        "bound": charts.make_line_path(times.x, distance_axis.compute_y(bound_m)),
        "error": draw(times.x, distance_axis.compute_y(error_m)),
        "false": charts.make_dot_path(
            times.x[false[shown]], distance_axis.compute_y(error_m[false[shown]])
        ),
    }


def _make_handover_chart(log: Array, times: TimeAxis) -> dict[str, Any]:
    gps_m, used_m = (
        log[name][times.find_bin_maxima(log[name])] for name in ("gps_error_m", "failover_error_m")
    )
    distance_axis = LogDistanceAxis.from_series(gps_m, used_m)
    bands = {
        source.value: times.make_band_path(log["failover_source"] == index)
        for index, source in enumerate(Source)
    }
    return bands | {
        "ticks": distance_axis.ticks,
        "gps_error": charts.make_line_path(times.x, distance_axis.compute_y(gps_m)),
        "used_error": charts.make_line_path(times.x, distance_axis.compute_y(used_m)),
    }


def _make_height_chart(
    log: Array, heights_m: Array, phases: dict[str, Summary], times: TimeAxis
) -> dict[str, Any] | None:
    if not np.isfinite(heights_m).any():
        return None
    axis, cruise = HeightAxis.from_series(heights_m), phases["cruise"]
    is_cruise = (log["time_s"] >= cruise["start_s"]) & (log["time_s"] <= cruise["end_s"])
    shown = times.find_bin_maxima(heights_m)
    y = axis.compute_y(heights_m[shown])
    return {
        "ticks": axis.ticks,
        "height": charts.make_line_path(times.x, y),
        "no_fix": charts.make_line_path(
            times.x, np.where(np.isnan(log["sigma_m"][shown]), y, np.nan)
        ),
        "near_ground": times.make_band_path(~is_cruise),
    }


def _make_integrity_chart(log: Array, times: TimeAxis) -> dict[str, Any]:
    """Each bin shows the frame whose error is largest beside its protection level."""
    level_m, error_m = log["protection_level_m"], log["vision_error_m"]
    shown = times.find_bin_maxima(np.where(np.isnan(error_m), -1, error_m) / level_m)
    axis = LogDistanceAxis.from_series(level_m[shown], error_m[shown])
    lanes = {
        state.value: times.make_band_path(log["integrity_state"] == index)
        for index, state in enumerate(NavigationState)
    }
    return {
        "lanes": lanes | {"autopilot": times.make_band_path(log["is_sent"] == 1)},
        "ticks": axis.ticks,
        "level": charts.make_line_path(times.x, axis.compute_y(level_m[shown])),
        "error": charts.make_line_path(times.x, axis.compute_y(error_m[shown])),
    }
