import numpy as np
import pytest

from agcosplace_ros.core.lens import Lens

LENSES = {
    "pinhole": Lens(640, 480, 460, 470, 330, 235),
    "barrel": Lens(640, 480, 470, 475, 335, 228, (-0.22, 0.06, 0.002, -0.001, 0)),
    "action camera": Lens(640, 480, 365, 365, 320, 240, (-0.28, 0.09, 0, 0, -0.012)),
    "rational": Lens(640, 480, 460, 460, 320, 240, (0.3, 0.02, 0, 0, 0, 0.5, 0.05, 0)),
    "fisheye": Lens(640, 480, 320, 320, 320, 240, (-0.03, 0.01, 0, 0), fisheye=True),
}
each_lens = pytest.mark.parametrize("lens", LENSES.values(), ids=LENSES)
PIXELS = np.random.default_rng(0).uniform(0, (639, 479), (300, 2))


@each_lens
def test_rays_and_pixels_are_inverses_out_to_the_corners(lens):
    assert lens.project_rays(lens.unproject_pixels(PIXELS)) == pytest.approx(PIXELS, abs=0.3)
    assert lens.project_rays(lens.unproject_pixels(PIXELS[:0])).shape == (0, 2)


@each_lens
@pytest.mark.parametrize("size", [(320, 240), (1920, 1440), (333, 251)])
def test_a_resized_image_sees_the_same_rays(lens, size):
    moved = (PIXELS + 0.5) * size / (640, 480) - 0.5
    assert lens.resize_to(*size).unproject_pixels(moved) == pytest.approx(
        lens.unproject_pixels(PIXELS), abs=1e-5
    )


def test_distortion_matches_closed_form_values():
    ray = np.array([[1.0, 0.0]])
    barrel = Lens(640, 480, 200, 200, 320, 240, (-0.1, 0, 0, 0, 0))
    assert barrel.project_rays(ray)[0] == pytest.approx((320 + 200 * 0.9, 240))
    fisheye = Lens(640, 480, 200, 200, 320, 240, (0, 0, 0, 0), fisheye=True)
    assert fisheye.project_rays(ray)[0] == pytest.approx((320 + 200 * np.pi / 4, 240))


def test_a_centred_lens_stays_centred_and_an_unknown_lens_has_a_larger_sigma():
    assert Lens.from_focal_length(640, 480, 500).resize_to(320, 240) == Lens.from_focal_length(
        320, 240, 250
    )
    assert (
        Lens.from_image_size(640, 480).focal_sigma
        > 3 * Lens.from_focal_length(640, 480, 500).focal_sigma
    )
