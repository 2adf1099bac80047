"""Serialization of submaps to a cache block, so that an interrupted build can resume."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from agcosplace_ros.core.lens import Lens
from agcosplace_ros.localize.pose import Pose
from agcosplace_ros.mapping.photos.georeference import Submap
from agcosplace_ros.mapping.photos.landmarks import PosedPhoto
from agcosplace_ros.maps.storage.blocks import Block


def serialize_submaps(submaps: Iterable[Submap]) -> Block:
    """Long arrays are stored as tensors, and everything else as JSON."""
    block, records = {}, []
    for submap in submaps:
        for photo in submap.photos:
            block[f"keypoints/{photo.image_index}"] = photo.keypoint_indices
            block[f"points_m/{photo.image_index}"] = photo.points_m
        records.append(
            {
                "photos": [
                    (photo.image_index, _serialize_pose(photo.pose), photo.lens.to_json())
                    for photo in submap.photos
                ],
                "sigmas_m": submap.sigmas_m.tolist(),
                "drift": submap.drift_rate,
                "altitude_sigma_m": submap.altitude_sigma_m,
                "scatter_m": submap.scatter_m,
            }
        )
    return block | {"outline": np.frombuffer(json.dumps(records).encode(), np.uint8)}


def deserialize_submaps(block: Block) -> list[Submap]:
    def read_photo(index: int, pose: dict[str, Any], lens: dict[str, Any]) -> PosedPhoto:
        points = block[f"keypoints/{index}"], block[f"points_m/{index}"]
        return PosedPhoto(index, _deserialize_pose(pose), Lens.from_json(lens), *points)

    return [
        Submap(
            photos=[read_photo(*photo) for photo in record["photos"]],
            sigmas_m=np.array(record["sigmas_m"]),
            drift_rate=record["drift"],
            altitude_sigma_m=record["altitude_sigma_m"],
            scatter_m=record["scatter_m"],
        )
        for record in json.loads(block["outline"].tobytes())
    ]


def _serialize_pose(pose: Pose) -> dict[str, Any]:
    return {
        "R_map_from_camera": pose.R_map_from_camera.tolist(),
        "position_m": pose.position_m.tolist(),
        "log_focal": pose.log_focal,
        "distortion": pose.distortion,
    }


def _deserialize_pose(record: dict[str, Any]) -> Pose:
    return Pose(
        R_map_from_camera=np.array(record["R_map_from_camera"]),
        position_m=np.array(record["position_m"]),
        log_focal=record["log_focal"],
        distortion=record["distortion"],
    )
