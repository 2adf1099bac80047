"""Export to TorchScript, torch.export and ONNX. Each takes (B, H, W, 3) uint8 RGB."""

import copy
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from agcosplace_ros.core.geo import Array
from agcosplace_ros.network.exported_program import save_program
from agcosplace_ros.network.model import AGCosPlace, InferenceModule
from agcosplace_ros.network.torch_warnings import suppress_torch_warnings
from agcosplace_ros.network.torchscript import save_torchscript, trace_module

OUTPUT_NAMES = {"descriptor": ["descriptor"], "matcher": ["coarse", "fine"]}
PROGRAM_EXAMPLE_SHAPE = (2, 96, 128, 3)
"""torch.export specialises any axis of size 1, including those of the last feature map."""


def make_example_input(model: AGCosPlace) -> Tensor:
    side_px = model.architecture.image_px
    return torch.zeros(1, side_px, side_px, 3, dtype=torch.uint8)


def prepare_inference_module(model: AGCosPlace, part: str, device: str) -> InferenceModule:
    """Return a copy: fp32 on a CPU; fp16 on CUDA, except the pooling, which would underflow."""
    module = InferenceModule(copy.deepcopy(model), part)
    module.to(device).to(memory_format=torch.channels_last)
    if device == "cuda":
        module.half().model.aggregation.float()
    return module


def export_torchscript(model: AGCosPlace, path: Path) -> None:
    module = prepare_inference_module(model, "descriptor", "cpu")
    traced = trace_module(module, make_example_input(model))
    save_torchscript(traced, path, model.architecture.to_json())


def export_program(model: AGCosPlace, path: Path) -> None:
    example = torch.zeros(PROGRAM_EXAMPLE_SHAPE, dtype=torch.uint8)
    save_program(InferenceModule(model, "descriptor"), example, path, model.architecture.to_json())


def export_onnx(model: AGCosPlace, path: Path, part: str = "descriptor") -> None:
    axes = {"pixels": {0: "batch", 1: "height", 2: "width"}}
    with suppress_torch_warnings(), torch.no_grad():
        torch.onnx.export(
            InferenceModule(model, part),
            (make_example_input(model),),
            str(path),
            input_names=["pixels"],
            output_names=OUTPUT_NAMES[part],
            dynamic_axes=axes | {name: {0: "batch"} for name in OUTPUT_NAMES[part]},
            opset_version=17,
            dynamo=False,
        )


def export_int8(model: AGCosPlace, path: Path, part: str, samples: Sequence[Array]) -> None:
    """`samples` are RGB images at the input size, which calibrate the activation ranges."""
    import onnx
    from onnxruntime import quantization

    class CalibrationReader(quantization.CalibrationDataReader):
        def __init__(self) -> None:
            self._inputs = iter({"pixels": sample[None]} for sample in samples)

        def get_next(self) -> dict[str, Array] | None:
            return next(self._inputs, None)

    with tempfile.TemporaryDirectory() as directory, suppress_torch_warnings():
        fp32_path = Path(directory, "fp32.onnx")
        export_onnx(model, fp32_path, part)
        # Add and MaxPool are quantised so that no block converts to float. Relu is quantised
        # because the quantiser drops an unquantised one that follows a quantised Conv.
        nodes = [
            node.name
            for node in onnx.load(fp32_path).graph.node
            if node.op_type in ("Conv", "Relu") or "backbone" in node.name
        ]
        quantization.quantize_static(
            fp32_path,
            path,
            CalibrationReader(),
            nodes_to_quantize=nodes,
            op_types_to_quantize=["Conv", "Add", "Relu", "MaxPool"],
            per_channel=True,
            # Full-range weights saturate on x86 processors that lack VNNI.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
