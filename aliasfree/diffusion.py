"""Sampling from a diffusion model: DDPM (Ho et al., arXiv 2006.11239) and DDIM (Song et al., arXiv 2010.02502).

`alpha_bar` is the signal's fraction of the variance, which the DDIM paper calls alpha. `alpha_bar_prev` is its
value at the next entry of the schedule, and 1 after the last.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from aliasfree import defaults
from aliasfree.modules import get_device
from aliasfree.networks import Denoiser
from aliasfree.networks.config import DiffusionSettings
from aliasfree.parameters import SamplerName, Spacing, Variance
from dnnlib.errors import UserError
from dnnlib.settings import Settings
from torch_utils.devices import copy_to_device


class Sampler(Settings):
    sampler: SamplerName = defaults.SAMPLER
    steps: int | None = Field(None, ge=1)
    spacing: Spacing = defaults.SPACING
    eta: float | None = Field(None, ge=0, le=1)  # DDIM only.
    variance: Variance | None = None  # DDPM only.

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.sampler == "ddpm" and self.eta is not None:
            raise ValueError("`eta` belongs to DDIM. Omit it, or give `sampler=ddim`.")
        if self.sampler == "ddim" and self.variance is not None:
            raise ValueError("`variance` belongs to DDPM. Omit it, or give `sampler=ddpm`.")
        return self

    def resolve_defaults(self, config: DiffusionSettings) -> "Sampler":
        """With the defaults for this model filled in."""
        total = config.timesteps
        if (self.steps or 0) > total:
            raise UserError(f"This model has {total} timesteps. Give `steps` from 1 to {total}.")
        if self.sampler == "ddim":
            eta = defaults.ETA if self.eta is None else self.eta
            return self.model_copy(update={"steps": self.steps or min(defaults.DDIM_STEPS, total), "eta": eta})
        return self.model_copy(update={"steps": self.steps or total, "variance": self.variance or config.variance})


def list_timesteps(steps: int, total: int, spacing: str) -> list[int]:
    """In descending order (Song et al., Appendix D.2). They are distinct, and a single one starts from pure noise."""
    power = 1 if spacing == "even" else 2
    return [max(total * i**power // steps**power, i) for i in reversed(range(steps))] if steps > 1 else [total - 1]


def predict_image(x: Tensor, epsilon: Tensor, alpha_bar: float) -> Tensor:
    """Ho et al., Equation 15."""
    return (x - math.sqrt(1 - alpha_bar) * epsilon) / math.sqrt(alpha_bar)


def compute_ddpm_step(
    x: Tensor, image: Tensor, alpha_bar: float, alpha_bar_prev: float, large: bool
) -> tuple[Tensor, float]:
    """The mean and the standard deviation of the posterior: Ho et al., Equations 6 and 7."""
    alpha = alpha_bar / alpha_bar_prev
    beta = 1 - alpha
    mean = (math.sqrt(alpha_bar_prev) * beta * image + math.sqrt(alpha) * (1 - alpha_bar_prev) * x) / (1 - alpha_bar)
    return mean, math.sqrt(beta if large else (1 - alpha_bar_prev) / (1 - alpha_bar) * beta)


def compute_ddim_step(
    epsilon: Tensor, image: Tensor, alpha_bar: float, alpha_bar_prev: float, eta: float
) -> tuple[Tensor, float]:
    """The mean and the standard deviation of a DDIM step: Song et al., Equations 12 and 16."""
    sigma = eta * math.sqrt((1 - alpha_bar_prev) / (1 - alpha_bar) * (1 - alpha_bar / alpha_bar_prev))
    return math.sqrt(alpha_bar_prev) * image + math.sqrt(max(1 - alpha_bar_prev - sigma**2, 0)) * epsilon, sigma


def run_sampler(
    predict: Callable[[Tensor, int], Tensor],
    noise: Callable[[], Tensor],
    alpha_bars: np.ndarray,
    sampler: Sampler,
    clip: float | None,
) -> Tensor:
    """`predict(x, t)` gives the noise in x, and `sampler` has its defaults resolved."""
    assert sampler.steps is not None
    x = noise()
    schedule = list_timesteps(sampler.steps, len(alpha_bars), sampler.spacing)
    for t, (alpha_bar, alpha_bar_prev) in zip(schedule, pairwise([*alpha_bars[schedule].tolist(), 1.0]), strict=True):
        image = predict_image(x, epsilon := predict(x, t), alpha_bar)
        image = image if clip is None else image.clamp(-clip, clip)
        if sampler.sampler == "ddpm":
            x, deviation = compute_ddpm_step(x, image, alpha_bar, alpha_bar_prev, sampler.variance == "large")
        else:
            x, deviation = compute_ddim_step(epsilon, image, alpha_bar, alpha_bar_prev, sampler.eta or 0)
        if deviation and t != schedule[-1]:
            x = x + deviation * noise()
    return x


@torch.no_grad()
def denoise(G: Denoiser, seeds: Sequence[int], c: Tensor, sampler: Sampler) -> Tensor:
    """An image for each seed. Each has its own stream of noise, drawn on the host as diffusers' pipelines draw it."""
    device, shape = get_device(G), (G.img_channels, *G.img_size)
    streams, c = [torch.Generator().manual_seed(int(seed)) for seed in seeds], copy_to_device(c.contiguous(), device)
    return run_sampler(
        lambda x, t: G(x, torch.full([len(x)], t, device=device), c),
        lambda: copy_to_device(torch.stack([torch.randn(shape, generator=stream) for stream in streams]), device),
        G.alpha_bars,
        sampler.resolve_defaults(G.config),
        G.config.clip,
    )
