"""Fixtures for every test. They are built once for each run, so copy one before changing it."""

import fcntl
import os
import pickle
import shutil
import tempfile
from functools import partial
from pathlib import Path

import pytest

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def pytest_configure(config):
    """Keep DDS on this machine, apart from other runs, and out of the user's ROS home."""
    home = tempfile.TemporaryDirectory(prefix="agcosplace-ros-home-")
    config.add_cleanup(home.cleanup)
    os.environ.update(
        ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST",
        ROS_LOCALHOST_ONLY="1",  # Humble's name for the same
        ROS_DOMAIN_ID=str(20 + os.getpid() % 80),
        ROS_HOME=home.name,
    )


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the real imagery in ../shared/data")
    return SHARED_DATA


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Return `build(directory)`, computed by the first pytest-xdist worker that needs `name`.

    AGCOSPLACE_TEST_CACHE names a directory that keeps the results between runs.
    """
    base = tmp_path_factory.getbasetemp()
    run_directory = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    root = Path(os.environ.get("AGCOSPLACE_TEST_CACHE") or run_directory / "shared")
    root.mkdir(exist_ok=True)

    def load_or_build(name, build):
        directory, result_path = root / name, root / name / "result.pickle"
        with (root / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not result_path.exists():
                shutil.rmtree(directory, ignore_errors=True)
                (directory / name).mkdir(parents=True)
                result_path.write_bytes(pickle.dumps(build(directory / name)))
        return pickle.loads(result_path.read_bytes())

    return load_or_build


@pytest.fixture(scope="session")
def landscape(build_once):
    """The path of a generated GeoTIFF, 500 m square."""
    from agcosplace_ros.simulate.landscape import write_landscape

    return build_once("landscape", lambda directory: write_landscape(directory / "landscape.tif"))


@pytest.fixture(scope="session")
def written_survey(landscape, build_once):
    """The true poses, the lens and the bounds of `survey`."""
    from agcosplace_ros.simulate.survey import write_survey

    return build_once("survey", partial(write_survey, landscape))


@pytest.fixture(scope="session")
def survey(written_survey):
    """A directory of 20 geotagged photos of the middle of `landscape`."""
    return next(iter(written_survey.truth)).parent


@pytest.fixture(scope="session")
def survey_map(survey, build_once):
    return build_once("survey_map", partial(_build_map, survey))


@pytest.fixture(scope="session")
def raster_map(landscape, build_once):
    return build_once("raster_map", partial(_build_map, landscape))


@pytest.fixture(scope="session")
def scene(landscape):
    from ground_support import Scene

    return Scene(landscape)


@pytest.fixture(scope="session")
def on_photos(survey_map):
    from agcosplace_ros.localize.localizer import Localizer

    return Localizer.open(survey_map)


@pytest.fixture(scope="session")
def on_tiles(raster_map):
    from agcosplace_ros.localize.localizer import Localizer

    return Localizer.open(raster_map)


@pytest.fixture(params=["on_photos", "on_tiles"])
def localizer(request):
    return request.getfixturevalue(request.param)


def _build_map(source, directory):
    from agcosplace_ros.mapping.build import build_map

    path = directory / "map"
    build_map([source], path)
    return path
