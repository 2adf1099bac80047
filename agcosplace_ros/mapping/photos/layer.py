"""The steps that build the photo layer."""

import logging
from dataclasses import replace

import cv2
import numpy as np

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.geo import Array, compute_camera_heading_deg
from agcosplace_ros.core.records import Skipped
from agcosplace_ros.localize.preprocessing import compute_lens_signature
from agcosplace_ros.mapping.assembly import ViewSource
from agcosplace_ros.mapping.inputs import Inputs
from agcosplace_ros.mapping.models import MapModel
from agcosplace_ros.mapping.options import BuildOptions
from agcosplace_ros.mapping.photos.landmarks import Registration, compute_footprint
from agcosplace_ros.mapping.photos.registration import SurveyRegistration
from agcosplace_ros.mapping.photos.survey_images import SurveyImages, read_survey_images
from agcosplace_ros.mapping.workers import Workers
from agcosplace_ros.mapping.workspace import Workspace
from agcosplace_ros.maps.manifest import Manifest
from agcosplace_ros.maps.storage.blocks import BlockStore
from agcosplace_ros.maps.storage.codecs import KEYPOINTS, LANDMARKS, THUMBNAIL, make_key
from agcosplace_ros.maps.views import NO_LEVEL, ViewTable

log = logging.getLogger(__name__)


def build_photo_layer(
    inputs: Inputs,
    options: BuildOptions,
    manifest: Manifest,
    model: MapModel,
    workspace: Workspace,
    workers: Workers,
) -> tuple[Manifest, list[ViewSource], list[Skipped]]:
    """Register and store the photos. Return the new manifest, the views and what is left out."""
    images, skipped = read_survey_images(inputs.photos, inputs.zone, model.descriptor, workspace)
    if not len(images):
        return manifest, [], skipped
    # Photo ids and submap ids both continue after the base map's photos.
    first_id = len(workspace.base.photos) if workspace.base else 0
    survey = SurveyRegistration(images, workspace.store, first_id)
    survey.register_photos(None if options.geotags_only else workers)
    skipped += survey.skipped
    if not (indices := sorted(survey.registrations)):
        return manifest, [], skipped
    _check_sigmas(inputs, options, np.array([survey.read_landmarks(i).sigma_m for i in indices]))
    views = ViewTable.concatenate(
        [
            _store_photo(workspace.store, images, survey, index, photo_id)
            for photo_id, index in enumerate(indices, first_id)
        ]
    )

    def read_descriptors(rows: Array) -> tuple[Array, Array]:
        keys = (images[indices[row]].cache_key for row in rows)
        descriptors = [workspace.store[key]["place_descriptors"] for key in keys]
        return np.array([len(variants) for variants in descriptors]), np.vstack(descriptors)

    source = ViewSource(views, first_id + np.arange(len(views)), read_descriptors)
    return _update_manifest(manifest, views, survey), [source], skipped


def _check_sigmas(inputs: Inputs, options: BuildOptions, sigmas_m: Array) -> None:
    limit_m = options.settings.max_sigma_m
    is_too_uncertain = sigmas_m >= limit_m
    cause = f"photos have a position sigma above the {limit_m:g} m that a fix may have"
    if is_too_uncertain.all():
        raise InputError(
            f"{inputs.name}: all {cause}: at least {sigmas_m.min():.0f} m. Use better geotags, or "
            "raise --max-sigma-m, both here and in flight."
        )
    if is_too_uncertain.any():
        log.warning(f"{is_too_uncertain.sum()} of {len(sigmas_m)} {cause}, so they give none.")


def _store_photo(
    store: BlockStore, images: SurveyImages, survey: SurveyRegistration, index: int, photo_id: int
) -> ViewTable:
    image, registration = images[index], survey.registrations[index]
    footprint = compute_footprint(registration)
    name = np.frombuffer(image.name.encode(errors="backslashreplace"), np.uint8)
    thumbnail = {"name": name, "jpeg": store[image.cache_key]["jpeg"], **footprint}
    store.write_blocks(
        {
            make_key(THUMBNAIL, photo_id): thumbnail,
            make_key(KEYPOINTS, photo_id): images.read_keypoints(index).to_block(),
            make_key(LANDMARKS, photo_id): survey.read_landmarks(index).to_block(),
        }
    )
    return _make_view_row(registration, footprint.get("corners_m"), survey.overlap_radius_m)


def _make_view_row(
    registration: Registration, corners_m: Array | None, radius_m: float
) -> ViewTable:
    """A photo with no footprint takes the square whose diagonal is the survey's overlap radius."""
    centre_m, side_m = registration.position_m[:2], radius_m / 1.4
    if corners_m is not None:
        centre_m = corners_m.mean(axis=0)
        side_m = cv2.contourArea((corners_m - centre_m).astype("f4")) ** 0.5
    pose = registration.pose
    heading_deg = compute_camera_heading_deg(pose.R_map_from_camera) if pose else np.nan
    return ViewTable(
        position_m=np.array([registration.position_m]),
        grid_heading_deg=np.array([heading_deg], np.float32),
        footprint_centre_m=np.array([centre_m]),
        footprint_side_m=np.array([side_m], np.float32),
        registration=np.array([registration.method], np.int8),
        level=np.array([NO_LEVEL], np.int8),
    )


def _update_manifest(manifest: Manifest, views: ViewTable, survey: SurveyRegistration) -> Manifest:
    centres_m, radii_m = views.footprint_centre_m, views.footprint_side_m[:, None] / 2
    extremes_m: Array = np.vstack(
        [centres_m - radii_m, centres_m + radii_m, views.position_m[:, :2]]
    )
    known_signatures = [record["signature"] for record in manifest.lenses]
    new_lenses = [
        {"signature": signature, "lens": refined.to_json()}
        for nominal, refined in survey.lenses.items()
        if (signature := compute_lens_signature(nominal)) not in known_signatures
    ]
    return replace(
        manifest.extend_bounds(extremes_m),
        overlap_reach_m=max(manifest.overlap_reach_m, survey.overlap_radius_m),
        lenses=manifest.lenses + new_lenses,
    )
