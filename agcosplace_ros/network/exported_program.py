"""Saving and loading `torch.export` programs (.pt2), the successor of TorchScript."""

from pathlib import Path

import torch
from torch import Tensor, nn

from agcosplace_ros.network.archives import ARCHITECTURE_KEY
from agcosplace_ros.network.torch_warnings import suppress_torch_warnings


def save_program(module: nn.Module, example: Tensor, path: Path, architecture_json: str) -> None:
    """The first three input axes are dynamic, and must be larger than 1 in `example`."""
    dynamic_axes = dict.fromkeys(range(3), torch.export.Dim.AUTO)
    with suppress_torch_warnings(), torch.no_grad():
        program = torch.export.export(module, (example,), dynamic_shapes=(dynamic_axes,))
        torch.export.save(program, path, extra_files={ARCHITECTURE_KEY: architecture_json})


def load_program(path: Path, device: str = "cpu") -> tuple[nn.Module, str]:
    """Return the module and its stored architecture JSON, which is empty if it has none."""
    from torch.export.passes import move_to_device_pass

    extra_files = {ARCHITECTURE_KEY: ""}
    # A stream, because torch expects a path to end in .pt2.
    with suppress_torch_warnings(), path.open("rb") as stream:
        program = torch.export.load(stream, extra_files=extra_files)
        return move_to_device_pass(program, device).module(), extra_files[ARCHITECTURE_KEY]
