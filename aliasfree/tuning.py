"""Pivotal tuning (Roich et al. 2021): trains a generator to reproduce photos at their projected latents."""

import copy
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import batched
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from aliasfree import defaults
from aliasfree.conditioning import LabelSpec
from aliasfree.generation import check_finite, sample_ws
from aliasfree.latents import reshape_latents
from aliasfree.model import Model, Network, resolve_gan
from aliasfree.modules import get_device
from aliasfree.parameters import UNCHECKED, BatchSize, Location, Seed, StepCount
from aliasfree.projection import (
    SAMPLE_COUNT,
    Projection,
    build_projections,
    choose_search_batch_size,
    compute_rate_factor,
    load_embedder,
    synthesize_images,
)
from aliasfree.targets import ImageLoss, read_target
from dnnlib.console import track_progress
from dnnlib.errors import UserError
from dnnlib.validation import validate_arguments

# The paper's 3e-4 suits 512 channels. With equalized learning rates, a narrower layer needs a larger one.
LEARNING_RATE, REFERENCE_WIDTH = 3e-4, 512
LOCALITY_WEIGHT = 0.1  # Of the loss that keeps other latents' images unchanged.
MAX_PROJECTIONS = 1000


class Tuning(NamedTuple):
    model: Model
    projections: list[Projection]  # The same latents, with the tuned model's images and scores.


@validate_arguments
def tune_model(
    network: Network,
    projections: Annotated[Projection | Iterable[Projection], UNCHECKED],
    *,
    steps: StepCount = defaults.TUNING_STEPS,
    label: LabelSpec = None,
    seed: Seed = defaults.SEED,
    vgg16: Location | None = None,
    batch: BatchSize | None = None,
) -> Tuning:
    """Return a tuned copy of `network`, which has taken `steps` steps on each batch of `projections`."""
    model, pivots = resolve_gan(network), _list_projections(projections)
    original, device, rng = model.G, get_device(model.G), np.random.default_rng(seed)
    samples = sample_ws(original, model.resolve_optional_label(label), SAMPLE_COUNT, seed)
    batches, embed = list(batched(pivots, batch or choose_search_batch_size(original))), load_embedder(original, vgg16)

    @lru_cache(1)
    def load_batch(index: int) -> tuple[Tensor, ImageLoss]:
        ws = torch.cat([reshape_latents(pivot.ws, original) for pivot in batches[index]]).to(device)
        pixels = np.stack([read_target(pivot.target, original) for pivot in batches[index]])
        return ws, ImageLoss.from_pixels(pixels, embed, device)

    G, step_count = copy.deepcopy(original), steps * len(batches)
    width = max(layer.channels for layer in G.synthesis.list_feature_maps())
    rate = LEARNING_RATE * max(REFERENCE_WIDTH / width, 1) if G.synthesis.get_style_indices() else LEARNING_RATE
    optimizer = torch.optim.Adam(G.synthesis.requires_grad_().parameters())
    for step in track_progress(range(step_count), "Tuning", step_count):
        ws, loss = load_batch(step % len(batches))
        with torch.no_grad():  # From halfway to a random latent, up to that latent.
            nearby = ws[rng.integers(len(ws))].lerp(samples[rng.integers(len(samples))], rng.uniform(0.5, 1))[None]
            locality = ImageLoss(synthesize_images(original, nearby), embed)
        with torch.enable_grad():
            images, nearby_image = synthesize_images(G, torch.cat([ws, nearby])).split([len(ws), 1])
            (loss(images).mean() + LOCALITY_WEIGHT * locality(nearby_image).mean()).backward()
        optimizer.param_groups[0]["lr"] = rate * compute_rate_factor((step + 0.5) / step_count)
        optimizer.step()
        optimizer.zero_grad()

    G.requires_grad_(False)
    results = []
    for index, members in enumerate(batches):
        ws, loss = load_batch(index)
        check_finite(images := synthesize_images(G, ws))
        results += build_projections([pivot.name for pivot in members], ws, images, loss)
    return Tuning(Model(G, model.derive_provenance()), results)


def check_tuning_count(count: int) -> None:
    if not 1 <= count <= MAX_PROJECTIONS:
        raise UserError(
            f"Tuning takes from 1 to {MAX_PROJECTIONS:,} images, not {count:,}. For more, fine-tune with train."
        )


def _list_projections(projections: Any) -> Sequence[Projection]:
    is_single = isinstance(projections, Projection) or not isinstance(projections, Iterable)
    items = [projections] if is_single else list(projections)
    if not all(isinstance(item, Projection) for item in items):
        raise UserError("`projections` must be results of `project_image` or `project_images`.")
    check_tuning_count(len(items))
    return items
