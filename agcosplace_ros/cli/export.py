"""Write a model's descriptor as TorchScript, .pt2 and ONNX, each checked against torch.

Each takes (batch, height, width, 3) uint8 RGB of any size, and returns (batch, width) unit
descriptors.
"""

import argparse
from pathlib import Path

from agcosplace_ros.core.files import check_output_file
from agcosplace_ros.inference.shipped import get_shipped_weights_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        type=Path,
        nargs="?",
        metavar="WEIGHTS",
        help="Our weights, or a CosPlace or EigenPlaces checkpoint (default: the shipped model).",
    )
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="The output directory.")
    add(
        "--format",
        type=str.lower,
        choices=["torchscript", "pt2", "onnx"],
        help="Write only this format (default: all).",
    )
    add("--overwrite", action="store_true", help="Replace files of the same names.")


def run(args: argparse.Namespace) -> int:
    from agcosplace_ros.network.catalogue import format_model_name
    from agcosplace_ros.network.checked_export import FORMATS, export_checked
    from agcosplace_ros.network.weights import load_model

    weights = args.model or get_shipped_weights_path()
    outputs = {
        args.output / f"{weights.stem}{export_format.suffix}": export_format
        for name, export_format in FORMATS.items()
        if args.format in (None, name)
    }
    model = load_model(weights)
    args.output.mkdir(parents=True, exist_ok=True)
    for path in outputs:
        check_output_file(path, args.overwrite)
    for path, export_format in outputs.items():
        distance = export_checked(model, export_format, path)
        print(f"{path}: within {distance:.1e} of the torch model")
    width_px, height_px = model.architecture.compute_input_size(4, 3)
    name = format_model_name(model.architecture)
    print(f"{name}: scale a 4:3 frame to {width_px} x {height_px} for it.")
    return 0
