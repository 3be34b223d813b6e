"""The alias-free synthesis network (Karras et al. 2021). Configs D to R differ only in their `AliasFreeSettings`."""

import math
from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor

from aliasfree.networks.config import AliasFreeSettings
from aliasfree.networks.fourier import FourierInput
from aliasfree.networks.layers import ModulatedLayer, Step, SynthesisLayer, ToRGB, compute_steps, modulate_input
from aliasfree.networks.schedule import LayerSpec, Signal
from aliasfree.networks.synthesis import FeatureMap, NoiseMode, Synthesis, has_hooks
from aliasfree.networks.tabulated import TabulatedSettings
from aliasfree.networks.tiling import MAX_TILE_VALUES, create_cropper, iterate_tiles


class AliasFreeSynthesis(Synthesis):
    saved_map_count = 1

    def __init__(
        self, config: AliasFreeSettings | TabulatedSettings, table: list[LayerSpec], input_signal: Signal
    ) -> None:
        super().__init__(config, config.w_dim, num_ws=len(table) + 1)
        self.output_scale = config.output_scale
        self.input = FourierInput(config.w_dim, input_signal, config.img_size, use_affine=config.use_input_affine)
        self.layer_names = [spec.name for spec in table]
        for spec in table:
            self.add_module(spec.name, (ToRGB if spec is table[-1] else SynthesisLayer)(spec, config))

    @property
    def layers(self) -> list[ModulatedLayer]:
        return [getattr(self, name) for name in self.layer_names]

    def list_feature_maps(self) -> list[FeatureMap]:
        specs = (layer.spec for layer in self.layers[:-1])
        return [FeatureMap(spec.name, spec.output.channels, spec.output.size, spec.fp16) for spec in specs]

    def get_style_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(["input", *self.layer_names])}

    def features(
        self, ws: Tensor, force_fp32: bool = False, transform: Tensor | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        outputs = self._call_modules(self._check_ws(ws), force_fp32, False, transform)
        return zip(["input", *self.layer_names[:-1]], outputs, strict=False)

    def _synthesize_images(
        self, ws: Tensor, noise: NoiseMode, force_fp32: bool, update_emas: bool, transform: Tensor | None
    ) -> Tensor:
        """Modules are called up to the last one that has a hook, and the remaining layers run fused."""
        modules = [self.input, *self.layers]
        hooked = [index for index, module in enumerate(modules) if has_hooks(module)]
        last_called = max(hooked, default=0)
        called_ws, fused_ws = ws.split([last_called + 1, self.num_ws - last_called - 1], dim=1)
        fused_layers = self.layers[last_called:]
        if hooked:
            (x,) = deque(self._call_modules(called_ws, force_fp32, update_emas, transform), maxlen=1)
            x = fused_layers[0].check_input(x) if fused_layers else x
        else:
            channels = fused_layers[0].get_weight_format(force_fp32).inputs
            x = self.input.compute_features(called_ws.squeeze(1), transform, channels)
        if fused_layers:
            steps = compute_steps(fused_layers, fused_ws, force_fp32, update_emas)
            x = _run_steps(modulate_input(x, steps[0]), steps)
        return x * self.output_scale

    def _call_modules(
        self, ws: Tensor, force_fp32: bool, update_emas: bool, transform: Tensor | None
    ) -> Iterator[Tensor]:
        """The output of the input module, then that of a layer for each further w."""
        input_w, *layer_ws = ws.unbind(1)
        yield (x := self.input(input_w, transform=transform))
        for layer, w in zip(self.layers, layer_ws, strict=False):
            yield (x := layer(x, w, force_fp32=force_fp32, update_emas=update_emas))


def _run_steps(x: Tensor, steps: list[Step]) -> Tensor:
    """`steps` end with ToRGB."""
    can_use_tiles = x.is_cpu and not (x.requires_grad or steps[0].update_emas or torch.compiler.is_compiling())
    for index, step in enumerate(steps):
        if can_use_tiles and step.layer.out_channels * math.prod(step.layer.spec.output.size) > MAX_TILE_VALUES["cpu"]:
            return _run_in_tiles(x, steps[index:])
        x = step.run(x)
    return x


def _run_in_tiles(x: Tensor, steps: list[Step]) -> Tensor:
    specs = [step.layer.spec for step in steps]
    inputs, outputs = ((range(height), range(width)) for height, width in (specs[0].input.size, specs[-1].output.size))
    images = torch.empty(len(x), specs[-1].output.channels, *specs[-1].output.size)
    for window, tile in iterate_tiles(create_cropper(x, inputs), steps, specs, outputs, MAX_TILE_VALUES["cpu"]):
        create_cropper(images, outputs)(window).copy_(tile)
    return images
