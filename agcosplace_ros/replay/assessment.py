"""The assessment of a replay's metrics, as text for the report."""

from dataclasses import dataclass

from agcosplace_ros.core.records import Reason
from agcosplace_ros.replay.options import LIMITS_BY_FLAG
from agcosplace_ros.replay.score import Summary

# The project's availability target.
MIN_GOOD_PERCENT = 90
MAX_POOR_FRACTION = 1 - MIN_GOOD_PERCENT / 100
# Below the ideal 95, since the recorded GPS has errors of its own.
GOOD_COVERED_PERCENT = 85
# ArduPilot's position aiding times out after 7 to 10 s.
LONG_OUTAGE_S = 10
# At ArduPilot's default 1.5 m/s descent, this is 90 m of height.
MAX_CLIMB_OUTAGE_S = 60
# With fewer frames, the 95th percentile is the maximum.
MIN_FRAME_COUNT = 20
# One frame could equal a map's photo by chance, as in a hover at a waypoint.
MIN_FRAMES_IN_MAP = 3
# The navigator links no frames that are further apart.
MAX_STREAM_INTERVAL_S = 2.0


@dataclass(frozen=True)
class ReplayAssessment:
    level: str
    """good, caution, unchecked or bad."""
    headline: str
    findings: tuple[str, ...]
    concerns: tuple[str, ...]


def format_quantity(value: float | None, unit: str = "") -> str:
    """Format `value` for display. A percentage below 100 is never rounded up to 100."""
    if value is None:
        return "not measured"
    if unit == "%":
        return f"{value:.0f}%" if value in (0, 100) else f"{min(max(value, 0.1), 99.9):.1f}%"
    decimals = 0 if not unit or value >= 100 or value == 0 else 1 if value >= 1 else 2
    return f"{value:,.{decimals}f} {unit}".strip()


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('x') else 's'}"


def assess_replay(summary: Summary) -> ReplayAssessment:
    concerns = [
        *_list_availability_concerns(summary),
        *_list_accuracy_concerns(summary),
        *_list_integrity_concerns(summary),
        *_list_run_concerns(summary),
    ]
    level, headline = _choose_level(summary, bool(concerns))
    return ReplayAssessment(level, headline, tuple(_list_findings(summary)), tuple(concerns))


def _choose_level(summary: Summary, has_concerns: bool) -> tuple[str, str]:
    integrity, autopilot = summary["integrity"], summary["autopilot"]
    if false_count := summary["false_fixes"] or (integrity and integrity["false_fixes"]):
        fixes = f"{format_count(false_count, 'fix')} {'was' if false_count == 1 else 'were'}"
        return "bad", f"Do not fly on this: {fixes} confidently wrong."
    if not summary["fixes"]:
        return "bad", "Do not fly on this: no frame got a fix."
    sends_nothing = autopilot and not autopilot["fixes"] and _is_stream(summary)
    if sends_nothing and autopilot["is_configured"]:
        return "bad", "Do not fly on this: the autopilot would get no fix."
    if summary["false_fixes"] is None:
        return "unchecked", "Not checked: there is no GPS to compare the fixes with."
    if _is_survey_flight(summary):
        return "caution", "This flight built the map, so it does not test it. Replay another."
    if sends_nothing:
        return "caution", "No false fix, but an autopilot would get none of them."
    if has_concerns:
        return "caution", "No false fix, but look into this before you rely on it."
    return "good", "On this recording, the fixes can be trusted."


def _is_stream(summary: Summary) -> bool:
    return bool(0 < summary["frame_interval_s"] <= MAX_STREAM_INTERVAL_S)


def _is_survey_flight(summary: Summary) -> bool:
    return bool(summary["frames_in_map"] >= min(MIN_FRAMES_IN_MAP, summary["frames"]))


def _list_findings(summary: Summary) -> list[str]:
    fixed, frames = format_quantity(summary["fixed"], "%"), format_count(summary["frames"], "frame")
    findings = [f"{summary['fixes']:,} of {frames} got a fix ({fixed})."]
    if summary["fixes_with_truth"]:
        median, p95, maximum = (
            format_quantity(summary[key], "m") for key in ("median_m", "p95_m", "max_m")
        )
        findings.append(
            f"Half were within {median} of the recorded GPS and 95% within {p95}; "
            f"the worst was {maximum} off."
        )
    elif summary["fixes"]:
        sigma = format_quantity(summary["median_sigma_m"], "m")
        findings.append(f"They state a median sigma of {sigma}, which nothing here confirms.")
    if summary["offset"] and summary["offset"]["is_constant"]:
        findings.append(_describe_offset(summary["offset"]))
    if len(summary["phases"]) > 1:
        findings += [_describe_phase(*item) for item in summary["phases"].items()]
    if autopilot := summary["autopilot"]:
        sent = format_quantity(summary["autopilot_fixed"], "%")
        findings.append(
            f"The autopilot would get {autopilot['fixes']:,} of them ({sent} of frames)."
        )
    if (failover := summary["failover"]) and failover["fault"]:
        findings.append(describe_handover(failover))
    return findings


def _describe_offset(offset: Summary) -> str:
    east, north = offset["east_m"], offset["north_m"]
    direction = f"{abs(east):.1f} m {'east' if east > 0 else 'west'}"
    direction += f", {abs(north):.1f} m {'north' if north > 0 else 'south'}"
    text = (
        f"Most of the error is one constant offset of the map, {offset['distance_m']:.1f} m "
        f"({direction}); without it the median is {format_quantity(offset['residual_m'], 'm')}."
    )
    if not offset["has_turned"]:
        text += " On so straight a flight, a wrong camera angle or clock would look the same."
    return text


def _describe_phase(name: str, phase: Summary) -> str:
    text = f"In the {name}, {format_quantity(phase['fixed'], '%')} of frames got a fix"
    if name != "cruise" and phase["lowest_fix_m"] is not None:
        text += (
            f", {'from' if name == 'climb' else 'down to'} {max(phase['lowest_fix_m'], 0):.0f} m"
        )
        text += " above the ground"
    return f"{text}."


def describe_handover(failover: Summary) -> str:
    fault, handover = failover["fault"], failover["handover"]
    causes = []
    if fault and fault["drift_at_s"] is not None:
        causes.append(f"drifting at {fault['drift_m_s']:g} m/s from {fault['drift_at_s']:g} s")
    if fault and fault["cut_at_s"] is not None:
        causes.append(f"cut at {fault['cut_at_s']:g} s")
    text = f"With GPS {' and '.join(causes) or 'as recorded'}, the failover"
    if not handover:
        return f"{text} never changed to vision."
    text += f" changed to vision at {format_quantity(handover['time_s'], 's')}"
    if handover["gps_error_m"]:
        text += f", when GPS was {format_quantity(handover['gps_error_m'], 'm')} off"
    if failover["vision_median_m"] is not None:
        text += (
            f"; its median error on vision was {format_quantity(failover['vision_median_m'], 'm')}"
        )
    return f"{text}."


def _list_availability_concerns(summary: Summary) -> list[str]:
    """Only the cruise counts: near the ground, no frame shows enough to match a map."""
    cruise, concerns = summary["phases"]["cruise"], []
    frames = "frames" if len(summary["phases"]) == 1 else "cruise frames"
    if cruise["fixed"] < MIN_GOOD_PERCENT:
        missing = format_quantity(100 - cruise["fixed"], "%")
        cause = Reason(cruise["main_reason"]).explanation
        concerns.append(f"{missing} of {frames} got no fix, mostly for this reason. {cause}")
        if summary["over_map"] is not None and summary["over_map"] < MIN_GOOD_PERCENT:
            outside = format_quantity(100 - summary["over_map"], "%")
            concerns.append(f"By its GPS, {outside} of the flight lies outside this map.")
    if summary["fixes"] and cruise["longest_outage_s"] > LONG_OUTAGE_S:
        outage = format_quantity(cruise["longest_outage_s"], "s")
        concerns.append(f"One stretch of {outage} had no fix.")
    for name, phase in summary["phases"].items():
        if name != "cruise" and phase["airborne_without_fix_s"] > MAX_CLIMB_OUTAGE_S:
            outage = format_quantity(phase["airborne_without_fix_s"], "s")
            concerns.append(f"In the {name} it flew low for {outage} with no fix.")
    autopilot, sent = summary["autopilot"], cruise["autopilot_fixed"]
    if summary["fixes"] and autopilot and sent < MIN_GOOD_PERCENT:
        # The reasons of frames that have no fix at all are given above.
        withheld = [entry for entry in autopilot["withheld"] if entry["has_fix"]]
        cause = (withheld or autopilot["withheld"])[0]["message"]
        if not _is_stream(summary):
            cause = f"they are stills, over {MAX_STREAM_INTERVAL_S:g} s apart"
        percent = format_quantity(100 - sent, "%")
        concerns.append(f"The autopilot would get no fix for {percent} of {frames}: {cause}.")
    return concerns


def _list_accuracy_concerns(summary: Summary) -> list[str]:
    concerns = []
    if summary["false_fixes"]:
        concerns.append("The recorded GPS is taken as the truth, so check that it was healthy.")
    elif summary["fixes_with_truth"] and summary["p95_m"] >= 25:
        concerns.append("More than one fix in twenty was 25 m or more off.")
    if summary["covered"] is not None and summary["covered"] < GOOD_COVERED_PERCENT:
        cause = "they are overconfident, or the recorded GPS is poor"
        if summary["offset"] and summary["offset"]["is_constant"]:
            cause = "the map is further off than it states (see map build --raster-sigma-m)"
        covered = format_quantity(summary["covered"], "%")
        concerns.append(f"Only {covered} of fixes lay inside their stated 95% circle: {cause}.")
    unchecked = summary["fixes"] - summary["fixes_with_truth"]
    if summary["fixes_with_truth"] and unchecked > summary["fixes"] * MAX_POOR_FRACTION:
        fixes = format_count(unchecked, "fix")
        concerns.append(f"The GPS was missing for {fixes}, left unchecked.")
    if _is_survey_flight(summary):
        frames = format_count(summary["frames_in_map"], "frame")
        concerns.append(f"The map holds {frames} of this recording, so these results flatter it.")
    return concerns


def _list_integrity_concerns(summary: Summary) -> list[str]:
    concerns = []
    if integrity := summary["integrity"]:
        concerns += [
            f"{entry['message']} ({format_count(entry['frames'], 'frame')})"
            for entry in integrity["warnings"]
        ]
        if exceeded_count := integrity["protection_level_exceeded"]:
            frames = format_count(exceeded_count, "frame")
            concerns.append(f"The error passed the protection level on {frames}.")
    autopilot = summary["autopilot"]
    if autopilot and autopilot["fixes_needing_gps"] > autopilot["fixes"] * MAX_POOR_FRACTION:
        concerns.append(
            f"{format_count(autopilot['fixes_needing_gps'], 'fix')} reached the autopilot only "
            "because the map's offset was learnt from GPS. On a flight that starts without GPS "
            "they would be withheld: their own sigma is over autopilot.max_sigma_m."
        )
    if failover := summary["failover"]:
        if failover["fault"] and not failover["fault_reached"]:
            concerns.append("The recording ended before the GPS fault began.")
        elif failover["fault"] and not failover["handover"]:
            concerns.append("Vision never took over from the faulty GPS.")
        if failover["doubted_recorded_gps"]:
            concerns.append("The failover left the recorded GPS, because vision disagreed with it.")
    return concerns


def _list_run_concerns(summary: Summary) -> list[str]:
    concerns = list(summary["warnings"])
    if summary["interrupted"]:
        concerns.append("The replay was interrupted, so this covers only part of the recording.")
    if summary["frames"] < MIN_FRAME_COUNT:
        concerns.append(f"With only {format_count(summary['frames'], 'frame')}, this shows little.")
    for check in summary["limits"]:
        if not check["met"]:
            limit = LIMITS_BY_FLAG[check["limit"]]
            concerns.append(
                f"{limit.label}: {format_quantity(check['value'], limit.unit)}, "
                f"which fails the limit {limit.flag} {check['bound']:g}."
            )
    return concerns
