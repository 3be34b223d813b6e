"""The streaming jobs of `pack_weights` and its gradient, with their reference implementations."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_utils.ops.runtime.arguments import DTYPES, get_address
from torch_utils.ops.runtime.streaming import MAX_ELEMENTS, Kernel, Sampler, Variant

MAX_LAYERS = 66  # Their descriptions fit the 4 kB of a launch's arguments.
_LAYER = struct.Struct("3P3if6H4x")  # struct Layer of weights.h


class WeightFormat(NamedTuple):
    """How a convolution uses its weights."""

    dtype: torch.dtype
    outputs: int  # Channels, with zero padding.
    inputs: int
    gain: float | None  # None scales each output channel's weights to unit length, by a factor that has no gradient.


class Pack(NamedTuple):
    """The results of `pack_weights`, followed by the `[layers, outputs]` gains if a format has none."""

    weights: Sequence[Tensor]
    formats: Sequence[WeightFormat]

    @property
    def normalizes(self) -> bool:
        return any(spec.gain is None for spec in self.formats)

    @property
    def energy_shape(self) -> tuple[int, int, int]:
        return (
            len(self.formats),
            max(spec.outputs for spec in self.formats),
            max(spec.inputs for spec in self.formats),
        )

    def compute_portable(self) -> tuple[Tensor, ...]:
        _, max_outputs, max_inputs = self.energy_shape
        packed, energies, all_gains = [], [], []
        for weight, spec in zip(self.weights, self.formats, strict=True):
            gain: Tensor | float | None = spec.gain
            if self.normalizes:
                energy = weight.square().sum((2, 3))
                gains = _compute_row_gains(energy.detach())[:, None]
                energies.append(_pad_channels(energy * (spec.gain or gains) ** 2, max_outputs, max_inputs))
                all_gains.append(F.pad(gains[:, 0], (0, max_outputs - len(gains)), value=_ZERO_ROW_GAIN))
                gain = spec.gain or gains[..., None, None]
            assert gain is not None
            packed.append(_pad_channels(weight * gain, spec.outputs, spec.inputs))
        return (*packed, torch.stack(energies), torch.stack(all_gains)) if self.normalizes else tuple(packed)

    def get_variant(self, backward: bool = False) -> Variant | None:
        reduced_dtypes = {spec.dtype for spec in self.formats} - {torch.float32}
        layers, outputs, inputs = self.energy_shape
        supported = (
            len(reduced_dtypes) <= 1
            and reduced_dtypes <= DTYPES.keys()
            and all(weight.dtype == torch.float32 for weight in self.weights)
            and layers <= MAX_LAYERS
            and layers * outputs * inputs < MAX_ELEMENTS
        )
        return build_variant(next(iter(reduced_dtypes), torch.float32), backward) if supported else None

    def launch(self, kernel: Kernel) -> tuple[Tensor, ...]:
        packed = [
            weight.new_empty(spec.outputs, *weight.shape[2:], spec.inputs, dtype=spec.dtype).permute(0, 3, 1, 2)
            for weight, spec in zip(self.weights, self.formats, strict=True)
        ]
        no_tensors = [None] * len(packed)
        if not self.normalizes:
            self.launch_layers(kernel, packed, no_tensors, None, None)
            return tuple(packed)
        energy = self.weights[0].new_empty(self.energy_shape)
        unscaled = Pack(self.weights, [spec._replace(gain=None) for spec in self.formats])
        unscaled.launch_layers(kernel, no_tensors, no_tensors, None, energy)
        row_gains = _compute_row_gains(energy)
        self.launch_layers(kernel, packed, no_tensors, row_gains, energy)
        return *packed, energy, row_gains

    def launch_layers(
        self,
        kernel: Kernel,
        packed: Sequence[Tensor | None],
        d_weights: Sequence[Tensor | None],
        row_gains: Tensor | None,
        energy: Tensor | None,
    ) -> None:
        weights = [weight.contiguous() for weight in self.weights]
        args = struct.pack("2P", get_address(row_gains), get_address(energy))
        for weight, spec, target, d_weight in zip(weights, self.formats, packed, d_weights, strict=True):
            args += _LAYER.pack(
                *map(get_address, (weight, target, d_weight)),
                *((0, 0, 0) if target is None else target.flatten(2).stride()),
                *(spec.gain or 0, *weight.shape[:2], spec.outputs, spec.inputs, weight[0, 0].numel()),
                target is not None and target.dtype != torch.float32,
            )
        layers, outputs, inputs = self.energy_shape
        kernel((layers, outputs, 1, inputs), args + bytes((MAX_LAYERS - layers) * _LAYER.size))

    @staticmethod
    def draw_example(variant: Variant, draw: Sampler) -> "Pack":
        formats = [WeightFormat(torch.float32, 9, 8, None), WeightFormat(variant.dtype, 9, 5, None)]
        return Pack([draw(9, 7, 3, 3), draw(9, 5, 1, 1), draw(9, 4, 3, 3)], [*formats, formats[1]._replace(gain=0.3)])


class PackGradient(NamedTuple):
    """The gradients of `pack`'s weights. None among `d_packed` stands for zeros."""

    pack: Pack
    d_packed: Sequence[Tensor | None]
    d_energy: Tensor | None
    row_gains: Tensor | None

    def compute_portable(self) -> tuple[Tensor, ...]:
        d_weights = []
        for index, (weight, spec, gradient) in enumerate(zip(*self.pack, self.d_packed, strict=True)):
            outputs, inputs = weight.shape[:2]
            gain = spec.gain or self.row_gains[index, :outputs, None, None, None]  # type: ignore[index]
            total = torch.zeros_like(weight) if gradient is None else gradient[:outputs, :inputs].to(weight.dtype)
            if self.d_energy is not None:
                total = total + 2 * gain * weight * self.d_energy[index, :outputs, :inputs, None, None]
            d_weights.append(total * gain)
        return tuple(d_weights)

    def get_variant(self) -> Variant | None:
        return self.pack.get_variant(backward=True)

    def launch(self, kernel: Kernel) -> tuple[Tensor, ...]:
        d_weights = [weight.new_empty(weight.shape) for weight in self.pack.weights]
        d_packed = [None if tensor is None else tensor.flatten(2)[..., None] for tensor in self.d_packed]
        d_energy = None if self.d_energy is None else self.d_energy.contiguous()
        self.pack.launch_layers(kernel, d_packed, d_weights, self.row_gains, d_energy)
        return tuple(d_weights)

    @staticmethod
    def draw_example(variant: Variant, draw: Sampler) -> "PackGradient":
        pack = Pack.draw_example(variant, draw)
        d_packed = [draw(9, 3, 3, 8).permute(0, 3, 1, 2), None, draw(9, 5, 3, 3, image=True)]
        return PackGradient(pack, d_packed, draw(*pack.energy_shape), draw(*pack.energy_shape[:2]))


def build_variant(dtype: torch.dtype, backward: bool) -> Variant:
    constants = ("BACKWARD", int(backward)), ("MAX_LAYERS", MAX_LAYERS)
    return Variant(PackGradient if backward else Pack, "weights", dtype, 1, constants)


_ZERO_ROW_GAIN = 1e10


def _compute_row_gains(energy: Tensor) -> Tensor:
    return (energy.sum(-1) + _ZERO_ROW_GAIN**-2).rsqrt()


def _pad_channels(tensor: Tensor, outputs: int, inputs: int) -> Tensor:
    padding = (0, 0) * (tensor.ndim - 2) + (0, inputs - tensor.shape[1], 0, outputs - len(tensor))
    return F.pad(tensor, padding) if any(padding) else tensor
