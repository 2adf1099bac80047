"""ROS calibration files: camera_calibration's YAML, or a saved `ros2 topic echo` of CameraInfo."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import yaml

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.messages.camera_info import parse_camera_info
from agcosplace_ros.sources.errors import prefix_errors
from agcosplace_ros.sources.text import parse_number, read_text

# A calibration is under 2 kB with about ten brackets. The limits bound the parser's recursion.
MAX_MB = 1
MAX_BRACKETS = 200

_FIRST_KEY = re.compile(r"^[ \t]*[\"'{]*\w+[\"']?[ \t]*:", re.MULTILINE)
_ROI_FIELDS = ("x_offset", "y_offset", "width", "height")


class _StringLoader(yaml.BaseLoader):
    """Builds only strings, lists and dictionaries, whatever tags the file has."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = Counter(key.value.lower() for key, _ in node.value if isinstance(key.value, str))
        if repeated := [key for key, count in keys.items() if count > 1]:
            raise InputError(f"has {repeated[0][:40]!r} twice. Remove one.")
        return super().construct_mapping(node, deep)


def read_calibration(path: Path, rectified: bool = False) -> Lens:
    """With `rectified`, return the lens of the images once image_proc has undistorted them."""
    text = read_text(path, MAX_MB)
    with prefix_errors(path):
        fields = _parse_yaml(text)
        lens = parse_camera_info(_make_camera_info(fields), rectified)
        focal_sigma = _parse_float("focal_length_sigma", fields.get("focal_length_sigma", "0"))
    if lens is None:
        raise InputError(f"{path}: its camera matrix is zero. Calibrate the camera first.")
    if not 0 <= focal_sigma < 1:
        raise InputError(f"{path}: focal_length_sigma is {focal_sigma:g}. Give a fraction below 1.")
    return replace(lens, focal_sigma=max(lens.focal_sigma, focal_sigma))


def _parse_yaml(text: str) -> dict[str, Any]:
    # Starting at the first key skips a title, and OpenCV's invalid %YAML:1.0.
    start = _FIRST_KEY.search(text)
    if not start or text.count("[") + text.count("{") > MAX_BRACKETS:
        raise InputError("is not a calibration. Give the YAML file that camera_calibration saves.")
    try:
        body = text[start.start() :].replace("\N{NO-BREAK SPACE}", " ").expandtabs(2)
        return _lowercase_keys(next(yaml.load_all(body, _StringLoader)))
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        line = text.count("\n", 0, start.start()) + (mark.line if mark else 0) + 1
        raise InputError(f"is not valid YAML near line {line}. Correct it there.") from error


def _lowercase_keys(node: Any) -> dict[str, Any]:
    return {key.lower(): value for key, value in node.items()} if isinstance(node, dict) else {}


def _make_camera_info(fields: dict[str, Any]) -> SimpleNamespace:
    k = _parse_matrix(fields, "camera_matrix", "k", (9,))
    if not k:
        raise InputError("has no camera_matrix. Give the YAML file that camera_calibration saves.")
    if any(k[index] for index in (3, 6, 7)):
        raise InputError(
            "its camera_matrix is transposed. Write it as fx, 0, cx, 0, fy, cy, 0, 0, 1."
        )
    width, height = (_parse_count(fields, f"image_{side}", side) for side in ("width", "height"))
    if not (width and height):
        raise InputError("has no image_width and image_height. Add the size it was calibrated at.")
    roi, model = _lowercase_keys(fields.get("roi")), fields.get("distortion_model", "")
    return SimpleNamespace(
        width=width,
        height=height,
        k=k,
        d=_parse_matrix(fields, "distortion_coefficients", "d", (0, 4, 5, 8, 12, 14)),
        p=_parse_matrix(fields, "projection_matrix", "p", (12,)) or [0] * 12,
        distortion_model=model if isinstance(model, str) else "?",
        binning_x=_parse_count(fields, "binning_x"),
        binning_y=_parse_count(fields, "binning_y"),
        roi=SimpleNamespace(**{name: _parse_count(roi, name) for name in _ROI_FIELDS}),
    )


def _parse_float(name: str, value: Any) -> float:
    number = parse_number(value) if isinstance(value, str) else None
    if number is None:
        shown = repr(value[:20]) if isinstance(value, str) else "a list"
        raise InputError(f"{name} holds {shown} where a number belongs. Correct it.")
    return number


def _parse_count(fields: dict[str, Any], name: str, alias: str = "") -> int:
    number = _parse_float(name, fields.get(name, fields.get(alias, "0")))
    if number < 0 or number % 1:
        raise InputError(f"{name} is {number:g}, which is not a whole number. Correct it.")
    return int(number)


def _parse_matrix(
    fields: dict[str, Any], name: str, alias: str, sizes: tuple[int, ...]
) -> list[float]:
    node = fields.get(name, fields.get(alias))
    if node is None:
        return []
    shape = _lowercase_keys(node)
    data = shape.get("data", node)
    values = data if isinstance(data, list) else [data]
    if declared_size := _parse_count(shape, "rows") * _parse_count(shape, "cols"):
        sizes = tuple(size for size in sizes if size == declared_size) or sizes
    if len(values) not in sizes:
        raise InputError(
            f"{name} has {len(values)} values, not {' or '.join(map(str, sizes))}. "
            "Write decimal points, and put commas between the values."
        )
    return [_parse_float(name, value) for value in values]
