"""The tile matrices and request URLs of XYZ, WMS and WMTS services."""

import math
import re
from abc import ABC, abstractmethod
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlencode, urlsplit
from xml.etree.ElementTree import Element

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.sources.crs import WGS84_SEMI_MAJOR_M, get_horizontal_unit_m, parse_crs
from agcosplace_ros.sources.errors import prefix_errors
from agcosplace_ros.sources.kml_documents import iterate_elements
from agcosplace_ros.sources.rasters import http
from agcosplace_ros.sources.rasters.tiles.tile_source import WEB_MERCATOR, Tile, TileMatrix
from agcosplace_ros.sources.text import check_size, parse_number

MAX_XYZ_ZOOM = 22
WMS_TILE_PX = 1024
"""Few requests, and within the size limit that servers set by default."""
WMTS_PIXEL_M = 0.00028
"""The display pixel that defines a scale denominator in WMTS."""
METRES_PER_DEGREE = math.radians(WGS84_SEMI_MAJOR_M)

_PLACEHOLDER = re.compile(r"\$?(?:\{|%7B)(-?\w+)(?:\}|%7D)", re.IGNORECASE)


class Endpoint(ABC):
    matrices: list[TileMatrix]

    def __init__(self, url: str) -> None:
        self.name, self._url = http.describe_source(url), url
        self._parameters = _parse_query(url)

    @abstractmethod
    def make_url(self, matrix: TileMatrix, tile: Tile) -> str: ...

    def _replace_query(self, **parameters: object) -> str:
        """Return the user's URL with `parameters` set. Its other parameters are kept verbatim."""
        base, _, query = self._url.partition("?")
        kept = [
            part for part in query.split("&") if part.partition("=")[0].upper() not in parameters
        ]
        return f"{base}?{'&'.join(filter(None, [*kept, urlencode(parameters, safe=':,/')]))}"


def is_service(url: str) -> bool:
    return _find_protocol(url) is not None


def connect_endpoint(url: str) -> Endpoint:
    protocol = _find_protocol(url)
    assert protocol is not None
    return protocol(url)


def _find_protocol(url: str) -> type[Endpoint] | None:
    parameters, path = _parse_query(url), url.partition("?")[0].lower().rstrip("/")
    service = parameters.get("SERVICE", "").upper()
    if _PLACEHOLDER.search(url):
        return _XyzEndpoint
    if service == "WMTS" or path.endswith(("capabilities.xml", "/wmts")):
        return _WmtsEndpoint
    if service == "WMS" or "LAYERS" in parameters or path.endswith(("/wms", "/wmsserver")):
        return _WmsEndpoint
    return None


def _parse_query(url: str) -> dict[str, str]:
    return {key.upper(): value for key, value in parse_qsl(url.partition("?")[2])}


def _fill_template(template: str, values: dict[str, object]) -> str:
    return _PLACEHOLDER.sub(lambda match: str(values.get(match[1].lower(), match[0])), template)


def _is_north_first(crs: str) -> bool:
    return parse_crs(crs).axis_info[0].direction == "north"


def _get_unit_m(crs: str) -> float:
    return get_horizontal_unit_m(parse_crs(crs)) or METRES_PER_DEGREE


class _XyzEndpoint(Endpoint):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        fields = {field.lower() for field in _PLACEHOLDER.findall(url)} - {"s", "r"}
        if fields not in ({"z", "x", "y"}, {"z", "x", "-y"}):
            raise InputError(
                f"{self.name}: a tile template needs {{z}}, {{x}} and {{y}} or {{-y}}, and no "
                "other field. Fill in the others."
            )
        self.matrices = [TileMatrix.from_zoom(zoom) for zoom in range(8, MAX_XYZ_ZOOM + 1)]

    def make_url(self, matrix: TileMatrix, tile: Tile) -> str:
        zoom, (x, y) = int(matrix.identifier), tile
        values = {"z": zoom, "x": x, "y": y, "-y": 2**zoom - 1 - y, "s": "a", "r": ""}
        return _fill_template(self._url, values)


class _WmsEndpoint(Endpoint):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        if "LAYERS" not in self._parameters:
            raise InputError(f"{self.name}: the WMS URL names no layer. Add LAYERS=name to it.")
        self._version = self._parameters.get("VERSION", "1.1.1")
        self._crs = self._parameters.get("CRS") or self._parameters.get("SRS") or WEB_MERCATOR
        crs = "OGC:CRS84" if self._crs.upper() == "CRS:84" else self._crs
        with prefix_errors(self.name):
            self._swaps_axes = self._version >= "1.3" and _is_north_first(crs)
            spans = [WMS_TILE_PX * 2 ** (step / 2) / _get_unit_m(crs) for step in range(-10, 12)]
        self.matrices = [TileMatrix("", crs, (0, 0), (s, s), (WMS_TILE_PX,) * 2) for s in spans]

    def make_url(self, matrix: TileMatrix, tile: Tile) -> str:
        (column, row), span = tile, matrix.span[0]
        corners = (column * span, -(row + 1) * span), ((column + 1) * span, -row * span)
        box = [value for corner in corners for value in corner[:: -1 if self._swaps_axes else 1]]
        return self._replace_query(
            SERVICE="WMS",
            REQUEST="GetMap",
            VERSION=self._version,
            STYLES=self._parameters.get("STYLES", ""),
            FORMAT=self._parameters.get("FORMAT", "image/png"),
            TRANSPARENT=self._parameters.get("TRANSPARENT", "TRUE"),
            WIDTH=WMS_TILE_PX,
            HEIGHT=WMS_TILE_PX,
            BBOX=",".join(f"{value:.10f}" for value in box),
            **{"CRS" if self._version >= "1.3" else "SRS": self._crs},
        )


class _WmtsEndpoint(Endpoint):
    """The capabilities document can quote the key, so it is never cached."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        is_document = url.partition("?")[0].lower().endswith(".xml")
        address = (
            url if is_document else self._replace_query(SERVICE="WMTS", REQUEST="GetCapabilities")
        )
        documents = list(iterate_elements(self.name, http.fetch_url(address).body, ("contents",)))
        if not documents:
            raise InputError(f"{self.name}: did not answer with WMTS capabilities. Check the URL.")
        layer = self._select_element(documents[0].findall("layer"), "LAYER", needs_choice=True)
        linked = [link.text for link in layer.findall("tilematrixsetlink/tilematrixset")]
        matrix_sets = [s for s in documents[0].findall("tilematrixset") if _get_id(s) in linked]
        matrix_set = self._select_element(matrix_sets, "TILEMATRIXSET", needs_choice=False)
        with prefix_errors(self.name):
            self.matrices = _parse_matrices(matrix_set)
        styles = sorted(layer.findall("style"), key=lambda style: style.get("isDefault") != "true")
        defaults = {
            _get_id(d).upper(): d.findtext("default", "") for d in layer.findall("dimension")
        }
        defaults["STYLE"] = _get_id(styles[0]) if styles else "default"
        defaults["FORMAT"] = layer.findtext("format", "image/png").strip()
        self._values = {key: self._parameters.get(key, value) for key, value in defaults.items()}
        self._values |= {"LAYER": _get_id(layer), "TILEMATRIXSET": _get_id(matrix_set)}
        resources = [r for r in layer.findall("resourceurl") if r.get("resourceType") == "tile"]
        self._template = self._add_key(resources[0].get("template", "")) if resources else ""

    def make_url(self, matrix: TileMatrix, tile: Tile) -> str:
        values = self._values | {
            "TILEMATRIX": matrix.identifier,
            "TILECOL": str(tile[0]),
            "TILEROW": str(tile[1]),
        }
        if not self._template:
            return self._replace_query(SERVICE="WMTS", REQUEST="GetTile", VERSION="1.0.0", **values)
        return _fill_template(self._template, {k.lower(): quote(v, ":") for k, v in values.items()})

    def _select_element(
        self, elements: list[Element], parameter: str, needs_choice: bool
    ) -> Element:
        name = self._parameters.get(parameter)
        matches = [element for element in elements if name in (None, _get_id(element))]
        if not matches or (needs_choice and len(matches) > 1):
            choices = ", ".join(_get_id(element)[:60] for element in elements[:12]) or "none"
            raise InputError(f"{self.name}: add {parameter}=name to the URL. It offers: {choices}.")
        return matches[0]

    def _add_key(self, template: str) -> str:
        """The user's credentials and query apply to tiles only on the same server."""
        user, server = urlsplit(self._url), urlsplit(template)
        if server.query or (server.scheme, server.netloc) != (
            user.scheme,
            user.netloc.split("@")[-1],
        ):
            return template
        return server._replace(netloc=user.netloc, query=user.query).geturl()


def _get_id(element: Element) -> str:
    return element.findtext("identifier", "").strip()


def _parse_matrices(matrix_set: Element) -> list[TileMatrix]:
    crs = matrix_set.findtext("supportedcrs", "").strip()
    crs = WEB_MERCATOR if crs.endswith((":3857", ":900913")) else crs
    matrices = []
    for element in matrix_set.findall("tilematrix"):
        tags = "topleftcorner", "scaledenominator", "tilewidth", "tileheight"
        numbers = [parse_number(text) for tag in tags for text in element.findtext(tag, "").split()]
        values = [number for number in numbers if number is not None]
        if len(values) != 5 or min(values[2:]) < 1:
            raise InputError("its capabilities have an invalid TileMatrix. Use its WMS instead.")
        x, y, scale, width, height = values
        step = scale * WMTS_PIXEL_M / _get_unit_m(crs)
        origin = (y, x) if _is_north_first(crs) else (x, y)
        size_px = int(width), int(height)
        matrices.append(
            TileMatrix(_get_id(element), crs, origin, (width * step, height * step), size_px)
        )
    return matrices


def read_service_description(path: Path) -> str | None:
    """Return the URL that a GDAL_WMS or GDAL_WMTS file describes, or None for other XML."""
    check_size(path, 100)
    root = next(iterate_elements(str(path), path.read_bytes(), ("gdal_wms", "gdal_wmts")), None)
    if root is None:
        return None
    fields = {element.tag: (element.text or "").strip() for element in root.iter()}
    url = fields.get("serverurl") or fields.get("getcapabilitiesurl", "")
    names = {
        "layers": "LAYERS",
        "version": "VERSION",
        "srs": "SRS",
        "crs": "CRS",
        "styles": "STYLES",
    }
    names |= {"imageformat": "FORMAT", "layer": "LAYER", "tilematrixset": "TILEMATRIXSET"}
    service = next((e.get("name", "").upper() for e in root.findall("service")), "WMTS")
    if service in ("WMS", "WMTS") and http.is_url(url):
        query = {name: fields[tag] for tag, name in names.items() if tag in fields}
        return f"{url}{'&' if '?' in url else '?'}{urlencode({'SERVICE': service, **query})}"
    is_standard = fields.get("upperleftx", "").startswith("-20037508")
    if (
        service == "TMS"
        and is_standard
        and fields.get("tilecountx", "1") == "1"
        and http.is_url(url)
    ):
        return url if fields.get("yorigin") == "top" else url.replace("${y}", "${-y}")
    raise InputError(f"{path}: describes no WMS, WMTS or Web Mercator TMS. Give the service's URL.")
