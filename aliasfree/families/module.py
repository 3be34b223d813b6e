"""A family from any module that is called as `module(z, c)`."""

from pydantic import Field
from torch import nn

from aliasfree.families.gan import GanConfig
from aliasfree.networks.wrapper import IdentityMapping, ModuleSynthesis


class ModuleConfig(GanConfig):
    """Its W latent is `z` followed by `c`, so that videos, projection and the viewer work as for any GAN."""

    z_dim: int = Field(128, ge=1, le=1 << 13)

    def get_w_dim(self) -> int:
        return self.z_dim + self.c_dim

    def build_module(self) -> nn.Module:
        """It maps `z`, `[batch, z_dim]`, and `c`, `[batch, c_dim]`, to `[batch, img_channels, *img_size]` in -1..1."""
        raise NotImplementedError(f"{type(self).__qualname__} must define build_module().")

    def build_synthesis(self) -> ModuleSynthesis:
        return ModuleSynthesis(self, self.build_module())

    def build_mapping(self, num_ws: int) -> IdentityMapping:
        return IdentityMapping(self.z_dim, self.c_dim)
