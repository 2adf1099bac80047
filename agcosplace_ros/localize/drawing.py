"""Debug image of a frame, its matched view and their correspondences."""

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.images import resize_image
from agcosplace_ros.core.records import Result
from agcosplace_ros.maps.store import Map

PANEL_HEIGHT_PX = 360
CAPTION_PX = 28
MAX_LINES = 40
GREEN, RED = (70, 230, 110), (255, 110, 100)


def draw_match(image: Array, result: Result, site: Map) -> Array:
    """Return an RGB image. Without `result.match`, show the top retrieved view and no lines."""
    view = result.match.view if result.match else next((c.view for c in result.candidates), None)
    panels = [
        resize_image(
            panel, round(PANEL_HEIGHT_PX * panel.shape[1] / panel.shape[0]), PANEL_HEIGHT_PX
        )
        for panel in ([image] if view is None else [image, site.read_view_image(view)])
    ]
    canvas = np.pad(np.hstack(panels), ((0, CAPTION_PX), (0, 0), (0, 0)))
    colour = GREEN if result.fix else RED
    if result.match:
        step = len(result.match.in_frame) // MAX_LINES + 1
        starts = result.match.in_frame[::step] * panels[0].shape[1::-1]
        ends = result.match.in_view[::step] * panels[1].shape[1::-1] + (panels[0].shape[1], 0)
        lines = np.stack([starts, ends], axis=1).astype(np.int32)
        cv2.polylines(canvas, list(lines), False, colour, 1, cv2.LINE_AA)
    caption = result.status + (f", sigma {result.fix.sigma_m:.1f} m" if result.fix else "")
    origin = (8, PANEL_HEIGHT_PX + CAPTION_PX - 9)
    cv2.putText(canvas, caption, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.55, colour, 1, cv2.LINE_AA)
    return canvas
