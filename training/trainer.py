"""The trainer, which owns a run: its state, its loop, and what it logs, saves and evaluates."""

import logging
import shlex
import time
from collections.abc import Iterator
from contextlib import closing

import torch

from aliasfree.checkpoints.naming import format_snapshot_name
from aliasfree.data import Dataset, DataUnavailableError
from dnnlib.console import show_progress
from dnnlib.errors import UserError
from torch_utils import distributed
from training.components.loader import Batch, load_batches
from training.components.updater import Updater
from training.config.groups import DEFAULT_SNAP
from training.run.data_source import PYTHON_PREFIX
from training.run.directory import RunDirectory
from training.run.evaluation import SnapshotEvaluator
from training.run.log_file import RunLog
from training.run.snapshot_writer import SnapshotWriter
from training.run.snapshots import format_stamp
from training.run.state import restore_state, save_state
from training.run.ticks import TickLogger
from training.run.triggers import Interrupted, PendingActions, TriggerMonitor

log = logging.getLogger(__name__)


class Trainer:
    """Every rank has one; only rank 0 has a directory."""

    def __init__(
        self,
        updater: Updater,
        dataset: Dataset,
        directory: RunDirectory | None,
        run_log: RunLog,
        deadline: float | None,
    ) -> None:
        self.updater, self.config, self.dataset, self.directory = updater, updater.config, dataset, directory
        self.timeline = restore_state(updater, directory)
        self.run_log = run_log
        self.logger = TickLogger(updater, self.timeline, directory)
        self.writer = SnapshotWriter(updater, dataset, directory)
        self.evaluator = SnapshotEvaluator(self.config, dataset, directory)
        self.triggers = TriggerMonitor(self.config.logging, deadline)
        self._saved_count = updater.image_count

    @property
    def is_complete(self) -> bool:
        return self.updater.image_count >= self.config.total_image_count

    def train(self) -> int:
        """Train to the end, the deadline or a signal. Return the signal's number, or 0."""
        try:
            with self.triggers.handle_signals():
                self._begin()
                signal_number = 0 if self.is_complete else self._run_loop()
        except Interrupted:
            self._log_stop()
            raise
        return signal_number

    def _run_loop(self) -> int:
        data, seed, batch_size = self.config.data, self.config.run.seed, self.config.optimizer.batch
        batches = load_batches(
            self.dataset,
            batch_size,
            start=self.updater.image_count,
            seed=seed,
            mirror=data.mirror,
            workers=data.workers,
        )
        bar = show_progress(
            "Training", self.config.total_image_count, self.updater.image_count, enabled=bool(self.directory)
        )
        with closing(batches), bar as advance:
            started = time.monotonic()
            with distributed.synchronize_errors():
                batch = next(batches)
            while True:
                self.updater.step(batch)
                advance(batch_size)
                batch, data_error = self._prefetch_batch(batches, batch)
                snapshot_age = self.logger.update_clock() - self.timeline.snapshot_time
                pending = self.triggers.poll(data_error is not None, snapshot_age)
                if has_work := self.is_complete or any(pending) or self.logger.is_due():
                    self._check_finite()  # This waits for the device, which is part of the time spent training.
                self.timeline.training_seconds += time.monotonic() - started
                if has_work:
                    self._report(pending)
                if self.is_complete:
                    return 0
                if pending.should_stop:
                    self._log_stop()
                    for error in filter(None, distributed.all_gather_objects(data_error)):
                        raise error
                    return pending.signal
                started = time.monotonic()

    def _prefetch_batch(self, batches: Iterator[Batch], current: Batch) -> tuple[Batch, DataUnavailableError | None]:
        """An error is returned, so that all ranks learn of it while their state can still be saved."""
        try:
            return current if self.is_complete else next(batches), None
        except DataUnavailableError as error:
            return current, error

    def _begin(self) -> None:
        if self.is_complete:
            log.info("The run is already complete at %g kimg. A larger `kimg` extends it.", self._saved_count / 1000)
        elif self.updater.iteration:
            log.info("Resuming at %g kimg.", self._saved_count / 1000)
        if self.updater.iteration and self.timeline.snapshot_image_count is None:  # A fork starts with a snapshot.
            self._start_snapshot(needs_metrics=True)
        self._save_state()
        if self.directory:
            self.directory.write_options()
        with self.triggers.allow_interruption():
            self.writer.write_initial_grids()
            self._finish_snapshot()

    def _report(self, pending: PendingActions) -> None:
        """The state is saved directly after a snapshot, and before the slow work that a signal may interrupt."""
        is_tick = self.is_complete or self.logger.is_due()
        snapshot_interval = self.config.logging.snap or DEFAULT_SNAP
        is_scheduled = self.is_complete or (is_tick and self.timeline.tick_count % snapshot_interval == 0)
        if self.directory:
            self.directory.check_lock()
        if is_tick:
            self.logger.log_tick()
        if is_scheduled or pending.snapshot or pending.should_stop:
            self._start_snapshot(needs_metrics=is_scheduled)
        if self.timeline.pending_stamp or pending.state or pending.grid:
            self._save_state()
        if pending.should_stop and not self.is_complete:
            self.writer.prune_snapshots()
        elif self.timeline.pending_stamp:
            with self.triggers.allow_interruption():
                self._finish_snapshot()
        elif pending.grid:
            with self.triggers.allow_interruption(), self.triggers.time_grid():
                self.writer.write_grid("_latest")
        self.run_log.gather_lines()

    def _start_snapshot(self, *, needs_metrics: bool) -> None:
        timeline, image_count = self.timeline, self.updater.image_count
        timeline.pending_stamp = format_stamp(image_count, timeline.snapshot_image_count)
        timeline.snapshot_image_count, timeline.snapshot_time = image_count, self.logger.update_clock()
        timeline.needs_metrics = needs_metrics
        self.writer.write_snapshot(timeline.pending_stamp)

    def _finish_snapshot(self) -> None:
        """The grid and the metrics of the snapshot that was just saved, if any. A resumed run does this again."""
        if stamp := self.timeline.pending_stamp:
            grid_path = self.writer.write_grid(stamp)
            for suffix, ema in self.updater.emas.items() if self.timeline.needs_metrics else ():
                curve_position = None if suffix else self.updater.image_count
                self.evaluator.evaluate_snapshot(ema.G, format_snapshot_name(stamp, suffix), curve_position)
            self.writer.prune_snapshots()
            if grid_path:
                log.info("Samples: %s", grid_path)
        self.timeline.pending_stamp = None

    def _save_state(self) -> None:
        self.logger.update_clock()
        save_state(self.updater, self.timeline, self.directory)
        self.triggers.reset_state_timer()
        self._saved_count = self.updater.image_count

    def _check_finite(self) -> None:
        """An R1 penalty may overflow float16 occasionally. The main losses, whose networks are clamped, may not."""
        nonfinite = sorted(name for name in self.updater.stats.reduce_pending() if name.endswith("/loss"))
        tensors = self.updater.get_live_tensors().values()
        if nonfinite or not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
            raise UserError(
                f"Training has diverged: by {self.updater.image_count / 1000:g} kimg, {(nonfinite or ['a weight'])[0]} "
                f"was infinite or NaN. The last good state, from {self._saved_count / 1000:g} kimg, is kept. "
                "Resume the run directory with lower learning rates, or a higher `gamma`."
            )

    def _log_stop(self) -> None:
        if self.directory:
            command = f"aliasfree train {shlex.quote(f'--resume={self.directory.path}')}"
            if self.config.data.data.startswith(PYTHON_PREFIX):
                command = f"training.train(dataset, resume={str(self.directory.path)!r})"
            log.info("Stopped, with %g kimg saved. To continue: %s", self._saved_count / 1000, command)
