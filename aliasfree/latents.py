"""W latents: files of them, and sequences that mix those with seeds."""

import hashlib
import io
import math
import os
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import torch
from torch import Tensor

from aliasfree.arrays import check_archive, convert_array_errors
from aliasfree.conditioning import Label
from aliasfree.generation import map_seeds
from aliasfree.modules import get_device
from aliasfree.networks import Generator
from aliasfree.outputs import OutputWriter, prepare_output
from aliasfree.parameters import MAX_IMAGES, SEED_COUNT, UNCHECKED, Location, parse_path
from dnnlib.errors import UserError
from dnnlib.validation import validate_arguments, validate_value

if TYPE_CHECKING:
    from aliasfree.editing import LatentEditor

VERSION = 1
MAX_BYTES = 2 << 30
MAX_LATENTS = 1_000_000  # In one file.
MAX_MAGNITUDE = 1e9  # Far above any W latent, and far below the overflow of squared styles in float32.
_KEYS = ("w", "ws", "dlatents")  # Ours, and those of other programs.

Source = int | str | os.PathLike[str] | Tensor | np.ndarray  # A seed, a latent file, or latents.
Sources = Annotated[Source | Iterable[Source], UNCHECKED]  # For `list_sources`.


def list_sources(sources: Sources) -> list[int | Path | Tensor | np.ndarray]:
    """Return validated seeds, paths and arrays. An integer array of at most one dimension holds seeds."""
    is_single = isinstance(sources, str | bytes | os.PathLike | Tensor | np.ndarray)
    is_seed_array = isinstance(sources, Tensor | np.ndarray) and _holds_seeds(sources)
    values: Any = sources
    values = (
        values.flatten().tolist() if is_seed_array else [values] if is_single or not np.iterable(values) else values
    )
    source_list = list(map(_validate_source, islice(values, MAX_IMAGES + 1)))
    if not 1 <= len(source_list) <= MAX_IMAGES:
        raise UserError(f"Give from 1 to {MAX_IMAGES:,} seeds or latents.")
    return source_list


def list_seeds(sources: Sources) -> list[int]:
    source_list = list_sources(sources)
    if len(seeds := [source for source in source_list if isinstance(source, int)]) < len(source_list):
        raise UserError("This takes seeds only, and no latents. Give `seeds` as integers.")
    return seeds


def _holds_seeds(array: Tensor | np.ndarray) -> bool:
    return array.ndim <= 1 and "int" in str(array.dtype)


def _validate_source(source: object) -> int | Path | Tensor | np.ndarray:
    if isinstance(source, Tensor | np.ndarray) and (source.ndim or not _holds_seeds(source)):
        return source
    if isinstance(source, int | np.integer | Tensor | np.ndarray) and 0 <= int(source) < SEED_COUNT:
        return int(source)
    if isinstance(source, str | os.PathLike):
        return parse_path(validate_value("latents", source, Location))
    raise UserError(f"{reprlib.repr(source)} is not a seed from 0 to {SEED_COUNT - 1}, a latent file or latents.")


def format_seed_name(seed: int) -> str:
    return f"seed{seed:04d}"


@validate_arguments
def save_latents(ws: Tensor, path: Location) -> None:
    """Write `[count, num_ws, w_dim]` latents as an `.npz` file."""
    if ws.ndim != 3 or not ws.is_floating_point():
        raise UserError(f"`ws` is {ws.dtype} {list(ws.shape)}. Give floating-point [count, num_ws, w_dim].")
    with prepare_output(path, [".npz"]) as output:
        OutputWriter().write_output(output, encode_latents(ws.float()))


def encode_latents(ws: Tensor) -> bytes:
    """`[count, num_ws, w_dim]`, under the key that stylegan2-ada-pytorch uses."""
    np.savez(file := io.BytesIO(), w=ws.numpy(force=True), version=VERSION)
    return file.getvalue()


def read_latents(path: Path, G: Generator) -> Tensor:
    try:
        return reshape_latents(_read_array(path.expanduser()), G)
    except UserError as error:
        raise UserError(f"Cannot use {path}: {error}") from error


def _read_array(path: Path) -> np.ndarray:
    if not path.is_file():
        raise UserError("it does not exist. Give an .npz or .npy file of W latents.")
    with convert_array_errors("Save the latents with numpy.save"):
        contents = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(contents, np.ndarray):
            return contents
        with contents:
            check_archive(contents, MAX_BYTES, VERSION)
            keys = [key for key in _KEYS if key in contents] or contents.files
            if len(keys) != 1:
                raise UserError(
                    f"it holds {', '.join(keys) or 'nothing':.200}. Save the latents under the one key 'w'."
                )
            if keys == ["z"]:
                raise UserError("it holds Z latents. Map them to W with G.mapping, and save those under the key 'w'.")
            return np.asarray(contents[keys[0]])


def reshape_latents(values: Tensor | np.ndarray, G: Generator) -> Tensor:
    """`[count, num_ws, w_dim]`, from one or several latents that have one w, or one for each layer."""
    if isinstance(values, np.ndarray) and values.dtype.kind not in "fiu":
        raise UserError(f"its values have the type {values.dtype!s:.60}. Save the latents as floating-point numbers.")
    ws = values[None] if values.shape in ((G.w_dim,), (G.num_ws, G.w_dim)) else values
    ws = ws[:, None] if ws.ndim == 2 else ws
    if ws.ndim != 3 or not len(ws) or ws.shape[1] not in (1, G.num_ws) or ws.shape[2] != G.w_dim:
        raise UserError(
            f"the latents have the shape {list(values.shape)}, and this network takes [count, {G.num_ws}, {G.w_dim}]. "
            "Use the network that they were made with."
        )
    if len(ws) > MAX_LATENTS or 4 * math.prod(ws.shape) > MAX_BYTES:
        raise UserError(
            f"it exceeds the limit of {MAX_LATENTS:,} latents or {MAX_BYTES >> 30} GiB in float32. Split it."
        )
    with np.errstate(all="ignore"):
        ws = torch.from_numpy(np.array(ws, np.float32)) if isinstance(ws, np.ndarray) else ws.detach().float()
    if not (ws.abs() <= MAX_MAGNITUDE).all():
        raise UserError(f"some values are NaN or exceed {MAX_MAGNITUDE:g} in magnitude. Compute the latents again.")
    return ws.expand(-1, G.num_ws, -1)


class LatentSequence:
    """The latents of seeds, files and tensors, in order. A seed is mapped only when its latent is requested."""

    def __init__(
        self,
        G: Generator,
        sources: Iterable[int | Path | Tensor | np.ndarray],
        label: Label,
        truncation_psi: float,
        editor: "LatentEditor",
    ) -> None:
        self.G, self.label, self.truncation_psi, self.editor = G, label, truncation_psi, editor
        self._items: list[int | Tensor] = []
        self._names: dict[int, str] = {}
        for source in sources:
            if isinstance(source, int):
                self._items.append(source)
            elif isinstance(source, Path):
                self._append_latents(read_latents(source, G), source.stem)
            else:
                self._append_latents(reshape_latents(source, G), "latent")

    def __len__(self) -> int:
        return len(self._items)

    def iterate_names(self) -> Iterator[str]:
        """Yield a file stem for each latent. A duplicate gets a numeric suffix."""
        used_names = {format_seed_name(item) for item in self._items if isinstance(item, int)} if self._names else set()
        for index, item in enumerate(self._items):
            if isinstance(item, int):
                yield format_seed_name(item)
                continue
            name, copy = self._names[index], 1
            while name.casefold() in used_names:
                copy += 1
                name = f"{self._names[index]}-{copy}"
            used_names.add(name.casefold())
            yield name

    def compute_digests(self) -> dict[str, str]:
        """A digest of the values of each latent that is not a seed, by its name."""
        return {
            name: hashlib.sha256(item.numpy(force=True).tobytes()).hexdigest()
            for name, item in zip(self.iterate_names(), self._items, strict=True)
            if isinstance(item, Tensor)
        }

    @torch.no_grad()
    def compute_ws(self, indices: Iterable[int]) -> Tensor:
        """`[count, num_ws, w_dim]`, truncated and edited, on the generator's device."""
        if self.editor.centers is None:
            return self.editor.edit_latents(self._map_items(indices, self.truncation_psi))
        return self.editor.edit_latents(self.editor.truncate_latents(self._map_items(indices, 1), self.truncation_psi))

    def merge_latents(self, weights: Sequence[float]) -> None:
        """Replace the latents by their weighted average."""
        if len(weights) != len(self) or abs(total := math.fsum(weights)) < 1e-6:
            raise UserError(
                f"`weights` must have a number for each of the {len(self)} latents, and a sum other than 0."
            )
        ws = self._map_items(range(len(self)), self.truncation_psi if self.editor.centers is None else 1)
        if self.editor.centers is None:  # They are truncated already, each toward its own class's mean.
            self.truncation_psi = 1
        self._items, self._names = [], {}
        self._append_latents(torch.tensordot(ws.new_tensor(weights) / total, ws, dims=1)[None], "average")

    def iterate_batches(self, batch_size: int) -> Iterator[Tensor]:
        return map(self.compute_ws, batched(range(len(self)), batch_size))

    def _append_latents(self, ws: Tensor, name: str) -> None:
        for number, latent in enumerate(ws):
            self._names[len(self)] = name if len(ws) == 1 else f"{name}-{number:04d}"
            self._items.append(latent)

    def _map_items(self, indices: Iterable[int], psi: float) -> Tensor:
        items = [self._items[index] for index in indices]
        seeds = [item for item in items if isinstance(item, int)]
        mapped = map_seeds(self.G, seeds, self.label, psi) if seeds else torch.empty(0)
        if len(seeds) == len(items):
            return mapped
        seed_latents, truncate = iter(mapped), self.G.mapping.truncate_latents
        device = get_device(self.G)
        return torch.stack(
            [next(seed_latents) if isinstance(item, int) else truncate(item.to(device), psi) for item in items]
        )
