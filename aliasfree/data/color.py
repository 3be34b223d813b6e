"""Converts images with an embedded ICC profile to sRGB."""

import io
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from PIL import Image

_PROFILE_MODES = {"1": "L", "L": "L", "LA": "L", "P": "RGB", "PA": "RGB", "RGB": "RGB", "RGBA": "RGB", "CMYK": "CMYK"}
SRGB_TOLERANCE = 2  # A profile that changes no level by more than this is a variant of sRGB, and is not applied.


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """Keeps gray images gray, and keeps alpha. As in viewers, an invalid or mismatched profile is ignored."""
    profile, mode = image.info.get("icc_profile"), _PROFILE_MODES.get(image.mode)
    if not (isinstance(profile, bytes) and mode and (transform := _build_transform(profile, mode))):
        return image
    if not image.has_transparency_data:
        return transform(image.convert(mode))
    image = image.convert(mode + "A")
    converted = transform(image.convert(mode))
    converted.putalpha(image.getchannel("A"))
    return converted


@lru_cache(32)
def _build_transform(profile: bytes, mode: str) -> Callable[[Image.Image], Image.Image] | None:
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    if mode == "CMYK":
        return transform.apply
    levels = np.arange(256, dtype=np.uint8)
    test_pixels = levels[None] if mode == "L" else np.stack(np.meshgrid(*[levels[::15]] * 3), axis=-1).reshape(1, -1, 3)
    output = transform.apply(Image.fromarray(test_pixels)).convert(mode)
    if np.abs(np.asarray(output, int) - test_pixels).max() <= SRGB_TOLERANCE:
        return None
    table = list(output.tobytes())
    return transform.apply if mode == "RGB" else lambda image: image.point(table)
