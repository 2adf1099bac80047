"""The aerial model in numpy, for a computer on which ONNX Runtime cannot start.

It mirrors `network.model` with (H, W, C) arrays, and a test holds the two equal.
"""

from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file

from agcosplace_ros.core.geo import Array
from agcosplace_ros.inference.engine import Engine
from agcosplace_ros.network.architecture import (
    ATTENTION_HEAD_COUNT,
    IMAGENET_MEAN,
    IMAGENET_STD,
    Architecture,
)

BATCH_NORM_EPSILON = 1e-5
"""The default of `torch.nn.BatchNorm2d`."""


def is_supported(architecture: Architecture) -> bool:
    return architecture.backbone == "resnet18" and not architecture.position_encoding


class NumpyEngine(Engine):
    name = "numpy fp32"

    def __init__(self, weights_path: Path, part: str) -> None:
        self._part = part
        self._tensors = {name: x.astype(np.float32) for name, x in load_file(weights_path).items()}
        for name, tensor in self._tensors.items():
            if tensor.ndim == 4:
                self._tensors[name] = np.ascontiguousarray(tensor.transpose(2, 3, 1, 0))

    def __call__(self, pixels: Array) -> list[Array]:
        images = ((pixels / 255 - IMAGENET_MEAN) / IMAGENET_STD).astype(np.float32)
        outputs = [self._run_network(image) for image in images]
        return [_normalize_channels(np.stack(output)) for output in zip(*outputs, strict=True)]

    def _run_network(self, image: Array) -> list[Array]:
        stem = _apply_relu(self._convolve(image, "backbone.0", "backbone.1", stride=2))
        layer1 = self._run_layer(_extract_windows(stem, 3, 2).max(axis=(2, 3)), 4)
        layer2 = self._run_layer(layer1, 5)
        layer3 = self._run_layer(layer2, 6)
        if self._part == "descriptor":
            return [self._aggregate_cells(self._attend_cells(self._run_layer(layer3, 7)))]
        context = self._run_block(layer3, "local.context").repeat(2, axis=0).repeat(2, axis=1)
        coarse = self._run_block(np.dstack([layer2, context]), "local.coarse.0")
        detail = self._run_block(layer1, "local.detail", stride=2)
        fine = self._run_block(np.dstack([layer2, detail]), "local.fine.0")
        return [
            self._convolve(self._run_block(coarse, "local.coarse.1"), "local.coarse.2"),
            self._convolve(fine, "local.fine.1"),
        ]

    def _run_layer(self, cells: Array, index: int) -> Array:
        for block in f"backbone.{index}.0", f"backbone.{index}.1":
            shortcut, stride = cells, 1
            if f"{block}.downsample.0.weight" in self._tensors:
                stride = 2
                shortcut = self._convolve(
                    cells, f"{block}.downsample.0", f"{block}.downsample.1", 2
                )
            cells = _apply_relu(self._convolve(cells, f"{block}.conv1", f"{block}.bn1", stride))
            cells = _apply_relu(self._convolve(cells, f"{block}.conv2", f"{block}.bn2") + shortcut)
        return cells

    def _run_block(self, cells: Array, name: str, stride: int = 1) -> Array:
        return _apply_relu(self._convolve(cells, f"{name}.0", f"{name}.1", stride))

    def _attend_cells(self, cells: Array) -> Array:
        if "attention.query.weight" not in self._tensors:
            return cells
        head_width = cells.shape[2] // ATTENTION_HEAD_COUNT
        query, key, value = (
            self._convolve(cells, f"attention.{name}")
            .reshape(-1, ATTENTION_HEAD_COUNT, head_width)
            .swapaxes(0, 1)
            for name in ("query", "key", "value")
        )
        logits = query @ key.swapaxes(1, 2) / head_width**0.5
        weights = np.exp(logits - logits.max(axis=2, keepdims=True))
        message = (weights @ value / weights.sum(axis=2, keepdims=True)).swapaxes(0, 1)
        message = self._convolve(message.reshape(cells.shape), "attention.merge")
        hidden = self._run_block(np.dstack([cells, message]), "attention.mlp")
        return cells + self._convolve(hidden, "attention.mlp.3")

    def _aggregate_cells(self, cells: Array) -> Array:
        exponent = self._tensors["aggregation.1.p"]
        powers = np.maximum(_normalize_channels(cells), 1e-6) ** exponent
        pooled = powers.mean(axis=(0, 1)) ** (1 / exponent)
        return self._tensors["aggregation.3.weight"] @ pooled + self._tensors["aggregation.3.bias"]

    def _convolve(self, cells: Array, name: str, batch_norm: str = "", stride: int = 1) -> Array:
        kernel = self._tensors[f"{name}.weight"]
        output = np.tensordot(_extract_windows(cells, len(kernel), stride), kernel, 3)
        output += self._tensors.get(f"{name}.bias", 0)
        if not batch_norm:
            return output
        mean, variance, scale, bias = (
            self._tensors[f"{batch_norm}.{field}"]
            for field in ("running_mean", "running_var", "weight", "bias")
        )
        return (output - mean) * (scale / np.sqrt(variance + BATCH_NORM_EPSILON)) + bias


def _extract_windows(cells: Array, side: int, stride: int) -> Array:
    """Return zero-padded (H, W, side, side, C) windows."""
    padded = np.pad(cells, [(side // 2, side // 2)] * 2 + [(0, 0)])
    windows = sliding_window_view(padded, (side, side), axis=(0, 1))
    return windows[::stride, ::stride].transpose(0, 1, 3, 4, 2)


def _apply_relu(cells: Array) -> Array:
    return np.maximum(cells, 0)


def _normalize_channels(cells: Array) -> Array:
    return cells / np.maximum(np.linalg.norm(cells, axis=-1, keepdims=True), 1e-12)
