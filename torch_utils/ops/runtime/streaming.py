"""Streaming kernels: memory-bound jobs with independent lanes, which share the launchers of stream.h."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torch_utils.ops.runtime.arguments import DTYPES
from torch_utils.ops.runtime.cxx import MIN_CHANNELS, load_library
from torch_utils.ops.runtime.gpu import load_functions
from torch_utils.ops.runtime.loading import KernelFactory, are_kernels_allowed, get_kernel
from torch_utils.ops.runtime.self_check import TOLERANCE, CheckResult, compute_max_error, draw_normal

BLOCK = 128  # Threads.
MAX_SIDE, MAX_ELEMENTS = 1 << 14, 1 << 32  # Pixels of one image, and threads, are counted in 32 bits.

# Takes the Grid of stream.h, and the rest of the job's Args.
Kernel = Callable[[Sequence[int], bytes], None]


class Sampler(Protocol):
    def __call__(self, *size: int, image: bool = False) -> Tensor:
        """Standard normal values: in the variant's type if `image`, and otherwise in float32."""


class Job(Protocol):
    """The operands of one launch."""

    def get_variant(self) -> "Variant | None":
        """None if no kernel computes this job."""

    def launch(self, kernel: Kernel) -> tuple[Tensor, ...]: ...

    def compute_portable(self) -> tuple[Tensor, ...]:
        """The definition of the results, in stock PyTorch ops."""

    @staticmethod
    def draw_example(variant: "Variant", draw: Sampler) -> "Job":
        """A small job for the self-check."""


class Variant(NamedTuple):
    """The compile-time constants of a streaming kernel."""

    job_type: type[Job]
    header: str  # Without its suffix.
    dtype: torch.dtype
    pack: int  # Channels of a GPU thread. A CPU uses vectors if this is more than 1.
    constants: tuple[tuple[str, int], ...] = ()
    min_blocks: int = 0  # Resident on a multiprocessor. With 0 the assembler chooses, and for a few variants it spills.

    def get_sources(self, gpu: bool) -> tuple[str, ...]:
        return "stream_cuda.cu" if gpu else "stream_cpu.cpp", "stream.h", f"{self.header}.h"

    def get_entry_name(self) -> str:
        """Distinct for each variant, as a profile shows it."""
        values = (self.job_type.__name__, DTYPES[self.dtype], self.pack, *(value for _, value in self.constants))
        return "_".join(map(str, values))

    def get_defines(self, gpu: bool) -> list[str]:
        constants: dict[str, object] = {DTYPES[self.dtype]: 1, "JOB": self.header, **dict(self.constants)}
        if gpu:
            constants |= {
                "PACK": self.pack,
                "BLOCK": BLOCK,
                "MIN_BLOCKS": self.min_blocks,
                "ENTRY": self.get_entry_name(),
            }
        else:
            constants |= {"PACK": 1} if self.pack > 1 else {"PACK": 1, "SCALAR": 1}
        return [f"-D{name}={value}" for name, value in constants.items()]


def run_job(job: Job, device: torch.device) -> tuple[Tensor, ...]:
    """The results, without a gradient if a kernel computes them."""
    kernel = find_kernel(job, device)
    return job.compute_portable() if kernel is None else job.launch(kernel)


def find_kernel(job: Job, device: torch.device) -> Kernel | None:
    variant = job.get_variant() if not torch.compiler.is_compiling() and are_kernels_allowed() else None
    return None if variant is None else get_kernel(STREAMING_KERNELS, variant, device)


def is_supported_image(x: Tensor) -> bool:
    return x.dtype in DTYPES and 0 < x.numel() < MAX_ELEMENTS and max(x.shape[1:]) <= MAX_SIDE


def has_wide_lanes(x: Tensor) -> bool:
    """Whether a lane can take several channels of the channels-last `x`."""
    return x.shape[1] >= MIN_CHANNELS if x.is_cpu else x.shape[1] % 8 == 0


def build_kernel(variant: Variant, device: torch.device) -> Kernel:
    gpu = device.type != "cpu"
    sources, defines = variant.get_sources(gpu), variant.get_defines(gpu)
    if not gpu:
        entry = load_library(sources, [defines]).stream
        return lambda grid, args: entry(_pack_args(grid, args), torch.get_num_threads())
    (function,) = load_functions(sources, [(defines, variant.get_entry_name())], BLOCK, device)
    return lambda grid, args: function.launch(
        _pack_args(grid, args), math.ceil(math.prod(grid) // variant.pack / BLOCK)
    )


def _pack_args(grid: Sequence[int], args: bytes) -> bytes:
    return struct.pack("4i", *grid) + args + bytes(-len(args) % 8)


def check_kernel(kernel: Kernel, variant: Variant, device: torch.device) -> list[CheckResult]:
    """Compares the results of a small job with those of the portable path in float32 on the CPU."""

    def draw_job(target: torch.device, dtype: torch.dtype) -> Job:
        rng = torch.Generator().manual_seed(0)

        def draw_values(*size: int, image: bool = False) -> Tensor:
            return draw_normal(rng, variant.dtype, *size).to(target, dtype if image else torch.float32)

        return variant.job_type.draw_example(variant, draw_values)

    expected = draw_job(torch.device("cpu"), torch.float32).compute_portable()
    error = compute_max_error(draw_job(device, variant.dtype).launch(kernel), expected)
    return [CheckResult(f"the results of {variant.job_type.__name__}", error, TOLERANCE[variant.dtype])]


STREAMING_KERNELS = KernelFactory[Variant, Kernel]("streaming", build_kernel, check_kernel, meta_kernel=lambda *_: None)
