"""Build kernels for a GPU with NVRTC, which comes with PyTorch, and launch them through the driver API."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

# isort: split
from cuda.bindings import driver, nvrtc  # After torch, so that these find the NVRTC that it has loaded.

from torch_utils.ops.runtime.cache import get_cached_build, read_source
from torch_utils.ops.runtime.errors import KernelError


def compile_cubin(sources: Sequence[str], options: Sequence[str], architecture: str) -> tuple[bytes, str]:
    """Return machine code for `sources[0]`, and the compiler's log. Not PTX, which drivers older than NVRTC reject."""
    main, *headers = *sources, "scalar.h"
    names, texts = [name.encode() for name in headers], list(map(read_source, headers))
    flags = [option.encode() for option in (f"--gpu-architecture={architecture}", "--std=c++17", *options)]
    program = _check_status(nvrtc.nvrtcCreateProgram(read_source(main), main.encode(), len(headers), texts, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = bytearray(_check_status(nvrtc.nvrtcGetProgramLogSize(program)))
        _check_status(nvrtc.nvrtcGetProgramLog(program, log))
        if status:
            raise KernelError(f"NVRTC failed: {' '.join(log[:-1].decode().split())}")
        cubin = bytearray(_check_status(nvrtc.nvrtcGetCUBINSize(program)))
        _check_status(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin), log[:-1].decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def get_cache_key(sources: Sequence[str], options: Sequence[str], architecture: str) -> object:
    """Every input of `compile_cubin`."""
    return [read_source(name) for name in (*sources, "scalar.h")], options, architecture, nvrtc.nvrtcVersion()


class Function:
    """A kernel that takes one struct, loaded on one GPU, for blocks of `threads`."""

    def __init__(self, sources: Sequence[str], options: Sequence[str], entry: str, threads: int, index: int) -> None:
        self._index, self._threads = index, threads
        _check_status(driver.cuInit(0))
        device, attributes = _check_status(driver.cuDeviceGet(index)), driver.CUdevice_attribute
        major, minor, processors = (
            _check_status(driver.cuDeviceGetAttribute(getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), device))
            for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
        )
        architecture = f"sm_{major}{minor}"
        cache_key = get_cache_key(sources, options, architecture)
        cubin = get_cached_build(
            cache_key, ".cubin", lambda _: compile_cubin(sources, options, architecture)[0]
        ).read_bytes()
        self._context = _check_status(driver.cuDevicePrimaryCtxRetain(device))
        with self._push_context():
            self._function = _check_status(
                driver.cuModuleGetFunction(_check_status(driver.cuModuleLoadData(cubin)), entry.encode())
            )
            block_count = _check_status(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(self._function, threads, 0))
        self.resident_blocks = processors * block_count

    def launch(self, args: bytes, blocks: int) -> None:
        """Launches `blocks` thread blocks on PyTorch's current stream."""
        parameters = (ctypes.c_char_p * 1)(args)
        shape = (blocks, 1, 1, self._threads, 1, 1)
        stream = driver.CUstream(torch.cuda.current_stream(self._index).cuda_stream)
        with self._push_context():
            _check_status(driver.cuLaunchKernel(self._function, *shape, 0, stream, ctypes.addressof(parameters), 0))

    @contextmanager
    def _push_context(self) -> Iterator[None]:
        """Autograd's threads may have no context, and the caller's may be another device's."""
        _check_status(driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            _check_status(driver.cuCtxPopCurrent())


def _check_status(result: tuple[Any, ...]) -> Any:
    """The value of a call into the bindings, which return their status first."""
    status, *values = result
    if status:
        raise KernelError(f"CUDA reported {status.name}")
    return values[0] if values else None
