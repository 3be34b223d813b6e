"""Finds directions for a user, and draws them on a contact sheet."""

from typing import Annotated

import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from aliasfree import defaults
from aliasfree.conditioning import LabelSpec
from aliasfree.directions import build_style_mask, compute_pca_directions, compute_sefa_directions
from aliasfree.editing import Directions, DirectionSource
from aliasfree.generation import check_input_transform, choose_batch_size, render_images
from aliasfree.images import check_grid_size, fill_grid, to_pil
from aliasfree.latents import LatentSequence, Sources
from aliasfree.model import Network, resolve_gan
from aliasfree.modules import get_device
from aliasfree.parameters import UNCHECKED, Amount, DirectionCount, DirectionMethod, StyleIndices, Truncation
from dnnlib.console import track_progress
from dnnlib.errors import UserError
from dnnlib.validation import validate_arguments

COLUMN_COUNT = 7
MEAN_BATCH = 1024


@validate_arguments
def find_directions(
    network: Network,
    method: DirectionMethod | None = None,
    *,
    count: DirectionCount | None = None,
    positive: Annotated[Sources | None, UNCHECKED] = None,
    negative: Annotated[Sources | None, UNCHECKED] = None,
    styles: StyleIndices | None = None,
    label: LabelSpec = None,
) -> Tensor:
    """Return `[count, num_ws, w_dim]` directions, which are zero outside `styles`.

    With `positive` and `negative`, there is one: the difference of their means. Otherwise `method` finds them.
    """
    model = resolve_gan(network)
    G, mask = model.G, build_style_mask(model.G, styles)
    if positive is None and negative is None:
        condition = model.resolve_optional_label(label)
        is_sefa = (method or defaults.DIRECTION_METHOD) == "sefa"
        directions = compute_sefa_directions(G, condition, styles) if is_sefa else compute_pca_directions(G, condition)
        if count and count > G.w_dim:
            raise UserError(f"This network's W has {G.w_dim} dimensions. Give `count` of at most that.")
        return directions[: count or defaults.DIRECTION_COUNT] * mask
    if positive is None or negative is None or method or count:
        raise UserError("A difference needs both `positive` and `negative`, and neither `method` nor `count`.")
    first, second = (_compute_mean(model.create_sequence(sources, label, 1)) for sources in (positive, negative))
    return (first - second).cpu()[None] * mask


def _compute_mean(latents: LatentSequence) -> Tensor:
    return sum((ws.sum(0) for ws in latents.iterate_batches(MEAN_BATCH)), torch.tensor(0)) / len(latents)


@validate_arguments
def draw_directions(
    network: Network,
    directions: DirectionSource,
    source: Sources = defaults.SEED,
    *,
    amount: Amount = defaults.DIRECTION_AMOUNT,
    label: LabelSpec = None,
    trunc: Truncation = defaults.TRUNC,
    anchor: bool = False,
) -> Image.Image:
    """Return a numbered row for each direction, from `-amount` to `amount`, with `source` unedited in the middle."""
    model = resolve_gan(network)
    G, latents = model.G, model.create_sequence(source, label, trunc)
    if len(latents) != 1:
        raise UserError(f"`source` has {len(latents)} latents. Give one.")
    offsets = Directions(G, directions, latents.label).values.to(get_device(G), copy=True)
    check_grid_size(len(offsets), COLUMN_COUNT, G.img_size)
    if anchor:
        check_input_transform(G, "`anchor`")
        offsets[:, 0] = 0
    amounts = torch.linspace(-amount, amount, COLUMN_COUNT, device=offsets.device)[:, None, None]
    ws = (latents.compute_ws([0]) + amounts * offsets[:, None]).flatten(0, 1)
    cells = render_images(G, ((part, None) for part in ws.split(choose_batch_size(G))), defaults.NOISE_MODE)
    pixels = fill_grid(
        track_progress(cells, "Drawing", len(ws)), len(offsets), COLUMN_COUNT, G.img_size, G.img_channels
    )
    return _number_rows(to_pil(pixels), len(offsets))


def _number_rows(table: Image.Image, row_count: int) -> Image.Image:
    row_height = table.height / row_count
    font_size = max(row_height / 8, min(row_height, 11))
    margin = round(font_size * (0.6 * len(str(row_count - 1)) + 1))
    sheet = ImageOps.expand(table, (margin, 0, 0, 0), "white")
    draw = ImageDraw.Draw(sheet)
    for row in range(row_count):
        draw.text((margin / 2, (row + 0.5) * row_height), str(row), "black", anchor="mm", font_size=font_size)
    return sheet
