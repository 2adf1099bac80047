"""A reconstruction's focal length: estimated where it is observable, and otherwise left alone."""

from dataclasses import replace

import numpy as np
import pycolmap
import pytest

from agcosplace_ros.core.geo import make_enu_from_camera
from agcosplace_ros.core.lens import Lens
from agcosplace_ros.mapping.photos.self_calibration import refine_cameras

TRUE_FOCAL_PX = 460.0


def make_model(lens, pitch_deg, relief_m, readout_m):
    """Twelve photos from 100 m. The camera moves `readout_m` forward during each exposure."""
    rng = np.random.default_rng(0)
    points_m = rng.uniform(-1, 1, (400, 3)) * (110, 110, relief_m)
    model, tracks = pycolmap.Reconstruction(), [pycolmap.Track() for _ in points_m]
    parameters = [lens.fx_px, 320, 240, 0]
    model.add_camera_with_trivial_rig(
        pycolmap.Camera(
            model="SIMPLE_RADIAL", width=640, height=480, params=parameters, camera_id=1
        )
    )
    for image_id, (line, step) in enumerate(np.ndindex(3, 4), 1):
        heading_deg = 180 * line + rng.normal(0, 2)
        rotation = make_enu_from_camera(heading_deg, pitch_deg + rng.normal(0, 0.5), 0)
        position_m = np.array([45 * line - 45, 30 * step - 45, 100.0])
        in_camera = (points_m - position_m) @ rotation
        in_camera[:, 1] *= 1 + readout_m / in_camera[:, 2]
        pixels = TRUE_FOCAL_PX * in_camera[:, :2] / in_camera[:, 2:] + rng.normal(0, 0.3, (400, 2))
        image = pycolmap.Image(str(image_id), pixels + (320, 240), 1, image_id)
        pose = pycolmap.Rigid3d(np.column_stack([rotation.T, -rotation.T @ position_m]))
        model.add_image_with_trivial_frame(image, pose)
        for index in np.flatnonzero((np.abs(pixels) < (320, 240)).all(axis=1)):
            tracks[index].add_element(image_id, index)
    for point_m, track in zip(points_m, tracks, strict=True):
        if track.length() > 2:
            model.add_point3D(point_m, track)
    return model


@pytest.mark.parametrize("tag_ratio", [0.92, 0.8])
def test_an_oblique_survey_corrects_a_wrong_tag(tag_ratio):
    lens = Lens.from_focal_length(640, 480, tag_ratio * TRUE_FOCAL_PX)
    model, sigmas = refine_cameras(make_model(lens, -60, 15, 0), {1: lens})
    assert model.camera(1).focal_length == pytest.approx(TRUE_FOCAL_PX, rel=0.01)
    assert sigmas[1] < 0.02


@pytest.mark.parametrize("readout_m", [0, 1.5])
def test_a_nadir_survey_of_flat_ground_keeps_the_tag_and_its_uncertainty(readout_m):
    lens = Lens.from_focal_length(640, 480, 0.97 * TRUE_FOCAL_PX)
    model, sigmas = refine_cameras(make_model(lens, -90, 0.1, readout_m), {1: lens})
    assert (model.camera(1).focal_length, sigmas[1]) == (lens.fx_px, lens.focal_sigma)


def test_a_calibrated_lens_is_never_changed():
    lens = replace(Lens.from_focal_length(640, 480, 0.98 * TRUE_FOCAL_PX), focal_sigma=0.005)
    model, _ = refine_cameras(make_model(lens, -60, 15, 0), {1: lens})
    assert model.camera(1).focal_length == lens.fx_px
