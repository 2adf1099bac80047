"""Ground overlays in KML and KMZ files, as imagery."""

import math
import posixpath
from pathlib import Path
from urllib.parse import unquote
from xml.etree.ElementTree import Element

import numpy as np

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array, make_axis_rotation
from agcosplace_ros.sources.crs import WGS84
from agcosplace_ros.sources.errors import prefix_errors
from agcosplace_ros.sources.kml_documents import iterate_documents, iterate_elements, list_members
from agcosplace_ros.sources.rasters.datasets import LocalFile
from agcosplace_ros.sources.rasters.file_sources import ImagerySource
from agcosplace_ros.sources.rasters.georeference import Georeference
from agcosplace_ros.sources.text import parse_number

PYRAMID_LEVEL_RATIO = 1.5
"""The levels of a super-overlay differ by a factor of two."""

_CORNERS = np.array([[0, 1], [1, 1], [1, 0], [0, 0]])
"""In fractions of the image, in the order of gx:LatLonQuad: anticlockwise from the lower left."""


def read_overlays(path: Path) -> list[ImagerySource]:
    """Return the ground overlays, the topmost first. Of a super-overlay, only the finest level."""
    members = {name.lower(): name for name in list_members(path)}
    overlays, is_pyramid = [], False
    for document, data in iterate_documents(path):
        for element in iterate_elements(str(path), data, ("groundoverlay", "lod")):
            if element.tag == "lod":
                is_pyramid = True
                continue
            file = _find_image(path, document, element, members)
            with file.open() as dataset:
                size_px = dataset.width, dataset.height
            with prefix_errors(file.name):
                corners = _read_corners(element)
                georeference = Georeference.from_tie_points(WGS84, _CORNERS * size_px, corners)
            order = parse_number(element.findtext("draworder", "")) or 0
            pixel_deg = np.linalg.norm(corners[3] - corners[0]) / size_px[1]
            overlays.append((order, pixel_deg, ImagerySource(file, georeference)))
    finest_deg = min((pixel_deg for _, pixel_deg, _ in overlays), default=0)
    return [
        source
        for _, pixel_deg, source in sorted(overlays, key=lambda overlay: -overlay[0])
        if not is_pyramid or pixel_deg < PYRAMID_LEVEL_RATIO * finest_deg
    ]


def _find_image(path: Path, document: str, overlay: Element, members: dict[str, str]) -> LocalFile:
    """The image must be inside the KMZ, or below the directory of the KML file."""
    link = unquote(overlay.findtext("icon/href", "").strip()).replace("\\", "/")
    relative = posixpath.normpath(posixpath.join(posixpath.dirname(document), link))
    if member := members.get(relative.lower()):
        return LocalFile(path, member)
    if not relative.startswith(("/", "..")) and (path.parent / relative).is_file():
        return LocalFile(path.parent / relative)
    raise InputError(
        f"{path}: the image of overlay {overlay.findtext('name', '')[:40]!r} is neither inside it "
        "nor beside it. Save the overlay as a KMZ with a local image."
    )


def _read_corners(overlay: Element) -> Array:
    """Return (4, 2) longitudes and latitudes, in the order of `_CORNERS`."""
    if quadrilateral := overlay.findtext("latlonquad/coordinates", "").split():
        numbers = [parse_number(text) for point in quadrilateral for text in point.split(",")[:2]]
        if len(numbers) != 8 or None in numbers:
            raise InputError("its LatLonQuad is not four longitude,latitude pairs. Correct it.")
        return np.array(numbers, float).reshape(4, 2)
    west, south, east, north, rotation_deg = (
        parse_number(overlay.findtext(f"latlonbox/{tag}", "0" if tag == "rotation" else ""))
        for tag in ("west", "south", "east", "north", "rotation")
    )
    if west is None or south is None or east is None or north is None or rotation_deg is None:
        raise InputError("its LatLonBox lacks a numeric edge or rotation. Correct it.")
    size_deg = np.array([(east - west) % 360, north - south])
    centre = np.array([west, south]) + size_deg / 2
    # The rotation is rigid on the ground, where a degree of longitude is shorter.
    to_ground = np.array([math.cos(math.radians(centre[1])), 1])
    offsets = (_CORNERS - 0.5) * (1, -1) * size_deg * to_ground
    return centre + offsets @ make_axis_rotation(2, rotation_deg)[:2, :2].T / to_ground
