"""What the HTML pages share: the template environment, and a plan view of the map."""

import base64
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.images import encode_jpeg
from agcosplace_ros.maps.backdrop import draw_backdrop
from agcosplace_ros.maps.store import Map
from agcosplace_ros.replay.assessment import format_count, format_quantity
from agcosplace_ros.replay.report.charts import CHART_SIZE, format_length, round_tick_step

BACKDROP_PX = 1000
"""The page's width."""
NO_IMAGERY_RGB = (228, 231, 235)
MIN_VIEW_M = 200
"""Shows the surroundings of a hover."""


def render_template(name: str, **context: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("agcosplace_ros.replay.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(format_quantity=format_quantity, format_count=format_count)
    return environment.get_template(name).render(**context)


def encode_data_url(image: Array) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(encode_jpeg(image, 78).tobytes()).decode()


@dataclass(frozen=True)
class PlanView:
    """A north-up rectangle of the UTM grid, drawn `CHART_SIZE` units wide."""

    west_m: float
    north_m: float
    width_m: float
    height_m: float

    @classmethod
    def from_corners(cls, low_m: Array, high_m: Array) -> "PlanView":
        """Return a view around the two corners, with a margin and a shape that suits a page."""
        size_m = np.maximum(np.subtract(high_m, low_m) * 1.15, MIN_VIEW_M)
        width_m, height_m = np.maximum(size_m, size_m[::-1] * (1.3, 0.5)).tolist()
        east_m, north_m = (np.add(low_m, high_m) / 2).tolist()
        return cls(east_m - width_m / 2, north_m + height_m / 2, width_m, height_m)

    def project_points(self, east_m: Array, north_m: Array) -> tuple[Array, Array]:
        scale = CHART_SIZE / self.width_m
        return (east_m - self.west_m) * scale, (self.north_m - north_m) * scale

    def draw_backdrop(self, site_map: Map) -> dict[str, Any]:
        """Return the `image` as a data URL, its `height`, and a `scale` bar in percent."""
        east_m, south_m = self.west_m + self.width_m, self.north_m - self.height_m
        bounds_m = self.west_m, south_m, east_m, self.north_m
        image, valid = draw_backdrop(site_map, bounds_m, self.width_m / BACKDROP_PX)
        image[~valid] = NO_IMAGERY_RGB
        bar_m = round_tick_step(self.width_m / 4)
        return {
            "image": encode_data_url(image),
            "height": round(CHART_SIZE * self.height_m / self.width_m, 1),
            "scale": (100 * bar_m / self.width_m, format_length(bar_m)),
        }
