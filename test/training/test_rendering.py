import cv2
import numpy as np
import pytest
import torch

from agcosplace_ros.training.aerial.rendering import pairs
from agcosplace_ros.training.aerial.rendering.appearance import augment_pairs
from agcosplace_ros.training.aerial.rendering.atlas import ImageAtlas
from agcosplace_ros.training.aerial.rendering.parallax import MIN_WALL_PX, trace_height_field
from agcosplace_ros.training.aerial.scenes import Scene

SIZE_PX, CELL_PX, PAIR_COUNT = 96, 8, 16


def make_scene(image, region="", corner_m=(0, 0)):
    return Scene(region, [image], np.ones(image.shape[:2], bool), 0.5, corner_m)


@pytest.fixture(scope="module")
def coordinate_atlas():
    """Red and blue are each pixel's coordinates, which gives exact correspondences."""
    x, y = np.meshgrid(np.arange(256), np.arange(256))
    green = cv2.resize(np.random.default_rng(0).uniform(20, 255, (16, 16)), (256, 256))
    return ImageAtlas([make_scene(np.dstack([x, green, y]).astype(np.uint8))])


def read_coordinates(image, points_px):
    """Return the scene's x + iy at `points_px` of a rendered view."""
    pixels, points = image.permute(1, 2, 0).numpy(), np.asarray(points_px, np.float32)[None]
    sampled = cv2.remap(pixels, points[..., 0], points[..., 1], cv2.INTER_LINEAR)[0]
    return 255 * (sampled[:, 0] + 1j * sampled[:, 2])


@pytest.mark.parametrize("augment", [False, True])
def test_cells_and_rotations_match_the_pixels(augment, coordinate_atlas, monkeypatch):
    monkeypatch.setattr(pairs, "augment_pairs", lambda a, b, *_: torch.cat([a, b])[:, :3])
    monkeypatch.setattr(pairs, "paint_walls", lambda images, *_: images)
    monkeypatch.setattr(pairs, "MAX_MAP_COARSENESS", 1)
    torch.manual_seed(0)
    batch = pairs.render_pairs(coordinate_atlas, PAIR_COUNT, SIZE_PX, CELL_PX, augment)
    cells_px = CELL_PX * np.indices((SIZE_PX // CELL_PX,) * 2).T.reshape(-1, 2)
    errors_px = []
    for index, (tile, frame) in enumerate(zip(*batch.images.chunk(2), strict=True)):
        in_tile_px = CELL_PX * batch.cells_in_tile[index].numpy()
        visible = np.isfinite(in_tile_px[:, 0])
        assert visible.sum() > 20
        in_frame = read_coordinates(frame, cells_px[visible])
        errors_px.append(np.abs(in_frame - read_coordinates(tile, in_tile_px[visible])))
        gain = np.polyfit(cells_px[visible] @ (1, 1j), in_tile_px[visible] @ (1, 1j), 1)[0]
        stated = np.exp(1j * batch.rotations_rad[index].numpy()[visible]).mean()
        assert abs(np.angle(gain / stated, deg=True)) < 10
        assert index >= batch.aligned_count or abs(np.angle(stated, deg=True)) < 20
        centre = read_coordinates(tile, [[SIZE_PX / 2] * 2])[0]
        if centre:
            assert batch.footprints[index, 1:3] == pytest.approx(
                [centre.real / 2, -centre.imag / 2], abs=1
            )
    assert np.percentile(np.concatenate(errors_px), 95) < 1


def test_a_raised_object_is_displaced_and_shows_a_wall():
    images = torch.full((16, 4, SIZE_PX, SIZE_PX), 0.3)
    images[..., 32:64, 32:64] = 0.9
    images[:, 1] -= 0.1
    parallax_px = torch.tensor([0.0, -24]).view(1, 2, 1, 1).expand(16, 2, SIZE_PX, SIZE_PX)
    torch.manual_seed(0)
    height, wall_depth_px, _ = trace_height_field(images, parallax_px)
    # The object mask is a random projection, which selects the bright square in some images.
    is_raised = height[:, 0, 36, 48] > 0.3
    assert is_raised.sum() >= 3
    height, wall_depth_px = (
        x[is_raised, 0, :, 48].median(0).values for x in (height, wall_depth_px)
    )
    assert height[27] > 0.2 and height[80] < 0.05
    assert wall_depth_px[61] > MIN_WALL_PX > wall_depth_px[30]


def test_appearance_augmentation_preserves_geometry():
    torch.manual_seed(0)
    noise = np.random.default_rng(0).uniform(0, 1, (PAIR_COUNT, 24, 24)).astype(np.float32)
    grey = np.stack([cv2.resize(image, (SIZE_PX, SIZE_PX)) for image in noise])
    images, flags = torch.from_numpy(grey)[:, None].repeat(1, 4, 1, 1), torch.zeros(PAIR_COUNT)
    augmented = augment_pairs(images, images, flags, flags)
    assert augmented.shape == (2 * PAIR_COUNT, 3, SIZE_PX, SIZE_PX)
    assert augmented.min() >= 0 and augmented.max() <= 1
    for varied, original in zip(augmented.mean(1).numpy(), [*grey, *grey], strict=True):
        assert np.abs(varied - original).mean() > 0.005
        scores = cv2.matchTemplate(varied, original[8:-8, 8:-8], cv2.TM_CCOEFF_NORMED)
        assert np.abs(scores).argmax() == scores.size // 2


def test_every_region_is_sampled_and_distant_scenes_are_negatives():
    """The second scene has no texture, and the smallest size."""
    textured = np.random.default_rng(0).integers(256, size=(300, 301, 3), dtype=np.uint8)
    blank = np.full((128, 128, 3), 90, np.uint8)
    atlas = ImageAtlas([make_scene(textured, "a"), make_scene(blank, "b", (5000, 0))])
    torch.manual_seed(0)
    footprints = pairs.render_pairs(atlas, 64, 32, CELL_PX, augment=False).footprints
    is_blank, same_ground = footprints[:, 1] > 4000, pairs.find_same_ground(footprints)
    assert 0 < is_blank.sum() < 32
    assert same_ground.diagonal().all() and not same_ground[is_blank][:, ~is_blank].any()
