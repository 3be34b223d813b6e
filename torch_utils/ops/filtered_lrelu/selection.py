"""Selects a call's kernel: the tensor-core kernel if it applies and is faster, and otherwise the lane kernel."""

from functools import cache

import torch
from torch import Tensor

from torch_utils.ops.filtered_lrelu import tensor_core
from torch_utils.ops.filtered_lrelu.kernel import Kernel, Operands
from torch_utils.ops.filtered_lrelu.lane_cpu import CpuKernel
from torch_utils.ops.filtered_lrelu.lane_cuda import CudaKernel
from torch_utils.ops.filtered_lrelu.self_check import check_kernel, draw_call
from torch_utils.ops.filtered_lrelu.tensor_core import TensorCoreKernel
from torch_utils.ops.filtered_lrelu.variant import Form, Spec, Stage, Variant
from torch_utils.ops.runtime.loading import KernelFactory, get_kernel

SEPARABLE_2X = Variant(torch.float16, Stage(2, 12, Form.SEPARABLE), Stage(2, 12, Form.SEPARABLE), (0, 0))


def select_kernel(x: Tensor, fu: Tensor, fd: Tensor, spec: Spec) -> Kernel | None:
    """None selects the portable path. A forward pass and its backward pass get the same kernel."""
    variant, device = Variant.from_call(x.dtype, fu, fd, spec), x.device
    rank = tensor_core.get_rank(x, fu, fd, spec) if has_tensor_cores(device) else None
    kernel = get_kernel(TENSOR_CORE_KERNELS, (variant, rank), device) if rank else None
    return kernel or get_kernel(LANE_KERNELS, variant, device)


@cache
def has_tensor_cores(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def are_tensor_cores_faster(device: torch.device) -> bool:
    """Timed once, on the variant that both config T and config R use."""
    return measure_speedup(SEPARABLE_2X, 1, device) > 1


def measure_speedup(variant: Variant, rank: int, device: torch.device) -> float:
    """The lane kernel's time over the tensor-core kernel's, for a forward and a backward pass on a typical layer."""
    fu, fd, spec = draw_call(variant, rank, torch.Generator().manual_seed(0))
    side, ones = 276 * 2 // spec.up, torch.ones(4, 128, device=device)
    x = torch.ones(4, side, side, 128, device=device, dtype=torch.float16).permute(0, 3, 1, 2)
    operands = Operands(fu, fd, ones, ones[0], ones)

    def measure_milliseconds(candidate: Kernel) -> float:
        stream = torch.cuda.current_stream(device)
        start = stream.record_event(torch.cuda.Event(enable_timing=True))
        for _ in range(3):
            y, signs = candidate.forward(x, operands, spec._replace(clamp=None), record=True)
            candidate.backward(y, y, signs, operands, x.shape[2:], spec._replace(clamp=None))
        end = stream.record_event(torch.cuda.Event(enable_timing=True))
        end.synchronize()
        return start.elapsed_time(end)

    candidates = (CudaKernel(variant, device), TensorCoreKernel(variant, rank, device))
    lane_time, tensor_core_time = (min(measure_milliseconds(kernel) for _ in range(3)) for kernel in candidates)
    return lane_time / tensor_core_time


LANE_KERNELS = KernelFactory[Variant, Kernel](
    "lane",
    build_kernel=lambda variant, device: CpuKernel(variant) if device.type == "cpu" else CudaKernel(variant, device),
    check_kernel=lambda kernel, _, device: check_kernel(kernel, device, (2, 19, 23, 21)),
)
# The key is a variant and the rank of its downsampling filter.
TENSOR_CORE_KERNELS = KernelFactory[tuple[Variant, int], Kernel](
    "tensor-core",
    build_kernel=lambda key, device: TensorCoreKernel(*key, device),
    check_kernel=lambda kernel, key, device: check_kernel(kernel, device, (2, 24, 23, 21), key[1]),
    fallback_name="kernel without tensor cores",
    is_preferred=lambda device: are_tensor_cores_faster(device),
)
