"""The paper's figure: a query beside its first six results, framed green or red."""

from collections.abc import Sequence

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.images import resize_image

RESULTS_SHOWN = 6
CELL_PX, BORDER_PX, GAP_PX, CAPTION_PX = 220, 6, 5, 24
GREEN, RED, GREY = (0, 170, 60), (220, 30, 30), (90, 90, 90)


def draw_strip(query: Array, results: Sequence[tuple[Array, float]], threshold_m: float) -> Array:
    """`results` are images with their distance from the query. Captions repeat the colours."""
    cells = [_draw_cell(query, GREY, "query")]
    for rank, (image, error_m) in enumerate(results, 1):
        colour, label = (GREEN, "right") if error_m <= threshold_m else (RED, "wrong")
        cells.append(_draw_cell(image, colour, f"{rank}: {label}, {error_m:.1f} m"))
    return np.hstack(cells)


def _draw_cell(image: Array, colour: tuple[int, int, int], caption: str) -> Array:
    scale = CELL_PX / max(image.shape[:2])
    height, width = (max(round(side * scale), 1) for side in image.shape[:2])
    side_px = CELL_PX + 2 * (BORDER_PX + GAP_PX)
    cell = np.full((side_px + CAPTION_PX, side_px, 3), 255, np.uint8)
    top, left = (side_px - height) // 2, (side_px - width) // 2
    bottom, right = top + height, left + width
    cell[top - BORDER_PX : bottom + BORDER_PX, left - BORDER_PX : right + BORDER_PX] = colour
    cell[top:bottom, left:right] = resize_image(image, width, height)
    origin = GAP_PX, bottom + BORDER_PX + CAPTION_PX - GAP_PX
    cv2.putText(cell, caption, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.55, (0, 0, 0), 1, cv2.LINE_AA)
    return cell
