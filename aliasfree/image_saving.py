"""Generates images into a directory: a PNG file for each seed or latent, or one grid."""

import math
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple

from aliasfree import defaults
from aliasfree.conditioning import LabelSpec
from aliasfree.images import check_grid_size, encode_png, fill_grid, save_pngs
from aliasfree.latents import Sources, encode_latents, format_seed_name, list_seeds, list_sources
from aliasfree.model import Network, generate_images, resolve_gan, resolve_model
from aliasfree.networks.sizes import Size
from aliasfree.outputs import OutputWriter, check_writable, create_directory
from aliasfree.parameters import Grid, Location, Truncation, parse_path
from dnnlib.console import track_progress
from dnnlib.errors import UserError
from dnnlib.validation import validate_arguments

LATENT_BATCH = 256


class SavedImages(NamedTuple):
    path: Path  # The directory, or the grid's file.
    image_count: int


@validate_arguments
def save_images(
    network: Network,
    sources: Sources,
    outdir: Location = defaults.OUTDIR,
    *,
    label: LabelSpec = None,
    trunc: Truncation = defaults.TRUNC,
    grid: Grid | Literal["auto"] | None = None,
    save_latents: bool = False,
    writer: OutputWriter | None = None,
    **options: Any,
) -> SavedImages:
    """Write `seed0000.png` and so on, or `grid.png` with `grid` columns and rows, or `panorama.png`.

    `save_latents` adds `seed0000.npz` and so on. `options` are those of `generate_images`.
    """
    model, source_list = resolve_model(network), list_sources(sources)
    directory, output_writer = parse_path(outdir), writer or OutputWriter()
    stream = generate_images(
        resolve_gan(model) if save_latents else model, source_list, label=label, truncation_psi=trunc, **options
    )
    sequence, size = stream.latents, stream.size
    is_panorama = bool(options.get("panorama"))
    if is_panorama and grid:
        raise UserError("A `panorama` is one image. Omit `grid`.")
    count, digests = (len(sequence), sequence.compute_digests()) if sequence else (len(source_list), {})
    shape = (1, 1) if is_panorama else grid and _get_grid_shape(grid, count, size)
    grid_path = directory / ("panorama.png" if is_panorama else "grid.png")

    # Each file depends on its own seed or latent only, and the grid on all of them.
    seeds = [source for source in source_list if isinstance(source, int)] if shape else None
    grid_key = repr((shape, seeds, list(digests.values())))

    def get_key(path: Path) -> str:
        return digests.get(path.stem, path.stem)

    def iterate_paths(suffix: str) -> Iterator[Path]:
        names = sequence.iterate_names() if sequence else map(format_seed_name, list_seeds(source_list))
        return (directory / f"{name}{suffix}" for name in names)

    check_writable(directory / f"{max(digests, key=lambda name: len(os.fsencode(name)), default='grid')}.png")
    if shape:
        output_writer.check_output(grid_path, grid_key)
    for path in chain(() if shape else iterate_paths(".png"), iterate_paths(".npz") if save_latents else ()):
        output_writer.check_output(path, get_key(path))

    images = track_progress(stream, "Generating", 1 if is_panorama else count)
    with create_directory(directory):
        if shape:
            (pixels,) = images if is_panorama else [fill_grid(images, *shape, size, model.G.img_channels)]
            output_writer.write_output(grid_path, encode_png(pixels, contact_sheet=True), grid_key)
        else:
            save_pngs(
                images, iterate_paths(".png"), lambda path, png: output_writer.write_output(path, png, get_key(path))
            )
        if save_latents and sequence:
            latents = chain.from_iterable(sequence.iterate_batches(LATENT_BATCH))
            for path, ws in zip(iterate_paths(".npz"), latents, strict=True):
                output_writer.write_output(path, encode_latents(ws[None]), get_key(path))
    return SavedImages(grid_path if shape else directory, 1 if is_panorama else count)


def _get_grid_shape(grid: Grid | Literal["auto"], count: int, size: Size) -> tuple[int, int]:
    """Return rows and columns."""
    columns = math.ceil(math.sqrt(count)) if grid == "auto" else grid[0]
    rows = math.ceil(count / columns) if grid == "auto" else grid[1]
    if rows * columns < count:
        raise UserError(f"A grid of {columns}x{rows} cannot hold {count} images. Give a larger `grid`.")
    check_grid_size(rows, columns, size)
    return rows, columns
