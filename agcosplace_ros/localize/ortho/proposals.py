"""Coarse camera poses from the features that a map stores, at any heading."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from agcosplace_ros.core.geo import Array, apply_homography
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.localize.ortho.dense import match_coarse_features
from agcosplace_ros.localize.ortho.frame_views import FrameView
from agcosplace_ros.localize.pose import Pose
from agcosplace_ros.localize.pose_solver import Correspondences, PosePriors, refine_pose
from agcosplace_ros.maps.ortho_layer import FEATURE_STEP_PX, TILE_PX
from agcosplace_ros.maps.store import Map

WINDOW_STEPS = 20
"""320 px: a frame at any heading, up to half the spacing of the tiles from the centre."""
RANSAC_TRIALS = 100
"""Counted after pruning by rotation and scale; assumed sufficient."""
MAX_MATCHES = 150
"""A frame covers about 121 stored cells at the scale of its level."""
MIN_INLIERS = 6
"""The least that a pose is fitted to."""
TOLERANCE_PX = 11.0
"""The 5.7 px quantization of a cell, plus an assumed allowance for perspective."""
ROTATION_TOLERANCE_RAD = 0.8
"""Assumed bound on the error of the rotation that one feature pair measures."""
SCALE_RANGE = (0.5, 2.0)
"""About one map level each way."""
MIN_BASELINE_PX = 32
"""Closer pairs give too noisy a scale and rotation."""
MIN_DIP_SINE = 0.25
"""Under a tilt hypothesis, shallower rays are too sensitive to its error."""
TILT_SIGMA_RAD = 0.3
"""About half the spacing of the tilt hypotheses."""
MATCH_SIGMA_PX = 3.0
"""Gives a pose about the same inlier threshold as `TOLERANCE_PX`."""


@dataclass(frozen=True)
class Proposal:
    """A similarity between a frame, rectified under a tilt hypothesis, and the map."""

    tile: int
    fraction: float
    """Inliers, as a fraction of the stored cells of one tile."""
    view: FrameView
    R_camera_from_nadir: Array
    cells: Array
    points_m: Array
    """(N, 2): the match of each of `cells`."""
    inliers: Array

    def estimate_pose(self, site: Map, lens: Lens) -> Pose:
        """Convert the similarity to a pose, then free the tilt and collect further inliers."""
        rays = self.view.cell_rays[self.cells]
        altitudes_m = site.terrain.sample_altitudes_m(self.points_m)
        nadir = apply_homography(self.R_camera_from_nadir.T, rays[self.inliers]) @ (1, -1j)
        points = self.points_m[self.inliers] @ (1, 1j)
        centred = nadir - nadir.mean()
        gain = np.vdot(centred, points - points.mean()) / np.vdot(centred, centred)
        origin, heading = points.mean() - gain * nadir.mean(), gain / abs(gain)
        R_map_from_nadir = np.array(
            [[heading.real, heading.imag, 0], [heading.imag, -heading.real, 0], [0, 0, -1]]
        )
        altitude_m = np.median(altitudes_m[self.inliers]) + abs(gain)
        pose = Pose(
            R_map_from_nadir @ self.R_camera_from_nadir.T,
            np.array([origin.real, origin.imag, altitude_m]),
        )
        sigmas = np.full(len(rays), MATCH_SIGMA_PX * self.view.ray_step)
        correspondences = Correspondences(
            rays, np.column_stack([self.points_m, altitudes_m]), sigmas
        )
        priors = PosePriors(lens, tilt_sigma_rad=TILT_SIGMA_RAD)
        solution = refine_pose(pose, correspondences, priors, self.inliers)
        return solution.pose if solution else pose


def propose_poses(
    site: Map,
    view: FrameView,
    tiles: Sequence[int],
    tilt_hypotheses: Sequence[Array],
    include_alternatives: bool = False,
) -> list[Proposal]:
    """Return the best proposal near each of `tiles`, over the rotations in `tilt_hypotheses`.

    `include_alternatives` adds the next best, since rows of houses repeat within one tile.
    """
    if not tiles:
        return []
    features, points_m, windows = _read_windows(site, tiles)
    cells, similarities, rotations = match_coarse_features(view.features, features)
    sources = [_rectify_cells(view, rotation) for rotation in tilt_hypotheses]
    proposals = []
    for tile, window in zip(tiles, windows, strict=True):
        # Much of the window lies outside the frame, and matches worse than the rest.
        matches = window[np.argsort(-similarities[window])[:MAX_MATCHES]]
        pixel_m = site.views.footprint_side_m[tile] / TILE_PX
        for _ in range(1 + include_alternatives):
            if len(matches) < MIN_INLIERS:
                break
            offsets_m = points_m[matches] - site.views.footprint_centre_m[tile]
            targets = (offsets_m @ (1, -1j) / pixel_m).astype(np.complex64)
            masks = [
                _find_similarity_inliers(source[cells[matches]], targets, rotations[matches])
                for source in sources
            ]
            counts = [len(set(cells[matches[mask]].tolist())) for mask in masks]
            best = int(np.argmax(counts))
            if counts[best] < MIN_INLIERS:
                break
            fraction = counts[best] * (FEATURE_STEP_PX / TILE_PX) ** 2
            proposals.append(
                Proposal(
                    tile,
                    fraction,
                    view,
                    tilt_hypotheses[best],
                    cells[matches],
                    points_m[matches],
                    masks[best],
                )
            )
            matches = matches[~masks[best]]
    return proposals


def _read_windows(site: Map, tiles: Sequence[int]) -> tuple[Array, Array, list[Array]]:
    """Return the distinct stored features around `tiles`, their positions, and the indices into
    those for each tile. Windows overlap, so this halves the correlation."""
    features, points_m = [], []
    for tile in tiles:
        window, utm_from_window = site.ortho.read_features_around(
            site.ortho.get_level(tile), site.views.footprint_centre_m[tile], WINDOW_STEPS
        )
        rows, columns = np.nonzero(window.any(axis=2))
        features.append(window[rows, columns])
        pixels = np.column_stack([columns, rows]) * FEATURE_STEP_PX
        points_m.append(pixels @ utm_from_window[:2, :2].T + utm_from_window[:2, 2])
    all_points_m = np.vstack(points_m)
    keys = np.round(all_points_m * 1000) @ (1, 1j)
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    ends = np.cumsum([len(each) for each in points_m])
    return np.vstack(features)[first], all_points_m[first], np.split(inverse, ends[:-1])


def _rectify_cells(view: FrameView, R_camera_from_nadir: Array) -> Array:
    """Return each cell's position on level ground as a complex number, NaN near the horizon,
    scaled so that the median cell keeps its area."""
    nadir_from_pixels = R_camera_from_nadir.T @ view.rays_from_pixels
    pixels = view.features.pixels
    directions = pixels @ nadir_from_pixels[:, :2].T + nadir_from_pixels[:, 2]
    is_ground = directions[:, 2] > MIN_DIP_SINE * np.linalg.norm(directions, axis=1)
    if not is_ground.any():
        return np.full(len(pixels), np.nan, np.complex64)
    depths = np.where(is_ground, directions[:, 2], np.nan)
    pixel_area = abs(np.linalg.det(nadir_from_pixels)) / np.median(depths[is_ground]) ** 3
    return (directions[:, :2] @ (1, 1j) * (1 / depths / np.sqrt(pixel_area))).astype(np.complex64)


@lru_cache(maxsize=MAX_MATCHES)
def _sample_index_pairs(count: int) -> Array:
    return np.random.default_rng(0).integers(count, size=(2, 16 * RANSAC_TRIALS))


def _find_similarity_inliers(sources: Array, targets: Array, rotations: Array) -> Array:
    """RANSAC for a similarity, in complex numbers. Each match's own rotation prunes most trials."""
    first, second = _sample_index_pairs(len(sources))
    baselines = sources[first] - sources[second]
    lengths2 = baselines.real**2 + baselines.imag**2
    gains = (targets[first] - targets[second]) * baselines.conj() * (1 / (lengths2 + 1e-6))
    sizes, limit = np.abs(gains), np.cos(ROTATION_TOLERANCE_RAD)
    plausible = (sizes > SCALE_RANGE[0]) & (sizes < SCALE_RANGE[1])
    plausible &= lengths2 > MIN_BASELINE_PX**2
    for end in first, second:
        plausible &= (gains * rotations[end].conj()).real > limit * sizes
    selection = np.flatnonzero(plausible)[:RANSAC_TRIALS]
    if not len(selection):
        return np.zeros(len(sources), bool)
    gains, anchor = gains[selection, None], first[selection, None]
    inliers = np.abs(gains * (sources - sources[anchor]) + targets[anchor] - targets) < TOLERANCE_PX
    return inliers[inliers.sum(axis=1).argmax()]
