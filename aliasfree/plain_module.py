"""Presents any module that maps latents to images as a generator that can be sampled and measured.

Unlike `ModuleConfig`, this accepts any image size, claims no W space and never captures the module in a CUDA graph.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from aliasfree.families import FamilyConfig
from aliasfree.modules import get_device, use_eval_mode
from aliasfree.networks import BaseGenerator
from dnnlib.errors import UserError
from torch_utils.random_state import preserve_random_state, seed_device

PROBE_BATCH = 2


class PlainConfig(FamilyConfig):
    takes_c: bool  # Whether the module is called as `module(z, c)` or as `module(z)`.

    def sample(self, G: Any, seeds: Sequence[int], c: Tensor, sampler: Any) -> Tensor:
        return _call_module(G.module, seeds, c if self.takes_c else None)


class PlainGenerator(BaseGenerator):
    """Shares `module`, whose image shape and call signature come from one trial call."""

    def __init__(self, module: nn.Module) -> None:
        name, z_dim, c_dim = type(module).__qualname__, getattr(module, "z_dim", None), getattr(module, "c_dim", 0)
        if not (isinstance(z_dim, Integral) and isinstance(c_dim, Integral) and int(z_dim) >= 1 and int(c_dim) >= 0):
            raise UserError(
                f"{name} has z_dim = {z_dim!r} and c_dim = {c_dim!r}. Set these attributes to the length of a latent, "
                "and to the length of a label or 0."
            )
        images, takes_c = _probe_module(module, int(c_dim))
        shape: dict[str, Any] = {"img_size": tuple(images.shape[2:]), "img_channels": images.shape[1]}
        super().__init__(PlainConfig.model_construct(model=name, c_dim=int(c_dim), takes_c=takes_c, **shape))
        self.module = module


def _probe_module(module: nn.Module, c_dim: int) -> tuple[Tensor, bool]:
    """Return trial images, and whether the module takes `c`."""
    c = torch.eye(1, c_dim).expand(PROBE_BATCH, -1)
    errors = []
    for takes_c in (True,) if c_dim else (False, True):
        try:
            return _call_module(module, range(PROBE_BATCH), c if takes_c else None), takes_c
        except (TypeError, RuntimeError) as error:
            errors.append(error)
    cause = next((error for error in errors if not isinstance(error, TypeError)), errors[0])
    raise UserError(
        f"Cannot call {type(module).__qualname__} with z of shape [batch, {module.z_dim}] and c of shape "
        f"[batch, {c_dim}]: {cause}"
    ) from cause


@torch.no_grad()
def _call_module(module: Any, seeds: Sequence[int], c: Tensor | None) -> Tensor:
    """Run in evaluation mode. The module's own random draws are seeded, and leave the global generators unchanged."""
    device = get_device(module)
    dtype = next((tensor.dtype for tensor in module.parameters() if tensor.is_floating_point()), torch.float32)
    z = torch.from_numpy(np.stack([np.random.default_rng(seed).standard_normal(module.z_dim) for seed in seeds]))
    with use_eval_mode(module), preserve_random_state(device):
        seed_device(device, seeds[0])
        images = module(*(tensor.to(device, dtype).contiguous() for tensor in (z, c) if tensor is not None))
    is_tensor = isinstance(images, Tensor)
    if not (is_tensor and images.ndim == 4 and len(images) == len(z) and images.shape[1] in (1, 3, 4)):
        actual = f"the shape {list(images.shape)}" if is_tensor else f"a {type(images).__name__}"
        raise UserError(
            f"{type(module).__qualname__} returned {actual}. Return a tensor [batch, channels, height, width] "
            "with 1, 3 or 4 channels."
        )
    if not images.is_floating_point():
        raise UserError(f"{type(module).__qualname__} returned {images.dtype}. Return floating-point values in -1..1.")
    return images.float()
