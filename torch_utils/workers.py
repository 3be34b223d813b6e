"""Maps a function in forked processes, for user code that is not thread-safe or uses the global random generators."""

import signal
import sys
from collections.abc import Callable, Generator, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from dnnlib.errors import UserError
from dnnlib.parallel import get_core_count
from torch_utils.launching import STOP_SIGNALS


class _FunctionDataset(Dataset[Any]):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, item: Any) -> Any:
        try:
            return self._function(item)
        except UserError as error:  # `DataLoader` would put a traceback into its message.
            return error


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int
) -> Generator[Result, None, None]:
    """`items` may be endless, and the caller must close the result. Without fork, this process does the work."""
    worker_count = min(worker_count, get_core_count()) if sys.platform == "linux" else 0
    loader = DataLoader(
        _FunctionDataset(function),
        batch_size=None,
        sampler=items,
        num_workers=worker_count,
        collate_fn=lambda result: result,
        worker_init_fn=_ignore_stop_signals,
        multiprocessing_context="fork" if worker_count else None,
        generator=torch.Generator(),
    )
    results: Any = iter(loader)
    try:
        for result in results:
            if isinstance(result, UserError):
                raise result
            yield result
    finally:
        if worker_count:  # A traceback may keep `results` alive, and workers that ignore SIGTERM would block the exit.
            results._shutdown_workers()


def _ignore_stop_signals(_: int) -> None:
    """A signal to the process group must leave the workers alive until the parent has saved its state."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
