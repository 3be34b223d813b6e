"""Behavior that all commands share: argument checks, terminal logging, and errors without a traceback."""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import Any, TextIO, cast

import click

from aliasfree.parameters import parse_path
from dnnlib.console import escape_control_characters
from dnnlib.errors import UserError
from dnnlib.terminal import TerminalConfig, log_to_terminal, translate_parameters

# The library's parameters whose flags have other names.
_PARAMETER_ALIASES = {
    "label": "class",
    "labels": "class",
    "edits": "edit",
    "sources": "seeds",
    "class_index": "class",
    "truncation_psi": "trunc",
    "G": "network",
    "names": "metrics",
    "neighbors": "neighbours",
}
_PATH_METAVARS = {"DIR", "FILE", "PATH", "PRESET", "SOURCE"}
_OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory")
_UNKNOWN_HOME_MESSAGE = "Could not determine home directory"  # Of the `RuntimeError` from `Path.expanduser`.
_INDIRECT_PATH_SOURCES = "a preset, a checkpoint or an environment variable"


class Command(click.Command):
    """A parameter is checked as a path if it is positional or has one of `_PATH_METAVARS`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.context_settings = {"help_option_names": ["-h", "--help"], "max_content_width": 120}

    def parse_args(self, context: click.Context, arguments: list[str]) -> list[str]:
        with convert_user_errors():
            if not context.resilient_parsing:
                self._check_arguments(context, arguments)
            return super().parse_args(context, arguments)

    def invoke(self, context: click.Context) -> Any:
        with configure_terminal(self._list_flags()), convert_user_errors():
            return super().invoke(context)

    def _list_flags(self) -> dict[str, str]:
        """The flag of each parameter that the library's messages may name."""
        long_flags = [flag for parameter in self.params for flag in parameter.opts if flag.startswith("--")]
        flags = {flag.removeprefix("--").replace("-", "_"): flag for flag in long_flags}
        return flags | {name: flags[alias] for name, alias in _PARAMETER_ALIASES.items() if alias in flags}

    def _check_arguments(self, context: click.Context, arguments: list[str]) -> None:
        """Check the raw strings, since conversion drops repeated flags and turns an empty path into `.`."""
        values, _, occurrences = self.make_parser(context).parse_args(list(arguments))
        if self.get_help_option(context) in occurrences:
            return
        for parameter, count in Counter(occurrences).items():
            if count > 1 and not parameter.multiple:
                raise click.UsageError(f"{' / '.join(parameter.opts)} is given {count} times. Give it once.", context)
            value = values.get(parameter.name or "")
            for text in value if isinstance(value, list | tuple) else [value]:
                try:
                    if isinstance(text, str):
                        _check_value(parameter, text)
                except ValueError as error:
                    raise click.BadParameter(str(error), context, parameter) from error


def _check_value(parameter: click.Parameter, text: str) -> None:
    if not text.strip():
        raise ValueError("it is empty. Give a value, or omit it.")
    if "\0" in text:
        raise ValueError(f"'{text}' contains a NUL character. Remove it.")
    is_path = isinstance(parameter, click.Argument) or parameter.metavar in _PATH_METAVARS
    if is_path and not text.startswith(("http://", "https://")):
        parse_path(text)


@contextmanager
def convert_user_errors() -> Iterator[None]:
    """Convert the errors that bad input causes to `ClickException`, with a message that is safe to print."""
    try:
        with _convert_errors():
            yield
    except click.ClickException as error:
        message = re.sub(r"\d{100,}", lambda match: f"{match[0][:12]}... ({len(match[0]):,} digits)", error.message)
        error.message = escape_control_characters(message)  # type: ignore[misc]
        raise


@contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise click.ClickException(translate_parameters(str(error))) from error
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = f"{error.strerror}: {error.filename}" if error.filename else str(error)
        raise click.ClickException(f"{cause}. Check the path, its permissions and the free space.") from error
    except (MemoryError, RuntimeError, ValueError) as error:
        if isinstance(error, MemoryError) or any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES):
            message = "Out of memory. Use a smaller batch (--batch-gpu in training) or model."
        elif _UNKNOWN_HOME_MESSAGE in str(error):
            message = f"A path in {_INDIRECT_PATH_SOURCES} starts with ~ and an unknown user. Use an absolute path."
        elif re.search("embedded null (byte|character)", str(error)):
            message = f"A path in {_INDIRECT_PATH_SOURCES} contains a NUL character. Remove it."
        else:
            raise
        raise click.ClickException(message) from error


class _EscapingStream:
    """A text stream that escapes control characters, and characters that its encoding lacks."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"
        self._stream.write(escape_control_characters(text).encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        if name == "buffer":  # click would write to it directly.
            raise AttributeError(name)
        return getattr(self._stream, name)


@contextmanager
def configure_terminal(flags: Mapping[str, str] | None = None) -> Iterator[None]:
    """Print log records, and escape control characters on stdout."""
    escaping = redirect_stdout(cast(TextIO, _EscapingStream(sys.stdout))) if sys.stdout else nullcontext()
    with log_to_terminal(TerminalConfig(flags=flags or {})), escaping:
        yield
