"""The GAN objective: an adversarial loss with lazy R1 and path length regularization, and ADA."""

import math
from typing import cast

import numpy as np
import torch
from torch import Tensor

from aliasfree.images import from_pixels
from aliasfree.networks import Generator
from torch_utils.graphs import Tensors
from torch_utils.ops.upfirdn2d import upfirdn2d
from training.components.augment import AdaController, AugmentSampler, apply_augmentation, draw_augmentation
from training.components.augment.transforms import LEAKING_NAMES
from training.recipes.base import RecipeContext
from training.recipes.objective import Adam, Loss, MicroBatch, Objective, Phase
from training.recipes.stylegan import StyleGanRecipe

PL_DECAY = 0.01  # Of the running mean of the path lengths.
INNER_SCALE = 64  # Keeps the first derivative of a penalty from underflowing float16. A power of two, so it is exact.


class AdversarialObjective(Objective):
    def __init__(self, recipe: StyleGanRecipe, context: RecipeContext) -> None:
        self.G, self.D = cast(Generator, context.G), context.D
        self.recipe, self.labels, self.loss = recipe, context.labels, recipe.build_loss()
        G_adam = Adam(context.config.optimizer.glr)
        G_adam = G_adam.correct_for_lazy_steps(recipe.pl_interval) if recipe.pl_weight else G_adam
        super().__init__({"G": self.G}, {"G": G_adam}, self.list_phases())
        if self.D is not None:
            self.networks["D"], self.optimizers["D"] = self.D, self.get_discriminator_adam()
            for layer in self.D.list_freezable_layers()[: recipe.freezed]:
                layer.requires_grad_(False)
        self.pl_mean = self.G.mapping.w_avg.new_zeros(())
        self.ada = AdaController(
            p=0 if recipe.aug == "noaug" else recipe.p or 0,
            target=recipe.target if recipe.aug == "ada" else None,
            batch=context.config.optimizer.batch,
            ada_kimg=recipe.ada_kimg,
            device=self.pl_mean.device,
            can_leak=not LEAKING_NAMES.isdisjoint(recipe.augpipe),
        )

    def get_discriminator_adam(self) -> Adam:
        return Adam(self.recipe.dlr).correct_for_lazy_steps(self.recipe.r1_interval)

    def list_phases(self) -> list[Phase]:
        recipe = self.recipe
        G_reg = Phase("Greg", "G", self.draw_path_length_inputs, self.compute_path_length_loss, recipe.pl_interval)
        D_reg = Phase("Dreg", "D", self.draw_r1_inputs, self.compute_r1_loss, recipe.r1_interval)
        return [
            Phase("Gmain", "G", self.draw_generator_inputs, self.compute_generator_loss),
            *([G_reg] if recipe.pl_weight else []),
            Phase("Dmain", "D", self.draw_discriminator_inputs, self.compute_discriminator_loss),
            *([D_reg] if recipe.gamma and self.D else []),
        ]

    def draw_generator_inputs(self, batch: MicroBatch) -> Tensors:
        return self.draw_latents(batch, len(batch.pixels)) | self.draw_corruptions(batch, len(batch.pixels))

    def compute_generator_loss(self, inputs: Tensors) -> Loss:
        images = self.generate_images(inputs)[0]
        logits = self.compute_logits(images, inputs["c"], inputs)
        loss = self.loss.compute_generator_loss(logits, images)
        return Loss(loss.mean(), {"Loss/G/loss": loss, **get_scores("fake", logits)})

    def draw_discriminator_inputs(self, batch: MicroBatch) -> Tensors:
        count = len(batch.pixels)
        return self.draw_latents(batch, count) | self.draw_corruptions(batch, 2 * count) | _get_real_inputs(batch)

    def compute_discriminator_loss(self, inputs: Tensors) -> Loss:
        """Generated and real images share one pass, but no minibatch statistics."""
        images = torch.cat([self.generate_images(inputs, update_emas=True)[0], from_pixels(inputs["pixels"])])
        fake, real = self.compute_logits(images, torch.cat([inputs["c"], inputs["labels"]]), inputs, 2).chunk(2)
        self.ada.record_logits(real)
        loss = self.loss.compute_discriminator_loss(real, fake)
        return Loss(loss.mean(), {"Loss/D/loss": loss, **get_scores("fake", fake), **get_scores("real", real)})

    def draw_r1_inputs(self, batch: MicroBatch) -> Tensors:
        return self.draw_corruptions(batch, len(batch.pixels)) | _get_real_inputs(batch)

    def compute_r1_loss(self, inputs: Tensors) -> Loss:
        images = from_pixels(inputs["pixels"]).requires_grad_()
        logits = self.compute_logits(images, inputs["labels"], inputs)
        penalty = compute_gradient_penalty(logits, images)
        loss = penalty * ((self.recipe.gamma or 0) / 2)
        return Loss(loss.mean(), {"Loss/r1_penalty": penalty, "Loss/D/reg": loss, **get_scores("real", logits)})

    def draw_path_length_inputs(self, batch: MicroBatch) -> Tensors:
        count = max(len(batch.pixels) // 2, 1)
        inputs = self.draw_latents(batch, count)
        return inputs | {"probe": batch.draw_noise(count, self.G.img_channels, *self.G.img_size)}

    def compute_path_length_loss(self, inputs: Tensors) -> Loss:
        """Karras et al. 2020, Equation 4, on half of the batch."""
        images, ws = self.generate_images(inputs)
        gradient = _differentiate((images * inputs["probe"]).sum() / math.sqrt(math.prod(self.G.img_size)), ws)
        lengths = gradient.square().sum(2).mean(1).sqrt()
        mean = self.pl_mean.clone().lerp(lengths.mean(), PL_DECAY)
        self.pl_mean.copy_(mean.detach().where(mean.isfinite(), self.pl_mean))  # Float16 may overflow occasionally.
        penalty = (lengths - mean).square()
        loss = penalty * self.recipe.pl_weight
        return Loss(loss.mean(), {"Loss/pl_penalty": penalty, "Loss/G/reg": loss})

    def draw_latents(self, batch: MicroBatch, count: int) -> dict[str, Tensor]:
        """What `generate_images` needs. The labels are as frequent as in the data."""
        rng, shape = batch.rng, (count, self.G.z_dim)
        arrays: dict[str, np.ndarray] = {
            "z": rng.standard_normal(shape, np.float32),
            "c": np.zeros((count, 0), np.float32),
        }
        if self.labels is not None:
            arrays["c"] = self.labels.get_vectors(rng.integers(len(self.labels.values), size=count))
        if self.recipe.mixing:
            cutoff = rng.integers(1, max(self.G.num_ws, 2)) if rng.random() < self.recipe.mixing else self.G.num_ws
            arrays |= {"mixed": np.arange(self.G.num_ws) >= cutoff, "mixed_z": rng.standard_normal(shape, np.float32)}
        inputs = {name: torch.from_numpy(array) for name, array in arrays.items()}
        noise_count = self.G.synthesis.noise_count
        return inputs | ({"noise": batch.draw_noise(count, noise_count)} if noise_count else {})

    def generate_images(self, inputs: Tensors, update_emas: bool = False) -> tuple[Tensor, Tensor]:
        """Images and their ws, of which those from a random layer on may belong to other latents."""
        ws = self.G.mapping(inputs["z"], inputs["c"], update_emas=update_emas)
        if "mixed" in inputs:
            ws = torch.where(inputs["mixed"][:, None], self.G.mapping(inputs["mixed_z"], inputs["c"]), ws)
        return self.G.synthesis(ws, inputs.get("noise", "none"), update_emas=update_emas), ws

    def draw_corruptions(self, batch: MicroBatch, count: int) -> dict[str, Tensor]:
        """The blur and the augmentations of `count` images, while there are any."""
        fade = max(1 - batch.image_count / (self.recipe.blur_kimg * 1000), 0) if self.recipe.blur_kimg else 0
        inputs = {} if (taps := build_blur_filter(self.recipe.blur_sigma * fade)) is None else {"blur": taps}
        if p := self.get_augment_probability(batch.image_count):
            shape = (self.G.img_channels, *self.G.img_size)
            inputs |= draw_augmentation(AugmentSampler(batch.rng.random, count), shape, p, self.recipe.augpipe)
        return inputs

    def get_augment_probability(self, image_count: int) -> float:
        return self.ada.p

    def corrupt_images(self, images: Tensor, inputs: Tensors) -> Tensor:
        if "blur" in inputs:
            images = upfirdn2d(images, inputs["blur"], padding=len(inputs["blur"]) // 2)
        return apply_augmentation(images, inputs)

    def compute_logits(self, images: Tensor, c: Tensor, inputs: Tensors, batch_count: int = 1) -> Tensor:
        assert self.D is not None
        return self.D(self.corrupt_images(images, inputs), c, batch_count=batch_count)

    def get_running_statistics(self) -> list[Tensor]:
        return list(self._get_path_length_state().values())

    def get_counters(self) -> list[Tensor]:
        return [self.ada.signs]

    def finish_iteration(self, iteration: int) -> None:
        self.ada.update_probability(iteration)

    def get_progress(self) -> dict[str, float]:
        return {"Progress/augment": self.ada.p}

    def get_augment_state(self) -> dict[str, Tensor]:
        return {} if self.recipe.aug == "noaug" else {"p": torch.tensor(float(self.ada.p))}

    def state_dict(self) -> dict[str, Tensor]:
        return self.ada.state_dict() | self._get_path_length_state()

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.ada.load_state_dict(state)
        for name, tensor in self._get_path_length_state().items():
            tensor.copy_(state[name])

    def _get_path_length_state(self) -> dict[str, Tensor]:
        return {"pl_mean": self.pl_mean} if self.recipe.pl_weight else {}


def build_blur_filter(sigma: float) -> Tensor | None:
    """Keeps the early discriminator from focusing on high frequencies (Karras et al. 2021, Section 3.2)."""
    radius = math.floor(3 * sigma)
    if radius < 1:
        return None
    taps = torch.exp2(-(torch.arange(-radius, radius + 1) / sigma).square())
    return taps / taps.sum()


def compute_gradient_penalty(logits: Tensor, images: Tensor) -> Tensor:
    """The squared norm of each logit's gradient (Mescheder et al. 2018, Equation 9)."""
    return _differentiate(logits.sum(), images).square().sum((1, 2, 3))


def _differentiate(output: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(output * INNER_SCALE, x, create_graph=True)[0] / INNER_SCALE


def _get_real_inputs(batch: MicroBatch) -> dict[str, Tensor]:
    return {"pixels": batch.pixels, "labels": batch.labels}


def get_scores(kind: str, logits: Tensor) -> dict[str, Tensor]:
    return {f"Loss/scores/{kind}": logits, f"Loss/signs/{kind}": logits.detach().sign()}
