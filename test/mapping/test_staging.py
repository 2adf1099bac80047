"""An interrupted build leaves the earlier map intact, and its own work to be resumed."""

import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
from ground_support import FORMAT_1, HEIGHT_M, read_directory_contents

from agcosplace_ros.cli.main import main
from agcosplace_ros.core import files
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.mapping import build, staging
from agcosplace_ros.mapping.ortho import imagery, tiles
from agcosplace_ros.mapping.photos import registration, submaps
from agcosplace_ros.maps.store import Map
from agcosplace_ros.maps.views import RegistrationMethod

EARLIER_CONTENTS = read_directory_contents(FORMAT_1 / "map")
KILL_AFTER_SCRIPT = """
import os, pkgutil, sys
owner, name = pkgutil.resolve_name("agcosplace_ros." + sys.argv[1]), sys.argv[2]
step = getattr(owner, name)
setattr(owner, name, lambda *args: (step(*args), os.kill(os.getpid(), 9)))
sys.exit(pkgutil.resolve_name("agcosplace_ros.cli.main:main")(sys.argv[3:]))
"""


@pytest.fixture
def output(tmp_path):
    return shutil.copytree(FORMAT_1 / "map", tmp_path / "maps" / "map")


@pytest.fixture
def command(small_raster, output, quick_options):
    flags = ["--heights", HEIGHT_M, HEIGHT_M, "--engine", "onnx", "--overwrite"]
    return list(map(str, ["map", "build", small_raster, "-o", output, *flags]))


def fail_if_called(*_):
    pytest.fail("saved work was computed again")


def interrupt(*_):
    raise KeyboardInterrupt


@contextmanager
def limit_file_size(byte_count):
    """A write past the limit fails as it does on a full disk."""
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


def test_a_killed_addition_leaves_the_earlier_map_and_resumes(
    small_raster, output, tmp_path, monkeypatch
):
    uninterrupted = shutil.copytree(output, tmp_path / "uninterrupted")
    arguments = [str(small_raster), "--engine", "onnx"]
    assert main(["map", "add", str(uninterrupted), *arguments]) == 0
    command = ["map", "add", str(output), *arguments]
    script = [sys.executable, "-c", KILL_AFTER_SCRIPT, "mapping.assembly", "write_shard", *command]
    assert subprocess.run(script, capture_output=True, timeout=300).returncode == -signal.SIGKILL
    assert read_directory_contents(output) == EARLIER_CONTENTS
    monkeypatch.setattr(imagery, "read_mosaic", fail_if_called)
    assert main(command) == 0
    assert list(output.parent.iterdir()) == [output]
    assert read_directory_contents(output) == read_directory_contents(uninterrupted)


def test_an_interrupted_build_keeps_its_reconstruction(
    survey, quick_options, tmp_path, monkeypatch
):
    photos = sorted(survey.iterdir())[5:9]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(registration.SurveyRegistration, "_add_submap", interrupt)
        build.build_map(photos, tmp_path / "map", quick_options)
    monkeypatch.setattr(submaps, "reconstruct_valid_submaps", fail_if_called)
    build.build_map(photos, tmp_path / "map", quick_options)
    assert RegistrationMethod.RECONSTRUCTED in Map(tmp_path / "map").views.registration


@pytest.mark.parametrize("mistake", ["--model absent.safetensors", "--raster-sigma-m 35", "disk"])
def test_a_mistake_or_a_full_disk_loses_no_work(mistake, command, output, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(build, "write_map", interrupt)
        assert main(command) == 130
    monkeypatch.setattr(tiles, "compute_tiles", fail_if_called)
    if mistake == "disk":
        with limit_file_size(10_000):
            assert main(command) == 1
        assert "space" in capsys.readouterr().err.splitlines()[-1]
    else:
        assert main([*command, *mistake.split()]) == 1
    assert read_directory_contents(output) == EARLIER_CONTENTS
    assert main([*command, "--threads", "1"]) == 0
    assert list(output.parent.iterdir()) == [output]


def test_a_disk_that_fills_up_is_named_and_the_build_resumes(
    landscape, quick_options, output, tmp_path
):
    options = replace(quick_options, overwrite=True)
    with limit_file_size(200_000), pytest.raises(InputError, match="disk is probably full"):
        build.build_map(landscape, output, options)
    assert read_directory_contents(output) == EARLIER_CONTENTS
    for path in output, tmp_path / "uninterrupted":
        build.build_map(landscape, path, options)
    assert read_directory_contents(output) == read_directory_contents(tmp_path / "uninterrupted")


def test_a_build_that_cannot_fit_is_refused_at_once(command, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr(imagery, "read_mosaic", fail_if_called)
    assert main(command) == 1
    assert "Free some space" in capsys.readouterr().err


def test_work_on_other_inputs_is_not_resumed(tmp_path):
    with pytest.raises(KeyboardInterrupt), staging.stage_map(tmp_path / "map", "a", False) as work:
        (work / staging.WORK_FILE).touch()
        raise KeyboardInterrupt
    with staging.stage_map(tmp_path / "map", "b", False) as work:
        assert not (work / staging.WORK_FILE).exists()
    assert list(tmp_path.iterdir()) == [tmp_path / "map"]


def test_a_second_build_of_one_map_is_refused(command, output, capsys):
    with staging.stage_map(output, "first", True) as work:
        (work / "map" / "map.json").write_text("first")
        assert main(command) == 1
    assert "another build" in capsys.readouterr().err
    assert read_directory_contents(output) == {"map.json": b"first"}


def test_a_map_is_replaced_only_when_asked(command, output, capsys):
    assert main(command[:-1]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert read_directory_contents(output) == EARLIER_CONTENTS


def test_a_map_is_not_rebuilt_from_itself(command, output, capsys):
    for arguments, cause in (
        ([*command[:2], str(output), *command[2:]], "map add"),
        ([*command, "--model", str(output / "aerial.safetensors")], "overwrite the input"),
    ):
        assert main(arguments) == 1
        assert cause in capsys.readouterr().err
    assert read_directory_contents(output) == EARLIER_CONTENTS


def test_a_map_that_appears_during_the_build_is_not_replaced(tmp_path):
    with (
        pytest.raises(InputError, match="overwrite"),
        staging.stage_map(tmp_path / "map", "a", False),
    ):
        shutil.copytree(FORMAT_1 / "map", tmp_path / "map")
    assert read_directory_contents(tmp_path / "map") == EARLIER_CONTENTS


@pytest.mark.parametrize(
    ("name", "beside_a_map"), [("notes.txt", True), ("model.safetensors", False)]
)
def test_the_users_own_files_are_never_replaced(name, beside_a_map, command, output, capsys):
    if not beside_a_map:
        shutil.rmtree(output)
        output.mkdir()
    (output / name).write_text("mine")
    assert main(command) == 1
    assert name in capsys.readouterr().err
    assert (output / name).read_text() == "mine"


def test_a_drive_that_cannot_exchange_directories_still_gets_the_new_map(output, monkeypatch):
    monkeypatch.setattr(files, "RENAME_EXCHANGE", -1)
    with staging.stage_map(output, "a", True) as work:
        (work / "map" / "map.json").write_text("new")
    assert read_directory_contents(output) == {"map.json": b"new"}
    assert list(output.parent.iterdir()) == [output]
