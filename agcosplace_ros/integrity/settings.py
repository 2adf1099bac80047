"""The settings of the GPS monitor and the failover."""

from dataclasses import dataclass

from agcosplace_ros.core.settings import declare_setting


@dataclass(frozen=True)
class FailoverSettings:
    disagreement_m: float = declare_setting(
        8.0,
        "GPS may be this far from offset-corrected vision, or further where vision is uncertain.",
        (1, 1000),
    )
    max_offset_m: float = declare_setting(
        30.0, "The largest offset of the map that may be learnt from GPS.", (0, 1000)
    )
    hold_s: float = declare_setting(
        1.0, "How long GPS must disagree before vision takes over.", (0, 600)
    )
    recover_s: float = declare_setting(
        5.0, "How long GPS must be healthy and agree before it is used again.", (0, 600)
    )
    gps_timeout_s: float = declare_setting(
        1.5, "GPS is lost after this long with no new message.", (0.1, 60)
    )
    vision_timeout_s: float = declare_setting(
        1.5, "A comparison of GPS with vision is out of date after this long.", (0.1, 60)
    )
    max_gps_sigma_m: float = declare_setting(
        15.0, "GPS that reports a larger sigma gives way to a better vision fix.", (1, 1000)
    )
