"""The actions that a timer or a signal has made pending, agreed between the ranks."""

import signal
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import torch

from torch_utils import distributed
from torch_utils.launching import handle_stop_signals
from training.config.groups import SNAPSHOT_MINUTES, LoggingOptions

GRID_SECONDS = 3 * 60  # Between grids, unless `snap` is given.
MAX_GRID_FRACTION = 1 / 20  # Of the time. Slow grids come less often.


class Interrupted(KeyboardInterrupt):
    """A stop signal has ended the run, whose last state is on disk."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


class PendingActions(NamedTuple):
    signal: int  # Its number, or 0.
    data_error: bool
    deadline: bool
    state: bool
    snapshot: bool
    grid: bool

    @property
    def should_stop(self) -> bool:
        return bool(self.signal or self.data_error or self.deadline)


class TriggerMonitor:
    def __init__(self, options: LoggingOptions, deadline: float | None) -> None:
        self._options, self._deadline = options, deadline
        self._signal_number, self._is_interruptible = 0, False
        self._state_time = self._grid_time = time.monotonic()
        self._grid_duration = 0.0

    def poll(self, has_data_error: bool, seconds_since_snapshot: float) -> PendingActions:
        """Every rank must call this. The exchange is between hosts, so it does not wait for a GPU."""
        now, uses_timers = time.monotonic(), self._options.snap is None
        timers = [
            self._deadline is not None and time.time() >= self._deadline,
            now - self._state_time >= self._options.save_minutes * 60,
            uses_timers and seconds_since_snapshot >= SNAPSHOT_MINUTES * 60,
            uses_timers and now - self._grid_time >= max(GRID_SECONDS, self._grid_duration / MAX_GRID_FRACTION),
        ]
        values = [self._signal_number, has_data_error, *(is_due and distributed.get_rank() == 0 for is_due in timers)]
        signal_number, *flags = distributed.all_reduce_max(torch.tensor(values, dtype=torch.int32)).tolist()
        return PendingActions(signal_number, *map(bool, flags))

    def reset_state_timer(self) -> None:
        self._state_time = time.monotonic()

    @contextmanager
    def time_grid(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._grid_time = time.monotonic()
        self._grid_duration = self._grid_time - started

    def handle_signals(self) -> AbstractContextManager[None]:
        return handle_stop_signals(self._receive_signal)

    @contextmanager
    def allow_interruption(self) -> Iterator[None]:
        """For slow work after a save, which a signal may end immediately."""
        self._is_interruptible = True
        try:
            if self._signal_number:
                raise Interrupted(self._signal_number)
            yield
        finally:
            self._is_interruptible = False

    def _receive_signal(self, number: int) -> None:
        is_second_interrupt = number == self._signal_number == signal.SIGINT
        self._signal_number = self._signal_number if self._signal_number == signal.SIGINT else number
        if self._is_interruptible or is_second_interrupt:
            self._is_interruptible = False
            raise Interrupted(number)
