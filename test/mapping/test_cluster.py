"""Builds on a real Dask cluster of two worker processes, on loopback."""

import os
import signal
import socket
from dataclasses import replace

import pytest
from ground_support import read_directory_contents

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.mapping import cluster
from agcosplace_ros.mapping.build import build_map
from agcosplace_ros.mapping.ortho import tiles


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            local_directory=str(tmp_path_factory.mktemp("dask")),
        ) as local_cluster,
        Client(local_cluster, set_as_default=False) as connected,
    ):
        yield connected


def test_a_cluster_that_loses_a_worker_builds_the_same_map(
    client, landscape, survey, quick_options, tmp_path, monkeypatch
):
    sources = [landscape, *sorted(survey.iterdir())[5:9]]
    build_map(sources, tmp_path / "local", quick_options)
    make_task, worker_ids, levels = tiles._make_task, list(client.run(os.getpid).values()), []

    def make_task_and_kill_worker(*arguments):
        levels.append((task := make_task(*arguments)).level)
        if len(levels) == 4:
            os.kill(worker_ids[0], signal.SIGKILL)
        return task

    monkeypatch.setattr(tiles, "_make_task", make_task_and_kill_worker)
    build_map(sources, tmp_path / "map", replace(quick_options, scheduler=client.scheduler.address))
    assert len(levels) > 4
    assert read_directory_contents(tmp_path / "map") == read_directory_contents(tmp_path / "local")


def test_an_absent_scheduler_is_one_line(small_raster, quick_options, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_S", 0.5)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        options = replace(quick_options, scheduler=f"tcp://127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(InputError, match="no Dask scheduler"):
            build_map(small_raster, tmp_path / "map", options)
    assert not list(tmp_path.iterdir())
