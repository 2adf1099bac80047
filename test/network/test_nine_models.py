import shutil

import numpy as np
import pytest
import torch
from training_data import write_random_weights

from agcosplace_ros.core.geo import compute_distance_m
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.localize.localizer import Localizer
from agcosplace_ros.mapping.build import BuildOptions, build_map
from agcosplace_ros.network.catalogue import MODELS
from agcosplace_ros.network.model import AGCosPlace, InferenceModule
from agcosplace_ros.network.weights import load_model
from agcosplace_ros.sources.photos.reader import read_frame


@pytest.mark.parametrize("name", MODELS)
def test_model_maps_a_frame_to_a_descriptor(name):
    """On the meta device, which checks every shape and allocates no weights."""
    with torch.device("meta"):
        model = AGCosPlace(MODELS[name])
        descriptors = InferenceModule(model, "descriptor")(torch.zeros(2, 512, 512, 3))
    assert descriptors.shape == (2, 512)
    assert any(key.startswith("attention") for key in model.state_dict()) == ("AG" in name)


# These three hold every kind of layer; the other six repeat or omit some.
@pytest.mark.parametrize("name", ["PE+AGResNet18", "ResNet50", "VGG16"])
def test_map_runs_the_named_model_and_localizes_with_it(name, written_survey, tmp_path):
    photos = list(written_survey.truth)[::9]
    weights = write_random_weights(tmp_path / "model.safetensors", name, image_px=32)
    build_map(photos, tmp_path / "map", BuildOptions(model=weights, geotags_only=True))
    module = InferenceModule(load_model(weights), "descriptor")
    weights.unlink()
    # With top_k=1 only the retrieved photo is matched, so a wrong retrieval gives no fix.
    localizer = Localizer.open(tmp_path / "map", Settings(top_k=1))
    for photo in photos:
        frame, truth = read_frame(photo), written_survey.truth[photo]
        with torch.no_grad():
            pixels = torch.from_numpy(localizer.descriptor.resize_input(frame.image)[None])
            expected = module(pixels).numpy()
        assert np.vdot(localizer.descriptor.describe_images([frame.image]), expected) > 0.95
        result = localizer.process(frame)
        assert [localizer.map.get_view_name(candidate.view) for candidate in result.candidates] == [
            photo.name
        ]
        position = result.fix.latitude, result.fix.longitude
        error_m = compute_distance_m(position, (truth.latitude, truth.longitude))
        assert error_m < 3 * result.fix.sigma_m
    shutil.rmtree(tmp_path / "map")
