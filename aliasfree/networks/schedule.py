"""A generator's geometry as a table: the flexible layer specification of Karras et al. 2021, Section 3.2."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from aliasfree.networks.config import AliasFreeSettings, NetworkConfig
from aliasfree.networks.sizes import Size, get_nominal_resolution
from torch_utils.ops.filters import design_jinc_filter, design_sinc_filter

FIRST_RATE = 4  # Of StyleGAN2's first block.


@dataclass(frozen=True)
class Signal:
    """A feature map. Frequencies are in cycles, and `rate` in samples, per unit of the canvas."""

    channels: int
    size: Size
    rate: int
    cutoff: float
    half_width: float  # Of the filter's transition band.


Window = tuple[range, range]  # Rows and columns of a feature map.


class Crop(NamedTuple):
    input: Window
    output: Window
    padding: tuple[int, int, int, int]


@dataclass(frozen=True)
class LayerSpec:
    index: int
    input: Signal
    output: Signal
    kernel: int
    lrelu_rate: int  # The sampling rate at which the leaky ReLU acts.
    filter_size: int
    radial: bool
    bilinear: bool  # Whether the upsampling filter is a triangle instead of a windowed sinc.
    fp16: bool

    @property
    def name(self) -> str:
        return f"L{self.index}_{self.output.size[1]}_{self.output.channels}"

    @property
    def up(self) -> int:
        return self.lrelu_rate // self.input.rate

    @property
    def down(self) -> int:
        return self.lrelu_rate // self.output.rate

    @property
    def up_taps(self) -> int:
        return (2 if self.bilinear else self.filter_size) * self.up if self.up > 1 else 1

    @property
    def down_taps(self) -> int:
        return self.filter_size * self.down if self.down > 1 else 1

    @property
    def padding(self) -> tuple[int, int, int, int]:
        """Left, right, top and bottom at `lrelu_rate`, such that input and output have the same center."""
        return *self._compute_padding(axis=1), *self._compute_padding(axis=0)

    def compute_crop(self, output: Window) -> Crop:
        """The input and the padding that produce `output`. Both windows start at an even row and column."""
        (rows, vertical), (columns, horizontal) = map(self._compute_span, (0, 1), output)
        return Crop((rows, columns), output, (*horizontal, *vertical))

    def widen(self, rows: float, columns: float) -> "LayerSpec":
        """This layer on a field that is larger on each side by these distances, in units of the canvas."""

        def widen_signal(signal: Signal) -> Signal:
            height, width = signal.size
            return replace(
                signal, size=(height + round(2 * rows * signal.rate), width + round(2 * columns * signal.rate))
            )

        return replace(self, input=widen_signal(self.input), output=widen_signal(self.output))

    def design_up_filter(self) -> Tensor | None:
        if self.up == 1:
            return None
        if self.bilinear:
            return _design_triangle_filter(self.up)
        return design_sinc_filter(self.up_taps, self.input.cutoff, self.input.half_width, self.lrelu_rate)

    def design_down_filter(self) -> Tensor | None:
        if self.down == 1:
            return None
        design = design_jinc_filter if self.radial else design_sinc_filter
        return design(self.down_taps, self.output.cutoff, self.output.half_width, self.lrelu_rate)

    def _compute_span(self, axis: int, outputs: range) -> tuple[range, tuple[int, int]]:
        low, extent = self._compute_padding(axis)[0], self.up_taps + self.down_taps - 2
        first, last = outputs[0] * self.down - low, outputs[-1] * self.down - low + extent  # Of the upsampled image.
        start = max(-(-first // self.up) - (self.kernel - 1), 0) // 2 * 2
        inputs = range(start, min(last // self.up + 1, self.input.size[axis]))
        before = start * self.up - first
        return inputs, (before, last - first + 1 - before - (len(inputs) + self.kernel - 1) * self.up)

    def _compute_padding(self, axis: int) -> tuple[int, int]:
        required = (self.output.size[axis] - 1) * self.down + self.up_taps + self.down_taps - 1
        total = required - (self.input.size[axis] + self.kernel - 1) * self.up
        low = (total + self.up) // 2
        return low, total - low


class Spectrum(NamedTuple):
    """The frequency fields of a `Signal`."""

    rate: int
    cutoff: float
    half_width: float


def build_layer_table(config: AliasFreeSettings) -> list[LayerSpec]:
    """One row for each layer; the last is ToRGB. The first row's input describes the Fourier features."""
    resolution = get_nominal_resolution(config.img_size)
    list_spectra = _list_flexible_spectra if config.layer_schedule == "flexible" else _list_octave_spectra
    spectra = list_spectra(config, resolution)
    layer_count = len(spectra) - 1  # Without ToRGB.
    signals = [_build_signal(config, spectrum, layer_count - index) for index, spectrum in enumerate(spectra)]
    return [
        LayerSpec(
            index=index,
            input=source,
            output=target,
            kernel=1 if index == layer_count else config.conv_kernel,
            lrelu_rate=max(source.rate, target.rate) * (1 if index == layer_count else config.lrelu_upsampling),
            filter_size=config.filter_size,
            radial=config.use_radial_filters and index < layer_count - config.num_critical,
            bilinear=config.upsampling_filter == "bilinear",
            fp16=uses_fp16(config, target.rate),
        )
        for index, (source, target) in enumerate(pairwise([signals[0], *signals]))
    ]


def uses_fp16(config: NetworkConfig, rate: int) -> bool:
    return bool(rate * 2**config.num_fp16_res > get_nominal_resolution(config.img_size))


def compute_octave_spectrum(rate: int, oversampled: bool = False) -> Spectrum:
    """Critically sampled (config E), or with the transition band below the Nyquist frequency (config G)."""
    half_width = (math.sqrt(2) - 1) * rate / 2
    return Spectrum(rate, rate / 2 - half_width * oversampled, half_width)


def _list_octave_spectra(config: AliasFreeSettings, resolution: int) -> list[Spectrum]:
    """Two layers for each resolution, then ToRGB. The highest resolution is always critically sampled."""
    rates = [FIRST_RATE << index // 2 for index in range(2 * (resolution // FIRST_RATE).bit_length())]
    oversampled = config.layer_schedule == "oversampled"
    return [compute_octave_spectrum(rate, oversampled and rate < resolution) for rate in [*rates, resolution]]


def _list_flexible_spectra(config: AliasFreeSettings, resolution: int) -> list[Spectrum]:
    """Cutoff and stopband grow geometrically until the critically sampled layers (config T)."""
    spectra = []
    for index in range(config.num_layers + 1):
        progress = min(index / (config.num_layers - config.num_critical), 1)
        cutoff = _interpolate_geometric(config.first_cutoff, resolution / 2, progress)
        stopband = _interpolate_geometric(config.first_stopband, resolution / 2 * config.last_stopband_rel, progress)
        rate = 2 ** math.ceil(math.log2(min(2 * stopband, resolution)))
        spectra.append(Spectrum(rate, cutoff, max(stopband, rate / 2) - cutoff))
    return spectra


def _build_signal(config: AliasFreeSettings, spectrum: Spectrum, later_layer_count: int) -> Signal:
    """ToRGB and the layer before it have no margin."""
    resolution = get_nominal_resolution(config.img_size)
    height, width = (side * spectrum.rate // resolution + 2 * config.margin_size for side in config.img_size)
    channels = max(round(min(config.channel_base / 2 / spectrum.cutoff, config.channel_max)), 1)
    size = (height, width) if later_layer_count > 1 else config.img_size
    return Signal(channels if later_layer_count else config.img_channels, size, *spectrum)


def _interpolate_geometric(first: float, last: float, progress: float) -> float:
    return first * (last / first) ** progress


def _design_triangle_filter(factor: int) -> Tensor:
    """Bilinear interpolation. A `factor` of 2 gives StyleGAN2's (1, 3, 3, 1) / 8."""
    taps = [2 * min(index, 2 * factor - 1 - index) + 1 for index in range(2 * factor)]
    return torch.tensor([tap / sum(taps) for tap in taps])
