"""Finds the latent whose image is closest to a target (after Karras et al. 2020, Appendix D).

StyleGAN2's noise stays constant, so that the latent alone makes the same image in every other command.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Annotated, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from aliasfree import defaults
from aliasfree.conditioning import LabelSpec
from aliasfree.directions import compute_covariance
from aliasfree.extractors import Extractors, Weights
from aliasfree.extractors.psnr import compute_psnr
from aliasfree.generation import check_finite, choose_batch_size, sample_ws
from aliasfree.images import from_pixels, to_pil, to_pixels
from aliasfree.model import Network, resolve_gan
from aliasfree.modules import get_device, use_eval_mode
from aliasfree.networks import Generator
from aliasfree.parameters import UNCHECKED, BatchSize, LatentSpace, Location, Seed, StepCount
from aliasfree.targets import Embedder, ImageLoss, list_targets, read_target
from aliasfree.video import create_video_format, write_video
from dnnlib.console import track_progress
from dnnlib.errors import UserError
from dnnlib.validation import validate_arguments

SAMPLE_COUNT = 4096  # Random latents, whose covariance sets the step size in each direction.
STEPS_PER_CANDIDATE = 4  # The search starts from the best of some of them.
LEARNING_RATE = 0.05  # At 0.1 and above, one in three short searches ended in a poor minimum.
MAX_DEFAULT_BATCH = 16


class SearchState(NamedTuple):
    ws: Tensor  # [batch, num_ws, w_dim]
    images: Tensor
    losses: Tensor


class Projection(NamedTuple):
    ws: Tensor  # [1, num_ws, w_dim]
    image: Image.Image
    target: Image.Image  # Cropped and resized.
    psnr: float  # Between those two, in decibels.
    lpips: float
    name: str  # The stem of the target's file, with a number if another has it too.


@validate_arguments
def project_image(
    network: Network,
    target: Annotated[Image.Image | Location, UNCHECKED],
    *,
    space: LatentSpace = defaults.PROJECTION_SPACE,
    steps: StepCount = defaults.PROJECTION_STEPS,
    label: LabelSpec = None,
    seed: Seed = defaults.SEED,
    vgg16: Location | None = None,
    video: Location | None = None,
) -> Projection:
    """Search for the latent of `target`. `label` and `seed` choose the starting points; `video` records each step."""
    model, targets, video_format = resolve_gan(network), list_targets(target), video and create_video_format(video)
    if len(targets) != 1:
        raise UserError(f"`target` has {len(targets)} images, and a `video` or `project_image` takes one.")
    G, (pixels,) = model.G, (read_target(item, model.G) for item in targets.values())
    samples = sample_ws(G, model.resolve_optional_label(label), SAMPLE_COUNT, seed)
    loss = ImageLoss.from_pixels(pixels[None], load_embedder(G, vgg16), get_device(G))
    states = track_progress(_search_latents(G, loss, samples, steps, space == "w+"), "Projecting", steps)
    latest: deque[SearchState] = deque(maxlen=1)

    def render_frame(state: SearchState) -> np.ndarray:
        latest.append(state)
        return np.concatenate([pixels, to_pixels(state.images)[0]], axis=1)

    if video_format:
        write_video(map(render_frame, states), video_format, (G.img_size[0], 2 * G.img_size[1], G.img_channels))
    else:
        latest.extend(states)
    return build_projections(list(targets), latest[0].ws, latest[0].images, loss)[0]


@validate_arguments
def project_images(
    network: Network,
    target: Annotated[Image.Image | Location | Sequence[Image.Image | Location], UNCHECKED],
    *,
    space: LatentSpace = defaults.PROJECTION_SPACE,
    steps: StepCount = defaults.PROJECTION_STEPS,
    label: LabelSpec = None,
    seed: Seed = defaults.SEED,
    vgg16: Location | None = None,
    batch: BatchSize | None = None,
) -> Iterator[Projection]:
    """Like `project_image`, for a directory or a list. Every image is checked before the first search."""
    model, targets = resolve_gan(network), list_targets(target)
    G, samples = model.G, sample_ws(model.G, model.resolve_optional_label(label), SAMPLE_COUNT, seed)
    for item in targets.values():
        read_target(item, G)
    embed, batch_size = load_embedder(G, vgg16), batch or choose_search_batch_size(G)

    def project_batches() -> Iterator[Projection]:
        for number, names in enumerate(batched(targets, batch_size)):
            loss = ImageLoss.from_pixels(
                np.stack([read_target(targets[name], G) for name in names]), embed, get_device(G)
            )
            description = f"Projecting batch {number + 1} of {math.ceil(len(targets) / batch_size)}"
            (state,) = deque(
                track_progress(_search_latents(G, loss, samples, steps, space == "w+"), description, steps), 1
            )
            yield from build_projections(names, state.ws, state.images, loss)

    return project_batches()


def load_embedder(G: Generator, vgg16: Location | None) -> Embedder:
    return Extractors(Weights(vgg16=str(vgg16) if vgg16 else None), get_device(G))["lpips"]


def choose_search_batch_size(G: Generator) -> int:
    return min(choose_batch_size(G), MAX_DEFAULT_BATCH)


def synthesize_images(G: Generator, ws: Tensor) -> Tensor:
    """In float32, whose gradients do not underflow. `ws` may have one w for all layers."""
    with use_eval_mode(G):
        return G.synthesis(ws.expand(-1, G.num_ws, -1), "const", force_fp32=True)


@torch.no_grad()
def build_projections(names: Sequence[str], ws: Tensor, images: Tensor, loss: ImageLoss) -> list[Projection]:
    """The scores are those of the images as they are saved, in 8 bits."""
    pixels = to_pixels(images)
    saved = from_pixels(torch.from_numpy(pixels).to(images.device))
    errors, distances = (saved - loss.expected).square().mean((1, 2, 3)).tolist(), loss.compute_lpips(saved).tolist()
    rows = zip(ws.split(1), pixels, to_pixels(loss.expected), errors, distances, names, strict=True)
    return [
        Projection(w, to_pil(a), to_pil(b), compute_psnr(error), distance, name)
        for w, a, b, error, distance, name in rows
    ]


def _search_latents(
    G: Generator, loss: ImageLoss, samples: Tensor, steps: int, per_layer: bool
) -> Iterator[SearchState]:
    """Yield each image's best state so far at each step. `per_layer` searches W+, in which each layer has its own w."""
    with torch.no_grad():
        candidates = torch.cat([samples.mean(0, keepdim=True), samples[: min(steps // STEPS_PER_CANDIDATE, 512)]])[
            :, None
        ]
        parts = candidates.split(choose_search_batch_size(G))
        table = torch.cat([loss.compare_all(synthesize_images(G, part).clamp(-1, 1)) for part in parts])
        starts, covariance_root = candidates[table.argmin(0)], _compute_covariance_root(samples)
    shared, layer_offsets = (
        torch.zeros(len(starts), count, G.w_dim, device=starts.device, requires_grad=True) for count in (1, G.num_ws)
    )
    optimizer, best = torch.optim.Adam([shared, layer_offsets], betas=(0.9, 0.99)), None
    for step in range(steps):
        with torch.enable_grad():
            ws = starts + (shared + layer_offsets * per_layer) @ covariance_root
            losses = loss(images := synthesize_images(G, ws))
            shared.grad, layer_offsets.grad = torch.autograd.grad(losses.sum(), [shared, layer_offsets])
        state = SearchState(ws.detach(), images.detach(), losses.detach())
        if best is None:
            check_finite(images)
        yield (best := _select_better(state, best or state))
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * compute_rate_factor((step + 1) / steps)
        optimizer.step()


def _select_better(new: SearchState, old: SearchState) -> SearchState:
    is_better = new.losses < old.losses
    return SearchState(
        *(torch.where(is_better.view(-1, *[1] * (a.ndim - 1)), a, b) for a, b in zip(new, old, strict=True))
    )


def _compute_covariance_root(samples: Tensor) -> Tensor:
    """The matrix that maps a unit step to one standard deviation of `samples` in that direction."""
    variances, axes = torch.linalg.eigh(compute_covariance(samples))
    return (axes * variances.clamp(min=0).sqrt()).T.float()


def compute_rate_factor(progress: float) -> float:
    """A short linear warmup, and a cosine decay over the second half."""
    return min(progress / 0.05, 1) * (1 - math.cos(math.pi * min((1 - progress) / 0.5, 1))) / 2
