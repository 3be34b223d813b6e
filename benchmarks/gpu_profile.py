"""The GPU kernels of one training iteration, by their total time."""

from collections import Counter
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.common import build_command
from benchmarks.train import build_step


def profile_kernels(function: Callable[[], object], device: torch.device, row_count: int = 30) -> str:
    for _ in range(2):
        function()
    torch.cuda.synchronize(device)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        function()
        torch.cuda.synchronize(device)
    counts: Counter[str] = Counter()
    microseconds: Counter[str] = Counter()
    for event in profiler.events() or ():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            name = event.name.replace("at::native::", "").removeprefix("void ")[:110]
            counts[name] += 1
            microseconds[name] += event.device_time
    rows = (f"{time / 1e3:7.2f} ms {counts[name]:4} {name}" for name, time in microseconds.most_common(row_count))
    return "\n      ".join([f"{counts.total()} kernels and copies, {microseconds.total() / 1e3:.1f} ms", *rows])


def profile_iteration(name: str, device: torch.device) -> str:
    """An iteration without the lazy penalties."""
    _, step = build_step(name, device)
    return profile_kernels(lambda: step(1), device)


if __name__ == "__main__":
    build_command("T-256")(profile_iteration)()
