"""Compiles the CUDA kernels with NVRTC, and launches them through a stand-in driver."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from benchmarks.kernel_variants import LANE_VARIANTS, list_streaming_variants
from torch_utils.ops.filtered_lrelu import lane_cuda
from torch_utils.ops.filtered_lrelu.variant import Mode
from torch_utils.ops.runtime.arguments import DTYPES
from torch_utils.ops.runtime.cache import get_cached_build

from support import ROOT, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not torch.version.cuda, reason="needs PyTorch's NVRTC")
SOURCE_DIRECTORIES = sorted({path.parent for path in (ROOT / "torch_utils/ops").glob("*/*.h")})
# The stand-in driver cannot run the instructions that convert float16.
STREAMING_VARIANTS = list((list_streaming_variants(torch.float32) | list_streaming_variants(torch.bfloat16)).values())

LANE_SCRIPT = """
import ctypes, sys, threading, types
driver = ctypes.CDLL("libcuda.so.1")
import torch
from benchmarks.kernel_variants import LANE_VARIANTS
from torch_utils.ops.filtered_lrelu.lane_cuda import CudaKernel
from torch_utils.ops.filtered_lrelu.self_check import compute_errors

torch.cuda.current_stream = lambda index: types.SimpleNamespace(cuda_stream=0x1234)
kernel = CudaKernel(LANE_VARIANTS[sys.argv[1]]._replace(dtype=getattr(torch, sys.argv[2])), torch.device("cuda", 0))
errors = []
def check_shapes():  # On a thread without a context, as autograd's are.
    for shape in (2, 19, 23, 21), (1, 70, 12, 9), (3, 1, 40, 33):
        errors.append(compute_errors(kernel, torch.device("cpu"), shape))
thread = threading.Thread(target=check_shapes)
thread.start(), thread.join()
assert len(errors) == 3 and ctypes.c_void_p.in_dll(driver, "last_stream").value == 0x1234
print(max(output for output, _ in errors), max(gradient for _, gradient in errors))
"""


STREAMING_SCRIPT = """
import ctypes, sys, types
driver = ctypes.CDLL("libcuda.so.1")
import torch
from test_cuda_kernel import STREAMING_VARIANTS
from torch_utils.ops.runtime import streaming

torch.cuda.current_stream = lambda index: types.SimpleNamespace(cuda_stream=0)
for variant in STREAMING_VARIANTS:
    kernel = streaming.build_kernel(variant, torch.device("cuda", 0))
    (result,) = streaming.check_kernel(kernel, variant, torch.device("cpu"))
    print(result.error < result.tolerance)
"""


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90", "newest"])
def test_every_variant_compiles_without_spills(architecture, monkeypatch):
    from benchmarks.machine_code import compile_build, list_builds
    from torch_utils.ops.runtime.cuda import get_cache_key, nvrtc

    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")  # A compilation from NVRTC's own cache has no log.
    if architecture == "newest":
        architecture = f"sm_{max(nvrtc.nvrtcGetSupportedArchs()[1])}"
    builds = {
        f"{build.name}, {dtype}": build for dtype in DTYPES for build in list_builds(dtype, architecture != "sm_75")
    }

    def compile_all_builds(_):
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            spills = pool.map(lambda build: compile_build(build, architecture)[2], builds.values())
        return json.dumps(dict(zip(builds, spills, strict=True))).encode()

    # The compiler runs again only if a source, an option or its version changes.
    cache_key = {name: get_cache_key(build.sources, build.options, architecture) for name, build in builds.items()}
    spills = json.loads(get_cached_build(cache_key, ".json", compile_all_builds).read_text())
    assert spills == dict.fromkeys(builds, 0)


def build_driver(directory, main, builds):
    """Returns the environment variables that load the stand-in driver, with a kernel for each of `builds`."""
    source, objects = Path(__file__).with_name("stand_in_driver.cpp"), []
    for options in builds:
        objects.append(directory / f"{len(objects)}.o")
        # The kernels differ in their constants, so their inline functions must not be merged.
        flags = ["-O1", "-fno-weak", "-fno-strict-aliasing", "-w", f'-DSOURCE="{main}"']
        flags += [f"-I{path}" for path in SOURCE_DIRECTORIES]
        flags += [option for option in options if option.startswith("-D")]
        subprocess.run(["g++", "-std=c++17", "-fPIC", "-c", *flags, source, "-o", objects[-1]], check=True)
    link = ["-shared", "-fPIC", "-DDRIVER", "-Wl,-soname,libcuda.so.1", "-o", directory / "libcuda.so.1"]
    subprocess.run(["g++", source, *objects, *link], check=True)
    return {"LD_LIBRARY_PATH": str(directory), "ALIASFREE_CACHE": str(directory)}


def test_streaming_kernels_launch_through_a_stand_in_driver(tmp_path):
    builds = [variant.get_defines(gpu=True) for variant in STREAMING_VARIANTS]
    environment = build_driver(tmp_path, "stream_cuda.cu", builds)
    assert run_python(STREAMING_SCRIPT, **environment).stdout.split() == ["True"] * len(builds)


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [*((name, "float32", 1e-5) for name in LANE_VARIANTS), ("T up 2", "bfloat16", 1e-2)],
)
def test_lane_kernel_launches_through_a_stand_in_driver(name, dtype, tolerance, tmp_path):
    variant = LANE_VARIANTS[name]._replace(dtype=getattr(torch, dtype))
    environment = build_driver(tmp_path, "lane_cuda.cu", [lane_cuda.get_compile_options(variant, m) for m in Mode])
    output_error, gradient_error = map(float, run_python(LANE_SCRIPT, name, dtype, **environment).stdout.split())
    assert output_error < tolerance and gradient_error < max(tolerance, 1e-3)


def test_grid_of_large_output_is_within_cuda_limits():
    grid = lane_cuda.choose_grid(LANE_VARIANTS["T up 2"], Mode.INFER, (64, 512, 1044, 1044), 132 * 4)
    assert grid.tiles * grid.tile_rows >= 1044 > (grid.tiles - 1) * grid.tile_rows and grid.strips == 131
    assert lane_cuda.count_blocks(grid) * lane_cuda.BLOCK >= 64 * 131 * 512 and lane_cuda.count_blocks(grid) < 2**31
