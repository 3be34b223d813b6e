"""`log.txt`: what a run prints, from the first message of its planning to the error that ends it."""

import logging
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dnnlib.console import escape_control_characters
from dnnlib.errors import UserError
from dnnlib.files import append_bytes
from dnnlib.terminal import format_record, translate_parameters
from torch_utils import distributed

LOG = "log.txt"


class RunLog(logging.Handler):
    """Buffers its lines until it has a file. Ranks other than 0 keep only warnings and errors."""

    def __init__(self, lines: Iterable[str] = ()) -> None:
        super().__init__(logging.INFO if distributed.get_rank() == 0 else logging.WARNING)
        self.lines = list(lines)
        self._path: Path | None = None

    @contextmanager
    def capture(self) -> Iterator["RunLog"]:
        """Receive the root logger's records, and the exception that leaves the block."""
        logging.getLogger().addHandler(self)
        try:
            yield self
        except Exception as error:
            is_expected = isinstance(error, UserError | OSError)
            self._add_line(
                f"Error: {translate_parameters(str(error)) if is_expected else traceback.format_exc().rstrip()}"
            )
            self.flush()
            raise
        finally:
            logging.getLogger().removeHandler(self)

    def set_directory(self, directory: Path) -> None:
        self._path = directory / LOG
        if distributed.get_rank() == 0:
            self.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self._add_line(format_record(record))
        if distributed.get_rank() == 0:
            self.flush()

    def gather_lines(self) -> None:
        """Move the other ranks' lines to rank 0, as their nodes may lack the directory. Every rank must call this."""
        lines = [line for rank_lines in distributed.all_gather_objects(self.lines) for line in rank_lines]
        self.lines = [] if distributed.get_rank() else lines
        self.flush()

    def flush(self) -> None:
        if self._path and self.lines:
            text = "".join(f"{escape_control_characters(line)}\n" for line in self.lines)
            with suppress(OSError):  # A full disk is reported by the next write of a state or a snapshot.
                append_bytes(self._path, text.encode(errors="backslashreplace"))
                self.lines = []

    def _add_line(self, line: str) -> None:
        self.lines.append(f"Process {distributed.get_rank()}: {line}" if distributed.get_rank() else line)
