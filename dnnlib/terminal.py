"""Prints log records, with parameters spelled as the caller types them."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from dnnlib.console import escape_control_characters

_PACKAGES = ("aliasfree", "aliasfree_cli", "metrics", "training")


@dataclass(frozen=True)
class TerminalConfig:
    level: int = logging.INFO
    flags: Mapping[str, str] = field(default_factory=dict)  # The command-line flag of each parameter.

    def translate_parameters(self, message: str) -> str:
        """Messages name a parameter as `name` or `name=value`, in backticks. A command shows its flag instead."""

        def translate(match: re.Match[str]) -> str:
            return self.flags[match[1]] + (match[2] or "") if match[1] in self.flags else match[0]

        return re.sub(r"`(\w+)(=[^`]*)?`", translate, message)


class _TerminalHandler(logging.Handler):
    def __init__(self, config: TerminalConfig) -> None:
        super().__init__(config.level)
        self.config = config

    def emit(self, record: logging.LogRecord) -> None:
        # The streams are looked up for each record, because a live progress bar replaces them.
        stream = sys.stderr if record.levelno >= logging.WARNING else sys.stdout
        with suppress(OSError):  # A closed terminal must not prevent a run from saving.
            print(escape_control_characters(format_record(record)), file=stream, flush=True)


def format_record(record: logging.LogRecord) -> str:
    prefix = "Error: " if record.levelno >= logging.ERROR else "Warning: " * (record.levelno >= logging.WARNING)
    return prefix + translate_parameters(logging.Formatter().format(record))


def translate_parameters(message: str) -> str:
    return (get_terminal_config() or TerminalConfig()).translate_parameters(message)


def get_terminal_config() -> TerminalConfig | None:
    """That of the enclosing `log_to_terminal`, if any."""
    return next((handler.config for handler in _list_handlers()), None)


@contextmanager
def log_to_terminal(config: TerminalConfig) -> Iterator[None]:
    """Print log records and Python's warnings, unless an enclosing block does so already."""
    if get_terminal_config():
        yield
        return
    handler, levels = _TerminalHandler(config), {name: logging.getLogger(name).level for name in _PACKAGES}
    for name in _PACKAGES:
        logging.getLogger(name).setLevel(logging.INFO)
    logging.getLogger().addHandler(handler)
    logging.captureWarnings(True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")  # About unusual metadata, and they name no file.
            yield
    finally:
        logging.captureWarnings(False)
        logging.getLogger().removeHandler(handler)
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)


@contextmanager
def set_terminal_level(level: int) -> Iterator[None]:
    levels = {handler: handler.level for handler in _list_handlers()}
    for handler in levels:
        handler.setLevel(level)
    try:
        yield
    finally:
        for handler, previous in levels.items():
            handler.setLevel(previous)


def _list_handlers() -> list[_TerminalHandler]:
    return [handler for handler in logging.getLogger().handlers if isinstance(handler, _TerminalHandler)]
