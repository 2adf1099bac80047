"""What DDS sequence numbers reveal about a camera topic: lost frames, and a second publisher.

rclpy gives them from Iron on. It never says which publisher sent a message.
"""

from collections import Counter, deque
from dataclasses import dataclass

from agcosplace_ros.messages.camera_selection import MAX_PERIOD_NS

MAX_SEQUENCE_GAP = 10
"""Assumed: with several publishers, a longer step in the sequence is another publisher's."""
ACTIVE_S = 2.0
"""Assumed: a publisher that is silent for longer has stopped."""
EXPIRY_S = MAX_PERIOD_NS / 1e9
LOSS_WINDOW_FRAMES = 50
MAX_LOSS_FRACTION = 0.1


@dataclass
class _Stream:
    publisher_id: int
    frame_id: str
    sequence_number: int
    received_s: float
    is_ambiguous: bool = False


class StreamMonitor:
    def __init__(self) -> None:
        self.lost_count = 0
        self._streams: list[_Stream] = []
        self._gaps: deque[int] = deque(maxlen=LOSS_WINDOW_FRAMES)
        self._is_ambiguous = False
        self._stream_counts: Counter[str] = Counter()

    def identify_publisher(
        self, frame_id: str, sequence_number: int, publisher_count: int, now_s: float
    ) -> int | None:
        """Return an id for the message's publisher, or None if two cannot be told apart."""
        self._streams = [s for s in self._streams if now_s - s.received_s < EXPIRY_S]
        peers = [stream for stream in self._streams if stream.frame_id == frame_id]
        earlier = [stream for stream in peers if stream.sequence_number < sequence_number]
        if publisher_count <= 1:
            # The live sequence may pass the last number of a publisher that has gone.
            earlier = [s for s in earlier if now_s - s.received_s < ACTIVE_S] or earlier
        stream = max(earlier, key=lambda s: (s.sequence_number, s.received_s), default=None)
        gap = sequence_number - stream.sequence_number - 1 if stream else 0
        if stream and (gap < MAX_SEQUENCE_GAP or publisher_count <= 1):
            self.lost_count += gap
            self._gaps.append(gap)
        elif len(peers) == 1 and publisher_count <= 1:
            stream = peers[0]  # The camera has restarted.
        else:
            stream = _Stream(self._stream_counts[frame_id], frame_id, sequence_number, now_s)
            self._stream_counts[frame_id] += 1
            self._streams.append(stream)
        stream.sequence_number, stream.received_s = sequence_number, now_s
        others = [s for s in peers if s is not stream and now_s - s.received_s < ACTIVE_S]
        # Two sequences that have met may have been exchanged, so they stay ambiguous.
        self._is_ambiguous = stream.is_ambiguous = any(
            other.is_ambiguous or abs(other.sequence_number - sequence_number) <= MAX_SEQUENCE_GAP
            for other in others
        )
        return None if self._is_ambiguous else stream.publisher_id

    def get_warnings(self) -> dict[str, str]:
        warnings, gaps = {}, list(self._gaps)
        if self._is_ambiguous:
            warnings["cameras"] = (
                "Two cameras publish on the image topic with one frame_id, and cannot be told "
                "apart, so neither is used. Give each its own topic."
            )
        if sum(gaps) > max(MAX_LOSS_FRACTION * (sum(gaps) + len(gaps)), 2):
            warnings["loss"] = (
                "Over 10% of the camera's frames are lost in transport. Make it reliable, publish "
                "JPEG, or start it with the profile config/fastdds_large_images.xml."
            )
        return warnings
