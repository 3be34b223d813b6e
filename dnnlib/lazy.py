"""Exports of a package that are imported on first use, so that the command line starts without PyTorch."""

from collections.abc import Collection, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def import_attribute(package: str, name: str, exports: Collection[str], modules: Sequence[str]) -> Any:
    """A package's `__getattr__`: one of `exports` from the first of `modules` that has it, or a submodule."""
    for module_name in modules if name in exports else ():
        if hasattr(module := import_module(f"{package}.{module_name}"), name):
            return getattr(module, name)
    if name.isidentifier() and find_spec(f"{package}.{name}"):
        return import_module(f"{package}.{name}")
    raise AttributeError(f"module '{package}' has no attribute '{name}'")
