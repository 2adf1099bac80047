import json
import subprocess
import sys

import pytest
from ground_support import FORMAT_1

import agcosplace_ros
from agcosplace_ros.core.geo import compute_distance_m

FLIGHT = """
import json, sys
def reject_sockets(event, _):
    assert not event.startswith("socket."), "the network was used"
sys.addaudithook(reject_sockets)
import agcosplace_ros as ag
at_import = sorted(sys.modules)
fixes = []
for directory in sys.argv[2:]:
    localizer = ag.Localizer.open(directory, ag.Settings(engine="onnx"))
    fix = ag.Tracker(localizer).process(ag.read_frame(sys.argv[1])).fix
    fixes.append([fix.latitude, fix.longitude])
print(json.dumps([at_import, sorted(sys.modules), fixes]))
"""


def test_a_flight_on_a_cpu_needs_no_network_torch_or_map_building_library(
    written_survey, survey_map, raster_map
):
    photo, truth = list(written_survey.truth.items())[7]
    command = [sys.executable, "-c", FLIGHT, photo, survey_map, raster_map]
    at_import, in_flight, fixes = json.loads(subprocess.check_output(command, timeout=300))
    assert not {"numpy", "cv2", "faiss", "onnxruntime"} & set(at_import)
    forbidden = {"torch", "onnx", "pycolmap", "rasterio", "scipy", "matplotlib", "rosbags", "rclpy"}
    assert not forbidden & set(in_flight)
    assert [compute_distance_m(fix, (truth.latitude, truth.longitude)) < 4 for fix in fixes] == [
        True
    ] * 2


def test_every_public_name_resolves_and_no_other():
    for name in agcosplace_ros.__all__:
        assert getattr(agcosplace_ros, name).__name__ == name
    assert not hasattr(agcosplace_ros, "Localiser")


def test_bad_input_raises_the_public_error(tmp_path):
    with pytest.raises(agcosplace_ros.InputError, match="no map here"):
        agcosplace_ros.Localizer.open(str(tmp_path))
    with pytest.raises(agcosplace_ros.InputError, match="no geotagged photo"):
        agcosplace_ros.build_map([str(tmp_path)], str(tmp_path / "map"))
    with pytest.raises(agcosplace_ros.InputError, match=r"truth\.json"):
        agcosplace_ros.read_frame(str(FORMAT_1 / "truth.json"))
