"""The projected objective: discriminators on a frozen backbone's features, and optionally one on the pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aliasfree.images import from_pixels
from dnnlib.errors import UserError
from torch_utils import devices
from torch_utils.graphs import Tensors
from training.components.projected.gaussian import GaussianDiscriminator
from training.components.projected.head import Head
from training.components.projected.mixing import FeatureMixer
from training.recipes.adversarial import AdversarialObjective, get_scores
from training.recipes.base import RecipeContext
from training.recipes.objective import Adam, Loss, MicroBatch, Phase
from training.recipes.projected import ProjectedRecipe

PER_IMAGE_INPUTS = ("warp", "color", "background")


class ProjectedObjective(AdversarialObjective):
    """One phase steps all networks, so that they share the passes through the generator and the backbone."""

    recipe: ProjectedRecipe

    def __init__(self, recipe: ProjectedRecipe, context: RecipeContext) -> None:
        super().__init__(recipe, context)
        config, self.backbone = context.config, recipe.load_backbone(context.config.G)
        examples = self.backbone(torch.rand(1, 3, *self.G.img_size) * 2 - 1)
        self.mixer = FeatureMixer(examples)
        shapes = [x.shape[1:] for x in self.mixer.mix_channels(examples)]
        self.gaussians = [GaussianDiscriminator(shape[0]) for shape in shapes]
        self.heads = [Head(shape, config.model.cmax, self.G.c_dim) for shape in shapes]
        self.networks.update(
            {"mixer": self.mixer, "gaussians": nn.ModuleList(self.gaussians), "heads": nn.ModuleList(self.heads)}
        )
        self.optimizers["heads"] = Adam(recipe.dlr)
        self.backbone.to(self.pl_mean.device)
        self._is_reduced = config.has_reduced_layers

    def list_phases(self) -> list[Phase]:
        networks = "G", "heads", *["D"] * bool(self.recipe.pixel_weight)
        regularizers = [phase for phase in super().list_phases() if phase.name.endswith("reg")]
        return [Phase("main", networks, self.draw_inputs, self.compute_loss), *regularizers]

    def draw_inputs(self, batch: MicroBatch) -> Tensors:
        inputs = dict(self.draw_discriminator_inputs(batch))
        if self.G.img_channels == 4:
            inputs["background"] = torch.from_numpy(batch.rng.random((2 * len(batch.pixels), 3, 1, 1), np.float32))
        return inputs

    def compute_loss(self, inputs: Tensors) -> Loss:
        """The sum of all networks' losses, each of which is constant in the other networks' parameters."""
        generated, (fake_inputs, real_inputs) = self.generate_images(inputs, update_emas=True)[0], _split_inputs(inputs)
        fake_images = self.corrupt_images(generated, fake_inputs)
        real_images = self.corrupt_images(from_pixels(inputs["pixels"]), real_inputs)
        fake, real = self._extract_features(fake_images, fake_inputs), self._extract_features(real_images, real_inputs)
        gaussian_loss = torch.stack([D(*pair) for D, *pair in zip(self.gaussians, real, fake, strict=True)]).sum()
        G_loss, D_loss, stats = self._compute_hinge_losses(real, fake, inputs)
        G_loss = G_loss + self.recipe.gaussian_weight * gaussian_loss
        if self.D is not None:
            pixel_loss = self.loss.compute_generator_loss(_call_frozen(self.D, fake_images, inputs["c"]), generated)
            logits = self.D(real_images, inputs["labels"]), self.D(fake_images.detach(), inputs["c"])
            G_loss = G_loss + self.recipe.pixel_weight * pixel_loss.mean()
            D_loss = D_loss + self.loss.compute_discriminator_loss(*logits).mean()
        return Loss(G_loss + D_loss, {"Loss/G/loss": G_loss, "Loss/D/loss": D_loss, **stats})

    def finish_iteration(self, iteration: int) -> None:
        super().finish_iteration(iteration)
        for head in self.heads:
            head.update_spectral_norms()
        for gaussian in self.gaussians:
            gaussian.update_fits(iteration)

    def state_dict(self) -> dict[str, Tensor]:
        return super().state_dict() | {"backbone_sha256": self._get_backbone_digest()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if not torch.equal(state["backbone_sha256"].cpu(), self._get_backbone_digest()):
            raise UserError(
                f"This run was trained with other weights of {self.backbone.name}, whose SHA-256 is "
                f"{bytes(state['backbone_sha256'].tolist()).hex()}. Name that file with `backbone_weights=FILE`."
            )
        super().load_state_dict(state)

    def _get_backbone_digest(self) -> Tensor:
        return torch.tensor(list(bytes.fromhex(self.backbone.sha256)), dtype=torch.uint8)

    def _extract_features(self, images: Tensor, inputs: Tensors) -> list[Tensor]:
        if "background" in inputs:  # A random color makes the transparency visible to a backbone of RGB images.
            images = torch.lerp(inputs["background"] * 2 - 1, images[:, :3], (images[:, 3:] + 1) / 2)
        dtype = devices.get_reduced_dtype(images.device) if self._is_reduced else torch.float32
        with torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
            features = self.backbone(images)
        return self.mixer.mix_channels(features)

    def _compute_hinge_losses(
        self, real: Sequence[Tensor], fake: Sequence[Tensor], inputs: Tensors
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The generator's loss and the heads' loss, both summed over the heads, and the scores for the log."""
        rows = []
        for head, real_x, fake_x in zip(
            self.heads, self.mixer.mix_scales(real), self.mixer.mix_scales(fake), strict=True
        ):
            real_logits, fake_logits = head(real_x, inputs["labels"]), head(fake_x.detach(), inputs["c"])
            losses = -_call_frozen(head, fake_x, inputs["c"]), F.relu(1 - real_logits) + F.relu(1 + fake_logits)
            rows.append(torch.stack([*losses, real_logits, fake_logits]).mean(2))
        G_losses, D_losses, real_scores, fake_scores = torch.stack(rows, dim=1)  # Each is [heads, batch].
        self.ada.record_logits(real_scores)
        stats = get_scores("real", real_scores) | get_scores("fake", fake_scores)
        return G_losses.mean(1).sum(), D_losses.mean(1).sum(), stats


def _split_inputs(inputs: Tensors) -> list[Tensors]:
    """The inputs for the generated images, and those for the real ones."""
    return [
        {name: x.chunk(2)[index] if name in PER_IMAGE_INPUTS else x for name, x in inputs.items()} for index in (0, 1)
    ]


def _call_frozen(network: nn.Module, *arguments: Any) -> Tensor:
    parameters = {name: parameter.detach() for name, parameter in network.named_parameters()}
    return torch.func.functional_call(network, parameters, arguments)
