"""H.264 and H.265 packets on image topics, decoded by PyAV, which only such a topic imports."""

import re
from typing import Any

from agcosplace_ros.core.errors import FrameError

VIDEO_DEFINITIONS = {
    "foxglove_msgs/msg/CompressedVideo": (
        "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format"
    ),
    "ffmpeg_image_transport_msgs/msg/FFMPEGPacket": (
        "std_msgs/Header header\nint32 width\nint32 height\nstring encoding\nuint64 pts\n"
        "uint8 flags\nbool is_bigendian\nuint8[] data"
    ),
}
"""The fields of the two common video messages, for reading a bag that stores no definitions."""
_CODEC_PATTERNS = {"h264": re.compile(r"[hx]\.?264|\bavc"), "hevc": re.compile(r"[hx]\.?265|hevc")}


def find_video_codec(msg: Any) -> str | None:
    """Return FFmpeg's name of the codec, or None if `msg` is a still image."""
    if hasattr(msg, "step"):
        return None
    label = (msg.format if hasattr(msg, "format") else msg.encoding).lower()
    return next((name for name, pattern in _CODEC_PATTERNS.items() if pattern.search(label)), None)


class VideoDecoder:
    """Needs every packet of one stream, in order."""

    def __init__(self, codec: str) -> None:
        try:
            import av
        except ImportError as error:
            raise FrameError(f"The topic carries {codec} video. Run: pip install av") from error
        self.codec, self._av = codec, av
        self._context: Any = av.CodecContext.create(codec, "r")
        # Concealed damage would be matched as if it were the ground.
        self._context.options = {"err_detect": "explode"}

    def decode_packet(self, data: Any, stamp_ns: int) -> Any:
        """Return the next PyAV frame, with its own stamp as `pts`, or None if there is none."""
        if not len(data):
            raise FrameError("The video packet is empty. Check the camera's driver.")
        packet = self._av.Packet(bytes(data))
        packet.pts = stamp_ns
        try:
            frames = self._context.decode(packet)
        except self._av.FFmpegError as error:
            raise FrameError(
                f"The {self.codec} packet is damaged, or precedes the first keyframe. "
                "If this persists, make the topic reliable and shorten the keyframe interval."
            ) from error
        if frames and frames[-1].is_corrupt:
            raise FrameError(f"The {self.codec} stream has lost packets. Make the topic reliable.")
        return frames[-1] if frames else None
