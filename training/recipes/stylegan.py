"""NVIDIA's recipe for StyleGAN2 and StyleGAN3. The command line is generated from it, so PyTorch is imported late."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator

from dnnlib.errors import UserError
from dnnlib.settings import Settings
from training.config.fields import Mutability, declare_option, split_names
from training.recipes.base import Recipe, RecipeContext, register_recipe

if TYPE_CHECKING:
    from aliasfree.families import FamilyConfig
    from training.config.resolved import ResolvedConfig
    from training.recipes.losses import AdversarialLoss
    from training.recipes.objective import Objective

FORK, RESUME = Mutability.FORK, Mutability.RESUME
FIXED_P = 0.2


def _expand_transforms(names: tuple[str, ...]) -> tuple[str, ...]:
    from training.components.augment import parse_transforms

    return parse_transforms(names)


@register_recipe("stylegan")
class StyleGanRecipe(Recipe):
    """An adversarial loss with lazy R1 and path length regularization, and adaptive discriminator augmentation."""

    loss: str = declare_option("logistic", "A registered adversarial loss.", FORK, metavar="NAME")
    loss_settings: dict[str, Any] = declare_option({}, "The loss's own settings.", FORK, has_flag=False)
    gamma: float | None = declare_option(
        None, "Weight of the R1 penalty.", RESUME, default_text="pixels / 1024 / batch", ge=0, le=1e9
    )
    r1_interval: int = declare_option(16, "Iterations between R1 steps.", has_flag=False, ge=1)
    dlr: float = declare_option(0.002, "The discriminator's learning rate.", RESUME, ge=0)
    discriminator: Literal["resnet", "orig"] = declare_option(
        "resnet", "With or without residual connections.", has_flag=False
    )
    mbstd_group: int = declare_option(4, "Images in a minibatch standard deviation.", ge=1)
    freezed: int = declare_option(0, "Freeze this many of the discriminator's first layers.", ge=0)

    aug: Literal["ada", "noaug", "fixed"] = declare_option("ada", "Augmentation mode.", RESUME)
    p: float | None = declare_option(
        None, "Augmentation probability.", RESUME, default_text=f"{FIXED_P} if fixed; ADA starts at 0", ge=0, le=1
    )
    target: float = declare_option(0.6, "ADA's target for the mean sign of real logits.", RESUME, ge=0, le=1)
    augpipe: Annotated[tuple[str, ...], BeforeValidator(split_names), AfterValidator(_expand_transforms)] = (
        declare_option(
            "all", "Transforms, such as blit,geom or xflip,hue.", RESUME, metavar="LIST", validate_default=True
        )
    )
    ada_kimg: float = declare_option(500, "Minimum kimg for ADA to raise p from 0 to 1.", has_flag=False, gt=0)

    mixing: float = declare_option(0, "Probability that a micro-batch mixes styles.", has_flag=False, ge=0, le=1)
    pl_weight: float = declare_option(0, "Weight of the path length penalty.", has_flag=False, ge=0)
    pl_interval: int = declare_option(4, "Iterations between path length steps.", has_flag=False, ge=1)
    blur_sigma: float = declare_option(0, "Initial blur of the discriminator's input.", has_flag=False, ge=0, le=100)
    blur_kimg: float | None = declare_option(
        None, "Kimg until the blur is gone.", default_text="batch * 200 / 32", has_flag=False, ge=0
    )

    fixed_p: ClassVar[float] = FIXED_P
    # A trained model needs no warm-up, and overfits a new data set sooner.
    fine_tuning_defaults: ClassVar[Mapping[str, Any]] = {"ada_kimg": 100}
    fine_tuning_overrides: ClassVar[Mapping[str, Any]] = {"blur_sigma": 0}

    def build(self, context: RecipeContext) -> "Objective":
        from training.recipes.adversarial import AdversarialObjective

        return AdversarialObjective(self, context)

    def build_loss(self) -> "AdversarialLoss":
        from training.recipes.losses import LOSSES

        return LOSSES.get_class(self.loss).parse(self.loss_settings, f"Bad `loss_settings` for '{self.loss}'")

    def build_plugins(self) -> dict[str, Settings]:
        return {"loss": self.build_loss()}

    def get_group_size(self) -> int:
        return self.mbstd_group

    def get_discriminator_settings(self) -> dict[str, Any] | None:
        return {"architecture": self.discriminator, "mbstd_group_size": self.mbstd_group}

    def resolve_defaults(self, G: "FamilyConfig", batch: int) -> dict[str, Any]:
        return {
            "gamma": float(f"{math.prod(G.img_size) / 1024 / batch:.2g}"),  # 2 at 256x256 with a batch of 32.
            "blur_kimg": batch * 200 / 32,
            "p": self.fixed_p if self.aug == "fixed" else 0,
        }

    def resolve_changes(self, given: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        if "p" in changes and changes.get("aug", self.aug) == "ada":
            raise UserError("ADA continues from the p that it has reached, so `p` has no effect. Add `aug=fixed`.")
        values: dict[str, Any] = {"p": self.fixed_p} if changes.get("aug") == "fixed" and "p" not in given else {}
        return values | ({"loss_settings": {}} if "loss" in changes and "loss_settings" not in given else {})

    def check_config(self, config: "ResolvedConfig") -> None:
        import torch

        from aliasfree.networks import Discriminator

        if not config.G.has_mapping:
            raise UserError(f"The {self.recipe} recipe trains GANs, and {config.G.model} is not one. Change `recipe`.")
        if config.D is None:
            return
        with torch.device("meta"):
            layer_count = len(Discriminator(config.D).list_freezable_layers())
        if self.freezed > layer_count:
            raise UserError(
                f"`freezed` is {self.freezed}, and this discriminator has {layer_count} layers that can be frozen. "
                f"Give at most {layer_count}."
            )

    def find_inapplicable_options(self) -> dict[str, str]:
        keys = {"ada": (), "fixed": ("target",), "noaug": ("p", "target", "augpipe")}[self.aug]
        return dict.fromkeys(keys, f"with `aug={self.aug}`")

    def get_key_settings(self) -> dict[str, Any]:
        is_default_loss = self.loss == StyleGanRecipe.model_fields["loss"].default
        return {"gamma": f"{self.gamma:g}", "aug": self.aug} | ({} if is_default_loss else {"loss": self.loss})
