"""Converts between the networks' images, in -1..1, and uint8 pixels, and writes PNG files.

`aliasfree.data` imports this module, so its constants are imported where they are used.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from aliasfree.networks.sizes import Size
from aliasfree.outputs import prepare_output
from aliasfree.parameters import UNCHECKED, Location
from dnnlib.errors import UserError
from dnnlib.files import atomic_path
from dnnlib.parallel import map_in_threads
from dnnlib.validation import validate_arguments

GROUP_BYTES = 1 << 17


def quantize_images(images: Tensor) -> Tensor:
    """Uint8, rounded as StyleGAN3 rounds them."""
    return (images * 127.5 + 128).clamp(0, 255).to(torch.uint8)


def to_pixels(images: Tensor) -> np.ndarray:
    """Uint8 `[batch, height, width, channels]`."""
    return quantize_images(images).permute(0, 2, 3, 1).contiguous().numpy(force=True)


def to_rgb(levels: Tensor) -> Tensor:
    """Three channels from gray, or from RGBA on white. `levels` is float `[batch, channels, height, width]`, 0..255."""
    if levels.shape[1] == 4:
        return 255 + (levels[:, :3] - 255) * (levels[:, 3:] / 255)
    return levels.expand(-1, 3, -1, -1)


def from_pixels(pixels: Tensor) -> Tensor:
    """Float `[batch, channels, height, width]` from uint8 `[batch, height, width, channels]`."""
    return pixels.permute(0, 3, 1, 2).float() / 127.5 - 1


def check_grid_size(rows: int, columns: int, size: Size, remedy: str = "Use fewer images") -> None:
    """Refuse a grid of images of `size` that would be too large to hold, or for other programs to open."""
    from aliasfree.data.pixel_limit import MAX_PIXELS

    height, width = rows * size[0], columns * size[1]
    if height * width > MAX_PIXELS:
        raise UserError(f"An image of {width}x{height} is over the limit of {MAX_PIXELS:,} pixels. {remedy}.")


def tile_images(pixels: np.ndarray, columns: int) -> np.ndarray:
    """Lay out `[rows * columns, height, width, channels]` as one image."""
    _, height, width, channels = pixels.shape
    return pixels.reshape(-1, columns, height, width, channels).swapaxes(1, 2).reshape(-1, columns * width, channels)


def fill_grid(images: Iterable[np.ndarray | None], rows: int, columns: int, size: Size, channels: int) -> np.ndarray:
    """One image, filled row by row. Cells without an image are black, or transparent."""
    check_grid_size(rows, columns, size)
    cells = np.zeros((rows, size[0], columns, size[1], channels), np.uint8)
    for index, image in enumerate(images):
        if image is not None:
            cells[index // columns, :, index % columns] = image
    return cells.reshape(rows * size[0], columns * size[1], channels)


def to_pil(pixels: np.ndarray) -> Image.Image:
    """Gray, RGB or RGBA, from `[height, width, channels]`."""
    is_valid = isinstance(pixels, np.ndarray) and pixels.dtype == np.uint8 and pixels.size
    if not (is_valid and pixels.ndim >= 2 and pixels.shape[2:] in ((), (1,), (3,), (4,))):
        raise UserError("`pixels` must be a uint8 array [height, width, channels] with 1, 3 or 4 channels.")
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def encode_png(pixels: np.ndarray, *, contact_sheet: bool = False) -> bytes:
    """A contact sheet is a composite image. Its text chunk makes the data reader skip it."""
    from aliasfree.data.headers import CONTACT_SHEET, CONTENT_KEY

    metadata = PngInfo()
    if contact_sheet:
        metadata.add_text(CONTENT_KEY, CONTACT_SHEET)
    to_pil(pixels).save(file := io.BytesIO(), "PNG", compress_level=3, pnginfo=metadata)
    return file.getvalue()


def save_png(pixels: np.ndarray, path: Path, *, contact_sheet: bool = False) -> None:
    with atomic_path(path, durable=False) as temporary:
        temporary.write_bytes(encode_png(pixels, contact_sheet=contact_sheet))


@validate_arguments
def save_contact_sheet(pixels: Annotated[np.ndarray | Image.Image, UNCHECKED], path: Location) -> None:
    """Write a grid or a table as a PNG file that training and the metrics skip."""
    with prepare_output(path, [".png"]) as output:
        save_png(np.asarray(pixels) if isinstance(pixels, Image.Image) else pixels, output, contact_sheet=True)


def is_sample_image(path: Path) -> bool:
    """Whether `path` is an image file other than a contact sheet."""
    from aliasfree.data.headers import CONTACT_SHEET, CONTENT_KEY

    try:
        with Image.open(path) as image:
            return image.info.get(CONTENT_KEY) != CONTACT_SHEET
    except (OSError, ValueError, Image.DecompressionBombError):
        return path.suffix.lower() in (".png", ".jpg", ".gif")


def save_pngs(images: Iterable[np.ndarray], paths: Iterable[Path], write: Callable[[Path, bytes], object]) -> None:
    """Encode and `write` each image on a background thread, while the next images are generated."""
    jobs = zip(images, paths, strict=True)

    def group_jobs() -> Iterator[list[tuple[np.ndarray, Path]]]:
        """A task for each small file would take the GIL from the generator too often."""
        for first in jobs:
            yield [first, *islice(jobs, min(GROUP_BYTES // first[0].nbytes, 255))]

    for _ in map_in_threads(lambda group: [write(path, encode_png(pixels)) for pixels, path in group], group_jobs()):
        pass
