"""The `.safetensors` snapshot format."""

from pathlib import Path
from typing import Any

from pydantic import Field
from torch import Tensor

from aliasfree.checkpoints import container
from aliasfree.checkpoints.redaction import redact_provenance
from aliasfree.checkpoints.snapshot import Provenance, Snapshot, assemble_network
from aliasfree.families import FAMILIES, AnyFamilyConfig, FamilyConfig
from aliasfree.families.base import DEFAULT_FAMILY
from aliasfree.networks import BaseGenerator, Discriminator, DiscriminatorConfig
from dnnlib.errors import PathError, UserError
from dnnlib.settings import Settings
from dnnlib.urls import PathSource, parse_local_path
from dnnlib.validation import validate_arguments

FORMAT, VERSION = "snapshot", 2


class _Header(Settings):
    format: str = FORMAT
    version: int = VERSION
    model: str = DEFAULT_FAMILY
    G_ema: AnyFamilyConfig
    G: AnyFamilyConfig | None = None
    D: DiscriminatorConfig | None = None
    provenance: Provenance = Field(default_factory=Provenance)


@validate_arguments
def save_snapshot(snapshot: Snapshot, path: PathSource) -> None:
    """Write or replace a `.safetensors` file atomically. Paths in its provenance are reduced to base names."""
    target, networks = parse_local_path(path), snapshot.get_networks()
    if target.is_dir() or not target.parent.is_dir():
        cause = "it is a directory" if target.is_dir() else f"there is no directory {target.parent}"
        raise PathError(f"Cannot write {target}: {cause}. Give a file name in an existing directory.")
    configs = {name: network.config for name, network in networks.items()}
    values = {"model": snapshot.G_ema.config.model, "provenance": redact_provenance(snapshot.provenance)}
    header = _Header.parse(configs | values, "Cannot save `snapshot`").model_dump(mode="json")
    if not snapshot.provenance.vector_labels:  # Released readers of version 2 reject unknown keys.
        del header["provenance"]["vector_labels"]
    sections = {name: network.state_dict() for name, network in networks.items()}
    tensors = container.flatten_state(sections | {"augment_pipe": snapshot.augment_pipe})
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            raise UserError(f"Cannot save `snapshot`: {name} is a {type(value).__name__}. Store it as a tensor.")
    # safetensors rejects tensors that share memory.
    tensors = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
    container.write_container(target, FORMAT, VERSION, header, tensors)


def _build_generator(config: FamilyConfig) -> BaseGenerator:
    return config.build()


def read_snapshot(path: Path) -> Snapshot:
    values, tensors = container.read_container(path, FORMAT, VERSION)
    FAMILIES.get_class(str(values.get("model", DEFAULT_FAMILY)))  # A missing family is not an invalid header.
    header = _Header.parse(values, "its header is not valid")
    networks: dict[str, Any] = {
        name: assemble_network(build, config, container.select_prefix(tensors, name), name)
        for name, build in (("G", _build_generator), ("D", Discriminator), ("G_ema", _build_generator))
        if (config := getattr(header, name)) is not None
    }
    if unexpected := [
        key for key in tensors if not key.startswith(tuple(f"{name}." for name in [*networks, "augment_pipe"]))
    ]:
        raise UserError(f"its tensor {unexpected[0]} belongs to none of its networks")
    return Snapshot(
        **networks, augment_pipe=container.select_prefix(tensors, "augment_pipe"), provenance=header.provenance
    )
