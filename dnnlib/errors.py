"""Exceptions for invalid input."""

from importlib.util import find_spec


class UserError(ValueError):
    """Invalid input. The message names the cause and the remedy, and commands print it without a traceback."""


class FormatError(UserError):
    """A file's contents are invalid. The message is the reason only; the caller adds the path and the remedy."""


class PathError(UserError, OSError):
    """The operating system rejected a path: it is missing, of the wrong type, too long or not permitted."""


def require_extra(extra: str, *modules: str) -> None:
    """Each of `modules` has its distribution's name. Our own name would install whatever an index has under it."""
    if missing := [name for name in modules if find_spec(name) is None]:
        raise UserError(f"This needs the {extra} extra. To get it, run: pip install {' '.join(missing)}")
