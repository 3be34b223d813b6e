"""The GPU check: the correctness tests that need a GPU, then speed and memory."""

import gc
import logging
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from logging.handlers import BufferingHandler

import click
import torch

from aliasfree_cli.command import convert_user_errors
from benchmarks import data, filtered_lrelu, generate, precision, train
from benchmarks import gpu_verification as verification
from benchmarks.common import prepare_device
from benchmarks.kernel_variants import LANE_VARIANTS, TENSOR_CORE_VARIANTS, list_streaming_variants
from torch_utils.ops.filtered_lrelu.selection import has_tensor_cores
from torch_utils.ops.runtime.arguments import DTYPES

DEADLINE = 560  # Seconds after which no further step starts.
MODELS = ("T-256", "R-256", "S2-256", "T-1024", "R-1024", "S2-1024")
Step = tuple[str, Callable[[], str]]


def list_kernel_steps(device: torch.device) -> Iterator[Step]:
    """These mostly compile, so they run in parallel."""
    for dtype in DTYPES if device.type == "cuda" else [torch.float32]:
        for name, variant in LANE_VARIANTS.items():
            check = partial(verification.check_fused_kernel, variant._replace(dtype=dtype), None, device)
            yield f"kernel {name}, {dtype}", check
        for name, job in list_streaming_variants(dtype).items():
            yield f"kernel {name}, {dtype}", partial(verification.check_streaming_kernel, job, device)
    for name, (variant, rank) in TENSOR_CORE_VARIANTS.items() if has_tensor_cores(device) else ():
        yield f"kernel {name}, tensor cores", partial(verification.check_fused_kernel, variant, rank, device)


def list_cpu_steps(device: torch.device) -> Iterator[Step]:
    yield "commands", partial(verification.check_commands, device, 0.03, "--device=cpu")
    yield "float16 gradients T-32", partial(verification.check_float16_gradients, "T-32", 4, device)
    yield "time filtered_lrelu T-32", partial(filtered_lrelu.measure_filtered_lrelu, "T-32", device, ())
    yield "time generation T-32", partial(generate.measure_generation, "T-32", device)
    yield "time training T-32", partial(train.measure_training, "T-32", device, 4)


def list_gpu_steps(device: torch.device) -> Iterator[Step]:
    yield "tensor past 2^31 elements", partial(verification.check_huge_tensor, device)
    yield "commands", partial(verification.check_commands, device, 2, f"--device={device}", "--gpus=1")
    if torch.cuda.device_count() > 1:
        yield "commands on two GPUs", partial(verification.check_commands, device, 2, "--device=cuda", "--gpus=2")
    for name in ("T-64", "R-64", "S2-64"):
        yield f"graphs in training {name}", partial(verification.check_training_graphs, name, device)
        yield f"graphs in generation {name}", partial(verification.check_generation_graphs, name, device)
    for recipe in ("projected", "r3gan"):
        yield f"graphs in training {recipe}", partial(verification.check_recipe_graphs, recipe, device)
    if has_tensor_cores(device):
        yield "build time R-256", partial(verification.check_build_time, "R-256")
        for name, (variant, rank) in TENSOR_CORE_VARIANTS.items():
            yield f"speedup {name}", partial(verification.check_speedup, variant, rank, device)
    for side in (256, 1024):
        yield f"time eight loaders {side}", partial(data.measure_loaders, side, 8)
    for name in ("T-256", "R-256"):
        yield f"equivariance {name}", partial(precision.measure_equivariance, name, device)
    for name, batch in (("T-256", 32), ("R-256", 4), ("S2-256", 32), ("T-1024", 4)):
        check = partial(verification.check_float16_gradients, name, batch, device)
        yield f"float16 gradients {name}, batch {batch}", check
    for name in MODELS:
        large = name.endswith("1024")
        if not name.startswith("S2"):
            op_batch = 4 if large else 16
            yield (
                f"time filtered_lrelu {name}, batch {op_batch}",
                partial(filtered_lrelu.measure_filtered_lrelu, name, device, (), op_batch),
            )
        for batch in (4,) if large else (32, 4):
            yield f"time training {name}, batch {batch}", partial(train.measure_training, name, device, batch)
        for batch in (4 if large else 32, 1):
            yield f"time generation {name}, batch {batch}", partial(generate.measure_generation, name, device, batch)
    # Last, as a failed capture may affect later steps.
    yield "graph fallback", partial(verification.check_graph_fallback, device)


def run_step(step: Step) -> bool:
    """Whether it passed. A warning, such as that of a fallback, fails it."""
    (name, function), warnings, started = step, BufferingHandler(sys.maxsize), time.monotonic()
    warnings.setLevel(logging.WARNING)
    logging.getLogger().addHandler(warnings)
    try:
        summary = function()
        messages = [record.getMessage() for record in warnings.buffer]
        verification.require_condition(not messages, "; ".join([summary, *messages]))
        click.echo(f"ok    {name}: {summary} ({time.monotonic() - started:.0f} s)")
    except torch.OutOfMemoryError:
        click.echo(f"skip  {name}: too large for this GPU")
    except Exception:  # One failure must not hide the rest.
        click.echo(f"FAIL  {name}\n{traceback.format_exc()}")
        return False
    finally:
        logging.getLogger().removeHandler(warnings)
    return True


@click.command(help=f"{__doc__} A CPU runs a small subset.")
@click.option("--device", default="cuda", show_default=True)
@click.option("--only", default="", metavar="REGEX", help="Run only the steps whose names match.")
def main(device: str, only: str) -> None:
    with convert_user_errors():
        target, started = prepare_device(device), time.monotonic()
    kernel_steps, other_steps = (
        [step for step in steps(target) if re.search(only, step[0])]
        for steps in (list_kernel_steps, list_gpu_steps if target.type == "cuda" else list_cpu_steps)
    )
    with ThreadPoolExecutor() as pool:
        failure_count = list(pool.map(run_step, kernel_steps)).count(False)
    for step in other_steps:
        gc.collect()
        torch.backends.cudnn.benchmark = step[0].startswith("time")  # Tuning takes longer than most checks.
        if target.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(target)
        if time.monotonic() - started > DEADLINE:
            click.echo(f"skip  {step[0]}: past the deadline of {DEADLINE} s")
        else:
            failure_count += not run_step(step)
    click.echo(f"{failure_count} failed, in {time.monotonic() - started:.0f} s")
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()
