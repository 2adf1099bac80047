import fractions
from dataclasses import replace

import pytest
import safetensors.torch
import torch
import torchvision
from torch import nn
from torch.nn import functional
from training_data import write_random_weights

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.network.archives import is_executable_model
from agcosplace_ros.network.catalogue import MODELS, format_model_name, normalize_model_name
from agcosplace_ros.network.torchscript import save_torchscript, trace_module
from agcosplace_ros.network.weights import load_initial_model, load_model

IMAGES = torch.randn(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))


def make_cosplace_checkpoint(backbone_name, width):
    """A checkpoint in CosPlace's layout, and its descriptors from torchvision and the equations."""
    torch.manual_seed(1)
    if backbone_name == "vgg16":
        whole = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])
    else:
        whole = torchvision.models.get_model(backbone_name)
    backbone = nn.Sequential(*list(whole.children())[:-2]).eval()
    with torch.no_grad():
        cells = functional.normalize(backbone(IMAGES))
        head = nn.Linear(cells.shape[1], width)
        pooled = cells.clamp(min=1e-6).pow(2.5).mean((2, 3)).pow(1 / 2.5)
        descriptors = functional.normalize(head(pooled))
    state = backbone.state_dict(prefix="backbone.") | head.state_dict(prefix="aggregation.3.")
    return dict(state) | {"aggregation.1.p": torch.tensor([2.5])}, descriptors


@pytest.fixture(scope="module")
def resnet18():
    return make_cosplace_checkpoint("resnet18", 32)


@pytest.mark.parametrize(
    ("backbone", "width"), [("resnet18", 32), ("resnet50", 2048), ("vgg16", 512)]
)
def test_a_cosplace_checkpoint_gives_its_own_descriptors(backbone, width, tmp_path):
    state, expected = make_cosplace_checkpoint(backbone, width)
    torch.save(state, tmp_path / "best_model.pth")
    model = load_model(tmp_path / "best_model.pth")
    assert model.architecture == replace(
        MODELS["ResNet18"], backbone=backbone, descriptor_width=width
    )
    assert torch.allclose(model(IMAGES), expected, atol=1e-5)


@pytest.mark.parametrize(
    "save",
    [
        lambda state, path: torch.save({"epoch_num": 3, "model_state_dict": state}, path),
        lambda state, path: torch.save({f"module.{k}": v for k, v in state.items()}, path),
        safetensors.torch.save_file,
    ],
    ids=["nested", "DataParallel", "safetensors"],
)
def test_common_checkpoint_formats_load(save, resnet18, tmp_path):
    save(resnet18[0], tmp_path / "model")
    assert not is_executable_model(tmp_path / "model")
    assert torch.allclose(load_model(tmp_path / "model")(IMAGES), resnet18[1], atol=1e-5)


def test_pre_zip_checkpoint_loads_or_gets_the_conversion_step(resnet18, tmp_path):
    torch.save(resnet18[0], tmp_path / "model", _use_new_zipfile_serialization=False)
    try:
        model = load_model(tmp_path / "model")
    except InputError as error:  # torch 2.16 no longer reads this format with weights_only=True.
        assert "save it again with torch.save" in str(error)
    else:
        assert torch.allclose(model(IMAGES), resnet18[1], atol=1e-5)


def test_attention_can_be_added_to_a_cosplace_checkpoint(resnet18, tmp_path):
    torch.save(resnet18[0], tmp_path / "model.pth")
    model = load_initial_model(tmp_path / "model.pth", MODELS["AGResNet18"]).eval()
    assert model.architecture.attention
    assert torch.allclose(model(IMAGES), resnet18[1], atol=1e-5)
    with pytest.raises(InputError, match="holds ResNet18, but this run trains AGVGG16"):
        load_initial_model(tmp_path / "model.pth", MODELS["AGVGG16"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda _: nn.Linear(2, 2).state_dict(),
            "another architecture: its parts are weight, bias",
        ),
        (
            lambda s: s | {"backbone.0.weight": torch.ones(3)},
            r"'backbone.0.weight' is of shape \(3",
        ),
        (lambda s: s | {"extra": torch.ones(1)}, "'extra' .* in ResNet18 it is absent"),
        (lambda s: s | {"aggregation.1.p": torch.tensor([torch.nan])}, "not finite"),
        (lambda s: s | {"note": fractions.Fraction(1, 2)}, "Python objects"),
        (lambda _: [1, 2], "no state dict"),
    ],
)
def test_other_checkpoints_are_rejected_with_the_mismatch(change, message, resnet18, tmp_path):
    torch.save(change(resnet18[0]), tmp_path / "model.pth")
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "model.pth")


def test_missing_damaged_and_newer_files_are_rejected(tmp_path):
    path = tmp_path / "model.safetensors"
    with pytest.raises(InputError, match="no such"):
        load_model(path)
    whole = write_random_weights(path).read_bytes()
    for data in b"", b"hello", whole[:100_000]:
        path.write_bytes(data)
        with pytest.raises(InputError, match="damaged"):
            load_model(path)
    safetensors.torch.save_file({"a": torch.ones(1)}, path, {"architecture": '{"backbone": "vit"}'})
    with pytest.raises(InputError, match="unknown architecture"):
        load_model(path)


def test_torchscript_is_recognised_and_never_loaded_as_weights(tmp_path):
    save_torchscript(trace_module(nn.Flatten().eval(), IMAGES), tmp_path / "own.pt")
    assert is_executable_model(tmp_path / "own.pt")
    with pytest.raises(InputError, match="is TorchScript"):
        load_model(tmp_path / "own.pt")


def test_catalogue_names_round_trip():
    assert len(set(MODELS.values())) == 9
    assert [format_model_name(architecture) for architecture in MODELS.values()] == list(MODELS)
    assert normalize_model_name("pe + ag-resnet18") == "PE+AGResNet18"
