import numpy as np
import pytest

from agcosplace_ros.maps.storage import codecs


def test_terrain_keeps_its_holes_cliffs_and_extremes():
    altitudes_m = np.random.default_rng(0).uniform(-430, 8848, (256, 256)).astype("f4")
    altitudes_m[10:40, 200:] = np.nan
    decoded_m = codecs.decode_terrain(codecs.encode_terrain(altitudes_m))
    np.testing.assert_allclose(decoded_m, altitudes_m, atol=0.026)


def test_features_keep_their_direction():
    features = np.random.default_rng(0).normal(size=(16, 16, 96))
    features[0, 0] = -np.eye(96)[0]
    features /= np.linalg.norm(features, axis=2, keepdims=True)
    decoded = codecs.decode_features(codecs.encode_features(features))
    cosines = (decoded * features).sum(axis=2) / np.linalg.norm(decoded, axis=2)
    assert cosines.mean() == pytest.approx(0.993, abs=0.002)
    assert cosines.min() > 0.985


def test_imagery_keeps_its_colours_and_its_exact_mask():
    rgba = np.full((256, 256, 4), (200, 90, 30, 255), np.uint8)
    rgba[:101, :57, 3] = 0
    decoded = codecs.decode_imagery(codecs.encode_imagery(rgba, 5.0))
    assert np.array_equal(decoded[..., 3], rgba[..., 3])
    assert decoded[200, 200] == pytest.approx(rgba[200, 200], abs=3)
