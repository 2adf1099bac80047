"""Train or fine-tune the network. Repeat the command to resume a run that was interrupted.

The aerial preset learns from GeoTIFFs and geotagged survey photos. The paper preset holds the
paper's tables 1 to 3, and reads a directory in the SF-XL layout, with train/ and val/ in it.
"""

import argparse
import sys
from pathlib import Path

from agcosplace_ros.cli.thresholds import add_imagery_arguments, calibrate_weights, read_scenes
from agcosplace_ros.core import configuration
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.inference.shipped import get_shipped_weights_path
from agcosplace_ros.network.catalogue import MODELS, normalize_model_name
from agcosplace_ros.training.settings import PRESETS, Schedule


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", type=Path, nargs="+", metavar="DATA", help="Files or directories of imagery.")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="The run directory.")
    add("--overwrite", action="store_true", help="Start afresh over an earlier run in DIR.")
    add(
        "--preset",
        type=str.lower,
        choices=["aerial", "paper"],
        default="aerial",
        help="The recipe (default: aerial).",
    )
    add(
        "--model",
        type=normalize_model_name,
        choices=list(MODELS),
        default="AGResNet18",
        metavar="NAME",
        help=f"One of {', '.join(MODELS)} (default: %(default)s).",
    )
    add("--no-attention", action="store_true", help="The model without its attentional layer.")
    add(
        "--from",
        dest="start_from",
        metavar="WEIGHTS",
        help="Fine-tune this file, or 'shipped' (default: start from ImageNet).",
    )
    add("--cpu", action="store_true", help="Use no GPU.")
    groups = {
        name: parser.add_argument_group(name) for name in ("schedule", "aerial only", "paper only")
    }
    groups["aerial only"].add_argument(
        "--hold-out",
        default="",
        metavar="PATTERN",
        help="Validate on files with names like 'north_*' (default: one end of the site).",
    )
    add_imagery_arguments(groups["aerial only"])
    groups["aerial only"].add_argument(
        "--train-stem",
        action="store_true",
        help="Train the first layers too. It needs tens of square kilometres, and a GPU.",
    )
    groups["paper only"].add_argument(
        "--validation",
        type=Path,
        metavar="DIR",
        help="A directory with database/ and queries/ (default: DATA/val).",
    )
    defaults = {
        preset: configuration.flatten_settings(settings) for preset, settings in PRESETS.items()
    }
    for declared in configuration.list_declarations(PRESETS["paper"]):
        name, shared = declared.name, declared.name in defaults["aerial"]
        preset_defaults = ", ".join(
            f"{p}: {values[name]:g}" for p, values in defaults.items() if shared
        )
        groups["schedule" if shared else "paper only"].add_argument(
            "--" + name.replace("_", "-"),
            metavar="N",
            help=f"{declared.help} ({preset_defaults or f'default: {declared.default}'})",
        )


def run(args: argparse.Namespace) -> int:
    settings = _build_training_settings(args)

    from agcosplace_ros.training.run_directory import BEST_FILE
    from agcosplace_ros.training.start import TrainingRequest, train

    start = (
        get_shipped_weights_path() if str(args.start_from).lower() == "shipped" else args.start_from
    )
    history = train(
        TrainingRequest(
            args.data,
            args.output,
            settings,
            model=args.model.rpartition("AG")[2] if args.no_attention else args.model,
            start_from=Path(start) if start else None,
            hold_out=args.hold_out,
            validation=args.validation,
            image_directories=tuple(args.images),
            train_stem=args.train_stem,
            max_memory_gb=args.max_memory_gb,
            cpu_only=args.cpu,
            overwrite=args.overwrite,
        )
    )
    if history:
        epoch = history.best_step // settings.steps_per_epoch
        description = f"epoch {epoch}" if epoch else "the starting weights, which no epoch beat"
        recall = history.recalls[history.best_step]["R@1"]
        print(f"{args.output / BEST_FILE}: {description}, with a validation R@1 of {recall:.1f}.")
        if args.preset == "aerial":
            _calibrate_best_weights(args, args.output / BEST_FILE, settings.seed)
    return 0


def _calibrate_best_weights(args: argparse.Namespace, path: Path, seed: int) -> None:
    from agcosplace_ros.training.thresholds.calibration import TooLittleImageryError

    try:
        if args.threshold_frames > 0:
            calibrate_weights(path, path, read_scenes(args), args.threshold_frames, seed)
            return
    except TooLittleImageryError as error:
        print(error, file=sys.stderr)
    print(f"{path}: is not calibrated, so it has strict thresholds that cost some fixes.")


def _build_training_settings(args: argparse.Namespace) -> Schedule:
    fine_tuning = args.preset == "aerial" and args.start_from
    preset = PRESETS["aerial with --from" if fine_tuning else args.preset]
    overrides = {
        name: value
        for name in configuration.flatten_settings(PRESETS["paper"])
        if (value := getattr(args, name)) is not None
    }
    inapplicable = [name for name in overrides if not hasattr(preset, name)]
    other_flags = ["hold_out", "images", "train_stem"] if args.preset == "paper" else ["validation"]
    inapplicable += [name for name in other_flags if getattr(args, name)]
    if inapplicable:
        raise InputError(
            f"--{inapplicable[0].replace('_', '-')} does not apply to the {args.preset} preset. "
            "Leave it out, or change --preset."
        )
    return configuration.build_settings(
        type(preset), configuration.flatten_settings(preset) | overrides
    )
