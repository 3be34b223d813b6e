"""Starts from another model: takes its architecture, and as many of its weights as still fit."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from torch import Tensor, nn

from aliasfree import Snapshot
from aliasfree.checkpoints import open_snapshot
from aliasfree.families.gan import convert_color_rows
from aliasfree.networks import BaseGenerator
from dnnlib.errors import UserError
from training.components.updater import Updater
from training.config.options import Options, parse_options
from training.config.presets import list_presets, merge_preset
from training.recipes.base import Recipe

_DERIVED_TENSORS = ("_filter", "input.transform")  # These follow from the architecture, and are not learned.


def derive_options(options: Options, snapshot: Snapshot) -> Options:
    """The source sets the architecture and, unless a preset is named, the recipe."""
    G, given = snapshot.G_ema.config, options.given
    architecture = G.get_model_options(snapshot.D.config if snapshot.D else None)
    architecture |= {"discriminator": snapshot.D.config.architecture} if snapshot.D else {}
    _check_architecture(options, architecture, f"{options.run.resume} is a {G.preset} model")
    preset = merge_preset({"cfg": G.preset}) if "cfg" not in given and G.preset in list_presets() else {}
    values = preset | given | {"model": G.model}
    recipe = parse_options(values).recipe
    known = {key: value for key, value in architecture.items() if key != "discriminator" or hasattr(recipe, key)}
    return parse_options({**recipe.fine_tuning_defaults, **values, **get_overrides(recipe), **known})


def get_overrides(recipe: Recipe) -> dict[str, Any]:
    """A trained model needs no warm-up."""
    return {"ema_rampup": 0, **recipe.fine_tuning_overrides}


def _check_architecture(options: Options, actual: Mapping[str, Any], description: str) -> None:
    """Refuse what a user has asked for if the snapshot is otherwise. A preset always asks for its kind of model."""
    requested, design = dict(options.given), options.model.generator
    if "cfg" in requested:
        requested["model"] = options.model.model
        design = options.get_family().get_preset_defaults() | design
    pairs = [(key, requested[key], actual[key]) for key in ("model",) if key in requested]
    pairs += [(key, value, actual["generator"][key]) for key, value in design.items() if key in actual["generator"]]
    pairs += [(key, requested[key], actual[key]) for key in actual if key in requested and key != "generator"]
    for key, expected, value in pairs:
        if expected != value and not (isinstance(value, float) and math.isclose(expected, value)):
            raise UserError(
                f"{description} with {key} = {value}, but the options ask for {expected}. "
                "Omit `cfg`, `cbase`, `cmax` and `map_depth`: the file sets them."
            )


def list_ancestors(snapshot: Snapshot, source: str) -> tuple[str, ...]:
    """The models behind a new one. A URL's credentials and a file's directories stay out of what may be shared."""
    if re.match(r"https?://", source):
        url = urlsplit(source)
        return *snapshot.provenance.ancestors, f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
    return *snapshot.provenance.ancestors, Path(source).name


def transfer_weights(source: str, updater: Updater) -> str:
    """Copy the snapshot's networks into the updater's, and return a report of it."""
    snapshot, networks = open_snapshot(source), updater.objective.networks
    for ema in updater.emas.values():
        _copy_weights(snapshot.G_ema, ema.G)
    reports = {"G": _copy_weights(snapshot.G or snapshot.G_ema, networks["G"])}
    if updater.config.D:
        reason = snapshot.omitted.get("D", "the file has none")
        reports["D"] = _copy_weights(snapshot.D, networks["D"]) if snapshot.D else f"all new, as {reason}"
    parent = updater.config.identity.ancestors[-1]
    heading = f"Fine-tuning {parent}, whose licence applies to the result. NVIDIA's is non-commercial."
    return "\n".join([heading, *(f"  {name}: {report}" for name, report in reports.items())])


@torch.no_grad()
def _copy_weights(old: nn.Module, new: nn.Module) -> str:
    sources, outcomes = {_normalize_name(name): tensor for name, tensor in old.state_dict().items()}, defaultdict(set)
    kept_count = total_count = 0
    for name, target in new.state_dict().items():
        if name.endswith(_DERIVED_TENSORS):
            continue
        source = sources.get(_normalize_name(name))
        tensor = None if source is None else _adapt_tensor(name, source, target.shape, old, new)
        if tensor is not None:
            overlap = tuple(map(slice, map(min, tensor.shape, target.shape)))
            target[overlap] = tensor[overlap]
            kept_count += target[overlap].numel()
        total_count += target.numel()
        is_unchanged = source is not None and source.shape == target.shape
        outcomes[_get_layer_name(name)].add("kept" if is_unchanged else "new" if tensor is None else "adapted")
    states = {layer: next(iter(kinds)) if len(kinds) == 1 else "adapted" for layer, kinds in outcomes.items()}
    changed = {kind: [layer for layer in states if states[layer] == kind] for kind in ("adapted", "new")}
    parts = [f"{kind}: {', '.join(layers)}" for kind, layers in changed.items() if layers]
    return "; ".join([f"kept {math.floor(1000 * kept_count / total_count) / 10:g}% of the weights", *parts])


def _adapt_tensor(name: str, source: Tensor, shape: torch.Size, old: nn.Module, new: nn.Module) -> Tensor | None:
    if source.shape == shape:
        return source
    if isinstance(new, BaseGenerator):
        return new.config.adapt_tensor(name, source, shape, old.config)
    if name.endswith("fromrgb.weight"):  # Weights are scaled by the root of their fan-in when they are used.
        weights = convert_color_rows(source.transpose(0, 1), shape[1], alpha=0).transpose(0, 1)
        return weights * min(source.shape[1], 3) / min(shape[1], 3) * math.sqrt(shape[1] / source.shape[1])
    return None


def _normalize_name(name: str) -> str:
    """A layer's name holds its size and width, which may change."""
    return re.sub(r"\.(L\d+)_\d+_\d+\.", r".\1.", name)


def _get_layer_name(name: str) -> str:
    return ".".join(name.removeprefix("synthesis.").split(".")[: 1 if name.startswith("synthesis.") else 2])
