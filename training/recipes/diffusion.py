"""The diffusion recipe: predict the noise that was added to an image (Ho et al. 2020, Equation 14)."""

from typing import Literal, cast

import numpy as np
import torch

from aliasfree.images import from_pixels
from aliasfree.networks import Denoiser
from dnnlib.errors import UserError
from torch_utils.graphs import Tensors
from training.config.resolved import ResolvedConfig
from training.recipes.base import Recipe, RecipeContext, register_recipe
from training.recipes.objective import Adam, Loss, MicroBatch, Objective, Phase

BETAS = (0.9, 0.999)


@register_recipe("diffusion")
class DiffusionRecipe(Recipe):
    aug: Literal["noaug"] | None = None

    def build(self, context: RecipeContext) -> Objective:
        return DiffusionObjective(cast(Denoiser, context.G), context.config.optimizer.glr)

    def check_config(self, config: ResolvedConfig) -> None:
        if not hasattr(config.G, "timesteps"):
            raise UserError(
                f"The diffusion recipe needs a noise schedule, which {config.G.model} lacks. Omit `recipe`."
            )


class DiffusionObjective(Objective):
    def __init__(self, G: Denoiser, learning_rate: float) -> None:
        phase = Phase("Gmain", "G", self.draw_inputs, self.compute_loss)
        super().__init__({"G": G}, {"G": Adam(learning_rate, BETAS)}, [phase])
        self.G = G

    def draw_inputs(self, batch: MicroBatch) -> Tensors:
        count = len(batch.pixels)
        t = batch.rng.integers(len(self.G.alpha_bars), size=count)
        weights = np.sqrt([self.G.alpha_bars[t], 1 - self.G.alpha_bars[t]], dtype=np.float32)
        noise = batch.draw_noise(count, self.G.img_channels, *self.G.img_size)
        draws = {"t": torch.from_numpy(t), "weights": torch.from_numpy(weights), "noise": noise}
        return draws | {"pixels": batch.pixels, "labels": batch.labels}

    def compute_loss(self, inputs: Tensors) -> Loss:
        (signal_weight, noise_weight), noise = inputs["weights"][..., None, None, None], inputs["noise"]
        noisy = signal_weight * from_pixels(inputs["pixels"]) + noise_weight * noise
        loss = (self.G(noisy, inputs["t"], inputs["labels"]) - noise).square().mean((1, 2, 3))
        return Loss(loss.mean(), {"Loss/G/loss": loss})
