"""The autopilot link's settings. This module needs no pymavlink."""

from dataclasses import dataclass

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.settings import declare_setting

_FUSED_TOPIC_SUFFIXES = {
    "global_position/global": "global_position/raw/fix",
    "ap/geopose/filtered": "ap/navsat",
    "gps/filtered": "gps/fix",
}
"""The fused outputs of MAVROS, ArduPilot's DDS and robot_localization, with their raw topics."""


@dataclass(frozen=True)
class AutopilotSettings:
    url: str = declare_setting(
        "", "serial:DEVICE:BAUD, udpin:HOST:PORT, udpout:HOST:PORT or tcp:HOST:PORT; empty is off."
    )
    kind: str = declare_setting(
        "ardupilot", "The autopilot's firmware.", choices=("ardupilot", "px4")
    )
    system_id: int = declare_setting(
        1, "The vehicle's MAVLink system id; others are ignored.", (1, 254)
    )
    max_sigma_m: float = declare_setting(
        15.0, "A less certain position is sent as no fix.", (0.5, 100)
    )
    override_channel: int = declare_setting(
        0, "The RC channel of the pilot's switch: automatic, GPS, vision. 0 is none.", (0, 18)
    )
    signing_key_file: str = declare_setting(
        "", "A file with the MAVLink 2 signing key or passphrase; empty is unsigned."
    )
    bench_test: bool = declare_setting(
        False, "Send positions that the vehicle cannot have reached. Never with propellers on."
    )


def check_gps_topic(topic: str) -> None:
    """Raise `InputError` if `topic` is an estimator's output, which follows our own fixes."""
    for suffix, raw_suffix in _FUSED_TOPIC_SUFFIXES.items():
        if f"/{topic}".rstrip("/").endswith(f"/{suffix}"):
            raw_topic = topic.rstrip("/").removesuffix(suffix) + raw_suffix
            raise InputError(
                f"gps_topic: {topic} is a fused position, which this node's fixes steer. "
                f"Use the receiver's own topic, such as {raw_topic}."
            )
