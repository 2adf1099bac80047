"""A first pass over a bag: its topics, its GPS track, and how its clocks relate."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from agcosplace_ros.core.records import Geotag
from agcosplace_ros.integrity.status import GpsFix
from agcosplace_ros.messages.adapter import parse_nav_sat_fix
from agcosplace_ros.messages.clocks import MAX_LATENCY_NS, MAX_LEAD_NS, SAME_CLOCK_NS, ClockAligner
from agcosplace_ros.messages.inputs import get_stamp_ns
from agcosplace_ros.sources.recordings.bags.messages import deserialize_record
from agcosplace_ros.sources.recordings.bags.records import Record, Topic
from agcosplace_ros.sources.recordings.bags.topics import TYPES_BY_ROLE
from agcosplace_ros.sources.recordings.gps_track import GpsTrack, is_valid_position

SAMPLED_MESSAGE_COUNT = 90
"""3 s at 30 Hz, which is long beside the jitter of log times."""
MAX_CLOCK_RATE_RATIO = 1.5
"""Separates jitter from a bag re-recorded at half or twice the speed, or converted offline."""
_SAMPLED_TYPES = TYPES_BY_ROLE["image"] + TYPES_BY_ROLE["imu"] + TYPES_BY_ROLE["odometry"]


class BagInventory:
    def __init__(self) -> None:
        self.counts: Counter[Topic] = Counter()
        self.first_messages: dict[Topic, Any] = {}
        """Of the Imu and CameraInfo topics."""
        self._times_ns: dict[Topic, list[tuple[int, int]]] = defaultdict(list)
        self._geotags: dict[Topic, list[Geotag]] = defaultdict(list)
        self._no_fix_counts: Counter[Topic] = Counter()

    def needs_data(self, topic: Topic) -> bool:
        if topic.type in _SAMPLED_TYPES:
            return self.counts[topic] < SAMPLED_MESSAGE_COUNT
        if topic.type in TYPES_BY_ROLE["camera_info"]:
            return topic not in self.first_messages
        return topic.type in TYPES_BY_ROLE["gps"]

    def add_records(self, records: Iterable[Record]) -> None:
        for record in records:
            topic = record.topic
            message = deserialize_record(record) if self.needs_data(topic) else None
            self.counts[topic] += 1
            if message is None:
                continue
            if topic.type in _SAMPLED_TYPES and (stamp_ns := get_stamp_ns(message)):
                self._times_ns[topic].append((stamp_ns, record.logged_ns))
            if topic.type in TYPES_BY_ROLE["gps"]:
                self._add_fix(record, parse_nav_sat_fix(message, get_stamp_ns(message)))
            elif topic.type in TYPES_BY_ROLE["imu"] + TYPES_BY_ROLE["camera_info"]:
                self.first_messages.setdefault(topic, message)

    def _add_fix(self, record: Record, fix: GpsFix) -> None:
        if not is_valid_position(fix.latitude, fix.longitude):
            return
        if not fix.has_fix:
            self._no_fix_counts[record.topic] += 1
            return
        altitude_m = fix.altitude_m if np.isfinite(fix.altitude_m or 0) else None
        self._geotags[record.topic].append(Geotag(fix.latitude, fix.longitude, altitude_m))
        self._times_ns[record.topic].append((fix.stamp_ns, record.logged_ns))

    def has_arrival_times(self, topics: Mapping[str, Topic]) -> bool:
        """Return whether the log times say more about the sensors' clocks than their stamps do.

        They do not if the bag was converted offline or re-recorded at another speed, nor if every
        sensor shares one clock that is not the recorder's, as in a simulator.
        """
        series = [self._times_ns[topic] for topic in topics.values() if self._times_ns.get(topic)]
        times_ns = np.array(self._times_ns[topics["image"]], float).reshape(-1, 2)
        step = max(len(times_ns) // 3, 1)
        stamp_steps, log_steps = (times_ns[step:] - times_ns[:-step]).T
        if len(times_ns) < 2 or np.median(stamp_steps) <= 0:
            return True
        ratio = np.median(log_steps) / np.median(stamp_steps)
        delays_ns = np.array(
            [np.median(np.diff(pairs[:SAMPLED_MESSAGE_COUNT])) for pairs in series]
        )
        is_foreign = (delays_ns < -MAX_LEAD_NS) | (delays_ns > MAX_LATENCY_NS)
        if is_foreign.all() and np.ptp(delays_ns) <= SAME_CLOCK_NS and len(series) > 1:
            return False
        return bool(len(times_ns) < 3 or 1 / MAX_CLOCK_RATE_RATIO < ratio < MAX_CLOCK_RATE_RATIO)

    def make_gps_track(self, topic: Topic, has_arrival_times: bool) -> GpsTrack:
        clocks = ClockAligner()
        stamps_ns = [
            clocks.align_stamp("gps", stamp_ns, logged_ns)
            if has_arrival_times
            else stamp_ns or logged_ns
            for stamp_ns, logged_ns in self._times_ns[topic]
        ]
        return GpsTrack(zip(stamps_ns, self._geotags[topic], strict=True))

    def check_gps_status(self, topic: Topic) -> list[str]:
        if self._geotags[topic] or not self._no_fix_counts[topic]:
            return []
        return [f"The positions on {topic.name} are not used: their status is NO_FIX (-1)."]
