"""The entry point: parse, dispatch, and report expected failures in one line."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.text import escape_control_characters

# Each module has `add_arguments(parser)` and `run(args)`, and imports heavy libraries in `run`.
COMMANDS = {
    "map": "build, extend, describe or check a map",
    "locate": "find where photos were taken",
    "node": "run the ROS 2 node",
    "replay": "run a recording through the localizer and write a report",
    "calibrate": "find the lens, mounting and time offset from a flight with GPS",
    "simulate": "fly a simulated camera over a GeoTIFF and write a bag",
    "demo": "survey a generated landscape and fly the live node over it",
    "doctor": "check ROS, the engine, the map and the camera topic",
    "bench": "measure this machine against the paper's pipeline",
    "train": "train or fine-tune the network",
    "thresholds": "calibrate a model's match thresholds on wrong locations",
    "eval": "measure a model's recall",
    "export": "write a model as TorchScript and ONNX",
}
TORCH_LIBRARIES = ("torch", "torchvision", "onnx", "huggingface_hub")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch_command(list(sys.argv[1:] if argv is None else argv))
    except InputError as error:
        message = str(error)
    except ModuleNotFoundError as error:
        library = str(error.name).partition(".")[0]
        if library == "agcosplace_ros":
            raise
        extra = "torch" if library in TORCH_LIBRARIES else "tools"
        message = f"this needs {library}. From the checkout, run: pip install '.[{extra}]'"
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        message = f"{prefix}{error.strerror or error}. Check the path, permissions and free space."
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    print("error:", escape_control_characters(message), file=sys.stderr)
    return 1


def _dispatch_command(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="agcosplace", description="Find a drone's position from its camera and an aerial map."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if arguments[:1] == [name]:
            module = importlib.import_module(f"agcosplace_ros.cli.{name}")
            command.description = module.__doc__
            module.add_arguments(command)
    args = parser.parse_args(arguments)
    return int(module.run(args))
