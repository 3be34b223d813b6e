"""The settings of a generator whose layers are listed one by one, as no formula gives those of a grown network."""

from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from aliasfree.networks.config import MAX_LABEL_WIDTH, Decay, MappingSettings, Width
from aliasfree.networks.schedule import LayerSpec, Signal, uses_fp16
from aliasfree.networks.sizes import MAX_SIDE, format_size
from dnnlib.settings import Settings

MAX_FACTOR = 128  # Of a layer's upsampling or downsampling.
Side = Annotated[int, Field(ge=1, le=MAX_SIDE + 128)]
Frequency = Annotated[float, Field(gt=0, le=MAX_SIDE)]


class SignalSettings(Settings):
    channels: Width
    size: tuple[Side, Side]
    rate: Side
    cutoff: Frequency
    half_width: Frequency

    def to_signal(self) -> Signal:
        return Signal(self.channels, self.size, self.rate, self.cutoff, self.half_width)


class LayerSettings(Settings):
    input: SignalSettings
    output: SignalSettings
    kernel: Literal[1, 3]
    lrelu_rate: int = Field(ge=1)
    filter_size: Literal[2, 4, 6, 8]
    radial: bool

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        if any(
            self.lrelu_rate % signal.rate or self.lrelu_rate > MAX_FACTOR * signal.rate
            for signal in (self.input, self.output)
        ):
            raise ValueError(f"a layer's `lrelu_rate` must be 1 to {MAX_FACTOR} times each of its rates.")
        return self


class TabulatedSettings(MappingSettings):
    fourier_input: SignalSettings
    layers: tuple[LayerSettings, ...] = Field(min_length=2, max_length=128)  # The last is ToRGB.
    embedding_shape: tuple[Annotated[int, Field(ge=1, le=MAX_LABEL_WIDTH)], Width]  # Of the table of classes.
    output_scale: float = Field(0.25, gt=0)
    magnitude_ema_beta: Decay = 0.999

    @property
    def use_input_affine(self) -> bool:
        return True

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        signals = [self.fourier_input, *(signal for layer in self.layers for signal in (layer.input, layer.output))]
        for source, target in list(pairwise(signals))[::2]:
            if (source.channels, source.size, source.rate) != (target.channels, target.size, target.rate):
                raise ValueError("each of `layers` must take the channels, size and rate of the one before it.")
        if (size := self.layers[-1].output.size) != self.img_size:
            raise ValueError(f"this generator makes only {format_size(size)} images. Give that `resolution`.")
        if self.c_dim > self.embedding_shape[0]:
            raise ValueError(f"this generator has room for {self.embedding_shape[0]} classes, not {self.c_dim}.")
        return self

    def build_layer_table(self) -> list[LayerSpec]:
        table = [
            LayerSpec(
                index=index,
                input=layer.input.to_signal(),
                output=layer.output.to_signal(),
                bilinear=False,
                fp16=uses_fp16(self, layer.output.rate),
                **layer.model_dump(exclude={"input", "output"}),
            )
            for index, layer in enumerate(self.layers)
        ]
        return [*table[:-1], replace(table[-1], output=replace(table[-1].output, channels=self.img_channels))]
