"""The metadata in a weights file's header: architecture and thresholds. It needs no torch."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from agcosplace_ros.core.errors import make_damaged_file_error
from agcosplace_ros.core.files import write_atomically
from agcosplace_ros.inference.shipped import get_shipped_weights_path
from agcosplace_ros.network.architecture import Architecture
from agcosplace_ros.network.archives import ARCHITECTURE_KEY

THRESHOLDS_KEY = "thresholds"
TAIL_PROBABILITY = 0.01
"""A few thousand searches estimate the score with this exceedance probability directly."""


@dataclass(frozen=True)
class ScoreTail:
    """The upper tail of the best score at a wrong location, for one size of search."""

    view_count: int
    score: float
    """Exceeded with `TAIL_PROBABILITY`."""
    decay: float
    """The increase in score that divides the probability by e."""

    def compute_log_odds(self, score: float) -> float:
        return (score - self.score) / self.decay - math.log(TAIL_PROBABILITY)


@dataclass(frozen=True)
class MatchThresholds:
    """Thresholds on the score of a dense match against an orthophoto.

    The defaults belong to the aerial model of version 0.1.0, whose weights file stores none.
    """

    retry_score: float = 0.12
    """An alignment that scores less is not refined again (assumed)."""
    confident_score: float = 0.42
    """A match that scores less is verified at a higher zoom (assumed)."""
    mirror_check_score: float = 0.75
    """A match that scores less is compared with that of the mirrored frame (assumed)."""
    wrong_score_tails: tuple[ScoreTail, ...] = (
        ScoreTail(1, 0.12, 0.018),
        ScoreTail(30, 0.12, 0.02),
        ScoreTail(1200, 0.16, 0.025),
    )
    """By ascending `view_count`. Rounded up from a fit to wrong locations; see models/README.md."""

    def compute_log_odds(self, score: float, view_count: int) -> float:
        """Return -ln P(a search of `view_count` views reaches `score` at a wrong location).

        Above the largest calibrated search, the probability grows in proportion to `view_count`.
        """
        tails, log_count = self.wrong_score_tails, math.log(max(view_count, 1))
        log_counts = [math.log(tail.view_count) for tail in tails]
        log_odds = np.interp(log_count, log_counts, [x.compute_log_odds(score) for x in tails])
        return float(log_odds) - max(log_count - log_counts[-1], 0)

    def compute_score(self, log_odds: float, view_count: int) -> float:
        """The inverse of `compute_log_odds`, which is linear in the score."""
        low, high = (self.compute_log_odds(score, view_count) for score in (0, 1))
        return (log_odds - low) / (high - low)

    def to_json(self) -> str:
        return json.dumps(
            {
                "retry_score": self.retry_score,
                "confident_score": self.confident_score,
                "mirror_check_score": self.mirror_check_score,
                "wrong_score_tails": [
                    {"view_count": tail.view_count, "score": tail.score, "decay": tail.decay}
                    for tail in self.wrong_score_tails
                ],
            }
        )

    @classmethod
    def from_json(cls, text: str) -> "MatchThresholds":
        """Raise `TypeError` or `ValueError` for an unknown key or a value out of range."""
        scores = {**json.loads(text)}
        stored_tails = scores.pop("wrong_score_tails", None)
        tails = cls.wrong_score_tails
        if stored_tails is not None:
            tails = tuple(ScoreTail(**tail) for tail in stored_tails)
        values = [*scores.values(), *(x for tail in tails for x in (tail.score, tail.decay))]
        if not all(0 < value <= 1 for value in values):
            raise ValueError(f"scores must be in (0, 1]: {text}")
        view_counts = [0, *(tail.view_count for tail in tails)]
        if not (tails and (np.diff(view_counts) > 0).all()):
            raise ValueError(f"view counts must be positive and ascending: {text}")
        return cls(**scores, wrong_score_tails=tails)


@dataclass(frozen=True)
class ModelMetadata:
    architecture: Architecture
    thresholds: MatchThresholds


def read_model_metadata(weights_path: Path) -> ModelMetadata:
    try:
        with safe_open(weights_path, "numpy") as file:
            header = file.metadata()
        return ModelMetadata(
            Architecture.from_json(header[ARCHITECTURE_KEY]),
            MatchThresholds.from_json(header.get(THRESHOLDS_KEY, "{}")),
        )
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise make_damaged_file_error(weights_path) from error


def read_shipped_thresholds() -> MatchThresholds:
    return read_model_metadata(get_shipped_weights_path()).thresholds


def copy_with_thresholds(source: Path, destination: Path, thresholds: MatchThresholds) -> None:
    with safe_open(source, "numpy") as file:
        header = file.metadata() | {THRESHOLDS_KEY: thresholds.to_json()}
    write_atomically(destination, save(load_file(source), header))
