"""Collectives. Without a process group, each function does what one process would."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dnnlib.errors import UserError


class PeerProcessError(UserError):
    pass


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


def is_local_main_process() -> bool:
    return get_world_size() == 1 or os.environ.get("LOCAL_RANK", "0") == "0"


@contextmanager
def synchronize_errors() -> Iterator[None]:
    """A block that fails in every process if it fails in one, so that they stay synchronized.

    An exchange inside it must not follow anything that can fail, other than another such block.
    """
    try:
        yield
    except Exception:
        all_reduce_max(torch.tensor(get_rank() + 1))
        raise
    if failed_number := int(all_reduce_max(torch.tensor(0))):
        raise PeerProcessError(f"Process {failed_number - 1} has failed, and its own message says why.")


@contextmanager
def main_process_first() -> Iterator[None]:
    """The other processes run the block once the first has succeeded in it."""
    if get_rank() > 0:
        with synchronize_errors():
            pass
    with synchronize_errors():
        yield
    if get_rank() == 0:
        with synchronize_errors():
            pass


def get_rank_slice(total: int) -> range:
    """This process's part of `range(total)`."""
    return range(total * get_rank() // get_world_size(), total * (get_rank() + 1) // get_world_size())


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Replace `tensor` by its sum over the processes."""
    if get_world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def all_reduce_max(tensor: Tensor) -> Tensor:
    """Replace each value by its maximum over the processes."""
    if get_world_size() > 1:
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor


def broadcast_tensor(tensor: Tensor) -> Tensor:
    """Rank 0's tensor."""
    if get_world_size() > 1:
        tensor = tensor.clone()
        dist.broadcast(tensor, 0)
    return tensor


def broadcast_object(value: Any) -> Any:
    """Rank 0's value."""
    values = [value]
    if get_world_size() > 1:
        dist.broadcast_object_list(values, 0, device=torch.device("cpu"))
    return values[0]


def all_gather_objects[Value](value: Value) -> list[Value]:
    """Each rank's value, through the host. If all are empty or None, one integer is the only exchange."""
    values: list[Any] = [value] * get_world_size()
    if get_world_size() > 1 and all_reduce_max(torch.tensor(int(bool(value)))):
        for source in range(get_world_size()):
            objects = [value]
            dist.broadcast_object_list(objects, source, device=torch.device("cpu"))
            values[source] = objects[0]
    return values


def all_reduce_flat_mean(tensors: Sequence[Tensor]) -> Tensor:
    """The concatenated tensors, averaged over the processes in one exchange."""
    return all_reduce_sum(torch.cat([tensor.flatten() for tensor in tensors])).div_(get_world_size())


def split_views(flat: Tensor, templates: Sequence[Tensor]) -> list[Tensor]:
    """Views of `flat` with the shapes of `templates`."""
    parts = flat.split([tensor.numel() for tensor in templates])
    return [part.view(tensor.shape) for part, tensor in zip(parts, templates, strict=True)]
