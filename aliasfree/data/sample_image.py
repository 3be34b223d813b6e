"""A Pillow image whose samples come from an array, for files that Pillow cannot reduce to 8 bits correctly."""

from collections.abc import Callable
from typing import IO, Any

import numpy as np
from PIL import Image, ImageFile

from aliasfree.data.errors import import_decoder
from aliasfree.data.intensity import (
    FULL_16_BIT_RANGE,
    IntensityRanges,
    Range,
    SampleKind,
    choose_range,
    find_extremes,
    quantize_samples,
)


class SampleImage(Image.Image):
    """Quantizes `read_samples()`, which is `[height, width, bands of mode]`, when it is loaded.

    The range is `declared_range`, else the one for `kind` in `intensity_ranges`, else derived from this image alone.
    """

    def __init__(
        self,
        mode: str,
        size: tuple[int, int],
        dtype: np.dtype,
        read_samples: Callable[[], np.ndarray],
        *,
        declared_range: Range | None = None,
        inverted: bool = False,
        premultiplied: bool = False,
    ) -> None:
        super().__init__()
        self._mode, self._size, self._read_samples = mode, size, read_samples
        self._inverted, self._premultiplied = inverted, premultiplied
        self._color_count = len(mode.removesuffix("A"))
        self.dtype, self.declared_range = dtype, declared_range
        self.kind: SampleKind = "float" if dtype.kind == "f" else "integer"
        self.intensity_ranges: IntensityRanges = {}

    def read_extremes(self) -> Range:
        return find_extremes(self._read_samples()[..., : self._color_count])

    def load(self) -> Any:
        if self._im is None:
            pixels = self._quantize(self._read_samples())
            raw_mode = self.mode.replace("A", "a") if self._premultiplied else self.mode
            self.im = Image.frombytes(raw_mode, self.size, pixels.tobytes()).convert(self.mode).im
        return super().load()

    def _quantize(self, samples: np.ndarray) -> np.ndarray:
        color, alpha = samples[..., : self._color_count], samples[..., self._color_count :]
        color_range = (
            self.declared_range
            or self.intensity_ranges.get(self.kind)
            or choose_range(self.kind, *find_extremes(color))
        )
        if color_range == FULL_16_BIT_RANGE and self._color_count > 1 and self.dtype == np.uint16:
            return (samples >> 8).astype(np.uint8)  # As Pillow reads 16-bit color PNGs.
        pixels = quantize_samples(color, color_range)
        pixels = 255 - pixels if self._inverted else pixels
        if not alpha.size:
            return pixels
        # Alpha spans either the color range or the whole sample type.
        opaque = 1 if self.kind == "float" else max(color_range[1], 255)
        if self.kind == "integer" and alpha.max() > opaque:
            opaque = np.iinfo(self.dtype).max
        return np.concatenate([pixels, quantize_samples(alpha, (0, opaque))], axis=2)


def wrap_high_depth_image(image: ImageFile.ImageFile, file: IO[bytes], ranges: IntensityRanges) -> Image.Image:
    """A `SampleImage` if `image` has more than 8 bits a sample, and otherwise `image` itself."""
    transparent_value = image.info.get("transparency")

    def add_alpha(samples: np.ndarray) -> np.ndarray:
        if transparent_value is None:
            return samples
        opaque = (samples != transparent_value).any(axis=2, keepdims=True)
        return np.concatenate([samples, opaque * np.uint16(65535)], axis=2)

    def read_gray() -> np.ndarray:
        return add_alpha(np.asarray(image)[..., None])

    def read_color_png() -> np.ndarray:
        file.seek(0)
        samples = import_decoder("imagecodecs").png_decode(file.read())
        if samples.shape[2] == 2:  # Pillow opens 16-bit gray with alpha as RGBA.
            return samples[..., [0, 0, 0, 1]]
        return samples if image.mode == "RGBA" else add_alpha(samples[..., :3])

    if image.mode.startswith(("I", "F")):
        mode, read_samples = "L", read_gray
    elif image.format == "PNG" and ";16" in str(image.tile[0].args) and ranges.get("integer") != FULL_16_BIT_RANGE:
        mode, read_samples = "RGB", read_color_png
    else:
        return image
    dtype = np.dtype(np.float32 if image.mode == "F" else np.uint16)
    wrapped = SampleImage(mode + "A" * image.has_transparency_data, image.size, dtype, read_samples)
    wrapped.info = {key: value for key, value in image.info.items() if key != "transparency"}
    return wrapped
