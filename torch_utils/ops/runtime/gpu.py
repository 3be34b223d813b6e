"""The interface of compiled GPU kernels, which can be imported where the CUDA bindings do not exist."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import torch

Build = tuple[Sequence[str], str]  # Compiler options, and the entry point's name.


class Launcher(Protocol):
    resident_blocks: int  # Thread blocks that the device runs at once.

    def launch(self, args: bytes, blocks: int) -> None: ...


def load_functions(
    sources: Sequence[str], builds: Sequence[Build], threads: int, device: torch.device
) -> list[Launcher]:
    """Compiles `sources[0]` once for each of `builds`, in parallel, for thread blocks of `threads`."""
    from torch_utils.ops.runtime.cuda import Function

    with ThreadPoolExecutor(len(builds)) as pool:
        return list(pool.map(lambda build: Function(sources, build[0], build[1], threads, device.index), builds))
