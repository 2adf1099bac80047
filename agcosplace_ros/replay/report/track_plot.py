"""The tracks of a replay over the map's imagery, as SVG paths."""

from typing import Any

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.maps.store import Map
from agcosplace_ros.replay.report import charts
from agcosplace_ros.replay.report.charts import CHART_SIZE, make_dot_path, subsample_values
from agcosplace_ros.replay.report.rendering import PlanView
from agcosplace_ros.replay.score import is_false_fix

MAP_MARGIN_M = 1000
"""Positions further than this from the map are left out, so that the map stays legible."""


def make_track_plot(log: Array, site_map: Map) -> dict[str, Any]:
    view = _choose_view(log, site_map)
    backdrop = view.draw_backdrop(site_map)

    def project_records(records: Array, prefix: str = "") -> tuple[Array, Array]:
        return view.project_points(records[f"{prefix}east_m"], records[f"{prefix}north_m"])

    false_fixes, missing_fixes = (
        log[subsample_values(np.flatnonzero(mask))]
        for mask in (is_false_fix(log["error_m"], log["sigma_m"]), np.isnan(log["sigma_m"]))
    )
    ends = zip(project_records(false_fixes), project_records(false_fixes, "true_"), strict=True)
    links = [np.column_stack([*pair, np.full(len(false_fixes), np.nan)]).ravel() for pair in ends]
    true_x, true_y = project_records(subsample_values(log), "true_")
    in_view = (true_x > 0) & (true_x < CHART_SIZE) & (true_y > 0) & (true_y < backdrop["height"])
    draw_estimate = make_dot_path if len(log) <= charts.SPARSE_FRAMES else _make_track_path
    return backdrop | {
        "shows_truth": in_view.any(),
        "truth": _make_track_path(true_x, true_y),
        "estimate": draw_estimate(*project_records(subsample_values(log))),
        "no_fix": make_dot_path(*project_records(missing_fixes, "true_")),
        "false": make_dot_path(*project_records(false_fixes)),
        "false_links": charts.make_line_path(*links),
    }


def _make_track_path(x: Array, y: Array) -> str:
    """Joining the two sides of a jump would draw a path that was never flown."""
    steps = np.hypot(np.diff(x), np.diff(y))
    median_step = np.median(steps[np.isfinite(steps)]) if np.isfinite(steps).any() else 0
    jumps = np.flatnonzero(steps > max(20 * median_step, CHART_SIZE / 50)) + 1
    return charts.make_line_path(np.insert(x, jumps, np.nan), np.insert(y, jumps, np.nan))


def _choose_view(log: Array, site_map: Map) -> PlanView:
    """Return a view that holds the tracks, or else the map."""
    corners_m = np.reshape(site_map.bounds_m, (2, 2))
    extremes_m = []
    for prefix in ("", "true_"):
        points_m = np.column_stack([log[f"{prefix}east_m"], log[f"{prefix}north_m"]])
        near = (points_m > corners_m[0] - MAP_MARGIN_M) & (points_m < corners_m[1] + MAP_MARGIN_M)
        if len(points_m := points_m[near.all(axis=1)]):
            extremes_m += [points_m.min(axis=0), points_m.max(axis=0)]
    if not extremes_m or np.isnan(log["east_m"]).all():
        extremes_m += list(corners_m)
    return PlanView.from_corners(np.min(extremes_m, axis=0), np.max(extremes_m, axis=0))
