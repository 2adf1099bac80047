import numpy as np
import pytest

from agcosplace_ros.core.settings import Settings
from agcosplace_ros.inference.correlation import (
    find_nearest_features,
    find_nearest_rotated_features,
)
from agcosplace_ros.inference.engines import open_feature_extractor
from agcosplace_ros.inference.shipped import get_shipped_weights_path


@pytest.fixture(scope="module", params=["auto", "torchscript"])
def extractor(request):
    weights = get_shipped_weights_path()
    return open_feature_extractor(weights.with_name, weights.name, Settings(engine=request.param))


def test_shuffled_and_rotated_features_are_recovered(extractor):
    rng = np.random.default_rng(0)
    keys = rng.normal(size=(200, 96)).astype(np.float32)
    keys /= np.linalg.norm(keys, axis=1, keepdims=True)
    order, rotations = rng.permutation(200)[:50], np.exp(1j * rng.uniform(-3, 3, 50))
    assert np.array_equal(find_nearest_features(extractor, keys[order], keys), order)

    rotated = (keys[order, 32:64] + 1j * keys[order, 64:]) * rotations[:, None]
    queries = np.hstack([keys[order, :32], rotated.real, rotated.imag]).astype(np.float32)
    best, similarities, measured = find_nearest_rotated_features(extractor, queries, keys)
    assert np.array_equal(best, order)
    assert similarities == pytest.approx(1, abs=1e-4)
    assert measured == pytest.approx(rotations, abs=1e-4)
