"""The options of a map build."""

from dataclasses import dataclass, field
from pathlib import Path

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.settings import Settings
from agcosplace_ros.sources.recordings.frame_source import RecordingOptions

DEFAULT_HEIGHTS_M = (40.0, 250.0)
"""From low inspection flights to twice the usual legal ceiling of 120 m."""
HEIGHT_LIMITS_M = (5.0, 20_000.0)
DEFAULT_RASTER_SIGMA_M = 5.0
"""Assumed for satellite imagery and mosaics without ground control, which are 5 to 10 m off."""
DEFAULT_MARGIN_M = 100.0
"""Assumed to cover the overshoot of a turn, and the drift before a loss of GPS is detected."""


@dataclass(frozen=True)
class BuildOptions:
    overwrite: bool = False
    geotags_only: bool = False
    model: Path | None = None
    dem: Path | str | None = None
    heights_m: tuple[float, float] | None = None
    """None takes the heights of `route`, or else `DEFAULT_HEIGHTS_M`."""
    raster_sigma_m: float = DEFAULT_RASTER_SIGMA_M
    settings: Settings = field(default_factory=Settings)
    topics: RecordingOptions = field(default_factory=RecordingOptions)
    route: Path | str | None = None
    area: Path | str | None = None
    margin_m: float = DEFAULT_MARGIN_M
    scheduler: str | None = None
    """The address of a Dask scheduler."""

    def check_ranges(self) -> None:
        low_m, high_m = self.heights_m or DEFAULT_HEIGHTS_M
        if not HEIGHT_LIMITS_M[0] <= low_m <= high_m <= HEIGHT_LIMITS_M[1]:
            raise InputError(f"--heights {low_m:g} {high_m:g}: give LOW HIGH, within 5 to 20000 m.")
        for flag, value_m, limit_m in (
            ("--raster-sigma-m", self.raster_sigma_m, 100),
            ("--margin-m", self.margin_m, 20_000),
        ):
            if not 0 <= value_m <= limit_m:
                raise InputError(f"{flag} {value_m:g}: give a distance within 0 to {limit_m} m.")
