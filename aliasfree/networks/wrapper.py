"""Presents a plain module, called as `module(z, c)`, as a mapping and a synthesis network."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from aliasfree.networks.mapping import StyleMapping, check_matrix
from aliasfree.networks.synthesis import FeatureMap, NoiseMode, Synthesis
from dnnlib.errors import UserError

if TYPE_CHECKING:
    from aliasfree.families import GanConfig


class IdentityMapping(StyleMapping):
    """One w, which is `z` followed by `c`. Truncation scales `z`."""

    constant_buffers = ("w_avg",)

    def __init__(self, z_dim: int, c_dim: int) -> None:
        super().__init__(z_dim, 0, z_dim + c_dim, num_ws=1, depth=0, lr_multiplier=1, w_avg_beta=1)
        self.c_dim = c_dim

    def forward(
        self,
        z: Tensor | None,
        c: Tensor | None = None,
        truncation_psi: float = 1,
        truncation_cutoff: int | None = None,
        update_emas: bool = False,
    ) -> Tensor:
        z = check_matrix("z", z, self.z_dim) * (1 if truncation_cutoff == 0 else truncation_psi)
        return (torch.cat([z, check_matrix("c", c, self.c_dim)], dim=1) if self.c_dim else z)[:, None]

    def truncate_latents(self, w: Tensor, psi: float) -> Tensor:
        return torch.cat([w[..., : self.z_dim] * psi, w[..., self.z_dim :]], dim=-1)


class ModuleSynthesis(Synthesis):
    def __init__(self, config: "GanConfig", module: nn.Module) -> None:
        super().__init__(config, config.get_w_dim(), num_ws=1)
        self.module, self._widths = module, [config.z_dim, config.c_dim]
        self._image_shape = (config.img_channels, *config.img_size)

    def _synthesize_images(
        self, ws: Tensor, noise: NoiseMode, force_fp32: bool, update_emas: bool, transform: Tensor | None
    ) -> Tensor:
        images = self.module(*ws[:, 0].split(self._widths, dim=1))
        if images.shape != (expected := (ws.shape[0], *self._image_shape)):
            name = type(self.module).__qualname__
            raise UserError(f"{name} returned the shape {list(images.shape)}, and must return {list(expected)}.")
        return images.float()

    def features(
        self, ws: Tensor, force_fp32: bool = False, transform: Tensor | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """The feature maps that the module's leaves return."""
        names = {module: name for name, module in self.module.named_modules() if not any(module.children())}
        outputs: dict[str, Tensor] = {}

        def record_output(module: nn.Module, _: object, output: object) -> None:
            if isinstance(output, Tensor) and output.ndim == 4:
                outputs[names[module]] = output.clone()  # A later operation may be in place.

        handles = [module.register_forward_hook(record_output) for module in names]
        try:
            self(ws)
        finally:
            for handle in handles:
                handle.remove()
        return iter(outputs.items())

    def list_feature_maps(self) -> list[FeatureMap]:
        return self._feature_maps

    @cached_property
    def _feature_maps(self) -> list[FeatureMap]:
        """From one pass in evaluation mode, which leaves running statistics unchanged."""
        modes = {module: module.training for module in self.modules()}
        try:
            with torch.no_grad():
                ws = torch.zeros(1, 1, self.w_dim, device=next(self.parameters()).device)
                outputs = dict(self.eval().features(ws)) or {"output": self(ws)}
        finally:
            for module, is_training in modes.items():
                module.training = is_training
        return [FeatureMap(name, x.shape[1], (x.shape[2], x.shape[3]), False) for name, x in outputs.items()]
