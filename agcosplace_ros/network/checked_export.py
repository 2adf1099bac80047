"""Exports that are verified against the torch model before they are written."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import torch

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.files import stage_output
from agcosplace_ros.core.geo import Array
from agcosplace_ros.network.export import export_onnx, export_program, export_torchscript
from agcosplace_ros.network.exported_program import load_program
from agcosplace_ros.network.model import AGCosPlace, InferenceModule
from agcosplace_ros.network.torchscript import load_torchscript

TOLERANCE = 1e-3
"""The largest distance between unit descriptors of one image; fp32 rounding is far below it."""


@dataclass(frozen=True)
class ExportFormat:
    suffix: str
    write: Callable[[AGCosPlace, Path], None]
    run: Callable[[Path, Array], Array]


def _run_torchscript(path: Path, pixels: Array) -> Array:
    return load_torchscript(path)[0](torch.from_numpy(pixels)).numpy()


def _run_program(path: Path, pixels: Array) -> Array:
    return load_program(path)[0](torch.from_numpy(pixels)).numpy()


def _run_onnx(path: Path, pixels: Array) -> Array:
    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    return session.run(None, {"pixels": pixels})[0]


FORMATS = {
    "torchscript": ExportFormat(".torchscript", export_torchscript, _run_torchscript),
    "pt2": ExportFormat(".pt2", export_program, _run_program),
    "onnx": ExportFormat(".onnx", export_onnx, _run_onnx),
}


@torch.no_grad()
def export_checked(model: AGCosPlace, export_format: ExportFormat, path: Path) -> float:
    """Return the largest descriptor error. If it exceeds `TOLERANCE`, raise and write no file."""
    pixels = _make_test_images(model.architecture.image_px)
    expected = InferenceModule(model, "descriptor")(torch.from_numpy(pixels)).numpy()
    with stage_output(path) as staged:
        export_format.write(model, staged)
        distance = float(np.linalg.norm(export_format.run(staged, pixels) - expected, axis=1).max())
        if not distance <= TOLERANCE:
            raise InputError(
                f"{path}: not written, because its descriptors differ from the torch model's by "
                f"{distance:.2g}, over the limit of {TOLERANCE}. Update torch and onnxruntime."
            )
    return distance


def _make_test_images(side_px: int) -> Array:
    """The batch size and shape differ from the export's example, to detect a constant size."""
    # The annotation spares mypy minutes of overload resolution.
    coarse: Array = np.random.default_rng(0).integers(0, 256, (3, 24, 24, 3), np.uint8)
    return np.stack([cv2.resize(image, (side_px + 48, side_px - 16)) for image in coarse])
