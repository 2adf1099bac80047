"""The stages of an orthophoto search, cheapest first. Each retrieves tiles and proposes poses."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from agcosplace_ros.core.geo import Array, make_axis_rotation
from agcosplace_ros.localize.ortho.frame_views import FrameViews, make_camera_from_nadir
from agcosplace_ros.localize.ortho.horizon import estimate_down_from_horizon
from agcosplace_ros.localize.ortho.proposals import Proposal, propose_poses
from agcosplace_ros.localize.retrieval import Retriever
from agcosplace_ros.maps.store import Map

OBLIQUE_TILT_DEG, SHALLOW_TILT_DEG = 42, 64
"""Each hypothesis found frames that the others missed, on real flights from 30 to 70 degrees."""
HAZE_DIP_DEG = 5
"""Assumed: haze can hide the ground this far below the true horizon."""
SAME_TILT_DEG = 14
MIN_RECTIFIED_TILT_DEG = 25
"""Below this, foreshortening is under 10% and the network is indifferent to it."""
# Limits on the work for one frame: distinct tiles in each stage.
FIRST_TILE_COUNT = 8
RECTIFIED_TILE_COUNT = 10
EXTENDED_TILE_COUNT = 40
SIDEWAYS_TILE_COUNT = 3
LOOK_ALIKE_TILE_COUNT = 12
"""An exact copy of a block ranked as low as tenth among the tiles of all levels, of only 133."""
RETRIEVED_PER_TILE = 6
"""The tiles of a format 1 map overlap, so this many are retrieved for each distinct one."""
DUPLICATE_SIDES = 0.55
"""A tile this near to another lies inside that one's window."""


def generate_proposals(
    site: Map, views: FrameViews, retriever: Retriever, stated_down: Array | None
) -> Iterator[list[Proposal]]:
    """Yield the proposals of each stage. `stated_down` goes first, but may be wrong."""
    oblique = _make_down(OBLIQUE_TILT_DEG)
    stated = [] if stated_down is None else [stated_down]
    hypotheses = [
        make_camera_from_nadir(down) for down in _drop_similar([*stated, _make_down(0), oblique])
    ]
    found = retriever.search_frame(RETRIEVED_PER_TILE * FIRST_TILE_COUNT)
    first_tiles = select_distinct_tiles(site, found, FIRST_TILE_COUNT)
    first = propose_poses(site, views.original, first_tiles, hypotheses, include_alternatives=True)
    yield first

    for down in stated or _list_rectification_downs(views):
        rotation = make_camera_from_nadir(down, upright=True)
        is_oblique = down[2] < math.cos(math.radians(MIN_RECTIFIED_TILT_DEG))
        if is_oblique and (view := views.rectify(rotation)):
            found = retriever.search_image(
                view.image[..., :3], RETRIEVED_PER_TILE * RECTIFIED_TILE_COUNT
            )
            tiles = select_distinct_tiles(site, found, RECTIFIED_TILE_COUNT)
            yield propose_poses(site, view, tiles, [rotation])

    found = retriever.search_rotations(RETRIEVED_PER_TILE * EXTENDED_TILE_COUNT)
    tiles = select_distinct_tiles(site, first_tiles + found, len(first_tiles) + EXTENDED_TILE_COUNT)
    extended = propose_poses(site, views.original, tiles[len(first_tiles) :], hypotheses)
    if not stated:
        # An upright camera tilts towards the top of its image; a rolled one, in any direction.
        best = sorted(first + extended, key=lambda proposal: -proposal.fraction)
        sideways = [make_axis_rotation(2, angle) @ oblique for angle in range(60, 360, 60)]
        extended += propose_poses(
            site,
            views.original,
            [proposal.tile for proposal in best[:SIDEWAYS_TILE_COUNT]],
            [make_camera_from_nadir(down) for down in sideways],
        )
    yield extended


def propose_look_alikes(
    site: Map, views: FrameViews, retriever: Retriever, proposals: Sequence[Proposal]
) -> list[Proposal]:
    """Try further tiles, elsewhere, at the level and tilt of the best of `proposals`.

    A search that ends at its first match would otherwise miss a copy of that ground.
    """
    best, table = max(proposals, key=lambda proposal: proposal.fraction), site.views
    count = 4 * RETRIEVED_PER_TILE * LOOK_ALIKE_TILE_COUNT
    if best.view is views.original:
        found = retriever.search_frame(count)
    else:
        found = retriever.search_image(best.view.image[..., :3], count)
    tried = {proposal.tile for proposal in proposals if proposal.view is best.view}
    centre_m, side_m = best.points_m[best.inliers].mean(axis=0), table.footprint_side_m[best.tile]
    others = [
        view
        for view in found
        if view not in tried
        and table.footprint_side_m[view] == side_m
        and math.dist(table.footprint_centre_m[view], centre_m) > 0.7 * side_m
    ]
    tiles = select_distinct_tiles(site, others, LOOK_ALIKE_TILE_COUNT)
    return propose_poses(site, best.view, tiles, [best.R_camera_from_nadir])


def select_distinct_tiles(site: Map, views: Sequence[int], count: int) -> list[int]:
    """Return the first `count` tiles of `views` that are not in an earlier one's window."""
    centres_by_level: dict[int, list[list[float]]] = defaultdict(list)
    tiles: list[int] = []
    for view in views:
        if view in site.ortho and len(tiles) < count:
            centre_m = site.views.footprint_centre_m[view].tolist()
            limit_m = DUPLICATE_SIDES * float(site.views.footprint_side_m[view])
            others_m = centres_by_level[site.ortho.get_level(view)]
            if all(math.dist(centre_m, other_m) > limit_m for other_m in others_m):
                others_m.append(centre_m)
                tiles.append(view)
    return tiles


def _list_rectification_downs(views: FrameViews) -> list[Array]:
    oblique = _make_down(OBLIQUE_TILT_DEG)
    horizon = estimate_down_from_horizon(views.image, views.lens)
    if horizon is None:
        return [oblique, _make_down(SHALLOW_TILT_DEG)]
    below_haze = make_camera_from_nadir(horizon, upright=True) @ _make_down(-HAZE_DIP_DEG)
    return [horizon, below_haze, oblique]


def _make_down(tilt_deg: float) -> Array:
    return np.array([0, math.sin(math.radians(tilt_deg)), math.cos(math.radians(tilt_deg))])


def _drop_similar(downs: Sequence[Array]) -> list[Array]:
    limit = math.cos(math.radians(SAME_TILT_DEG))
    return [down for i, down in enumerate(downs) if all(down @ d < limit for d in downs[:i])]
