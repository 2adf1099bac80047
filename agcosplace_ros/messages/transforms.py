"""A TF tree from TFMessages. tf2 is not used, since replay and the pip wheels lack it."""

import math
import threading
from typing import Any

import numpy as np

from agcosplace_ros.core import geo
from agcosplace_ros.core.errors import FrameError
from agcosplace_ros.core.geo import Array
from agcosplace_ros.messages.inputs import (
    GIMBAL_TOLERANCE_S,
    SampleBuffer,
    blend_rotations,
    parse_quaternion,
    parse_vector,
)

TF_TYPES = ("tf2_msgs/msg/TFMessage", "tf/msg/tfMessage")
TF_TOPIC, STATIC_TF_TOPIC = "/tf", "/tf_static"
MAX_FRAME_COUNT = 1000
"""Bounds memory when a publisher keeps creating frames, such as one for each detected marker."""
LINK_AXIS_MARGIN = 0.2
"""How much further down x must point than z for a frame to be read as forward-left-up."""


def _blend_transforms(first: Array, second: Array, fraction: float) -> Array:
    blended = first + (second - first) * fraction
    blended[:3, :3] = blend_rotations(first[:3, :3], second[:3, :3], fraction)
    return blended


class TransformTree:
    """Transforms are 4 x 4 matrices. Thread-safe."""

    def __init__(self) -> None:
        self._edges: dict[str, tuple[str, Array | SampleBuffer]] = {}
        """By child frame: its parent, and the static or time-varying parent-from-child."""
        self._lock = threading.Lock()

    def add_transform(self, msg: Any, stamp_ns: int | None) -> None:
        """Add a TransformStamped, which is static if `stamp_ns` is None."""
        rotation = parse_quaternion(msg.transform.rotation)
        translation_m = parse_vector(msg.transform.translation)
        if rotation is None or not math.isfinite(translation_m.sum()):
            return
        transform = np.eye(4)
        transform[:3, :3], transform[:3, 3] = rotation, translation_m
        parent, child = msg.header.frame_id.lstrip("/"), msg.child_frame_id.lstrip("/")
        with self._lock:
            known_parent, edge = self._edges.get(child, ("", None))
            if edge is None and len(self._edges) >= MAX_FRAME_COUNT:
                return
            if stamp_ns is None:
                self._edges[child] = parent, transform
                return
            if known_parent != parent or not isinstance(edge, SampleBuffer):
                edge = SampleBuffer(GIMBAL_TOLERANCE_S, _blend_transforms)
                self._edges[child] = parent, edge
            edge.add_sample(stamp_ns, transform)

    def _list_ancestors(self, frame: str) -> list[str]:
        """Return `frame`, its parent, and so on up to the root of its tree."""
        ancestors = [frame.lstrip("/")]
        while (edge := self._edges.get(ancestors[-1])) and edge[0] not in ancestors:
            ancestors.append(edge[0])
        return ancestors

    def lookup_transform(self, target: str, source: str, stamp_ns: int) -> Array | None:
        """Return target-from-source, or None if they are not connected at `stamp_ns`."""
        paths = self._find_paths(target, source)
        if paths is None:
            return None
        ancestor_from = [np.eye(4), np.eye(4)]
        for index, path in enumerate(paths):
            for edge in path:
                step = edge.interpolate_at(stamp_ns) if isinstance(edge, SampleBuffer) else edge
                if step is None:
                    return None
                ancestor_from[index] = step @ ancestor_from[index]
        return np.linalg.solve(*ancestor_from)

    def lookup_camera(self, body: str, camera: str, stamp_ns: int) -> Array | None:
        """Return body-from-optical, also where the driver's `camera` frame is forward-left-up.

        Raises `FrameError` if a moving joint between them has no value at `stamp_ns`.
        """
        transform = self.lookup_transform(body, camera, stamp_ns)
        if transform is None and self._find_paths(body, camera):
            raise FrameError(
                f"TF from {body} to {camera} has no value within {GIMBAL_TOLERANCE_S} s of "
                "the frame. Check the publisher of the gimbal's transform."
            )
        if transform is None or np.allclose(transform[:3, :3], np.eye(3), atol=1e-6):
            return None  # A placeholder: no camera of ours looks straight up or at the horizon.
        x_up, _, z_up = transform[2, :3]
        if "optical" not in camera and x_up < z_up - LINK_AXIS_MARGIN:
            transform[:3, :3] = transform[:3, :3] @ geo.make_body_from_camera(0, 0, 0)
        return transform

    def lookup_root(self, body: str, world: str, stamp_ns: int) -> tuple[str, Array | None]:
        """Return the body's highest ancestor below `world`, and the ancestor-from-body."""
        ancestors = self._list_ancestors(body)
        root = ancestors[ancestors.index(world) - 1 if world in ancestors else -1]
        return root, self.lookup_transform(root, body, stamp_ns)

    def _find_paths(self, *frames: str) -> list[list[Array | SampleBuffer]] | None:
        """Return the edges from each of two frames up to their nearest common ancestor."""
        with self._lock:
            chains = [self._list_ancestors(frame) for frame in frames]
            common = next((frame for frame in chains[0] if frame in chains[1]), None)
            if common is None:
                return None
            return [[self._edges[f][1] for f in chain[: chain.index(common)]] for chain in chains]
