"""A stored map: valid, damaged, or not self-contained.

`format_1/` was written by release 0.1.0 from generated ground, with a miniature model. Later
releases must open it, so never regenerate it.
"""

import json
import math
import random
import re
import shutil
import sqlite3
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import faiss
import numpy as np
import onnx
import pytest
from ground_support import FORMAT_1, Truth, assert_fix_accurate, crop_raster

from agcosplace_ros.cli.main import main
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.mapping.build import add_to_map
from agcosplace_ros.mapping.options import BuildOptions
from agcosplace_ros.maps.manifest import Manifest, compute_file_checksum, write_manifest_content
from agcosplace_ros.maps.storage.blocks import BlockStore, serialize_block
from agcosplace_ros.maps.store import Map
from agcosplace_ros.sources.photos.reader import read_frame

FILES = sorted(path.name for path in (FORMAT_1 / "map").iterdir())
TRUTHS = json.loads((FORMAT_1 / "truth.json").read_text())
# This map's miniature model exists only as ONNX.
ONNX = Settings(engine="onnx")


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FORMAT_1 / "map", tmp_path / "map")


@pytest.fixture
def sharded_directory(directory, landscape, tmp_path):
    """The same map as format 2, with more imagery 20 km away."""
    centre = (TRUTHS["over_tiles.jpg"][0] + 0.18, TRUTHS["over_tiles.jpg"][1])
    raster = crop_raster(landscape, tmp_path / "far.tif", 110, (-150, -150), centre)
    add_to_map(directory, raster, BuildOptions(settings=ONNX))
    return directory


def locate_frames(directory):
    localizer = Localizer.open(directory, ONNX)
    fixes = [localizer.process(read_frame(FORMAT_1 / name)).fix for name in TRUTHS]
    return [fix and (fix.latitude, fix.longitude, fix.sigma_m) for fix in fixes]


@pytest.fixture(scope="module")
def expected_positions():
    return locate_frames(FORMAT_1 / "map")


def rewrite_checksums(directory, **changes):
    """Recompute the checksums, as another program that writes maps would."""
    manifest = Manifest.read(directory)
    checksums = {name: compute_file_checksum(directory / name) for name in manifest.checksums}
    replace(manifest, **{"checksums": checksums, **changes}).write(directory)


@pytest.mark.parametrize("name", TRUTHS)
def test_a_format_1_map_opens_checks_and_localizes(name):
    localizer, truth = Localizer.open(FORMAT_1 / "map", ONNX), Truth(*TRUTHS[name])
    localizer.map.verify_checksums()
    result = localizer.process(read_frame(FORMAT_1 / name))
    assert_fix_accurate(result, truth, tolerance_m=8)
    assert ("tile" in localizer.map.get_view_name(result.match.view)) == ("tiles" in name)
    assert localizer.map.contains(truth.latitude, truth.longitude)
    for outside in (truth.latitude + 0.01, truth.longitude), (89.0, 0.0), (np.nan, np.nan):
        assert not localizer.map.contains(*outside)


def test_adding_to_a_format_1_map_keeps_all_of_it(sharded_directory, expected_positions):
    old, new = Map(FORMAT_1 / "map"), Map(sharded_directory)
    new.verify_checksums()
    assert new.manifest.format_version == 2 and len(new.manifest.shards) > 1
    assert new.origin_utm_m == old.origin_utm_m
    names = [new.get_view_name(view) for view in range(len(new))]
    for view in range(len(old)):
        same = names.index(old.get_view_name(view))
        assert np.array_equal(new.read_view_image(same), old.read_view_image(view))
        descriptors = old.index.read_view_descriptors([view])
        assert new.index.read_view_descriptors([same]) == pytest.approx(descriptors, abs=0.005)
        if view in old.ortho:
            centre_m = old.views.footprint_centre_m[view]
            windows = [site.ortho.read_features_around(0, centre_m, 16)[0] for site in (old, new)]
            assert np.array_equal(*windows)
    assert locate_frames(sharded_directory)[0] == pytest.approx(expected_positions[0], abs=1e-5)


def test_a_damaged_shard_is_found_and_never_moves_a_fix(sharded_directory):
    expected = locate_frames(sharded_directory)
    path = min(sharded_directory.glob("shard*"))
    for data in generate_corruptions(path.read_bytes(), random.Random(0), 4):
        path.write_bytes(data)
        with suppress(InputError):
            assert locate_frames(sharded_directory) == expected
        with pytest.raises(InputError, match=path.name):
            Map(sharded_directory).verify_checksums()


def test_a_shard_that_is_missing_or_from_another_version_is_refused_at_once(sharded_directory):
    first, second, *_ = sorted(sharded_directory.glob("shard*"))
    for change in partial(shutil.copy, second, first), first.unlink:
        change()
        with pytest.raises(InputError, match=first.name):
            Map(sharded_directory)


def test_an_open_map_outlives_its_files(sharded_directory):
    site = Map(sharded_directory)
    shutil.rmtree(sharded_directory)
    assert all(site.read_view_image(view).std() > 1 for view in range(len(site)))


def test_reading_a_map_writes_nothing_and_its_path_may_be_odd(tmp_path, expected_positions):
    directory = shutil.copytree(FORMAT_1 / "map", tmp_path / "carte d'été ?#%20")
    (tmp_path / "link").symlink_to(directory)
    assert locate_frames(tmp_path / "link") == expected_positions
    assert sorted(path.name for path in directory.iterdir()) == FILES


def test_a_missing_map_says_how_to_make_one(tmp_path):
    for path in tmp_path, tmp_path / "nothing", FORMAT_1 / "truth.json":
        with pytest.raises(InputError, match="map build"):
            Map(path)


def test_a_newer_map_says_to_upgrade(directory):
    (directory / "map.json").write_text('{"format_version": 99, "new": true}')
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        Map(directory)


@pytest.mark.parametrize("version", ["directory", "sharded_directory"])
def test_a_value_of_the_wrong_type_is_one_line_though_the_checksum_is_valid(version, request):
    directory = request.getfixturevalue(version)
    content = json.loads((directory / "map.json").read_text())
    del content["checksum"]
    for key, original in content.items():
        for value in "text", 1e99, math.nan, [[None]], {"a": "b"}, True, None:
            is_optional = key.endswith(("_file", "sha256")) or key == "terrain_pixel_m"
            is_text = isinstance(value, str) and (is_optional or key == "model_name")
            if value is original or is_text or (value is None and is_optional):
                continue
            write_manifest_content(directory, content | {key: value})
            with pytest.raises(InputError, match=re.escape(str(directory))):
                Map(directory)


@pytest.mark.parametrize("name", FILES)
def test_a_missing_file_is_named(directory, name):
    (directory / name).unlink()
    with pytest.raises(InputError, match=name):
        Localizer.open(directory, ONNX)


def generate_corruptions(data, rng, count):
    yield b""
    yield data[:-1]
    for offset in rng.sample(range(len(data)), count):
        yield data[:offset] + bytes([data[offset] ^ 1 << rng.randrange(8)]) + data[offset + 1 :]
        yield data[:offset] + data[offset + 1 :]


@pytest.mark.parametrize("name", FILES)
def test_a_changed_or_lost_byte_is_found_and_never_moves_a_fix(
    directory, name, expected_positions, capsys
):
    original = (directory / name).read_bytes()
    for data in generate_corruptions(original, random.Random(name), 2):
        (directory / name).write_bytes(data)
        with suppress(InputError):
            assert locate_frames(directory) == expected_positions
        # JSON's layout is no part of its content.
        if name != "map.json" or data.translate(None, b" \n") != original.translate(None, b" \n"):
            assert main(["map", "info", str(directory)]) == 1
            (line,) = capsys.readouterr().err.splitlines()
            assert str(directory) in line


@pytest.mark.parametrize("letter", [b"a", b"x"])
def test_a_block_whose_name_is_damaged_is_not_taken_for_absent_ground(directory, letter):
    path = directory / "blocks.sqlite"
    original, blocks = path.read_bytes(), BlockStore(FORMAT_1 / "map" / path.name)
    assert blocks.get("ground/0/0/0") is None
    names = list(re.finditer(rb"(ground|features)/0/\d{4}/-\d{5}", original))
    assert names
    for name in names:
        path.write_bytes(original[: name.start()] + letter + original[name.start() + 1 :])
        with suppress(InputError):
            assert serialize_block(BlockStore(path).get(name[0].decode()) or {}) == serialize_block(
                blocks[name[0].decode()]
            )


def test_one_block_cannot_replace_another(directory):
    with closing(sqlite3.connect(directory / "blocks.sqlite")) as database, database:
        database.execute(
            "UPDATE blocks SET (crc, data) = (SELECT crc, data FROM blocks WHERE key = 'anchors/1')"
            " WHERE key = 'anchors/0'"
        )
    with pytest.raises(InputError, match="damaged"):
        Map(directory).photos.read_features(0)


@pytest.mark.parametrize("name", FILES)
def test_a_link_out_of_the_map_is_not_followed(directory, name):
    (directory / name).symlink_to((directory / name).rename(directory.parent / name))
    with pytest.raises(InputError, match=name):
        Localizer.open(directory, ONNX)


@pytest.mark.parametrize("relative", [True, False])
def test_the_manifest_cannot_name_a_file_outside(directory, relative):
    outside = shutil.copy(directory / "aerial.safetensors", directory.parent)
    name = "../aerial.safetensors" if relative else str(outside)
    checksums = Manifest.read(directory).checksums
    rewrite_checksums(
        directory, descriptor_file=name, checksums=checksums | {name: checksums[FILES[2]]}
    )
    for use in lambda: Map(directory).verify_checksums(), lambda: Localizer.open(directory, ONNX):
        with pytest.raises(InputError, match="damaged"):
            use()


@pytest.mark.parametrize("location", ["weights.bin", "../weights.bin", "{}/weights.bin"])
def test_a_graph_with_external_data_is_refused(directory, monkeypatch, location):
    monkeypatch.chdir(directory.parent)
    path = directory / "aerial-descriptor.onnx"
    model = onnx.load(path)
    (tensor,) = model.graph.initializer
    for parent in directory, directory.parent:
        (parent / "weights.bin").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, location.format(directory.parent))
    tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    rewrite_checksums(directory)
    with pytest.raises(InputError, match="self-contained"):
        Localizer.open(directory, ONNX)


def test_an_index_with_its_lists_in_another_file_is_refused(directory):
    vectors = np.random.default_rng(0).random((80, 32), np.float32)
    index = faiss.index_factory(32, "IVF2,Flat")
    index.train(vectors)
    lists = faiss.OnDiskInvertedLists(2, index.code_size, str(directory.parent / "lists"))
    index.replace_invlists(lists)
    index.add(vectors)
    faiss.write_index(index, str(directory / "index.faiss"))
    rewrite_checksums(directory)
    with pytest.raises(InputError, match=r"index\.faiss"):
        Map(directory)


@pytest.mark.parametrize("name", [name for name in FILES if name != "map.json"])
def test_a_file_of_another_kind_is_refused_though_its_checksum_is_valid(directory, name):
    (directory / name).write_bytes(b"something else entirely")
    rewrite_checksums(directory)
    with pytest.raises(InputError, match=name):
        locate_frames(directory)
