"""Exponential tails fitted to the scores of wrong locations."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from agcosplace_ros.core.geo import Array
from agcosplace_ros.inference.metadata import TAIL_PROBABILITY, MatchThresholds, ScoreTail

FITTED_FRACTION = 0.05
"""The highest scores, to which the exponential is fitted; the usual peaks-over-threshold choice."""
MIN_FITTED_COUNT = 10
CONFIDENCE_SIGMAS = 1.645
"""The decay is the upper end of a one-sided 95% interval."""
MIN_DECAY = 0.01
"""About five cells: a floor for a sample in which almost no search aligned at all."""
MAX_OUTLIER_FACTOR = 5
"""The tail is widened until the highest score is at most this much rarer than one per sample."""
UNCALIBRATED_MARGIN = 0.1
"""Added to the scores of a model until it is calibrated (assumed)."""


def fit_score_tail(scores: Array, view_count: int) -> ScoreTail:
    """`scores` has the best score of each wrong search, and 0 where nothing aligned."""
    descending = np.sort(scores[scores > 0])[::-1]
    count = min(max(round(FITTED_FRACTION * len(scores)), MIN_FITTED_COUNT), len(descending) - 1)
    if count < 1:
        return ScoreTail(view_count, float(scores.max(initial=MIN_DECAY)), MIN_DECAY)
    start, excesses = descending[count], descending[:count] - descending[count]
    decay = max(
        excesses.mean() * math.exp(CONFIDENCE_SIGMAS / math.sqrt(count)),
        excesses[0] / math.log(MAX_OUTLIER_FACTOR * count),
        MIN_DECAY,
    )
    score = start + decay * math.log(count / len(scores) / TAIL_PROBABILITY)
    score, decay = np.clip([score, decay], MIN_DECAY, 1).round(4).tolist()
    return ScoreTail(view_count, score, decay)


def enforce_monotonicity(tails: Sequence[ScoreTail]) -> tuple[ScoreTail, ...]:
    """Sort by size of search, and let no search accept a score that a smaller one rejects."""
    ordered: list[ScoreTail] = []
    for tail in sorted(tails, key=lambda tail: tail.view_count):
        if ordered:
            tail = _take_maximum(tail, ordered[-1])
        ordered = [*(x for x in ordered if x.view_count < tail.view_count), tail]
    return tuple(ordered)


def raise_to_floor(tails: Sequence[ScoreTail], floor: MatchThresholds) -> tuple[ScoreTail, ...]:
    """Return tails that are nowhere more permissive than `tails` or `floor`."""
    curves = MatchThresholds(wrong_score_tails=tuple(tails)), floor
    view_counts = {tail.view_count for curve in curves for tail in curve.wrong_score_tails}
    return enforce_monotonicity([_get_tail(x, count) for x in curves for count in view_counts])


def make_uncalibrated_thresholds(reference: MatchThresholds) -> MatchThresholds:
    tails = [
        replace(tail, score=round(min(tail.score + UNCALIBRATED_MARGIN, 1), 4))
        for tail in reference.wrong_score_tails
    ]
    return replace(reference, wrong_score_tails=tuple(tails))


def _get_tail(thresholds: MatchThresholds, view_count: int) -> ScoreTail:
    log_odds = -math.log(TAIL_PROBABILITY)
    score, next_score = (thresholds.compute_score(log_odds + step, view_count) for step in (0, 1))
    return ScoreTail(view_count, min(score, 1), next_score - score)


def _take_maximum(tail: ScoreTail, other: ScoreTail) -> ScoreTail:
    return replace(tail, score=max(tail.score, other.score), decay=max(tail.decay, other.decay))
