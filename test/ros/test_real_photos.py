"""Real photos, published one at a time, against `locate` with the same calibration.

AGCOSPLACE_ALL_PHOTOS=1 runs the whole of seneca instead of a few photos.
"""

import array
import csv
import os
import shutil

import pytest
import yaml
from node_support import CAMERA_TOPICS, wait_for_response
from PIL import Image

from agcosplace_ros.cli.main import main
from agcosplace_ros.core.geo import compute_distance_m
from agcosplace_ros.mapping.build import build_map
from agcosplace_ros.ros.tools.harness import (
    make_message_constructor,
    make_node_command,
    start_node_harness,
)
from agcosplace_ros.sources.photos.reader import find_photos, read_frame, read_geotag, read_metadata

WHOLE_SITE = bool(os.environ.get("AGCOSPLACE_ALL_PHOTOS"))
INFO, IMAGE = CAMERA_TOPICS


@pytest.fixture(scope="module")
def located(shared_data, tmp_path_factory):
    """The map, the lens, and for each photo the position that `locate` gives."""
    site_map, work = shared_data / "sites/seneca", tmp_path_factory.mktemp("seneca")
    survey, flight = find_photos([site_map / "survey"]), find_photos([site_map / "flight"])
    if not WHOLE_SITE:
        centre = read_geotag(flight[40])

        def compute_distance_to_centre_m(path):
            tag = read_geotag(path)
            return compute_distance_m(
                (centre.latitude, centre.longitude), (tag.latitude, tag.longitude)
            )

        survey, flight = (
            sorted(survey, key=compute_distance_to_centre_m)[:10],
            sorted(flight, key=compute_distance_to_centre_m)[:6],
        )
    (work / "survey").mkdir()
    for path in survey:
        shutil.copy(path, work / "survey")
    build_map([work / "survey"], work / "map")
    lens = read_frame(flight[0]).lens
    calibration = {
        "image_width": lens.width_px,
        "image_height": lens.height_px,
        "camera_matrix": {"rows": 3, "cols": 3, "data": lens.matrix.ravel().tolist()},
    }
    (work / "camera.yaml").write_text(yaml.safe_dump(calibration))
    # Saved again without tags, since `locate` would use their attitude and the node is given none.
    (work / "flight").mkdir()
    for path in flight:
        with Image.open(path) as photo:
            photo.save(work / "flight" / path.name, quality="keep", exif=b"", xmp=b"")
    options = ["--csv", work / "fixes.csv", "--camera-calibration", work / "camera.yaml"]
    assert main(list(map(str, ["locate", work / "map", work / "flight", *options]))) == 0
    with (work / "fixes.csv").open() as file:
        rows = {work / "flight" / row["image"]: row for row in csv.DictReader(file)}
    return work / "map", lens, rows


@pytest.mark.parametrize("tracking", [False, True])
def test_the_node_agrees_with_locate(located, tracking, shared_data):
    map_path, lens, rows = located
    info = make_message_constructor("sensor_msgs/msg/CameraInfo")(
        width=lens.width_px, height=lens.height_px, k=lens.matrix.ravel()
    )
    image = make_message_constructor("sensor_msgs/msg/CompressedImage")(format="jpeg")
    distances_m = {}
    with start_node_harness(
        make_node_command({"map": map_path, "tracking.enabled": tracking})
    ) as harness:
        harness.subscribe("/vpr/fix")
        harness.connect({INFO: info, IMAGE: image})
        harness.wait_until(
            lambda: harness.publish({INFO: info}) or harness.get_status()["lens"] == "CameraInfo"
        )
        for path, row in rows.items():
            # At their own times: a track holds back a match that its velocity cannot explain.
            taken_ns = read_metadata(shared_data / "sites/seneca/flight" / path.name).stamp_ns
            image.header.stamp.sec = taken_ns // 10**9
            image.data = array.array("B", path.read_bytes())
            harness.publish({IMAGE: image})
            fix = wait_for_response(harness, image.header.stamp.sec * 10**9)
            if row["latitude"] or fix.status.status >= 0:
                expected = float(row["latitude"] or "nan"), float(row["longitude"] or "nan")
                distances_m[path.name] = compute_distance_m(expected, (fix.latitude, fix.longitude))
    print(
        f"{len(distances_m)} of {len(rows)} fixed; at most {max(distances_m.values()):.3f} m apart"
    )
    assert len(distances_m) >= len(rows) / 2
    assert not {name: metres for name, metres in distances_m.items() if not metres < 0.5}
