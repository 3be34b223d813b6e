"""The R3GAN recipe (Huang et al. 2024). The command line is generated from it, so PyTorch is imported late."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from dnnlib.errors import UserError
from training.config.fields import declare_option
from training.recipes.base import RecipeContext, register_recipe
from training.recipes.stylegan import StyleGanRecipe

if TYPE_CHECKING:
    from training.config.resolved import ResolvedConfig
    from training.recipes.objective import Objective


@register_recipe("r3gan")
class R3GanRecipe(StyleGanRecipe):
    """The relativistic pairing loss, with R1 and R2 at every iteration, and schedules in place of ADA."""

    burn_in_kimg: float = declare_option(2000, "Length of the r3gan recipe's schedules.", metavar="KIMG", ge=0)

    fixed_p: ClassVar[float] = 0.3
    defaults: ClassVar[Mapping[str, Any]] = {"aug": "fixed"}
    fine_tuning_defaults: ClassVar[Mapping[str, Any]] = {"burn_in_kimg": 100}

    def build(self, context: RecipeContext) -> "Objective":
        from training.recipes.relativistic import RelativisticObjective

        return RelativisticObjective(self, context)

    def check_config(self, config: "ResolvedConfig") -> None:
        super().check_config(config)
        if self.aug == "ada":
            raise UserError("ADA reads the signs of logits, which a relativistic loss leaves open. Use `aug=fixed`.")

    def find_inapplicable_options(self) -> dict[str, str]:
        keys = "loss", "loss_settings", "r1_interval", "ada_kimg"
        return super().find_inapplicable_options() | dict.fromkeys(keys, "with `recipe=r3gan`")
