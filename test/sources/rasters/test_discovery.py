import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import shapely
from PIL import Image
from pyproj import CRS
from raster_files import (
    INNER_GRID,
    NORTH_M,
    SCENE,
    SIDE_PX,
    TRANSFORM,
    UTM,
    WEST_M,
    ZONE,
    assert_shows_scene,
    encode_png,
    list_tiles,
    render_scene,
    render_tile,
    transform_points,
    write_raster,
)
from rasterio import Affine
from rasterio.control import GroundControlPoint
from sample_files import HOME, write_photo

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.sources.rasters.discovery import find_imagery, open_terrain
from agcosplace_ros.sources.rasters.raster import Grid, Raster, read_mosaic

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

FULL_GRID = Grid(ZONE, WEST_M, NORTH_M, 1, SIDE_PX, SIDE_PX)
HILLSIDE_M = 300 + np.add.outer(np.arange(SIDE_PX) / 20, 5 * np.sin(np.arange(SIDE_PX) / 40))


def write_tied_raster(path, crs, pixels, error_m=0):
    columns, rows = np.array(pixels, float).T
    columns_m = WEST_M + columns + error_m * (np.arange(len(columns)) == 0)
    xs, ys = transform_points(UTM, crs, columns_m, NORTH_M - rows)
    points = list(map(GroundControlPoint, rows, columns, xs, ys))
    return write_raster(path, transform=None, crs=crs, gcps=points)


@pytest.mark.parametrize(
    ("name", "driver"),
    [
        ("a.jp2", "JP2OpenJPEG"),
        ("a.mbtiles", "MBTiles"),
        ("a.gpkg", "GPKG"),
        ("a.img", "HFA"),
        ("a.bil", "EHdr"),
        ("a.png", "PNG"),
    ],
)
def test_gdal_formats_are_found_in_a_directory(tmp_path, name, driver):
    (tmp_path / "in").mkdir()
    rasterio.shutil.copy(write_raster(tmp_path / "a.tif"), tmp_path / "in" / name, driver=driver)
    photo = write_photo(tmp_path / "in/photo.jpg", HOME)
    for sources in [tmp_path / "in"], list((tmp_path / "in").iterdir()):
        imagery = find_imagery(sources)
        assert_shows_scene(imagery.rasters)
        assert {*imagery.files} == {*(tmp_path / "in").iterdir()} - {photo}


@pytest.mark.parametrize(("image", "world"), [("a.JPG", "a.JGW"), ("a.tif", "a.tfw")])
def test_world_file_needs_a_projection_file(tmp_path, image, world):
    Image.fromarray(SCENE).save(tmp_path / image)
    (tmp_path / world).write_text(f"1\r\n0\r\n0\r\n-1\r\n{WEST_M + 0.5}\r\n{NORTH_M - 0.5}\r\n")
    with pytest.raises(InputError, match=r"no CRS\. Put a \.prj"):
        find_imagery([tmp_path / image])
    for definition in CRS(UTM).to_wkt("WKT1_ESRI"), f"{UTM}\n":
        (tmp_path / "a.prj").write_text(definition)
        assert_shows_scene(find_imagery([str(tmp_path)]).rasters)


@pytest.mark.parametrize("crs", [UTM, "EPSG:4326", "EPSG:31468"])
@pytest.mark.parametrize("ticks", [(0, 512), (10, 200, 500)])
def test_tie_points(tmp_path, crs, ticks):
    path = write_tied_raster(tmp_path / "a.tif", crs, [(x, y) for x in ticks for y in ticks])
    assert_shows_scene([Raster(path)])


def test_invalid_tie_points_are_refused(tmp_path):
    corners = [(0, 0), (512, 0), (0, 512), (512, 512)]
    with pytest.raises(InputError, match="tie points disagree by"):
        Raster(write_tied_raster(tmp_path / "a.tif", UTM, corners, error_m=60))
    with pytest.raises(InputError, match="collinear"):
        Raster(write_tied_raster(tmp_path / "b.tif", UTM, [(0, 0), (9, 9), (99, 99)]))


def test_palette_and_band_descriptions(tmp_path):
    quantized = Image.fromarray(SCENE).quantize(256)
    with rasterio.open(write_raster(tmp_path / "a.tif", np.asarray(quantized)), "r+") as file:
        file.write_colormap(1, dict(enumerate(np.reshape(quantized.getpalette(), (-1, 3)))))
    assert np.array_equal(
        Raster(tmp_path / "a.tif").read_rgb(FULL_GRID)[0], quantized.convert("RGB")
    )
    labels = {"descriptions": ("Blue", "Green", "Red")}
    path = write_raster(
        tmp_path / "b.tif", SCENE[..., ::-1], attributes=labels, photometric="MINISBLACK"
    )
    assert_shows_scene([Raster(path)])


@pytest.mark.parametrize("element", ["LatLonBox", "LatLonQuad"])
def test_rotated_ground_overlay(tmp_path, element):
    longitude, latitude = transform_points(UTM, "EPSG:4326", WEST_M + 256, NORTH_M - 256)
    half_deg = 0.002 / np.cos(np.radians(latitude)), 0.002
    transform = (
        Affine.translation(longitude, latitude)
        @ Affine.scale(*half_deg)
        @ Affine.rotation(30)
        @ Affine(1 / 256, 0, -1, 0, -1 / 256, 1)
    )
    corners = [transform @ pixel for pixel in ((0, 512), (512, 512), (512, 0), (0, 0))]
    position = {
        "LatLonQuad": f"<coordinates>{' '.join(f'{x},{y},0' for x, y in corners)}</coordinates>",
        "LatLonBox": f"<west>{longitude - half_deg[0]}</west><east>{longitude + half_deg[0]}</east>"
        f"<south>{latitude - 0.002}</south><north>{latitude + 0.002}</north>"
        "<rotation>30</rotation>",
    }[element]
    document = (
        "<kml><GroundOverlay><Icon><href>files/my%20map.png</href></Icon>"
        f"<{element}>{position}</{element}></GroundOverlay></kml>"
    )
    with zipfile.ZipFile(tmp_path / "a.kmz", "w") as archive:
        archive.writestr("doc.kml", document)
        archive.writestr("files/my map.png", encode_png(render_scene("EPSG:4326", transform, 512)))
        archive.extractall(tmp_path / "plain")
    for source in tmp_path / "a.kmz", tmp_path / "plain":
        assert_shows_scene(find_imagery([source]).rasters)
    (tmp_path / "a.kml").write_text(document)
    with pytest.raises(InputError, match="neither inside it nor beside it"):
        find_imagery([tmp_path / "a.kml"])


@pytest.mark.parametrize("layout", ["{z}/{x}/{y}.png", "{z}/{x}/{tms}.png", "{z}/{y}/{x}.png"])
def test_tile_directory_in_any_row_order(tmp_path, layout):
    paths = []
    for zoom in 16, 17:
        for x, y in list_tiles(zoom):
            paths.append(tmp_path / layout.format(z=zoom, x=x, y=y, tms=2**zoom - 1 - y))
            paths[-1].parent.mkdir(parents=True, exist_ok=True)
            paths[-1].write_bytes(encode_png(render_tile(zoom, x, y)))
    imagery = find_imagery([tmp_path])
    assert_shows_scene(imagery.rasters)
    assert {*imagery.files} == {*paths} and imagery.download() == []
    assert imagery.rasters[0].pixel_m == pytest.approx(0.81, abs=0.01)
    assert find_imagery([tmp_path], pixel_m=1.5).rasters[0].pixel_m == pytest.approx(1.62, abs=0.01)
    x, y = np.add(list_tiles(17)[0], 1)
    (tmp_path / layout.format(z=17, x=x, y=y, tms=2**17 - 1 - y)).unlink()
    imagery = find_imagery([tmp_path])
    assert "1 tiles are missing" in imagery.download()[0].reason
    assert not read_mosaic(imagery.rasters, INNER_GRID)[1].all()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("surface.tif", HILLSIDE_M.astype("f4")),
        ("surface.tif", (10 * HILLSIDE_M).astype("i2")),
        ("surface.tif", (100 * HILLSIDE_M).astype("u2")),
        ("site_dsm.tif", SCENE),
    ],
)
def test_elevation_is_never_imagery(tmp_path, name, values):
    elevation = write_raster(tmp_path / name, values)
    write_raster(tmp_path / "pan.tif", SCENE[..., 0].astype("u2") * 16)
    imagery = find_imagery([tmp_path])
    assert [raster.path.name for raster in imagery.rasters] == ["pan.tif"]
    assert "--dem" in imagery.skipped[0].reason and elevation in imagery.files
    assert find_imagery([tmp_path], dem=elevation).skipped == []
    with pytest.raises(InputError, match="is elevation"):
        find_imagery([elevation])


@pytest.mark.parametrize(
    ("value", "crs", "attributes"),
    [
        (np.int16(1200), UTM, {"scales": [0.1]}),
        (np.int16(400), UTM, {"scales": [0.05], "offsets": [100]}),
        (np.float32(393.7), UTM, {"units": ["US survey foot"]}),
        (np.float32(393.7), UTM, {"units": ["Feet"]}),
        (np.uint16(12_000), UTM, {"units": ["cm"]}),
        (np.int16(3937), f"{UTM}+6360", {"scales": [0.1]}),
    ],
)
def test_terrain_unit_scale_and_offset(tmp_path, value, crs, attributes):
    values = np.full((SIDE_PX, SIDE_PX), value)
    values[:16] = 65535 if values.dtype == np.uint16 else -9999
    terrain = open_terrain(write_raster(tmp_path / "a.tif", values, crs=crs, attributes=attributes))
    for pixel_m in 1, 8:
        heights_m = terrain.read_heights_m(terrain.make_grid(pixel_m))
        assert np.isnan(heights_m[0]).all() and np.isfinite(heights_m[-1]).all()
        assert np.nanmax(np.abs(heights_m - 120)) < 0.01


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"attributes": {"units": ["cubit"]}}, "'cubit' is unknown"),
        ({"crs": "EPSG:26849", "transform": Affine(3, 0, 2.9e6, 0, -3, 4.5e5)}, "feet or metres"),
        ({"pixels": SCENE}, "colour image"),
    ],
)
def test_ambiguous_terrain_is_refused(tmp_path, options, cause):
    path = write_raster(tmp_path / "a.tif", **{"pixels": HILLSIDE_M.astype("f4"), **options})
    with pytest.raises(InputError, match=rf"a\.tif: .*{cause}"):
        open_terrain(path)


@pytest.mark.parametrize("colour", [255, 0, (255, 0, 255)])
@pytest.mark.parametrize("compression", ["none", "jpeg"])
def test_collar_does_not_hide_another_sheet(tmp_path, colour, compression):
    for name, collar in ("1.tif", np.s_[:, 276:]), ("2.tif", np.s_[:, :236]):
        pixels = SCENE.copy()
        pixels[collar] = colour
        write_raster(tmp_path / name, pixels, compress=compression, jpeg_quality=90)
    assert_shows_scene(find_imagery([tmp_path]).rasters)


def test_white_roof_is_not_a_collar(tmp_path):
    pixels = SCENE.copy()
    pixels[:40], pixels[200:300, 200:300] = 255, 255
    actual, valid = Raster(write_raster(tmp_path / "a.tif", pixels)).read_rgb(FULL_GRID)
    assert not valid[:40].any() and valid[42:].all()
    assert np.array_equal(actual[42:], pixels[42:])


@pytest.mark.parametrize(
    ("dtype", "fill"), [("u2", 65535), ("u2", 4095), ("i2", -9999), ("f4", -1e30)]
)
def test_undeclared_fill_is_masked_and_does_not_affect_the_stretch(tmp_path, dtype, fill):
    pixels = SCENE.astype(dtype) * 4 + 300
    pixels[:20] = fill
    actual, valid = Raster(write_raster(tmp_path / "a.tif", pixels)).read_rgb(FULL_GRID)
    assert not valid[:20].any() and valid[22:].all()
    assert actual[valid].std() > SCENE.std()


def test_footprint_follows_a_diagonal_strip(tmp_path):
    rows, columns = np.ogrid[:1024, :4096]
    strip = (abs(4 * rows - columns) < 200).astype(np.uint8) * 100
    raster = Raster(write_raster(tmp_path / "a.tif", strip, nodata=0, compress="packbits"))
    footprint = raster.compute_footprint(ZONE)
    rows, columns = np.nonzero(strip[::7, ::7])
    assert shapely.contains_xy(
        footprint, WEST_M + 7 * columns + 0.5, NORTH_M - 7 * rows - 0.5
    ).all()
    assert footprint.area < 1.5 * np.count_nonzero(strip)


def test_super_overlay_gives_its_finest_level(tmp_path):
    longitude, latitude = transform_points(UTM, "EPSG:4326", WEST_M + 256, NORTH_M - 256)
    transform = Affine(1e-5, 0, longitude - 256e-5, 0, -1e-5, latitude + 256e-5)
    pixels = render_scene("EPSG:4326", transform, 512)[..., :3]
    path = write_raster(tmp_path / "a.tif", pixels, transform, "EPSG:4326")
    rasterio.shutil.copy(path, tmp_path / "a.kmz", driver="KMLSUPEROVERLAY", format="PNG")
    rasters = find_imagery([tmp_path / "a.kmz"]).rasters
    assert len(rasters) == 4
    assert_shows_scene(rasters)


def test_tiff_photo_is_not_imagery(tmp_path):
    assert find_imagery([write_photo(tmp_path / "a.tif", HOME)]).files == []
    with pytest.raises(InputError, match="no georeference"):
        find_imagery([write_photo(tmp_path / "b.tif")])


def test_area_selects_rasters(tmp_path):
    write_raster(tmp_path / "near.tif")
    far = write_raster(tmp_path / "far.tif", transform=TRANSFORM @ Affine.translation(5000, 0))
    area = shapely.Point(transform_points(UTM, "EPSG:4326", WEST_M + 256, NORTH_M - 256)).buffer(
        2e-3
    )
    (raster,) = find_imagery([tmp_path], area).rasters
    assert_shows_scene([raster])
    with pytest.raises(InputError, match=r"far\.tif: lies outside"):
        find_imagery([far], area)


def test_raster_is_picklable_and_thread_safe_and_its_fingerprint_follows_the_file(tmp_path):
    raster = Raster(write_raster(tmp_path / "a.tif", compress="deflate", tiled=True))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_shows_scene, [[raster], [pickle.loads(pickle.dumps(raster))]] * 4))
    assert Raster(tmp_path / "a.tif").fingerprint == raster.fingerprint
    assert Raster(write_raster(tmp_path / "a.tif")).fingerprint != raster.fingerprint


def test_worldwide_terrain_needs_no_area(tmp_path):
    latitudes = np.repeat(np.arange(89.95, -90, -0.1, dtype="f4")[:, None], 3600, axis=1)
    transform = Affine(0.1, 0, -180, 0, -0.1, 90)
    terrain = open_terrain(write_raster(tmp_path / "a.tif", latitudes, transform, "EPSG:4326"))
    _, latitude = transform_points(UTM, "EPSG:4326", WEST_M + 256, NORTH_M - 256)
    assert np.allclose(terrain.read_heights_m(INNER_GRID), latitude, atol=0.01)
    assert terrain.compute_footprint(ZONE).contains(shapely.box(*INNER_GRID.bounds))
