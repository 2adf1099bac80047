import pytest
from ground_support import FORMAT_1, HEIGHT_M, crop_raster

from agcosplace_ros.core.settings import Settings
from agcosplace_ros.mapping import models
from agcosplace_ros.mapping.options import BuildOptions


@pytest.fixture
def quick_options(monkeypatch):
    """Options for tests of what a build stores. They use the format 1 map's miniature model."""
    weights = FORMAT_1 / "map" / "aerial.safetensors"
    monkeypatch.setattr(models, "get_shipped_weights_path", lambda: weights)
    return BuildOptions(heights_m=(HEIGHT_M, HEIGHT_M), settings=Settings(engine="onnx"))


@pytest.fixture(scope="session")
def small_raster(landscape, tmp_path_factory):
    return crop_raster(landscape, tmp_path_factory.mktemp("small") / "small.tif", 140)
