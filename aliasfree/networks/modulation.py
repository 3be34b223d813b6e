"""Modulated convolutions (Karras et al. 2020, Section 2.2), as ordinary ones between two scales.

Modulating the weights by a style equals scaling the input by it, and demodulating equals scaling the output. The scales
of all layers are computed together, on tensors that are stacked with zero padding, so the number of launches does not
grow with the number of layers.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from aliasfree.networks.mapping import Dense
from torch_utils.constants import get_constant
from torch_utils.frozen import get_cached_transform
from torch_utils.hooks import has_forward_hooks
from torch_utils.ops.weights import WeightFormat, pack_weights


class Modulated(Protocol):
    @property
    def affine(self) -> Dense: ...

    @property
    def weight(self) -> Tensor: ...


class Modulation(NamedTuple):
    """A layer computes `conv2d(x * direction, weight) * scale`. All three have the padded channel counts.

    The direction is the style at a mean square of 1, and demodulated weights have unit length, so that float16 cannot
    overflow. The direction is never zero: gradients and magnitudes are computed by dividing by it.
    """

    direction: Tensor  # [batch, inputs]
    weight: Tensor
    scale: Tensor  # [batch, outputs]
    dtype: torch.dtype


def compute_modulations(
    layers: Sequence[Modulated], formats: tuple[WeightFormat, ...], ws: Tensor, gains: Tensor | None = None
) -> list[Modulation]:
    """`ws` is `[batch, layers, w_dim]`. A format without a gain is demodulated. `gains` multiply the scales."""
    packed = get_cached_transform(pack_weights, tuple(layer.weight for layer in layers), formats)
    weights, energies = packed[: len(layers)], packed[len(layers) :]  # No energies if no layer is demodulated.
    outputs, inputs = (
        max(weight_format.outputs for weight_format in formats),
        max(weight_format.inputs for weight_format in formats),
    )
    shapes = tuple(tuple(layer.weight.shape) for layer in layers)
    constants = get_constant(_build_layer_constants, ws.device, shapes, formats)
    inverse_counts, min_magnitudes, demodulated, epsilons = constants.split([1, 1, 1, outputs], dim=1)

    # These are [layers, channels, batch].
    styles = _compute_styles([layer.affine for layer in layers], ws, inputs)
    norms = ((styles * styles).sum(1, keepdim=True) * inverse_counts + 1e-20).sqrt()
    directions = styles / norms
    directions = directions + torch.where(directions < 0, -min_magnitudes, min_magnitudes)
    if energies:
        demodulations = torch.baddbmm(epsilons, energies[0], directions * directions).rsqrt()
        scales = torch.where(demodulated > 0, demodulations, norms)
    else:
        scales = norms.expand(-1, outputs, -1)
    scales = scales if gains is None else scales * gains[:, None, None]

    directions_by_layer = _unstack(directions, tuple(weight_format.inputs for weight_format in formats))
    scales_by_layer = _unstack(scales, tuple(weight_format.outputs for weight_format in formats))
    return list(
        map(
            Modulation,
            directions_by_layer,
            weights,
            scales_by_layer,
            (weight_format.dtype for weight_format in formats),
        )
    )


def _compute_styles(affines: Sequence[Dense], ws: Tensor, channels: int) -> Tensor:
    if any(map(has_forward_hooks, affines)):  # A hook may edit a style.
        return _stack_padded(tuple(affine(w).T for affine, w in zip(affines, ws.unbind(1), strict=True)), channels)
    matrices = get_cached_transform(_stack_padded, tuple(affine.weight for affine in affines), channels)
    offsets = get_cached_transform(_stack_padded, tuple(affine.bias for affine in affines), channels)
    return torch.baddbmm(offsets[..., None], matrices, ws.permute(1, 2, 0), alpha=affines[0].weight_gain)


def _stack_padded(tensors: tuple[Tensor, ...], row_count: int) -> Tensor:
    zeros = get_constant(torch.zeros, tensors[0].device, (row_count, *tensors[0].shape[1:]))
    parts = [part for tensor in tensors for part in (tensor, zeros[len(tensor) :]) if len(part)]
    return torch.cat(parts).unflatten(0, (len(tensors), row_count))


def _unstack(stacked: Tensor, counts: tuple[int, ...]) -> Sequence[Tensor]:
    """For each layer, a `[batch, count]` column slice of one matrix."""
    indices = get_constant(_build_channel_indices, stacked.device, counts, stacked.shape[1])
    return stacked.flatten(0, 1).T.index_select(1, indices).split(list(counts), dim=1)


def _build_channel_indices(counts: tuple[int, ...], stride: int) -> Tensor:
    return torch.cat([torch.arange(count) + index * stride for index, count in enumerate(counts)])


def _build_layer_constants(shapes: tuple[tuple[int, ...], ...], formats: tuple[WeightFormat, ...]) -> Tensor:
    """A column for each layer: 1 / inputs, the direction's minimum magnitude, whether it is demodulated, and epsilons.

    The minimum magnitude is far below rounding error. A padding channel's epsilon is 1, so that its scale is 1.
    """
    rows, max_outputs = [], max(weight_format.outputs for weight_format in formats)
    for (outputs, inputs, height, width), weight_format in zip(shapes, formats, strict=True):
        epsilons = [1e-8 / (inputs * height * width)] * outputs + [1.0] * (max_outputs - outputs)
        rows.append(
            [1 / inputs, torch.finfo(weight_format.dtype).eps / 64, float(weight_format.gain is None), *epsilons]
        )
    return torch.tensor(rows, dtype=torch.float32)[..., None]
