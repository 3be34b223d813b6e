"""Finds the run that a command continues or forks, and the options that change."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from aliasfree.checkpoints.diffusers_format import INDEX
from aliasfree.checkpoints.naming import list_snapshots
from dnnlib.errors import UserError
from training.config.fields import Mutability
from training.config.options import Options, parse_options
from training.config.resolved import ResolvedConfig
from training.run import finetune, state
from training.run.data_source import PYTHON_PREFIX, is_local_path, is_same_path, make_absolute, normalize_data_path
from training.run.directory import OPTIONS, STATE, list_numbered_runs
from training.run.schema import parse_stored_config

log = logging.getLogger(__name__)


def compute_command_key(options: Options) -> str:
    """The same for two commands that ask for the same run, apart from its data, which is compared by content."""
    resume = options.run.resume
    return _hash_options(
        options, None, str(Path(str(resume)).expanduser().resolve()) if is_local_path(resume) else resume
    )


def _compute_v2_command_keys(options: Options) -> set[str]:
    """Versions 1 and 2 hashed the data's path as it was typed, so each usual spelling is a candidate."""
    if options.data.data is None:
        return set()
    absolute = make_absolute(options.data.data)
    paths = [absolute, relative := os.path.relpath(absolute), f"./{relative}"]
    spellings = {options.data.data, *paths, *(f"{path}/" for path in paths)}
    return {_hash_options(options, data, options.run.resume) for data in spellings}


def _hash_options(options: Options, data: str | None, resume: str | None) -> str:
    """Stored runs depend on this digest: flat keys, without those that are free to change or have their default."""
    design = options.get_family().get_design_class().parse(options.model.generator, "Bad option")
    values = options.given | {"data": data, "resume": resume, "generator": design.model_dump(exclude_defaults=True)}
    defaults = parse_options({}).flatten() | parse_options({"recipe": options.recipe.recipe}).flatten()
    defaults["recipe"] = options.get_family().default_recipe
    defaults["map_depth"] = 2 if values.get("model", defaults["model"]) == defaults["model"] else None
    kept = {key: value for key, value in values.items() if options.get_mutability(key) != Mutability.FREE}
    kept = {key: value for key, value in kept.items() if value != defaults.get(key)}
    return hashlib.sha256(json.dumps(kept, sort_keys=True, default=str).encode()).hexdigest()[:16]


def get_named_run(resume: object) -> Path | None:
    """The run directory that `resume` names, as opposed to a model to fine-tune."""
    directory = Path(str(resume)).expanduser()
    return directory if is_local_path(resume) and directory.is_dir() and not (directory / INDEX).exists() else None


def find_started_run(options: Options, content_key: str | None = None) -> Path | None:
    """The newest run in `outdir` that the same command started, on the same data path or on `content_key`."""
    key, v2_keys, data = compute_command_key(options), _compute_v2_command_keys(options), options.data.data
    for directory, stored in _read_run_options(Path(options.run.outdir).expanduser()):
        is_same_data = data is None or (not data.startswith(PYTHON_PREFIX) and is_same_path(data, stored["data"]))
        is_same_data |= content_key is not None and stored.get("content_key") == content_key
        if stored["command_key"] in v2_keys or (stored["command_key"] == key and is_same_data):
            return directory
    return None


def _read_run_options(output_directory: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Newest first. Other programs' directories may be there too."""
    for _, directory in reversed(list_numbered_runs(output_directory)):
        with suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads((directory / OPTIONS).read_bytes())
            if isinstance(stored["command_key"], str) and isinstance(stored["data"], str):
                yield directory, stored


def read_config(directory: Path) -> ResolvedConfig:
    if (directory / STATE).exists():
        return parse_stored_config(state.read_state(directory)[0].plan, f"Cannot resume {directory}")
    if snapshots := list_snapshots(directory):
        raise UserError(f"{directory} has no {STATE}. To start a new run from it, give `resume={snapshots[-1]}`.")
    try:  # The run was killed before it began.
        return parse_stored_config(json.loads((directory / OPTIONS).read_bytes()), str(directory / OPTIONS))
    except (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError):
        runs = [path for _, path in list_numbered_runs(directory) if (path / OPTIONS).exists()]
        remedy = f"Did you mean {runs[-1]}?" if runs else "Give the numbered directory of one run, or a snapshot file."
        raise UserError(f"{directory} is not the directory of a run. {remedy}") from None


def is_in_outdir(directory: Path, output_directory: str) -> bool:
    return any(is_same_path(output_directory, path) for path in (Path(make_absolute(directory)).parent, directory))


def find_changes(options: Options, config: ResolvedConfig) -> dict[str, Any]:
    """What `options` sets otherwise than `config`."""
    ignored = {"resume", "outdir", "max_hours", "auto_resume"}
    if config.identity.ancestors:  # Fine-tuning set these, whatever the preset said.
        ignored |= {"generator", *finetune.get_overrides(config.recipe)}
    given, stored = {key: options.given[key] for key in sorted(options.given.keys() - ignored)}, config.flatten()
    if "generator" in given:  # The generator's configuration holds the values that were left to their defaults.
        stored["generator"] = {key: stored["G"].get(key) for key in given["generator"]}
    if "data" in given:
        is_unchanged = is_same_path(given["data"], stored["data"])
        given["data"] = stored["data"] if is_unchanged else normalize_data_path(given["data"])
    return {key: value for key, value in given.items() if value != stored.get(key)}


def apply_changes(options: Options, config: ResolvedConfig, required: Mutability) -> ResolvedConfig:
    changes, stored = find_changes(options, config), config.flatten()
    for key, value in changes.items():
        if (mutability := options.get_mutability(key)) < required:
            remedy = "fork the run with `outdir`" if mutability else "fine-tune a snapshot with `resume=FILE`"
            raise UserError(
                f"This run has {key} = {stored.get(key)}, which cannot change to {value}. Omit it, or {remedy}."
            )
    implied = config.recipe.resolve_changes(options.given, changes)
    for key, value in changes.items():
        log.info("Changing %s from %s to %s.", key, stored[key], value)
    return config.replace_values(**changes, **implied)
