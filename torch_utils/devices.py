"""Choosing a device, and what differs between devices."""

import ctypes
import logging
import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from dnnlib.errors import UserError

PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

_precision: ContextVar[torch.dtype | None] = ContextVar("precision", default=None)


def select_device(name: str | None = None) -> torch.device:
    """The device called `name`, which must exist; without a name, the first GPU or else the CPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UserError(f"'{name}' is not a device. Use cpu, cuda or cuda:N.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator()
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if (device.index or 0) >= count:
        raise UserError(
            f"There is no device '{name}': PyTorch finds {count} of that kind. Choose another, such as `device=cpu`."
        )
    return torch.device(device.type, device.index or 0)


def count_devices_from(device: torch.device) -> int:
    """How many accelerators there are, from `device` on."""
    return torch.accelerator.device_count() - (device.index or 0)


def check_device_count(device: torch.device, count: int) -> None:
    if device.type != "cpu" and count > count_devices_from(device):
        raise UserError(
            f"`gpus` is {count}, but there are {count_devices_from(device)} from {device} on. Ask for fewer."
        )


def get_usable_memory(device: torch.device) -> int:
    """The bytes that a GPU has, or the machine or its container. To ask what is free would claim the GPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [psutil.virtual_memory().total]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def configure_device(device: torch.device, *, benchmark: bool = False, tf32: bool = False) -> None:
    """Set the process's options for computing on `device`. Commands call this; the library leaves them alone."""
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = benchmark, tf32
    if device.type == "cuda":
        torch.cuda.set_device(device)
    _retain_freed_memory(device)


def _retain_freed_memory(device: torch.device) -> None:
    """Faulting fresh pages in takes a tenth of a training step on a CPU."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, (1 << 31) - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


@contextmanager
def use_device(device: torch.device, *, benchmark: bool = False, tf32: bool = False) -> Iterator[None]:
    """Like `configure_device`, and restores the caller's cuDNN settings and current GPU."""
    previous_benchmark = torch.backends.cudnn.benchmark
    with allow_tf32(tf32), torch.cuda.device(device if device.type == "cuda" else -1):
        torch.backends.cudnn.benchmark = benchmark
        _retain_freed_memory(device)
        try:
            yield
        finally:
            torch.backends.cudnn.benchmark = previous_benchmark


@contextmanager
def allow_tf32(allowed: bool) -> Iterator[None]:
    """Sets whether cuDNN's float32 convolutions may use TF32, and restores the caller's setting."""
    cudnn: Any = torch.backends.cudnn
    previous = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.allow_tf32 = allowed  # Reading this flag raises an error if only the newer ones above have been set.
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        cudnn.allow_tf32 = previous[0] == "tf32"
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = previous


def get_peak_memory(device: torch.device) -> tuple[int, int]:
    """The most bytes that this process has held on the host, and in tensors on a GPU."""
    on_device = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset, on_device
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024), on_device


@contextmanager
def precision(name: str | None) -> Iterator[None]:
    """Run the networks' high-resolution layers in `fp32`, `fp16` or `bf16`. None is the device's default."""
    token = _precision.set(None if name is None else PRECISIONS[name])
    try:
        yield
    finally:
        _precision.reset(token)


def check_precision(name: str | None, device: torch.device) -> None:
    if name == "fp16" and device.type == "cpu":
        logging.getLogger(__name__).warning("A CPU emulates float16, so `precision=fp16` is slower than fp32.")
    if name == "bf16" and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        raise UserError("This GPU has no bfloat16 arithmetic. Use `precision=fp16`.")
    if name == "bf16" and device.type == "cpu" and not cpu_has_bfloat16():
        logging.getLogger(__name__).warning("This CPU has no bfloat16 arithmetic, so `precision=bf16` is no faster.")


@cache
def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def is_emulated(x: Tensor) -> bool:
    """Whether to compute in float32 on rounded values, which is many times faster than PyTorch's own emulation."""
    lacks_arithmetic = x.dtype == torch.float16 or (x.dtype == torch.bfloat16 and not cpu_has_bfloat16())
    return x.is_cpu and lacks_arithmetic and not torch.is_autocast_enabled("cpu")


def get_reduced_dtype(device: torch.device) -> torch.dtype:
    """The type of the high-resolution layers."""
    chosen = None if torch.compiler.is_compiling() else _precision.get()
    return chosen or (torch.float16 if device.type == "cuda" else torch.float32)


def is_accelerator(device: torch.device) -> bool:
    """Whether to use the layouts and algorithms that suit a GPU: few launches, and shapes that never vary."""
    return device.type != "cpu"


def pad_channel_count(channels: int, device: torch.device) -> int:
    """Round up to whole vectors on a CPU, and to the 16 channels of a warp on a GPU.

    Winograd's path for few channels needs multiples of 16.
    """
    wide = is_accelerator(device) or channels <= 64 or torch.backends.cpu.get_cpu_capability() == "AVX512"
    return channels + -channels % (16 if wide else 8)


def align_channels(channels: int, device: torch.device) -> int:
    """Rounds the channel count of an image up to the 16 bytes that tensor cores load. A CPU needs no padding."""
    return channels + -channels % 8 if is_accelerator(device) else channels


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the work that is queued on `device`."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def draw_noise(shape: Sequence[int], device: torch.device, seed: int) -> Tensor:
    """Standard normal values, drawn on `device` without PyTorch's global random state."""
    generator = torch.Generator("cpu" if device.type == "meta" else device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=device)


class AsyncHostCopy:
    """A copy to the host that starts at once. Its result waits only for the work that was queued before it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
        self._copied = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def result(self) -> Tensor:
        if self._copied is not None:
            self._copied.synchronize()
        return self._copy
