"""The last bundle adjustment, which estimates a focal length only where the photos determine it.

At nadir over flat ground, focal length and height are not separately observable. A free focal
length then absorbs any unmodelled error: a rolling shutter moved it by 24 to 38% in simulation.
"""

import math
from collections.abc import Mapping

import pycolmap

from agcosplace_ros.core.lens import CALIBRATED_FOCAL_SIGMA, Lens

FORMAL_SIGMA_FACTOR = 3.0
"""Assumed: the formal covariance leaves out the principal point and any rolling shutter."""
MIN_FOCAL_SIGMA = 0.015
"""Assumed relative error of the best self-calibration, which another flight then relies on."""
MAX_PRIOR_SIGMAS = 2.0
"""A precise estimate farther than this from the tag shows that the tag is wrong."""


def is_calibrated(lens: Lens) -> bool:
    return lens.focal_sigma <= CALIBRATED_FOCAL_SIGMA


def refine_cameras(
    model: pycolmap.Reconstruction, priors: Mapping[int, Lens]
) -> tuple[pycolmap.Reconstruction, dict[int, float]]:
    """Return the adjusted model, and the relative sigma of each camera's focal length."""
    free = pycolmap.Reconstruction(model)
    adjuster = _run_bundle_adjustment(free, refine_focal_length=True)
    covariance = pycolmap.estimate_ba_covariance(pycolmap.BACovarianceOptions(), free, adjuster)
    estimates = {}
    for camera_id in {model.image(image_id).camera_id for image_id in model.reg_image_ids()}:
        camera = free.camera(camera_id)
        matrix = covariance.get_other_params_cov(camera.params) if covariance else None
        sigma_px = math.sqrt(matrix[0, 0]) if matrix is not None and matrix[0, 0] > 0 else math.inf
        estimates[camera_id] = combine_focal_lengths(
            priors[camera_id], camera.focal_length, sigma_px
        )
    # A focal length that ran away has bent the free model too.
    is_observed = all(focal_px != priors[key].fx_px for key, (focal_px, _) in estimates.items())
    adjusted = free if is_observed else model
    for camera_id, (focal_px, _) in estimates.items():
        adjusted.camera(camera_id).focal_length = focal_px
    _run_bundle_adjustment(adjusted, refine_focal_length=False)
    return adjusted, {camera_id: sigma for camera_id, (_, sigma) in estimates.items()}


def combine_focal_lengths(prior: Lens, focal_px: float, sigma_px: float) -> tuple[float, float]:
    """Return the focal length and its relative sigma, given an estimate and its formal sigma."""
    sigma = FORMAL_SIGMA_FACTOR * sigma_px / max(min(focal_px, prior.fx_px), 1e-9)
    if is_calibrated(prior) or not sigma < prior.focal_sigma:
        return prior.fx_px, prior.focal_sigma
    change = math.log(focal_px / prior.fx_px)
    prior_sigma = max(prior.focal_sigma, abs(change) / MAX_PRIOR_SIGMAS)
    weight = prior_sigma**2 / (prior_sigma**2 + sigma**2)
    return prior.fx_px * math.exp(weight * change), max(sigma * weight**0.5, MIN_FOCAL_SIGMA)


def _run_bundle_adjustment(
    model: pycolmap.Reconstruction, refine_focal_length: bool
) -> pycolmap.CeresBundleAdjuster:
    options = pycolmap.BundleAdjustmentOptions(
        print_summary=False, refine_focal_length=refine_focal_length
    )
    options.ceres.loss_function_type = pycolmap.LossFunctionType.SOFT_L1
    options.ceres.solver_options.max_num_iterations = 25 if refine_focal_length else 12
    options.ceres.solver_options.num_threads = 1
    config = pycolmap.BundleAdjustmentConfig()
    for image_id in model.reg_image_ids():
        config.add_image(image_id)
    config.fix_gauge(pycolmap.BundleAdjustmentGauge.TWO_CAMS_FROM_WORLD)
    adjuster = pycolmap.create_default_ceres_bundle_adjuster(options, config, model)
    adjuster.solve()
    return adjuster
