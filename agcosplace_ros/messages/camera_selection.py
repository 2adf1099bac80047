"""Keeps one camera when several publish on one topic."""

SWITCH_TIMEOUT_NS = 10**9
"""Assumed: a camera that is silent for this long has stopped."""
MAX_PERIOD_NS = 10 * 10**9
"""Assumed period of the slowest camera. One that returns within it had not stopped."""
MAX_CAMERA_COUNT = 16


class CameraSelector:
    """The first camera is kept. Another replaces it only if the two never ran at the same time."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._selected: str | None = None
        self._previous: str | None = None
        self._selected_ns = self._previous_ns = self._arrival_ns = 0
        self._others_ns: dict[str, int] = {}
        """The last arrival from each other camera."""
        self._concurrent: set[str] = set()

    def accepts_frame(self, camera: str, arrival_ns: int) -> bool:
        self._arrival_ns = arrival_ns
        silence_ns = abs(arrival_ns - self._selected_ns)
        has_stopped = self._selected is None or silence_ns > SWITCH_TIMEOUT_NS
        if camera != self._selected and has_stopped and camera not in self._concurrent:
            has_returned = (
                camera == self._previous and arrival_ns - self._previous_ns < MAX_PERIOD_NS
            )
            if has_returned and self._selected is not None:
                self._concurrent.add(self._selected)  # Two slow cameras alternate.
            self._previous, self._previous_ns = self._selected, self._selected_ns
            self._selected = camera
            self._others_ns.pop(camera, None)
        if camera == self._selected:
            self._selected_ns = arrival_ns
            self._concurrent.update(self._others_ns)
            return True
        if camera in self._others_ns or len(self._others_ns) < MAX_CAMERA_COUNT:
            self._others_ns[camera] = arrival_ns
        return False

    def describe_conflict(self) -> str:
        active = [
            camera
            for camera, arrival_ns in list(self._others_ns.items())
            if camera in self._concurrent and self._arrival_ns - arrival_ns < MAX_PERIOD_NS
        ]
        if not active:
            return ""
        return (
            f"Two cameras publish on the image topic: {self._selected!r} is used and "
            f"{active[0]!r} is ignored. Give each its own topic, then call /vpr/reset."
        )
