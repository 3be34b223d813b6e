"""Divides a batch among the devices, in micro-batches that fit their memory."""

import math
from typing import NamedTuple

import torch

from dnnlib.errors import UserError
from torch_utils import devices
from torch_utils.launching import get_launched_world_size
from training.components.memory import MemoryEstimate
from training.config.groups import HardwareOptions
from training.recipes.base import Recipe

MEMORY_FRACTION = 0.7  # The rest is for fragmentation, cuDNN's workspaces and the error of the estimate.


class ParallelConfig(NamedTuple):
    device: torch.device
    gpus: int
    batch: int
    group_size: int  # A micro-batch is a multiple of this.


def resolve_parallel_config(hardware: HardwareOptions, batch: int | None, recipe: Recipe) -> ParallelConfig:
    """Use every GPU that the batch divides among, unless the user has named one or given their count."""
    device, launched_count = devices.select_device(hardware.device), get_launched_world_size()
    if launched_count and hardware.gpus not in (None, launched_count):
        raise UserError(f"The launcher started {launched_count} processes, but `gpus` is {hardware.gpus}. Omit it.")
    group_size = recipe.get_group_size()
    unit = hardware.batch_gpu or math.gcd(group_size, batch or 0)
    available = 1 if device.type == "cpu" or ":" in (hardware.device or "") else devices.count_devices_from(device)
    usable = max(count for count in range(1, available + 1) if count == 1 or (batch or 0) % (count * unit) == 0)
    gpus = launched_count or hardware.gpus or usable
    if not launched_count:
        devices.check_device_count(device, gpus)
    batch = batch or math.ceil(recipe.default_batch / (gpus * unit)) * gpus * unit
    _check_batch(batch, gpus, hardware.batch_gpu or batch // gpus, group_size)
    return ParallelConfig(device, gpus, batch, group_size)


def _check_batch(batch: int, gpus: int, batch_gpu: int, group_size: int) -> None:
    if batch % gpus:
        raise UserError(f"`batch={batch}` does not divide among `gpus={gpus}`. Use a multiple of {gpus}.")
    if batch % (gpus * batch_gpu):
        raise UserError(
            f"`batch={batch}` is not a multiple of `gpus` times `batch_gpu`, {gpus * batch_gpu}. Change one."
        )
    if batch_gpu % group_size:
        raise UserError(
            f"{batch_gpu} images per pass do not divide into groups of `mbstd_group={group_size}`. Make `batch` and "
            f"`batch_gpu` multiples of {group_size}, or use `mbstd_group={math.gcd(batch_gpu, group_size)}`."
        )


def choose_micro_batch(parallel: ParallelConfig, memory: MemoryEstimate) -> int:
    """The largest that divides a process's slice of the batch, holds whole groups and fits; or else one group."""
    process_count = parallel.gpus if parallel.device.type == "cpu" else 1
    free_bytes = devices.get_usable_memory(parallel.device) * MEMORY_FRACTION / process_count - memory.fixed_bytes
    slice_size, step = parallel.batch // parallel.gpus, parallel.group_size
    sizes = (size for size in range(step, slice_size + 1, step) if slice_size % size == 0)
    return max((size for size in sizes if size * memory.bytes_per_image <= free_bytes), default=step)
