"""A generated orthophoto, so that the demo and the tests need no third-party imagery.

Land is split into parcels, each parcel is painted with a colour and a height, and one sun then
shades the heights and casts their shadows.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
import rasterio

from agcosplace_ros.core.geo import Array, Zone

# Far from its zone's meridian, so that confusing grid north with true north fails tests.
DEFAULT_CENTRE = (47.2, 11.6)

GRASSES = [(98, 120, 70), (118, 132, 78), (84, 108, 66), (138, 140, 92), (108, 118, 80)]
CROPS = [(168, 146, 108), (134, 110, 86), (186, 168, 118), (92, 118, 68), (150, 136, 112)]
LEAVES = [(52, 80, 46), (68, 94, 50), (44, 68, 50), (86, 104, 54), (96, 96, 58)]
ROOFS = [(164, 98, 78), (122, 120, 122), (196, 194, 188), (88, 92, 104), (138, 104, 86)]
PAINTS = [(226, 226, 222), (50, 54, 62), (164, 52, 46), (62, 96, 152), (160, 164, 168)]
ASPHALT, GRAVEL, WATER = (104, 104, 106), (176, 166, 146), (58, 84, 88)


def write_landscape(
    path: Path,
    size_m: float = 500,
    seed: int = 0,
    pixel_m: float = 0.25,
    centre: tuple[float, float] = DEFAULT_CENTRE,
) -> Path:
    """Write a square RGB GeoTIFF in UTM around a (latitude, longitude), and return its path."""
    size_px = round(size_m / pixel_m)
    image = _LandscapeRenderer(size_px, pixel_m, np.random.default_rng(seed)).render_image()
    zone = Zone.from_latlon(*centre)
    east_m, north_m = zone.to_utm(*centre)
    corner = round(east_m - size_m / 2), round(north_m + size_m / 2)
    with rasterio.open(
        path,
        "w",
        driver="GTiff",
        width=size_px,
        height=size_px,
        count=3,
        dtype="uint8",
        crs=f"EPSG:{zone.epsg}",
        transform=rasterio.Affine(pixel_m, 0, corner[0], 0, -pixel_m, corner[1]),
        tiled=True,
        photometric="RGB",
    ) as file:
        file.write(image.transpose(2, 0, 1))
    return path


def _make_direction(angle: float) -> Array:
    return np.array([math.cos(angle), math.sin(angle)])


def _rotate_left(direction: Array) -> Array:
    return np.array([-direction[1], direction[0]])


def _make_rectangle(centre: Array, along: Array, length_m: float, width_m: float) -> Array:
    corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (length_m / 2, width_m / 2)
    return centre + corners @ np.array([along, _rotate_left(along)])


def _compute_area_m2(polygon: Array) -> float:
    return float(cv2.contourArea(polygon.astype(np.float32)))


def _find_longest_side(polygon: Array) -> Array:
    side = max(np.roll(polygon, -1, axis=0) - polygon, key=lambda edge: float(edge @ edge))
    return side / np.linalg.norm(side)


def _split_polygon(polygon: Array, point: Array, normal: Array) -> tuple[list[Array], Array]:
    """The two halves of a convex polygon, and the ends of the cut between them."""
    halves: tuple[list[Array], list[Array]] = ([], [])
    ends = []
    for a, b in zip(polygon, np.roll(polygon, -1, axis=0), strict=True):
        side_a, side_b = (a - point) @ normal, (b - point) @ normal
        halves[int(side_a > 0)].append(a)
        if (side_a > 0) != (side_b > 0):
            ends.append(a + (b - a) * side_a / (side_a - side_b))
            for half in halves:
                half.append(ends[-1])
    return [np.array(half) for half in halves], np.array(ends)


class _LandscapeRenderer:
    """Works in metres from the top left corner."""

    def __init__(self, size_px: int, pixel_m: float, rng: np.random.Generator) -> None:
        self.size_px, self.pixel_m, self.rng = size_px, pixel_m, rng
        self.size_m = size_px * pixel_m
        self.colour = np.full((size_px, size_px, 3), GRASSES[0], np.uint8)
        self.height_m = np.zeros((size_px, size_px), np.float32)
        self.paved = np.zeros((size_px, size_px), np.uint8)
        self.borders: list[tuple[Array, float]] = []
        self.trees: list[tuple[Array, float]] = []
        self.houses: list[tuple[Array, Array]] = []

    def render_image(self) -> Array:
        centre_m = np.full(2, self.size_m / 2)
        land = _make_rectangle(
            centre_m, _make_direction(self.rng.uniform(0, math.pi)), *centre_m * 2.9
        )
        draw_functions = [self._draw_field, self._draw_meadow, self._draw_wood, self._draw_village]
        for parcel in self._generate_parcels(land):
            draw_functions[self.rng.choice(len(draw_functions), p=[0.3, 0.2, 0.14, 0.36])](parcel)
        self._add_ground_texture()
        self._draw_river()
        for ends, area_m2 in reversed(self.borders):
            (self._draw_road if area_m2 > 22_000 else self._draw_hedge)(*ends)
        for centre, along in self.houses:
            self._draw_house(centre, along)
        for centre, radius_m in self.trees:
            self._draw_tree(centre, radius_m)
        return self._apply_lighting()

    def _generate_parcels(self, land: Array) -> Iterator[Array]:
        if (land.max(axis=0) < 0).any() or (land.min(axis=0) > self.size_m).any():
            return
        area_m2 = _compute_area_m2(land)
        if area_m2 < self.rng.uniform(2_000, 8_000):
            yield land
            return
        along = _find_longest_side(land)
        normal = along + _rotate_left(along) * self.rng.normal(0, 0.2)
        point = land.mean(axis=0) + along * self.rng.uniform(-0.15, 0.15) * math.sqrt(area_m2)
        halves, ends = _split_polygon(land, point, normal)
        self.borders.append((ends, area_m2))
        for half in halves:
            yield from self._generate_parcels(half)

    def _draw_field(self, parcel: Array) -> None:
        colour, along = self._sample_colour(CROPS), _find_longest_side(parcel)
        self._fill_polygon(parcel, colour)
        offsets = parcel @ _rotate_left(along)
        for offset in np.arange(offsets.min() + 1, offsets.max() - 1, self.rng.uniform(1.2, 3)):
            point = _rotate_left(along) * (offset + self.rng.uniform(-0.4, 0.4))
            _, ends = _split_polygon(parcel, point, _rotate_left(along))
            self._draw_polyline(
                ends, colour * self.rng.uniform(0.84, 1.08), self.rng.uniform(0.4, 1)
            )
        self._draw_patches(parcel, colour, 260)

    def _draw_meadow(self, parcel: Array) -> None:
        colour = self._sample_colour(GRASSES)
        self._fill_polygon(parcel, colour)
        self._draw_patches(parcel, colour, 70)
        self._draw_polyline(self._make_random_curve(parcel[0], parcel[2], 4), GRAVEL, 1.2)
        if self.rng.random() < 0.35:
            pond = self._make_blob(parcel.mean(axis=0), self.rng.uniform(7, 15))
            self._fill_polygon(pond, WATER, paved=True)
            self._draw_polyline(np.vstack([pond, pond[:1]]), GRAVEL, 0.8)
        self.trees += [
            (position_m, self.rng.uniform(0.8, 4.5))
            for position_m in self._sample_points(parcel, 170)
        ]

    def _draw_wood(self, parcel: Array) -> None:
        self._fill_polygon(parcel, self._sample_colour(GRASSES) * 0.8)
        self.trees += [
            (position_m, self.rng.uniform(1.8, 5)) for position_m in self._sample_points(parcel, 30)
        ]

    def _draw_village(self, parcel: Array) -> None:
        colour, along = self._sample_colour(GRASSES), _find_longest_side(parcel)
        self._fill_polygon(parcel, colour)
        self._draw_patches(parcel, colour, 150)
        plots: list[Array] = []
        for position_m in self._sample_points(parcel, 110):
            if all(np.linalg.norm(position_m - other) > 19 for other in plots):
                plots.append(position_m)
                yard = _make_rectangle(
                    position_m + self.rng.normal(0, 4, 2), along, *self.rng.uniform(6, 22, 2)
                )
                self._fill_polygon(yard, self._sample_colour([GRAVEL, ASPHALT, *GRASSES[:2]]))
                self.houses.append(
                    (position_m, along if self.rng.random() < 0.6 else _rotate_left(along))
                )
        self.trees += [
            (position_m, self.rng.uniform(1, 4)) for position_m in self._sample_points(parcel, 130)
        ]

    def _draw_patches(self, parcel: Array, colour: Array, area_per_point_m2: float) -> None:
        for position_m in self._sample_points(parcel, area_per_point_m2):
            shade = colour * self.rng.uniform(0.72, 1.25) + self.rng.normal(0, 3, 3)
            self._fill_polygon(self._make_blob(position_m, 0.5 + self.rng.exponential(1.1)), shade)

    def _add_ground_texture(self) -> None:
        ground = cv2.GaussianBlur(self.colour, (0, 0), 0.25 / self.pixel_m).astype(np.float32)
        dryness = self._generate_noise({60: 5, 22: 5, 8: 5, 3: 4, 1.2: 3})
        ground += cv2.merge([dryness * 1.3, dryness * 0.9, dryness * 0.8])
        self.colour = np.clip(ground, 0, 255).astype(np.uint8)

    def _draw_river(self) -> None:
        start, end = self.rng.uniform(0.1, 0.9, 2) * self.size_m
        polyline = self._make_random_curve(
            np.array([-20, start]), np.array([self.size_m + 20, end]), 22
        )
        self._draw_polyline(polyline, self._sample_colour(GRASSES), 17)
        self._draw_polyline(polyline + self.rng.normal(0, 0.7, polyline.shape), GRAVEL, 10)
        self._draw_polyline(polyline, WATER, 7, paved=True)
        banks = polyline + self.rng.normal(0, 7, polyline.shape)
        self.trees += [(position_m, self.rng.uniform(1.5, 4.5)) for position_m in banks]

    def _draw_road(self, start: Array, end: Array) -> None:
        length_m = float(np.linalg.norm(end - start))
        along = (end - start) / length_m
        if length_m < 170:
            self._draw_polyline(
                self._make_random_curve(start, end, 1.5),
                self._sample_colour([GRAVEL]),
                3.5,
                paved=True,
            )
            return
        self._draw_polyline(np.array([start, end]), GRAVEL, 8.5, paved=True)
        self._draw_polyline(np.array([start, end]), self._sample_colour([ASPHALT]), 6.5)
        for distance_m in np.arange(0, length_m, 9):
            position_m = start + along * distance_m
            self._draw_polyline(np.array([position_m, position_m + along * 3]), PAINTS[0], 0.2)
            if self.rng.random() < 0.18:
                self._draw_car(
                    position_m + _rotate_left(along) * self.rng.choice([-1.7, 1.7]), along
                )

    def _draw_hedge(self, start: Array, end: Array) -> None:
        polyline = self._make_random_curve(start, end, 0.6)
        self._draw_polyline(
            polyline, self._sample_colour([GRAVEL, *LEAVES]), self.rng.uniform(0.6, 1.8)
        )
        kept = polyline[self.rng.random(len(polyline)) < self.rng.uniform(-0.2, 0.9)]
        self.trees += [(position_m, self.rng.uniform(1, 3.5)) for position_m in kept]

    def _draw_car(self, centre: Array, along: Array) -> None:
        self._fill_polygon(
            _make_rectangle(centre, along, 4.4, 1.8), self._sample_colour(PAINTS), height_m=1.3
        )
        self._fill_polygon(_make_rectangle(centre + along * 0.7, along, 0.7, 1.5), PAINTS[1])

    def _draw_house(self, centre: Array, along: Array) -> None:
        if not self._is_unpaved(centre, 5):
            return
        colour, across = self._sample_colour(ROOFS), _rotate_left(along)
        length_m, width_m = self.rng.uniform(9, 18), self.rng.uniform(6, 10)
        self._draw_car(centre + across * (width_m / 2 + 3) + along * self.rng.normal(0, 3), along)
        wing = centre + along * self.rng.uniform(-4, 4) - across * self.rng.uniform(2, 5)
        self._draw_roof(wing, across, self.rng.uniform(4, 9), self.rng.uniform(4, 9), colour, 3)
        self._draw_roof(centre, along, length_m, width_m, colour, self.rng.uniform(4, 7))
        for _ in range(self.rng.integers(4)):
            position_m = centre + along * self.rng.uniform(-4, 4) + across * self.rng.uniform(-2, 2)
            self._fill_polygon(
                _make_rectangle(position_m, along, *self.rng.uniform(0.6, 2, 2)),
                self._sample_colour(PAINTS[:2]),
            )

    def _draw_roof(
        self,
        position_m: Array,
        along: Array,
        length_m: float,
        width_m: float,
        colour: Array,
        top_m: float,
    ) -> None:
        for side in (_rotate_left(along), -_rotate_left(along)):
            slope = _make_rectangle(position_m + side * width_m / 4, along, length_m, width_m / 2)
            self._fill_polygon(slope, colour * (1 + 0.12 * side.sum()), paved=True, height_m=top_m)

    def _draw_tree(self, centre: Array, radius_m: float) -> None:
        if not self._is_unpaved(centre, radius_m / 3):
            return
        colour = self._sample_colour(LEAVES)
        self._fill_polygon(self._make_blob(centre, radius_m), colour * 0.8, height_m=1.4 * radius_m)
        for offset in self.rng.normal(0, 0.38 * radius_m, (round(3 * radius_m), 2)):
            x, y = self._convert_to_subpixels(centre + offset).tolist()
            shade = colour * (self.rng.uniform(0.85, 1.3) + 0.25 * offset.sum() / radius_m)
            size = round(16 * self.rng.uniform(0.5, 1.2) / self.pixel_m)
            cv2.circle(self.colour, (x, y), size, shade.tolist(), -1, cv2.LINE_AA, 4)

    def _apply_lighting(self) -> Array:
        """The sun is in the south-east, so shadows extend up and to the left."""
        shaded: Array = np.zeros_like(self.height_m)
        for step in range(1, round(4 / self.pixel_m), 2):
            blocker_m = self.height_m[step:, step:] - 1.8 * step * self.pixel_m
            shaded[:-step, :-step][blocker_m > self.height_m[:-step, :-step]] = 1
        shaded = cv2.GaussianBlur(shaded, (0, 0), 0.22 / self.pixel_m)
        light = 1 + self._generate_noise({5: 0.025, 2: 0.03, 0.9: 0.035, 0.4: 0.035})
        light = cv2.merge([light * (1 - loss * shaded) for loss in (0.55, 0.5, 0.4)])
        return cv2.multiply(self.colour, light, dtype=cv2.CV_8U)

    def _generate_noise(self, strength_by_scale_m: dict[float, float]) -> Array:
        """Coarse to fine, each scale added to the enlarged sum of those before it."""
        total: Array = np.zeros((2, 2), np.float32)
        for scale_m, strength in strength_by_scale_m.items():
            cells = round(self.size_m / scale_m) + 2
            total = cv2.resize(total, (cells, cells), interpolation=cv2.INTER_CUBIC)
            total = total + strength * self.rng.standard_normal((cells, cells), np.float32)
        return cv2.resize(total, (self.size_px, self.size_px), interpolation=cv2.INTER_CUBIC)

    def _sample_colour(self, colours: Sequence[Sequence[int]]) -> Array:
        colour = np.array(colours[int(self.rng.integers(len(colours)))])
        return colour * self.rng.uniform(0.88, 1.12) + self.rng.normal(0, 2.5, 3)

    def _sample_points(self, parcel: Array, area_per_point_m2: float) -> list[Array]:
        low, high = parcel.min(axis=0), parcel.max(axis=0)
        points = self.rng.uniform(low, high, (round(np.prod(high - low) / area_per_point_m2), 2))
        outline = parcel.astype(np.float32)
        return [
            position_m
            for position_m in points
            if cv2.pointPolygonTest(outline, position_m.tolist(), True) > 1.5
        ]

    def _make_blob(self, centre: Array, radius_m: float) -> Array:
        angles = np.arange(14) * (2 * math.pi / 14)
        radii_m = radius_m * (1 + 0.2 * np.sin(2 * angles + self.rng.uniform(0, 7)))
        radii_m *= self.rng.uniform(0.82, 1.12, len(angles))
        return centre + np.column_stack([np.cos(angles), np.sin(angles)]) * radii_m[:, None]

    def _make_random_curve(self, start: Array, end: Array, deviation_m: float) -> Array:
        length_m = float(np.linalg.norm(end - start))
        bends = self.rng.normal(0, deviation_m, (round(length_m / 60) + 3, 2))
        count = round(length_m / 4) + 2
        deviations_m = cv2.resize(bends, (2, count), interpolation=cv2.INTER_CUBIC)
        return np.linspace(start, end, count) + deviations_m

    def _is_unpaved(self, centre: Array, radius_m: float) -> bool:
        low, high = (
            np.maximum(self._convert_to_subpixels(centre + sign * radius_m) // 16, 0)
            for sign in (-1, 1)
        )
        return not self.paved[low[1] : high[1] + 1, low[0] : high[0] + 1].any()

    def _convert_to_subpixels(self, points_m: Array) -> Array:
        """Return fixed-point pixels with four fractional bits, for OpenCV's `shift=4`."""
        return np.rint(points_m * (16 / self.pixel_m)).astype(np.int32)

    def _fill_polygon(
        self,
        outline: Array,
        colour: Array | Sequence[int],
        paved: bool = False,
        height_m: float = 0,
    ) -> None:
        points = [self._convert_to_subpixels(outline)]
        cv2.fillPoly(self.colour, points, [float(part) for part in colour], cv2.LINE_AA, 4)
        if paved:
            cv2.fillPoly(self.paved, points, [1], shift=4)
        if height_m:
            cv2.fillPoly(self.height_m, points, [height_m], shift=4)

    def _draw_polyline(
        self, polyline: Array, colour: Array | Sequence[int], width_m: float, paved: bool = False
    ) -> None:
        points, width_px = (
            [self._convert_to_subpixels(polyline)],
            max(round(width_m / self.pixel_m), 1),
        )
        shade = [float(part) for part in colour]
        cv2.polylines(self.colour, points, False, shade, width_px, cv2.LINE_AA, 4)
        if paved:
            cv2.polylines(self.paved, points, False, [1], width_px, shift=4)
