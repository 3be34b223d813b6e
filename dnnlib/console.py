"""Terminal output: progress, and escaping of control characters."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

PLAIN_INTERVAL = 30  # Seconds between progress lines when there is no terminal.
# C0 except tab and newline, DEL, C1, bidirectional controls, line and paragraph separators, and lone surrogates, which
# stand for the undecodable bytes of a file name.
_CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def escape_control_characters(text: str) -> str:
    """Replace control characters, except newlines and tabs, with their Python escape sequences."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def show_progress(
    label: str, total: float | None, done: int = 0, enabled: bool = True
) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a live bar. Without a terminal, it prints every `PLAIN_INTERVAL` seconds."""
    label = escape_control_characters(label)
    if not (enabled and sys.stdout.isatty() and sys.stderr.isatty()):
        yield _make_plain_progress(label, total if enabled else None, done)
        return
    display = _get_display()
    task = display.add_task(label, total=total, completed=done)
    display.start()
    try:
        yield lambda amount: display.advance(task, amount)
    finally:
        display.remove_task(task)
        if not display.tasks:
            display.stop()


def track_progress[Item](items: Iterable[Item], label: str, total: int) -> Iterator[Item]:
    """Yield `items`, and advance a progress bar after each."""
    with show_progress(label, total) as advance:
        for item in items:
            yield item
            advance(1)


@cache
def _get_display() -> "Progress":
    """The one live display, which nested bars share."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        "left",
        console=Console(stderr=True, soft_wrap=True, highlight=False),
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=600,
    )


def _make_plain_progress(label: str, total: float | None, initial_count: float) -> Callable[[float], None]:
    start_time = print_time = time.monotonic()
    done = initial_count

    def advance(amount: float) -> None:
        nonlocal done, print_time
        done += amount
        now = time.monotonic()
        if total and now - print_time >= PLAIN_INTERVAL:
            print_time = now
            remaining_seconds = (now - start_time) * max(total - done, 0) / (done - initial_count)
            print(
                f"{label}: {done / total:.0%}, {format_duration(remaining_seconds)} left", file=sys.stderr, flush=True
            )

    return advance


def escape_line(text: str) -> str:
    return escape_control_characters(text).replace("\n", r"\n")


def format_table(cells: list[list[str]]) -> str:
    rows = [list(map(escape_line, row)) for row in cells]
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return "\n".join("".join(map(str.ljust, row, widths)).rstrip() for row in rows)
