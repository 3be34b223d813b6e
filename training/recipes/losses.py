"""Adversarial losses, and their registry."""

import torch.nn.functional as F
from torch import Tensor

from dnnlib.registry import Registry
from dnnlib.settings import Settings


class AdversarialLoss(Settings):
    """Maps `[batch, 1]` logits, which are high for real images, to a loss whose mean is minimized.

    Its fields are set through the option `loss_settings`.
    """

    def compute_generator_loss(self, fake_logits: Tensor, images: Tensor) -> Tensor:
        """`images` are the generated ones, before augmentation."""
        raise NotImplementedError(f"{type(self).__qualname__} must define compute_generator_loss.")

    def compute_discriminator_loss(self, real_logits: Tensor, fake_logits: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__qualname__} must define compute_discriminator_loss.")


LOSSES = Registry[AdversarialLoss]("loss", "aliasfree.losses", {"logistic": __name__})
register_loss = LOSSES.register


@register_loss("logistic")
class LogisticLoss(AdversarialLoss):
    """The non-saturating loss of Goodfellow et al. 2014."""

    def compute_generator_loss(self, fake_logits: Tensor, images: Tensor) -> Tensor:
        return F.softplus(-fake_logits)

    def compute_discriminator_loss(self, real_logits: Tensor, fake_logits: Tensor) -> Tensor:
        return F.softplus(fake_logits) + F.softplus(-real_logits)
