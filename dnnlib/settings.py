"""Typed, validated, immutable configuration."""

import difflib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from dnnlib.errors import UserError


class Settings(BaseModel):
    """A record of settings in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    if not TYPE_CHECKING:  # mypy derives each subclass's signature from its fields.

        def __init__(self, /, **values: Any) -> None:
            try:
                super().__init__(**values)
            except ValidationError as error:
                raise UserError(f"{type(self).__name__}: {self._format_error(error.errors()[0])}") from None

        __init__.__pydantic_base_init__ = True  # Otherwise nested validation would call it, and lose the key's path.

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: str) -> Self:
        """Validate `values`, which came from `source`, and format the first error for a user."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UserError(f"{source}: {cls._format_error(error.errors()[0])}") from None

    @classmethod
    def _format_error(cls, error: Mapping[str, Any]) -> str:
        key = ".".join(map(str, error["loc"]))
        if error["type"] == "value_error":
            return str(error["ctx"]["error"])
        if error["type"] == "missing":
            return f"'{key}' is missing."
        if error["type"] != "extra_forbidden":
            return f"'{key}' is {error['input']!r:.80}. {error['msg']}."
        known = cls._list_keys()
        leaf = str(error["loc"][-1]).lower()
        close = [name for name in known if name.rpartition(".")[2] == leaf] or difflib.get_close_matches(key, known, 1)
        remedy = f"Did you mean '{close[0]}'?" if close else f"The keys are: {', '.join(known)}."
        return f"unknown key '{key}'. {remedy}"

    @classmethod
    def _list_keys(cls) -> list[str]:
        keys = []
        for name, field in cls.model_fields.items():
            annotation = field.annotation
            nested = isinstance(annotation, type) and issubclass(annotation, Settings) and annotation._list_keys()
            keys += [f"{name}.{key}" for key in nested] if nested else [name]
        return keys
