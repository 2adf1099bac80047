"""Comparison of the positions in a table or KML file with the photos' own geotags."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import compute_distance_m, compute_offset_m
from agcosplace_ros.core.records import Geotag

OVERRIDE_DIRECTIVE = "ignore EXIF"
MAX_COMMON_OFFSET_M = 25.0
"""Assumed: more than the bias of an uncorrected receiver, and less than most datum shifts."""
MAX_SCATTER_M = 60.0
"""Assumed: a tag written 3 s late at 20 m/s."""
MAX_OUTLIER_FRACTION = 1 / 3
SWAP_TOLERANCE_M = 1000.0
"""Distance from the embedded geotag within which a swapped position confirms the swap. Assumed."""
MAX_DISAGREEMENT_M = 10.0
"""Two sources for one photo are assumed to differ by no more than a consumer GPS error."""

Position = tuple[float, float]


class ConflictError(InputError):
    """Two sources disagree wholesale, and nothing shows which is right. It is always fatal."""


def find_conflicts(path: Path, pairs: Mapping[Path, tuple[Geotag, Geotag]]) -> dict[Path, float]:
    """Map each photo whose (listed, embedded) geotags disagree to their distance in metres."""
    positions = {
        photo: ((listed.latitude, listed.longitude), (embedded.latitude, embedded.longitude))
        for photo, (listed, embedded) in pairs.items()
    }
    for photo, (listed, embedded) in positions.items():
        as_listed_m, swapped_m = (compute_distance_m(embedded, p) for p in (listed, listed[::-1]))
        if swapped_m < SWAP_TOLERANCE_M < as_listed_m / 10:
            raise InputError(
                f"{path}: latitude and longitude look swapped, compared with the tags in "
                f"{photo.name}. Exchange the two columns or their headings."
            )
    positions = _drop_stale_tags(positions)
    if not positions:
        return {}
    offsets_m = np.array([compute_offset_m(tag, listed) for listed, tag in positions.values()])
    distances_m = np.linalg.norm(offsets_m, axis=1)
    is_outlier = distances_m > MAX_SCATTER_M
    common_m = float(np.linalg.norm(np.median(offsets_m, axis=0)))
    if common_m > MAX_COMMON_OFFSET_M or is_outlier.mean() > MAX_OUTLIER_FRACTION:
        typical_m = max(common_m, float(np.quantile(distances_m, 0.75)))
        raise ConflictError(
            f"{path}: its positions are {typical_m:,.0f} m from the photos' own GPS tags. Check "
            "its datum, hemisphere, axis order and file names; if it is right, add the line "
            f"'# {OVERRIDE_DIRECTIVE}' at its top."
        )
    return {p: float(d) for p, d in zip(positions, distances_m, strict=True) if d > MAX_SCATTER_M}


def _drop_stale_tags(
    positions: Mapping[Path, tuple[Position, Position]],
) -> dict[Path, tuple[Position, Position]]:
    """A tag that repeats while the listed position moves is from a receiver without a fix."""
    listed_by_tag = defaultdict(list)
    for listed, tag in positions.values():
        listed_by_tag[tag].append(listed)
    stale = {
        tag
        for tag, group in listed_by_tag.items()
        if any(compute_distance_m(group[0], other) > MAX_DISAGREEMENT_M for other in group)
    }
    return {photo: pair for photo, pair in positions.items() if pair[1] not in stale}
