"""The interface that the photo layer and the orthophoto layer of a map share."""

from abc import ABC, abstractmethod

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.maps.views import ViewTable

RUN_LENGTH = 256
"""A region of a million views then has 4,000 runs to test for each query."""
UNIT_SQUARE = np.array([[-0.5, 0.5], [0.5, 0.5], [0.5, -0.5], [-0.5, -0.5]])


class Layer(ABC):
    """The views of one kind. `view in layer` tests membership, and an empty layer is false."""

    def __init__(self, views: ViewTable, is_member: Array) -> None:
        self._views, self._is_member = views, is_member
        self.view_ids: Array = np.flatnonzero(is_member)
        # Consecutive views are close together, so the bounding boxes of runs are a spatial index.
        starts, centres_m = np.arange(0, len(views), RUN_LENGTH), views.footprint_centre_m
        self._run_low_m = np.minimum.reduceat(centres_m, starts).T.copy()
        self._run_high_m = np.maximum.reduceat(centres_m, starts).T.copy()

    def __len__(self) -> int:
        return len(self.view_ids)

    def __contains__(self, view: int) -> bool:
        return bool(self._is_member[view])

    def find_views_within(self, point_m: Array, radius_m: float) -> Array:
        """Return the views with a footprint centre within `radius_m`, nearest first."""
        column_m = np.asarray(point_m)[:2, None]
        gaps_m = np.maximum(self._run_low_m - column_m, column_m - self._run_high_m)
        runs = np.flatnonzero(np.maximum(*gaps_m) <= radius_m)
        views = (runs[:, None] * RUN_LENGTH + np.arange(RUN_LENGTH)).ravel()
        views = views[views < len(self._views)]
        distances_m = np.hypot(*(self._views.footprint_centre_m[views].T - column_m))
        selected = np.flatnonzero((distances_m <= radius_m) & self._is_member[views])
        return views[selected[np.argsort(distances_m[selected], kind="stable")]]

    def read_outline_m(self, view: int) -> Array:
        """Return the (4, 2) UTM corners of the ground that `view` shows."""
        views = self._views
        return views.footprint_centre_m[view] + views.footprint_side_m[view] * UNIT_SQUARE

    @abstractmethod
    def contains_point(self, point_m: Array) -> bool:
        """Return whether the layer covers the UTM position `point_m`."""

    @abstractmethod
    def get_view_name(self, view: int) -> str: ...

    @abstractmethod
    def read_view_image(self, view: int) -> Array:
        """Return the view as an RGB image."""

    @abstractmethod
    def draw_imagery(self, canvas: Array, utm_from_canvas: Array) -> None:
        """Draw into the transparent pixels of the north-up RGBA `canvas`."""

    @abstractmethod
    def select_covering_views(self) -> Array:
        """Return views that together cover the layer's ground, with little redundancy."""

    @abstractmethod
    def clear_cache(self) -> None: ...
