"""Evaluates StyleGAN3 on a canvas of any size, for one latent or for a panorama of several.

The Fourier features are defined on the whole plane, and every layer is a convolution. So each feature map only has to
grow by the same distance on each side, and the ordinary image is the middle of the canvas.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aliasfree.networks.fourier import FourierInput
from aliasfree.networks.layers import ModulatedLayer, Step, compute_steps, modulate_input
from aliasfree.networks.schedule import Crop, LayerSpec, Signal, Window
from aliasfree.networks.sizes import Size
from aliasfree.networks.stylegan3 import AliasFreeSynthesis
from aliasfree.networks.synthesis import has_hooks
from aliasfree.networks.tensors import pad_channels
from aliasfree.networks.tiling import MAX_TILE_VALUES, CroppedStep, Tile, create_cropper, iterate_tiles
from dnnlib.errors import UserError

TRANSITION_WIDTH = 0.5  # Of a panorama's blend from one cell to the next, in cells.
PANORAMA_MARGIN = 2  # Cells that the filters reach beyond each end of the canvas.


class Panorama(NamedTuple):
    """For each image of a batch, a row or a column of cells that each have their own latent."""

    ws: Tensor  # [batch, cells, num_ws, w_dim], with at least two cells.
    offsets: Tensor  # [batch]: the center of the first cell, in pixels from the center of the canvas.
    spacing: float  # From one cell's center to the next, in pixels.
    axis: int  # 0 if the cells run down, and 1 if they run across.


def get_panorama_axis(canvas: Size) -> int:
    return int(canvas[1] >= canvas[0])


def iterate_canvas_tiles(
    synthesis: AliasFreeSynthesis, latents: Tensor | Panorama, canvas: Size, transform: Tensor | None
) -> Iterator[Tile]:
    """Yield float32 tiles, each with its window of the canvas. Gradients must be disabled."""
    if has_hooks(synthesis):
        raise UserError("A `canvas` is computed in tiles, which a hook on the network would not see. Remove the hook.")
    layers, specs = synthesis.layers, _widen_specs([layer.spec for layer in synthesis.layers], canvas)
    steps: Sequence[CroppedStep]
    if isinstance(latents, Panorama):
        resolution = specs[-1].output.rate
        steps = [_PanoramaStep(layer, spec, latents, resolution) for layer, spec in zip(layers, specs, strict=True)]
        get_input = partial(_compute_panorama_input, synthesis.input, specs, latents, transform)
    else:
        steps = compute_steps(layers, latents[:, 1:], force_fp32=False, update_emas=False)
        get_input = partial(_compute_input, synthesis.input, specs[0].input, latents[:, 0], transform, steps[0])
    top, left = ((total - side) // 2 for total, side in zip(specs[-1].output.size, canvas, strict=True))
    window = range(top // 2 * 2, top + canvas[0]), range(left // 2 * 2, left + canvas[1])
    max_values = MAX_TILE_VALUES["cpu" if layers[0].weight.is_cpu else "gpu"]
    for (rows, columns), x in iterate_tiles(get_input, steps, specs, window, max_values):
        part = range(max(rows.start, top), rows.stop), range(max(columns.start, left), columns.stop)
        tile = create_cropper(x, (rows, columns))(part) * synthesis.output_scale
        yield (range(part[0].start - top, rows.stop - top), range(part[1].start - left, columns.stop - left)), tile


def _widen_specs(specs: list[LayerSpec], canvas: Size) -> list[LayerSpec]:
    """The layers on a field that contains `canvas`. Each side grows by whole samples of the lowest rate."""
    image, first_rate = specs[-1].output, min(spec.input.rate for spec in specs)
    samples = (max(side - own, 0) / 2 * first_rate / image.rate for side, own in zip(canvas, image.size, strict=True))
    rows, columns = (math.ceil(count) / first_rate for count in samples)
    return [spec.widen(rows, columns) for spec in specs]


def _list_positions(signal: Signal, axis: int, indices: range, device: torch.device) -> Tensor:
    """Of a feature map's samples, from its center and in units of the nominal image."""
    return (torch.arange(indices.start, indices.stop, device=device) - (signal.size[axis] - 1) / 2) / signal.rate


def _list_points(signal: Signal, window: Window, device: torch.device) -> Tensor:
    """`[rows, columns, 3]`: the (x, y, 1) of each sample."""
    y, x = torch.meshgrid(*(_list_positions(signal, axis, window[axis], device) for axis in (0, 1)), indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)], dim=2)


def _compute_input(
    module: FourierInput, signal: Signal, w: Tensor, transform: Tensor | None, step: Step, window: Window
) -> Tensor:
    points = _list_points(signal, window, w.device)
    waves = module.compute_waves(w, transform, points.flatten(0, 1).expand(len(w), -1, -1))
    return modulate_input(module.mix_waves(waves.unflatten(1, points.shape[:2])), step)


def _find_cells(panorama: Panorama, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """`[batch, positions]`: the first of the two cells around each position, and the weight of the second."""
    coordinates = (pixels - panorama.offsets[:, None]) / panorama.spacing
    cells = coordinates.floor().clamp(0, panorama.ws.shape[1] - 2)
    ramp = ((coordinates - cells - 0.5) / TRANSITION_WIDTH + 0.5).clamp(0, 1)
    return cells.long(), ramp * ramp * (3 - 2 * ramp)


def _sum_cells(panorama: Panorama, style: int, cells: Tensor, weights: Tensor | None = None) -> Tensor:
    """`[batch * positions, w_dim]`: the weighted sum of the w of `[batch, positions, count]` cells."""
    ws = panorama.ws[:, :, style]
    rows = cells + ws.shape[1] * torch.arange(len(ws), device=ws.device)[:, None, None]
    weights = None if weights is None else weights.flatten(0, 1)
    return F.embedding_bag(rows.flatten(0, 1), ws.flatten(0, 1), mode="sum", per_sample_weights=weights)


def _compute_panorama_input(
    module: FourierInput, specs: list[LayerSpec], panorama: Panorama, transform: Tensor | None, window: Window
) -> Tensor:
    """A cell has its own latent's features, centered on it. Between two cells, they are mixed at constant power."""
    signal, resolution, axis, device = specs[0].input, specs[-1].output.rate, panorama.axis, panorama.ws.device
    first_cells, weights = _find_cells(panorama, _list_positions(signal, axis, window[axis], device) * resolution)
    lines = _list_points(signal, window, device).movedim(axis, 0)  # Each is a sample of the batch for `module`.
    if transform is not None and transform.ndim == 3:
        transform = transform.repeat_interleave(len(lines), dim=0)

    def compute_waves(cells: Tensor, weights: Tensor) -> Tensor:
        points = lines.repeat(len(cells), 1, 1, 1)
        points[..., 1 - axis] -= (panorama.offsets[:, None] + cells * panorama.spacing)[..., None] / resolution
        waves = module.compute_waves(_sum_cells(panorama, 0, cells[..., None]), transform, points.flatten(0, 1))
        return waves.unflatten(0, cells.shape) * (weights * math.pi / 2).sin()[..., None, None]

    waves = compute_waves(first_cells, 1 - weights) + compute_waves(first_cells + 1, weights)
    return module.mix_waves(waves.movedim(1, 1 + axis).contiguous())


class _PanoramaStep(NamedTuple):
    """A layer whose w varies along one axis. Modulation scales its input and its output, so it can vary too."""

    layer: ModulatedLayer
    spec: LayerSpec
    panorama: Panorama
    resolution: int

    def run(self, x: Tensor, crop: Crop) -> Tensor:
        panorama, axis, border = self.panorama, self.panorama.axis, self.spec.kernel // 2
        indices = range(crop.input[axis].start - border, crop.input[axis].stop + border)  # Of the convolution's output.
        cells, weights = _find_cells(
            panorama, _list_positions(self.spec.input, axis, indices, x.device) * self.resolution
        )
        pairs, weights = torch.stack([cells, cells + 1], dim=2), torch.stack([1 - weights, weights], dim=2)
        ws = _sum_cells(panorama, self.spec.index + 1, pairs, weights)[:, None]
        modulation = compute_steps([self.layer], ws, force_fp32=False, update_emas=False)[0].modulation
        directions, scales = (
            values.unflatten(0, cells.shape).to(modulation.dtype).unsqueeze(2 - axis).permute(0, 3, 1, 2)
            for values in (modulation.direction, modulation.scale)
        )
        x = pad_channels(x, directions.shape[1]) * directions.narrow(2 + axis, border, len(crop.input[axis]))
        x = self.layer.convolve(x, modulation).mul_(scales)
        return self.layer.apply_activation(x, torch.ones_like(modulation.scale[: len(x)]), None, crop)
