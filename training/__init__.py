"""Training from Python, and the classes that an extension builds on.

The names are imported on first use, so that the command line can read the options without importing PyTorch.
"""

from typing import TYPE_CHECKING, Any

from dnnlib.lazy import import_attribute

if TYPE_CHECKING:
    from training.api import Run, describe_training, train
    from training.recipes.adversarial import AdversarialObjective
    from training.recipes.base import Recipe, RecipeContext, register_recipe
    from training.recipes.losses import AdversarialLoss, register_loss
    from training.recipes.objective import Adam, Loss, MicroBatch, Objective, Phase
    from training.recipes.stylegan import StyleGanRecipe

__all__ = [
    "Adam",
    "AdversarialLoss",
    "AdversarialObjective",
    "Loss",
    "MicroBatch",
    "Objective",
    "Phase",
    "Recipe",
    "RecipeContext",
    "Run",
    "StyleGanRecipe",
    "describe_training",
    "register_loss",
    "register_recipe",
    "train",
]
_MODULES = ("recipes.base", "recipes.stylegan", "recipes.losses", "recipes.objective", "recipes.adversarial", "api")


def __getattr__(name: str) -> Any:
    return import_attribute(__name__, name, __all__, _MODULES)


def __dir__() -> list[str]:
    return __all__
