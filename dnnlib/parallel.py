"""A thread pool map with bounded prefetching."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor


def get_core_count() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None, prefetch_count: int = 1
) -> Generator[Result, None, None]:
    """Like `Executor.map`, but prefetches only `prefetch_count` items per worker, so `items` may be infinite."""
    workers = workers or min(get_core_count(), 16)
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers * prefetch_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
