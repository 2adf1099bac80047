import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from training_data import write_random_weights

from agcosplace_ros.cli.main import main
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.inference.engines import open_custom_descriptor
from agcosplace_ros.network.checked_export import FORMATS, export_checked
from agcosplace_ros.network.model import AGCosPlace, InferenceModule
from agcosplace_ros.network.weights import load_model

STANDALONE_SCRIPT = """
import numpy, onnxruntime, torch
pixels = numpy.load("pixels.npy")
outputs = [onnxruntime.InferenceSession("model.onnx").run(None, {"pixels": pixels})[0]]
script = torch.jit._serialization.load("model.torchscript")
for module in script, torch.export.load("model.pt2").module():
    outputs.append(module(torch.from_numpy(pixels)).detach().numpy())
numpy.save("descriptors.npy", outputs)
"""


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """A weights file with its three exports in the same directory."""
    directory = tmp_path_factory.mktemp("export")
    path = write_random_weights(directory / "model.safetensors", "PE+AGResNet18")
    assert main(["export", str(path), "-o", str(directory)]) == 0
    return path


@torch.no_grad()
def compute_descriptors(weights, pixels):
    return InferenceModule(load_model(weights), "descriptor")(torch.from_numpy(pixels)).numpy()


def test_all_formats_run_without_this_package_and_match_torch(weights):
    pixels = np.random.default_rng(1).integers(0, 256, (3, 100, 140, 3), np.uint8)
    np.save(weights.with_name("pixels.npy"), pixels)
    subprocess.run([sys.executable, "-I", "-c", STANDALONE_SCRIPT], cwd=weights.parent, check=True)
    descriptors = np.load(weights.with_name("descriptors.npy"))
    assert np.abs(descriptors - compute_descriptors(weights, pixels)).max() < 1e-5


@pytest.mark.parametrize("suffix", [".torchscript", ".pt2"])
def test_exported_file_opens_as_a_model_with_its_input_size(suffix, weights):
    descriptor = open_custom_descriptor(weights.with_suffix(suffix), Settings())
    assert descriptor.architecture.image_px == 64
    pixels = np.random.default_rng(1).integers(0, 256, (1, 64, 64, 3), np.uint8)
    expected = compute_descriptors(weights, pixels)
    assert descriptor.describe_images(pixels) == pytest.approx(expected, abs=1e-3)


def test_existing_file_is_not_overwritten(weights, capsys):
    assert main(["export", str(weights), "-o", str(weights.parent), "--format", "onnx"]) == 1
    assert "model.onnx: already exists" in capsys.readouterr().err


def test_export_that_differs_from_torch_is_not_written(weights, tmp_path):
    model = load_model(weights)
    onnx, other = FORMATS["onnx"], AGCosPlace(model.architecture)
    faulty = replace(onnx, write=lambda _, path: onnx.write(other, path))
    with pytest.raises(InputError, match="not written"):
        export_checked(model, faulty, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
