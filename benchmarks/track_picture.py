"""The README's picture: a flight's fixes beside its GPS, with no imagery.

python benchmarks/track_picture.py MAP FLIGHT_FOLDER docs/track.png
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sites import read_flight

from agcosplace_ros import Localizer


def main() -> None:
    localizer = Localizer.open(sys.argv[1])
    flight, origin_m = read_flight(Path(sys.argv[2])), localizer.map.origin_utm_m[:2]
    truth_m = np.array([localizer.map.zone.to_utm(*truth) for _, truth in flight]) - origin_m
    fixes = [localizer.process(frame).fix for frame, _ in flight]
    fixes_m = np.array([(fix.east_m, fix.north_m) for fix in fixes if fix]) - origin_m
    figure = Figure(figsize=(7.2, 4.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(*truth_m.T, ".-", color="0.55", linewidth=0.8, markersize=3, label="GPS")
    label = f"camera alone ({len(fixes_m)} of {len(flight)})"
    axes.plot(*fixes_m.T, "o", color="tab:blue", fillstyle="none", markersize=5, label=label)
    axes.set(xlabel="East (m)", ylabel="North (m)")
    axes.axis("equal")
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(sys.argv[3], dpi=100)


if __name__ == "__main__":
    main()
