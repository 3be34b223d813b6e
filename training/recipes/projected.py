"""The projected recipe. The command line is generated from it, so PyTorch is imported late."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from training.config.fields import Mutability, declare_option
from training.recipes.base import RecipeContext, register_recipe
from training.recipes.stylegan import StyleGanRecipe

if TYPE_CHECKING:
    from aliasfree.families import FamilyConfig
    from training.components.projected.backbone import Backbone
    from training.config.resolved import ResolvedConfig
    from training.recipes.objective import Objective

PIXEL_OPTIONS = "gamma", "r1_interval", "freezed", "mbstd_group", "discriminator", "loss", "loss_settings"


@register_recipe("projected")
class ProjectedRecipe(StyleGanRecipe):
    """Projected GAN (Sauer et al. 2021), with a Gaussian discriminator beside each trained one."""

    backbone: str = declare_option("efficientnet_lite0.ra_in1k", "The projected recipe's timm model.", metavar="NAME")
    backbone_weights: str | None = declare_option(
        None, "The backbone's weights.", Mutability.FREE, metavar="FILE", default_text="downloaded"
    )
    gaussian_weight: float = declare_option(
        10, "Weight of the Gaussian discriminators' loss.", Mutability.RESUME, has_flag=False, ge=0, le=1e6
    )
    pixel_weight: float = declare_option(0, "Weight of a pixel discriminator beside the projected ones.", ge=0, le=1e6)

    default_batch: ClassVar[int] = 8
    # The heads recognize nearly every real image, so ADA raises p steadily to 1, which is DiffAugment without cutout.
    defaults: ClassVar[Mapping[str, Any]] = {
        "augpipe": "xint,brightness,contrast,saturation",
        "ada_kimg": 100,
        "magnitude_kimg": 2,
    }
    generator_defaults: ClassVar[Mapping[str, Any]] = {"z_dim": 64}  # As in StyleGAN-XL (Sauer et al. 2022).

    def build(self, context: RecipeContext) -> "Objective":
        from training.recipes.projected_objective import ProjectedObjective

        return ProjectedObjective(self, context)

    def load_backbone(self, G: "FamilyConfig") -> "Backbone":
        from training.components.projected.backbone import Backbone

        return Backbone(self.backbone, G.img_size).load_weights(self.backbone_weights)

    def get_group_size(self) -> int:
        return super().get_group_size() if self.pixel_weight else 1

    def get_discriminator_settings(self) -> dict[str, Any] | None:
        return super().get_discriminator_settings() if self.pixel_weight else None

    def resolve_defaults(self, G: "FamilyConfig", batch: int) -> dict[str, Any]:
        """A narrow generator takes a higher learning rate."""
        glr = min(max(0.64 / getattr(G, "channel_max", 512), 0.0025), 0.01)
        return super().resolve_defaults(G, batch) | {"glr": glr}

    def check_resources(self, config: "ResolvedConfig") -> None:
        self.load_backbone(config.G)

    def estimate_activation_bytes(self, G: "FamilyConfig") -> int:
        from training.components.projected.backbone import Backbone

        return Backbone(self.backbone, G.img_size).estimate_activation_bytes()

    def find_inapplicable_options(self) -> dict[str, str]:
        keys = () if self.pixel_weight else PIXEL_OPTIONS
        return super().find_inapplicable_options() | dict.fromkeys(keys, "without `pixel_weight`")

    def get_key_settings(self) -> dict[str, Any]:
        pixel_settings = {"pixel_weight": f"{self.pixel_weight:g}", "gamma": f"{self.gamma:g}"}
        return {"backbone": self.backbone, "aug": self.aug} | (pixel_settings if self.pixel_weight else {})
