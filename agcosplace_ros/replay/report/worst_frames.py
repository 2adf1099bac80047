"""The few frames that a report shows, chosen as they stream past."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from functools import cached_property

from agcosplace_ros.core.geo import Array
from agcosplace_ros.core.records import Result
from agcosplace_ros.replay.score import is_false_fix

MAX_MATCHED_EXAMPLES, MAX_MISSED_EXAMPLES = 4, 2
# Video frames this close in time show the same thing.
MIN_SEPARATION_S = 2.0
# Covers replay's match latency at 60 Hz.
RECENT_FRAME_COUNT = 16


@dataclass(frozen=True, eq=False)
class ExampleFrame:
    name: str
    time_s: float
    result: Result
    error_m: float | None
    image: Array

    @cached_property
    def is_false_fix(self) -> bool:
        fix = self.result.fix
        return bool(fix and self.error_m is not None and is_false_fix(self.error_m, fix.sigma_m))

    @cached_property
    def severity(self) -> tuple[bool, float, float]:
        """False fixes first, then by error, and by stated uncertainty where there is no truth."""
        fix = self.result.fix
        error_m = -math.inf if self.error_m is None else self.error_m
        return self.is_false_fix, error_m, fix.sigma_m if fix else 0


class WorstFrames:
    """The worst matched fixes, the worst one between matches, and a frame for each reason."""

    def __init__(self) -> None:
        self._fixes: dict[bool, list[ExampleFrame]] = defaultdict(list)
        self._missed_detections: dict[str, ExampleFrame] = {}
        self._recent: deque[ExampleFrame] = deque(maxlen=RECENT_FRAME_COUNT)

    def add_candidate(self, example: ExampleFrame) -> None:
        """A match arrives with a later frame's result, but is drawn on the frame that it is of."""
        result = example.result
        if result.match_stamp_ns not in (None, result.stamp_ns):
            for earlier in self._recent:
                if earlier.result.stamp_ns == result.match_stamp_ns:
                    matched = replace(
                        earlier.result, match=result.match, candidates=result.candidates
                    )
                    self._rank_example(replace(earlier, result=matched))
            example = replace(example, result=replace(result, match=None, candidates=()))
        self._recent.append(example)
        self._rank_example(example)

    def _rank_example(self, example: ExampleFrame) -> None:
        if not example.result.fix:
            self._missed_detections.setdefault(example.result.status, example)
            return
        matched = example.result.match is not None
        ranked = sorted(
            [*self._fixes[matched], example], key=lambda entry: entry.severity, reverse=True
        )
        kept: list[ExampleFrame] = []
        for entry in ranked:
            if _is_apart(entry, kept):
                kept.append(entry)
        self._fixes[matched] = kept[: MAX_MATCHED_EXAMPLES if matched else 1]

    def select_examples(self, frames_by_status: dict[str, int]) -> list[ExampleFrame]:
        matched = self._fixes[True]
        # A frame between matches shows less, so it is included only if it is the worst.
        tracked = [
            entry
            for entry in self._fixes[False]
            if not matched or entry.severity > matched[0].severity
        ]
        fixes = [
            entry for entry in tracked if entry.is_false_fix or _is_apart(entry, matched)
        ] + matched
        reasons = sorted(self._missed_detections, key=lambda reason: -frames_by_status[reason])
        return fixes + [self._missed_detections[reason] for reason in reasons[:MAX_MISSED_EXAMPLES]]


def _is_apart(example: ExampleFrame, others: list[ExampleFrame]) -> bool:
    return not any(0 < abs(example.time_s - other.time_s) < MIN_SEPARATION_S for other in others)
