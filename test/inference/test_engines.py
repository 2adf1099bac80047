import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from ground_support import assert_fix_accurate, build_small_map, crop_raster

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.images import resize_image
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.inference import engines, torch_engine
from agcosplace_ros.inference.shipped import get_shipped_weights_path
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.network import torchscript
from agcosplace_ros.network.model import InferenceModule
from agcosplace_ros.network.weights import load_model

EXAMPLE_IMAGES = torch.zeros(1, 3, 512, 512)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(scope="module")
def batches(scene):
    """Batches of alternating shapes, as in flight."""
    images = [scene.render_frame((40 * step, -30 * step))[0].image for step in range(-2, 3)]
    sizes = (208, 160), (176, 176), (208, 160)
    parts = images[:2], images[2:3], images[3:]
    return [
        np.stack([resize_image(image, *size) for image in part])
        for part, size in zip(parts, sizes, strict=True)
    ]


@pytest.mark.parametrize("part", ["descriptor", "matcher"])
@pytest.mark.parametrize(
    ("name", "min_cosine"),
    [
        ("onnx int8", 0.97),
        ("numpy fp32", 0.9999),
        ("torchscript cpu fp32", 0.9999),
        ("torch cpu fp32", 0.9999),
        pytest.param("torchscript cuda fp16", 0.995, marks=needs_cuda),
        pytest.param("torch cuda fp16", 0.995, marks=needs_cuda),
    ],
)
def test_each_engine_agrees_with_the_torch_model(name, min_cosine, part, batches, monkeypatch):
    if "cpu" in name:
        monkeypatch.setattr(torch_engine, "get_device", lambda: "cpu")
    if name.startswith("torch "):
        monkeypatch.setattr(torchscript, "is_torchscript_available", lambda: False)
    weights = get_shipped_weights_path()
    if "numpy" in name:
        monkeypatch.setattr(engines, "can_start_onnx_runtime", lambda: False)
        monkeypatch.setattr(engines, "should_use_torch", lambda _: False)
    settings = Settings(engine={"onnx int8": "onnx", "numpy fp32": "auto"}.get(name, "torchscript"))
    engine = engines.open_engine(weights.with_name, weights.name, part, settings)
    assert engine.name == name
    model = InferenceModule(load_model(weights), part)
    # All are run before any is checked, to detect a reused output buffer.
    for batch, outputs in zip(batches, list(map(engine, batches)), strict=True):
        with torch.no_grad():
            expected = model(torch.from_numpy(batch))
        for actual, reference in zip(
            outputs, expected if part == "matcher" else [expected], strict=True
        ):
            assert (actual.shape, actual.dtype) == (reference.shape, np.float32)
            assert np.linalg.norm(actual, axis=-1) == pytest.approx(1, abs=0.01)
            assert (actual * reference.numpy()).sum(axis=-1).mean() > min_cosine


@pytest.mark.parametrize(
    ("build_engine", "flight_engine"), [("onnx", "torchscript"), ("torchscript", "onnx")]
)
def test_a_map_built_on_one_engine_works_on_the_other(
    build_engine, flight_engine, landscape, scene, tmp_path
):
    raster = crop_raster(landscape, tmp_path / "small.tif", 150)
    site = build_small_map([raster], tmp_path / "map", settings=Settings(engine=build_engine)).map
    localizer = Localizer(site, Settings(engine=flight_engine))
    assert localizer.engine_name.startswith(flight_engine)
    frame, truth = scene.render_frame((5, -5), heading_deg=160)
    assert_fix_accurate(localizer.process(frame), truth)


def test_auto_selects_torchscript_only_with_a_gpu(on_tiles):
    expected = "torchscript cuda" if torch.cuda.is_available() else "onnx"
    assert on_tiles.engine_name.startswith(expected)


OFFLINE_CORES_PROGRAM = """
import pathlib, sys
from agcosplace_ros import Localizer, Settings
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.inference import onnx_engine
from agcosplace_ros.sources.photos.reader import read_frame
onnx_engine.CPU_DIRECTORY = pathlib.Path(sys.argv[1])
localizer = Localizer.open(sys.argv[2])
print(localizer.engine_name, localizer.process(read_frame(sys.argv[3])).fix is not None)
try:
    Localizer.open(sys.argv[2], Settings(engine="onnx"))
except InputError as error:
    print(error)
"""


def test_frames_are_located_where_onnx_runtime_aborts(raster_map, written_survey, tmp_path):
    """The state of a Jetson in a low-power mode, with no GPU build of torch."""
    (tmp_path / "onnxruntime.py").write_text("import os; os.abort()")
    (tmp_path / "present").write_text("0-5")
    (tmp_path / "online").write_text("0-3")
    environment = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    arguments = tmp_path, raster_map, list(written_survey.truth)[7]
    output = subprocess.check_output(
        [sys.executable, "-c", OFFLINE_CORES_PROGRAM, *arguments],
        env=os.environ | environment | {"CUDA_VISIBLE_DEVICES": ""},
        text=True,
    )
    assert output.splitlines()[0] == "numpy fp32 True"
    assert "cores are offline. Set the engine to auto." in output


def write_torchscript(module, path):
    torchscript.save_torchscript(torchscript.trace_module(module, EXAMPLE_IMAGES), path)


def write_program(module, path):
    with path.open("wb") as stream:
        torch.export.save(torch.export.export(module, (EXAMPLE_IMAGES,)), stream)


@pytest.mark.parametrize("write_model", [write_torchscript, write_program])
def test_model_that_is_not_a_descriptor_is_rejected(write_model, tmp_path):
    write_model(torch.nn.ReLU().eval(), tmp_path / "mine.pt")
    with pytest.raises(InputError, match=r"mine\.pt: not a TorchScript or \.pt2 descriptor"):
        engines.open_custom_descriptor(tmp_path / "mine.pt", Settings())


@pytest.mark.parametrize("write_model", [write_torchscript, write_program])
def test_executable_model_is_not_stored_in_the_map_and_must_be_named(
    write_model, written_survey, scene, tmp_path
):
    script, other = tmp_path / "mine.pt", tmp_path / "other.pt"
    for path, side in (script, 2), (other, 4):
        layers = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(side), torch.nn.Flatten())
        write_model(layers.eval(), path)
    with pytest.raises(InputError, match=r"mine\.pt"):
        build_small_map(
            [list(written_survey.truth)[7]], tmp_path / "map", model=script, geotags_only=True
        )
    assert not list((tmp_path / "map").glob("*.pt"))
    with pytest.raises(InputError, match=r"mine\.pt"):
        Localizer.open(tmp_path / "map", Settings(model=str(other)))
    frame, truth = scene.render_frame((-35, 0))
    result = Localizer.open(tmp_path / "map", Settings(model=str(script))).process(frame)
    assert_fix_accurate(result, truth, tolerance_m=5)
