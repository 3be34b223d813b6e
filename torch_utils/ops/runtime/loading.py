"""Kernel lookup: builds and checks a variant on first use, and falls back with a warning if that fails."""

import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import torch

from torch_utils.ops.runtime.self_check import CheckResult, require_tolerances

_reported_fallbacks: set[tuple[str, str]] = set()


@dataclass(frozen=True, eq=False)
class KernelFactory[Variant, Kernel]:
    """How an op builds and checks its kernel. `Variant` is hashable, and holds the compile-time constants."""

    name: str
    build_kernel: Callable[[Variant, torch.device], Kernel]
    check_kernel: Callable[[Kernel, Variant, torch.device], Sequence[CheckResult]]
    fallback_name: str = "portable path"
    is_preferred: Callable[[torch.device], bool] = lambda _: True  # If false, falls back without a warning.
    meta_kernel: Kernel | None = None  # The result of a lookup on the `meta` device.


def are_kernels_allowed() -> bool:
    exporting = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return not exporting and os.environ.get("ALIASFREE_PORTABLE") != "1"


def load_kernel[Variant, Kernel](
    factory: KernelFactory[Variant, Kernel], variant: Variant, device: torch.device
) -> Kernel | None:
    """Builds and checks `variant`. Returns None if the caller must use its fallback."""
    if device.type == "meta":
        return factory.meta_kernel
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        return None

    def build_checked_kernel() -> Kernel | None:
        kernel = factory.build_kernel(variant, device)
        require_tolerances(factory.name, factory.check_kernel(kernel, variant, device))
        return kernel if factory.is_preferred(device) else None

    try:
        # A new thread has none of the caller's modes: no_grad, inference mode, autocast, tracing.
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(build_checked_kernel).result()
    except (RuntimeError, OSError, ImportError) as error:
        _report_fallback(factory.fallback_name, device, error)
        return None


@cache
def get_kernel[Variant, Kernel](
    factory: KernelFactory[Variant, Kernel], variant: Variant, device: torch.device
) -> Kernel | None:
    """`load_kernel`, once in a process for each set of arguments."""
    return load_kernel(factory, variant, device)


def _report_fallback(fallback_name: str, device: torch.device, error: Exception) -> None:
    """Warns once for each device type and `fallback_name`."""
    if (device.type, fallback_name) not in _reported_fallbacks:
        _reported_fallbacks.add((device.type, fallback_name))
        reason = str(error).partition("\n")[0]
        logging.getLogger(__name__).warning("Using the slower %s on %s: %s.", fallback_name, device.type, reason)
