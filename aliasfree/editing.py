"""Edits of W latents: truncation toward clusters, style mixing, and steps along directions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from aliasfree import defaults
from aliasfree.conditioning import Label
from aliasfree.directions import SAMPLE_COUNT, build_style_mask, compute_pca_directions, compute_sefa_directions
from aliasfree.generation import check_input_transform, map_seeds, sample_ws
from aliasfree.latents import read_latents, reshape_latents
from aliasfree.modules import get_device
from aliasfree.networks import Generator
from aliasfree.parameters import (
    DIRECTION_METHODS,
    EDITING_PARAMETERS,
    UNCHECKED,
    CenterCount,
    Edit,
    Location,
    Seed,
    StyleIndices,
    parse_path,
)
from dnnlib.errors import UserError
from dnnlib.validation import validate_arguments, validate_value

KMEANS_ITERATIONS = 20

DirectionSource = Annotated[Location | Tensor | np.ndarray, UNCHECKED]  # "pca", "sefa", a file or the values.


@dataclass(frozen=True)
class Directions:
    """Loaded or computed on first use."""

    G: Generator
    source: DirectionSource | None = None
    label: Label = None

    @cached_property
    def values(self) -> Tensor:
        source = defaults.DIRECTION_METHOD if self.source is None else self.source
        if isinstance(source, Tensor | np.ndarray):
            return reshape_latents(source, self.G).cpu()
        if source in DIRECTION_METHODS:
            return (compute_pca_directions if source == "pca" else compute_sefa_directions)(self.G, self.label)
        return read_latents(parse_path(validate_value("directions", source, Location)), self.G)

    def compute_offset(self, edits: Sequence[Edit], parameter_name: str = "edits") -> Tensor:
        """The sum of `edits`, `[num_ws, w_dim]`, on the generator's device."""
        offset = torch.zeros(self.G.num_ws, self.G.w_dim)
        for index, amount, styles in edits:
            if index >= (count := len(self.values)):
                raise UserError(f"There is no direction {index}. Give `{parameter_name}` one from 0 to {count - 1}.")
            offset += amount * self.values[index] * build_style_mask(self.G, styles, parameter_name)
        return offset.to(get_device(self.G))


@dataclass(frozen=True)
class LatentEditor:
    """Its tensors are on the generator's device, and None stands for an edit that is not made."""

    centers: Tensor | None  # [count, w_dim]. They replace the mean as the target of truncation.
    mixed_ws: Tensor | None
    mix_mask: Tensor
    offset: Tensor | None
    anchor: bool

    def truncate_latents(self, ws: Tensor, psi: float) -> Tensor:
        """Toward each latent's nearest center (Mokady et al. 2022)."""
        assert self.centers is not None
        return self.centers[torch.cdist(ws.mean(1), self.centers).argmin(1), None].lerp(ws, psi)

    def edit_latents(self, ws: Tensor) -> Tensor:
        edited = ws if self.mixed_ws is None else torch.where(self.mix_mask, self.mixed_ws, ws)
        edited = edited if self.offset is None else edited + self.offset
        return torch.cat([ws[:, :1], edited[:, 1:]], dim=1) if self.anchor else edited


@validate_arguments
def create_editor(
    G: Any,
    label: Any,
    trunc: float,
    *,
    trunc_centers: CenterCount | None = None,
    mix_seed: Seed | None = None,
    mix_styles: StyleIndices | None = None,
    directions: Any = None,
    edits: Sequence[Edit] = (),
    anchor: bool = False,
) -> LatentEditor:
    """The keyword parameters are `EDITING_PARAMETERS`. `directions` is a `DirectionSource` or `Directions`."""
    if (mix_seed is None) != (mix_styles is None):
        raise UserError("`mix_seed` and `mix_styles` are needed together. Give both.")
    if trunc_centers and trunc == 1:
        raise UserError("`trunc_centers` has no effect without truncation. Give `trunc`, such as 0.7.")
    if directions is not None and not isinstance(directions, Directions) and not edits:
        raise UserError("`directions` has no effect without an edit. Give `edits`.")
    if anchor:
        check_input_transform(G, "`anchor`")
    library = directions if isinstance(directions, Directions) else Directions(G, directions, label)
    return LatentEditor(
        centers=compute_centers(G, label, trunc_centers) if trunc_centers else None,
        mixed_ws=None if mix_seed is None else map_seeds(G, [mix_seed], label, trunc),
        mix_mask=build_style_mask(G, mix_styles or [], "mix_styles").to(get_device(G)),
        offset=library.compute_offset(edits) if edits else None,
        anchor=anchor,
    )


def split_editing_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the keyword arguments of `create_editor`, and the others."""
    editing = {name: value for name, value in options.items() if name in EDITING_PARAMETERS}
    return editing, {name: value for name, value in options.items() if name not in editing}


def compute_centers(G: Generator, label: Label, count: int) -> Tensor:
    """`[count, w_dim]`, by k-means."""
    from scipy.cluster.vq import kmeans2

    samples = sample_ws(G, label, SAMPLE_COUNT).numpy(force=True)
    centers, _ = kmeans2(samples, samples[:count], KMEANS_ITERATIONS, minit="matrix")
    return torch.from_numpy(centers).to(get_device(G))
