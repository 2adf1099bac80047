"""Writing a model to a directory in the data-only form that a map stores."""

import filecmp
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.images import resize_image
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.inference import engines
from agcosplace_ros.inference.shipped import get_shipped_weights_path
from agcosplace_ros.mapping.staging import link_or_copy
from agcosplace_ros.maps.store import Map
from agcosplace_ros.network.archives import is_executable_model

MODEL_FILE = "model.safetensors"
ADDED_MATCHER_FILE = "aerial-added.safetensors"
"""For the shipped model, in a map that already has other weights under its name."""
MODEL_SUFFIXES = (".onnx", ".safetensors")


@dataclass(frozen=True)
class MapModel:
    """The model files in `directory`. Their engines open on first use."""

    directory: Path
    settings: Settings
    name: str
    descriptor_file: str | None
    executable_path: Path | None
    """A user's own executable descriptor, in place of `descriptor_file`."""
    matcher_file: str | None

    @cached_property
    def descriptor(self) -> engines.Descriptor:
        if self.executable_path:
            return engines.open_custom_descriptor(self.executable_path, self.settings)
        assert self.descriptor_file
        get_path = self.directory.joinpath
        return engines.open_stored_descriptor(get_path, self.descriptor_file, self.settings)

    @cached_property
    def extractor(self) -> engines.LocalFeatureExtractor:
        assert self.matcher_file
        get_path = self.directory.joinpath
        return engines.open_feature_extractor(get_path, self.matcher_file, self.settings)

    def list_files(self) -> list[Path]:
        stored = [path for path in self.directory.iterdir() if path.suffix in MODEL_SUFFIXES]
        return stored + ([self.executable_path] if self.executable_path else [])

    def __getstate__(self) -> dict[str, Any]:
        """An open engine cannot be pickled."""
        return {field.name: getattr(self, field.name) for field in fields(self)}


def pack_model(
    path: Path | None,
    directory: Path,
    needs_matcher: bool,
    read_samples: Callable[[], Sequence[Array]],
    settings: Settings,
) -> MapModel:
    """A model with no local features of its own uses the shipped model's for orthophotos."""
    shipped_name = get_shipped_weights_path().name
    model = MapModel(directory, settings, path.name if path else shipped_name, None, None, None)
    if path is None:
        model = replace(model, descriptor_file=_copy_shipped(directory, shipped_name, "descriptor"))
    elif not path.is_file():
        raise InputError(f"{path}: no such model file. Check the path.")
    elif is_executable_model(path):
        model = replace(model, executable_path=path)
    else:
        has_matcher = _convert_model(path, directory, needs_matcher, read_samples())
        matcher_file = MODEL_FILE if has_matcher else None
        model = replace(model, descriptor_file=MODEL_FILE, matcher_file=matcher_file)
    if needs_matcher and not model.matcher_file:
        model = replace(model, matcher_file=_copy_shipped(directory, shipped_name, "matcher"))
    return model


def reuse_model(
    base: Map, path: Path | None, directory: Path, needs_matcher: bool, settings: Settings
) -> MapModel:
    """Take the model of `base`, since descriptors of different models cannot be compared."""
    manifest = base.manifest
    if manifest.descriptor_file and path:
        raise InputError(f"{base.path}: holds its own model. Leave --model out.")
    if not manifest.descriptor_file and not (
        path and path.is_file() and engines.compute_sha256(path) == manifest.descriptor_sha256
    ):
        raise InputError(
            f"{base.path}: was built with {manifest.model_name}, which a map cannot carry. Name "
            "that same file with --model."
        )
    for weights in {manifest.descriptor_file, manifest.matcher_file} - {None}:
        for name in manifest.checksums:
            if name.startswith(Path(str(weights)).stem) and not (directory / name).exists():
                link_or_copy(base.get_verified_path(name), directory / name)
    matcher_file = manifest.matcher_file
    if needs_matcher and not matcher_file:
        shipped = get_shipped_weights_path()
        stored = directory / shipped.name
        is_taken = stored.exists() and not filecmp.cmp(stored, shipped, shallow=False)
        name = ADDED_MATCHER_FILE if is_taken else shipped.name
        matcher_file = _copy_shipped(directory, name, "matcher")
    return MapModel(
        directory, settings, manifest.model_name, manifest.descriptor_file, path, matcher_file
    )


def open_descriptor(
    path: Path | None, read_samples: Callable[[], Sequence[Array]], settings: Settings
) -> engines.Descriptor:
    """Open the descriptor exactly as a map built with this model would run it."""
    with tempfile.TemporaryDirectory() as scratch:
        return pack_model(path, Path(scratch), False, read_samples, settings).descriptor


def _copy_shipped(directory: Path, name: str, part: str) -> str:
    weights = get_shipped_weights_path()
    graph = weights.with_name(engines.get_graph_name(weights.name, part))
    for source, target in (weights, name), (graph, engines.get_graph_name(name, part)):
        if not (directory / target).exists():
            shutil.copyfile(source, directory / target)
    return name


def _convert_model(
    path: Path, directory: Path, needs_matcher: bool, samples: Sequence[Array]
) -> bool:
    """Return whether it wrote a matcher as well as the descriptor."""
    from agcosplace_ros.network.export import export_int8
    from agcosplace_ros.network.weights import load_model, save_model

    model = load_model(path)
    save_model(model, directory / MODEL_FILE)
    side_px = model.architecture.image_px
    inputs = [resize_image(sample, side_px, side_px) for sample in samples]
    with_matcher = needs_matcher and model.architecture.local_features
    for part in ["descriptor", "matcher"] if with_matcher else ["descriptor"]:
        export_int8(model, directory / engines.get_graph_name(MODEL_FILE, part), part, inputs)
    return with_matcher
