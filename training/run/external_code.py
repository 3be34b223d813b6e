"""Records the methods from outside this project that a run uses, so that it never resumes with the stock ones."""

import inspect
from collections.abc import Mapping

from aliasfree.families import FamilyConfig
from dnnlib.errors import UserError
from training.components.updater import Updater
from training.recipes.base import Recipe
from training.recipes.losses import AdversarialLoss
from training.recipes.objective import Objective

_OWN_PACKAGES = ("aliasfree", "training")


def find_external_code(updater: Updater) -> dict[str, str]:
    """Each public method of ours that a subclass or a patch has replaced, as `ROLE.METHOD`, with its replacement."""
    config = updater.config
    objects = {"model": config.G, "recipe": config.recipe, "objective": updater.objective}
    methods = {}
    for role, instance in (objects | config.recipe.build_plugins()).items():
        own_classes = [cls for cls in type(instance).__mro__ if _is_own(cls)]
        for name in sorted({name for cls in own_classes for name in vars(cls) if not name.startswith("_")}):
            function = inspect.getattr_static(instance, name, None)
            if inspect.isfunction(function) and not _is_own(function):
                methods[f"{role}.{name}"] = f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"
    return methods


def check_external_code(stored: Mapping[str, str], updater: Updater) -> None:
    for key in sorted(stored.keys() - find_external_code(updater).keys()):
        raise UserError(
            f"This run was trained with {stored[key]} as its {key}, and would now get the built-in one. "
            "Resume it from the program that defines it, or fork it with `outdir`."
        )


def list_patched_methods() -> frozenset[str]:
    """The methods that have been replaced on our own classes in this process, as `CLASS.METHOD`."""
    classes: list[type] = [FamilyConfig, Recipe, Objective, AdversarialLoss]
    for cls in classes:
        classes.extend(filter(_is_own, cls.__subclasses__()))
    return frozenset(
        f"{cls.__name__}.{name}"
        for cls in classes
        for name, value in vars(cls).items()
        if not name.startswith("_") and inspect.isfunction(value) and not _is_own(value)
    )


def check_patched_methods(expected: frozenset[str]) -> None:
    """A worker process has only the patches that importing the main script applies."""
    for name in sorted(expected - list_patched_methods()):
        raise UserError(
            f"{name} is patched in the main process, but not in its workers. "
            "Apply the patch at the top level of the script, or register a subclass instead."
        )


def _is_own(definition: object) -> bool:
    """`functools.wraps` copies a function's `__module__`, but not its globals."""
    module_name = getattr(definition, "__globals__", {}).get("__name__", definition.__module__)
    return str(module_name).partition(".")[0] in _OWN_PACKAGES
