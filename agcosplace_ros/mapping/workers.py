"""Where the network and the reconstruction run: in local threads, or on a Dask cluster."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from agcosplace_ros.core.parallel import map_in_parallel
from agcosplace_ros.mapping.models import MapModel

Item = TypeVar("Item")
Task = TypeVar("Task")
Output = TypeVar("Output")


class Workers(Protocol):
    def run_tasks(
        self,
        compute: Callable[[MapModel, Task], Output],
        make_task: Callable[[Item], Task],
        items: Sequence[Item],
        label: str,
    ) -> Iterator[Output]:
        """Yield `compute(model, make_task(item))` in order, with few tasks in memory at once.

        `make_task` runs in this process. `compute` and the tasks must be picklable.
        """


class LocalWorkers:
    def __init__(self, model: MapModel, thread_count: int) -> None:
        self._model, self._thread_count = model, thread_count

    def run_tasks(
        self,
        compute: Callable[[MapModel, Task], Output],
        make_task: Callable[[Item], Task],
        items: Sequence[Item],
        label: str,
    ) -> Iterator[Output]:
        return map_in_parallel(
            lambda item: compute(self._model, make_task(item)), items, self._thread_count, label
        )
