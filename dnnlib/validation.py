"""Argument validation for public functions, derived from their type annotations."""

import errno
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import TYPE_CHECKING, Any

from dnnlib.errors import PathError, UserError
from dnnlib.urls import PathSource

if TYPE_CHECKING:
    from pydantic import TypeAdapter

_PATH_ERROR_NAMES = {"EACCES", "EEXIST", "EISDIR", "ELOOP", "ENAMETOOLONG", "ENOENT", "ENOTDIR", "EPERM", "EROFS"}


def validate_arguments[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Raise `UserError` for an argument that does not match its annotation, and for a path that cannot be used.

    An argument annotated as `PathSource` reaches `function` as a `str`.
    """
    signature = inspect.signature(function)

    @wraps(function)
    def call_function(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        bound = signature.bind(*arguments, **keywords)
        for name, value in bound.arguments.items():
            bound.arguments[name] = validate_value(name, value, signature.parameters[name].annotation)
        with translate_path_errors():
            return function(*bound.args, **bound.kwargs)

    return call_function


def validate_value(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` converted to `annotation`, or raise a `UserError` that names the parameter `name`."""
    if annotation == PathSource:
        return _validate_path(name, value)
    from pydantic import ValidationError

    try:
        return _get_adapter(annotation).validate_python(value)
    except ValidationError as error:
        expected = " or ".join(item["msg"].removeprefix("Input should be ") for item in error.errors())
        raise UserError(f"`{name}` is {value!r:.80}, and should be {expected}.") from None


@contextmanager
def translate_path_errors() -> Iterator[None]:
    """Convert an `OSError` that is caused by its path to `PathError`. Others, such as a full disk, are unchanged."""
    try:
        yield
    except OSError as error:
        if errno.errorcode.get(error.errno or 0) not in _PATH_ERROR_NAMES or error.filename is None:
            raise
        raise PathError(f"{error.strerror}: {error.filename!s:.300}. Check the path and its permissions.") from error


def _validate_path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise UserError(f"`{name}` has the type {type(value).__name__}, and should be a str or an os.PathLike.")
    text = os.fsdecode(value)
    if not text.strip() or "\0" in text:
        raise UserError(f"`{name}` {'contains a NUL character' if text.strip() else 'is empty'}. Give a path.")
    return text


@cache
def _get_adapter(annotation: Any) -> "TypeAdapter[Any]":
    from pydantic import ConfigDict, InstanceOf, TypeAdapter

    if hasattr(annotation, "__dataclass_fields__"):  # Pydantic would rebuild it from a dict.
        return TypeAdapter(InstanceOf[annotation])
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False))
