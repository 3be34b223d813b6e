"""Classes by name: built in, registered by a decorator, or provided by an installed package's entry point."""

from collections.abc import Callable, Mapping
from importlib import import_module, metadata

from dnnlib.errors import UserError


class Registry[Base]:
    """A name from a file only selects among classes that the user has imported or installed."""

    def __init__(self, kind: str, entry_point_group: str, builtin_modules: Mapping[str, str]) -> None:
        """`builtin_modules` gives the module that registers each built-in name. It is imported on first use."""
        self._kind, self._group, self._builtin_modules = kind, entry_point_group, builtin_modules
        self._classes: dict[str, type[Base]] = {}

    def register[Class: type](self, name: str) -> Callable[[Class], Class]:
        """A class may be registered again under its own name, as when a notebook cell is run twice."""

        def decorate(cls: Class) -> Class:
            is_reserved = self._builtin_modules.get(name, cls.__module__) != cls.__module__
            if is_reserved or self._classes.get(name, cls).__qualname__ != cls.__qualname__:
                raise UserError(f"There is already a {self._kind} '{name}'. Give {cls.__qualname__} another name.")
            self._classes[name] = cls
            return cls

        return decorate

    def get_class(self, name: str) -> type[Base]:
        if name in self._builtin_modules:
            import_module(self._builtin_modules[name])
        elif name not in self._classes:
            for entry_point in metadata.entry_points(group=self._group, name=name):
                self._load_entry_point(entry_point)
        if name not in self._classes:
            raise UserError(
                f"There is no {self._kind} {name!r:.80}. Install the package that provides it, import the module that "
                f"registers it, or choose from {', '.join(self.list_names())}."
            )
        return self._classes[name]

    def get_name(self, cls: type) -> str:
        for name, registered in self._classes.items():
            if (registered.__module__, registered.__qualname__) == (cls.__module__, cls.__qualname__):
                return name
        raise UserError(f"{cls.__qualname__} is not registered as a {self._kind}. Decorate it with its own name.")

    def list_names(self) -> list[str]:
        return sorted({*self._builtin_modules, *self._classes, *metadata.entry_points(group=self._group).names})

    def _load_entry_point(self, entry_point: metadata.EntryPoint) -> None:
        try:
            entry_point.load()
        except (ImportError, AttributeError) as error:
            raise UserError(
                f"Cannot import the {self._kind} '{entry_point.name}' from {entry_point.value}: {error}. "
                "Reinstall its package."
            ) from error
