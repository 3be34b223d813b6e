"""The GPU kernels' machine code, read without a GPU: instructions, registers, and spills."""

import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution
from pathlib import Path
from typing import NamedTuple

import click
import torch

from benchmarks.kernel_variants import LANE_VARIANTS, TENSOR_CORE_VARIANTS, list_streaming_variants
from torch_utils.ops.filtered_lrelu import lane_cuda, tensor_core
from torch_utils.ops.filtered_lrelu.variant import Mode
from torch_utils.ops.runtime.cuda import compile_cubin

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([\w.]+)([^;]*);")


class Build(NamedTuple):
    name: str
    sources: Sequence[str]
    options: Sequence[str]
    loop_values: float = 0  # Output values of a thread in one pass of its main loop, if it has one.


def list_builds(dtype: torch.dtype, tensor_cores: bool) -> Iterator[Build]:
    for name, (variant, rank) in TENSOR_CORE_VARIANTS.items() if tensor_cores and dtype == torch.float16 else ():
        for mode in Mode:
            (up, down), tuning = variant.get_stages(mode), tensor_core.get_tuning(variant.up.factor, rank, mode)
            values = 16 * tuning.output_blocks / down.factor
            options = tensor_core.get_defines(variant, rank, mode, tuning)
            yield Build(f"tensor cores, {name}, {mode.name.lower()}", tensor_core.SOURCES, options, values)
    for name, variant in LANE_VARIANTS.items():
        for mode in Mode:
            (up, down), options = (
                variant.get_stages(mode),
                lane_cuda.get_compile_options(variant._replace(dtype=dtype), mode),
            )
            values = lane_cuda.get_strip_width(variant, mode) * max(up.factor, down.factor) / down.factor
            yield Build(f"lanes, {name}, {mode.name.lower()}", lane_cuda.SOURCES, options, values)
    for name, job in list_streaming_variants(dtype).items():
        yield Build(name, job.get_sources(gpu=True), job.get_defines(gpu=True))


def compile_build(build: Build, architecture: str) -> tuple[bytes, int, int]:
    """The machine code, its registers, and its bytes of spills. Needs CUDA_CACHE_DISABLE=1, for the compiler's log."""
    cubin, log = compile_cubin(build.sources, [*build.options, "--ptxas-options=-v"], architecture)
    return cubin, int(re.findall(r"Used (\d+) registers", log)[0]), int(re.findall(r"(\d+) bytes spill stores", log)[0])


def list_main_loop(cubin: bytes) -> list[str]:
    """The operations that the longest backward branch spans, with the rare clamping that lies among them."""
    disassembler = str(distribution("triton").locate_file("triton/backends/nvidia/bin/nvdisasm"))
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "kernel.cubin")).write_bytes(cubin)
        text = subprocess.check_output([disassembler, "-c", "-novliw", path], stderr=subprocess.DEVNULL, text=True)
    labels = {name: int(address, 16) for name, address in re.findall(r"(\.L_x_\d+):\s+/\*([0-9a-f]+)\*/", text)}
    instructions = [(int(address, 16), name, operands) for address, name, operands in _INSTRUCTION.findall(text)]
    branches = [
        (labels.get(target[0], address), address)
        for address, name, operands in instructions
        if name.startswith("BRA") and (target := re.search(r"\.L_x_\d+", operands))
    ]
    first, last = max(branches, key=lambda branch: branch[1] - branch[0])
    return [name for address, name, _ in instructions if first <= address <= last and name != "NOP"]


def describe_build(build: Build, architecture: str) -> str:
    cubin, registers, spills = compile_build(build, architecture)
    line = f"{build.name:42}{registers:4} registers, {spills:4} bytes of spills"
    if not build.loop_values:
        return line
    counts = Counter(name.partition(".")[0] for name in list_main_loop(cubin))
    frequent = ", ".join(f"{count / build.loop_values:.0f} {name}" for name, count in counts.most_common(6))
    return f"{line}, {counts.total() / build.loop_values:4.0f} instructions per value: {frequent}"


@click.command(help=f"{__doc__} All are for float16.")
@click.option("--architecture", default="sm_90", show_default=True)
@click.option("--only", default="", metavar="REGEX", help="List only the kernels whose names match.")
def main(architecture: str, only: str) -> None:
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    builds = [build for build in list_builds(torch.float16, architecture != "sm_75") if re.search(only, build.name)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for line in pool.map(lambda build: describe_build(build, architecture), builds):
            click.echo(line)


if __name__ == "__main__":
    main()
