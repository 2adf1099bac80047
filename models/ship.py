"""Turn a trained aerial model into the shipped files: whiten it, calibrate it and quantize it.

python models/ship.py WEIGHTS DATA... [--images DIR...] --hold-out PATTERN
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from agcosplace_ros.cli.thresholds import add_imagery_arguments, calibrate_weights
from agcosplace_ros.inference.engines import get_graph_name
from agcosplace_ros.inference.shipped import get_shipped_weights_path
from agcosplace_ros.network.export import OUTPUT_NAMES, export_int8
from agcosplace_ros.network.weights import load_model, save_model
from agcosplace_ros.training.aerial.data import read_aerial_data
from agcosplace_ros.training.aerial.recipe import AerialRecipe
from agcosplace_ros.training.aerial.rendering.pairs import PairBatch
from agcosplace_ros.training.settings import PRESETS

BATCH_COUNT, BATCH_PAIRS = 160, 64
"""10,240 pairs, 20 times the 512 dimensions of the covariance that they estimate."""
SHRINKAGE = 3.0
"""Added to each eigenvalue, as a multiple of their mean. Chosen on claremont and seneca."""


@torch.no_grad()
def whiten_descriptor(recipe: AerialRecipe) -> None:
    """Refit the last layer to whiten the difference between two views of one location.

    A batch has so few locations that training separates them in a few dozen dimensions and lets
    the others collapse. A map has thousands of locations and needs every dimension.
    """
    model = recipe.eval().model

    def pool_features(batch: PairBatch) -> Sequence[torch.Tensor]:
        cells = model.attention(model.backbone(recipe.normalize_images(batch)))
        return model.aggregation[:3](cells).cpu().chunk(2)

    pooled = [pool_features(recipe.render_batch(BATCH_PAIRS)) for _ in range(BATCH_COUNT)]
    tiles, frames = (torch.cat(side) for side in zip(*pooled, strict=True))
    variances, directions = torch.linalg.eigh(torch.cov((tiles - frames).double().T))
    weight = (directions / (variances + SHRINKAGE * variances.mean()).sqrt()).T
    # Scaled like the trained weights, so that fine-tuning can use the same learning rate.
    weight = (weight * model.aggregation[3].weight.std().item() / weight.std()).float()
    bias = -weight @ torch.cat([tiles, frames]).mean(dim=0)
    model.aggregation[3].load_state_dict({"weight": weight, "bias": bias})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--hold-out", required=True)
    add_imagery_arguments(parser)
    args = parser.parse_args()
    data = read_aerial_data(args.data, args.hold_out, args.max_memory_gb, args.images)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model, shipped_path = load_model(args.weights), get_shipped_weights_path()
    recipe = AerialRecipe(model, data.training, data.validation, PRESETS["aerial"], device)
    torch.manual_seed(0)
    whiten_descriptor(recipe.to(device))
    images = recipe.render_batch(BATCH_PAIRS // 2).images
    samples = list((255 * images).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy())
    with tempfile.TemporaryDirectory() as directory:
        save_model(model, whitened_path := Path(directory, shipped_path.name), half=True)
        scenes = data.training + data.validation
        calibrate_weights(whitened_path, shipped_path, scenes, args.threshold_frames, seed=0)
    for part in OUTPUT_NAMES:
        graph_path = shipped_path.with_name(get_graph_name(shipped_path.name, part))
        export_int8(load_model(shipped_path), graph_path, part, samples)


if __name__ == "__main__":
    main()
