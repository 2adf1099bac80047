"""An ordered, bounded thread-pool map with a progress bar."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
Output = TypeVar("Output")


def map_in_parallel(
    function: Callable[[Item], Output],
    items: Sequence[Item],
    threads: int,
    label: str | None = None,
) -> Iterator[Output]:
    """Yield results in order. The queue is bounded, which limits memory and Ctrl-C latency."""
    pending: deque[Future[Output]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in tqdm(items, label, disable=None if label else True, leave=False):
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
