"""3x3 convolutions of channels-last float32 on a CPU, by Winograd's F(4x4, 3x3) (Lavin and Gray 2016).

Each 6x6 tile of the input becomes a "spectrum" of 36 values, on which the convolution is 36 matrix products over the
channels: a quarter of the multiplications. PyTorch's CPU convolutions have no such algorithm.
"""

import math
import struct
from ctypes import c_int64, c_void_p
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from torch_utils.frozen import get_cached_transform
from torch_utils.ops.runtime.cxx import load_library
from torch_utils.ops.runtime.loading import KernelFactory
from torch_utils.ops.runtime.self_check import CheckResult, compute_max_error, draw_normal

CHUNK_VALUES, MIN_CHUNK = 1 << 19, 256  # A chunk fits the cache, and has enough tiles to reuse the weights.
MAX_NARROW, PLANE = 64, 16 * 64 + 16  # As in winograd.cpp.
TOLERANCE = 1e-4  # Relative L2 error of the self-check. The transforms amplify float32 rounding.

_G = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], dtype=torch.float64) / 24
_WEIGHT_TRANSFORM = torch.kron(_G, _G).float()


class _Tiles(NamedTuple):
    """The 4x4 tiles of an output, of which each image has `rows` by `columns`."""

    total: int
    rows: int
    columns: int

    @classmethod
    def from_output(cls, output: Tensor) -> "_Tiles":
        rows, columns = (math.ceil(side / 4) for side in output.shape[2:])
        return cls(len(output) * rows * columns, rows, columns)

    def list_chunks(self, channels: int) -> list[range]:
        limit = max(CHUNK_VALUES // 36 // channels, MIN_CHUNK)
        step = math.ceil(self.total / math.ceil(self.total / limit)) | 1  # Odd, or the planes would share cache sets.
        return [range(first, min(first + step, self.total)) for first in range(0, self.total, step)]

    def pack_tiling(self, image: Tensor, padding: int = 0) -> bytes:
        """Returns struct Tiling of winograd.cpp."""
        assert image.is_contiguous(memory_format=torch.channels_last)
        return struct.pack("P6q", image.data_ptr(), *image.shape[2:], image.shape[1], self.rows, self.columns, padding)


class WinogradKernel:
    """The library of winograd.cpp. It has no compile-time variants."""

    def __init__(self) -> None:
        self._library = load_library(["winograd.cpp"])

    def convolve(self, x: Tensor, weight: Tensor, padding: int) -> Tensor:
        outputs, inputs = weight.shape[:2]
        shape = (len(x), outputs, *(side + 2 * padding - 2 for side in x.shape[2:]))
        y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
        weights, tiles = get_cached_transform(_transform_weights, weight), _Tiles.from_output(y)
        if _is_narrow(inputs, outputs):
            self._convolve_narrow(tiles, x, y, weights.contiguous(), padding, gradient=False)
            return y
        for chunk in tiles.list_chunks(max(inputs, outputs)):
            spectra = _transform_tiles(self._library.transform_input, tiles, chunk, x, padding) @ weights
            _transform_tiles(self._library.inverse_transform_output, tiles, chunk, y, spectra=spectra)
        return y

    def compute_weight_gradient(self, x: Tensor, dy: Tensor, padding: int) -> Tensor:
        tiles, inputs, outputs = _Tiles.from_output(dy), x.shape[1], dy.shape[1]
        if _is_narrow(inputs, outputs):
            partial_sums = x.new_zeros(torch.get_num_threads(), 36, inputs, outputs)
            self._convolve_narrow(tiles, x, dy, partial_sums, padding, gradient=True)
            total = partial_sums.sum(0).mT
        else:
            total = x.new_zeros(36, outputs, inputs)
            for chunk in tiles.list_chunks(max(inputs, outputs)):
                spectra = _transform_tiles(self._library.transform_input, tiles, chunk, x, padding)
                total.baddbmm_(_transform_tiles(self._library.transform_gradient, tiles, chunk, dy).mT, spectra)
        return (total.flatten(1).T @ _WEIGHT_TRANSFORM).view(outputs, inputs, 3, 3)

    def _convolve_narrow(
        self, tiles: _Tiles, x: Tensor, y: Tensor, weights: Tensor, padding: int, gradient: bool
    ) -> None:
        thread_count, tilings = torch.get_num_threads(), (tiles.pack_tiling(x, padding), tiles.pack_tiling(y))
        scratch = x.new_zeros(thread_count, 2, 36, PLANE)
        pointers = _get_pointer(weights), _get_pointer(scratch)
        self._library.convolve_narrow(*tilings, *pointers, c_int64(tiles.total), gradient, thread_count)


def check_kernel(kernel: WinogradKernel, _: None, device: torch.device) -> list[CheckResult]:
    """Compares the narrow and the chunked path with direct convolutions in float64."""
    draw_values, results = partial(draw_normal, torch.Generator().manual_seed(0), torch.float32), []
    for inputs, outputs in (16, 32), (17, 21):
        x, dy = (draw_values(2, 13, 11, channels).permute(0, 3, 1, 2) for channels in (inputs, outputs))
        weight = draw_values(outputs, inputs, 3, 3)
        actual = kernel.convolve(x, weight, 1), kernel.compute_weight_gradient(x, dy, 1)
        x, dy, weight = x.double(), dy.double(), weight.double()
        expected = F.conv2d(x, weight, padding=1), conv2d_weight(x, weight.shape, dy, padding=1)
        label = f"a convolution from {inputs} to {outputs} channels"
        results.append(CheckResult(label, compute_max_error(actual, expected), TOLERANCE))
    return results


WINOGRAD_KERNELS = KernelFactory[None, WinogradKernel]("Winograd", lambda *_: WinogradKernel(), check_kernel)


def _transform_tiles(
    function: Any, tiles: _Tiles, chunk: range, image: Tensor, padding: int = 0, spectra: Tensor | None = None
) -> Tensor:
    """Calls one of the library's transforms on the tiles of `chunk`. Allocates `spectra` if it is None."""
    spectra = image.new_empty(36, len(chunk), image.shape[1]) if spectra is None else spectra
    counts = c_int64(chunk.start), c_int64(len(chunk)), torch.get_num_threads()
    function(tiles.pack_tiling(image, padding), _get_pointer(spectra), *counts)
    return spectra


def _get_pointer(tensor: Tensor) -> c_void_p:
    assert tensor.is_contiguous()
    return c_void_p(tensor.data_ptr())


def _is_narrow(*channels: int) -> bool:
    return all(count <= MAX_NARROW and count % 16 == 0 for count in channels)


def _transform_weights(weight: Tensor) -> Tensor:
    """The spectra of `weight`, as `[36, inputs, outputs]`."""
    return (_WEIGHT_TRANSFORM @ weight.reshape(-1, 9).T).view(36, *weight.shape[:2]).mT
