"""Calibrate a model's match thresholds on wrong locations, and store them in its weights file.

Part of the imagery becomes a map, and frames rendered from the rest are searched for in it. No
match is right, so the scores show what chance reaches for each size of search.
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.files import check_inputs_untouched, check_output_file
from agcosplace_ros.training.settings import DEFAULT_MAX_MEMORY_GB

if TYPE_CHECKING:
    from agcosplace_ros.training.aerial.scenes import Scene

DEFAULT_FRAME_COUNT = 2000
"""100 scores in the fitted tail, which gives its decay to 10%."""
REPORTED_PROBABILITY = 1e-4
"""The false-acceptance rate that the localizer requires of a single-frame fix."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("weights", type=Path, metavar="WEIGHTS", help="A .safetensors file of the aerial preset.")
    add("data", type=Path, nargs="+", metavar="DATA", help="Files or directories of imagery.")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="Write calibrated weights (default: print).",
    )
    add("--overwrite", action="store_true", help="Replace FILE.")
    add("--seed", type=int, default=0, metavar="N", help="Of the rendered frames (default: 0).")
    add_imagery_arguments(parser)


def add_imagery_arguments(parser: argparse._ActionsContainer) -> None:
    """Add the arguments that `train` shares."""
    parser.add_argument(
        "--images",
        type=Path,
        nargs="+",
        default=[],
        metavar="DIR",
        help="More imagery: directories of vertical aerial images that have no georeference.",
    )
    parser.add_argument(
        "--max-memory-gb",
        type=float,
        default=DEFAULT_MAX_MEMORY_GB,
        metavar="N",
        help="Refuse more imagery than fits in this (default: %(default)g).",
    )
    parser.add_argument(
        "--threshold-frames",
        type=int,
        default=DEFAULT_FRAME_COUNT,
        metavar="N",
        help="Frames of wrong locations that calibrate the thresholds (default: %(default)s).",
    )


def run(args: argparse.Namespace) -> int:
    if args.threshold_frames < 1:
        raise InputError(f"--threshold-frames {args.threshold_frames}: give at least 1.")
    if args.output:
        check_inputs_untouched([args.output], [args.weights])
        check_output_file(args.output, args.overwrite)

    from agcosplace_ros.network.weights import load_model

    if not load_model(args.weights).architecture.local_features:
        raise InputError(
            f"{args.weights}: has no local features, so it has no thresholds. "
            "Give weights of the aerial preset."
        )
    calibrate_weights(
        args.weights, args.output, read_scenes(args), args.threshold_frames, args.seed
    )
    return 0


def read_scenes(args: argparse.Namespace) -> list["Scene"]:
    from agcosplace_ros.training.aerial.data import read_aerial_data

    data = read_aerial_data(args.data, "", args.max_memory_gb, args.images)
    return data.training + data.validation


def calibrate_weights(
    weights: Path, output: Path | None, scenes: Sequence["Scene"], frame_count: int, seed: int
) -> None:
    """Print a table of the calibration, and write `output` if it is given."""
    from agcosplace_ros.inference.metadata import copy_with_thresholds
    from agcosplace_ros.training.thresholds.calibration import calibrate_thresholds

    calibration = calibrate_thresholds(weights, scenes, frame_count, seed)
    thresholds = calibration.thresholds
    if output:
        copy_with_thresholds(weights, output, thresholds)
    print(f"Best scores of {frame_count:,} frames at wrong locations:")
    print(f"{'views searched':>15}{'highest':>9}{'1 in 10,000':>15}")
    for view_count, scores in zip(calibration.view_counts, calibration.scores.T, strict=True):
        threshold = thresholds.compute_score(-math.log(REPORTED_PROBABILITY), view_count)
        print(f"{view_count:15,}{scores.max():9.3f}{threshold:15.3f}")
    if calibration.has_floor:
        print("With so few regions or frames, the shipped model's thresholds are the lower limit.")
