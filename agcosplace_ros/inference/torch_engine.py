"""The torch engine: fp16 with CUDA graphs on a GPU, fp32 on a CPU."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.inference.engine import Engine
from agcosplace_ros.network import torchscript
from agcosplace_ros.network.architecture import Architecture
from agcosplace_ros.network.archives import is_exported_program
from agcosplace_ros.network.export import make_example_input, prepare_inference_module
from agcosplace_ros.network.exported_program import load_program
from agcosplace_ros.network.model import Normalize
from agcosplace_ros.network.weights import load_model

WARM_UP_RUN_COUNT = 3
"""TorchScript profiles and optimises during its first runs, which must not be captured."""
CACHED_GRAPH_COUNT = 32
"""Each input shape needs its own CUDA graph and buffers; this bounds their memory (assumed)."""
MAX_CAPTURED_PIXELS = 300_000
"""A graph keeps its activations allocated, and a larger batch is not launch-bound (assumed)."""

_GPU_LOCK = threading.Lock()
"""Threads share a graph's buffers, and a process can capture only one graph at a time."""


class TorchEngine(Engine):
    def __init__(
        self, module: Callable[[Tensor], Any], runtime: str, threads: int, is_capturable: bool
    ) -> None:
        torch.set_num_threads(threads)
        self._module, self._device = module, get_device()
        self.is_gpu = self._device == "cuda"
        self._uses_cuda_graphs = is_capturable and self.is_gpu
        self._get_graph = lru_cache(maxsize=CACHED_GRAPH_COUNT)(self._capture_graph)
        self.name = f"{runtime} {self._device} {'fp16' if self._uses_cuda_graphs else 'fp32'}"

    @torch.no_grad()
    def __call__(self, pixels: Array) -> list[Array]:
        if not self._uses_cuda_graphs or pixels[..., 0].size > MAX_CAPTURED_PIXELS:
            with _GPU_LOCK if self.is_gpu else nullcontext():
                outputs = self._run_module(torch.from_numpy(pixels).to(self._device))
                return [output.cpu().numpy() for output in outputs]
        # Batch sizes are rounded up to a power of two, so that few graphs serve all of them.
        count = len(pixels)
        shape = 1 << (count - 1).bit_length(), *pixels.shape[1:]
        with _GPU_LOCK:
            graph, input_buffer, outputs = self._get_graph(shape)
            input_buffer[:count].copy_(torch.from_numpy(pixels), non_blocking=True)
            graph.replay()
            return [output[:count].cpu().numpy() for output in outputs]

    def run_kernel(self, kernel: Callable[..., Any], *arrays: Array) -> Array:
        with _GPU_LOCK:
            tensors = (torch.tensor(x, dtype=torch.float32, device=self._device) for x in arrays)
            return kernel(*tensors).cpu().numpy()

    def _run_module(self, pixels: Tensor) -> list[Tensor]:
        outputs = self._module(pixels)
        return [
            x.float().contiguous() for x in ([outputs] if isinstance(outputs, Tensor) else outputs)
        ]

    def _capture_graph(
        self, shape: tuple[int, ...]
    ) -> tuple[torch.cuda.CUDAGraph, Tensor, list[Tensor]]:
        input_buffer = torch.zeros(shape, dtype=torch.uint8, device="cuda")
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_RUN_COUNT):
                self._module(input_buffer)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            outputs = self._run_module(input_buffer)
        return graph, input_buffer, outputs


def get_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def open_weights_engine(path: Path, part: str, threads: int) -> TorchEngine:
    """Run `part` of a weights file as TorchScript, or eagerly on a torch without TorchScript."""
    model, device = load_model(path), get_device()
    module = prepare_inference_module(model, part, device)
    if not torchscript.is_torchscript_available():
        return TorchEngine(module, "torch", threads, is_capturable=True)
    traced = torchscript.trace_module(module, make_example_input(model).to(device))
    return TorchEngine(traced, "torchscript", threads, is_capturable=True)


def open_executable_engine(path: Path, threads: int) -> tuple[TorchEngine, Architecture]:
    """Run a TorchScript or .pt2 descriptor.

    A file from `agcosplace export` stores its architecture and takes uint8 pixels. Any other takes
    normalised 512 x 512 images, as in the paper.
    """
    is_program = is_exported_program(path)
    load_module = load_program if is_program else torchscript.load_torchscript
    normalize = Normalize().to(get_device())

    def describe_pixels(pixels: Tensor) -> Tensor:
        inputs = pixels if architecture_json else normalize(pixels).contiguous()
        return torch.nn.functional.normalize(module(inputs))

    # A user's module may synchronise or branch on data, which a CUDA graph cannot capture.
    runtime = "torch.export" if is_program else "torchscript"
    engine = TorchEngine(describe_pixels, runtime, threads, is_capturable=False)
    try:
        module, architecture_json = load_module(path, get_device())
        architecture = Architecture.from_json(architecture_json or "{}")
        shape = 1, architecture.image_px, architecture.image_px, 3
        (descriptors,) = engine(torch.zeros(shape, dtype=torch.uint8).numpy())
        if descriptors.ndim != 2 or len(descriptors) != 1:
            raise ValueError(f"the output has shape {descriptors.shape}")
    except InputError:
        raise
    except Exception as error:  # The file's own code runs here, and can raise any exception.
        raise InputError(
            f"{path}: not a TorchScript or .pt2 descriptor. It must take normalised float images "
            "of shape (1, 3, 512, 512) and return (1, width), or come from `agcosplace export`."
        ) from error
    return engine, architecture
