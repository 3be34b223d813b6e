"""Crops and resizes an image to the size of a data set."""

import math

from PIL import Image

from aliasfree.data import decoding
from aliasfree.defaults import Transform
from aliasfree.networks.sizes import Size, format_size

# Cheap reductions, by the JPEG decoder and by box averages, stop at this multiple of the final size. Lanczos does
# the rest, so that what they alias lies mostly above the band that it keeps.
OVERSAMPLING = 2


def get_output_size(size: Size, transform: Transform | None) -> Size:
    return (size[1], size[1]) if transform == "center-crop-wide" else size


def resize_image(image: Image.Image, size: Size, transform: Transform | None, channels: int) -> Image.Image:
    """Decode `image` at `size`: stretched, or cropped about its center. The wide crop is then padded to a square."""
    height, width = decoding.read_header(image).size
    scale = max(size[0] / height, size[1] / width)
    if transform == "center-crop-wide" and scale > 1:
        raise ValueError(f"it is smaller than {format_size(size)}")
    draft_result = image.draft(
        None, (math.ceil(image.width * scale * OVERSAMPLING), math.ceil(image.height * scale * OVERSAMPLING))
    )
    draft_area_ratio = draft_result[1][2] * draft_result[1][3] / (width * height) if draft_result else 1
    image = decoding.decode_image(image, channels)

    crop_height, crop_width = (size[0] / scale, size[1] / scale) if transform else (height, width)
    left, top = (width - round(crop_width)) // 2, (height - round(crop_height)) // 2
    box = (left, top, left + max(round(crop_width), 1), top + max(round(crop_height), 1))
    x0, y0, x1, y1 = (edge * math.sqrt(draft_area_ratio) for edge in box)
    scaled_box = (x0, y0, min(x1, image.width), min(y1, image.height))
    image = image.resize(size[::-1], Image.Resampling.LANCZOS, scaled_box, reducing_gap=OVERSAMPLING + 1)
    if transform != "center-crop-wide":
        return image
    canvas = Image.new(image.mode, (size[1], size[1]), "black")
    canvas.paste(image, (0, (size[1] - size[0]) // 2))
    return canvas
