"""What a recipe provides, and the registry of recipes. This module does not import PyTorch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from dnnlib.registry import Registry
from dnnlib.settings import Settings
from training.config.fields import declare_option
from training.config.groups import DEFAULT_BATCH

if TYPE_CHECKING:
    from aliasfree.data import Labels
    from aliasfree.families import FamilyConfig
    from aliasfree.networks import BaseGenerator, Discriminator
    from training.config.resolved import ResolvedConfig
    from training.recipes.objective import Objective


@dataclass(frozen=True)
class RecipeContext:
    """What an objective is built from. The networks are on the training device."""

    G: "BaseGenerator"
    D: "Discriminator | None"
    config: "ResolvedConfig"
    labels: "Labels | None"


class Recipe(Settings):
    """The settings of a way to train. Each field is a preset key and a keyword argument of `training.train`."""

    recipe: str | None = declare_option(
        None, "stylegan, projected, r3gan or a registered recipe.", metavar="NAME", default_text="the family's"
    )

    default_batch: ClassVar[int] = DEFAULT_BATCH  # Is rounded up to suit the GPUs.
    defaults: ClassVar[Mapping[str, Any]] = {}  # Of any option. A preset and the user override them.
    generator_defaults: ClassVar[Mapping[str, Any]] = {}  # Of `generator`, for the families that have the key.
    fine_tuning_defaults: ClassVar[Mapping[str, Any]] = {}  # Apply unless the user sets the key.
    fine_tuning_overrides: ClassVar[Mapping[str, Any]] = {}  # Apply whatever the preset says.

    def build(self, context: RecipeContext) -> "Objective":
        """Called with PyTorch's generator seeded, so that networks built here are reproducible."""
        raise NotImplementedError(f"{type(self).__qualname__} must define build(context).")

    def get_group_size(self) -> int:
        """A micro-batch is a multiple of this."""
        return 1

    def get_discriminator_settings(self) -> dict[str, Any] | None:
        """Fields of `DiscriminatorConfig` beyond the model options, or None for no such discriminator."""
        return None

    def resolve_defaults(self, G: "FamilyConfig", batch: int) -> dict[str, Any]:
        """Values for the options that are None or that nobody has set."""
        return {}

    def resolve_changes(self, given: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        """Further values that follow when a stored run is resumed with `changes`."""
        return {}

    def check_config(self, config: "ResolvedConfig") -> None:
        """Raise `UserError` for a configuration that cannot train, before anything is written."""

    def check_resources(self, config: "ResolvedConfig") -> None:
        """The same for the files that `build` reads, which may be downloaded. A dry run omits this."""

    def estimate_activation_bytes(self, G: "FamilyConfig") -> int:
        """What the recipe's own networks keep for the backward pass, for each image."""
        return 0

    def find_inapplicable_options(self) -> dict[str, str]:
        """The keys that have no effect, each with the reason."""
        return {}

    def get_key_settings(self) -> dict[str, Any]:
        """The settings for the run's summary. The first is also part of the run directory's name."""
        return {}

    def build_plugins(self) -> dict[str, Settings]:
        """The other registered objects that the recipe uses, by role."""
        return {}


GAN_RECIPES = "stylegan", "projected", "r3gan"
RECIPES = Registry[Recipe](
    "recipe",
    "aliasfree.recipes",
    {name: f"training.recipes.{name}" for name in (*GAN_RECIPES, "diffusion")},
)
register_recipe = RECIPES.register
