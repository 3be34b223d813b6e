"""Parameter types of the metrics' public functions."""

import os
from typing import Annotated

from pydantic import BeforeValidator

from aliasfree.data.torch_items import TorchDataset
from aliasfree.extractors import Weights
from aliasfree.parameters import UNCHECKED


def _convert_paths(weights: object) -> object:
    if not isinstance(weights, Weights):
        return weights
    return [os.fspath(source) if isinstance(source, os.PathLike) else source for source in weights]


# A directory, an archive, an `.npz` file, or a `torch.utils.data.Dataset`.
Images = Annotated[str | os.PathLike[str] | TorchDataset, UNCHECKED]
WeightSources = Annotated[Weights | None, BeforeValidator(_convert_paths)]
