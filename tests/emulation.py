"""Runs the tensor-core kernel on a CPU, through warp_emulator.cpp."""

import ctypes
import platform
import subprocess
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from torch_utils.ops.filtered_lrelu import selection, tensor_core
from torch_utils.ops.runtime.cache import get_cached_build, read_source
from torch_utils.ops.runtime.loading import get_kernel

EMULATOR = Path(__file__).with_name("warp_emulator.cpp")
FLAGS = ["-O1", "-std=c++20", *["-mf16c"] * (platform.machine() == "x86_64"), "-shared", "-fPIC", "-w"]


def load_emulated_functions(sources, builds, threads, device):
    """With 3 resident blocks, even a small image has several segments."""
    return [SimpleNamespace(launch=build_emulator(tuple(options)), resident_blocks=3) for options, _ in builds]


@cache
def build_emulator(options):
    def compile_library(directory):
        include = f"-I{Path(tensor_core.__file__).parent}"
        subprocess.run(["g++", *FLAGS, *options, include, EMULATOR, "-o", directory / "kernel.so"], check=True)
        return (directory / "kernel.so").read_bytes()

    cache_key = EMULATOR.read_bytes(), read_source("tensor_core.cu"), FLAGS, options
    return ctypes.CDLL(get_cached_build(cache_key, ".so", compile_library)).launch_emulated


def get_unchecked_kernel(factory, variant, device):
    """Skips the tensor-core kernel's self-check, which is slow under the emulator, and keeps it out of the cache."""
    is_tensor_core = factory is selection.TENSOR_CORE_KERNELS
    return factory.build_kernel(variant, device) if is_tensor_core else get_kernel(factory, variant, device)


def use_emulated_tensor_cores(monkeypatch):
    """Makes `filtered_lrelu` select the tensor-core kernel on a CPU, as it does on a GPU."""
    monkeypatch.setattr(tensor_core, "load_functions", load_emulated_functions)
    monkeypatch.setattr(selection, "has_tensor_cores", lambda device: True)
    monkeypatch.setattr(selection, "get_kernel", get_unchecked_kernel)
