"""All options of a run: grouped in the code, and flat where users type them and where they are stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import create_model
from pydantic.fields import FieldInfo

from aliasfree.families import FAMILIES, FamilyConfig
from dnnlib.errors import UserError
from dnnlib.settings import Settings
from training.config.fields import Mutability, get_spec
from training.config.groups import (
    GROUPS,
    DataOptions,
    HardwareOptions,
    LoggingOptions,
    ModelOptions,
    OptimizerOptions,
    RunOptions,
)
from training.recipes.base import GAN_RECIPES, RECIPES, Recipe


@dataclass(frozen=True)
class OptionGroups:
    run: RunOptions
    data: DataOptions
    model: ModelOptions
    optimizer: OptimizerOptions
    hardware: HardwareOptions
    logging: LoggingOptions
    recipe: Recipe

    def flatten(self) -> dict[str, Any]:
        return {key: value for name in (*GROUPS, "recipe") for key, value in getattr(self, name).model_dump().items()}

    def get_fields(self) -> dict[str, FieldInfo]:
        return {
            key: field for group in (*GROUPS.values(), type(self.recipe)) for key, field in group.model_fields.items()
        }

    def get_family(self) -> type[FamilyConfig]:
        return FAMILIES.get_class(self.model.model)

    def get_mutability(self, key: str) -> Mutability:
        return get_spec(self.get_fields()[key]).mutability


@dataclass(frozen=True)
class Options(OptionGroups):
    """What a user asks for. None leaves the choice to `resolution.py`."""

    given: dict[str, Any]  # The validated values that a preset or a flag has set.


def parse_options(values: Mapping[str, Any], source: str = "Bad option", **inherited: str) -> Options:
    """`inherited` gives the `model` and the `recipe` of a run or a checkpoint, for `values` that name neither."""
    names = (
        {"model": ModelOptions().model} | inherited | {key: values[key] for key in ("model", "recipe") if key in values}
    )
    family = FAMILIES.get_class(str(names["model"]))
    recipe_name = str(names.get("recipe") or family.default_recipe)
    recipe_class = RECIPES.get_class(recipe_name)
    _check_recipe_keys(values, recipe_name, family.default_recipe)
    flat_class = _build_flat_class(recipe_class, family.get_design_class())
    validated = flat_class.parse(names | dict(recipe_class.defaults) | dict(values) | {"recipe": recipe_name}, source)
    design = validated.model_dump(include={"generator"}, exclude_unset=True)
    flat = validated.model_dump(exclude={"generator"}, exclude_unset=True) | design
    groups = {name: select_group(group, flat, source) for name, group in {**GROUPS, "recipe": recipe_class}.items()}
    return Options(**groups, given={key: flat[key] for key in values})


def select_group(group: type[Settings], values: Mapping[str, Any], source: str) -> Any:
    return group.parse({key: value for key, value in values.items() if key in group.model_fields}, source)


@cache
def _build_flat_class(recipe_class: type[Recipe], design_class: type[Settings]) -> type[Settings]:
    """Validates all keys together, so that an unknown key's error can suggest one from any group."""
    bases: Any = (recipe_class, *GROUPS.values())
    return create_model("FlatOptions", __base__=bases, generator=(design_class, None))


def _check_recipe_keys(values: Mapping[str, Any], recipe_name: str, default_name: str) -> None:
    """Names the recipe that a misplaced key belongs to."""
    own_keys = {key for group in (*GROUPS.values(), RECIPES.get_class(recipe_name)) for key in group.model_fields}
    for name in (default_name, *GAN_RECIPES):
        for key in sorted(RECIPES.get_class(name).model_fields.keys() & values.keys() - own_keys):
            raise UserError(
                f"`{key}` is a setting of the {name} recipe, and this is the {recipe_name} recipe. Omit it."
            )
