"""Output protection: a command replaces only what the same command would write again; anything else needs --overwrite.

The cache has a journal for each command digest, which lists digests of the contents that the command has written.
An existing file that is not in the journal belongs to the user, so a lost journal causes a refusal and never a loss.
"""

import hashlib
import json
import logging
import os
import secrets
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from aliasfree.outputs import OutputWriter, check_writable, create_directory
from dnnlib.cache import retain_entry
from dnnlib.errors import UserError
from dnnlib.files import get_cache_directory

MAX_HASHED_INPUT_BYTES = 1 << 30  # A larger input is identified by its path, file names and file sizes.
_IGNORED_PARAMETERS = {"outdir", "output", "dest", "save", "overwrite", "batch", "device"}
# Strings in these parameters may be paths. A `Path` in any parameter that is not ignored is an input too.
_INPUT_PARAMETERS = {"network", "source", "data", "inception", "vgg16", "dinov2", "directions"}

log = logging.getLogger(__name__)


@contextmanager
def protect_outputs(paths: Iterable[Path], ignore: Collection[str] = ()) -> Iterator["OutputJournal"]:
    """Raise `UserError` unless the current click command may replace `paths`, and record them if the block succeeds.

    Paths are files or directories, and the block must write all of them. `ignore` names further parameters of the
    command that do not affect their contents. Writing through the journal also protects a file that appears while the
    block runs, and records each file at once.
    """
    paths = [path.expanduser() for path in paths]
    journal = OutputJournal(ignore, paths)
    for path in paths:
        check_writable(path)
        journal.check_output(path)
    yield journal
    for path in set(paths) - journal.staged_paths:
        journal.record_output(path)


class OutputJournal(OutputWriter):
    """The contents that the current click command has written in any of its runs.

    A `key` stands for the ignored arguments that determine one file, such as its seed.
    """

    def __init__(self, ignore: Collection[str] = (), outputs: Iterable[Path] = ()) -> None:
        context = click.get_current_context()
        self._overwrite = context.meta.get("overwrite", False)
        self._outputs = [path.resolve() for path in outputs]
        self._input_ids: set[tuple[int, int]] = set()  # Of the inputs and their ancestors.
        self._input_directories: list[Path] = []
        self.staged_paths: set[Path] = set()
        arguments = {
            name: self._identify_argument(value, name in _INPUT_PARAMETERS)
            for name, value in context.params.items()
            if name not in _IGNORED_PARAMETERS and value is not None
        }
        digest = _hash_json([context.command.name, {name: arguments[name] for name in arguments.keys() - set(ignore)}])
        self._entries: set[bytes] = set()
        self._path: Path | None = None
        with self._tolerate_cache_errors():
            self._path = get_cache_directory("outputs") / digest
            retain_entry(self._path)
            with suppress(FileNotFoundError):
                self._entries = set(self._path.read_bytes().split())

    def add_input(self, path: Path) -> None:
        """Protect a file or directory that the command reads. Those that its arguments name are added already."""
        path = path.resolve()
        self._input_ids.update(map(_get_file_id, (path, *path.parents)))
        if path.is_dir():
            self._input_directories.append(path)

    def check_output(self, path: Path, key: str = "") -> None:
        """Raise `UserError` if `path` exists and the command must not replace it."""
        if not os.path.lexists(path) or (path.is_dir() and not any(path.iterdir())):
            return
        if path.exists() and _get_file_id(path) in self._input_ids:
            raise _make_input_error(path)
        if self._entries and _make_entry(_hash_tree(path), key) in self._entries:
            return
        if any(_is_read_from_directory(path, source) for source in self._input_directories):
            raise _make_input_error(path)
        if not self._overwrite:
            raise UserError(
                f"{path} exists, and is not the unmodified output of this command with the same arguments and inputs. "
                "Choose another output path, or add --overwrite to replace it."
            )

    def write_output(self, path: Path, content: bytes, key: str = "") -> None:
        """Write a small file atomically. It is recorded first, so a killed command can run again. Thread-safe."""
        self.check_output(path, key)
        self._append_entry(_make_entry(hashlib.sha256(content).hexdigest(), key))
        super().write_output(path, content)

    @contextmanager
    def stage_output(self, path: Path) -> Iterator[Path]:
        """Yield a temporary path with the suffix of `path`. If the block succeeds, record it and rename it."""
        temporary = path.with_name(f".{secrets.token_hex(4)}{path.suffix}")
        with create_directory(path.parent):
            try:
                yield temporary
                self.check_output(path)
                self.record_output(temporary)
                temporary.replace(path)
                self.staged_paths.add(path)
            finally:
                temporary.unlink(missing_ok=True)

    def record_output(self, path: Path) -> None:
        self._append_entry(_make_entry(_hash_tree(path), ""))

    def _append_entry(self, entry: bytes) -> None:
        is_new, path = entry not in self._entries, self._path
        self._entries.add(entry)
        if is_new and path:
            with self._tolerate_cache_errors(), path.open("ab", buffering=0) as file:
                file.write(b"\n" + entry)  # The separator comes first, in case the previous write was partial.

    @contextmanager
    def _tolerate_cache_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._path = None
            log.warning("Cannot use the output journal (%s), so repeating this command will need --overwrite.", error)

    def _identify_argument(self, value: Any, is_input: bool) -> Any:
        """A JSON value, in which each existing input path is replaced by its identity."""
        if isinstance(value, list | tuple):
            return [item if isinstance(item, int) else self._identify_argument(item, is_input) for item in value]
        if not (isinstance(value, Path) or (is_input and isinstance(value, str))):
            return value
        from aliasfree.checkpoints.runs import resolve_best_alias

        if (best := resolve_best_alias(path := Path(value).expanduser())) != path:
            self.add_input(best)
            return str(path.resolve())
        if not os.path.exists(path):  # noqa: PTH110 (Before Python 3.14, `Path.exists` raises for a long URL.)
            return str(value)
        self.add_input(path := path.resolve())
        if _is_model_directory(path):
            return str(path)
        files = [file for file in _list_files(path) if not any(map(file.is_relative_to, self._outputs))]
        sizes = {str(file): file.stat().st_size for file in files}
        return _hash_json(sizes) if sum(sizes.values()) > MAX_HASHED_INPUT_BYTES else _hash_files(path, files)


def _make_input_error(path: Path) -> UserError:
    return UserError(f"{path} is an input of this command, or contains one. Choose another output path.")


def _get_file_id(path: Path) -> tuple[int, int]:
    """The same for every spelling of a path, and for every link to it."""
    status = path.stat()
    return status.st_dev, status.st_ino


def _is_model_directory(path: Path) -> bool:
    from aliasfree.checkpoints.loading import contains_model

    return path.is_dir() and contains_model(path)


def _is_read_from_directory(output: Path, source: Path) -> bool:
    """Whether `output` is the checkpoint in a model directory, or holds images of an image directory."""
    from aliasfree.checkpoints import locate_checkpoint
    from aliasfree.images import is_sample_image

    if not output.resolve().is_relative_to(source):
        return False
    if _is_model_directory(source):
        checkpoint = locate_checkpoint(source)
        return output.suffix == ".safetensors" if checkpoint.is_dir() else output.resolve() == checkpoint.resolve()
    return any(map(is_sample_image, _list_files(output)))


def _list_files(root: Path) -> list[Path]:
    """The regular files in the directory `root`, or else `root` itself."""
    paths = (directory / name for directory, _, names in root.walk() for name in names) if root.is_dir() else [root]
    return sorted(filter(os.path.isfile, paths))


def _hash_tree(root: Path) -> str:
    return _hash_files(root, _list_files(root))


def _hash_files(root: Path, files: list[Path]) -> str:
    if files == [root]:
        return _hash_file(root)
    return _hash_json({str(file.relative_to(root)): _hash_file(file) for file in files})


def _hash_file(path: Path) -> str:
    """An unreadable file has an empty digest. The code that needs its contents reports the error."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _make_entry(content_digest: str, key: str) -> bytes:
    return hashlib.sha256(os.fsencode(f"{content_digest} {key}")).hexdigest()[:32].encode()
