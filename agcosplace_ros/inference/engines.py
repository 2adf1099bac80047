"""Inference engines, ONNX Runtime int8, torch and numpy, behind one interface."""

import ctypes
import hashlib
import importlib.util
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.images import resize_image
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.inference import numpy_engine
from agcosplace_ros.inference.engine import Engine
from agcosplace_ros.inference.metadata import MatchThresholds, read_model_metadata
from agcosplace_ros.inference.onnx_engine import OnnxEngine, can_start_onnx_runtime
from agcosplace_ros.network.architecture import Architecture, FeatureLayout

CPU_BATCH_PIXELS = 250_000
"""Bounds the activation memory of one call: eight aerial tiles, or one 512 x 512 image."""
GPU_BATCH_PIXELS = 2_000_000
"""64 aerial tiles, whose activations take about 150 MB in fp16."""

_OFFLINE_CORES_CAUSE = "this ONNX Runtime aborts while CPU cores are offline."

PathResolver = Callable[[str], Path]
"""Returns the path of a model file, given its name."""


class Descriptor:
    def __init__(self, engine: Engine, architecture: Architecture) -> None:
        self.engine, self.architecture = engine, architecture

    def resize_input(self, image: Array) -> Array:
        return resize_image(
            image, *self.architecture.compute_input_size(image.shape[1], image.shape[0])
        )

    def describe_images(self, images: Sequence[Array]) -> Array:
        """Return (N, width) unit descriptors for RGB `images` of any size."""
        inputs = map(self.resize_input, images)
        return np.vstack([outputs[0] for outputs in run_in_batches(self.engine, inputs)])


@dataclass(frozen=True)
class LocalFeatureExtractor:
    """The `matcher` part of a model, whose `engine` returns [coarse, fine] feature maps."""

    engine: Engine
    architecture: Architecture
    thresholds: MatchThresholds

    @property
    def layout(self) -> FeatureLayout:
        return self.architecture.feature_layout

    def extract_features(self, images: Iterable[Array]) -> list[tuple[Array, Array]]:
        """Return the (h, w, C) coarse and fine features of each RGB image, which is not resized."""
        batches = run_in_batches(self.engine, images)
        return [pair for coarse, fine in batches for pair in zip(coarse, fine, strict=True)]


def run_in_batches(engine: Engine, images: Iterable[Array]) -> Iterator[list[Array]]:
    """Run consecutive `images` of one shape together, in batches that suit the engine's device."""
    batch_pixels = GPU_BATCH_PIXELS if engine.is_gpu else CPU_BATCH_PIXELS
    for (height_px, width_px, _), same_shape in groupby(images, key=np.shape):
        while batch := list(islice(same_shape, max(batch_pixels // (height_px * width_px), 1))):
            yield engine(np.ascontiguousarray(np.stack(batch)))


def get_thread_count(settings: Settings) -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return settings.threads or (len(affinity(0)) if affinity else os.cpu_count() or 1)


def limit_threads(settings: Settings) -> None:
    """Set process-wide limits. BLAS gets one thread, because the matrices are small."""
    cv2.setNumThreads(get_thread_count(settings))
    threadpool_limits({"blas": 1, "openmp": get_thread_count(settings)})


def should_use_torch(settings: Settings) -> bool:
    if settings.engine != "auto":
        return settings.engine == "torchscript"
    try:
        # Query the driver first, to avoid importing torch (seconds) on a machine with no GPU.
        if ctypes.CDLL("libcuda.so.1").cuInit(0) != 0 or not importlib.util.find_spec("torch"):
            return False
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()


def open_engine(get_path: PathResolver, weights_name: str, part: str, settings: Settings) -> Engine:
    """Open the `descriptor` or `matcher` part of the model `weights_name`."""
    if should_use_torch(settings):
        _require_torch("engine: torchscript needs torch. Install it, or set the engine to onnx.")
    elif can_start_onnx_runtime():
        return OnnxEngine(get_path(get_graph_name(weights_name, part)), get_thread_count(settings))
    elif settings.engine == "onnx":
        raise InputError(f"engine: {_OFFLINE_CORES_CAUSE} Set the engine to auto.")
    elif numpy_engine.is_supported(read_model_metadata(get_path(weights_name)).architecture):
        return numpy_engine.NumpyEngine(get_path(weights_name), part)
    else:
        _require_torch(
            f"{weights_name}: {_OFFLINE_CORES_CAUSE} Bring them online, or install torch."
        )
    from agcosplace_ros.inference.torch_engine import open_weights_engine

    return open_weights_engine(get_path(weights_name), part, get_thread_count(settings))


def get_graph_name(weights_name: str, part: str) -> str:
    return f"{Path(weights_name).stem}-{part}.onnx"


def open_stored_descriptor(
    get_path: PathResolver, weights_name: str, settings: Settings
) -> Descriptor:
    metadata = read_model_metadata(get_path(weights_name))
    engine = open_engine(get_path, weights_name, "descriptor", settings)
    return Descriptor(engine, metadata.architecture)


def open_feature_extractor(
    get_path: PathResolver, weights_name: str, settings: Settings
) -> LocalFeatureExtractor:
    metadata = read_model_metadata(get_path(weights_name))
    engine = open_engine(get_path, weights_name, "matcher", settings)
    return LocalFeatureExtractor(engine, metadata.architecture, metadata.thresholds)


def open_custom_descriptor(path: Path, settings: Settings) -> Descriptor:
    """Open a user's TorchScript file or .pt2 program."""
    _require_torch(f"{path}: this model needs torch. Install it.")
    from agcosplace_ros.inference.torch_engine import open_executable_engine

    return Descriptor(*open_executable_engine(path, get_thread_count(settings)))


def compute_sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _require_torch(error_message: str) -> None:
    if not importlib.util.find_spec("torch"):
        raise InputError(error_message)
