"""check.html: one file, with its image inside it and no script."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.maps.store import Map
from agcosplace_ros.replay.report.charts import CHART_SIZE, make_line_path
from agcosplace_ros.replay.report.rendering import PlanView, render_template
from agcosplace_ros.replay.route_check.assessment import Prediction, Quality

MARGIN_M = 120.0
STYLES = {
    Quality.GOOD: ("#1fb45a", "Found with no prior position"),
    Quality.WEAK: ("#f5c51a", "Found only near a known track"),
    Quality.AMBIGUOUS: ("#b04df0", "Looks like other ground"),
    Quality.ABSENT: ("#e01e3a", "No fix"),
}
HEADLINES = {
    "good": "Vision should hold along this route",
    "caution": "Vision will be weak or absent on part of this route",
    "bad": "Do not rely on vision along this route",
}


def render_page(
    summary: dict[str, Any], points_m: Array, predictions: Sequence[Prediction], site: Map
) -> str:
    low_m, high_m = points_m.min(axis=0) - MARGIN_M, points_m.max(axis=0) + MARGIN_M
    view = PlanView.from_corners(low_m, high_m)
    # Each sample colours the route from the previous midpoint to the next.
    padded_m = np.vstack([points_m[:1], points_m, points_m[-1:]])
    midpoints_m = (padded_m[1:] + padded_m[:-1]) / 2
    separators = np.full_like(points_m, np.nan)
    segments_m = np.stack([midpoints_m[:-1], points_m, midpoints_m[1:], separators], axis=1)
    paths = {
        quality: make_line_path(*view.project_points(*segments_m[selected].reshape(-1, 2).T))
        for quality in Quality
        if any(selected := [each.quality is quality for each in predictions])
    }
    return render_template(
        "route_check.html",
        summary=summary,
        headline=HEADLINES[summary["verdict"]],
        styles={quality.value: style for quality, style in STYLES.items()},
        plan=view.draw_backdrop(site),
        outline=make_line_path(*view.project_points(*points_m.T)),
        paths={quality.value: path for quality, path in paths.items()},
        home=[float(axis[0]) for axis in view.project_points(*points_m[:1].T)],
        chart_size=CHART_SIZE,
    )
