"""A tilt hypothesis from the sky, for a frame with no stated attitude."""

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.images import downscale_image
from agcosplace_ros.core.lens import Lens

SIDE_PX = 80
# Assumed. A false horizon costs only one wasted hypothesis.
MIN_SKY_BLUE = 150
MAX_SKY_GRADIENT = 14
MIN_SKY_COLUMN_FRACTION = 0.3
MAX_LINE_ERROR_PX = 1.5


def estimate_down_from_horizon(image: Array, lens: Lens) -> Array | None:
    """Return gravity in the camera frame if a smooth, bright sky meets the ground in a line."""
    small = downscale_image(image, SIDE_PX).astype(np.int16)
    red, _, blue = small.transpose(2, 0, 1)
    gradient = np.abs(np.diff(blue, axis=0, prepend=blue[:1]))
    is_sky = (blue > MIN_SKY_BLUE) & (blue > red - 10) & (gradient < MAX_SKY_GRADIENT)
    depths_px = np.cumprod(is_sky, axis=0).sum(axis=0)
    columns = np.flatnonzero((depths_px > 0) & (depths_px < len(small)))
    if len(columns) < MIN_SKY_COLUMN_FRACTION * small.shape[1]:
        return None
    small_lens = lens.resize_to(small.shape[1], small.shape[0])
    rays = small_lens.unproject_pixels(np.column_stack([columns, depths_px[columns]]))
    dx, dy, x, y = cv2.fitLine(rays.astype(np.float32), cv2.DIST_L1, 0, 1e-3, 1e-3).ravel().tolist()
    down = np.array([-dy, dx, dy * x - dx * y]) * np.sign(dx)
    errors_px = np.abs(rays @ down[:2] + down[2]) * small_lens.fx_px
    if not np.percentile(errors_px, 75) < MAX_LINE_ERROR_PX or abs(dx) < 0.5:
        return None
    return down / np.linalg.norm(down)
