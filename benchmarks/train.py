"""Training iterations, relative to the convolution bound. On a CPU, peak memory is the process's: run one model."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.common import (
    build_command,
    build_config,
    count_convolution_flops,
    get_peak_gigabytes,
    measure_convolution_rate,
    measure_seconds,
)
from torch_utils import devices
from training.components.loader import Batch
from training.components.updater import Updater, build_updater

# Forward, input gradient and weight gradient each cost one pass; R1 is excluded from the bound.
PASSES = {"G": 3 + 1, "D": 2 + 3 + 3}


def build_step(name: str, device: torch.device, batch: int | None = None) -> tuple[Updater, Callable[[int], None]]:
    """An updater, and a function that runs the iteration of a given number on random images."""
    config = build_config(name, device, batch)
    updater = build_updater(config, None, device)
    shape = (config.optimizer.batch, *config.G.img_size, config.G.img_channels)
    pixels = torch.randint(256, shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)

    def step(iteration: int) -> None:
        updater.iteration = iteration
        with devices.allow_tf32(config.allows_tf32):
            updater.step(Batch(pixels, torch.zeros(config.optimizer.batch, 0)))

    return updater, step


def measure_step(updater: Updater, step: Callable[[int], None]) -> float:
    """Seconds per image, with the lazy penalties at their rates."""
    config, device = updater.config, updater.device
    slow = device.type == "cpu" and max(config.G.img_size) > 128
    for _ in range(2 * (device.type != "cpu")):  # Captures the graphs of all phases.
        step(0)
    total = previous = measure_seconds(partial(step, 1), device, 1 if slow else 8 if device.type == "cpu" else 3)
    # An iteration at an interval also has the phases of the shorter ones.
    for interval in sorted({phase.interval for phase in updater.objective.phases} - {1}):
        current = measure_seconds(partial(step, interval), device, 1 if slow else 2, warm=slow)
        total, previous = total + (current - previous) / interval, current
    if failed := updater.stats.reduce_pending():
        raise ArithmeticError(f"{', '.join(failed)} became infinite or NaN")
    return total / config.optimizer.batch


def measure_training(name: str, device: torch.device, batch: int | None = None) -> str:
    """Seconds per kimg, with the lazy penalties at their rates."""
    updater, step = build_step(name, device, batch)
    duration, peak = measure_step(updater, step), get_peak_gigabytes(device)
    flops = sum(passes * count_convolution_flops(updater.objective.networks[key]) for key, passes in PASSES.items())
    ratio = duration / (flops / measure_convolution_rate(device))
    return f"{duration * 1e3:.2f} s/kimg, {ratio:.2f}x the convolution bound, peak {peak:.2f} GB"


if __name__ == "__main__":
    build_command("T-32", "T-64", "R-64")(measure_training)()
