"""Weights files: our safetensors, which carry their architecture, and CosPlace's checkpoints."""

import pickle
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.files import write_atomically
from agcosplace_ros.network.architecture import Architecture
from agcosplace_ros.network.archives import ARCHITECTURE_KEY, is_executable_model
from agcosplace_ros.network.backbones import BACKBONES, RESNET_LAYERS
from agcosplace_ros.network.catalogue import format_model_name
from agcosplace_ros.network.model import AGCosPlace
from agcosplace_ros.network.torch_warnings import suppress_torch_warnings

_REMEDY = "Use a .safetensors from `agcosplace train`, or a CosPlace or EigenPlaces checkpoint."
_RESNET_BY_LAYER3_BLOCKS = {2: "resnet18", 6: "resnet50", 23: "resnet101", 36: "resnet152"}


def save_model(model: AGCosPlace, path: Path, half: bool = False) -> None:
    tensors = {
        name: (tensor.half() if half and tensor.is_floating_point() else tensor).contiguous().cpu()
        for name, tensor in model.state_dict().items()
    }
    metadata = model.extra_metadata | {ARCHITECTURE_KEY: model.architecture.to_json()}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def load_model(path: Path) -> AGCosPlace:
    """Return the model in evaluation mode. No code in the file runs; every shape must match."""
    if not path.is_file():
        raise InputError(f"{path}: no such weights file. {_REMEDY}")
    if is_executable_model(path):
        raise InputError(
            f"{path}: is TorchScript or a .pt2 program, which is code and not weights. {_REMEDY}"
        )
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
        tensors = safetensors.torch.load_file(path)
    except SafetensorError:
        header, tensors = {}, _read_checkpoint(path)
    declared = header.pop(ARCHITECTURE_KEY, None)
    model = AGCosPlace(
        _parse_architecture(path, declared) if declared else _infer_architecture(path, tensors)
    )
    _check_tensors(path, model, tensors)
    model.load_state_dict(tensors)
    model.extra_metadata = header
    return model.eval()


def load_imagenet_model(architecture: Architecture) -> AGCosPlace:
    """Return a model with an ImageNet backbone from Hugging Face and untrained other layers."""
    from huggingface_hub import hf_hub_download

    repository = BACKBONES[architecture.backbone].imagenet_repository
    try:
        downloaded = hf_hub_download(repository, "model.safetensors")
    except Exception as error:  # The hub's and its HTTP client's errors share no base class.
        raise InputError(
            f"{repository}: ImageNet weights could not be fetched from Hugging Face "
            f"({type(error).__name__}). Check the network, or start with --from WEIGHTS."
        ) from error
    backbone: dict[str, Tensor] = {}
    for name, tensor in safetensors.torch.load_file(downloaded).items():
        layer, rest = name.split(".", 1)
        if layer == "features":
            backbone[rest] = tensor
        elif layer in RESNET_LAYERS:
            backbone[f"{RESNET_LAYERS.index(layer)}.{rest}"] = tensor
    model = AGCosPlace(architecture)
    model.backbone.load_state_dict(backbone)
    return model


def load_initial_model(path: Path, requested: Architecture) -> AGCosPlace:
    """Load weights into the `requested` architecture, which may add attention as the identity."""
    loaded = load_model(path)
    stored = loaded.architecture
    extended = replace(stored, attention=stored.attention or requested.attention)
    if format_model_name(extended) != format_model_name(requested):
        raise InputError(
            f"{path}: holds {format_model_name(stored)}, but this run trains "
            f"{format_model_name(requested)}. "
            "Change --from, --model or --preset so that they agree."
        )
    model = AGCosPlace(
        replace(
            requested,
            descriptor_width=stored.descriptor_width,
            feature_layout=stored.feature_layout,
        )
    )
    model.load_state_dict(model.state_dict() | loaded.state_dict())
    return model


def _read_checkpoint(path: Path) -> dict[str, Tensor]:
    try:
        with suppress_torch_warnings():
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # Unpickling damaged bytes can raise nearly anything.
        if "not in the zipfile format" in str(error) and path.read_bytes()[:1] == pickle.PROTO:
            raise InputError(
                f"{path}: is in the format of torch 1.5 and older, which torch "
                f"{torch.__version__} cannot read without running code. If you trust the file, "
                "load it with weights_only=False and save it again with torch.save."
            ) from error
        raise InputError(
            f"{path}: is damaged, is not weights, or holds Python objects that could run code. "
            "Copy it again, or save the bare state dict."
        ) from error
    state: Any = content.get("model_state_dict", content) if isinstance(content, dict) else None
    if not state or not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise InputError(f"{path}: holds no state dict of a model. {_REMEDY}")
    # DataParallel saves every name with this prefix.
    return {str(name).removeprefix("module."): tensor for name, tensor in state.items()}


def _parse_architecture(path: Path, text: str) -> Architecture:
    with suppress(TypeError, ValueError):
        if (architecture := Architecture.from_json(text)).backbone in BACKBONES:
            return architecture
    raise InputError(
        f"{path}: declares an unknown architecture, {text[:200]!r}. Update this package."
    )


def _infer_architecture(path: Path, tensors: Mapping[str, Tensor]) -> Architecture:
    blocks = {name.split(".")[2] for name in tensors if name.startswith("backbone.6.")}
    is_vgg = "backbone.28.weight" in tensors
    backbone = "vgg16" if is_vgg else _RESNET_BY_LAYER3_BLOCKS.get(len(blocks))
    head = tensors.get("aggregation.3.weight")
    if backbone is None or head is None or head.ndim != 2:
        parts = ", ".join(list(dict.fromkeys(name.split(".")[0][:30] for name in tensors))[:6])
        raise InputError(
            f"{path}: another architecture: its parts are {parts}, not a ResNet or VGG16 "
            f"backbone with a GeM aggregation. {_REMEDY}"
        )
    return Architecture(backbone, attention=False, descriptor_width=len(head))


def _check_tensors(path: Path, model: AGCosPlace, tensors: Mapping[str, Tensor]) -> None:
    expected = model.state_dict()
    for name in expected | dict(tensors):
        actual_shape, expected_shape = (
            f"of shape {tuple(state[name].shape)}" if name in state else "absent"
            for state in (tensors, expected)
        )
        if actual_shape != expected_shape:
            raise InputError(
                f"{path}: another architecture: {name[:80]!r} is {actual_shape}, but in "
                f"{format_model_name(model.architecture)} it is {expected_shape}. {_REMEDY}"
            )
        if not tensors[name].isfinite().all():
            raise InputError(f"{path}: {name} is not finite. Use an earlier checkpoint.")
