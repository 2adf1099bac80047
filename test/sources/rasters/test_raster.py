import math

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import utm
from rasterio.enums import ColorInterp
from rasterio.transform import Affine

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Zone
from agcosplace_ros.sources.rasters.discovery import find_imagery, open_terrain
from agcosplace_ros.sources.rasters.raster import Grid, Raster, read_mosaic

ZONE = Zone(32, True)
WEST_M, NORTH_M = 690_000.0, 5_230_000.0
IN_UTM = Affine(1, 0, WEST_M, 0, -1, NORTH_M)
GRID = Grid(ZONE, WEST_M, NORTH_M, 1, 64, 64)
RGB = np.random.default_rng(0).integers(1, 255, (3, 64, 64), np.uint8)
pytestmark = pytest.mark.filterwarnings(
    "ignore::rasterio.errors.NotGeoreferencedWarning", "ignore::PendingDeprecationWarning"
)


def write_geotiff(
    path, bands, crs="EPSG:32632", transform=IN_UTM, interpretations=None, mask=None, **options
):
    count, height, width = bands.shape
    shape = {"count": count, "height": height, "width": width, "dtype": bands.dtype}
    with rasterio.open(
        path, "w", "GTiff", crs=crs, transform=transform, **shape, **options
    ) as file:
        if interpretations:
            file.colorinterp = [ColorInterp[kind] for kind in interpretations.split()]
        file.write(bands)
        if mask is not None:
            file.write_mask(mask)
    return path


def read_bands(path, grid=GRID):
    pixels, valid = Raster(path).read_rgb(grid)
    return pixels.transpose(2, 0, 1), valid


def project_to_mercator(latitude, longitude):
    north = math.log(math.tan(math.pi / 4 + math.radians(latitude) / 2))
    return 6_378_137 * math.radians(longitude), 6_378_137 * north


def project_to_zone_31(latitude, longitude):
    return utm.from_latlon(latitude, longitude, 31)[:2]


@pytest.mark.parametrize(
    ("crs", "project", "step", "position"),
    [
        ("EPSG:4326", lambda lat, lon: (lon, lat), 1e-5, (47.2, 11.6)),
        ("EPSG:4326", lambda lat, lon: (lon, lat), 1e-5, (0.0002, -78.0001)),
        ("EPSG:4326", lambda lat, lon: (lon, lat), 1e-5, (-16.8, 179.9999)),
        ("EPSG:4326", lambda lat, lon: (lon + 360, lat), 1e-5, (-33.4, -70.6)),
        ("EPSG:3857", project_to_mercator, 1.5, (60.2, 24.9)),
        ("EPSG:3857", project_to_mercator, 1.0, (-33.4, -70.6)),
        ("EPSG:32631", project_to_zone_31, 1.0, (47.2, 6.3)),
    ],
)
@pytest.mark.parametrize("rotation_deg", [0, 25])
@pytest.mark.parametrize("pixel_m", [0.5, 3])
def test_reprojection_preserves_marker_position(
    tmp_path, crs, project, step, position, rotation_deg, pixel_m
):
    rows, columns = np.mgrid[:200, :200] + 0.5
    marker = 20 + 220 * np.exp(-((columns - 130) ** 2 + (rows - 60) ** 2) / 50)
    transform = (
        Affine.translation(*project(*position))
        * Affine.rotation(rotation_deg)
        * Affine.scale(step, -step)
        * Affine.translation(-130, -60)
    )
    raster = Raster(
        write_geotiff(tmp_path / "a.tif", marker[None].astype(np.uint8), crs, transform)
    )
    grid = raster.make_grid(pixel_m)
    weights = np.maximum(raster.read_rgb(grid)[0][..., 0] - 20.0, 0)
    row, column = (np.average(axis, weights=weights) + 0.5 for axis in np.indices(weights.shape))
    actual = grid.west_m + column * pixel_m, grid.north_m - row * pixel_m
    expected = utm.from_latlon(*position, grid.zone.number, force_northern=grid.zone.northern)
    assert math.dist(actual, expected[:2]) < 0.15
    assert max(grid.width_px, grid.height_px) * pixel_m < 320


def test_web_mercator_pixels_are_measured_in_true_metres(tmp_path):
    x, y = project_to_mercator(60, 25)
    raster = Raster(write_geotiff(tmp_path / "a.tif", RGB, "EPSG:3857", Affine(1, 0, x, 0, -1, y)))
    assert raster.pixel_m == pytest.approx(0.5, rel=0.01)


@pytest.mark.parametrize(
    ("bands", "interpretations", "expected"),
    [
        (RGB, None, RGB),
        (RGB[:1], None, RGB[[0, 0, 0]]),
        (RGB[::-1], "blue green red", RGB),
        (np.vstack([RGB, RGB[:1]]), "red green blue undefined", RGB),
        (np.vstack([RGB, RGB[:1]]), "red green blue alpha", RGB),
    ],
)
def test_bands(tmp_path, bands, interpretations, expected):
    pixels, valid = read_bands(
        write_geotiff(tmp_path / "a.tif", bands, interpretations=interpretations)
    )
    assert valid.all()
    assert np.array_equal(pixels, expected)


def test_infrared_labelled_as_alpha_does_not_weight_the_colours(tmp_path):
    coarse = Grid(ZONE, WEST_M, NORTH_M, 4, 16, 16)
    plain, _ = read_bands(write_geotiff(tmp_path / "a.tif", RGB), coarse)
    four = write_geotiff(
        tmp_path / "b.tif", np.vstack([RGB, RGB[:1]]), interpretations="red green blue alpha"
    )
    assert np.array_equal(read_bands(four, coarse)[0], plain)


@pytest.mark.parametrize(
    "mask_type", ["mask", "nodata", "alpha", "grey alpha", "nan", "16 bit alpha"]
)
@pytest.mark.parametrize("pixel_m", [1, 4])
def test_missing_data_is_masked(tmp_path, mask_type, pixel_m):
    present = np.broadcast_to(np.arange(64) >= 24, (64, 64))
    alpha = present[None].astype(np.uint8) * 255
    bands, options = {
        "mask": (RGB, {"mask": present}),
        "nodata": (RGB * present, {"nodata": 0}),
        "alpha": (np.vstack([RGB, alpha]), {"interpretations": "red green blue alpha"}),
        "grey alpha": (np.vstack([RGB[:1], alpha]), {"interpretations": "gray alpha"}),
        "nan": (np.where(present, RGB, np.nan).astype(np.float32), {}),
        "16 bit alpha": (
            np.vstack([RGB, alpha]) * np.uint16(257),
            {"interpretations": "red green blue alpha"},
        ),
    }[mask_type]
    grid = Grid(ZONE, WEST_M, NORTH_M, pixel_m, 64 // pixel_m, 64 // pixel_m)
    pixels, valid = read_bands(write_geotiff(tmp_path / "a.tif", bands, **options), grid)
    assert np.array_equal(valid, present[::pixel_m, ::pixel_m])
    assert not pixels[:, ~valid].any()


def test_pixel_with_one_nodata_band_is_valid(tmp_path):
    shadow = RGB * np.array([0, 1, 1], np.uint8)[:, None, None]
    assert read_bands(write_geotiff(tmp_path / "a.tif", shadow, nodata=0))[1].all()


def test_16_bits_are_stretched_alike_in_every_window(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", RGB.astype(np.uint16) * 8 + 300)
    whole, _ = read_bands(path)
    assert np.abs(whole.astype(int) - RGB).max() <= 3
    assert np.array_equal(
        read_bands(path, Grid(ZONE, WEST_M, NORTH_M, 1, 4, 4))[0], whole[:, :4, :4]
    )


def test_terrain_heights(tmp_path):
    heights = np.tile(500 + np.arange(64, dtype=np.float32), (1, 64, 1))
    heights[:, :8] = -9999
    actual = open_terrain(
        write_geotiff(tmp_path / "dem.tif", heights, nodata=-9999)
    ).read_heights_m(GRID)
    assert np.isnan(actual[:8]).all()
    assert np.allclose(actual[8:], heights[0, 8:], atol=0.01)


def test_tiles_join_without_a_seam_and_nothing_lies_beyond_them(tmp_path):
    write_geotiff(tmp_path / "a.tif", RGB[..., :32])
    write_geotiff(tmp_path / "b.TIFF", RGB[..., 32:], transform=IN_UTM * Affine.translation(32, 0))
    rasters = find_imagery([tmp_path]).rasters
    pixels, valid = read_mosaic(rasters, Grid(ZONE, WEST_M, NORTH_M, 1, 80, 64))
    assert np.array_equal(pixels[:, :64].transpose(2, 0, 1), RGB)
    assert valid[:, :64].all()
    assert not valid[:, 64:].any()
    assert not rasters[0].read_rgb(Grid(ZONE, WEST_M + 999, NORTH_M, 1, 8, 8))[1].any()


def test_vrt_replaces_its_member_tiles(tmp_path):
    tile = write_geotiff(tmp_path / "a.tif", RGB)
    rasterio.shutil.copy(tile, tmp_path / "all.vrt", driver="VRT")
    assert [raster.path for raster in find_imagery([tmp_path]).rasters] == [tmp_path / "all.vrt"]
    assert np.array_equal(read_bands(tmp_path / "all.vrt")[0], RGB)
    tile.rename(tmp_path / "moved")
    (tmp_path / "all.vrt").rename(tmp_path / "orphan.vrt")
    with pytest.raises(InputError, match=r"orphan\.vrt.*a\.tif"):
        read_bands(tmp_path / "orphan.vrt")


@pytest.mark.parametrize(
    ("crs", "transform", "cause"),
    [
        (None, None, "no georeference"),
        (None, IN_UTM, "no CRS"),
        ("EPSG:32632", None, "no georeference"),
        ("EPSG:4326", IN_UTM, "impossible"),
        ("EPSG:32632", Affine(1e-5, 0, 11.6, 0, -1e-5, 47.2), "impossible"),
        ("EPSG:32632", Affine(1, 0, 5_230_000, 0, -1, 690_000), "impossible"),
        ("EPSG:32632", Affine(1, 0, 9e7, 0, -1, 9e7), "impossible"),
        ("EPSG:3857", Affine(1, 0, 9e7, 0, -1, 1e6), "impossible"),
        ("EPSG:4326", Affine(1e-5, 0, 11, 0, -1e-5, 88), "latitudes"),
        ('LOCAL_CS["site",UNIT["metre",1]]', IN_UTM, "CRS"),
    ],
)
def test_invalid_georeference_error_names_the_cause(tmp_path, crs, transform, cause):
    with pytest.raises(InputError, match=rf"a\.tif: .*{cause}"):
        Raster(write_geotiff(tmp_path / "a.tif", RGB, crs, transform))


@pytest.mark.parametrize(("dtype", "rows"), [(np.uint8, 64), (np.uint16, 64), (np.uint16, 4)])
def test_truncated_file_error_names_the_file(tmp_path, dtype, rows):
    data = write_geotiff(tmp_path / "a.tif", RGB.astype(dtype)).read_bytes()
    for size in (0, len(data) * 3 // 4):
        (tmp_path / f"{size}.tif").write_bytes(data[:size])
        with pytest.raises(InputError, match=rf"{size}\.tif: "):
            read_bands(tmp_path / f"{size}.tif", Grid(ZONE, WEST_M, NORTH_M, 1, 64, rows))


def test_a_real_tile_whose_fourth_band_is_infrared(shared_data):
    path = shared_data / "formats/geotiff/eureka_2020_1.tif"
    raster = Raster(path)
    pixels, valid = raster.read_rgb(raster.make_grid(0.6))
    with rasterio.open(path) as file:
        assert np.allclose(pixels[valid].mean(axis=0), file.read([1, 2, 3]).mean((1, 2)), atol=1)
    assert valid.mean() > 0.99
    assert raster.pixel_m == pytest.approx(0.6, rel=0.01)
