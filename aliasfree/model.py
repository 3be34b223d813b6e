"""Loads a checkpoint as a model, and generates its images."""

import copy
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from PIL import Image
from pydantic import NonNegativeInt
from torch import Tensor, nn

from aliasfree import defaults
from aliasfree.checkpoints import Provenance, Snapshot, save_snapshot
from aliasfree.checkpoints.loading import open_checkpoint
from aliasfree.checkpoints.runs import resolve_best_alias
from aliasfree.conditioning import Label, LabelSpec, encode_label, resolve_label
from aliasfree.editing import create_editor, split_editing_options
from aliasfree.generation import (
    build_fixed_transform,
    check_finite,
    choose_batch_size,
    render_images,
    resolve_canvas,
    resolve_sampler,
)
from aliasfree.images import to_pil, to_pixels
from aliasfree.latents import LatentSequence, Sources, list_seeds, list_sources
from aliasfree.modules import get_device
from aliasfree.networks import BaseGenerator, Generator, has_mapping
from aliasfree.networks.canvas import PANORAMA_MARGIN, Panorama, get_panorama_axis
from aliasfree.networks.sizes import Size
from aliasfree.outputs import prepare_output
from aliasfree.parameters import (
    UNCHECKED,
    Amount,
    BatchSize,
    Canvas,
    Location,
    NoiseModeName,
    Rotation,
    Translation,
    Truncation,
    parse_path,
)
from aliasfree.plain_module import PlainGenerator
from dnnlib.errors import UserError
from dnnlib.settings import Settings
from dnnlib.urls import is_http_url, redact_url
from dnnlib.validation import validate_arguments
from torch_utils.devices import select_device
from torch_utils.frozen import FrozenWeights

MIN_PANORAMA_SPACING = 8

Device = Annotated[str | torch.device | None, UNCHECKED]


@dataclass(frozen=True)
class ImageStream(Iterator[np.ndarray]):
    images: Iterator[np.ndarray]
    size: Size
    latents: LatentSequence | None = None  # Those of the images, if the generator has a mapping network.

    def __next__(self) -> np.ndarray:
        return next(self.images)


@dataclass(frozen=True)
class BaseModel:
    G: BaseGenerator
    provenance: Provenance
    path: Path | None = None  # Of a local checkpoint, whose run directory records the training data.
    name: str | None = None  # Of the checkpoint, without its directory or credentials.

    def resolve_label(self, label: LabelSpec) -> Label:
        return resolve_label(label, self.G.c_dim, self.provenance.class_names, self.provenance.vector_labels)

    def resolve_optional_label(self, label: LabelSpec) -> Label:
        """Like `resolve_label`, but None stands for all classes."""
        return self.resolve_label(label) if label is not None or self.provenance.vector_labels else None

    def derive_provenance(self) -> Provenance:
        """That of a model which is made from this one."""
        ancestors = *self.provenance.ancestors, *filter(None, [self.name])
        return self.provenance.model_copy(update={"ancestors": ancestors, "kimg": None, "training_set_kwargs": None})

    @validate_arguments
    def save(self: Any, path: Location) -> None:
        """Write the generator as a `.safetensors` snapshot."""
        with prepare_output(path, [".safetensors"]) as output:
            save_snapshot(Snapshot(self.G, provenance=self.provenance), output)

    @validate_arguments
    def images(
        self: Any,
        sources: Sources,
        *,
        label: LabelSpec = None,
        trunc: Truncation = defaults.TRUNC,
        **options: Any,
    ) -> list[Image.Image]:
        """Return an image for each seed or latent. `options` are those of `generate_images`."""
        return list(map(to_pil, generate_images(self, sources, label=label, truncation_psi=trunc, **options)))


@dataclass(frozen=True)
class Model(BaseModel):
    """A GAN. Its methods take seeds, latent files and latents, singly or in a list. `label` is a class or a vector."""

    G: Generator

    @validate_arguments
    def latents(
        self: Any, sources: Sources, *, label: LabelSpec = None, trunc: Truncation = defaults.TRUNC, **editing: Any
    ) -> Tensor:
        """Return `[count, num_ws, w_dim]`, which `images` accepts. `editing` is as for `generate_images`."""
        sequence = self.create_sequence(sources, label, trunc, **editing)
        return sequence.compute_ws(range(len(sequence)))

    def create_sequence(
        self, sources: Sources, label: LabelSpec, trunc: float, weights: Sequence[float] | None = None, **editing: Any
    ) -> LatentSequence:
        source_list, (editing, unknown) = list_sources(sources), split_editing_options(editing)
        resolve_sampler(self.G, unknown)
        has_seeds = editing.get("mix_seed") is not None or any(isinstance(source, int) for source in source_list)
        condition = self.resolve_label(label) if has_seeds else None
        editor = create_editor(self.G, condition, trunc, **editing)
        sequence = LatentSequence(self.G, source_list, condition, trunc, editor)
        if weights is not None:
            sequence.merge_latents(weights)
        return sequence


@dataclass(frozen=True)
class DiffusionModel(BaseModel):
    """A family without a mapping network, whose images come from seeds and a sampler."""

    def images(self, seeds: Sources, **options: Any) -> list[Image.Image]:  # type: ignore[override]
        """`options` are `label`, `batch` and the sampler's settings."""
        return super().images(seeds, **options)


# A model, a generator, any module with `z_dim` and `c_dim`, a `training.Run`, or a checkpoint's location.
Network = Annotated[BaseModel | nn.Module | str | os.PathLike[str], UNCHECKED]


@validate_arguments
def load(source: Location, device: Device = None) -> Model | DiffusionModel:
    """Load a file, a URL, a run directory or a published model, by default onto a GPU if there is one."""
    target, source = resolve_device(device), os.fspath(source)
    is_local = not is_http_url(source) and os.path.exists(resolve_best_alias(parse_path(source)))  # noqa: PTH110
    snapshot, checkpoint = open_checkpoint(source)
    path = checkpoint.absolute() if is_local else None
    G = copy.deepcopy(snapshot.G_ema).to(target)
    if G.config.has_input_transform:  # The file may hold the transform that a script last set.
        G.get_buffer("synthesis.input.transform").copy_(torch.eye(3))
    return _create_model(G, snapshot.provenance, path, path.name if path else redact_url(source))


def resolve_device(device: Device) -> torch.device:
    return select_device(None if device is None else str(device))


def resolve_model(network: Network, device: Device = None) -> BaseModel:
    """Load or wrap `network`. A network in memory is shared, unless it must be copied to another `device`."""
    if isinstance(network, str | os.PathLike):
        return load(network, device)
    if isinstance(network, nn.Module):
        network = _create_model(
            network if isinstance(network, BaseGenerator) else PlainGenerator(network), Provenance()
        )
    if not isinstance(network, BaseModel):
        raise UserError(
            f"The network is a {type(network).__name__}. Give a model, a torch.nn.Module, a run or a checkpoint's path."
        )
    if device is None or resolve_device(device) == get_device(network.G):
        return network
    return replace(network, G=copy.deepcopy(network.G).to(resolve_device(device)))


def resolve_gan(network: Network) -> Model:
    """Like `resolve_model`, for functions that need W latents."""
    model = resolve_model(network)
    if not has_mapping(model.G):
        raise UserError(f"This needs a GAN's W latents, and a {model.G.config.model} model has no mapping network.")
    return Model(model.G, model.provenance, model.path, model.name)


def _create_model(
    G: BaseGenerator, provenance: Provenance, path: Path | None = None, name: str | None = None
) -> Model | DiffusionModel:
    return Model(G, provenance, path, name) if has_mapping(G) else DiffusionModel(G, provenance, path, name)


@validate_arguments
def generate_images(
    G: Network,
    seeds: Sources,
    *,
    class_index: NonNegativeInt | None = None,
    label: LabelSpec = None,
    truncation_psi: Truncation = defaults.TRUNC,
    translate: Translation = defaults.TRANSLATE,
    rotate: Rotation = defaults.ROTATE,
    noise_mode: NoiseModeName = defaults.NOISE_MODE,
    canvas: Canvas | None = None,
    panorama: bool = False,
    weights: list[Amount] | None = None,
    batch: BatchSize | None = None,
    **options: Any,
) -> ImageStream:
    """Yield a uint8 `[height, width, channels]` image for each seed or latent, a batch at a time.

    `translate` is in image widths and `rotate` in degrees. `canvas` is (width, height). With `panorama` the
    latents share one image, and with `weights` they are averaged into one. `options` are a GAN's `EDITING_PARAMETERS`
    or a diffusion model's sampler settings. The arguments are validated before the first iteration.
    """
    model = resolve_model(G)
    if class_index is not None:
        if label is not None:
            raise UserError("`class_index` and `label` are both given. Give one of them.")
        label = encode_label(model.G, class_index)[0] if model.G.c_dim else None
    editing, sampling = split_editing_options(options)
    sampler = resolve_sampler(model.G, sampling)
    if has_mapping(model.G):
        sequence = resolve_gan(model).create_sequence(seeds, label, truncation_psi, weights, **editing)
        transform = build_fixed_transform(model.G, translate, rotate)
        if panorama:
            return _render_panorama(sequence, canvas, transform)
        size = resolve_canvas(model.G, canvas)
        batches = sequence.iterate_batches(batch or choose_batch_size(model.G, size))
        images = render_images(model.G, ((ws, transform) for ws in batches), noise_mode, size)
        return ImageStream(images, size or model.G.img_size, sequence)
    for name, value, default in (
        ("canvas", canvas, None),
        ("panorama", panorama, False),
        ("weights", weights, None),
        *((name, name, None) for name in editing),
        ("trunc", truncation_psi, defaults.TRUNC),
        ("translate", translate, defaults.TRANSLATE),
        ("rotate", rotate, defaults.ROTATE),
        ("noise_mode", noise_mode, defaults.NOISE_MODE),
    ):
        if value != default:
            raise UserError(
                f"`{name}` is for GANs with a mapping network, not a {model.G.config.model} model. Omit it."
            )
    c = encode_label(model.G, model.resolve_label(label))
    images = _sample_images(model.G, list_seeds(seeds), c, sampler, batch or choose_batch_size(model.G))
    return ImageStream(images, model.G.img_size)


def _render_panorama(latents: LatentSequence, canvas: Canvas | None, transform: Tensor | None) -> ImageStream:
    """The last latent blends into the first, so that the image can be repeated."""
    G, count = latents.G, len(latents)
    size: Size = resolve_canvas(G, canvas, (G.img_size[0], count * G.img_size[1])) or G.img_size
    spacing = size[axis := get_panorama_axis(size)] / count
    if spacing < MIN_PANORAMA_SPACING:
        raise UserError(f"{count:,} latents get less than {MIN_PANORAMA_SPACING} pixels each. Use a larger `canvas`.")
    ws = latents.compute_ws(index % count for index in range(-PANORAMA_MARGIN, count + PANORAMA_MARGIN))
    offsets = ws.new_tensor([-spacing * (len(ws) - 1) / 2])
    images = render_images(G, [(Panorama(ws[None], offsets, spacing, axis), transform)], defaults.NOISE_MODE, size)
    return ImageStream(images, size, latents)


def _sample_images(
    G: BaseGenerator, seeds: Sequence[int], c: Tensor, sampler: Settings | None, batch_size: int
) -> Iterator[np.ndarray]:
    frozen = FrozenWeights()
    for chunk in batched(seeds, batch_size):
        with torch.no_grad(), frozen.enable_cache():
            images = G.config.sample(G, chunk, c.expand(len(chunk), -1), sampler)
        check_finite(images)
        yield from to_pixels(images)
