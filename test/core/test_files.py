import pytest

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.core.files import check_inputs_untouched, stage_output, write_atomically


def write_directory(path, name):
    path.mkdir()
    (path / name).write_text(name)


def test_a_staged_directory_replaces_the_earlier_one(tmp_path):
    write_directory(tmp_path / "output", "old")
    with stage_output(tmp_path / "output") as staged:
        write_directory(staged, "new")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["new", "output"]


def test_an_interruption_leaves_the_earlier_output_and_no_partial_file(tmp_path):
    write_atomically(tmp_path / "output", b"old")
    with pytest.raises(KeyboardInterrupt), stage_output(tmp_path / "output") as staged:
        staged.write_bytes(b"new")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_an_input_inside_an_output_is_refused_through_a_link_too(tmp_path):
    write_directory(tmp_path / "output", "bag")
    (tmp_path / "link").symlink_to(tmp_path / "output")
    check_inputs_untouched([tmp_path / "output/report"], [tmp_path / "link/bag"])
    with pytest.raises(InputError, match="would overwrite the input"):
        check_inputs_untouched([tmp_path / "output"], [tmp_path / "link/bag"])
