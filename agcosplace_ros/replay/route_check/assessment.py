"""From the quality at each sample of a route to its stretches and its verdict."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import groupby
from typing import Any

import numpy as np

from agcosplace_ros.core.geo import Array, Zone

EXIT_STATUS_BY_VERDICT = {"good": 0, "bad": 3, "caution": 4}
CAUTION_GAP_S = 3.0
"""After this long without a match the navigator reports dead reckoning."""
CAUTION_WEAK_FRACTION = 0.25
"""Assumed: real frames match less well than rendered ones, so weak ground may give nothing."""


class Quality(str, Enum):
    GOOD = "good"
    WEAK = "weak"
    AMBIGUOUS = "ambiguous"
    ABSENT = "absent"


@dataclass(frozen=True)
class Prediction:
    quality: Quality
    cause: str = ""
    sigma_m: float | None = None


def assess_route(
    predictions: Sequence[Prediction],
    points_m: Array,
    distances_m: Array,
    zone: Zone,
    speed_m_s: float,
    max_coast_s: float,
) -> dict[str, Any]:
    """Return the figures of check.json. Each sample stands for the route half-way to the next."""
    edges_m = np.concatenate([[0], (distances_m[1:] + distances_m[:-1]) / 2, distances_m[-1:]])

    def describe_stretch(indices: list[int]) -> dict[str, Any]:
        start_m, end_m = float(edges_m[indices[0]]), float(edges_m[indices[-1] + 1])
        causes = [predictions[index].cause for index in indices]
        return {
            "from_m": round(start_m, 1),
            "to_m": round(end_m, 1),
            "length_m": round(end_m - start_m, 1),
            "duration_s": round((end_m - start_m) / speed_m_s, 1),
            "start": [round(value, 7) for value in zone.to_latlon(*points_m[indices[0]])],
            "end": [round(value, 7) for value in zone.to_latlon(*points_m[indices[-1]])],
            "cause": max(sorted(set(causes)), key=causes.count),
        }

    indices, qualities = range(len(predictions)), [each.quality for each in predictions]
    has_fix = [quality in (Quality.GOOD, Quality.WEAK) for quality in qualities]
    gaps = [
        describe_stretch(list(run)) for ok, run in groupby(indices, has_fix.__getitem__) if not ok
    ]
    longest_gap = max(gaps, key=lambda gap: gap["length_m"], default=None)
    weights = np.diff(edges_m) if edges_m[-1] else np.ones(len(predictions))
    fractions = {
        quality: float(np.average([each is quality for each in qualities], weights=weights))
        for quality in Quality
    }
    verdict, findings = _choose_verdict(fractions, longest_gap, max_coast_s)
    return {
        "verdict": verdict,
        "findings": findings,
        "length_m": round(float(edges_m[-1]), 1),
        "speed_m_s": speed_m_s,
        "percent": {quality.value: round(100 * value, 1) for quality, value in fractions.items()},
        "longest_gap": longest_gap,
        "stretches": [
            {"quality": quality.value, **describe_stretch(list(run))}
            for quality, run in groupby(indices, qualities.__getitem__)
        ],
    }


def _choose_verdict(
    fractions: dict[Quality, float], gap: dict[str, Any] | None, max_coast_s: float
) -> tuple[str, list[str]]:
    faults, concerns = [], []
    if not fractions[Quality.GOOD]:
        faults.append("No part of the route gives a good fix.")
    if gap and gap["duration_s"] > CAUTION_GAP_S:
        finding = (
            f"From {gap['from_m']:,.0f} to {gap['to_m']:,.0f} m there is no fix for "
            f"{gap['duration_s']:.0f} s ({gap['cause']})"
        )
        if gap["duration_s"] > max_coast_s:
            faults.append(f"{finding}: over tracking.max_coast_s, {max_coast_s:g} s.")
        else:
            concerns.append(f"{finding}: the aircraft must cross it by dead reckoning.")
    if fraction := fractions[Quality.AMBIGUOUS]:
        concerns.append(f"Along {fraction:.0%} of the route the ground looks like other ground.")
    if (fraction := fractions[Quality.WEAK]) > CAUTION_WEAK_FRACTION:
        concerns.append(f"Along {fraction:.0%} of the route fixes are weak.")
    verdict = "bad" if faults else "caution" if concerns else "good"
    return verdict, faults + concerns or ["Fixes are expected along the whole route."]
