"""The modules of the built-in generators and of the discriminator."""

from aliasfree.networks.config import DiscriminatorConfig
from aliasfree.networks.denoiser import Denoiser
from aliasfree.networks.discriminator import Discriminator
from aliasfree.networks.generator import BaseGenerator, Generator, has_mapping

__all__ = ["BaseGenerator", "Denoiser", "Discriminator", "DiscriminatorConfig", "Generator", "has_mapping"]
