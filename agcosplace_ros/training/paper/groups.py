"""CosPlace's classes and groups: neighbouring classes overlap, so they never share a classifier."""

from collections import Counter
from pathlib import Path

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.training.named_images import iterate_image_paths, require_cosplace_name
from agcosplace_ros.training.settings import PaperSettings

Key = tuple[int, int, int]
Group = list[list[Path]]
"""For each class, the paths of its images."""


def compute_class_key(path: Path, settings: PaperSettings) -> Key:
    """An empty heading counts as north."""
    image = require_cosplace_name(path)
    return (
        int(image.east_m // settings.cell_m),
        int(image.north_m // settings.cell_m),
        int((image.heading_deg or 0) % 360 // settings.heading_bin_deg),
    )


def compute_group_key(key: Key, settings: PaperSettings) -> Key:
    east, north, heading = key
    stride = settings.cell_stride
    return east % stride, north % stride, heading % settings.heading_stride


def read_groups(directory: Path, settings: PaperSettings) -> list[Group]:
    """Return the groups with the most classes. Two passes avoid storing the other paths."""
    sizes = Counter(compute_class_key(path, settings) for path in iterate_image_paths(directory))
    classes = sorted(key for key, size in sizes.items() if size >= settings.min_images_per_class)
    if not sizes:
        raise InputError(f"{directory}: holds no images. Give the parent of train/ and val/.")
    if not classes:
        raise InputError(
            f"{directory}: no classes. Its {sizes.total()} images fall in {len(sizes)} cells, the "
            f"fullest with {max(sizes.values())}, but a class needs "
            f"{settings.min_images_per_class}. Lower --min-images-per-class, raise --cell-m, or "
            "use the aerial preset for a drone survey."
        )
    counts = Counter(compute_group_key(key, settings) for key in classes)
    # A classifier with one class has nothing to learn.
    usable = [group for group in sorted(counts, key=lambda g: (-counts[g], g)) if counts[group] > 1]
    if len(usable) < settings.groups:
        raise InputError(
            f"{directory}: its {len(classes)} classes make {len(usable)} groups of two classes or "
            f"more, but --groups asks for {settings.groups}. Lower --groups, --cell-stride or "
            "--min-images-per-class."
        )
    groups: dict[Key, Group] = {group: [] for group in usable[: settings.groups]}
    paths: dict[Key, list[Path]] = {}
    for key in classes:
        if compute_group_key(key, settings) in groups:
            groups[compute_group_key(key, settings)].append(paths.setdefault(key, []))
    for path in iterate_image_paths(directory):
        if (key := compute_class_key(path, settings)) in paths:
            paths[key].append(path)
    return list(groups.values())
