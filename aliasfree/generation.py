"""Steps that all generation shares: latents, input transforms, batching and rendering."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aliasfree import defaults
from aliasfree.conditioning import Label, encode_label
from aliasfree.images import check_grid_size, quantize_images
from aliasfree.modules import get_device
from aliasfree.networks import BaseGenerator, Generator
from aliasfree.networks.canvas import Panorama
from aliasfree.networks.sizes import Size
from aliasfree.networks.synthesis import NoiseMode
from aliasfree.parameters import SAMPLER_PARAMETERS, Canvas
from aliasfree.synthesizer import Synthesizer
from dnnlib.errors import UserError
from dnnlib.settings import Settings
from torch_utils.devices import AsyncHostCopy, copy_to_device

# Values in a batch's largest feature map. A CPU is fastest while they fit its cache; a GPU needs many for occupancy.
BATCH_VALUES = {"cpu": 1 << 21, "gpu": 1 << 28}
MAX_BATCH, MAPPING_BATCH = 64, 1024


def draw_latents(seeds: Sequence[int], z_dim: int) -> Tensor:
    """The latent of each seed, as StyleGAN3 draws it."""
    return torch.from_numpy(np.stack([np.random.RandomState(seed).randn(z_dim) for seed in seeds])).float()


def build_inverse_transform(translate: Sequence[float] = defaults.TRANSLATE, rotate: float = defaults.ROTATE) -> Tensor:
    """The transform that rotates the image counterclockwise by `rotate` degrees, then shifts it right and down."""
    shifts, angles = (torch.tensor([value], dtype=torch.float64) for value in (translate, math.radians(rotate)))
    return build_inverse_transforms(shifts, angles)[0]


def build_inverse_transforms(shifts: Tensor, angles: Tensor) -> Tensor:
    """Input transforms for `[batch, 2]` shifts, in image widths, and `[batch]` angles in radians."""
    (x, y), cos, sin, zero = shifts.unbind(1), angles.cos(), angles.sin(), torch.zeros_like(angles)
    entries = [cos, -sin, sin * y - cos * x, sin, cos, -sin * x - cos * y, zero, zero, zero + 1]
    return torch.stack(entries, dim=1).view(-1, 3, 3).float()


def choose_batch_size(G: BaseGenerator, canvas: Size | None = None) -> int:
    largest = max(G.count_largest_activation() * math.prod(canvas or G.img_size) // math.prod(G.img_size), 1)
    return min(max(BATCH_VALUES["cpu" if get_device(G).type == "cpu" else "gpu"] // largest, 1), MAX_BATCH)


def resolve_sampler(
    G: BaseGenerator | None, options: Mapping[str, Any], precision: str | None = None
) -> Settings | None:
    """The sampler that a user's options describe. `G` is None where images are given instead of a network."""
    if G is None or G.config.parse_sampler({}) is None:
        for name in options.keys() - SAMPLER_PARAMETERS:
            raise UserError(f"There is no parameter `{name}`. Check its spelling.")
    if G is None:
        for name in options:
            raise UserError(f"`{name}` is for diffusion models, and no network is given. Omit it.")
        return None
    sampler = G.config.parse_sampler(options)
    if sampler and precision not in (None, "fp32") and not G.config.has_reduced_layers:
        raise UserError("A diffusion model runs in float32. Omit `precision`.")
    return sampler


def check_input_transform(G: Generator, parameter_names: str) -> None:
    if not G.config.has_input_transform:
        raise UserError(f"A {G.config.preset} generator has no input transform. Omit {parameter_names}.")


def resolve_canvas(G: Generator, canvas: Canvas | None, default: Size | None = None) -> Size | None:
    """Validate a user's (width, height), or else `default`, and return it as (height, width)."""
    if (size := default if canvas is None else (canvas[1], canvas[0])) is None:
        return None
    if not G.config.has_canvas:
        raise UserError(f"A {G.config.preset} generator has a fixed size. `canvas` and `panorama` need StyleGAN3.")
    check_grid_size(1, 1, size, remedy="Use a smaller `canvas`")
    return size


def build_fixed_transform(G: Generator, translate: Sequence[float], rotate: float) -> Tensor | None:
    """None for a generator that has no input transform, if `translate` and `rotate` are zero."""
    if any(translate) or rotate:
        check_input_transform(G, "`translate` and `rotate`")
    return build_inverse_transform(translate, rotate).to(get_device(G)) if G.config.has_input_transform else None


@torch.no_grad()
def map_seeds(
    G: Generator, seeds: Sequence[int], label: Label = None, truncation_psi: float = defaults.TRUNC
) -> Tensor:
    """`[len(seeds), num_ws, w_dim]`, on the generator's device."""
    device, c = get_device(G), encode_label(G, label).expand(len(seeds), -1).contiguous()
    return G.mapping(copy_to_device(draw_latents(seeds, G.z_dim), device), copy_to_device(c, device), truncation_psi)


@torch.no_grad()
def sample_ws(G: Generator, label: Label, count: int, seed: int = defaults.SEED) -> Tensor:
    """`[count, w_dim]`. Without `label`, a conditional generator gets random classes."""
    rng, device = np.random.default_rng(seed), get_device(G)
    z, c = torch.from_numpy(rng.standard_normal((count, G.z_dim), np.float32)), torch.zeros(count, G.c_dim)
    if label is not None:
        c[:] = encode_label(G, label)
    elif G.c_dim:
        c[torch.arange(count), torch.from_numpy(rng.integers(G.c_dim, size=count))] = 1
    chunks = zip(z.split(MAPPING_BATCH), c.split(MAPPING_BATCH), strict=True)
    return torch.cat([G.mapping(z.to(device), c.to(device))[:, 0].clone() for z, c in chunks])


def render_images(
    G: Generator,
    batches: Iterable[tuple[Tensor | Panorama, Tensor | None]],
    noise_mode: NoiseMode,
    canvas: Size | None = None,
) -> Iterator[np.ndarray]:
    """A uint8 `[height, width, channels]` image for each of the ws in `batches`, which come with their transforms."""
    pending: deque[tuple[AsyncHostCopy, AsyncHostCopy]] = deque()
    synthesize = Synthesizer(G)
    for latents, transform in batches:
        if isinstance(latents, Panorama) or canvas:
            quantized, checksum = synthesize.render_canvas(latents, canvas or G.img_size, transform)
        else:
            images = synthesize(latents, noise_mode, transform)
            quantized, checksum = quantize_images(images).permute(0, 2, 3, 1).contiguous(), images.sum()
        pending.append((AsyncHostCopy(quantized), AsyncHostCopy(checksum)))
        if len(pending) > (not quantized.is_cpu):  # A GPU gets its next batch before the host waits for this one.
            yield from _receive_pixels(*pending.popleft())
    for pixels, total in pending:
        yield from _receive_pixels(pixels, total)


def _receive_pixels(pixels: AsyncHostCopy, total: AsyncHostCopy) -> np.ndarray:
    check_finite(total.result())
    return pixels.result().numpy()


def check_finite(images: Tensor) -> None:
    """Quantization would turn NaN into black pixels."""
    if not images.isfinite().all():
        raise UserError(
            "The network's output is NaN or infinite. Use a smaller `trunc`, latent or label vector, or "
            "`precision=fp32`. If it persists, the checkpoint has diverged: use an earlier snapshot."
        )
