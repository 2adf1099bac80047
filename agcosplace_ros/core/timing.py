"""Wall-clock time of each pipeline stage, for reports only."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def time_stage(stage_ms: dict[str, float], name: str) -> Iterator[None]:
    start = time.perf_counter()
    try:
        yield
    finally:
        stage_ms[name] = stage_ms.get(name, 0) + 1000 * (time.perf_counter() - start)
