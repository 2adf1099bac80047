"""Photo files as upright RGB frames."""

import io
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO

import numpy as np
from PIL import Image

from agcosplace_ros.core.errors import FrameError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.images import downscale_image
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.records import Frame, Geotag
from agcosplace_ros.messages.images import MAX_PIXELS, MIN_SIDE_PX, PILLOW_ERRORS, decode_image
from agcosplace_ros.sources.paths import deduplicate_paths, list_files
from agcosplace_ros.sources.photos.exif import PhotoMetadata, parse_metadata

PHOTO_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff")

_TO_UPRIGHT: dict[int, Callable[[Array], Array]] = {
    1: lambda image: image,
    2: np.fliplr,
    3: lambda image: np.rot90(image, 2),
    4: np.flipud,
    5: lambda image: image.swapaxes(0, 1),
    6: lambda image: np.rot90(image, -1),
    7: lambda image: np.rot90(image, 2).swapaxes(0, 1),
    8: np.rot90,
}


def is_photo(path: Path) -> bool:
    return path.suffix.lower() in PHOTO_SUFFIXES


def find_photos(paths: Iterable[Path]) -> list[Path]:
    """Return the files in `paths`, of any type, and the photos below its directories."""
    return deduplicate_paths(
        file for path in paths for file in list_files(path) if file == path or is_photo(file)
    )


def read_metadata(path: Path) -> PhotoMetadata:
    """Read the metadata without decoding pixels. Raises `FrameError`."""
    try:
        with path.open("rb") as file:
            return _parse_metadata(file, str(path))
    except OSError as error:
        raise _make_read_error(path, error) from error


def read_geotag(path: Path) -> Geotag | None:
    return read_metadata(path).geotag


def read_frame(path: Path | str, max_side_px: int | None = None) -> Frame:
    """Return the photo with its lens, time, tilt and height, but never its position or heading.

    Without `max_side_px`, a large photo is downscaled exactly as in the node.
    """
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise _make_read_error(path, error) from error
    return _decode_frame(data, str(path), max_side_px)


def read_image(path: Path, max_side_px: int) -> Array:
    return read_frame(path, max_side_px).image


def _parse_metadata(file: BinaryIO, name: str) -> PhotoMetadata:
    too_large = FrameError(f"{name}: has over {MAX_PIXELS // 10**6} megapixels. Scale it down.")
    # Pillow warns at half of `MAX_PIXELS`, and of each malformed tag that it skips.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    try:
        image = Image.open(file, formats=("JPEG", "PNG", "TIFF"))
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        return parse_metadata(image)
    except Image.DecompressionBombError as error:
        raise too_large from error
    except PILLOW_ERRORS as error:
        raise FrameError(
            f"{name}: is damaged, or is not a JPEG, PNG or TIFF image. Copy it again."
        ) from error


def _decode_frame(data: bytes, name: str, max_side_px: int | None) -> Frame:
    metadata = _parse_metadata(io.BytesIO(data), name)
    image = _decode_upright_image(data, name, metadata, max_side_px)
    return make_frame(
        image, metadata.stamp_ns, metadata.lens, metadata.R_enu_from_camera, metadata.height_agl_m
    )


def make_frame(
    image: Array,
    stamp_ns: int,
    lens: Lens | None,
    R_enu_from_camera: Array | None,
    height_m: float | None,
) -> Frame:
    return Frame(
        image,
        stamp_ns,
        lens.resize_to(image.shape[1], image.shape[0]) if lens else None,
        None if R_enu_from_camera is None else -R_enu_from_camera[2],
        # A negative height is relative to the take-off point, not to the ground.
        height_m if height_m and height_m > 0 else None,
    )


def _decode_upright_image(
    data: bytes, name: str, metadata: PhotoMetadata, max_side_px: int | None
) -> Array:
    """Decode as a CompressedImage, so that files, bags and the node give identical pixels."""
    try:
        image = decode_image(SimpleNamespace(data=data, format=""), max_side_px or MIN_SIDE_PX)
    except FrameError as error:
        raise FrameError(f"{name}: is damaged or truncated. Copy it again.") from error
    if max_side_px:
        image = downscale_image(image, max_side_px)
    return np.ascontiguousarray(_TO_UPRIGHT[metadata.orientation](image))


def _make_read_error(path: Path | str, error: OSError) -> FrameError:
    return FrameError(f"{path}: {error.strerror}. Check the path and its permissions.")
