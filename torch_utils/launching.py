"""Starts the processes of a job, and stops them all when one dies."""

import atexit
import itertools
import logging
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from dnnlib.errors import UserError
from torch_utils.devices import select_device

COLLECTIVE_TIMEOUT = timedelta(hours=12)  # A live rank may be converting data or computing a grid.
JOIN_TIMEOUT = timedelta(minutes=15)
HEARTBEAT_TIMEOUT = timedelta(seconds=45)  # After which a process counts as dead.
HEARTBEAT_INTERVAL = 0.5  # Seconds.
FAILURE_TIMEOUT = 3  # Seconds that a failed rank waits for the others to fail too.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]

_group_numbers = itertools.count()  # torchrun's store outlives a group, so each needs its own keys.
log = logging.getLogger(__name__)


def get_launched_world_size() -> int | None:
    """The number of processes, if `torchrun` or the like has started this one.

    Cluster images often set RANK=0 and WORLD_SIZE=1 for a single task, which may then start processes of its own.
    """
    if dist.is_initialized():
        return dist.get_world_size()
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    world_size, rank = _read_integer("WORLD_SIZE"), _read_integer("RANK")
    if rank >= world_size:
        raise UserError(f"RANK is {rank}, and must be less than WORLD_SIZE, {world_size}. Correct or unset them.")
    return world_size if world_size > 1 or dist.is_torchelastic_launched() else None


def check_launcher() -> None:
    """Refuse an environment in which the processes cannot join, or in which each task would start its own job."""
    if dist.is_initialized():
        if "gloo" not in dist.get_backend_config():
            raise UserError('The process group cannot exchange host tensors. Give it the backend "cpu:gloo,cuda:nccl".')
        return
    if (get_launched_world_size() or 1) > 1:
        for name in ("MASTER_ADDR", "MASTER_PORT"):
            if not os.environ.get(name):
                raise UserError(f"WORLD_SIZE is above 1, but {name} is not set. Set it, or launch with torchrun.")
        if not 0 < _read_integer("MASTER_PORT") < 1 << 16:
            raise UserError(f"MASTER_PORT is {os.environ['MASTER_PORT']}. Set it to a port from 1 to 65535.")
        return
    # A batch script also has SLURM_NTASKS, but is a single process and belongs to no step.
    is_in_step = "SLURM_STEP_ID" in os.environ or os.environ.get("SLURM_PROCID", "0") != "0"
    in_step = ["SLURM_NTASKS"] * (is_in_step and "SLURM_STEP_NUM_TASKS" not in os.environ)
    for name in ["SLURM_STEP_NUM_TASKS", *in_step, "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]:
        if name in os.environ and _read_integer(name) > 1:
            raise UserError(
                f"{name} is {os.environ[name]}, and each of those tasks would start a job of its own. Start one task "
                f"with `gpus=N`, or one torchrun on each node. If separate jobs are intended, set {name}=1 in each."
            )


def _read_integer(name: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*", value := os.environ[name]):
        raise UserError(f"The environment variable {name} is {value!r}. Set it to a whole number, or unset it.")
    return int(value)


def get_local_device(first_device: torch.device) -> torch.device:
    """This process's device, which must exist, where the machine's first process has `first_device`."""
    offset = int(os.environ.get("LOCAL_RANK", 0))
    return (
        first_device
        if first_device.type == "cpu"
        else select_device(f"{first_device.type}:{(first_device.index or 0) + offset}")
    )


@contextmanager
def join_process_group(address: str = "env://") -> Iterator[None]:
    """Join the processes that were launched with this one, if there are any. Tensors on the host go through gloo."""
    size = get_launched_world_size() or 1
    if size == 1 or dist.is_initialized():  # The caller may have joined already.
        yield
        return
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    rank = int(os.environ["RANK"])
    try:
        store = next(dist.rendezvous(address, rank, size, timeout=JOIN_TIMEOUT))[0]
    except dist.DistError as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UserError(f"Cannot join the other processes: {reason}. Check MASTER_ADDR and MASTER_PORT.") from error
    dist.init_process_group(
        backend, None, COLLECTIVE_TIMEOUT, size, rank, dist.PrefixStore(f"aliasfree-{next(_group_numbers)}", store)
    )
    finished = threading.Event()
    heartbeat = threading.Thread(
        target=_run_heartbeat, args=[dist.new_group(backend="gloo", timeout=HEARTBEAT_TIMEOUT), finished], daemon=True
    )
    heartbeat.start()
    try:
        yield
    except BaseException:
        finished.set()
        heartbeat.join(FAILURE_TIMEOUT)  # It ends if all ranks have failed together, and exits if a peer has died.
        if heartbeat.is_alive():
            atexit.register(_exit_immediately, 1)
        raise
    else:
        finished.set()
        heartbeat.join()
    finally:
        if not heartbeat.is_alive():
            dist.destroy_process_group()


def _exit_immediately(status: int) -> None:
    """After a failure, an orderly shutdown would wait for the other ranks."""
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def _run_heartbeat(group: Any, finished: threading.Event) -> None:
    """A thread, because the main one may be stuck in NCCL, which does not notice a dead machine."""
    while True:
        finished.wait(HEARTBEAT_INTERVAL)
        count = torch.tensor(int(finished.is_set()))
        try:
            dist.all_reduce(count, group=group)
        except RuntimeError:
            _abort_process("another process of this job has failed")
        if count == dist.get_world_size():
            return


def _abort_process(reason: str) -> None:
    try:
        log.error("Process %s stops, as %s.", os.environ["RANK"], reason)
    finally:
        os._exit(1)


def spawn_processes(count: int, worker: Callable[[str], int]) -> int:
    """Run `worker(address)` in `count` processes, each to call `join_process_group`. Return an exit status."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(prefix="aliasfree-") as directory:
        address = Path(directory, "rendezvous").as_uri()
        thread_count = max(torch.get_num_threads() // count, 1)
        processes = [
            context.Process(target=_run_child, args=[worker, address, rank, count, thread_count])
            for rank in range(count)
        ]

        def forward_signal(_: int) -> None:
            for process in processes:
                process.terminate()

        try:
            for process in processes:
                process.start()
            with handle_stop_signals(forward_signal):
                return _wait_for_processes(processes)
        finally:
            for process in filter(lambda process: process.is_alive(), processes):
                process.kill()
                process.join()


def _wait_for_processes(processes: list[Any]) -> int:
    """Wait for all, or for the first failure and then a grace period for the others."""
    running = {process.sentinel: process for process in processes}
    while running:
        for sentinel in wait(list(running)):
            process = running.pop(sentinel)
            process.join()
            if process.exitcode < 0:
                name = signal.Signals(-process.exitcode).name
                raise UserError(
                    f"Process {processes.index(process)} was ended by {name}. If memory ran out, use fewer."
                )
            if process.exitcode:
                for other in running.values():
                    other.join(2 * FAILURE_TIMEOUT)
                return process.exitcode
    return 0


def _run_child(worker: Callable[[str], int], address: str, rank: int, count: int, thread_count: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    torch.set_num_threads(thread_count)
    threading.Thread(target=_monitor_parent, daemon=True).start()
    _exit_immediately(worker(address))


def _monitor_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    _abort_process("its launcher is gone")


@contextmanager
def handle_stop_signals(handler: Callable[[int], object]) -> Iterator[None]:
    """Call `handler` on Ctrl-C, SIGTERM and a closed terminal, unless the signal is ignored, as under nohup."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [number for number in STOP_SIGNALS if in_main_thread and signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, lambda number, _: handler(number)) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)
