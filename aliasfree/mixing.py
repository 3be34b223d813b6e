"""Style mixing (Karras et al. 2019, Figure 3)."""

from collections.abc import Iterator
from itertools import chain

import torch
from PIL import Image
from torch import Tensor

from aliasfree import defaults
from aliasfree.conditioning import LabelSpec
from aliasfree.directions import build_style_mask
from aliasfree.generation import choose_batch_size, render_images
from aliasfree.images import check_grid_size, fill_grid, to_pil
from aliasfree.latents import Sources
from aliasfree.model import Network, resolve_gan
from aliasfree.modules import get_device
from aliasfree.parameters import NoiseModeName, StyleIndices, Truncation
from dnnlib.console import track_progress
from dnnlib.validation import validate_arguments

COARSE_STYLE_COUNT = 7


@validate_arguments
def mix_styles(
    network: Network,
    rows: Sources = defaults.MIX_ROWS,
    cols: Sources = defaults.MIX_COLS,
    *,
    styles: StyleIndices | None = None,
    label: LabelSpec = None,
    trunc: Truncation = defaults.TRUNC,
    noise_mode: NoiseModeName = defaults.NOISE_MODE,
) -> Image.Image:
    """Return a table with `rows` at the left and `cols` at the top. A cell takes `styles` from its column."""
    model = resolve_gan(network)
    G, styles = model.G, styles or list(range(min(COARSE_STYLE_COUNT, model.G.num_ws // 2)))
    mask = build_style_mask(G, styles).to(get_device(G))
    row_latents, column_latents = (model.create_sequence(sources, label, trunc) for sources in (rows, cols))
    row_count, column_count = len(row_latents) + 1, len(column_latents) + 1
    check_grid_size(row_count, column_count, G.img_size)
    column_ws = column_latents.compute_ws(range(len(column_latents)))

    def mix_rows() -> Iterator[Tensor]:
        yield column_ws
        for row_ws in row_latents.iterate_batches(1):
            yield torch.cat([row_ws, torch.where(mask, column_ws, row_ws)])

    batches = ((ws, None) for row_ws in mix_rows() for ws in row_ws.split(choose_batch_size(G)))
    cells = track_progress(chain([None], render_images(G, batches, noise_mode)), "Mixing", row_count * column_count)
    return to_pil(fill_grid(cells, row_count, column_count, G.img_size, G.img_channels))
