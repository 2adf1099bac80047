"""`agcosplace train` with the paper's recipe, on tiny images."""

import contextlib
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
from training_data import write_random_weights, write_sf_xl

from agcosplace_ros.cli.main import main
from agcosplace_ros.network.catalogue import MODELS
from agcosplace_ros.network.model import AGCosPlace
from agcosplace_ros.training.paper.recipe import PaperRecipe, build_augmentation, open_paper_data
from agcosplace_ros.training.run_directory import open_run_directory
from agcosplace_ros.training.settings import PRESETS

TINY = "--preset paper --image-px 64 --batch-size 4 --steps-per-epoch 2 --epochs 2 --groups 2"
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_sf_xl(tmp_path_factory.mktemp("sf_xl"))


@pytest.fixture(scope="module")
def initial_weights(tmp_path_factory):
    return write_random_weights(tmp_path_factory.mktemp("start") / "start.safetensors")


@pytest.fixture(scope="module")
def make_command(data, initial_weights):
    def make(output, *extra_arguments, data=data, device=("--cpu",)):
        paths = [str(data), "--from", str(initial_weights), "-o", str(output)]
        return ["train", *paths, *TINY.split(), *device, *extra_arguments]

    return make


@pytest.fixture(scope="module")
def finished_run(make_command, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    # Other tests limit single libraries; equal bytes need one count, as in a fresh process.
    torch.set_num_threads(torch.get_num_threads())
    assert main(make_command(directory)) == 0
    yield directory
    shutil.rmtree(directory)


@pytest.fixture
def run_directory(tmp_path):
    """Checkpoints are too large to leave among pytest's retained directories."""
    yield tmp_path / "run"
    shutil.rmtree(tmp_path / "run", ignore_errors=True)


def read_history(directory):
    return json.loads((directory / "history.json").read_text())


def read_modification_times(directory):
    return {path.name: path.stat().st_mtime_ns for path in directory.iterdir()}


def assert_same_run(directory, other):
    assert read_history(directory) == read_history(other)
    for name in "best.safetensors", "last.safetensors":
        assert (directory / name).read_bytes() == (other / name).read_bytes()


def test_a_run_trains_all_but_the_frozen_layers_and_reports(finished_run, initial_weights):
    before, after = map(
        safetensors.torch.load_file, (initial_weights, finished_run / "last.safetensors")
    )
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    parts = {".".join(name.split(".")[:2]) for name in changed}
    assert {part for part in parts if part.startswith("backbone")} == {"backbone.6", "backbone.7"}
    assert {"attention.query", "attention.mlp", "aggregation.1", "aggregation.3"} <= parts
    report = read_history(finished_run)
    assert len(report["losses"]) == 4 and list(report["recalls"]) == ["0", "2", "4"]
    best = report["recalls"][str(report["best_step"])]
    assert best["R@1"] == max(recall["R@1"] for recall in report["recalls"].values())
    assert best["R@5"] == 100
    assert (finished_run / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_groups_alternate_and_classifiers_have_their_own_rate(data):
    settings = replace(PRESETS["paper"], groups=2, image_px=64, steps_per_epoch=3)
    with open_paper_data(data, None, settings) as paper_data:
        recipe = PaperRecipe(AGCosPlace(MODELS["VGG16"]), paper_data, settings)
    batches = [recipe.load_batch(step, 3, np.random.default_rng(step)) for step in range(7)]
    assert [batch.group for batch in batches] == [0, 0, 0, 1, 1, 1, 0]
    assert all(len(set(batch.labels)) == 3 for batch in batches)
    assert [len(classifier.weight) for classifier in recipe.classifiers] == [4, 3]
    optimizer = recipe.make_optimizer()
    assert type(optimizer) is torch.optim.Adam
    assert [group["lr"] for group in optimizer.param_groups] == [1e-5, 0.01]
    trained = {
        n.split(".")[0] for n, p in recipe.model.backbone.named_parameters() if p.requires_grad
    }
    assert trained == {"24", "26", "28"}


def test_state_file_keeps_the_released_keys(finished_run):
    state = torch.load(finished_run / "state.pt", mmap=True)
    assert set(state) == {"facts", "history", "recipe", "optimizer", "scaler", "best"}
    assert set(state["history"]) == {"losses", "recalls"}
    assert {name.split(".")[0] for name in state["recipe"]} <= {"model", "normalize", "classifiers"}
    assert {"preset", "model", "start", "processes", "data", "epochs"} <= set(state["facts"])
    assert state["facts"]["data"].startswith(
        "70 images in 7 classes and 2 groups, with 4 queries against 4 to validate (digest "
    )


def test_the_augmentation_is_table_3():
    jitter, crop = build_augmentation(PRESETS["paper"]).transforms
    for factors in jitter.brightness, jitter.contrast, jitter.saturation:
        assert factors == pytest.approx((0.3, 1.7))
    assert (jitter.hue, crop.scale, crop.size) == ((-0.5, 0.5), (0.5, 1), (512, 512))


def test_a_killed_run_resumes_exactly(make_command, finished_run, run_directory, capsys):
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    program = [sys.executable, "-m", "agcosplace_ros", *make_command(run_directory)]
    with subprocess.Popen(program, env=os.environ | threads) as process:
        while not (run_directory / "state.pt").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert main(make_command(run_directory)) == 0
    assert "Resuming after step 2 of 4" in capsys.readouterr().out
    assert_same_run(run_directory, finished_run)


def test_a_damaged_image_is_named_and_the_run_resumes_once_it_is_replaced(
    make_command, data, finished_run, run_directory, tmp_path, capsys
):
    copy = shutil.copytree(data, tmp_path / "data")
    for path in copy.glob("train/*/@55006*"):
        path.write_bytes(path.read_bytes()[:700])
    assert main(make_command(run_directory, data=copy)) == 1
    error = capsys.readouterr().err.splitlines()[-1]
    assert "@55006" in error and "resume" in error
    shutil.copytree(data, copy, dirs_exist_ok=True)
    assert main(make_command(run_directory, data=copy)) == 0
    assert_same_run(run_directory, finished_run)


@pytest.mark.parametrize(
    ("extra_arguments", "message"),
    [
        (["--learning-rate", "0.1"], "whose learning_rate is 1e-05, not 0.1"),
        (["--model", "agvgg16"], "whose model is AGResNet18, not AGVGG16"),
        (["--no-attention"], "whose model is AGResNet18, not ResNet18"),
        (["--hold-out", "a*"], "--hold-out does not apply to the paper preset"),
        (["--preset", "aerial"], "--groups does not apply to the aerial preset"),
        (["--epochs", "0"], "Set it to a whole number from 1"),
        (
            ["--overwrite", "--from", "{run_directory}/best.safetensors"],
            "this run would replace it",
        ),
        (["--overwrite", "--validation", "{run_directory}"], "needs database/ with queries/"),
        (["--overwrite", "--model", "VGG16"], "holds AGResNet18, but this run trains VGG16"),
    ],
)
def test_invalid_arguments_preserve_the_stored_run(
    extra_arguments, message, make_command, finished_run, capsys
):
    before = read_modification_times(finished_run)
    assert (
        main(
            make_command(
                finished_run,
                *(argument.format(run_directory=finished_run) for argument in extra_arguments),
            )
        )
        == 1
    )
    assert message in capsys.readouterr().err
    assert read_modification_times(finished_run) == before


def test_other_data_does_not_resume(make_command, data, finished_run, tmp_path, capsys):
    copy = shutil.copytree(data, tmp_path / "data")
    next(copy.glob("val/queries/*")).unlink()
    assert main(make_command(finished_run, data=copy)) == 1
    assert "whose data is 70 images" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["best.safetensors", "state.pt"])
def test_unrelated_files_are_not_replaced(name, make_command, tmp_path, capsys):
    (tmp_path / name).write_text("mine")
    assert main(make_command(tmp_path)) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "mine"


def test_run_directory_is_locked(make_command, tmp_path, capsys):
    with open_run_directory(tmp_path, overwrite=False):
        assert main(make_command(tmp_path)) == 1
    assert "is training there now" in capsys.readouterr().err


@contextlib.contextmanager
def limit_file_size(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_full_disk_preserves_the_stored_run(make_command, finished_run, capsys):
    before = read_modification_times(finished_run)
    with limit_file_size(50_000_000):
        assert main(make_command(finished_run, "--overwrite", "--seed", "1")) == 1
    assert "free space" in capsys.readouterr().err
    assert read_modification_times(finished_run) == before


def run_torchrun(arguments, processes):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = f"--nproc-per-node {processes} --master-addr 127.0.0.1 --master-port {port}"
    program = [sys.executable, "-m", "torch.distributed.run", *launcher.split()]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        [*program, "-m", "agcosplace_ros", *arguments],
        env=os.environ | loopback,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def test_two_processes_share_one_run_and_resume_it(make_command, finished_run, run_directory):
    uninterrupted, resumed = run_directory / "whole", run_directory / "resumed"
    resumed.mkdir(parents=True)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(run_torchrun, make_command(uninterrupted), 2)
        while not (uninterrupted / "state.pt").exists() and not first.done():
            time.sleep(0.01)
        assert not first.done(), first.result().stderr
        os.link(uninterrupted / "state.pt", resumed / "state.pt")
    assert first.result().returncode == 0, first.result().stderr
    report = read_history(uninterrupted)
    assert report["settings"]["processes"] == 2
    assert len(report["losses"]) == 4 and report["losses"] != read_history(finished_run)["losses"]
    second = run_torchrun(make_command(resumed), 2)
    assert second.stdout.count("Resuming after step 2") == 1, second.stderr
    # A resume copies the first process's weights to the second, so this holds only if they agreed.
    assert_same_run(uninterrupted, resumed)


@needs_cuda
def test_cuda_trains_in_mixed_precision_with_a_scaler(make_command, finished_run, run_directory):
    assert main(make_command(run_directory, device=())) == 0
    assert torch.load(run_directory / "state.pt", map_location="cpu")["scaler"]["scale"] > 0
    assert read_history(run_directory)["losses"][0] == pytest.approx(
        read_history(finished_run)["losses"][0], rel=0.05
    )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_two_gpus_share_one_run(make_command, run_directory):
    done = run_torchrun(make_command(run_directory, device=()), 2)
    assert done.returncode == 0, done.stderr
    assert len(read_history(run_directory)["losses"]) == 4
