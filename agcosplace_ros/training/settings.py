"""Training settings and their presets. This module does not import torch."""

from dataclasses import dataclass, replace

from agcosplace_ros.core.settings import declare_setting

DEFAULT_MAX_MEMORY_GB = 8.0
"""About 45 km² at the finest resolution that training uses."""


@dataclass(frozen=True)
class Schedule:
    """The defaults are table 2 of the paper."""

    epochs: int = declare_setting(50, "Each ends with validation and a checkpoint.", (1, 100_000))
    steps_per_epoch: int = declare_setting(10_000, "Batches in an epoch.", (1, 10_000_000))
    batch_size: int = declare_setting(
        32, "Images, or pairs for aerial, over all processes.", (2, 8192)
    )
    learning_rate: float = declare_setting(1e-5, "Learning rate of the network.", (1e-9, 1))
    image_px: int = declare_setting(512, "The side of the network's input.", (64, 2048))
    seed: int = declare_setting(0, "The same seed gives the same batches.", (0, 2**31))


@dataclass(frozen=True)
class PaperSettings(Schedule):
    """Tables 1 to 3 of the paper."""

    classifier_learning_rate: float = declare_setting(
        0.01, "Learning rate of the classifiers.", (1e-9, 1)
    )
    cell_m: float = declare_setting(10.0, "M: the side of a class's square.", (0.1, 100_000))
    heading_bin_deg: float = declare_setting(30.0, "Alpha: the headings in one class.", (1, 360))
    cell_stride: int = declare_setting(5, "N: cells between classes of one group.", (1, 100))
    heading_stride: int = declare_setting(
        2, "L: heading bins between classes of one group.", (1, 360)
    )
    groups: int = declare_setting(
        1, "How many groups to train on, one for each epoch.", (1, 10_000)
    )
    min_images_per_class: int = declare_setting(10, "Smaller classes are dropped.", (1, 100_000))
    brightness: float = declare_setting(0.7, "Colour jitter.", (0, 1))
    contrast: float = declare_setting(0.7, "Colour jitter.", (0, 1))
    hue: float = declare_setting(0.5, "Colour jitter.", (0, 0.5))
    saturation: float = declare_setting(0.7, "Colour jitter.", (0, 1))
    random_resized_crop: float = declare_setting(
        0.5, "Maximum fraction of the area that a crop removes.", (0, 0.95)
    )


_AERIAL = Schedule(epochs=12, steps_per_epoch=300, batch_size=40, learning_rate=4e-4, image_px=176)

PRESETS = {
    "aerial": _AERIAL,
    # On a single site, more steps or a higher rate would cause catastrophic forgetting.
    "aerial with --from": replace(_AERIAL, epochs=4, steps_per_epoch=50, learning_rate=5e-5),
    "paper": PaperSettings(),
}
