"""Build a shared library for this processor with the system's C++ compiler."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import ninja

from torch_utils.ops.runtime.cache import get_cached_build, read_source
from torch_utils.ops.runtime.errors import KernelError

MIN_CHANNELS = 16  # The widest vector.

_TARGET = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
# On both platforms the library uses the OpenMP runtime that PyTorch has loaded.
_OPENMP = ["-Xpreprocessor", "-fopenmp", "-Wl,-undefined,dynamic_lookup"] if sys.platform == "darwin" else ["-fopenmp"]
FLAGS = ["-std=c++17", "-O2", "-fPIC", "-ffp-contract=fast", _TARGET, *_OPENMP]


def load_library(sources: Sequence[str], builds: Sequence[Sequence[str]] = ((),)) -> ctypes.CDLL:
    return ctypes.CDLL(get_library_path(sources, builds))


def get_library_path(sources: Sequence[str], builds: Sequence[Sequence[str]] = ((),)) -> str:
    """Unless the cache has it, link one compilation of `sources[0]` for each list of defines in `builds`."""
    command = (*_find_compiler(), *FLAGS)
    files = {name: read_source(name) for name in (*sources, "vector.h")}
    files["build.ninja"] = _format_ninja_file(command, sources[0], builds).encode()
    return str(get_cached_build((files, _list_predefined_macros(command)), ".so", partial(_build_library, files)))


def _find_compiler() -> list[str]:
    for name in [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]:
        program, *options = shlex.split(name)
        if path := shutil.which(program):
            return [str(Path(path).absolute()), *options]
    raise KernelError("no C++ compiler was found; install g++ or set `CXX`")


@cache
def _list_predefined_macros(command: tuple[str, ...]) -> list[str]:
    """The macros identify the compiler's version and every instruction set that it may use on this processor."""
    return sorted(_run_command([*command, "-E", "-dM", "-x", "c++", os.devnull]).splitlines())


def _format_ninja_file(command: Sequence[str], main: str, builds: Sequence[Sequence[str]]) -> str:
    lines = [f"cxx = {shlex.join(command).replace('$', '$$')}", "rule cxx", "  command = $cxx $flags $in -o $out"]
    for index, defines in enumerate(builds):
        lines += [f"build {index}.o: cxx {main}", f"  flags = -c {' '.join(defines)}"]
    lines += [f"build kernel.so: cxx {' '.join(f'{index}.o' for index in range(len(builds)))}", "  flags = -shared", ""]
    return "\n".join(lines)


def _build_library(files: dict[str, bytes], directory: Path) -> bytes:
    for name, data in files.items():
        (directory / name).write_bytes(data)
    _run_command([str(Path(ninja.BIN_DIR, "ninja")), "-C", str(directory)])
    return (directory / "kernel.so").read_bytes()


def _run_command(command: list[str]) -> str:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if result.returncode:
        reason = next((line for line in result.stdout.splitlines() if "error" in line), f"status {result.returncode}")
        raise KernelError(f"the C++ compiler failed: {reason}")
    return result.stdout
