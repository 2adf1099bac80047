"""Nearest-neighbour search between local features, on the engine's device.

The kernels use only operations that numpy and torch share, so one implementation serves both.
"""

from typing import Any

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.inference.engines import LocalFeatureExtractor


def find_nearest_features(extractor: LocalFeatureExtractor, queries: Array, keys: Array) -> Array:
    """Return the index of the most similar row of `keys` for each row of `queries`."""
    return extractor.engine.run_kernel(_find_best_products, queries, keys)


def find_nearest_rotated_features(
    extractor: LocalFeatureExtractor, queries: Array, keys: Array
) -> tuple[Array, Array, Array]:
    """Match coarse features at any heading.

    Returns, for each row of `queries`: the index of the best row of `keys`, their similarity, and
    the rotation from that key to the query as a unit complex number.
    """
    start = extractor.layout.invariant_width
    middle = start + extractor.layout.equivariant_width
    rotated_keys = np.hstack([-keys[:, middle:], keys[:, start:middle]])
    best = extractor.engine.run_kernel(_find_best_rotated_products, queries, keys, rotated_keys)
    products = queries * keys[best]
    cosine = products[:, start:].sum(axis=1)
    sine = (queries[:, start:] * rotated_keys[best]).sum(axis=1)
    similarity = products[:, :start].sum(axis=1) + np.hypot(cosine, sine)
    return best, similarity, np.exp(1j * np.arctan2(sine, cosine))


def _find_best_products(queries: Any, keys: Any) -> Any:
    return (queries @ keys.T).argmax(1)


def _find_best_rotated_products(queries: Any, keys: Any, rotated_keys: Any) -> Any:
    """`rotated_keys` holds the equivariant part of `keys`, rotated by 90 degrees."""
    start = keys.shape[1] - rotated_keys.shape[1]
    scores, sine = queries[:, start:] @ keys[:, start:].T, queries[:, start:] @ rotated_keys.T
    scores *= scores
    sine *= sine
    scores += sine
    scores **= 0.5
    scores += queries[:, :start] @ keys[:, :start].T
    return scores.argmax(1)
