"""Runs a synthesis network many times on the same weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor

from aliasfree import defaults
from aliasfree.images import quantize_images
from aliasfree.modules import use_eval_mode
from aliasfree.networks import Generator
from aliasfree.networks.canvas import Panorama, iterate_canvas_tiles
from aliasfree.networks.sizes import Size
from aliasfree.networks.stylegan3 import AliasFreeSynthesis
from aliasfree.networks.synthesis import NoiseMode
from torch_utils import devices
from torch_utils.frozen import FrozenWeights
from torch_utils.graphs import GraphRunner, Tensors
from torch_utils.hooks import has_forward_hooks


class Synthesizer:
    """`G.synthesis` in evaluation mode and without gradients. The parameters must not change while this exists.

    Tensors derived from the parameters are cached. On a GPU, a call whose shapes have occurred before
    replays a CUDA graph, unless the network has forward hooks, which a replay would skip. In mixed precision the
    float32 convolutions use TF32, whose mantissa is that of float16.
    """

    def __init__(self, G: Generator) -> None:
        self.G, self.frozen = G, FrozenWeights()
        self._runner = GraphRunner(G.mapping.w_avg.device, eager_calls=1)
        self._runner.enabled &= not has_forward_hooks(G.synthesis)

    @torch.inference_mode(False)  # A graph's inputs are refilled later, perhaps outside that mode.
    @torch.no_grad()
    def __call__(
        self,
        ws: Tensor,
        noise: NoiseMode = defaults.NOISE_MODE,
        transform: Tensor | None = None,
        force_fp32: bool = False,
    ) -> Tensor:
        noise_count = self.G.synthesis.noise_count
        if isinstance(noise, str) and noise == "random" and noise_count and self._runner.enabled:
            noise = torch.randn(len(ws), noise_count, device=ws.device)
        operands = {"ws": ws, "noise": noise, "transform": transform}
        inputs = {name: value for name, value in operands.items() if isinstance(value, Tensor)}

        dtype = torch.float32 if force_fp32 else devices.get_reduced_dtype(ws.device)

        def synthesize(inputs: Tensors) -> Tensors:
            noise_mode, transform = inputs.get("noise", noise), inputs.get("transform")
            with self._configure_pass(dtype):
                return {"images": self.G.synthesis(inputs["ws"], noise_mode, force_fp32, transform=transform)}

        name = None if "noise" in inputs else noise, dtype
        images = self._runner.run(name, synthesize, inputs)["images"]
        return images.clone() if self._runner.enabled else images

    @torch.no_grad()
    def render_canvas(
        self, latents: Tensor | Panorama, canvas: Size, transform: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return uint8 `[batch, height, width, channels]`, and a sum that is finite if the images were."""
        ws = latents.ws if isinstance(latents, Panorama) else latents
        pixels, total = ws.new_empty(len(ws), *canvas, self.G.img_channels, dtype=torch.uint8), ws.new_zeros([])
        synthesis = cast(AliasFreeSynthesis, self.G.synthesis)
        with self._configure_pass(devices.get_reduced_dtype(ws.device)):
            for (rows, columns), tile in iterate_canvas_tiles(synthesis, latents, canvas, transform):
                pixels[:, rows.start : rows.stop, columns.start : columns.stop] = quantize_images(tile).movedim(1, 3)
                total += tile.sum()
        return pixels, total

    @contextmanager
    def _configure_pass(self, dtype: torch.dtype) -> Iterator[None]:
        mixed_precision = dtype != torch.float32 and self.G.config.has_reduced_layers
        with use_eval_mode(self.G), self.frozen.enable_cache(), devices.allow_tf32(mixed_precision):
            yield
