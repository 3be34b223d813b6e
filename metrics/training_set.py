"""Find and verify the data set that a snapshot was trained on."""

import json
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple

from aliasfree.checkpoints.naming import parse_image_count
from aliasfree.checkpoints.runs import RUN_OPTIONS
from aliasfree.data import Dataset
from aliasfree.data.identity import compute_content_key
from aliasfree.model import BaseModel
from dnnlib.errors import UserError
from metrics.image_files import open_resized_images
from metrics.parameters import Images

log = logging.getLogger(__name__)


class DataReference(NamedTuple):
    paths: list[str]  # Candidates, in order of preference.
    content_key: str | None = None  # NVIDIA's runs, and our released ones, record none.


def open_training_data(
    model: BaseModel, data: Images | None, *, needs_images: bool, needs_labels: bool
) -> Dataset | None:
    """Open `data`, or else the snapshot's own data set, at the generator's size and channel count.

    Without `needs_images`, the data set only gives a conditional generator its label distribution, and may be absent.
    """
    G, provenance = model.G, model.provenance

    def open_data(images: Images) -> Dataset:
        c_dim = G.c_dim if needs_labels else 0
        return open_resized_images(
            images, "data", G.img_size, G.img_channels, c_dim, provenance.class_names, not needs_images
        )

    if data is not None:
        return open_data(data)
    stored_path = _get_string(provenance.training_set_kwargs, "path")
    reference = _find_reference(stored_path, model.path)
    existing = [*dict.fromkeys(filter(os.path.exists, reference.paths))]
    cause: UserError | None = None
    for candidate in existing:
        try:
            dataset = open_data(candidate)
        except UserError as error:
            cause = error
            continue
        if reference.content_key is None or reference.content_key == compute_content_key(dataset):
            return dataset
    if cause:
        raise UserError(f"Cannot open the snapshot's data set: {cause} Give the real images with `data`.") from cause
    if existing:
        raise UserError(
            f"The images or labels in {existing[0]} differ from those that this run was trained on. "
            "Give the original data set with `data`, or give this path with `data` to use it as it is."
        )
    name = next(iter(reference.paths), stored_path)
    problem = f"The snapshot's data set, {name}, was not found" if name else "The network names no data set"
    if needs_images:
        raise UserError(f"{problem}. Give the real images with `data`.")
    check_missing_labels(model, problem)
    return None


def check_missing_labels(model: BaseModel, problem: str) -> None:
    """Warn that classes are drawn uniformly, or raise `UserError` for a network that takes label vectors."""
    if model.provenance.vector_labels:
        raise UserError(f"{problem}, and the network's label vectors are needed. Give its data set with `data`.")
    log.warning("%s, so all classes are equally likely and the result is not standard. Give labels in `data`.", problem)


def was_mirrored(model: BaseModel) -> bool:
    return bool((model.provenance.training_set_kwargs or {}).get("xflip"))


def _find_reference(stored_path: str | None, snapshot: Path | None) -> DataReference:
    """A `stored_path` without a directory is only a name, and is never resolved against the working directory."""
    own_paths = [stored_path] if stored_path and Path(stored_path).name != stored_path else []
    if snapshot is None:
        return DataReference(own_paths)
    options = _read_run_options(snapshot.with_name(RUN_OPTIONS))
    data = _get_string(options, "data") or _get_string(options.get("training_set_kwargs"), "path")
    # Another run's snapshot may have been copied into this directory.
    if not data or (parse_image_count(snapshot.name) is None and Path(data).name != Path(stored_path or "").name):
        return DataReference(own_paths)
    relative = _get_string(options, "data_from_outdir")
    moved_paths = [os.path.normpath(snapshot.parent / os.pardir / relative)] if relative else []
    return DataReference([data, *moved_paths, *own_paths], _get_string(options, "content_key"))


def _read_run_options(path: Path) -> dict[str, Any]:
    try:
        options = json.loads(path.read_bytes())
        if not isinstance(options, dict):
            raise ValueError("it is not a JSON object")
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError) as error:
        raise UserError(f"Cannot read the data set's path from {path} ({error}). Give it with `data`.") from error
    return options


def _get_string(mapping: object, key: str) -> str | None:
    value = mapping.get(key) if isinstance(mapping, dict) else None
    return value if isinstance(value, str) and value else None
