import argparse

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from agcosplace_ros.cli.options import add_settings_arguments, load_settings
from agcosplace_ros.core import configuration
from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.settings import CameraSettings, Settings
from agcosplace_ros.ros.settings import NodeSettings, read_params_file

CLEAN = """\
agcosplace:
  ros__parameters:
    top_k: 7
    engine: onnx
    camera:
      pitch_deg: -45.5
      gimbal: true
"""
EXPECTED = Settings(top_k=7, engine="onnx", camera=CameraSettings(pitch_deg=-45.5, gimbal=True))


def parse_settings(*arguments):
    parser = argparse.ArgumentParser()
    add_settings_arguments(parser, Settings)
    return load_settings(parser.parse_args(map(str, arguments)), Settings)


def test_flatten_and_build_are_inverses():
    flat = configuration.flatten_settings(EXPECTED)
    assert flat["camera.pitch_deg"] == -45.5
    assert configuration.build_settings(Settings, flat) == EXPECTED


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("  ", "\t"),
        CLEAN.replace("45.5", "45,5"),
        CLEAN.replace("7", "7.0"),
        CLEAN.upper(),
        "Settings for the north field\n\n" + CLEAN,
        CLEAN.replace("agcosplace", "/**") + "    use_sim_time: true\n    map: ~/relevé 2\n",
        CLEAN.replace("agcosplace", "/drone1/agcosplace"),
        CLEAN + "camera_driver:\n  ros__parameters:\n    sizes: [1, 2]\n    top_k: 900\n",
        CLEAN + "/**:\n  ros__parameters:\n    top_k: 9\n",
        "top-k: '7'\nengine: onnx\ncamera.pitch_deg: -45.5\ncamera.gimbal: yes\nmodel:\n",
    ],
)
def test_file_variants_give_the_same_settings(tmp_path, saved):
    path = tmp_path / "réglages de vol.yaml"
    path.write_bytes(saved.encode())
    assert parse_settings("--params-file", path) == EXPECTED


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (CLEAN.replace("top_k", "topk"), "Did you mean top_k"),
        ("pitch_deg: 3", "Did you mean camera.pitch_deg"),
        (CLEAN.replace("7", "0"), "top_k is '0'.*from 1 to 200"),
        (CLEAN.replace("7", "7.5"), "whole number"),
        (CLEAN.replace("-45.5", ".nan"), "pitch_deg"),
        (CLEAN.replace("onnx", "tpu"), "one of auto"),
        (CLEAN.replace("true", "maybe"), "true or false"),
        (CLEAN + "    top_k: 8\n", "top_k is set twice"),
        (CLEAN.replace("agcosplace", "vpr_node"), "'vpr_node', not for this node"),
        ("max_sigma_m: 1,000", "decimals or thousands"),
        ("map: [a, b]", "map is"),
        ("top_k = 7\nengine = onnx", "name: value"),
        ("top_k: 7\n  engine: onnx", "line 2"),
        ("a: &a {b: *a}", "alias"),
        ("a: " + "[" * 5000, "nested too deeply"),
        ("#" * 300_000, "KB"),
        ("top_k: 7".encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: ascii(value[-24:]),
)
def test_a_bad_file_gets_one_line_naming_the_cause(tmp_path, saved, cause):
    path = tmp_path / "settings.yaml"
    path.write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    with pytest.raises(InputError, match=cause) as caught:
        parse_settings("--params-file", path)
    assert str(path) in str(caught.value)
    assert "\n" not in str(caught.value)


def test_flags_override_the_file(tmp_path):
    (tmp_path / "a.yaml").write_text(CLEAN)
    flags = ["--top-k", 3, "--camera-yaw-deg", -90, "--no-camera-gimbal", "--no-tracking-enabled"]
    parsed = parse_settings("--params-file", tmp_path / "a.yaml", *flags)
    assert (parsed.top_k, parsed.engine, parsed.tracking.enabled) == (3, "onnx", False)
    assert parsed.camera == CameraSettings(yaw_deg=-90, pitch_deg=-45.5)


def test_a_flag_out_of_range_is_refused():
    with pytest.raises(InputError, match="top_k is '201'"):
        parse_settings("--top-k", 201)


@settings(
    derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), max_examples=200
)
@given(
    st.integers(0, len(CLEAN)), st.integers(0, 9), st.text("&*!?:-[]{},#|>'\"\t\n\0 a1", max_size=6)
)
def test_a_mutated_file_is_read_or_refused(tmp_path, start, length, inserted):
    path = tmp_path / "settings.yaml"
    path.write_text(CLEAN[:start] + inserted + CLEAN[start + length :])
    try:
        values = read_params_file(path)
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert 1 <= configuration.build_settings(NodeSettings, values).top_k <= 200
