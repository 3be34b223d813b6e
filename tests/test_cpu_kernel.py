"""The build cache and the memory safety of the CPU kernels."""

import mmap
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from sanitizer import run_with_sanitizer

from benchmarks.kernel_variants import LANE_VARIANTS
from dnnlib.cache import evict_entries
from torch_utils.ops.filtered_lrelu import lane_cpu, reference
from torch_utils.ops.filtered_lrelu.kernel import Operands
from torch_utils.ops.filtered_lrelu.variant import Spec
from torch_utils.ops.runtime import cxx

from support import build_environment, compute_error, run_python

pytestmark = pytest.mark.usefixtures("two_threads")

CALL_SCRIPT = """
import torch
from torch_utils.ops.filtered_lrelu import filtered_lrelu
f, x = torch.rand(12), torch.randn(1, 16, 20, 20, requires_grad=True)
for up, padding in (2, [9, 8, 9, 8]), (2, [9, 8, 9, 8]):
    y = filtered_lrelu(x, f, f, None, up, 2, padding)
    torch.testing.assert_close(y, filtered_lrelu(x, f, f, None, up, 2, padding, impl="ref"), rtol=1e-3, atol=1e-2)
print("fused" if "FilteredLrelu" in y.grad_fn.name() else "portable")
"""

SANITIZER_SCRIPT = """
import torch
from sanitizer import COMPILER_FLAGS
from benchmarks.kernel_variants import LANE_VARIANTS, list_streaming_variants
from torch_utils.ops.conv2d import conv2d
from torch_utils.ops.runtime import cxx
from torch_utils.ops.filtered_lrelu import lane_cpu
from torch_utils.ops.filtered_lrelu.self_check import compute_errors
from torch_utils.ops.runtime import streaming

cxx.FLAGS += ["-O1", *COMPILER_FLAGS]
lane_cpu.STRIP, lane_cpu.TILE_ROWS = 16, 10
for name in "T up 2", "R up 4":
    kernel = lane_cpu.CpuKernel(LANE_VARIANTS[name])
    for shape in (2, 19, 23, 21), (1, 16, 7, 7), (1, 33, 8, 45):
        print(max(compute_errors(kernel, torch.device("cpu"), shape)))
cpu_device, variants = torch.device("cpu"), list_streaming_variants(torch.float32)
for name in "gate, 4 sums", "downsample", "upsample colors", "warp", "warp, transposed", "pack weights":
    variant = variants[name]
    (result,) = streaming.check_kernel(streaming.build_kernel(variant, cpu_device), variant, cpu_device)
    assert result.error < 1e-5
for inputs, outputs in (17, 21), (64, 48):
    x, weight = torch.randn(3, inputs, 21, 19), torch.randn(outputs, inputs, 3, 3)
    conv2d(x.requires_grad_(), weight.requires_grad_(), padding=2).sum().backward()
"""


def start_process(cache):
    options = {"env": build_environment(ALIASFREE_CACHE=str(cache), TMPDIR=str(cache)), "start_new_session": True}
    return subprocess.Popen([sys.executable, "-c", CALL_SCRIPT], stdout=subprocess.PIPE, text=True, **options)


def test_cache_recovers_from_killed_build_concurrent_builds_and_truncated_library(tmp_path, monkeypatch):
    killed_process = start_process(tmp_path)
    while not list(tmp_path.glob("kernels/.*.tmp/build.ninja")):
        assert killed_process.poll() is None
        time.sleep(0.01)
    os.killpg(killed_process.pid, signal.SIGKILL)
    killed_process.communicate()
    assert [process.communicate()[0] for process in [start_process(tmp_path), start_process(tmp_path)]] == [
        "fused\n"
    ] * 2
    (library,) = (tmp_path / "kernels").glob("*.so")
    library.write_bytes(library.read_bytes()[:5000])  # Loading this would raise SIGBUS.
    assert start_process(tmp_path).communicate()[0] == "fused\n" and library.stat().st_size > 5000
    monkeypatch.setenv("ALIASFREE_CACHE", str(tmp_path))
    evict_entries(1 << 30)
    assert [path.name for path in (tmp_path / "kernels").glob(".*.tmp")] == [] and library.exists()


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-compiler", "no C++ compiler"), ("false", "compiler failed")]
)
def test_missing_compiler_falls_back_with_one_warning(compiler, reason, tmp_path):
    process = run_python(CALL_SCRIPT, CXX=compiler, ALIASFREE_CACHE=str(tmp_path))
    (line,) = process.stderr.splitlines()
    assert process.stdout == "portable\n" and "portable path" in line and reason in line


def test_cache_key_includes_source_and_processor(tmp_path, monkeypatch):
    monkeypatch.setenv("ALIASFREE_CACHE", str(tmp_path))
    monkeypatch.setattr(cxx, "_build_library", lambda files, directory: b"")
    paths = [cxx.get_library_path(["lane_cpu.cpp"]), cxx.get_library_path(["lane_cpu.cpp"])]
    monkeypatch.setattr(cxx, "read_source", lambda name: b"edited")
    paths.append(cxx.get_library_path(["lane_cpu.cpp"]))
    monkeypatch.setattr(cxx, "_list_predefined_macros", lambda command: ["#define __OTHER_PROCESSOR__ 1"])
    paths.append(cxx.get_library_path(["lane_cpu.cpp"]))
    assert paths[0] == paths[1] and len(set(paths)) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer")
def test_address_sanitizer_reports_no_errors():
    errors = run_with_sanitizer(SANITIZER_SCRIPT)
    assert len(errors) == 6 and max(errors) < 1e-3


@pytest.mark.skipif(sys.platform != "linux", reason="needs MAP_NORESERVE")
def test_offsets_above_int32_range():
    """The input has 2^31 + 2^25 elements, in pages that are never touched; the op crops all but its last corner."""
    side, channels, corner = 1 << 13, 33, 24
    no_reserve = 0x4000
    memory = mmap.mmap(-1, side * side * channels * 4, mmap.MAP_PRIVATE | no_reserve)
    x = torch.frombuffer(memory, dtype=torch.float32).view(1, side, side, channels).permute(0, 3, 1, 2)
    window = x[..., -corner:, -corner:].normal_()
    assert window.storage_offset() > 2**31
    f, ones = torch.rand(12), torch.ones(1, channels)
    operands, crop = Operands(f, f, ones, torch.zeros(channels), ones), 9 - 2 * (side - corner)
    spec = Spec(2, 2, (crop, 8, crop, 8), 1.4, 0.2, None, False)
    y, _ = lane_cpu.CpuKernel(LANE_VARIANTS["T up 2"]).forward(x, operands, spec, record=False)
    assert compute_error(y, reference.compute_forward(window, *operands, spec._replace(padding=(9, 8, 9, 8)))) < 1e-5
