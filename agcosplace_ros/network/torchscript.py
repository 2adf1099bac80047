"""The only module that uses TorchScript.

torch 2.16 removed the public `torch.jit.trace`, `freeze`, `load` and `save`. Their implementations
are in the same private modules in every release that setup.py allows.
"""

import importlib.util
from pathlib import Path

import torch
from torch import Tensor, nn

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.network.archives import ARCHITECTURE_KEY
from agcosplace_ros.network.torch_warnings import suppress_torch_warnings

_IMPLEMENTATIONS = ("torch.jit._trace", "torch.jit._freeze", "torch.jit._serialization")


def is_torchscript_available() -> bool:
    return all(map(importlib.util.find_spec, ("torch.jit", *_IMPLEMENTATIONS)))


def trace_module(module: nn.Module, example: Tensor, freeze: bool = True) -> nn.Module:
    """Trace `module`, which must be in evaluation mode if `freeze` is set."""
    _require_torchscript()
    with suppress_torch_warnings(), torch.no_grad():
        traced = torch.jit._trace.trace(module, example, check_trace=False)
        return torch.jit._freeze.freeze(traced) if freeze else traced


def save_torchscript(module: nn.Module, path: Path, architecture_json: str = "") -> None:
    _require_torchscript()
    with suppress_torch_warnings():
        torch.jit._serialization.save(module, path, {ARCHITECTURE_KEY: architecture_json})


def load_torchscript(path: Path, device: str = "cpu") -> tuple[nn.Module, str]:
    """Return the module and its stored architecture JSON, which is empty if it has none."""
    _require_torchscript()
    extra_files = {ARCHITECTURE_KEY: b""}
    with suppress_torch_warnings():
        module = torch.jit._serialization.load(path, device, extra_files).eval()
    return module, extra_files[ARCHITECTURE_KEY].decode()


def _require_torchscript() -> None:
    if not is_torchscript_available():
        raise InputError(
            f"torch {torch.__version__} has no TorchScript. Use a torch.export program (.pt2) or "
            "a weights file, or install torch 2.16 or older."
        )
