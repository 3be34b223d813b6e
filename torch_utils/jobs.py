"""Runs a job in this process, in several that it starts, or as one of those that `torchrun` started."""

import logging
import os
import pickle
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from dnnlib.errors import UserError
from dnnlib.terminal import TerminalConfig, get_terminal_config, log_to_terminal, set_terminal_level
from torch_utils import distributed
from torch_utils.launching import check_launcher, get_launched_world_size, join_process_group, spawn_processes


def run_job[Job, Result](prepare: Callable[[], tuple[Job, int]], work: Callable[[Job], Result]) -> Result:
    """Rank 0 calls `prepare`, which gives a job and a process count. Each of those processes calls `work(job)`."""
    check_launcher()
    if (get_launched_world_size() or 1) > 1:
        with join_process_group(), _quiet_other_ranks():
            with distributed.synchronize_errors():
                job = prepare()[0] if distributed.get_rank() == 0 else None
            return work(distributed.broadcast_object(job))
    job, process_count = prepare()
    return work(job) if process_count == 1 else _spawn_workers(process_count, partial(work, job))


def is_interactive() -> bool:
    """Whether this is a notebook or a REPL, whose definitions a new process cannot import."""
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


def _spawn_workers(count: int, work: Callable[[], Any]) -> Any:
    """Rank 0's result. A worker's exception is raised again here."""
    try:
        payload = pickle.dumps(work)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(_format_transfer_error(error)) from error
    with tempfile.TemporaryDirectory(prefix="aliasfree-") as directory:
        status = spawn_processes(
            count, partial(_run_worker, payload, Path(directory), get_terminal_config() or TerminalConfig())
        )
        outcomes = [pickle.loads(path.read_bytes()) for path in sorted(Path(directory).glob("*.outcome"))]
    errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, distributed.PeerProcessError))
    if status:
        raise UserError(f"A worker process ended with status {status}. Its own message says why.")
    return outcomes[0]


def _run_worker(payload: bytes, directory: Path, terminal: TerminalConfig, address: str) -> int:
    logging.getLogger().handlers.clear()
    try:
        with log_to_terminal(terminal), join_process_group(address), _quiet_other_ranks():
            outcome = _load_work(payload)()
    except (Exception, KeyboardInterrupt) as error:
        error.add_note(f"In process {os.environ['RANK']}:\n{traceback.format_exc()}")
        _write_outcome(error, directory)
        return 1
    _write_outcome(outcome, directory)
    return 0


def _quiet_other_ranks() -> AbstractContextManager[None]:
    """Rank 0 prints for all, except for errors of their own."""
    return set_terminal_level(logging.ERROR) if distributed.get_rank() else nullcontext()


def _load_work(payload: bytes) -> Callable[[], Any]:
    try:
        return pickle.loads(payload)
    except (AttributeError, ImportError) as error:
        raise UserError(_format_transfer_error(error)) from error


def _write_outcome(outcome: object, directory: Path) -> None:
    path = directory / f"{int(os.environ['RANK']):05d}.partial"
    try:
        pickle.loads(data := pickle.dumps(outcome))
    except Exception:  # An extension's exception class may not survive pickling.
        data = pickle.dumps(RuntimeError("\n".join(getattr(outcome, "__notes__", [repr(outcome)]))))
    path.write_bytes(data)
    path.replace(path.with_suffix(".outcome"))


def _format_transfer_error(error: Exception) -> str:
    return (
        f"The job cannot be sent to other processes ({error}). Define its classes at the top level of a module, "
        "launch with torchrun, or give `gpus=1`."
    )
