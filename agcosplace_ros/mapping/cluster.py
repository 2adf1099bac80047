"""Workers on a Dask cluster. Each task carries its pixels, so no file system is shared."""

import tempfile
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from distributed import Client, Future, KilledWorker, WorkerPlugin, get_worker
from distributed.client import FutureCancelledError
from tqdm import tqdm

from agcosplace_ros.core.errors import InputError
from agcosplace_ros.mapping.models import MapModel
from agcosplace_ros.mapping.workers import Item, Output, Task

CONNECT_TIMEOUT_S = 15
NO_WORKER_TIMEOUT_S = 120
"""Assumed to be long enough for a batch system or a supervisor to restart a worker."""
POLL_INTERVAL_S = 5


class _ModelPlugin(WorkerPlugin):
    """Installs the model on every worker, including those that join or restart later."""

    def __init__(self, model: MapModel) -> None:
        self.model = model
        self.files = {path.name: path.read_bytes() for path in model.list_files()}

    def setup(self, worker: Any) -> None:
        self._scratch = tempfile.TemporaryDirectory(dir=worker.local_directory)
        directory, executable = Path(self._scratch.name), self.model.executable_path
        for name, data in self.files.items():
            (directory / name).write_bytes(data)
        executable = executable and directory / executable.name
        self.model = replace(self.model, directory=directory, executable_path=executable)

    def teardown(self, worker: Any) -> None:
        self._scratch.cleanup()


def _run_task(plugin_name: str, compute: Callable[[MapModel, Task], Output], task: Task) -> Output:
    plugin: Any = get_worker().plugins[plugin_name]
    return compute(plugin.model, task)


class ClusterWorkers:
    """Dask runs the tasks of a worker that dies again, on another."""

    def __init__(self, client: Client, plugin_name: str, address: str) -> None:
        self._client, self._plugin_name, self._address = client, plugin_name, address

    def run_tasks(
        self,
        compute: Callable[[MapModel, Task], Output],
        make_task: Callable[[Item], Task],
        items: Sequence[Item],
        label: str,
    ) -> Iterator[Output]:
        pending: deque[Future] = deque()
        for item in tqdm(items, label, disable=None, leave=False):
            arguments = self._plugin_name, compute, make_task(item)
            pending.append(self._client.submit(_run_task, *arguments, pure=False))
            while len(pending) > 3 * max(self._count_threads(), 1):
                yield self._wait_for_result(pending.popleft())
        while pending:
            yield self._wait_for_result(pending.popleft())

    def _count_threads(self) -> int:
        try:
            return sum(self._client.nthreads().values())
        except (OSError, AttributeError) as error:  # A closed client has no `scheduler`.
            raise _make_cluster_error(self._address, "the connection was lost") from error

    def _wait_for_result(self, future: Future) -> Any:
        last_worker_s = time.monotonic()
        while time.monotonic() - last_worker_s < NO_WORKER_TIMEOUT_S:
            try:
                with suppress(TimeoutError):
                    return future.result(POLL_INTERVAL_S)
            except FutureCancelledError as error:
                raise _make_cluster_error(self._address, "the connection was lost") from error
            except KilledWorker as error:
                cause = "one task killed several workers, which may have too little memory"
                raise _make_cluster_error(self._address, cause) from error
            if self._count_threads():
                last_worker_s = time.monotonic()
        raise _make_cluster_error(self._address, f"it had no worker for {NO_WORKER_TIMEOUT_S} s")


@contextmanager
def connect_to_cluster(address: str, model: MapModel) -> Iterator[ClusterWorkers]:
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise _make_cluster_error(address, "no Dask scheduler answers there") from error
    with client:
        name = f"agcosplace-{uuid.uuid4()}"
        try:
            client.register_plugin(_ModelPlugin(model), name=name)
        except (ImportError, AttributeError) as error:
            cause = f"it lacks this release of agcosplace_ros ({error})"
            raise _make_cluster_error(address, cause) from error
        try:
            yield ClusterWorkers(client, name, address)
        finally:
            with suppress(OSError, AttributeError):
                client.unregister_worker_plugin(name)


def _make_cluster_error(address: str, cause: str) -> InputError:
    return InputError(
        f"--scheduler {address}: {cause}. Repair the cluster, or leave the flag out, and repeat "
        "the command, which resumes."
    )
