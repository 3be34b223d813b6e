"""The extractors by name, loaded when they are first needed."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from aliasfree.extractors import files
from aliasfree.extractors.lpips import Lpips
from aliasfree.extractors.networks import Dinov2, Inception, Thumbnail, Vgg16
from dnnlib.errors import FormatError, UserError

_BUILDERS: dict[str, tuple[str, Callable[[Mapping[str, Tensor]], nn.Module]]] = {
    "inception": ("inception", Inception),
    "vgg16": ("vgg16", Vgg16),
    "dinov2": ("dinov2", Dinov2),
    "lpips": ("vgg16", lambda tensors: Lpips(Vgg16(tensors))),
}


class Weights(NamedTuple):
    """A file, directory, URL or `hf://` name for each network whose published weights should not be downloaded."""

    inception: str | None = None
    vgg16: str | None = None
    dinov2: str | None = None  # Or small, base or large.


def get_weights_kind(extractor: str | None) -> str | None:
    """Return the field of `Weights` that `extractor` loads, if any."""
    return _BUILDERS[extractor][0] if extractor in _BUILDERS else None


class Extractors:
    """`inception`, `vgg16`, `dinov2`, `lpips`, and `pixels`, which has no weights."""

    def __init__(self, weights: Weights, device: torch.device) -> None:
        self.weights, self.device = weights, device
        self._files: dict[str, files.WeightsFile] = {}
        self._networks: dict[str, nn.Module] = {"pixels": Thumbnail()}

    def __getitem__(self, name: str) -> Any:
        if name not in self._networks:
            self._networks[name] = self._load_network(name).eval().requires_grad_(False).to(self.device)
        return self._networks[name]

    def get_identity(self, name: str) -> tuple[str, bool]:
        """A name for the extractor's weights, and whether they are the standard ones."""
        return (name, True) if name == "pixels" else self._find_file(_BUILDERS[name][0])[1:]

    def _find_file(self, kind: str) -> files.WeightsFile:
        if kind not in self._files:
            self._files[kind] = files.find_weights(kind, getattr(self.weights, kind))
        return self._files[kind]

    def _load_network(self, name: str) -> nn.Module:
        kind, build = _BUILDERS[name]
        path = self._find_file(kind).path
        try:
            with torch.random.fork_rng(devices=[]):
                return build(files.read_tensors(path))
        except FormatError as error:
            raise UserError(
                f"{path} is damaged, or holds something other than the tensors of {kind} ({error}). "
                f"Give `{kind}` a file like that of {files.PUBLISHED[kind].source}."
            ) from error
