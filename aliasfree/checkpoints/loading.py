"""Resolve a checkpoint source, and load it whichever format it has."""

import copy
import difflib
import os
from functools import partial
from pathlib import Path

import torch

from aliasfree.checkpoints import container, diffusers_format, native
from aliasfree.checkpoints.foreign.dispatch import build_snapshot
from aliasfree.checkpoints.integrity import HEADER_BYTES, check_integrity, describe_format
from aliasfree.checkpoints.naming import HUB_SNAPSHOT, list_snapshots
from aliasfree.checkpoints.published import NAMES, get_published_url
from aliasfree.checkpoints.runs import is_run_directory, resolve_best_alias
from aliasfree.checkpoints.snapshot import Snapshot, check_finite
from aliasfree.checkpoints.torch_format import is_safetensors, read_state_dict
from aliasfree.checkpoints.unpickle import read_contents
from aliasfree.networks import Generator
from dnnlib import hub
from dnnlib.downloads import load_url
from dnnlib.errors import FormatError, UserError
from dnnlib.urls import PathSource, is_http_url, parse_local_path, redact_url
from dnnlib.validation import validate_arguments
from torch_utils.devices import select_device

MAX_BYTES = 32 << 30


@validate_arguments
def locate_checkpoint(source: PathSource) -> Path:
    """Return the file or diffusers directory for a path, URL, run (its newest snapshot), `RUN/best` or model name."""
    if url := _resolve_url(source):
        return load_url(url, _check_download)
    path = resolve_best_alias(parse_local_path(source))
    if os.path.isdir(path):  # noqa: PTH112  Before Python 3.14, pathlib raises for a name that is too long.
        if not contains_model(path):
            is_run = is_run_directory(path)
            remedy = (
                "Let the run complete its first iteration" if is_run else "Give the directory of one run, or a snapshot"
            )
            raise UserError(f"{path} holds no network-snapshot file. {remedy}.")
        return [path, *_list_checkpoints(path)][-1]
    if os.path.exists(path):  # noqa: PTH110
        return path
    if (repository := hub.parse_repository(str(source))) and (download := _download_model(repository)):
        return download
    name = redact_url(source)
    matches = difflib.get_close_matches(name, NAMES, 1)
    hint = (
        f"Did you mean the published model {matches[0]}?" if matches else "Give a snapshot, a run directory or a URL."
    )
    raise UserError(f"The checkpoint {name} does not exist. {hint}{hub.format_scheme_hint(name)}")


def contains_model(directory: Path) -> bool:
    return bool(_list_checkpoints(directory)) or (directory / diffusers_format.INDEX).is_file()


def _list_checkpoints(directory: Path) -> list[Path]:
    return list_snapshots(directory) or list(filter(Path.is_file, [directory / HUB_SNAPSHOT]))


def _download_model(repository: hub.Repository) -> Path | None:
    """Return None if a `cached_only` repository is not in the cache. A cached snapshot also loads offline."""
    load_native = partial(hub.load_file, repository, HUB_SNAPSHOT, _check_download)
    if hub.find_cached_file(repository, HUB_SNAPSHOT):
        return load_native()
    if (path := diffusers_format.download_pipeline(repository) or load_native()) or repository.cached_only:
        return path
    raise UserError(
        f"The Hugging Face Hub has no model {repository.name} with a {HUB_SNAPSHOT}, or with a "
        f"{diffusers_format.INDEX}, a U-Net and a scheduler. Check the name."
    )


@validate_arguments
def load_snapshot(source: PathSource) -> Snapshot:
    """Load all the networks of a checkpoint, ours or another program's, on the CPU and ready for inference."""
    snapshot = open_snapshot(source, check_all=True)
    for reason in snapshot.omitted.values():
        remedy = "Its G_ema does load: use load_generator, or export it with `generator_only`"
        raise UserError(f"Cannot load all of {redact_url(source)}: {reason.rstrip('.')}. {remedy}.")
    return copy.deepcopy(snapshot)


@validate_arguments
def load_generator(source: PathSource, device: str | torch.device = "cpu") -> Generator:
    """Load a GAN's `G_ema` onto `device`."""
    select_device(str(device))  # Validates it before a download.
    return open_snapshot(source).copy_generator(device)


@validate_arguments
def open_snapshot(source: PathSource, label: str | None = None, *, check_all: bool = False) -> Snapshot:
    """Like `load_snapshot`, but tensors may map the file, so that those which are never used are never read.

    Only `G_ema` has to be complete: `omitted` lists the entries that failed. Only `G_ema` is checked for infinite
    and NaN weights, so a caller that uses another network's weights must set `check_all`.
    """
    return open_checkpoint(source, label, check_all=check_all)[0]


def open_checkpoint(source: PathSource, label: str | None = None, *, check_all: bool = False) -> tuple[Snapshot, Path]:
    """`open_snapshot`, with the file that was opened. A second lookup could find an active run's newer snapshot."""
    if url := _resolve_url(source):
        return load_url(url, lambda path: (_read_checkpoint(path, label or redact_url(source), check_all), path))
    path = locate_checkpoint(source)
    try:
        return _read_checkpoint(path, label or str(path), check_all), path
    except FormatError as error:
        raise UserError(f"Cannot load {label or path}: {error}. Copy or download it again.") from error


def _resolve_url(source: PathSource) -> str | None:
    if is_http_url(source):
        return str(source)
    return None if os.path.exists(source) else get_published_url(str(source))  # noqa: PTH110


def _check_download(path: Path) -> Path:
    check_integrity(path)
    return path


def _read_checkpoint(path: Path, label: str, check_all: bool) -> Snapshot:
    """Raise `FormatError` only if the file is not intact, so that an unsupported download stays in the cache."""
    is_directory = path.is_dir()
    if not is_directory and not (path.is_file() and path.stat().st_size <= MAX_BYTES):
        raise UserError(f"Cannot load {label}: it is not a regular file of at most {MAX_BYTES >> 30} GiB.")
    try:
        snapshot = diffusers_format.read_directory(path) if is_directory else _read_file(path)
        check_finite(snapshot.G_ema.state_dict(), "G_ema")
        if check_all:
            check_finite(snapshot.augment_pipe, "augment_pipe")
            for name in sorted(snapshot.get_networks().keys() - {"G_ema"}):
                check_finite(snapshot.get_networks()[name].state_dict(), name)
    except UserError as error:
        if not is_directory:
            check_integrity(path)
        raise UserError(f"Cannot load {label}: {str(error).rstrip('.')}.") from error
    return snapshot


def _read_file(path: Path) -> Snapshot:
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    if is_safetensors(header) and container.has_header(path):
        return native.read_snapshot(path)
    if not (is_safetensors(header) or header.startswith((b"\x80", b"PK"))):
        raise UserError(f"it is {describe_format(header)}. Give a .safetensors, .pkl or .pt file of a generator")
    try:
        with path.open("rb") as file:
            return build_snapshot(read_state_dict(path) if is_safetensors(header) else read_contents(file))
    except FormatError as error:
        kind = (
            "it is a zip that torch.save did not write, or is damaged"
            if header.startswith(b"PK")
            else "its contents are damaged or unsupported"
        )
        raise UserError(f"{kind} ({error}). Give an unmodified StyleGAN file") from error
