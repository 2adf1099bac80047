"""Entry point of training: opens the run directory, data and model, then runs the loop."""

import hashlib
import sys
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.inference.metadata import THRESHOLDS_KEY, read_shipped_thresholds
from agcosplace_ros.network.architecture import Architecture
from agcosplace_ros.network.catalogue import MODELS, format_model_name
from agcosplace_ros.network.model import AGCosPlace
from agcosplace_ros.network.weights import load_imagenet_model, load_initial_model
from agcosplace_ros.training.aerial.data import read_aerial_data
from agcosplace_ros.training.aerial.recipe import AERIAL_ARCHITECTURE, AerialRecipe
from agcosplace_ros.training.distributed import DistributedContext, open_distributed_context
from agcosplace_ros.training.loop import Trainer
from agcosplace_ros.training.paper.recipe import PaperRecipe, open_paper_data
from agcosplace_ros.training.recipe import Recipe
from agcosplace_ros.training.run_directory import RUN_FILES, History, open_run_directory
from agcosplace_ros.training.settings import DEFAULT_MAX_MEMORY_GB, PaperSettings, Schedule
from agcosplace_ros.training.thresholds.tails import make_uncalibrated_thresholds


@dataclass(frozen=True)
class TrainingRequest:
    data: list[Path]
    output: Path
    settings: Schedule
    """`PaperSettings` chooses the paper's recipe, and a plain `Schedule` the aerial one."""
    model: str = "AGResNet18"
    start_from: Path | None = None
    hold_out: str = ""
    validation: Path | None = None
    image_directories: tuple[Path, ...] = ()
    train_stem: bool = False
    max_memory_gb: float = DEFAULT_MAX_MEMORY_GB
    cpu_only: bool = False
    overwrite: bool = False

    @property
    def preset(self) -> str:
        return "paper" if isinstance(self.settings, PaperSettings) else "aerial"


def train(request: TrainingRequest) -> History | None:
    """Start or resume the run. Under torchrun, only rank 0 returns the history."""
    architecture = _select_architecture(request)
    with open_distributed_context(request.cpu_only) as context, ExitStack() as stack:
        directory = None
        if context.is_main_process:
            directory = stack.enter_context(open_run_directory(request.output, request.overwrite))
        configuration = _collect_configuration(request, architecture, context)
        if directory:
            directory.check_configuration(configuration)
        recipe = _make_recipe(request, architecture, context.device, stack)
        data = f"{recipe.summary} (digest {recipe.data_digest[:12]})"
        if context.broadcast_value(data) != data:
            raise InputError(f"{request.data[0]}: differs between machines. Copy it again.")
        if directory:
            directory.check_configuration({"data": data})
            print(f"Training {configuration['model']} on {recipe.summary}.", file=sys.stderr)
        trainer = Trainer(recipe, request.settings, context, directory)
        history = trainer.run_training(validate_first=request.start_from is not None)
    return history if context.is_main_process else None


def _select_architecture(request: TrainingRequest) -> Architecture:
    base, image_px = MODELS[request.model], request.settings.image_px
    if request.preset == "paper":
        return replace(base, image_px=image_px)
    if base.backbone != AERIAL_ARCHITECTURE.backbone or base.position_encoding:
        raise InputError(
            f"--model {request.model}: the aerial preset trains AGResNet18 or ResNet18. "
            "Choose one of those, or --preset paper."
        )
    if image_px % 16:
        raise InputError(f"--image-px {image_px}: the aerial preset needs a multiple of 16.")
    return replace(AERIAL_ARCHITECTURE, attention=base.attention, image_px=image_px)


def _collect_configuration(
    request: TrainingRequest, architecture: Architecture, context: DistributedContext
) -> dict[str, object]:
    """Return everything except the data that determines the result. The keys are stored."""
    batch_size, start = request.settings.batch_size, "ImageNet"
    if batch_size % context.world_size or batch_size < 2 * context.world_size:
        raise InputError(
            f"--batch-size {batch_size} cannot be shared between {context.world_size} processes. "
            f"Use a multiple of {context.world_size}, at least {2 * context.world_size}."
        )
    if request.start_from:
        if request.start_from.resolve() in [(request.output / n).resolve() for n in RUN_FILES]:
            raise InputError(f"{request.start_from}: this run would replace it. Give another -o.")
        start = f"sha256 {hashlib.sha256(request.start_from.read_bytes()).hexdigest()[:12]}"
    return {
        "preset": request.preset,
        "model": format_model_name(architecture),
        "start": start,
        "processes": context.world_size,
        # None equals the missing key of a run from version 0.1.0.
        "train_stem": request.train_stem or None,
        # The field names are the command's flags, so they are stable.
        **asdict(request.settings),
    }


def _make_recipe(
    request: TrainingRequest, architecture: Architecture, device: torch.device, stack: ExitStack
) -> Recipe:
    """The data is read first, so that its errors are reported before any download."""
    settings = request.settings
    if isinstance(settings, PaperSettings):
        if len(request.data) > 1:
            raise InputError(
                "The paper preset reads one directory. Give the one that holds train/."
            )
        paper = stack.enter_context(open_paper_data(request.data[0], request.validation, settings))
        return PaperRecipe(_initialize_model(request, architecture), paper, settings)
    aerial = read_aerial_data(
        request.data, request.hold_out, request.max_memory_gb, request.image_directories
    )
    for skip in aerial.skipped:
        print(f"skipped {skip.name}: {skip.reason}", file=sys.stderr)
    model = _initialize_model(request, architecture)
    # Every checkpoint carries these until it is calibrated: training invalidates earlier ones.
    thresholds = make_uncalibrated_thresholds(read_shipped_thresholds())
    model.extra_metadata[THRESHOLDS_KEY] = thresholds.to_json()
    return AerialRecipe(
        model, aerial.training, aerial.validation, settings, device, request.train_stem
    )


def _initialize_model(request: TrainingRequest, architecture: Architecture) -> AGCosPlace:
    torch.manual_seed(request.settings.seed)
    if request.start_from:
        return load_initial_model(request.start_from, architecture)
    return load_imagenet_model(architecture)
