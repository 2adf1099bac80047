"""Structure from motion with pycolmap, on our own keypoints. The result is not georeferenced."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pycolmap

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.core.parallel import map_in_parallel
from agcosplace_ros.localize.photos.keypoints import match_keypoints
from agcosplace_ros.localize.pose import Pose
from agcosplace_ros.mapping.photos.landmarks import PosedPhoto
from agcosplace_ros.mapping.photos.self_calibration import is_calibrated, refine_cameras
from agcosplace_ros.mapping.photos.survey_images import SurveyImages

MIN_PAIR_MATCHES = 15
"""COLMAP's own minimum for a verified pair."""
MAX_PAIR_MATCHES = 400
"""More add time to every bundle adjustment, and no accuracy beside a geotag's."""
MAX_BASELINE_RATIO = 2.5
"""Over the median baseline. Assumed: photos farther apart than this cannot overlap."""
MIN_SUBMAP_PHOTOS = 3
"""Two geotags fit any similarity, so a third is needed to check it."""
MIN_PHOTO_POINTS = 14
"""About half of COLMAP's default, to register photos of bare ground."""
MAX_DISTORTION = 0.4
"""Assumed: a larger radial coefficient indicates a degenerate solution."""


def match_pairs(images: SurveyImages, members: Sequence[int]) -> dict[tuple[int, int], Array]:
    """Return the geometrically verified matches of each pair of neighbours that has enough."""

    def match_pair(pair: tuple[int, int]) -> Array:
        a, b = (images.read_keypoints(index) for index in pair)
        matches = match_keypoints(a, b)
        if len(matches) < MIN_PAIR_MATCHES:
            return matches[:0]
        first, second = a.pixels[matches[:, 0]], b.pixels[matches[:, 1]]
        # On flat ground the epipolar geometry is ill-defined, and a homography is not.
        masks = [
            cv2.findFundamentalMat(first, second, cv2.FM_RANSAC, 1.5, 0.999, 500)[1],
            cv2.findHomography(first, second, cv2.RANSAC, 5.0, maxIters=500)[1],
        ]
        epipolar, planar = (matches[:0] if m is None else matches[m.ravel() > 0] for m in masks)
        return planar if len(planar) + 4 > 0.8 * len(epipolar) else epipolar

    member_set = set(members)
    pairs = sorted(
        {(min(a, b), max(a, b)) for a in members for b in images.neighbours[a] if b in member_set}
    )
    matched = zip(
        pairs, map_in_parallel(match_pair, pairs, images.threads, "overlaps"), strict=True
    )
    overlaps = {pair: matches for pair, matches in matched if len(matches) >= MIN_PAIR_MATCHES}
    return _drop_aliased_pairs(images, overlaps)


def _drop_aliased_pairs(
    images: SurveyImages, pairs: dict[tuple[int, int], Array]
) -> dict[tuple[int, int], Array]:
    """Drop pairs whose geotags are much farther apart than the median.

    They are perceptual aliasing, which would merge two locations, or a wrong geotag.
    """
    baselines_m = {(a, b): math.dist(*images.positions_m[[a, b], :2]) for a, b in pairs}
    median_m = np.median(list(baselines_m.values()) or 0)
    return {
        pair: m
        for pair, m in pairs.items()
        if baselines_m[pair] <= MAX_BASELINE_RATIO * median_m + 10
    }


def reconstruct_submap(
    images: SurveyImages, pairs: dict[tuple[int, int], Array], seed: tuple[int, int]
) -> list[PosedPhoto]:
    """Reconstruct incrementally from the pair `seed`, in an arbitrary frame and scale."""
    pycolmap.logging.minloglevel = pycolmap.logging.FATAL.value
    pycolmap.set_random_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "survey.db")
        with pycolmap.Database.open(path) as database:
            _write_database(database, images, sorted({i for pair in pairs for i in pair}), pairs)
        models = pycolmap.incremental_mapping(path, scratch, scratch, _make_pipeline_options(seed))
    if not models or models[0].num_reg_images() < MIN_SUBMAP_PHOTOS:
        return []
    model = models[0]
    priors = {model.image(i).camera_id: images[i - 1].lens for i in model.reg_image_ids()}
    return _extract_posed_photos(*refine_cameras(model, priors), images)


def _make_pipeline_options(seed: tuple[int, int]) -> pycolmap.IncrementalPipelineOptions:
    """Looser than COLMAP's own, to register weak photos; every submap is validated afterwards."""
    return pycolmap.IncrementalPipelineOptions(
        num_threads=1,
        random_seed=0,
        init_image_id1=seed[0] + 1,
        init_image_id2=seed[1] + 1,
        multiple_models=False,
        extract_colors=False,
        min_model_size=MIN_SUBMAP_PHOTOS,
        init_num_trials=1,
        structure_less_registration_fallback=False,
        ba_refine_focal_length=False,
        ba_local_max_num_iterations=8,
        ba_local_max_refinements=1,
        ba_global_max_num_iterations=20,
        ba_global_max_refinements=1,
        ba_global_frames_ratio=1.4,
        ba_global_points_ratio=1.4,
        mapper={
            "init_min_num_inliers": 50,
            "init_min_tri_angle": 8.0,
            "abs_pose_min_num_inliers": MIN_PHOTO_POINTS,
            "abs_pose_max_error": 6.0,
            "abs_pose_refine_focal_length": False,
            "abs_pose_refine_extra_params": False,
            "filter_max_reproj_error": 3.0,
        },
        triangulation={"ignore_two_view_tracks": False},
    )


def _write_database(
    database: pycolmap.Database,
    images: SurveyImages,
    members: Sequence[int],
    pairs: dict[tuple[int, int], Array],
) -> None:
    """Keypoints are written undistorted and centred, so that one camera model serves every lens."""
    cameras: dict[Lens, int] = {}
    for index in members:
        lens = images[index].lens
        centre = np.array([lens.width_px, lens.height_px]) / 2
        if lens not in cameras:
            camera = pycolmap.Camera(
                model="SIMPLE_RADIAL",
                width=lens.width_px,
                height=lens.height_px,
                params=[lens.fx_px, *centre, 0],
                has_prior_focal_length=True,
            )
            cameras[lens] = database.write_camera(camera)
        image = pycolmap.Image(name=str(index), camera_id=cameras[lens], image_id=index + 1)
        database.write_image(image, use_image_id=True)
        pixels = lens.unproject_pixels(images.read_keypoints(index).pixels) * lens.fx_px + centre
        database.write_keypoints(index + 1, pixels.astype(np.float32))
    for (a, b), matches in pairs.items():
        geometry = pycolmap.TwoViewGeometry()
        geometry.config = pycolmap.TwoViewGeometryConfiguration.CALIBRATED
        # The same large keypoints are kept in every pair, so that tracks stay long.
        geometry.inlier_matches = matches[np.argsort(matches.sum(axis=1))][:MAX_PAIR_MATCHES]
        database.write_two_view_geometry(a + 1, b + 1, geometry)


def _extract_posed_photos(
    model: pycolmap.Reconstruction, focal_sigmas: dict[int, float], images: SurveyImages
) -> list[PosedPhoto]:
    points_m = {identifier: point.xyz for identifier, point in model.points3D.items()}
    photos = []
    for image in (model.image(identifier) for identifier in sorted(model.reg_image_ids())):
        index = image.image_id - 1
        focal_px, _, _, distortion = model.camera(image.camera_id).params.tolist()
        observed = image.get_observation_point2D_idxs()
        lens = images[index].lens
        if len(observed) < MIN_PHOTO_POINTS or abs(distortion) > MAX_DISTORTION:
            continue
        world_from_camera = image.cam_from_world().inverse().matrix()
        pose = Pose(world_from_camera[:, :3], world_from_camera[:, 3])
        if is_calibrated(lens):
            pose = replace(pose, distortion=distortion)
        else:
            sigma = focal_sigmas[image.camera_id]
            lens = Lens.from_focal_length(lens.width_px, lens.height_px, focal_px, sigma)
            lens = replace(lens, distortion=(distortion, 0.0, 0.0, 0.0))
        points = np.array([points_m[image.point2D(i).point3D_id] for i in observed])
        photos.append(PosedPhoto(index, pose, lens, np.array(observed), points))
    return photos
