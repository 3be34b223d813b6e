"""R3GAN's objective (Huang et al. 2024), with its schedules."""

import math

import torch
import torch.nn.functional as F

from aliasfree.images import from_pixels
from torch_utils.graphs import Tensors
from training.recipes.adversarial import AdversarialObjective, compute_gradient_penalty, get_scores
from training.recipes.base import RecipeContext
from training.recipes.objective import Adam, Loss, MicroBatch, Phase
from training.recipes.r3gan import R3GanRecipe

FINAL_LR_RATIO, FINAL_GAMMA_RATIO = 0.25, 0.1
INITIAL_BETA2 = 0.9


class RelativisticObjective(AdversarialObjective):
    recipe: R3GanRecipe

    def __init__(self, recipe: R3GanRecipe, context: RecipeContext) -> None:
        super().__init__(recipe, context)
        self._batch, self._probability = context.config.optimizer.batch, 0.0

    def get_discriminator_adam(self) -> Adam:
        return Adam(self.recipe.dlr)

    def list_phases(self) -> list[Phase]:
        return [phase for phase in super().list_phases() if phase.name != "Dreg"]

    def interpolate_schedule(self, initial: float, final: float, image_count: int) -> float:
        """Half a cosine over the burn-in, and `final` after it."""
        progress = min(image_count / (self.recipe.burn_in_kimg * 1000), 1) if self.recipe.burn_in_kimg else 1
        return final + (initial - final) * (1 + math.cos(math.pi * progress)) / 2

    def get_adam(self, network: str, image_count: int) -> Adam:
        lr, (beta1, beta2) = self.optimizers[network]
        lr *= self.interpolate_schedule(1, FINAL_LR_RATIO, image_count)
        return Adam(lr, (beta1, self.interpolate_schedule(INITIAL_BETA2, beta2, image_count)))

    def get_augment_probability(self, image_count: int) -> float:
        return self.interpolate_schedule(0, self.ada.p, image_count)

    def finish_iteration(self, iteration: int) -> None:
        self._probability = self.get_augment_probability((iteration + 1) * self._batch)

    def get_progress(self) -> dict[str, float]:
        return {"Progress/augment": self._probability}

    def draw_generator_inputs(self, batch: MicroBatch) -> Tensors:
        """The two images of a pair have the same label and the same augmentation."""
        return {**super().draw_generator_inputs(batch), "c": batch.labels, "pixels": batch.pixels}

    def compute_generator_loss(self, inputs: Tensors) -> Loss:
        pair = self.generate_images(inputs)[0], from_pixels(inputs["pixels"])
        fake, real = (self.compute_logits(images, inputs["c"], inputs) for images in pair)
        loss = F.softplus(real - fake)
        return Loss(loss.mean(), {"Loss/G/loss": loss})

    def draw_discriminator_inputs(self, batch: MicroBatch) -> Tensors:
        gamma = (self.recipe.gamma or 0) * self.interpolate_schedule(1, FINAL_GAMMA_RATIO, batch.image_count)
        return {**self.draw_generator_inputs(batch), "gamma": torch.tensor(gamma)}

    def compute_discriminator_loss(self, inputs: Tensors) -> Loss:
        pair = self.generate_images(inputs, update_emas=True)[0], from_pixels(inputs["pixels"])
        fake, real = (self.compute_logits(images.requires_grad_(), inputs["c"], inputs) for images in pair)
        r2, r1 = map(compute_gradient_penalty, (fake, real), pair)
        loss, penalty = F.softplus(fake - real), (r1 + r2) * (inputs["gamma"] / 2)
        stats = {"Loss/D/loss": loss, "Loss/D/reg": penalty, "Loss/r1_penalty": r1, "Loss/r2_penalty": r2}
        return Loss(loss.mean() + penalty.mean(), stats | get_scores("fake", fake) | get_scores("real", real))
