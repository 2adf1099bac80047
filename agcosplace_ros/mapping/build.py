"""Building a map from photos and rasters, or adding them to one."""

import hashlib
import logging
import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.files import check_inputs_untouched
from agcosplace_ros.core.records import Skipped
from agcosplace_ros.inference import engines
from agcosplace_ros.inference.shipped import get_shipped_weights_path
from agcosplace_ros.mapping.assembly import ViewSource, write_map
from agcosplace_ros.mapping.inputs import Inputs, read_inputs
from agcosplace_ros.mapping.models import MapModel, pack_model, reuse_model
from agcosplace_ros.mapping.options import BuildOptions
from agcosplace_ros.mapping.ortho.layer import build_ortho_layer
from agcosplace_ros.mapping.photos.layer import build_photo_layer
from agcosplace_ros.mapping.staging import (
    WORK_FILE,
    UnusableSourceError,
    check_destination,
    stage_map,
)
from agcosplace_ros.mapping.workers import LocalWorkers, Workers
from agcosplace_ros.mapping.workspace import Workspace
from agcosplace_ros.maps.manifest import FORMAT_VERSION, Manifest
from agcosplace_ros.maps.storage.blocks import BlockStore
from agcosplace_ros.maps.store import Map
from agcosplace_ros.sources.rasters.http import is_url

BYTES_PER_TILE, BYTES_PER_PHOTO = 8_500, 400_000
"""Typical sizes on disk, for the estimate that a build prints and checks the free space by."""

Sources = Path | str | Sequence[Path | str]

log = logging.getLogger(__name__)


def build_map(
    sources: Sources, output: Path | str, options: BuildOptions | None = None
) -> list[Skipped]:
    """Return the photos, files and tiles that were left out, each with its reason."""
    return _write_map(sources, Path(output).expanduser(), options or BuildOptions(), None)


def add_to_map(
    map_path: Path | str, sources: Sources, options: BuildOptions | None = None
) -> list[Skipped]:
    """Add to a map of any format, atomically. New imagery replaces the old where they overlap."""
    base, options = Map(map_path), replace(options or BuildOptions(), overwrite=True)
    if options.heights_m and base.ortho:
        raise InputError(
            f"{base.path}: keeps the heights that it was built for. Leave --heights out, or build "
            "it again."
        )
    return _write_map(sources, base.path, options, base)


def _write_map(
    sources: Sources, output: Path, options: BuildOptions, base: Map | None
) -> list[Skipped]:
    options.check_ranges()
    sources = list(map(_expand_source, [sources] if isinstance(sources, str | Path) else sources))
    options = replace(
        options,
        model=Path(options.model).expanduser() if options.model else None,
        dem=_expand_source(options.dem) if options.dem else None,
    )
    check_destination(output, options.overwrite)
    check_inputs_untouched([output], filter(None, [options.model]))
    engines.limit_threads(options.settings)
    with ExitStack() as stack:
        inputs = stack.enter_context(read_inputs(sources, options, base))
        fingerprint = _compute_fingerprint(inputs, options, base)
        work = stack.enter_context(stage_map(output, fingerprint, options.overwrite))
        if base and Manifest.read(output) != base.manifest:
            raise InputError(f"{output}: another command has just changed it. Repeat this one.")
        _check_free_space(inputs, work, output)
        model = _prepare_model(inputs, options, base, work / "map")
        thread_count = engines.get_thread_count(options.settings)
        workers: Workers = LocalWorkers(model, thread_count)
        if options.scheduler:
            workers = stack.enter_context(_connect_to_cluster(options.scheduler, model))
        store = stack.enter_context(closing(BlockStore(work / WORK_FILE, writable=True)))
        return _build_layers(inputs, options, model, Workspace(store, base, thread_count), workers)


def _build_layers(
    inputs: Inputs, options: BuildOptions, model: MapModel, workspace: Workspace, workers: Workers
) -> list[Skipped]:
    manifest, skipped = _start_manifest(inputs, model, workspace.base), list(inputs.skipped)
    view_sources: list[ViewSource] = []
    if inputs.photos:
        manifest, view_sources, left_out = build_photo_layer(
            inputs, options, manifest, model, workspace, workers
        )
        skipped = left_out + skipped
    if inputs.plan:
        manifest, tiles = build_ortho_layer(inputs.plan, inputs.dem, manifest, workspace, workers)
        view_sources += tiles
    if not view_sources:
        raise UnusableSourceError(
            f"{inputs.name}: no usable photo ({skipped[0].name} {skipped[0].reason}). "
            "Give sharp, geotagged photos."
        )
    if not workspace.base:
        centre_m = np.reshape(manifest.bounds_m, (2, 2)).mean(axis=0).round()
        manifest = replace(manifest, origin_utm_m=[*centre_m.tolist(), 0.0])
    write_map(model.directory, manifest, workspace, view_sources)
    return skipped


def _expand_source(source: Path | str) -> Path | str:
    return source if is_url(source) else Path(source).expanduser()


def _compute_fingerprint(inputs: Inputs, options: BuildOptions, base: Map | None) -> str:
    """Covers what the result depends on, and not where or on how many threads it is computed."""
    files = [*inputs.files, options.model or get_shipped_weights_path()]
    states = [(f.resolve(), f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.exists()]
    plan = inputs.plan
    recipe = (
        FORMAT_VERSION,
        states,
        base.manifest.checksums if base else None,
        [photo.name for photo in inputs.photos],
        [(s.raster.fingerprint, s.footprint_m.wkb, s.sigma_m) for s in plan.sources]
        if plan
        else [],
        plan.levels_m if plan else [],
        inputs.dem.fingerprint if inputs.dem else None,
        (options.geotags_only, options.topics, options.settings.engine, options.settings.camera),
    )
    return hashlib.sha256(repr(recipe).encode()).hexdigest()[:16]


def _check_free_space(inputs: Inputs, work: Path, output: Path) -> None:
    """A build holds its blocks twice: in its work file, and then in the shards."""
    byte_count = BYTES_PER_PHOTO * len(inputs.photos)
    if plan := inputs.plan:
        byte_count += BYTES_PER_TILE * plan.view_count
        log.info(
            f"Making about {plan.view_count:,} views of {plan.footprints_m[-1].area / 1e6:,.2f} "
            f"km2, for heights from {plan.lowest_height_m:.0f} m up. That takes about "
            f"{max(byte_count / 1e6, 1):,.0f} MB beside the model."
        )
    needed = 2 * byte_count - sum(path.stat().st_size for path in work.glob(WORK_FILE))
    if needed > (free := shutil.disk_usage(work).free):
        raise InputError(
            f"{output}: building it needs about {needed / 1e6:,.0f} MB, and the disk has "
            f"{free / 1e6:,.0f} MB. Free some space, or build on another disk."
        )


def _prepare_model(
    inputs: Inputs, options: BuildOptions, base: Map | None, directory: Path
) -> MapModel:
    # One image to a thread scales better than all threads on one image.
    settings, needs_matcher = replace(options.settings, threads=1), inputs.plan is not None
    if base:
        model = reuse_model(base, options.model, directory, needs_matcher, settings)
    else:
        read_samples = inputs.read_calibration_images
        model = pack_model(options.model, directory, needs_matcher, read_samples, settings)
    # Opened now, so that a bad model fails at once and the threads share one engine.
    _ = model.descriptor, needs_matcher and model.extractor
    engines.limit_threads(options.settings)
    return model


def _connect_to_cluster(address: str, model: MapModel) -> AbstractContextManager[Workers]:
    if not find_spec("distributed"):
        raise InputError("--scheduler needs Dask. From the checkout, run: pip install '.[cluster]'")
    from agcosplace_ros.mapping.cluster import connect_to_cluster

    return connect_to_cluster(address, model)


def _start_manifest(inputs: Inputs, model: MapModel, base: Map | None) -> Manifest:
    if base:
        return replace(base.manifest, matcher_file=model.matcher_file)
    executable = model.executable_path
    return Manifest(
        zone_number=inputs.zone.number,
        zone_northern=inputs.zone.northern,
        bounds_m=[],
        origin_utm_m=[],
        model_name=model.name,
        descriptor_file=model.descriptor_file,
        descriptor_sha256=engines.compute_sha256(executable) if executable else None,
        matcher_file=model.matcher_file,
    )
