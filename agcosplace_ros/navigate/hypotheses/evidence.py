"""One search's outcome as evidence: hits, misses, new hypotheses, and which one is the track.

Hypotheses are held in a tuple whose first entry is the track.
"""

import math
from dataclasses import dataclass, replace

from agcosplace_ros.core.geo import Array
from agcosplace_ros.localize.candidates import ACCEPTANCE_LOG_LIKELIHOOD_RATIO
from agcosplace_ros.maps.terrain import Terrain
from agcosplace_ros.navigate.filter.ground import compute_footprint_m
from agcosplace_ros.navigate.filter.initialization import (
    UNVERIFIED_SURFACE_NOISE_M2_S3,
    UNVERIFIED_SURFACE_SPEED_M_S,
)
from agcosplace_ros.navigate.filter.match_update import initialize_from_match
from agcosplace_ros.navigate.filter.state import SURFACE_VELOCITY
from agcosplace_ros.navigate.hypotheses.association import (
    Association,
    AssociationContext,
    associate_observations,
    get_map_uncertainty,
)
from agcosplace_ros.navigate.hypotheses.hypothesis import (
    CONFIRMED_LOG_ODDS,
    DECISIVE_LOG_RATIO,
    MAX_LOG_ODDS,
    VIEW_EVIDENCE,
    Hypothesis,
)
from agcosplace_ros.navigate.hypotheses.scale_transfer import transfer_scale
from agcosplace_ros.navigate.hypotheses.search import Observation, SearchOutcome
from agcosplace_ros.navigate.steps import Step

MAX_HYPOTHESIS_COUNT = 4
"""Each costs a filter and a match in every search."""
ALIASED_LOG_ODDS = 2.0
"""Half a view: enough to survive one miss."""
SEQUENCE_LOG_ODDS = 2 * VIEW_EVIDENCE
"""What a hypothesis that began weak must gather before it gives a fix."""
MAX_DETECTION_PROBABILITY = 0.7
"""Misses are correlated: fog or another season hides every view alike."""
BROKEN_TRACK_LOG_ODDS, BROKEN_TRACK_PENALTY = 6.0, 2.3
"""Where nothing links a track to the frame, three contradicting matches replace it."""
MIN_REPLACING_MATCH_COUNT = 3
"""So that neither one match nor its repetition moves a track."""
VAGUE_PENALTY = 0.1
"""For each search, so that a lost track does not block others for ever."""
MAX_RIVAL_AGE_S = 30.0
"""Assumed: a rival unmatched for this long is not worth its cost."""


@dataclass(frozen=True)
class EvidenceUpdate:
    hypotheses: tuple[Hypothesis, ...]
    association: Association | None
    """Of the hypothesis that is now the track."""
    is_contradicted: bool
    """The frame matched somewhere that the track could not be."""


def weigh_outcome(
    hypotheses: tuple[Hypothesis, ...], outcome: SearchOutcome, context: AssociationContext
) -> EvidenceUpdate:
    """`hypotheses` must be those that the search was planned for."""
    observations, step = outcome.observations, outcome.request.step
    has_accepted = any(each.match.candidate.is_accepted for each in observations)
    hypotheses = tuple(transfer_scale(each, observations, context) for each in hypotheses)
    updated: dict[int, tuple[Hypothesis, Association | None]] = {}
    claimed: list[Observation] = []
    # A vague hypothesis would claim anything, so it chooses last and from what is left.
    for index in sorted(range(len(hypotheses)), key=lambda index: hypotheses[index].is_vague):
        hypothesis = hypotheses[index]
        free = [each for each in observations if not any(each is other for other in claimed)]
        association = associate_observations(hypothesis, free, context)
        may_merge = association is None and index > 0 and not hypothesis.is_vague
        if may_merge and associate_observations(hypothesis, claimed, context):
            continue  # It has converged on a better hypothesis.
        centre_m = outcome.request.view_centres_m[index]
        if association:
            claimed.append(association.observation)
            hypothesis = association.hypothesis
        if association and not association.observation.is_dominated:
            hypothesis = _count_hit(hypothesis, association.observation)
        else:
            probability = outcome.detection_probabilities[index]
            hypothesis = _count_miss(hypothesis, centre_m, step, probability, has_accepted)
        if not (association and association.observation.match.candidate.is_accepted):
            hypothesis = _doubt_surface(hypothesis)
        updated[index] = hypothesis, association
    entries = [updated[index] for index in sorted(updated)]
    has_track = any(each.is_established and not each.is_vague for each, _ in entries)
    for observation in observations:
        is_free = not any(observation is other for other in claimed)
        # A weak candidate is followed up only while there is nothing better to follow.
        is_promising = observation.match.candidate.is_accepted or not (
            has_track or observation.is_aliased
        )
        if is_free and is_promising and not observation.is_dominated:
            born = _make_hypothesis(observation, context.terrain)
            entries.append((born, Association(born, observation)))
    entries = _rank_entries(entries, has_track=bool(hypotheses))
    association = entries[0][1] if entries else None
    ranked = _confirm_track(tuple(hypothesis for hypothesis, _ in entries))
    return EvidenceUpdate(ranked, association, has_accepted and bool(entries) and not association)


def _compute_evidence(observation: Observation) -> float:
    fraction = observation.match.candidate.log_likelihood_ratio / ACCEPTANCE_LOG_LIKELIHOOD_RATIO
    return VIEW_EVIDENCE * min(max(fraction, 0), 1)


def _count_hit(hypothesis: Hypothesis, observation: Observation) -> Hypothesis:
    if observation.match.candidate.is_accepted:
        hypothesis = replace(hypothesis, miss_count=0)
    if observation.is_aliased or not math.isfinite(hypothesis.alias_sigma_m):
        return hypothesis
    match = observation.match
    footprint_m = match.range_m * match.step.camera.footprint_per_range
    hypothesis, new_fraction = hypothesis.count_view(match.view_centre_m, footprint_m)
    log_odds = hypothesis.log_odds + new_fraction * _compute_evidence(observation)
    if observation.is_global:
        log_odds = max(log_odds, VIEW_EVIDENCE)
    is_supported = observation.is_global or log_odds >= SEQUENCE_LOG_ODDS
    return replace(
        hypothesis,
        log_odds=log_odds,
        is_supported=hypothesis.is_supported or is_supported,
        view_count=hypothesis.view_count + new_fraction * match.candidate.is_accepted,
    )


def _count_miss(
    hypothesis: Hypothesis, centre_m: Array, step: Step, probability: float, has_accepted: bool
) -> Hypothesis:
    state, log_odds = hypothesis.state, hypothesis.log_odds
    if not hypothesis.is_supported:
        log_odds -= VIEW_EVIDENCE / 2
    elif has_accepted and not state.is_continuous and hypothesis.match_count:
        log_odds = min(log_odds, BROKEN_TRACK_LOG_ODDS) - BROKEN_TRACK_PENALTY
    elif hypothesis.is_vague or not state.has_map_pose:
        log_odds -= VAGUE_PENALTY
    else:
        footprint_m = compute_footprint_m(state, step.camera)
        hypothesis, fraction = hypothesis.count_view(centre_m, footprint_m)
        if has_accepted:
            fraction = 1.0  # The frame was matchable, so its miss counts even in a hover.
        else:
            probability = min(probability, MAX_DETECTION_PROBABILITY)
        log_odds += fraction * math.log(1 - probability)
    return replace(hypothesis, log_odds=log_odds)


def _doubt_surface(hypothesis: Hypothesis) -> Hypothesis:
    """The map has not confirmed that the camera sees the ground, so what it sees may be moving."""
    state = hypothesis.state.copy()
    if not state.surface_noise_m2_s3:
        state.variances[SURFACE_VELOCITY] += UNVERIFIED_SURFACE_SPEED_M_S**2
        state.surface_noise_m2_s3 = UNVERIFIED_SURFACE_NOISE_M2_S3
    return replace(hypothesis, state=state, miss_count=hypothesis.miss_count + 1)


def _make_hypothesis(observation: Observation, terrain: Terrain) -> Hypothesis:
    match = observation.match
    state = initialize_from_match(match, terrain)
    log_odds = _compute_evidence(observation)
    if observation.is_aliased or not observation.is_global:
        log_odds = min(log_odds, ALIASED_LOG_ODDS)
    return Hypothesis(
        object(),
        state,
        state,
        get_map_uncertainty(match),
        log_odds,
        is_supported=observation.is_global,
        alias_sigma_m=math.inf if observation.is_aliased else 0.0,
        match_count=1,
        view_count=float(observation.is_unique),
        view_centres_m=() if observation.is_aliased else (match.view_centre_m,),
    )


def _rank_entries(
    entries: list[tuple[Hypothesis, Association | None]], has_track: bool
) -> list[tuple[Hypothesis, Association | None]]:
    """Drop the refuted and put the track first. An established track is not lightly replaced."""
    track = entries[0] if has_track and entries[0][0].is_established else None
    ranked = sorted(
        (entry for entry in entries if entry is not track and _is_worth_keeping(entry[0])),
        key=lambda entry: (not entry[0].is_supported, -entry[0].log_odds),
    )
    if track:
        rival = ranked[0][0] if ranked else None
        is_beaten = (
            rival is not None
            and rival.is_established
            and rival.match_count >= MIN_REPLACING_MATCH_COUNT
            and rival.log_odds > track[0].log_odds + DECISIVE_LOG_RATIO
        )
        ranked.insert(int(is_beaten), track)
    return ranked[:MAX_HYPOTHESIS_COUNT]


def _is_worth_keeping(hypothesis: Hypothesis) -> bool:
    age_s = (hypothesis.state.stamp_ns - hypothesis.state.matched_ns) / 1e9
    return hypothesis.log_odds > 0 and age_s < MAX_RIVAL_AGE_S and not hypothesis.is_vague


def _confirm_track(hypotheses: tuple[Hypothesis, ...]) -> tuple[Hypothesis, ...]:
    """Compare the track with its runner-up and with "outside the map", and bound all the odds."""
    if not hypotheses:
        return ()
    track, *others = hypotheses
    runner_up = max([0, *(other.log_odds for other in others if other.is_supported)])
    if track.is_confirmed:
        track = replace(track, is_confirmed=track.log_odds >= CONFIRMED_LOG_ODDS)
    elif track.is_established and track.log_odds - runner_up >= CONFIRMED_LOG_ODDS:
        track = replace(track, is_confirmed=True, log_odds=MAX_LOG_ODDS)
    others = [replace(other, is_confirmed=False) for other in others]
    excess = max(max(each.log_odds for each in (track, *others)) - MAX_LOG_ODDS, 0)
    return tuple(replace(each, log_odds=each.log_odds - excess) for each in (track, *others))
