"""Presets: TOML files of options, ours by name and a user's by path."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import aliasfree
from aliasfree.extractors import Weights
from dnnlib.errors import UserError
from dnnlib.toml import read_toml
from training.config.options import Options, parse_options

WEIGHTS_KEYS = (*Weights._fields, "backbone_weights")  # Each names a file, a URL or a model.


def get_preset_directory() -> Path:
    """Inside the package once installed, and beside it in a checkout."""
    package = Path(aliasfree.__file__).parent
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def list_presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(get_preset_directory().glob("*.toml"))}


def merge_preset(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The values of the preset `arguments["cfg"]`, overridden by the other arguments."""
    if "cfg" not in arguments:
        return dict(arguments)
    path = _find_preset(str(arguments["cfg"]), Path())
    return _merge_values(_read_preset(path), arguments) | {"cfg": path.stem}


def load_options(arguments: Mapping[str, Any]) -> Options:
    return parse_options(merge_preset(arguments))


def _merge_values(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    values = {**base, **overrides}
    if isinstance(overrides.get("generator"), Mapping):
        values["generator"] = {**base.get("generator", {}), **overrides["generator"]}
    return values


def _find_preset(name: str, directory: Path) -> Path:
    builtin = list_presets()
    path = builtin.get(name) or directory / Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"There is no preset '{name}'. Use {', '.join(sorted(builtin))} or the path of a TOML file.")
    return path


def _read_preset(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The values of a preset and of its `base`. Paths in it are relative to its own directory."""
    if path.resolve() in children:
        raise UserError(f"{path} is its own base. Remove a 'base' line.")
    values = _normalize_keys(read_toml(path, "preset", 'Write lines such as batch = 32 or desc = "a".'), path)
    base = values.pop("base", None)
    if "cfg" in values:
        raise UserError(f"{path}: unknown key 'cfg'. To build on another preset, write base = \"NAME\".")
    for key in ("data", "resume", *WEIGHTS_KEYS):
        if isinstance(values.get(key), str):
            resolved = path.parent / Path(values[key]).expanduser()
            values[key] = str(resolved) if key == "data" or resolved.exists() else values[key]  # Or a URL or a name.
    if base is not None:
        values = _merge_values(_read_preset(_find_preset(str(base), path.parent), (*children, path.resolve())), values)
    parse_options(values, str(path))
    return values


def _normalize_keys(table: dict[str, Any], path: Path) -> dict[str, Any]:
    """Keys may be spelled as the flags are."""
    values: dict[str, Any] = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) in values:
            raise UserError(f"{path} sets '{name}' twice. Keep one.")
        values[name] = _normalize_keys(value, path) if isinstance(value, dict) else value
    return values
