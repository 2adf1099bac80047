"""Detection of the flight that built the map: its frames are the map's own photos."""

from functools import lru_cache

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.images import resize_image
from agcosplace_ros.core.records import Fix
from agcosplace_ros.maps.store import Map

SIGNATURE_SIZE_PX = 96, 72
MIN_CORRELATION = 0.95
"""On a real survey a photo's own thumbnail scored 0.86 to 1.0, and another flight's at most 0.3. It
is set high because an automated mission can repeat its viewpoints to within a metre."""
MAX_DISTANCE_M = 10.0
"""From a fix to a photo's camera; assumed to exceed the error of a fix on that same photo."""
COMPARED_PHOTO_COUNT = 3


class SurveyDetector:
    """Compares pixels, so that it recognises renamed and recompressed copies too."""

    def __init__(self, site_map: Map) -> None:
        self._view_ids = site_map.photos.view_ids
        self._cameras_m = site_map.views.position_m[self._view_ids, :2]
        self._get_signature = lru_cache(32)(
            lambda view: _compute_signature(site_map.read_view_image(view))
        )
        self.identical_views: set[int] = set()

    def add_frame(self, image: Array, fix: Fix) -> None:
        distances_m = np.linalg.norm(self._cameras_m - (fix.east_m, fix.north_m), axis=1)
        nearby = np.flatnonzero(distances_m < MAX_DISTANCE_M)
        nearest = nearby[np.argsort(distances_m[nearby])[:COMPARED_PHOTO_COUNT]]
        if views := set(self._view_ids[nearest].tolist()) - self.identical_views:
            signature = _compute_signature(image)
            self.identical_views.update(
                view for view in views if signature @ self._get_signature(view) > MIN_CORRELATION
            )


def _compute_signature(image: Array) -> Array:
    """Return a unit vector of fine detail. Vignetting and exposure would correlate any two."""
    grey = cv2.cvtColor(resize_image(image, *SIGNATURE_SIZE_PX), cv2.COLOR_RGB2GRAY)
    grey = grey.astype(np.float32)
    detail = (cv2.GaussianBlur(grey, (0, 0), 0.8) - cv2.GaussianBlur(grey, (0, 0), 2)).ravel()
    return detail / max(float(np.linalg.norm(detail)), 1e-6)
