"""Recognition of elevation rasters, and the unit of their values."""

import math
import re
from pathlib import PurePath
from typing import Any

import numpy as np
from rasterio.enums import ColorInterp
from rasterio.windows import Window

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.sources.crs import (
    get_horizontal_unit_m,
    get_vertical_unit_m,
    parse_crs,
    parse_length_unit,
)

ALTITUDE_RANGE_M = (-500, 9000)
"""From the Dead Sea to Everest. Any other value is an undeclared void."""
SAMPLE_SIDE_PX = 256
MAX_RELATIVE_CURVATURE = 0.005
"""Median second difference over the value range. Assumed: texture and noise put imagery above."""

_ELEVATION_NAME = re.compile(r"(?<![a-z])(n?dsm|dtm|dem|chm|srtm|elev(ation)?|hillshade)(?![a-z])")
_IMAGERY_NAME = re.compile(r"ortho|rgb|image|photo|mosaic")


def is_elevation(dataset: Any, name: str) -> bool:
    stem = PurePath(name).stem.lower()
    if _ELEVATION_NAME.search(stem) and not _IMAGERY_NAME.search(stem):
        return True
    if count_value_bands(dataset) > 1 or dataset.dtypes[0] == "uint8":
        return False
    if dataset.dtypes[0] not in ("uint16", "int16") or parse_length_unit(dataset.units[0] or ""):
        return True
    return _is_smooth(dataset)


def count_value_bands(dataset: Any) -> int:
    return sum(kind != ColorInterp.alpha for kind in dataset.colorinterp)


def _is_smooth(dataset: Any) -> bool:
    """Whether no sampled window has the texture of an image."""
    width, height = min(dataset.width, SAMPLE_SIDE_PX), min(dataset.height, SAMPLE_SIDE_PX)
    for x, y in (0.5, 0.5), (0.25, 0.25), (0.75, 0.25), (0.25, 0.75), (0.75, 0.75):
        left, top = int(x * (dataset.width - width)), int(y * (dataset.height - height))
        values = dataset.read(1, window=Window(left, top, width, height), masked=True).astype(float)
        curvatures = np.ma.abs(values[:, :-2] - 2 * values[:, 1:-1] + values[:, 2:]).compressed()
        if curvatures.size:
            low, high = np.percentile(values.compressed(), (10, 90))
            if np.median(curvatures) > max(1, MAX_RELATIVE_CURVATURE * (high - low)):
                return False
    return True


def read_altitude_scale(dataset: Any, crs_definition: str) -> tuple[float, float]:
    """Return the metres per stored value, and the offset in metres."""
    if count_value_bands(dataset) >= 3 and dataset.dtypes[0] == "uint8":
        raise InputError("is a colour image, not elevation. Give a DEM with heights in one band.")
    crs = parse_crs(crs_definition)
    unit_m = get_vertical_unit_m(crs)
    tags = {key.lower(): value for key, value in (dataset.tags() | dataset.tags(1)).items()}
    if unit := (dataset.units[0] or tags.get("units") or tags.get("unit") or "").strip():
        band_unit_m = parse_length_unit(re.sub(r"(?i)\s+(above|a?msl|a\.?s\.?l).*", "", unit))
        if not band_unit_m:
            raise InputError(
                f"its height unit {unit[:30]!r} is unknown. Set it: gdal_edit -units m, or ft."
            )
        if unit_m and not math.isclose(abs(unit_m), band_unit_m, rel_tol=1e-4):
            raise InputError(
                f"its height unit {unit[:30]!r} contradicts its vertical CRS. Correct one of them."
            )
        unit_m = unit_m or band_unit_m
    if unit_m is None and (get_horizontal_unit_m(crs) or 1) != 1:
        raise InputError(
            f"its CRS is in {crs.axis_info[0].unit_name}, and its heights state no unit, so they "
            "could be feet or metres. Set it: gdal_edit -units ft, or m."
        )
    return dataset.scales[0] * (unit_m or 1), dataset.offsets[0] * (unit_m or 1)
