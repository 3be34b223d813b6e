"""Texture sticking: whether detail moves with its surface or stays with the pixels (Karras et al. 2021, Figure 1)."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from aliasfree import defaults
from aliasfree.conditioning import Label, LabelSpec
from aliasfree.generation import choose_batch_size, map_seeds, render_images
from aliasfree.images import to_pil
from aliasfree.model import Network, resolve_gan
from aliasfree.networks import Generator
from aliasfree.parameters import SEED_COUNT, PanelImageCount, RelativePosition, Seed, Truncation
from dnnlib.console import escape_control_characters, track_progress
from dnnlib.errors import UserError
from dnnlib.validation import validate_arguments

NEIGHBORHOOD = 0.2  # The interpolation weight of the averaged latents toward random others.
SIDE, CAPTION, GAP = 256, 18, 6  # Pixels. A smaller image is enlarged by a whole factor.
TITLES = ("the image, and the column that is followed", "average of nearby latents", "that column over time")


@validate_arguments
def draw_sticking(
    *networks: Network,
    titles: Sequence[str] | None = None,
    seed: Seed = defaults.SEED,
    num: PanelImageCount = defaults.STICKING_NUM,
    column: RelativePosition = defaults.STICKING_COLUMN,
    label: LabelSpec = None,
    trunc: Truncation = defaults.TRUNC,
) -> Image.Image:
    """Return a column of three panels for each network. `label` applies to those that are conditional."""
    if not networks or (titles is not None and len(titles) != len(networks)):
        raise UserError("Give at least one network, and in `titles` one string for each.")
    models = list(map(resolve_gan, networks))
    has_conditional = any(model.G.c_dim for model in models)
    labels = [None if has_conditional and not model.G.c_dim else model.resolve_label(label) for model in models]
    names = titles or [model.path.name if model.path else str(index) for index, model in enumerate(models)]
    return _arrange_columns(
        [
            (f"{name} ({model.G.config.preset})", draw_panels(model.G, seed, condition, trunc, num, column))
            for name, model, condition in zip(names, models, labels, strict=True)
        ]
    )


def draw_panels(G: Generator, seed: int, label: Label, trunc: float, count: int, column: float) -> list[Image.Image]:
    """An image; the average of `count` images near it; and one column of `count` steps of a walk, side by side.

    Detail that sticks stays sharp in the average, and draws horizontal streaks over time.
    """
    ws = map_seeds(G, [(seed + offset) % SEED_COUNT for offset in range(count + 1)], label, trunc)
    center, x = ws[:1], min(int(column * G.img_size[1]), G.img_size[1] - 1)
    walk = center.lerp(ws[1:2], torch.linspace(0, 1, count, device=ws.device)[:, None, None])
    images = iter(
        track_progress(
            _render_latents(G, torch.cat([center, center.lerp(ws[1:], NEIGHBORHOOD), walk])), "Rendering", 2 * count + 1
        )
    )
    first = next(images)
    average = sum(next(images) / count for _ in range(count))
    over_time = np.stack([image[:, x].copy() for image in images], axis=1)
    zoom = max(SIDE // max(G.img_size), 1)
    size = (G.img_size[1] * zoom, G.img_size[0] * zoom)
    model_panels = [
        _composite_on_white(np.round(pixels).astype(np.uint8), size) for pixels in (first, average, over_time)
    ]
    ImageDraw.Draw(model_panels[0]).line([((x + 0.5) * zoom, 0), ((x + 0.5) * zoom, size[1])], fill="orange")
    return model_panels


def _arrange_columns(columns: list[tuple[str, list[Image.Image]]]) -> Image.Image:
    """A column of captioned panels for each model."""
    width, height = (
        max(SIDE * (not axis), *(model_panels[0].size[axis] for _, model_panels in columns)) for axis in (0, 1)
    )
    sheet = Image.new(
        "RGB", (len(columns) * (width + GAP) + GAP, CAPTION + len(TITLES) * (height + CAPTION) + GAP), "white"
    )
    draw = ImageDraw.Draw(sheet)
    for index, (name, model_panels) in enumerate(columns):
        left = GAP + index * (width + GAP)
        draw.text((left, 3), escape_control_characters(name)[-width // 7 :], fill="black", font_size=12)
        for row, (title, panel) in enumerate(zip(TITLES, model_panels, strict=True)):
            top = 2 * CAPTION + row * (height + CAPTION)
            draw.text((left, top - CAPTION + 3), title, fill="gray", font_size=12)
            sheet.paste(panel, (left, top))
    return sheet


def _render_latents(G: Generator, ws: Tensor) -> Iterator[np.ndarray]:
    return render_images(G, ((part, None) for part in ws.split(choose_batch_size(G))), defaults.NOISE_MODE)


def _composite_on_white(pixels: np.ndarray, size: tuple[int, int]) -> Image.Image:
    image = to_pil(pixels).convert("RGBA").resize(size, Image.Resampling.NEAREST)
    return Image.alpha_composite(Image.new("RGBA", size, "white"), image).convert("RGB")
