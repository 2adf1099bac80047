"""Imagery by URL, against a server on loopback."""

import base64
import logging
import pickle
import re
import threading
import time
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl

import numpy as np
import pytest
import shapely
from raster_files import (
    INNER_GRID,
    NORTH_M,
    SCENE,
    UTM,
    WEST_M,
    assert_shows_scene,
    encode_png,
    list_tiles,
    render_box,
    render_tile,
    transform_points,
    write_raster,
)

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.sources.rasters import datasets, http
from agcosplace_ros.sources.rasters.discovery import find_imagery, open_terrain
from agcosplace_ros.sources.rasters.raster import read_mosaic

KEY = "s3cr3tKey"
AUTHORIZATION = f"Basic {base64.b64encode(f'user:{KEY}'.encode()).decode()}"
AREA = shapely.transform(
    shapely.box(*INNER_GRID.bounds).buffer(10),
    lambda points: np.column_stack(transform_points(UTM, "EPSG:4326", *points.T)),
)
XYZ = f"/tiles/{KEY}/{{z}}/{{x}}/{{y}}.png?key={KEY}"
PLACEHOLDER = encode_png(SCENE[:256, :256])
CAPABILITIES = """<Capabilities xmlns="http://www.opengis.net/wmts/1.0" xmlns:ows="urn:ows">
<Contents>
<Layer><ows:Identifier>roads</ows:Identifier></Layer>
<Layer><ows:Identifier>ortho</ows:Identifier><Format>image/png</Format>
<Style isDefault="true"><ows:Identifier>normal</ows:Identifier></Style>
<TileMatrixSetLink><TileMatrixSet>gk4</TileMatrixSet></TileMatrixSetLink>{resource}</Layer>
<TileMatrixSet><ows:Identifier>gk4</ows:Identifier>
<ows:SupportedCRS>urn:ogc:def:crs:EPSG::31468</ows:SupportedCRS>
<TileMatrix><ows:Identifier>gk4:7</ows:Identifier><ScaleDenominator>2500</ScaleDenominator>
<TopLeftCorner>5300000 4400000</TopLeftCorner><TileWidth>256</TileWidth><TileHeight>256</TileHeight>
</TileMatrix></TileMatrixSet></Contents></Capabilities>"""


@cache
def encode_tile(zoom, x, y):
    return encode_png(render_tile(zoom, x, y)) if zoom <= 17 else None


class ImageryHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, query = self.path.partition("?")
        self.server.requests.append(self.path)
        status, headers, body = 200, {}, self.server.override(path)
        if isinstance(body, int):
            status, body = body, f"error for {self.path}".encode()
            headers = {"Retry-After": 7} if status == 429 else {}
        elif KEY not in query and self.headers.get("Authorization") != AUTHORIZATION:
            status, body = 403, b""
        elif body is None:
            body = self.render_response(path, {k.upper(): v for k, v in parse_qsl(query)})
            status, body = (404, b"") if body is None else (200, body)
        elif byte_range := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            start, end = map(int, byte_range.groups())
            headers = {"Content-Range": f"bytes {start}-{end}/{len(body)}"}
            status, body = 206, body[start : end + 1]
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def render_response(self, path, query):
        if match := re.search(r"/(tiles|tms)/\w+/(\d+)/(\d+)/(\d+)", path):
            zoom, x, y = map(int, match.groups()[1:])
            return encode_tile(zoom, x, y if match[1] == "tiles" else 2**zoom - 1 - y)
        if query.get("REQUEST") == "GetMap" and query["LAYERS"] == "ortho":
            box = list(map(float, query["BBOX"].split(",")))
            if query.get("CRS") == "EPSG:4326":
                box = [box[1], box[0], box[3], box[2]]
            return encode_png(
                render_box(query.get("CRS") or query["SRS"], *box, int(query["WIDTH"]))
            )
        if query.get("REQUEST") == "GetCapabilities":
            return CAPABILITIES.format(resource="").encode()
        if path.endswith("Capabilities.xml"):
            template = self.server.url + "/rest/{Style}/{TileMatrix}/{TileRow}/{TileCol}"
            resource = f'<ResourceURL resourceType="tile" template="{template}"/>'
            return CAPABILITIES.format(resource=resource).encode()
        if match := re.fullmatch(r"/rest/normal/gk4:7/(\d+)/(\d+)", path):
            query = {"TILEROW": match[1], "TILECOL": match[2]}
        if "TILEROW" in query:
            left, top = 4.4e6 + 179.2 * int(query["TILECOL"]), 5.3e6 - 179.2 * int(query["TILEROW"])
            return encode_png(render_box("EPSG:31468", left, top - 179.2, left + 179.2, top))
        return f"<ServiceException>{self.path}</ServiceException>".encode()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    caplog.set_level(logging.DEBUG)
    with ThreadingHTTPServer(("127.0.0.1", 0), ImageryHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.override, server.delays_s = [], lambda path: None, []
        monkeypatch.setattr(
            http, "time", SimpleNamespace(sleep=server.delays_s.append, time=time.time)
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    assert not any(KEY in record.getMessage() for record in caplog.get_records("call"))
    for path in (tmp_path / "cache").rglob("*"):
        assert KEY not in str(path) and (path.is_dir() or KEY.encode() not in path.read_bytes())


def download_imagery(source, area=AREA, pixel_m=0.7):
    imagery = find_imagery([source], area, pixel_m)
    holes = imagery.download()
    assert KEY not in repr([holes, [(r.name, r.path, r.fingerprint) for r in imagery.rasters]])
    return imagery.rasters, holes


def assert_refused(source, cause, **options):
    with pytest.raises(InputError, match=cause) as error:
        download_imagery(source, **options)
    assert KEY not in str(error.value)


def get_inner_tile_suffix():
    x, y = np.add(list_tiles(17)[0], 1)
    return f"/17/{x}/{y}.png"


@pytest.mark.parametrize(
    "path",
    [
        XYZ,
        XYZ.replace("tiles", "tms").replace("{y}", "{-y}"),
        f"/wms?layers=ortho&key={KEY}",
        f"/ows?SERVICE=WMS&VERSION=1.3.0&CRS=EPSG:4326&LAYERS=ortho&key={KEY}",
        f"/ows?service=WMTS&layer=ortho&key={KEY}",
        f"/1.0.0/WMTSCapabilities.xml?layer=ortho&key={KEY}",
    ],
    ids=["xyz", "tms", "wms", "wms 1.3 in degrees", "wmts", "wmts rest"],
)
def test_service_is_georeferenced_and_read_from_the_cache(server, path):
    rasters, holes = download_imagery(server.url + path)
    server.override = lambda path: 503
    assert_shows_scene(pickle.loads(pickle.dumps(rasters)))
    assert holes == []


def test_gdal_description_file(server, tmp_path):
    (tmp_path / "service.xml").write_text(
        f'<GDAL_WMS><Service name="TMS"><ServerUrl>{server.url}{XYZ.replace("{", "${")}</ServerUrl>'
        "</Service><DataWindow><UpperLeftX>-20037508.34</UpperLeftX><YOrigin>top</YOrigin>"
        "</DataWindow></GDAL_WMS>"
    )
    assert_shows_scene(download_imagery(tmp_path / "service.xml")[0])


@pytest.mark.parametrize("beyond_last_zoom", [None, 400, PLACEHOLDER], ids=["404", "400", "notice"])
def test_finest_zoom_that_has_imagery_is_used(server, beyond_last_zoom):
    server.override = lambda path: beyond_last_zoom if re.search("/(18|19)/", path) else None
    rasters, _ = download_imagery(server.url + XYZ, pixel_m=0.2)
    assert rasters[0].pixel_m == pytest.approx(0.81, abs=0.01)


def test_only_tiles_in_the_area_are_fetched_and_only_once(server):
    line = shapely.LineString([AREA.bounds[:2], AREA.bounds[2:]])
    diagonal = shapely.affinity.scale(line, 8, 8).buffer(1e-5)
    server.override = lambda path: encode_png(
        np.roll(SCENE, hash(path), (0, 1))[:256, :256] + len(server.requests) % 16
    )
    (raster,), holes = download_imagery(server.url + XYZ, diagonal)
    tile_count = len(raster.source.tiles)
    assert holes == [] and 15 < tile_count < 30
    assert len(server.requests) == len({*server.requests}) <= tile_count + 5
    server.requests.clear()
    assert download_imagery(server.url + XYZ, diagonal)[0][0].fingerprint == raster.fingerprint
    assert server.requests == []


@pytest.mark.parametrize("response", [404, 403, 500, b"", b"\x89PNG damaged"])
def test_missing_tile_is_a_reported_hole(server, response):
    server.override = lambda path: response if path.endswith(get_inner_tile_suffix()) else None
    rasters, (hole,) = download_imagery(server.url + XYZ)
    assert hole.reason.startswith("1 of ")
    assert_shows_scene(rasters, min_valid_fraction=0.3)
    assert not read_mosaic(rasters, INNER_GRID)[1].all()


@pytest.mark.parametrize(("status", "delays_s"), [(503, {0.5, 2}), (429, {7})])
def test_transient_errors_are_retried_after_a_delay(server, status, delays_s):
    server.override = lambda path: (
        status if server.requests.count(f"{path}?key={KEY}") < 3 else None
    )
    assert download_imagery(server.url + XYZ)[1] == []
    assert {*server.delays_s} == delays_s


def test_jpeg_2000_by_url_with_a_password(server, tmp_path):
    data = write_raster(
        tmp_path / "a.jp2", driver="JP2OpenJPEG", blockxsize=128, blockysize=128
    ).read_bytes()
    server.override = lambda path: data
    assert_shows_scene(download_imagery(server.url.replace("//", f"//user:{KEY}@") + "/a.jp2")[0])


@pytest.mark.parametrize("status", [403, 429, 503])
def test_outage_stops_the_download_and_it_resumes(server, status):
    imagery = find_imagery([server.url + XYZ], AREA.buffer(0.002), 0.7)
    cached = {r for r in server.requests if render_tile(*map(int, re.findall(r"/(\d+)", r))).any()}
    server.override = lambda path: status
    with pytest.raises(InputError, match=f"HTTP {status}.*repeat the command"):
        imagery.download()
    server.override, server.requests[:] = lambda path: None, []
    assert_shows_scene(download_imagery(server.url + XYZ, AREA.buffer(0.002))[0])
    assert cached and not cached & {*server.requests}


def test_wrong_row_order_on_a_worldwide_service_is_refused(server):
    # The server counts rows from the south, and has imagery at the mirrored position too.
    rows = {y for _, y in list_tiles(17)}

    def render_mirrored(path):
        zoom, x, y = map(int, re.findall(r"/(\d+)", path))
        return encode_tile(zoom, x, min(rows) + max(rows) - y)

    server.override = render_mirrored
    assert_refused(server.url + XYZ, r"Exchange \{y\} and \{-y\}")


def test_errors_name_the_cause_and_never_the_key(server):
    assert_refused(server.url + XYZ, "--route or --area", area=None)
    assert_refused(server.url + XYZ, "250,000 tiles", area=AREA.buffer(1))
    assert_refused(Path(server.url + XYZ.partition("?")[0]), "HTTP 403")
    assert_refused(server.url + XYZ.replace("{y}", "{-y}"), "no imagery in the area")
    assert_refused(server.url + XYZ.replace("{y}", "{row}"), "template needs")
    assert_refused(f"{server.url}/wms?key={KEY}", "names no layer")
    assert_refused(f"{server.url}/wms?LAYERS=other&key={KEY}", "not a valid image")
    assert_refused(f"{server.url}/wmts?key={KEY}", "LAYER=name.*roads, ortho")
    assert_refused(f"{server.url}/a.tif?key={KEY}", "range requests")
    assert_refused(f"http://user:{KEY}@127.0.0.1:port/a.tif", "not a valid HTTP")


def test_cog_is_read_by_cached_ranges(server, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "RANGE_BYTES", 16_384)
    data = write_raster(
        tmp_path / "a.tif", np.tile(SCENE, (2, 2, 1)), driver="COG", blocksize=128, compress="none"
    ).read_bytes()
    server.override = lambda path: data
    url = f"{server.url}/{KEY}/ortho.tif?signature={KEY}"
    rasters, _ = download_imagery(url)
    assert rasters[0].name == f"{server.url}/.../ortho.tif"
    server.override = lambda path: 503
    with pytest.raises(InputError, match="HTTP 503"):
        read_mosaic(rasters, INNER_GRID)
    server.override, server.requests[:] = lambda path: data, []
    assert_shows_scene(rasters)
    assert 0 < len(server.requests) * datasets.RANGE_BYTES < len(data) / 4
    server.requests.clear()
    assert_shows_scene(download_imagery(f"{url}renewed")[0])
    assert len(server.requests) == 1


def test_terrain_by_url(server, tmp_path):
    data = write_raster(
        tmp_path / "a.tif", np.full((512, 512), 250, "f4"), driver="COG"
    ).read_bytes()
    server.override = lambda path: data
    terrain = open_terrain(f"{server.url}/dem.tif?key={KEY}", AREA)
    assert np.allclose(terrain.read_heights_m(INNER_GRID), 250)


def test_local_file_never_causes_a_request(server, tmp_path):
    (tmp_path / "a.vrt").write_text(
        f'<VRTDataset rasterXSize="9" rasterYSize="9"><SRS>{UTM}</SRS><GeoTransform>{WEST_M},1,0,'
        f'{NORTH_M},0,-1</GeoTransform><VRTRasterBand dataType="Byte" band="1"><SimpleSource>'
        f"<SourceFilename>/vsicurl/{server.url}/a.tif?key={KEY}</SourceFilename></SimpleSource>"
        "</VRTRasterBand></VRTDataset>"
    )
    (tmp_path / "b.tif").write_text(
        f"<GDAL_WMTS><GetCapabilitiesUrl>{server.url}/wmts</GetCapabilitiesUrl></GDAL_WMTS>"
    )
    assert_refused(tmp_path / "a.vrt", "remote member")
    assert_refused(tmp_path / "b.tif", "not a raster")
    assert server.requests == []


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        (f"https://user:{KEY}@host:8443/{KEY}/a.tif?k={KEY}", "https://host:8443/.../a.tif"),
        (f"https://user:{KEY}/x@host/a.png", "https://.../..."),
        (f"WMS:https://host/{KEY}/{{z}}/{{x}}/{{y}}@2x.png#{KEY}", "https://host/..."),
        (Path(f"https://host/{KEY}"), "https://host/..."),
    ],
)
def test_description_of_a_url_omits_every_key(url, expected):
    assert http.describe_source(url) == expected
