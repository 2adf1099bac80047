"""Background loading of training and validation batches."""

import os
from collections.abc import Callable, Iterator, Sequence

from agcosplace_ros.core.parallel import Item, Output, map_in_parallel

MAX_LOADER_THREADS = 16
"""Bounds the memory of queued batches on a machine with many cores."""


def prefetch_items(load: Callable[[Item], Output], items: Sequence[Item]) -> Iterator[Output]:
    """Run `load` on half the cores. Threads suffice, since image decoders release the GIL."""
    return map_in_parallel(load, items, min(max((os.cpu_count() or 1) // 2, 1), MAX_LOADER_THREADS))
