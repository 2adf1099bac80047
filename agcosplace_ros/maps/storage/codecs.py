"""The keys and encodings of stored blocks. All of them are part of the map format."""

import zlib

import cv2
import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.images import decode_jpeg
from agcosplace_ros.maps.storage.blocks import Block

BLOCK_PX = 256
IMAGERY, FEATURES, TERRAIN = "ground", "features", "terrain"
THUMBNAIL, KEYPOINTS, LANDMARKS = "picture", "keypoints", "anchors"
KINDS = IMAGERY, FEATURES, TERRAIN, THUMBNAIL, KEYPOINTS, LANDMARKS
NODATA_GREY = 118
"""Near the ImageNet mean, so that missing imagery is a neutral input to the network."""
JPEG_QUALITY = 82
"""With `FEATURE_STEP`, keeps a map of 0.5 m imagery under 4 MB for each square kilometre."""
FEATURE_STEP = 1 / 24
"""A 96-wide unit feature quantized in these steps keeps a cosine of 0.993 with the original."""
FORMAT_1_FEATURE_STEP = 1 / 254
TERRAIN_STEP_M = 0.05
"""Below the error of any airborne DEM."""


def make_key(kind: str, *indices: int) -> str:
    """`indices` are a photo's view, or (level, column, row), without the level for terrain."""
    return "/".join([kind, *map(str, indices)])


def encode_imagery(rgba: Array, sigma_m: float | None) -> Block:
    valid = rgba[..., 3] > 0
    bgr = cv2.cvtColor(rgba, cv2.COLOR_RGBA2BGR)
    bgr[~valid] = NODATA_GREY
    options = [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY, cv2.IMWRITE_JPEG_OPTIMIZE, 1]
    block = {"jpeg": cv2.imencode(".jpg", bgr, options)[1].ravel()}
    if not valid.all():
        block["valid_deflated"] = _deflate(np.packbits(valid))
    return block if sigma_m is None else block | {"sigma_m": np.array(sigma_m)}


def decode_imagery(block: Block) -> Array:
    """Return RGBA pixels; alpha is zero where there is no imagery."""
    rgba = cv2.cvtColor(decode_jpeg(block["jpeg"]), cv2.COLOR_RGB2RGBA)
    bits = _inflate(block["valid_deflated"], "u1") if "valid_deflated" in block else None
    if (bits := block.get("valid", bits)) is not None:
        rgba[..., 3] = 255 * np.unpackbits(bits).reshape(BLOCK_PX, BLOCK_PX)
    return rgba


def encode_features(features: Array) -> Block:
    steps = np.round(features / FEATURE_STEP).astype(np.int8)
    return {"deflated": _deflate(steps, zlib.Z_HUFFMAN_ONLY), "shape": np.array(steps.shape)}


def decode_features(block: Block) -> Array:
    if "coarse" in block:
        return block["coarse"] * np.float32(FORMAT_1_FEATURE_STEP)
    return _inflate(block["deflated"], "i1").reshape(block["shape"]) * np.float32(FEATURE_STEP)


def encode_terrain(altitudes_m: Array) -> Block:
    """Differences along both axes are mostly zero on smooth ground, and deflate well."""
    valid = np.isfinite(altitudes_m)
    steps = np.round(np.where(valid, altitudes_m, 0) / TERRAIN_STEP_M).astype(np.int32)
    differences = np.diff(np.diff(steps, axis=0, prepend=0), axis=1, prepend=0).astype("<i4")
    byte_planes = differences.view(np.uint8).reshape(-1, 4).T
    return {"deflated": _deflate(byte_planes), "valid_deflated": _deflate(np.packbits(valid))}


def decode_terrain(block: Block) -> Array:
    """Return float32 altitudes, NaN where there are none."""
    if "altitude_m" in block:
        return block["altitude_m"]
    shape = BLOCK_PX, BLOCK_PX
    differences = _inflate(block["deflated"], "u1").reshape(4, -1).T.copy().view("<i4")
    altitudes_m = differences.reshape(shape).cumsum(axis=0).cumsum(axis=1) * TERRAIN_STEP_M
    valid = np.unpackbits(_inflate(block["valid_deflated"], "u1")).reshape(shape)
    return np.where(valid, altitudes_m, np.nan).astype(np.float32)


def _deflate(array: Array, strategy: int = zlib.Z_DEFAULT_STRATEGY) -> Array:
    compressor = zlib.compressobj(strategy=strategy)
    return np.frombuffer(compressor.compress(array.tobytes()) + compressor.flush(), np.uint8)


def _inflate(data: Array, dtype: str) -> Array:
    """The output is bounded, because a map is untrusted input."""
    return np.frombuffer(zlib.decompressobj().decompress(data.tobytes(), 1 << 20), dtype)
