"""Opens a run's data set, and recognizes it again by its contents."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from aliasfree.data import Dataset
from aliasfree.data.identity import compute_content_key, compute_v2_key
from aliasfree.data.preparation import find_source, prepare_dataset
from aliasfree.data.torch_dataset import open_torch_dataset
from aliasfree.data.torch_items import TorchDataset
from aliasfree.networks.sizes import Size, parse_size
from dnnlib.errors import UserError
from training.config.groups import DataOptions
from training.config.resolved import ResolvedConfig

PYTHON_PREFIX = "python:"  # Of the option `data`, where a `torch.utils.data.Dataset` was given instead of a path.


@dataclass(frozen=True)
class DataSource:
    torch_dataset: TorchDataset | None = None
    is_dry: bool = False  # Nothing is converted, so a data set can be described but not read.

    def get_option_values(self) -> dict[str, str]:
        return {} if self.torch_dataset is None else {"data": PYTHON_PREFIX + type(self.torch_dataset).__name__}

    def open_new(
        self, options: DataOptions, fallback_size: Size | None = None, literal_labels: bool = False
    ) -> Dataset:
        settings: dict[str, Any] = {
            "size": None if options.resolution is None else parse_size(options.resolution),
            "fallback_size": fallback_size,
            "labeled": options.cond,
            "keep_alpha": None if options.alpha is None else options.alpha == "keep",
        }
        if self.torch_dataset is not None:
            return open_torch_dataset(self.torch_dataset, **settings)
        if str(options.data).startswith(PYTHON_PREFIX):
            raise UserError(
                f"This run was trained on a Python data set, {str(options.data).removeprefix(PYTHON_PREFIX)}. "
                "Resume it with training.train(data=dataset, resume=...), or fork it onto other `data`."
            )
        return prepare_dataset(
            find_source(str(options.data)), **settings, dry=self.is_dry, literal_labels=literal_labels
        )

    def open_stored(self, config: ResolvedConfig) -> Dataset:
        dataset = self.open_new(config.data, literal_labels=config.identity.literal_labels)
        return replace(dataset, channels=3) if (dataset.channels, config.G.img_channels) == (1, 3) else dataset

    def open_compatible(self, config: ResolvedConfig) -> Dataset:
        """A fork keeps its networks, so its data must have their channel count and label width."""
        dataset = self.open_stored(config)
        pairs = {"channels": (dataset.channels, config.G.img_channels), "classes": (dataset.c_dim, config.G.c_dim)}
        for name, (actual, expected) in pairs.items():
            if actual != expected:
                raise UserError(
                    f"{config.data.data} has {actual} {name}, and this run's networks have {expected}. "
                    "To adapt the networks, fine-tune a snapshot with `resume=FILE`."
                )
        return dataset

    def find_data(self, config: ResolvedConfig, run_directory: Path, *, is_explicit: bool) -> tuple[str, Dataset]:
        """The data that the run was training on, which may have moved together with `run_directory`."""
        path = config.data.data
        moved = make_absolute(Path(make_absolute(run_directory)).parent / config.identity.data_from_outdir)
        is_fixed = is_explicit or path.startswith(PYTHON_PREFIX)
        candidates = [path] if is_fixed else [*filter(is_local_path, dict.fromkeys([path, moved]))]
        if not candidates:
            raise UserError(f"This run's data set, {path}, is not there. Give its new path with `data`.")
        for candidate in candidates:
            if _has_stored_key(config, dataset := self.open_stored(config.replace_values(data=candidate))):
                return candidate, dataset
        raise UserError(
            f"{candidates[0]} does not hold the images and labels that this run was training on. Give those with "
            f"`data`. To continue with these, fork the run: give `resume={run_directory}`, `data` and `outdir`."
        )

    def is_same_data(self, config: ResolvedConfig) -> bool:
        return _has_stored_key(config, self.open_stored(config))

    def describe_data(self, path: str, dataset: Dataset, output_directory: str | Path) -> dict[str, Any]:
        """The values by which a run finds and verifies its data set."""
        path, start = normalize_data_path(path), make_absolute(output_directory)
        is_relatable = Path(path).is_absolute() and Path(path).drive == Path(start).drive
        relative = os.path.relpath(path, start) if is_relatable else path
        return {"data": path, "data_from_outdir": relative, "content_key": compute_content_key(dataset), "data_key": ""}


def _has_stored_key(config: ResolvedConfig, dataset: Dataset) -> bool:
    if config.identity.content_key:
        return compute_content_key(dataset) == config.identity.content_key
    return compute_v2_key(dataset) == config.identity.data_key


def normalize_data_path(path: str) -> str:
    return path if path.startswith(PYTHON_PREFIX) else make_absolute(path)


def make_absolute(path: str | Path) -> str:
    """Symbolic links are kept, as their targets may differ between nodes, unless a `..` depends on them."""
    path = Path(path).expanduser().absolute()
    return str(path.resolve() if ".." in path.parts else path)


def is_same_path(first: str | Path, second: str | Path) -> bool:
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()


def is_local_path(source: object) -> bool:
    """As opposed to a URL or a published name."""
    return isinstance(source, str) and bool(source) and Path(source).expanduser().exists()
