"""Converts our own networks, as `pickle.dump` and `torch.save` write them. Only the config and the tensors are read."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from torch import Tensor

from aliasfree.checkpoints.container import MAX_HEADER_DEPTH
from aliasfree.checkpoints.pickle_interpreter import UnknownObject
from aliasfree.checkpoints.snapshot import assemble_network
from aliasfree.checkpoints.unpickle import PickledModule
from aliasfree.families.base import parse_family_config
from aliasfree.networks import BaseGenerator, Discriminator, DiscriminatorConfig
from dnnlib.errors import UserError

MAX_SETTINGS_VALUES = 100_000


def is_network(value: Any) -> bool:
    state = value.state if isinstance(value, UnknownObject) else None
    return isinstance(state, dict) and "_modules" in state and _get_fields(state.get("config")) is not None


def build_generator(network: UnknownObject, name: str) -> BaseGenerator:
    config = parse_family_config(_unwrap_settings(network.state["config"], count()))
    return assemble_network(lambda config: config.build(), config, _read_tensors(network), name)


def build_discriminator(network: UnknownObject, name: str) -> Discriminator:
    config = DiscriminatorConfig.parse(_get_fields(network.state["config"]) or {}, f"its {name} is not a discriminator")
    return assemble_network(Discriminator, config, _read_tensors(network), name)


def _get_fields(config: Any) -> dict[str, Any] | None:
    """Those of a pickled `Settings`."""
    match config:
        case UnknownObject(state={"__dict__": dict(fields), "__pydantic_fields_set__": _}):
            return fields
    return None


def _unwrap_settings(value: Any, counter: Iterator[int], depth: int = 0) -> Any:
    """Replace nested `Settings` by their fields. A pickle can repeat one value, so `counter` bounds the total."""
    if depth > MAX_HEADER_DEPTH or next(counter) > MAX_SETTINGS_VALUES:
        raise UserError("its config is too large, so it is damaged")
    if (fields := _get_fields(value)) is not None:
        return {key: _unwrap_settings(item, counter, depth + 1) for key, item in fields.items()}
    return tuple(_unwrap_settings(item, counter, depth + 1) for item in value) if isinstance(value, tuple) else value


def _read_tensors(network: UnknownObject) -> dict[str, Tensor]:
    root = PickledModule(network.path, network.state, adopts_children=True)
    for path, module in root.get_modules().items():
        if (
            not isinstance(module, PickledModule)
            or module.state.get("_forward_hooks")
            or module.state.get("_forward_pre_hooks")
        ):
            raise UserError(f"its module {path or network.path:.100} has a hook or code of its own, which is never run")
    return root.get_tensors(state_dict_only=True)
